"""Every family on the CPU, on ragged shapes, against the float64 reference."""

import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import forklab as fl
from forklab.backends.cpu.host import host
from forklab.measure import Meter
from forklab.targets import target

CPU = replace(target("cpu"), units=4)  # the offers depend on the cores


def tensors(dtype="f32", **shapes):
    return [fl.tensor(name, shape, dtype) for name, shape in shapes.items()]


def masked_attention(kind):
    query, key, value = tensors(q=(2, 2, 19, 20), k=(2, 2, 45, 20), v=(2, 2, 45, 9))
    return fl.scaled_dot_product_attention(query, key, value, fl.tensor("mask", (2, 1, 19, 45), kind))


def gated_with_a_norm():
    x, gain, gate, up = tensors("bf16", x=(19, 45), gain=(45,), gate=(23, 45), up=(23, 45))
    normal = fl.rms_norm(x, gain)
    return fl.silu(fl.linear(normal, gate)) * fl.linear(normal, up)


def half_a_vector_of_keys():
    """A constant mask then covers exactly one register, on which a pass of LLVM's aborts."""
    query, key, scalar, row = tensors("f64", q=(1, 1, 1, 1), k=(1, 1, 4, 1), scalar=(1,), row=(4,))
    value = fl.tensor("v", (1, 1, 4, 4), "f64", strides=(48, 48, 12, 1))
    attended = fl.scaled_dot_product_attention(query, key, value, fl.tensor("mask", (), "bool"), scale=0.1)
    return (scalar - attended + row) * scalar


def transposed_sum():
    x, y, bias = tensors("f16", x=(77, 131), y=(131, 77), bias=(77,))
    return fl.gelu(x.permute(1, 0) + y) * bias


# Each of these runs with every value that is offered for each of its knobs.
FAMILIES = {
    "matmul": "gemm_bias_gelu.f32.21x19x531",
    "few rows": "gemm.f16.3x29x77",
    "attention": "attention.f32.b1h4kv2q21k523d12.causal",
    "convolution": "conv_bias_relu.f32.n1c3hw5k5r3d2g1",
    "depthwise": "conv_bias_relu.bf16.n2c19hw17k19r3d1g19",
    "norm": "rmsnorm.bf16.37x1003",
    "softmax": "softmax.f32.3x20011",
    "sum along rows": lambda: fl.sum(*tensors(x=(5, 9001)), 1),
    "mean down columns": lambda: fl.mean(*tensors(x=(4099, 19)), 0),
    "pointwise": transposed_sum,
}

# Each of these runs with its default leaf, or with the pins given.
VARIANTS = {
    "f64": ("gemm.f64.37x21x67", {}),
    "int8": ("gemm.i8.37x21x67", {}),
    "fp8": ("gemm.f8e4m3.37x21x67", {}),
    "4-bit": ("gemm.u4.19x21x192.g64", {}),
    "4-bit, one row": ("gemm.u4.1x21x192.g32", {}),
    "gated": (gated_with_a_norm, {"FUSE": "norm/gate"}),
    "layer norm first": (lambda: fl.linear(fl.layer_norm(*tensors(x=(9, 35))), *tensors(w=(11, 35))), {}),
    "batched": (lambda: fl.matmul(*tensors("bf16", a=(3, 17, 33), b=(3, 33, 41))), {}),
    "grouped order": ("gemm.f32.50x70x33", {"WORK": "t2x1", "TILE": "f3x16/k16", "RASTER": "gm4"}),
    "persistent": ("gemm.f32.50x70x33", {"WORK": "t2x1", "TILE": "f5x6/k9", "RASTER": "persistent/gn2"}),
    "stream-K": ("gemm.f32.13x17x99", {"WORK": "t1x1", "TILE": "f6x8/k8", "RASTER": "streamk"}),
    "running sums": ("gemm.f32.13x17x99", {"REDUCE": "r4", "TILE": "f2x8/k16", "STAGE": ""}),
    "one of each": ("gemm.f32.1x1x1", {}),
    "boolean mask": (lambda: masked_attention("bool"), {}),
    "additive mask": (lambda: masked_attention("f32"), {}),
    "constant mask": (half_a_vector_of_keys, {"TILE@dd": "f1x8", "TILE@pj": "f1x8/k8"}),
    "decoding": ("attention.bf16.b2h6kv2q1k77d80", {}),
    "wide convolution": ("conv_bias_relu.f16.n2c72hw6k10r3d1g2", {}),
    "NCHW": (lambda: fl.conv2d(*tensors(x=(2, 5, 9, 21), w=(7, 5, 3, 2)), stride=(2, 1), padding=1), {}),
    "NCHW depthwise": (lambda: fl.conv2d(*tensors(x=(1, 3, 7, 21), w=(6, 1, 3, 3)), padding=1, groups=3), {}),
    "planes": ("mvn.f32.n2c3hw13", {}),
    "short rows": ("softmax.f16.1001x3", {}),
    "softmax down columns": (lambda: fl.softmax(*tensors(x=(37, 41)), 0), {}),
}


def graph_of(case):
    return fl.workload(case) if isinstance(case, str) else fl.Graph(case())


