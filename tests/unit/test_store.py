"""The store and golden files, and how compiles learn from them. Times here are made up."""

import json
import sqlite3
import subprocess
import sys
from dataclasses import replace

import pytest
from faulty_engine import BODY, Doubler, doubling, plan_that_is
from toy_engines import plugins  # noqa: F401

import forklab as fl
from forklab import backends
from forklab.engines.code import build_code
from forklab.tune import Store, export_goldens, golden, import_goldens, replay_goldens, save_golden
from forklab.tune.store import Row, Setting

CPU = backends.find_device(fl.target("cpu"))
SETTING = Setting(CPU.name, backends.compiler(CPU.target))


@pytest.fixture(autouse=True)
def engine(plugins, fresh_home):  # noqa: F811
    return fl.register(Doubler("slow", "plain", "twin"))


def timed(plan, microseconds, **changes):
    row = fl.Measurement("forklab", "converged", "", (microseconds,) * 200, 1000, pins=plan.pins)
    return plan, replace(row, **{"device": CPU.name, "timing": fl.Timing(), **changes})


def pick(**options):
    return fl.compile(doubling(), "cpu", **options).knobs[BODY.name]


def test_a_compile_takes_pins_then_measurements_then_the_model_and_says_so():
    assert pick() == "slow" and not Store().path.exists()
    for body, microseconds in (("slow", 9), ("plain", 2), ("twin", 3)):
        Store().add(*timed(plan_that_is(body), microseconds))
    Store().add(*timed(plan_that_is("half"), 1, status="wrong", samples=()))
    assert pick() == "plain" and pick(pins={BODY.name: "twin"}) == "twin"
    explanation = fl.compile(doubling(), "cpu").explain()
    assert "2.00 us measured" in explanation and "second: doubler.body=twin (3.00 us" in explanation
    frame = Store().to_frame(doubling())
    assert list(frame["status"][2:]) == ["converged", "wrong"]
    assert list(frame[BODY.name]) == ["slow", "plain", "twin", "half"] and frame["samples"][0][0] == 9


def test_a_leaf_that_was_ever_wrong_is_not_taken():
    Store().set_winner(SETTING, *timed(plan_that_is("plain"), 1))
    for _ in range(101):
        Store().add(*timed(plan_that_is("plain"), 1, samples=(1.0,)))
    Store().add(*timed(plan_that_is("plain"), 1, status="wrong", samples=()))
    assert pick() == "slow"


def test_a_winner_yields_only_to_what_is_measured_after_it():
    Store().add(*timed(plan_that_is("twin"), 4))  # on a cooler card, say
    Store().add(*timed(plan_that_is("plain"), 5))
    Store().set_winner(SETTING, *timed(plan_that_is("plain"), 5))
    assert pick() == "plain"
    Store().add(*timed(plan_that_is("twin"), 4.5))
    assert pick() == "twin"


def test_a_brief_run_cannot_beat_a_thorough_one():
    Store().add(*timed(plan_that_is("plain"), 5))
    Store().add(*timed(plan_that_is("twin"), 4, batch=1))
    assert pick() == "plain"


@pytest.mark.parametrize("change", ["card", "compiler", "mode", "source"])
def test_a_change_to_any_part_of_the_key_misses(change, engine, monkeypatch):
    changes = {"card": {"device": "another card"}, "mode": {"timing": fl.Timing(rotating=0)}}.get(change, {})
    Store().add(*timed(plan_that_is("plain"), 1, **changes))
    if change == "compiler":
        monkeypatch.setattr(backends, "compiler", lambda target: "a newer compiler")
    if change == "source":
        engine.remark = "edited"
        build_code.cache_clear()
    assert pick() == "slow"


def test_a_naive_leaf_timed_out_of_curiosity_or_under_a_gate_is_not_taken(engine, monkeypatch):
    monkeypatch.setattr(engine, "estimate", lambda _, __, leaf: 9.0 if leaf[BODY.name] == "slow" else 1.0)
    Store().add(*timed(plan_that_is("slow"), 9))
    gated = replace(
        Row.of(*timed(plan_that_is("twin"), 0.1)), knobs=plan_that_is("twin").knobs | {"TF32": "on"}
    )
    Store().add_rows(SETTING, [gated])
    assert pick() == "plain"


def test_a_compile_reads_only_the_rows_that_it_needs(monkeypatch):
    """Counted in SQLite's own steps, which a scan or a sort would multiply."""
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(lambda: steps.append(1), 10)
        return database

    row = Row.of(*timed(plan_that_is("plain"), 2, samples=(2.0,)))
    counts = []
    for rows in ([row] * 100, [row, replace(row, kernel="other", graph="other")] * 1500):
        Store().add_rows(SETTING, rows)
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            assert pick() == "plain"
        counts.append(len(steps))
        steps.clear()
    assert 0 < counts[1] <= counts[0] + 5


WRITER = """
import itertools, sys, time
from forklab.measure.result import Measurement
from forklab.tune.store import Row, Setting, Store
for count in itertools.count():
    name = f"{sys.argv[1]}'); DROP TABLE measurements; -- {count}"
    Store().add_rows(Setting("card", "cc"), [Row("g", "k", {}, "", name, Measurement(name, "failed"))])
    print(name, flush=True)
    time.sleep(0.01)
"""


