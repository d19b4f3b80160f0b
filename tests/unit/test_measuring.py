"""Measuring through a real worker, on the CPU."""

import itertools
import os
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest
from faulty_engine import Doubler, doubling, plan_that_is
from toy_engines import plugins  # noqa: F401

import forklab as fl
from forklab import backends
from forklab.backends.device import Reading
from forklab.measure import Meter, StoppedError, sharing, sweep
from forklab.measure.contestants import PlanContestant
from forklab.measure.worker import Worker

BRIEF = fl.Timing(warmup_time=0, sample_time=0.05, measure_time=0.2, max_measure_time=1, min_iters=2)
IN_PROCESS = Meter(isolated=False)
CPU = backends.find_device(fl.target("cpu"))


@pytest.fixture(autouse=True)
def _doubler(plugins):  # noqa: F811
    fl.register(Doubler("plain"))


def test_every_way_of_failing_costs_one_row_and_gets_no_time():
    bodies = ["plain", "half", "crash", "empty", "rejected", "hang", "plain"]
    before = set(psutil.Process().children())
    with Meter() as meter:
        rows = fl.compare([plan_that_is(each) for each in bodies], ["numpy"], BRIEF, device=meter, timeout=3)
        assert len(set(psutil.Process().children()) - before) == 1  # the hung worker has gone
    assert set(psutil.Process().children()) <= before
    assert [each.status for each in rows[1:6]] == ["wrong", "faulted", "wrong", "failed", "timeout"]
    assert [each.median_us is not None for each in rows] == [True, *[False] * 5, True, True]
    assert "Segmentation fault" in rows[2].reason
    assert "32 of 64 elements" in rows[1].reason and "no_such_function" in rows[4].reason
    assert rows[2].pins["k_pointwise:doubler.body"] == "crash" and rows[-1].is_peer


def test_a_result_records_how_it_was_made_and_survives_json():
    plan = plan_that_is("plain")
    cold = fl.measure(plan, BRIEF, device=IN_PROCESS, seed=5)
    assert (cold.timing.mode, cold.fill, cold.seed, cold.pins) == ("cold", "normal", 5, plan.pins)
    assert fl.Measurement.from_dict(cold.to_dict()) == cold
    given = fl.random_inputs(plan.graph)
    warm = fl.measure(plan, replace(BRIEF, rotating=0), device=IN_PROCESS, inputs=given)
    assert (warm.timing.mode, warm.fill, warm.seed) == ("warm", "given", None)
    assert cold.rotated_bytes > 1000 * warm.rotated_bytes


def test_a_time_that_outruns_the_memory_fails(monkeypatch):
    monkeypatch.setattr(CPU, "target", replace(CPU.target, l2_bytes=64))
    monkeypatch.setattr(CPU, "bytes_per_second", 1.0)
    row = fl.measure(plan_that_is("plain"), BRIEF, device=IN_PROCESS)
    assert (row.status, row.median_us) == ("impossible", None)


def test_throttling_and_strangers_are_flagged(monkeypatch):
    def flags(*processes):
        monkeypatch.setattr(CPU, "processes", lambda: [os.getpid(), *processes])
        return fl.measure(plan_that_is("plain"), BRIEF, device=IN_PROCESS).flags

    assert "another process is on the device" not in flags()
    monkeypatch.setattr(CPU, "reading", lambda: Reading(1400, 2600, ("heat",)))
    assert flags(1)[:2] == ("throttled by heat", "another process is on the device")


def test_measurements_take_turns_on_a_device():
    plan, rows = plan_that_is("plain"), []
    thread = threading.Thread(target=lambda: rows.append(fl.verify(plan, device=IN_PROCESS)))
    fl.verify(plan, device=IN_PROCESS)
    with sharing.turn_on(CPU):
        thread.start()
        thread.join(0.3)
        assert not rows
    thread.join()
    assert rows[0].ok


def test_stop_ends_a_hung_kernel_and_the_meter_works_again():
    plans = [plan_that_is(each).build() for each in ("plain", "hang")]
    with Meter() as meter:
        rows = sweep(plans, BRIEF, device=meter)
        assert next(rows).ok
        threading.Timer(0.5, meter.stop).start()
        with pytest.raises(StoppedError):
            next(rows)
        assert fl.verify(plans[0], device=meter).ok


def test_a_worker_serves_a_script_with_no_main_guard_and_dies_with_it(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import os\nfrom forklab.measure.worker import Worker\nworker = Worker()\n"
        "worker.call(print, 'noise')\nprint(worker.call(os.getpid), flush=True)\nos._exit(0)"
    )
    child = int(subprocess.run([sys.executable, script], capture_output=True, check=True).stdout)
    gone, alive = psutil.wait_procs([each for each in psutil.process_iter() if each.pid == child], timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive), gone


def test_a_users_mistake_crosses_from_the_worker_and_leaves_it_alive():
    worker = Worker()
    with pytest.raises(fl.TargetError, match="unknown target"):
        worker.call(fl.target, "nothing")
    assert worker.call(abs, -2) == 2
    worker.close()


def test_a_peer_that_cannot_take_the_graph_fails_alone():
    rows = fl.compare(plan_that_is("plain"), ["fused", "numpy"], BRIEF, device=IN_PROCESS)
    assert [each.ok for each in rows] == [True, False, True] and "no fused call" in rows[1].reason


def test_mistakes_are_named():
    plan = plan_that_is("plain")
    with pytest.raises(fl.MeasureError, match="fl.compile makes one"):
        fl.measure(doubling())
    with pytest.raises(fl.MeasureError, match="unknown peer 'cublas'"):
        fl.compare(plan, "cublas")
    with pytest.raises(fl.MeasureError, match="one graph"):
        fl.compare([plan, fl.compile(fl.Graph(fl.tensor("x", (8,), "f32") * 2), "cpu")])
    with pytest.raises(fl.DeviceError, match="no device 7"):
        fl.measure(plan, device=7)
    with pytest.raises(fl.MeasureError, match="unknown peer Timing"):
        fl.compare(plan, BRIEF)
    with pytest.raises(fl.MeasureError, match="fl.compile makes one"):
        fl.measure.measure_kernels(doubling())
    with pytest.raises(fl.MeasureError, match="must be a Timing"):
        fl.measure.measure_kernels(plan, 20)
    for timeout in (-1, "3", float("inf")):
        with pytest.raises(fl.MeasureError, match="timeout must be"):
            fl.measure(plan, timeout=timeout)


def test_a_plan_that_goes_wrong_while_it_is_timed_loses_its_time(monkeypatch):
    run = PlanContestant.run
    calls = itertools.count()

    def right_twice(contestant, poison):
        addresses = run(contestant, poison)
        CPU.fill(addresses[0], 0, 4 * (next(calls) > 1))
        return addresses

    monkeypatch.setattr(PlanContestant, "run", right_twice)
    timing = replace(BRIEF, measure_time=101, max_measure_time=101)
    row = fl.measure(plan_that_is("plain"), timing, device=IN_PROCESS)
    assert (row.status, row.median_us) == ("wrong", None) and "right at first" in row.reason
