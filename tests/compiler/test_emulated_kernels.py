"""Generated CUDA and HIP source, run lane by lane against float64. Shapes are ragged on purpose."""

import re
from dataclasses import replace

import numpy as np
import pytest
from emulator import EmulationError, error_of, run_plan

import forklab as fl
from forklab import dtypes
from forklab.targets import TARGETS

pytestmark = pytest.mark.needs("clang++-22", "addr2line")

AMD = [name for name, each in TARGETS.items() if each.backend == "hip"]
# Each distinct instruction once, on the first chip that has it.
INSTRUCTIONS = {each: chip for chip in reversed(TARGETS.values()) for each in chip.instructions}

WITH_DOTS = (
    "gemm_bias_gelu.{}.70x56x136",
    "attention.{}.b1h4kv2q70k150d80.causal",
    "conv_bias_relu.{}.n2c24hw7k40r3d2g1",
)
OTHERS = (
    "gemm.f32.33x21x50",
    "gemm.u4.5x40x256",
    "swiglu_block.3x64x72",
    "attention.f32.b1h2kv1q5k37d16",
    "conv_bias_relu.n1c24hw9k24r5d1g24",
    "softmax.3x2501",
    "mvn.n1c3hw17",
)


def plan_of(name, target, pins=None):
    return fl.compile(fl.workload(name), target=target, pins=pins)


def pins_for(instruction, tile_key="TILE"):
    gates = {
        "TF32": instruction.operand == dtypes.f32,
        "F16_ACCUMULATE": instruction.accumulator == dtypes.f16,
    }
    pins = {gate: "on" for gate, needed in gates.items() if needed}
    if instruction.warps > 1:
        return pins | {"WORK": "w4x1+p1", tile_key: "wgmma/f1x4/k4", "STAGE": "d2/smem-tma"}
    return pins | {"WORK": "w2x1", tile_key: "f1x2/k4", "STAGE": "d1/smem"}


@pytest.mark.parametrize(("instruction", "target"), INSTRUCTIONS.items(), ids=str)
def test_each_matrix_instruction_multiplies(instruction, target):
    plan = plan_of(f"gemm.{instruction.operand}.70x40x272", target, pins_for(instruction))
    assert instruction.spelling in plan.ir("source")
    assert error_of(plan) < 1


@pytest.mark.parametrize(
    ("instruction", "target"),
    [each for each in INSTRUCTIONS.items() if each[0].operand.bits == 16 and each[0].accumulator.bits == 32],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "tile_key"),
    [("attention.{}.b1h4kv2q70k75d56.causal", "TILE@dd"), ("conv_bias_relu.{}.n2c64hw7k40r3d2g1", "TILE")],
)
def test_attention_and_convolution_on_each_16_bit_instruction(name, tile_key, instruction, target):
    plan = plan_of(name.format(instruction.operand), target, pins_for(instruction, tile_key))
    assert re.search(rf"\b{instruction.name}_", plan.ir("source"))
    assert error_of(plan, reverse=instruction.operand == dtypes.f16) < 1


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_80", "sm_90"])
@pytest.mark.parametrize("name", OTHERS)
def test_default_picks_of_the_other_families(name, target):
    assert error_of(plan_of(name, target)) < 1


@pytest.mark.parametrize("target", [*AMD, "sm_89", "sm_90"])
@pytest.mark.parametrize("name", WITH_DOTS)
def test_a_random_leaf(name, target, seed):
    leaf = fl.forks(fl.workload(name.format("bf16")), target=target).random_leaf(seed)
    assert error_of(leaf.compile(), seed, reverse=True, eager=seed % 2 == 1) < 1, leaf


@pytest.mark.parametrize(
    ("target", "pins"),
    [
        ("gfx90a", "REDUCE=g2a"),
        ("gfx1201", "REDUCE=coop/g2k"),
        ("sm_80", "WORK=w2x2,STAGE=d3/smem-async,STORE=smem"),
        ("sm_90", "REDUCE=g2c"),
        (
            "sm_90",
            "WORK=w8x1+p4,TILE=wgmma/f1x4/k4,STAGE=d3/smem-tma,CLUSTER=2x1,RASTER=persistent,STORE=tma",
        ),
    ],
)
def test_splits_pipelines_and_clusters(target, pins):
    assert error_of(plan_of("gemm.200x72x328", target, pins)) < 1


@pytest.mark.parametrize("target", ["gfx1201", "sm_80"])
def test_winograd(target):
    assert error_of(plan_of("conv_bias_relu.f32.n1c16hw7k24r3d1g1", target, "ENGINE=conv_winograd")) < 1