def test_eight_writers_that_are_killed_lose_no_committed_row():
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, str(each)], stdout=subprocess.PIPE, text=True)
        for each in range(8)
    ]
    committed = []
    for writer in writers:
        committed += [writer.stdout.readline() for _ in range(3)]
        writer.kill()
        committed += writer.communicate()[0].splitlines(keepends=True)
    stored = {row.workload + "\n" for row in Store().best(Setting("card", "cc"), kernel="k", limit=10**6)}
    assert len(committed) >= 24 and {each for each in committed if each.endswith("\n")} <= stored


@pytest.mark.parametrize("harm", ["garbage", "cut short", "newer", "foreign"])
def test_a_damaged_or_newer_store_is_refused_and_left_untouched(harm):
    store, row = Store(), timed(plan_that_is("plain"), 1)
    store.add(*row)
    if harm in ("newer", "foreign"):
        database = sqlite3.connect(store.path)
        database.execute(f"PRAGMA {'user_version' if harm == 'newer' else 'application_id'} = 2")
        database.close()
    else:
        store.path.write_bytes(
            b"not a database" * 99 if harm == "garbage" else store.path.read_bytes()[:5000]
        )
    before = store.path.read_bytes()
    for use in (pick, lambda: store.add(*row), store.to_frame):
        with pytest.raises(fl.StoreError, match=r"measurements.sqlite .*left as it is"):
            use()
    assert store.path.read_bytes() == before


def test_goldens_go_out_and_come_back_and_yield_only_to_a_clearly_faster_measurement(tmp_path):
    path = tmp_path / "team's goldens.json"
    Store().set_winner(SETTING, *timed(plan_that_is("twin"), 5))
    export_goldens(path)
    Store().path.unlink()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert pick() == "slow" and len(import_goldens(path)) == 1
    assert pick() == "twin" and "is the golden of doubling" in fl.compile(doubling(), "cpu").explain()
    Store().add(*timed(plan_that_is("plain"), 4.99))
    assert pick() == "twin"
    Store().add(*timed(plan_that_is("plain"), 4))
    assert pick() == "plain"


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"CLUSTER": "c2x1"}, "PinError"), ({"TF32": None}, "TF32=nothing"), ({"X": 1}, "X")],
)
def test_a_replay_fails_the_row_on_any_difference_in_the_knobs(change, cause, tmp_path):
    path = save_golden(*timed(plan_that_is("plain"), 5), tmp_path / "goldens.json")
    document = json.loads(path.read_text())
    kernel = document["goldens"][0]["kernels"]["k_pointwise"]
    kernel["knobs"] = {key: value for key, value in (kernel["knobs"] | change).items() if value is not None}
    path.write_text(json.dumps(document))
    ((_, row),) = replay_goldens(path)
    assert (row.status, row.median_us) == ("failed", None) and cause in row.reason


def test_a_knob_that_a_golden_lacks_keeps_its_default():
    graph = fl.workload("gemm.200x512x8000")  # whose sum the cost model would split
    plan = fl.compile(graph, "sm_90", {**fl.compile(graph, "sm_90", "ENGINE=matmul").knobs, "REDUCE": ""})
    path = save_golden(*timed(plan, 5))
    document = json.loads(path.read_text())
    (kernel,) = document["goldens"][0]["kernels"].values()
    del kernel["knobs"]["REDUCE"]
    path.write_text(json.dumps(document))
    assert fl.compile(graph, "sm_90", kernel["knobs"], policies=["CostModel"]).knobs["REDUCE"]
    assert fl.compile(graph, "sm_90").pins == plan.pins


def test_a_replay_of_no_file_leaves_out_goldens_for_absent_devices(monkeypatch):
    monkeypatch.setattr(backends, "devices", lambda: [CPU])
    save_golden(*timed(plan_that_is("plain"), 5))
    assert [(row.name, row.status) for _, row in replay_goldens(timing=None)] == [("doubling", "verified")]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[" * 10**5,
        '{"format": "forklab-goldens", "version": 2}',
        '{"format": "forklab-goldens", "version": 1, "goldens": [{"kernels": {}}]}',
        '{"format": "forklab-goldens", "version": 1, "goldens": [3]}',
    ],
    ids=range(5),
)
def test_a_bad_golden_file_is_named_and_never_overwritten(text, tmp_path):
    path = tmp_path / "bad.json"
    path.write_text(text)
    for use in (import_goldens, lambda path: save_golden(*timed(plan_that_is("plain"), 1), path)):
        with pytest.raises(fl.StoreError, match="bad.json"):
            use(path)
    assert path.read_text() == text


def test_only_a_plans_own_verified_measurement_is_accepted():
    with pytest.raises(fl.StoreError, match="not verified"):
        save_golden(*timed(plan_that_is("half"), 1, status="wrong"))
    with pytest.raises(fl.StoreError, match="not of this plan"):
        Store().add(plan_that_is("slow"), timed(plan_that_is("plain"), 1)[1])
    assert all(each.target != "cpu" for each in golden.installed())


def test_a_frame_is_of_a_graph_and_not_of_its_name():
    with pytest.raises(fl.StoreError, match="takes a Graph"):
        Store().to_frame("gemm.8x8x8")
