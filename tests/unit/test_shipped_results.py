"""The H100's goldens and report data, as they are kept in the repository."""

from pathlib import Path

import pytest

import forklab as fl
from forklab.report.data import load
from forklab.tune import golden

GOLDENS = golden.read(golden.SHIPPED / "h100.json")
RESULTS = Path(__file__).parents[2] / "benchmarks" / "h100"


@pytest.mark.parametrize("each", GOLDENS, ids=lambda each: each.name)
def test_a_compile_picks_the_shipped_golden(each):
    assert fl.compile(each.graph(), each.target).pins == each.pins


def test_the_kept_reports_open_and_have_timed_every_golden():
    rows = [row for path in RESULTS.glob("*.json") for row in load(path).rows]
    timed = {row.load_graph().key: row.outcome.pins for row in rows if row.median_us}
    assert {each.key: each.pins for each in GOLDENS}.items() <= timed.items()