@pytest.mark.parametrize("name", ["gfx942", "gfx1100", "gfx1201", "sm_80"])
def test_a_wrong_lane_layout_fails(name):
    target = TARGETS[name]
    right = target.instructions[0]
    # The result's rows as the other vendor convention would have them: registers and lanes trade strides.
    (*registers, (side, size, _)), (across, (_, groups, _)) = right.c.registers, right.c.lanes
    was_interleaved = right.c.lanes[1][2] == 1
    strides = (1, size) if was_interleaved else (groups, 1)
    c = replace(
        right.c, registers=(*registers, (side, size, strides[0])), lanes=(across, (side, groups, strides[1]))
    )
    wrong = replace(target, instructions=(replace(right, c=c),))
    assert error_of(plan_of("gemm.f16.70x40x272", wrong, pins_for(right))) > 1


@pytest.mark.parametrize(
    ("target", "stage", "statement"),
    [
        ("gfx942", "d1/smem", "__syncthreads();  // wait"),
        ("gfx942", "d1/smem", "__syncthreads();  // acquire"),
        ("sm_80", "d3/smem-async", "__syncthreads();"),
        ("sm_80", "d3/smem-async", "  copy_wait("),
        ("sm_90", "d2/smem-tma", "  barrier_wait("),
    ],
)
def test_a_missing_barrier_or_wait_fails(target, stage, statement):
    instruction = next(each for each in TARGETS[target].instructions if (each.warps > 1) == ("tma" in stage))
    plan = plan_of("gemm.f16.70x40x272", target, pins_for(instruction) | {"STAGE": stage})
    assert statement in plan.ir("source")
    try:
        error = error_of(plan, rewrite=lambda text: text.replace(statement, f"// {statement}"))
    except EmulationError as report:
        assert "host compiler" not in str(report)  # noqa: PT017
    else:
        assert error > 1


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_the_mathematics_in_the_hip_prelude(dtype, seed):
    rng = np.random.default_rng(seed)
    special = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, np.inf, -np.inf, np.nan]
    values = np.concatenate([rng.normal(size=400) * 3, np.geomspace(1e-20, 1e6, 100), np.repeat(special, 10)])
    powers = np.concatenate([rng.normal(size=300), rng.integers(-3, 4, 200), np.tile(special, 10)])
    x, y = fl.tensor("x", values.shape, dtype), fl.tensor("y", values.shape, dtype)
    functions = (fl.tanh, fl.erf, fl.sin, fl.cos, fl.log, fl.sqrt, fl.rsqrt, fl.floor, abs)
    graph = fl.Graph(*(function(x) for function in functions), x**y, fl.exp(y))
    arrays = [each.astype(x.dtype.long_name) for each in (values, powers)]
    with np.errstate(all="ignore"):
        expected = [each.astype(x.dtype.long_name) for each in fl.reference(graph, arrays)]
    for got, exact in zip(run_plan(fl.compile(graph, target="gfx1100"), *arrays), expected, strict=True):
        np.testing.assert_allclose(got, exact, rtol=8 * x.dtype.eps, atol=1e-37)
    for target in (
        "gfx90a",
        "gfx950",
    ):  # hipRTC where it is installed, and clang; neither has a library to call
        assert fl.compile(graph, target=target).kernels[0].binary.image


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("gemm.u4.5x72x256", "WORK=t16x16,TILE=f1x8/k32,STAGE=d1/smem"),  # one scale serves a whole slice
        ("conv_bias_relu.n1c1hw7k8r3d1g1", "WORK=t16x16,TILE=f2x1/k8,REDUCE='',STAGE=d2/smem"),
        ("gemm.f8e4m3.9x72x512", "WORK=w2x2,TILE=f1x2/k2,REDUCE=coop"),
        ("gemm.400x200x136", "WORK=w12x1+p4,TILE=wgmma/f1x8/k4,STORE=tma,CLUSTER=c2x1"),
    ],
)
def test_uncommon_forms(name, pins):
    assert error_of(plan_of(name, "sm_90", pins)) < 1


@pytest.mark.parametrize(
    "pins",
    [
        "WORK=w8x1+p4,TILE=wgmma/f1x5/k4,SWAP=''",
        "WORK=w4x1+p1,TILE=wgmma/f1x12/k4,SWAP=ab",
        "WORK=w2x2+p1,TILE=f2x2/k2,REDUCE=coop",
    ],
)
def test_a_halo_is_loaded_once_for_all_rows_of_the_filter(pins):
    plan = plan_of("conv_bias_relu.n3c72hw9k40r3d1g1", "sm_90", f"conv.HALO=on,{pins}")
    source = plan.ir("source")
    assert (source.count("(&x_in_ring[slot *"), source.count("d(&w_in_ring")) == (1, 3)
    assert error_of(plan) < 1


