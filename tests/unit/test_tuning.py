"""The tuner, with real builders and workers on the CPU; and its strategies, on made-up times."""

import math
import random
import shutil
import threading

import pytest
from faulty_engine import BODY, doubling, only_doubler
from toy_engines import plugins  # noqa: F401

import forklab as fl
from forklab import backends
from forklab.engines.space import Space
from forklab.measure import Meter, Timing
from forklab.tune import Store, finals, replay_goldens, search
from forklab.tune.fleet import Fleet, MemberLostError
from forklab.tune.strategies import Guided, Random, identity


@pytest.fixture(scope="module")
def _home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORKLAB_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def offer(_home, plugins, monkeypatch):  # noqa: F811
    """Tests share their binaries and their worker, but start with no measurements."""
    Store().path.unlink(missing_ok=True)
    shutil.rmtree(Store().path.parent / "goldens", ignore_errors=True)
    brief = Timing(warmup_time=1, sample_time=0.2, measure_time=5, max_measure_time=5)
    monkeypatch.setattr(finals, "final_timing", lambda seconds: brief)
    return lambda *bodies: only_doubler(monkeypatch, *bodies)


def tune(**options):
    return fl.tune(doubling(), "cpu", **{"seconds": math.inf, "strategy": "exhaustive", **options})


def statuses(study):
    return {each.pins[f"k_pointwise:{BODY.name}"]: each.status for each in study.measurements}


def test_a_search_outlives_bad_candidates_and_its_winner_is_what_compiles_get(offer, tmp_path):
    offer("slow", "half", "crash", "rejected", "plain", "twin")
    study = tune()
    found = statuses(study)
    assert [found[each] for each in ("half", "crash", "rejected")] == ["wrong", "faulted", "failed"]
    assert len(found) == 5 and study.twins == 1
    assert study.best.knobs[BODY.name] in ("plain", "twin") and study.measurement.pins == study.best.pins
    frame = study.to_frame()
    assert frame["median_us"].isna().sum() == 3 and (frame["stage"] == "final").sum() == 2
    plan = fl.compile(doubling(), "cpu")
    assert plan.pins == study.best.pins and "won the last search" in plan.explain()
    fl.tune.export_goldens(tmp_path / "goldens.json")
    ((_, row),) = replay_goldens(tmp_path / "goldens.json", None)
    assert row.status == "verified"


@pytest.mark.parametrize("how", ["interrupt", "stop"])
def test_an_interrupt_keeps_what_was_measured_and_a_rerun_continues(offer, how):
    offer("slow", "half", "plain")
    stop = threading.Event()

    def end_at_slow(result):
        if "slow" in result.name and how == "interrupt":
            raise KeyboardInterrupt
        if "slow" in result.name:
            stop.set()

    first = tune(on_result=end_at_slow, stop=stop)
    assert first.interrupted and first.measurement.ok and len(Store().to_frame()) == len(first.measurements)
    if how == "interrupt":
        second = tune()
        assert second.resumed == len(first.measurements) and not set(statuses(first)) & set(statuses(second))
        assert second.best.knobs[BODY.name] == "plain"


def test_an_interrupt_before_any_plan_stays_an_interrupt(offer):
    """As an error, it would fail one row of a report, and the report would go on."""

    def interrupt(result):
        raise KeyboardInterrupt

    offer("half")
    with pytest.raises(KeyboardInterrupt):
        tune(on_result=interrupt)


def test_what_is_on_the_device_at_the_deadline_is_kept(offer, monkeypatch):
    offer("slow", "plain")
    builders, run = search.Builders, Fleet.run
    monkeypatch.setattr(search, "Builders", lambda count: builders(2))
    first_is_in = threading.Event()

    def plain_comes_second(fleet, job):
        if job.entries and "plain" in job.entries[0].name:
            first_is_in.wait(60)
        return run(fleet, job)

    monkeypatch.setattr(Fleet, "run", plain_comes_second)
    study = tune(seconds=0.01, on_result=lambda result: first_is_in.set())
    assert list(statuses(study)) == ["slow", "plain"]


def test_a_search_with_no_right_leaf_says_why(offer):
    offer("half")
    with pytest.raises(fl.MeasureError, match="no verified plan.*32 of 64 elements"):
        tune()


def test_benchmarking_tunes_on_first_use_only(offer, monkeypatch):
    offer("slow", "plain")
    monkeypatch.setattr("forklab.tune.tuner.BENCHMARKING_SECONDS", math.inf)
    for _ in range(2):
        assert fl.compile(doubling(), "cpu", {"global.benchmarking": 1}).knobs[BODY.name] == "plain"
        assert len(Store().to_frame()) == 2


def test_fusions_are_compared_and_the_winning_plan_is_timed_whole(offer):
    graph = fl.workload("rmsnorm_linear.f32.4x16x32")
    cuts = list(search.partitions(Space(graph, "cpu", None, False)))
    assert sorted(len(each.pieces) for each in cuts) == [1, 2]
    study = fl.tune(graph, "cpu", seconds=0.01)  # however short, it ends with a verified plan
    assert study.measurement.ok and not study.measurement.part
    assert fl.compile(graph, "cpu").pins == study.best.pins


def test_mistakes_are_named():
    for options, cause in (
        ({"seconds": 0}, "seconds"),
        ({"strategy": "best"}, "guided"),
        ({"devices": [3]}, "3"),
        ({"devices": Meter(3)}, "3"),
    ):
        with pytest.raises(fl.ForklabError, match=cause):
            tune(**options)


def test_unlike_devices_are_never_mixed(monkeypatch):
    cards = [type(backends.find_device(fl.target("cpu")))() for _ in range(3)]
    for index, name in enumerate(["large", "small", "large"]):
        cards[index].index, cards[index].name = index, name
    monkeypatch.setattr(backends, "devices_for", lambda target: cards)
    assert [each.device for each in Fleet.local(fl.target("cpu"), None).members] == ["cpu:0", "cpu:2"]
    with pytest.raises(fl.DeviceError, match="cannot be compared"):
        Fleet.local(fl.target("cpu"), [0, 1])


def test_a_fleet_that_loses_every_device_says_so():
    class Lost:
        def run(self, job):
            raise MemberLostError("gone")

    fleet = Fleet(fl.target("cpu"), "card", [Lost(), Lost()])
    for _ in range(2):
        with pytest.raises(fl.DeviceError, match="every device"):
            fleet.run(None)


def test_the_guided_search_beats_chance_where_the_model_is_wrong():
    (schedules,) = fl.forks(fl.workload("gemm.384x640x512"), "sm_80", environment=False).schedules

    def truth(leaf):
        biases = (random.Random(f"{key}{value}").uniform(1, 1.3) for key, value in leaf.items())
        return schedules.estimate(leaf) * math.prod(biases)

    def best_found(strategy):
        tried = {}
        for _ in range(60):
            leaf = strategy.ask()
            tried[identity(leaf)] = truth(leaf)
            strategy.tell(leaf, truth(leaf))
        assert len(tried) == 60
        return min(tried.values())

    assert best_found(Guided(schedules, 0)) < min(
        best_found(Random(schedules, 0)), truth(schedules.ranked()[0])
    )
