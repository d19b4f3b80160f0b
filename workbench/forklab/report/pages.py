"""Reports and comparisons as HTML that needs no other file, no network and no script."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import jinja2

from forklab.report import figures, table
from forklab.report.data import Outcome, Report
from forklab.report.figures.chart import Chart
from forklab.report.verdicts import Comparison


def report_page(report: Report, comparison: Comparison | None = None) -> str:
    speedups = {line.name: line.speedup for line in table.lines(report) if line.speedup}
    chart = figures.ratios(speedups, title="Speedup over the best peer") if len(speedups) > 1 else None
    return str(_macros().report_page(report, comparison, chart))


def comparison_page(reports: Mapping[str, Report], comparison: Comparison) -> str:
    """The verdicts, then each row's trend over all the reports, which are keyed by their labels."""
    names = dict.fromkeys(row.name for report in reports.values() for row in report.rows)
    return str(
        _macros().comparison_page(list(reports), comparison, {name: _trend(reports, name) for name in names})
    )


def report_table(report: Report) -> str:
    return str(_macros().report_table(report))


def comparison_table(comparison: Comparison) -> str:
    return str(_macros().comparison_table(comparison))


def _trend(reports: Mapping[str, Report], name: str) -> Chart:
    rows = [report.row(name) for report in reports.values()]
    series = {"forklab": [row.median_us if row else None for row in rows]}
    if any(row and row.peers for row in rows):
        series["best peer"] = [min(row.peers.values(), default=None) if row else None for row in rows]
    return figures.lines(list(reports), series)


def _distributions(outcome: Outcome) -> Chart:
    """Each contender with the samples of all its rounds."""
    pooled = {}
    for each in filter(None, (outcome.ours, *outcome.peers)):
        samples = tuple(sample for one in each.rounds for sample in one.samples) if each.times else ()
        pooled[each.name] = replace(each.rounds[-1], samples=samples)
    return figures.distributions(pooled, highlight=pooled.get("forklab"))


def _environment(report: Report) -> dict[str, str]:
    """Parts of a report may have run on different machines, so each fact lists all its values."""
    outcomes = [row.outcome for row in report.rows if row.outcome]
    values: dict[str, dict[str, None]] = {}
    for outcome in outcomes:
        for key, value in {"date": outcome.date[:10], **outcome.environment}.items():
            values.setdefault(key, {})[value] = None
    facts = {key: "; ".join(each) for key, each in values.items()}
    rounds = [each for outcome in outcomes if outcome.ours for each in outcome.ours.rounds]
    if clocks := [clock[0] for each in rounds for clock in each.clocks if clock]:
        facts["core clock"] = f"{min(clocks)} to {max(clocks)} MHz"
    return facts


@cache
def _macros() -> Any:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("forklab.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(table=table, distributions=_distributions, environment=_environment)
    return environment.get_template("pages.html.jinja").module
