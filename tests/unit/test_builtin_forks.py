"""The fork tree and its pins on the built-in engines."""

import numpy as np
import pytest

import forklab as fl
from forklab.tune import tuner

SQUARE = "gemm.f16.512x512x512"


def test_pins_are_realised_as_written_and_a_split_sum_is_two_kernels():
    pins = {"WORK": "w2x2", "TILE": "f2x8", "STAGE": "d2/smem-async"}
    (kernel,) = fl.compile(fl.workload(SQUARE), "sm_89", pins).kernels
    assert pins.items() <= kernel.knobs.items() and "cp.async" in kernel.source.text
    text = fl.compile(fl.workload(SQUARE), "sm_89", pins | {"REDUCE": "g2k"}).ir("tile")
    assert "=== 0: k_linear__partial ===" in text and "=== 1: k_linear ===" in text


def test_the_nearest_values_to_an_illegal_pin_are_legal():
    with pytest.raises(fl.PinError, match="smem-tma") as caught:
        fl.compile(fl.workload(SQUARE), "sm_89", {"STAGE": "d3/smem-tma"})
    assert caught.value.nearest[0] == "d3/smem-async"
    for value in caught.value.nearest:
        assert fl.forks(fl.workload(SQUARE), "sm_89", {"STAGE": value}).children


def test_deterministic_leaves_have_no_atomics(seed):
    graph = fl.workload("gemm.16x64x4096")
    (free,) = fl.forks(graph, "sm_90").schedules
    assert "atomic" in str(free.build(next(free.leaves({"REDUCE": "g2a"})))[0].program)
    (strict,) = fl.forks(graph, "sm_90", {"global.deterministic": 1}).schedules
    assert not any(str(each).endswith("a") for each in strict.offered("REDUCE"))
    for turn in range(5):
        assert "atomic" not in str(strict.build(strict.random_leaf(seed + turn))[0].program)


def test_a_deterministic_split_sum_reruns_bit_for_bit():
    graph = fl.workload("gemm.f32.8x24x2048")
    plan = fl.compile(graph, "cpu", {"global.deterministic": 1, "REDUCE": "g4k"})
    arrays = fl.random_inputs(graph)
    assert len({plan(*arrays).tobytes() for _ in range(20)}) == 1
    np.testing.assert_allclose(plan(*arrays), fl.reference(graph, arrays)[0], atol=1e-4)


def test_no_workspace_leaves_no_scratch():
    graph = fl.workload("gemm.16x16x4096")
    assert fl.compile(graph, "sm_89").workspace_bytes > 0
    assert fl.compile(graph, "sm_89", {"global.workspace_size_limit": 0}).workspace_bytes == 0


@pytest.mark.usefixtures("fresh_home")
def test_benchmarking_tunes_on_first_use_only(monkeypatch):
    tuned = []
    tune_kernel = tuner.tune_kernel
    monkeypatch.setattr(tuner, "tune_kernel", lambda schedules: tuned.append(tune_kernel(schedules)))
    graph = fl.workload("softmax.f32.4x64")
    for _ in range(2):
        assert "Measurements chose" in fl.compile(graph, "cpu", {"global.benchmarking": 1}).explain()
    assert len(tuned) == 1


def test_a_wgmma_wider_than_a_thread_starts_with_is_refused():
    with pytest.raises(fl.PinError, match="128 registers"):
        fl.compile(fl.workload(SQUARE), "sm_90", "WORK=w12x1+p4,TILE=wgmma/f1x32/k4")


@pytest.mark.parametrize("name", ["attention.f32.b2h4kv2q192k16d256", "attention.f64.b1h2kv2q70k90d256"])
def test_every_offered_leaf_fits_a_small_shared_memory(name):
    (schedules,) = fl.forks(fl.workload(name), "gfx942").schedules
    needed = [schedules.build(leaf)[0].source.launch.shared_bytes for leaf in schedules.leaves()]
    assert 0 < max(needed) <= 65536