def require_right(plan, seed):
    # In this process, which has the vector width under test.
    result = fl.verify(plan, device=Meter("cpu", isolated=False), seed=seed)
    assert result.ok, f"{plan.pins}: {result.reason}"


def covering(leaves, seed):
    """A few of the leaves that between them hold every value of every knob."""
    random.Random(seed).shuffle(leaves)
    missing = {choice for leaf in leaves for choice in leaf.items()}
    while missing:
        best = max(leaves, key=lambda leaf: len(missing & leaf.items()))
        missing -= best.items()
        yield best


@pytest.mark.parametrize("family", FAMILIES)
def test_every_offered_value_is_right(family, seed):
    graph = graph_of(FAMILIES[family])
    (schedules,) = fl.compile(graph, target=CPU).schedules
    sample = list(covering(list(schedules.leaves()), seed))
    assert len(sample) > 1
    for leaf in sample:
        require_right(fl.compile(graph, target=CPU, pins=schedules.qualified(leaf)), seed)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_is_right(variant, seed):
    case, pins = VARIANTS[variant]
    require_right(fl.compile(graph_of(case), target=CPU, pins=pins), seed)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_leaf_is_right_on_narrow_vectors(family, seed, monkeypatch):
    monkeypatch.setenv("FORKLAB_CPU_VECTOR_BITS", "128")
    assert host().lanes == 4
    narrow = replace(CPU, card="narrow")  # so that no plan is shared with the wide one's
    require_right(fl.forks(graph_of(FAMILIES[family]), narrow).random_leaf(seed).compile(), seed)


@pytest.mark.parametrize(
    ("pins", "present", "absent"),
    [
        ({"STAGE": "d1/pack"}, "b_panels", "atomic_add"),
        ({"STAGE": ""}, "sum_2_0 = fma", "b_panels"),
        ({"REDUCE": "r2"}, "sum_0_0 + sum_0_0_2", "sum_3_0"),
        ({"REDUCE": "coop", "WORK": "t2x8"}, "add_across(sum_2_3)", "transpose"),
        ({"REDUCE": "g2a"}, "atomic_add", "add_across"),
    ],
)
def test_a_knob_shows_in_the_source(pins, present, absent):
    graph = fl.workload("gemm.f32.64x64x512")
    source = fl.compile(graph, target=CPU, pins={"WORK": "t2x2", "TILE": "f3x4/k16"} | pins).ir("source")
    assert present in source and absent not in source


@pytest.mark.parametrize(
    ("name", "pins", "rule"),
    [
        ("gemm.f32.64x64x64", {"TILE": "f500x64/k8"}, "128 vectors at most"),
        ("gemm.f32.64x64x64", {"WORK": "t250x250", "TILE": "f6x16/k8"}, "elements at most"),
        ("gemm.f32.1x64x64", {"REDUCE": "coop", "WORK": "t2x6"}, "a power of two"),
        ("attention.f32.b1h1kv1q64k64d8", {"TILE@dd": "f500x8/k8"}, "128 vectors at most"),
    ],
)
def test_a_pin_past_the_limits_is_refused(name, pins, rule):
    with pytest.raises(fl.PinError, match=rule):
        fl.compile(fl.workload(name), target=CPU, pins=pins)


def test_a_sum_split_by_atomics_gives_the_same_result_100_times(seed):
    graph = fl.workload("gemm.f32.21x19x2000")
    plan, arrays = fl.compile(graph, target=CPU, pins={"REDUCE": "g4a"}), fl.random_inputs(graph, seed)
    for _ in range(100):
        np.testing.assert_allclose(plan(*arrays), fl.reference(graph, arrays)[0], atol=2e-5)


@pytest.mark.parametrize("shape", [(65537, 32768), (1, 10_000_019)])
def test_the_far_end_of_a_large_tensor_is_right(shape):
    x = np.zeros(shape, np.uint8)  # untouched pages take no memory
    x[-1, -3:] = 1, 2, 4
    sums = fl.compile(fl.Graph(fl.sum(fl.tensor("x", shape, "u8").to("f32"), 1)), target=CPU)(x)
    assert (sums[-1], sums.sum()) == (7, 7)


@pytest.mark.parametrize(("shape", "axis"), [((8, 60001), 1), ((60001, 24), 0)])
def test_a_long_sum_rounds_little(shape, axis):
    x = np.full(shape, 0.1, np.float32)  # equal terms make the rounding errors pile up
    plan = fl.compile(fl.Graph(fl.sum(fl.tensor("x", shape), axis)), target=replace(CPU, units=1))
    np.testing.assert_allclose(plan(x), x.sum(axis, float), rtol=5e-6)


def test_a_cached_kernel_runs_without_numba(fresh_home):
    script = (
        "import sys, numpy, forklab as fl\n"
        "plan = fl.compile(fl.Graph(fl.tensor('x', (3,)) * 2.0), target='cpu')\n"
        "print(plan(numpy.ones(3, 'float32')).sum(), 'numba' in sys.modules)"
    )
    printed = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert printed == ["6.0 True\n", "6.0 False\n"]