@pytest.mark.parametrize(
    ("target", "stride", "reason"), [("sm_80", 1, "copy engine"), ("sm_90", 2, "stride")]
)
def test_a_halo_is_refused_where_it_cannot_be_built(target, stride, reason):
    x, w = fl.tensor("x", (1, 64, 9, 9), "f16"), fl.tensor("w", (8, 64, 3, 3), "f16")
    with pytest.raises(fl.PinError, match=reason):
        fl.compile(fl.Graph(fl.conv2d(x, w, stride=stride)), target, "ENGINE=conv_mxn,conv.HALO=on")


@pytest.mark.parametrize("stage", ["WORK=w2x2+p1,STAGE=d2/smem-tma", "WORK=w2x2,STAGE=d2/smem-async"])
@pytest.mark.parametrize("group", [32, 256])
def test_a_ring_carries_each_scale_once(group, stage):
    plan = plan_of(f"gemm.u4.5x48x768.g{group}", "sm_90", f"{stage},TILE=f1x1/k4,REDUCE=coop,SWAP=ab")
    assert "w3_in_ring" in plan.ir("source")
    assert error_of(plan) < 1


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_ragged_softmax_fills_its_registers_with_minus_infinity(target):
    plan = plan_of("softmax.3x1000", target, "WORK=t64,TILE=f1x24,REDUCE=coop")
    assert "else -inf" in plan.ir("tile")
    assert error_of(plan) < 1


def test_producers_join_a_clusters_barrier_only_after_their_last_copy():
    plan = fl.compile(fl.workload("gemm.48x1000x8194"), "sm_90", "PAD='',WORK=w4x1+p4,REDUCE=g4c")
    producers = plan.ir("source").partition("const int producer")[2].partition("\n  else {")[0]
    assert 0 < producers.rindex("copy_async") < producers.index("cluster_arrive")


def test_guarded_loads_are_not_branches_that_each_divide_anew():
    plan = plan_of("conv_bias_relu.n8c144hw57k144r3d1g144", "sm_90", "WORK=t16x16,TILE=f12x1/k2")
    assert plan.ir("asm").count("BRA") < 5


@pytest.mark.parametrize("tile", ["f4x2/k3", "f3x1", "f8x1/k8"])
def test_depthwise_patches_step_back_at_the_edges(tile):
    x, w = fl.tensor("x", (2, 6, 15, 13), "f16"), fl.tensor("w", (6, 1, 3, 2), "f16")
    graph = fl.Graph(fl.conv2d(x, w, stride=(2, 1), padding=1, dilation=(1, 2), groups=6))
    assert error_of(fl.compile(graph, "sm_90", f"WORK=t16x2,TILE={tile}")) < 1


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(("tile", "taps"), [("f4x2/k5", (3, 2)), ("f3x1", (5, 3)), ("f8x1/k32", (1, 1))])
def test_a_sliding_patch_meets_each_row_of_the_filter(target, tile, taps):
    x, w = fl.tensor("x", (2, 6, 15, 13), "f16"), fl.tensor("w", (12, 1, *taps), "f16")
    graph = fl.Graph(fl.conv2d(x, w, stride=(1, 2), padding=1, dilation=(1, 2), groups=6))
    assert error_of(fl.compile(graph, target, f"conv.SLIDE=on,WORK=t32x2,TILE={tile}")) < 1


def test_a_patch_cannot_slide_over_rows_that_it_would_skip():
    x, w = fl.tensor("x", (1, 8, 16, 16), "f16"), fl.tensor("w", (8, 1, 3, 3), "f16")
    for skipping in ({"stride": (2, 1)}, {"dilation": (2, 1)}):
        with pytest.raises(fl.PinError, match="a stride and a dilation of 1"):
            fl.compile(fl.Graph(fl.conv2d(x, w, groups=8, **skipping)), "sm_90", "conv.SLIDE=on")
    with pytest.raises(fl.PinError, match="the CPU has no such form"):
        fl.compile(fl.Graph(fl.conv2d(x, w, groups=8)), "cpu", "conv.SLIDE=on")


