"""Files that each release wrote open whole. A folder of `stored` is never edited."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import forklab as fl
from forklab.report import data, pages
from forklab.report.spec import read_spec
from forklab.tune import golden, replay


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda each: each.name)
def stored(request):
    return request.param


def test_a_golden_still_names_its_graph_and_gives_its_plan(stored):
    (found,) = golden.read(stored / "goldens.json")
    plan = replay.realise(found)
    assert plan.graph.key == fl.load_graph(stored / "graph.json").key
    assert [each.region.key for each in plan.kernels] == [each.key for each in found.kernels.values()]


def test_a_store_keeps_its_samples_and_its_winner(stored, fresh_home):
    fresh_home.mkdir()
    store = fl.tune.Store()
    with closing(sqlite3.connect(store.path)) as database:
        database.executescript((stored / "store.sql").read_text())
        written = [json.loads(text) for (text,) in database.execute("SELECT measurement FROM measurements")]
    frame = store.to_frame(fl.load_graph(stored / "graph.json"))
    assert written and list(map(list, frame["samples"])) == [each["samples"] for each in written]
    assert store.winners() == golden.read(stored / "goldens.json")


def test_a_report_and_its_spec_open(stored):
    report, (row,) = data.load(stored / "report.json"), read_spec(stored / "spec.toml").rows
    assert report.rows[0].load_graph().key == row.load_graph().key
    assert report.rows[0].median_us > 0 and list(report.rows[0].peers) == ["numpy"]
    assert report.title in pages.report_page(report)
