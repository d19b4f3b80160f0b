"""Winograd and a norm's rotary epilogue, on the CPU and as CUDA source run lane by lane."""

import pytest
from emulator import error_of

import forklab as fl
from forklab.measure import Meter

pytestmark = pytest.mark.needs("clang++-22", "addr2line")


def is_right(graph, target, pins=None):
    plan = fl.compile(graph, target, pins)
    return fl.verify(plan, device=Meter("cpu", isolated=False)).ok if target == "cpu" else error_of(plan) < 1


@pytest.mark.parametrize(("target", "dtype", "gate"), [("cpu", "f32", ""), ("sm_90", "f16", "on")])
def test_winograd_is_right_on_odd_sizes(target, dtype, gate):
    x, w = fl.tensor("x", (2, 11, 7, 10), dtype), fl.tensor("w", (9, 11, 3, 3), dtype)
    graph = fl.Graph(fl.relu(fl.conv2d(x, w, fl.tensor("bias", (9,), dtype), padding=(1, 0, 2, 1))))
    assert is_right(graph, target, {"ENGINE": "conv_winograd", "WINOGRAD16": gate})


def test_winograd_in_16_bits_needs_its_gate():
    with pytest.raises(fl.PinError, match="WINOGRAD16=on"):
        fl.compile(fl.workload("conv_bias_relu.n1c16hw8k16r3d1g1"), "sm_90", "ENGINE=conv_winograd")


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_norm_and_its_rotation_are_one_kernel(target):
    # As many heads as tokens, so that a wrong order of the two would still have the right shape.
    x, gain = fl.tensor("x", (1, 5, 5, 48), "bf16"), fl.tensor("gain", (48,), "bf16")
    cos, sin = (fl.tensor(name, (5, 48), "bf16") for name in ("cos", "sin"))
    normal = fl.rms_norm(x, gain)
    rotated = fl.rotary_embedding(normal.transpose(1, 2), cos, sin)
    assert len(fl.compile(fl.Graph(normal, rotated), target).kernels) == 1
    assert is_right(fl.Graph(normal, rotated, rotated + normal), target)


@pytest.mark.parametrize("name", ["rmsnorm_linear.512x4096x1024", "swiglu_block.512x1024x3072"])
def test_a_norm_before_asynchronous_dots_does_not_serialise_them(name):
    kernel = fl.compile(fl.workload(name), "sm_90").kernels[0]
    assert "norm" in kernel.knobs["FUSE"] and "wgmma" in kernel.knobs["TILE"]
    assert "ptxas info" in kernel.code.binary.log and "serialized" not in kernel.code.binary.log
