"""`forklab compare`"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from forklab.cli.common import parser_for, print_table

if TYPE_CHECKING:
    from forklab.report.verdicts import Comparison


def main(arguments: list[str]) -> int:
    parser = parser_for("compare")
    parser.epilog = "The exit status is 1 if a row is slower, has failed or is missing."
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="data files, oldest first; the last two are judged"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE.html", help="write the verdicts, and every row's trend"
    )
    add_tolerance_argument(parser)
    options = parser.parse_args(arguments)

    from forklab.report import api

    return print_comparison(api.compare(*options.data, tolerance=options.tolerance, output=options.output))


def add_tolerance_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.05,
        metavar="SHARE",
        help="the change in time that still counts as reproduced (default: %(default)s)",
    )


def print_comparison(comparison: Comparison) -> int:
    """Returns the exit status."""
    print_table(
        ("row", "verdict", "before us", "after us", "change (95% interval)", "relative to", "notes"),
        (
            (
                row.name,
                row.verdict,
                row.before_us,
                row.after_us,
                row.change_text,
                row.baseline,
                "; ".join(row.notes),
            )
            for row in comparison.rows
        ),
    )
    print(f"tolerance: {100 * comparison.tolerance:g}%")
    print("environment:", "; ".join(comparison.environment) or "the same")
    return int(not comparison.ok)
