"""`forklab report`"""

import argparse
from pathlib import Path
from typing import Any

from forklab import lab
from forklab.cli import common
from forklab.cli.compare import add_tolerance_argument, print_comparison

_SETTINGS = ("target", "peers", "tune_seconds", "rounds", "seed", "milliseconds")


def main(arguments: list[str]) -> int:
    shipped = {path.stem: path for path in sorted(lab.shipped_folder().glob("reports/*.toml"))}
    parser = _parser(", ".join(shipped))
    options = parser.parse_args(arguments)
    settings = {name: getattr(options, name) for name in _SETTINGS if getattr(options, name) is not None}
    if settings and not options.spec:
        parser.error(
            f"--{next(iter(settings)).replace('_', '-')} needs a SPEC: a data file has its own settings"
        )
    if options.merge and not options.output:
        parser.error("--merge needs --output")

    from forklab.report import api, table

    run: dict[str, Any] = {name: getattr(options, name) for name in ("only", "part", "device", "restart")}
    if options.rerun:
        comparison = api.rerun(
            options.rerun, options.output, tolerance=options.tolerance, progress=common.note, **run
        )
        return print_comparison(comparison)
    if options.merge:
        report = api.merge(options.merge, options.output, progress=common.note)
    else:
        spec = shipped.get(options.spec) or Path(options.spec)
        number, count = options.part
        output = options.output or (f"{spec.stem}-{number}of{count}" if count > 1 else spec.stem)
        report = api.report(spec, output, progress=common.note, **run, **settings)
    lines = [line for line, row in zip(table.lines(report), report.rows, strict=True) if row.outcome]
    common.print_table(
        ("row", "us", "best peer", "us", "speedup", "floor us", "status"),
        (
            (
                each.name,
                each.forklab_us,
                each.best_peer,
                each.best_peer_us,
                each.speedup,
                each.floor_us,
                each.remarks,
            )
            for each in lines
        ),
    )
    for label, value in table.summary(report).items():
        print(f"{label}: {value}")
    return int(any(row.failed for row in report.rows))


def _parser(shipped: str) -> argparse.ArgumentParser:
    parser = common.parser_for("report")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("spec", nargs="?", metavar="SPEC", help=f"a TOML file, or one of ours: {shipped}")
    source.add_argument("--rerun", metavar="DATA", help="measure a data file's plans again, and judge them")
    source.add_argument("--merge", nargs="+", metavar="DATA", help="join parts; measures nothing")
    parser.add_argument("-o", "--output", metavar="NAME", help="write NAME.html, NAME.csv and NAME.json")
    parser.add_argument("--only", action="append", default=[], metavar="PATTERN", help="run only such rows")
    parser.add_argument(
        "--part", type=_part, default=(1, 1), metavar="I/N", help="run every Nth row, from the Ith"
    )
    parser.add_argument("--restart", action="store_true", help="replace NAME.json instead of resuming it")
    parser.add_argument("--device", help="an index or a label from `forklab devices`")
    add_tolerance_argument(parser)
    settings = parser.add_argument_group("settings, which override the spec's")
    settings.add_argument("--target")
    common.add_peers_argument(settings, "all that apply")
    settings.add_argument("--tune-seconds", type=float, metavar="S", help="tune each row for this long first")
    settings.add_argument("--rounds", type=int, metavar="N")
    settings.add_argument(
        "--milliseconds", type=float, metavar="MS", help="to time each contender in a round"
    )
    settings.add_argument("--seed", type=int)
    return parser


def _part(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError(f"write the second of four parts as 2/4, not {text!r}")
    return int(number), int(count)
