"""What verification lets through and what it does not, on results that NumPy makes."""

import numpy as np
import pytest

import forklab as fl
from forklab import backends
from forklab.graph.data import numpy_dtype
from forklab.measure.buffers import Buffers
from forklab.measure.oracle import Oracle, WrongResultError
from forklab.measure.tolerance import relative_tolerance

NAMES = [
    "gemm.{}.24x40x2048",
    "rmsnorm_linear.{}.8x64x512",
    "attention.{}.b1h2kv1q96k96d32.causal",
    "conv_bias_relu.{}.n1c16hw9k32r3d1g1",
    "rmsnorm.{}.8x300",
    "softmax.{}.4x500",
]


def judge(graph, arrays, result, gates=()):
    buffers = Buffers(graph, backends.find_device(fl.target("cpu")), arrays)
    buffers.arrays(0)[-1][...] = np.asarray(result).astype(numpy_dtype(graph.outputs[0].dtype))
    return Oracle(graph, arrays, buffers).check(buffers.addresses(0)[-1:], gates)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
@pytest.mark.parametrize("name", NAMES)
def test_a_right_result_passes_and_zeros_or_one_bad_element_fail(name, dtype, seed):
    graph = fl.workload(name.format(dtype))
    arrays = fl.random_inputs(graph, seed)
    (result,) = fl.to_numpy(graph)(*arrays)
    assert 0 < judge(graph, arrays, result) < 1
    with pytest.raises(WrongResultError):
        judge(graph, arrays, np.zeros_like(result))
    index = np.unravel_index(np.argmax(result), result.shape)
    for value in (1.2 * result[index], np.nan, np.inf):
        result[index] = value
        with pytest.raises(WrongResultError, match=rf"^1 of .* \[{', '.join(map(str, index))}\] is"):
            judge(graph, arrays, result)


@pytest.mark.parametrize(
    "name", ["gemm.64x64x16384", "gemm.f32.16x16x32768", "conv_bias_relu.n1c256hw8k32r3d1g1"]
)
def test_one_dropped_step_of_the_sum_fails(name, seed):
    graph = fl.workload(name)
    arrays = fl.random_inputs(graph, seed)
    short = [each.copy() for each in arrays]
    short[0][:, -1] = 0
    with pytest.raises(WrongResultError):
        judge(graph, arrays, fl.reference(graph, short)[0])


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_mask_shifted_by_one_fails_even_in_the_last_rows_only(shift, seed):
    graph = fl.workload("attention.b1h1kv1q512k512d64.causal")
    arrays = fl.random_inputs(graph, seed)
    masked = fl.Graph(fl.scaled_dot_product_attention(*graph.inputs, fl.tensor("mask", (512, 512), "bool")))
    mask = np.tri(512, dtype=bool)
    assert judge(graph, arrays, fl.reference(masked, [*arrays, mask])[0]) < 1
    mask[448:] = np.tri(512, k=shift, dtype=bool)[448:]
    with pytest.raises(WrongResultError):
        judge(graph, arrays, fl.reference(masked, [*arrays, mask])[0])


def test_tf32_passes_only_under_its_gate(seed):
    graph = fl.workload("gemm.f32.32x32x512")
    arrays = fl.random_inputs(graph, seed)
    (result,) = fl.reference(graph, [each.astype(np.float16) for each in arrays])  # ten bits, as TF32 has
    assert judge(graph, arrays, result, ("TF32",)) < 1
    with pytest.raises(WrongResultError):
        judge(graph, arrays, result)


def test_infinity_and_nan_must_match_and_integers_must_be_exact():
    x = fl.tensor("x", (4,), "f16")
    graph, array = fl.Graph(x * x), np.array([np.nan, np.inf, 300, 2], np.float16)
    assert judge(graph, [array], [np.nan, np.inf, np.inf, 4]) == 0
    with pytest.raises(WrongResultError):
        judge(graph, [array], [0, np.inf, np.inf, 4])
    graph = fl.Graph(fl.tensor("x", (2,), "i32") + 1)
    assert relative_tolerance(graph.outputs[0]) == 0
    with pytest.raises(WrongResultError):
        judge(graph, [np.array([10**9, 1], np.int32)], [10**9, 2])