@pytest.mark.parametrize("order", ["gm2", "persistent/gm3"])
def test_causal_attention_in_bands_of_heads_with_uneven_rounds(order):
    graph, chip = fl.workload("attention.b1h10kv5q130k130d32.causal"), replace(TARGETS["sm_90"], units=2)
    assert error_of(fl.compile(graph, chip, f"WORK=w4x1+p1,REDUCE='',RASTER={order}")) < 1


@pytest.mark.parametrize("pins", ["SWAP=ab,TILE=wgmma/f1x5/k4,RASTER=gn2", "TILE=wgmma/f1x4/k4,CLUSTER=c2x2"])
def test_an_odd_width_and_a_square_cluster(pins):
    assert error_of(plan_of("gemm.150x136x200", "sm_90", f"WORK=w4x1+p1,REDUCE='',{pins}")) < 1


@pytest.mark.parametrize("reverse", [False, True])
def test_a_part_of_a_tile_waits_for_the_rings_that_its_sums_lie_on(reverse):
    """With stream-K, whole tiles and parts end in two branches, and a block takes only one."""
    pins = "WORK=w4x2+p1,TILE=f2x2/k2,REDUCE=coop,STAGE=d4/smem-tma,RASTER=streamk,SWAP=''"
    plan = fl.compile(fl.workload("gemm.30x60x640"), replace(TARGETS["sm_90"], units=1), pins)
    parts = plan.ir("source").partition("if ((stop <=")[2]
    assert 0 < parts.index("consumer_barrier") < parts.index("acc_smem2[")
    assert error_of(plan, reverse=reverse) < 1


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("gemm_bias_gelu.f32.70x40x72", "WORK=w2x2+p1,TILE=f2x2/k2,REDUCE='',STORE=tma"),
        ("rmsnorm_linear.f32.9x40x264", "WORK=w1x4,REDUCE=coop/g2c"),
        ("conv_bias_relu.f32.n2c40hw7k24r3d1g1", "WORK=w2x2,REDUCE=g2a"),
    ],
)
def test_f32_on_the_f64_instruction(name, pins):
    plan = plan_of(name, "sm_90", pins)
    assert "mma_f64_f64" in plan.ir("source") and not plan.gates
    assert error_of(plan) < 1


def test_the_f64_instruction_keeps_what_an_f32_sum_would_round_away_and_passes_on_infinity():
    x, w = np.zeros((16, 64), np.float32), np.ones((8, 64), np.float32)
    x[0, [0, 20, 40]], x[1, 3] = (2.0**30, 1.0, -(2.0**30)), np.inf
    result = run_plan(plan_of("gemm.f32.16x8x64", "sm_90", "WORK=w1x1,TILE=f1x1/k2,REDUCE=''"), x, w)
    assert np.reshape(result, (16, 8))[:3, 0].tolist() == [1.0, np.inf, 0.0]


def test_attention_on_f32_refuses_a_grid_of_warps():
    with pytest.raises(fl.PinError, match="grid of threads"):
        plan_of("attention.f32.b1h2kv1q64k64d32", "sm_90", "WORK=w4x1")


@pytest.mark.parametrize(("tile", "is_early"), [("f1x8", True), ("f2x24", False)])
def test_a_bias_is_loaded_before_the_sum_only_if_there_are_registers_for_it(tile, is_early):
    pins = f"WORK=w8x1+p4,TILE=wgmma/{tile}/k4,REDUCE='',SWAP='',PINGPONG=''"
    plan = plan_of("gemm_bias_gelu.300x200x200", "sm_90", pins)
    source = plan.ir("source")
    assert (source.index("&bias_in_regs[") < source.rindex("dots_begin();")) == is_early
    assert error_of(plan) < 1


@pytest.mark.parametrize("tile", ["f1x8", "f1x2"])
def test_a_softmax_over_a_cluster_with_blocks_of_very_different_peaks(tile):
    x = np.random.default_rng(0).normal(size=(6, 1500)).astype(np.float32)
    x[0, :1100], x[1], x[2, 700], x[3, 9] = -np.inf, -np.inf, np.inf, np.nan
    x[4, 600:] += 200
    x[5, :600], x[5, 600:] = -np.inf, x[5, 600:] - 300
    graph = fl.Graph(fl.softmax(fl.tensor("x", x.shape), 1))
    plan = fl.compile(graph, "sm_90", f"REDUCE=coop/g4c,WORK=t64,TILE={tile}")
    (exact,) = fl.reference(graph, [x])
    np.testing.assert_allclose(np.reshape(run_plan(plan, x), x.shape), exact, rtol=2e-5, atol=1e-37)
