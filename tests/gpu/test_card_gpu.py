"""Checks the card present, AMD's or NVIDIA's: each matrix instruction, each family, and the timer."""

import pytest

import forklab as fl
from forklab import backends, dtypes

FAMILIES = (
    "gemm_bias_gelu.333x200x520",
    "gemm.f32.130x70x99",
    "gemm.u4.5x200x512",
    "swiglu_block.3x256x384",
    "attention.b2h4kv2q130k300d64.causal",
    "conv_bias_relu.n2c32hw13k40r3d2g1",
    "conv_bias_relu.n2c24hw13k24r5d1g24",
    "softmax.5x40001",
    "mvn.n2c3hw37",
)


def verify(plan):
    result = fl.verify(plan)
    assert result.ok, f"{plan}\n{result.status}: {result.reason}"


def test_each_warp_level_matrix_instruction():
    for each in backends.default_target().instructions:
        if each.warps == 1 and each.operand != dtypes.f32 and each.accumulator != dtypes.f16:  # no gate
            verify(fl.compile(fl.workload(f"gemm.{each.operand}.70x40x272"), pins="WORK=w2x2,TILE=f1x2/k2"))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_pick_and_a_random_leaf(name, seed):
    verify(fl.compile(fl.workload(name)))
    verify(fl.forks(fl.workload(name)).random_leaf(seed).compile())


def test_a_sum_split_by_atomics_is_timed():
    result = fl.measure(fl.compile(fl.workload("gemm.64x64x2048"), pins="REDUCE=g4a"), fl.Timing(iters=20))
    assert result.ok and result.median_us > 0, result.reason
