"""Shapes, dtypes and strides are PyTorch's, and mistakes raise where they are made."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import forklab as fl
from forklab.graph import layout
from forklab.graph.data import unpack_u4

X = fl.tensor("x", (4, 8), "bf16")
W = fl.tensor("w", (6, 8), "bf16")
IMAGE = fl.tensor("image", (1, 4, 5, 5))
HEADS = fl.tensor("q", (1, 3, 5, 8))


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: fl.tensor("x", (2, -1)), fl.ShapeError, "negative"),
        (lambda: fl.tensor("x", (2.5,)), fl.ShapeError, "integers"),
        (lambda: fl.tensor("x", (2**30, 2**30)), fl.ShapeError, "at most"),
        (lambda: fl.tensor("x", (2, 3), "f24"), fl.DTypeError, "f24"),
        (lambda: fl.tensor("x", (2, 3), strides=(1,)), fl.ShapeError, "stride"),
        (lambda: fl.tensor("x", (2, 3), alignment=2), fl.ShapeError, "alignment"),
        (lambda: fl.tensor("x", (2, 3), "u4"), fl.ShapeError, "even"),
        (lambda: fl.linear(X, W.T), fl.ShapeError, r"\(4, 8\) and \(8, 6\)"),
        (lambda: fl.linear(X, W.to("f16")), fl.DTypeError, "bf16 and f16"),
        (lambda: fl.linear(X, W, X[0]), fl.ShapeError, "bias"),
        (lambda: fl.linear(X, np.zeros((6, 8))), fl.GraphError, "ndarray"),
        (lambda: np.ones(8) * X, fl.GraphError, "ndarray"),
        (lambda: X @ W, fl.ShapeError, "inner"),
        (lambda: X + W, fl.ShapeError, "broadcast"),
        (lambda: X.reshape(5, -1), fl.ShapeError, "reshape"),
        (lambda: X.permute(0, 0), fl.ShapeError, "permute"),
        (lambda: X.expand(8, 8), fl.ShapeError, "broadcast"),
        (lambda: X.split([3, 3]), fl.ShapeError, "add up"),
        (lambda: X[4], fl.ShapeError, "out of range"),
        (lambda: X[::-1], fl.ShapeError, "step"),
        (lambda: X[[0, 1]], fl.GraphError, "index"),
        (lambda: bool(X > 0), fl.GraphError, "where"),
        (lambda: fl.where(X, X, X), fl.DTypeError, "bool"),
        (lambda: fl.cat([X, W], 1), fl.ShapeError, "differ"),
        (lambda: fl.softmax(X, 2), fl.ShapeError, "dimension 2"),
        (lambda: fl.softmax(X > 0), fl.DTypeError, "bool"),
        (lambda: fl.amax(X[:0], 0), fl.ShapeError, "empty"),
        (lambda: fl.rms_norm(X, W[:, 0]), fl.ShapeError, "weight"),
        (lambda: fl.conv2d(IMAGE, fl.tensor("w", (2, 3, 1, 1))), fl.ShapeError, "groups"),
        (lambda: fl.conv2d(IMAGE, fl.tensor("w", (2, 4, 3, 3)), dilation=3), fl.ShapeError, "reaches"),
        (lambda: fl.scaled_dot_product_attention(HEADS, HEADS[:, :2], HEADS[:, :2]), fl.ShapeError, "heads"),
        (lambda: fl.scaled_dot_product_attention(HEADS, HEADS, HEADS, HEADS), fl.ShapeError, "mask"),
        (lambda: fl.dequantize(fl.tensor("w", (6, 8), "u4"), W[:, :3]), fl.ShapeError, "blocks"),
        (lambda: fl.Graph(X @ W.T, inputs=[X]), fl.GraphError, "w: bf16"),
        (fl.Graph, fl.GraphError, "output"),
        (lambda: fl.reference(fl.Graph(X @ W.T), [0]), fl.GraphError, r"2 arrays \(x, w\)"),
        (lambda: fl.torch_reference(fl.Graph(-X), [torch.ones(8)]), fl.ShapeError, r"shape \(4, 8\)"),
        (lambda: fl.random_inputs(fl.Graph(X), seed=-1), fl.GraphError, "seed"),
        (lambda: fl.pack_u4(np.array([1, 2, 3])), fl.ShapeError, "even"),
        (lambda: fl.pack_u4(np.array([16, 0])), fl.DTypeError, "0 to 15"),
        (lambda: fl.pack_u4(np.array([-1, 0])), fl.DTypeError, "0 to 15"),
        (lambda: fl.workload("gem.1x2x3"), fl.GraphError, "gemm.MxNxK"),
        (lambda: fl.workload("gemm.1x2"), fl.GraphError, "MxNxK"),
        (lambda: fl.workload("gemm.f24.1x2x3"), fl.DTypeError, "f24"),
        (lambda: fl.workload("gemm.u4.1x8x100"), fl.GraphError, "divide"),
    ],
)
def test_a_mistake_raises_where_it_is_made(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


@pytest.mark.parametrize(
    "expression",
    [
        lambda _, x, w: x[1, ..., None, 1::2] * 2,
        lambda _, x, w: x[np.int64(1), : np.int32(2)] * 2,
        lambda _, x, w: x.permute(3, 0, 2, 1).reshape(5, 2, -1) + 1,
        lambda _, x, w: x.transpose(1, 3) * w[0, 0, 0, 0],
        lambda _, x, w: x.chunk(3, 1)[1] - x.split([2, 2], 1)[0],
        lambda _, x, w: x[0, 0, 0] @ x.transpose(2, 3),
        lambda _, x, w: x @ x[0, 0, 0],
        lambda _, x, w: 2 ** x.contiguous(),
        lambda library, x, w: library.conv2d(x, w, None, (2, 1), (1, 2), 1, 2),
        lambda library, x, w: library.conv2d(x.contiguous(), w, padding="same", groups=2),
        lambda library, x, w: library.softmax(x, 1),
        lambda library, x, w: library.instance_norm(x),
    ],
)
def test_results_have_pytorchs_values_and_strides(expression):
    x = fl.tensor("x", (2, 4, 6, 5), "f64", strides=layout.channels_last((2, 4, 6, 5)))
    w = fl.tensor("w", (6, 2, 3, 3), "f64")
    graph = fl.Graph(expression(fl, x, w), inputs=[x, w])
    arrays = fl.random_inputs(graph)
    expected = expression(F, *map(torch.from_numpy, arrays))
    np.testing.assert_allclose(fl.reference(graph, arrays)[0], expected, atol=1e-12, strict=True)
    assert layout.same_layout(expected.shape, graph.outputs[0].strides, expected.stride())


def test_promotion_is_pytorchs():
    kinds = ["f64", "f32", "f16", "bf16", "i32"]
    for first, second in ((first, second) for first in kinds for second in kinds):
        ours = fl.tensor("a", (2,), first) + fl.tensor("b", (2,), second)
        theirs = torch.promote_types(
            *(getattr(torch, fl.dtypes.dtype(each).long_name) for each in (first, second))
        )
        assert ours.dtype == fl.dtypes.dtype(theirs)
    assert (X * 0.1).dtype.name == "bf16"


def test_inputs_keep_the_order_of_declaration():
    assert fl.Graph(W @ X.T).inputs == (X, W)


def test_the_key_sees_layout_and_ignores_names():
    def key(name="x", **options):
        return fl.Graph(fl.relu(fl.tensor(name, (4, 8), **options))).key

    assert key() == key("other")
    assert len({key(), key(dtype="f16"), key(strides=(1, 4)), key(strides=(9, 1)), key(alignment=4)}) == 5


def test_a_deep_graph_does_not_exhaust_the_stack():
    result = X
    for _ in range(3000):
        result = -result
    graph = fl.from_json(fl.to_json(fl.Graph(result)))
    arrays = fl.random_inputs(graph)
    np.testing.assert_array_equal(fl.reference(graph, arrays)[0], arrays[0].astype("f8"))


def test_narrow_casts_saturate():
    x = fl.tensor("x", (5,))
    values = np.array([0.5, 1.5, -2.5, 1000, -np.inf], np.float32)
    as_integers, as_floats = fl.reference(fl.Graph(x.to("i8"), x.to("f8e4m3")), [values])
    assert as_integers.tolist() == [0, 1, -2, 127, -128]
    assert as_floats.tolist() == [0.5, 1.5, -2.5, 448, -448]


def test_four_bit_weights_are_scaled_by_group():
    graph = fl.workload("gemm.u4.3x5x64.g16")
    x, packed, scales, zeros = fl.random_inputs(graph)
    assert fl.pack_u4(np.array([1, 2])).tolist() == [0x21]
    assert zeros.max() < 16
    weight = (unpack_u4(packed) - zeros.repeat(16, 1).astype("f8")) * scales.repeat(16, 1).astype("f8")
    np.testing.assert_allclose(fl.reference(graph, [x, packed, scales, zeros])[0], x.astype("f8") @ weight.T)


def test_random_inputs_follow_layout_role_and_seed():
    x = fl.tensor("x", (64, 400), "f16", strides=(1, 65), alignment=2)
    graph = fl.Graph(fl.linear(x, fl.tensor("w", (50, 400), "f16")) / fl.tensor("divisor", (50,), "f16"))
    data, weight, divisor = fl.random_inputs(graph, seed=1)
    assert (data.strides, data.ctypes.data % 16) == ((2, 130), 2)
    assert data.astype("f8").std() == pytest.approx(1, rel=0.05)
    assert weight.astype("f8").std() == pytest.approx(1 / 20, rel=0.05)
    assert divisor.min() >= 0.5
    np.testing.assert_array_equal(data, fl.random_inputs(graph, seed=1)[0])
    assert not np.array_equal(data, fl.random_inputs(graph, seed=2)[0])


def test_the_suite_builds_and_counts_its_work():
    assert len({fl.workload(name).key for name in fl.suite()}) == 32
    gemm = fl.workload("gemm.f32.3x5x7")
    assert (gemm.flops, gemm.bytes) == (2 * 3 * 5 * 7, 4 * (21 + 35 + 15))
    assert fl.workload("attention.b1h2kv1q4k4d8.causal").flops == 2 * 10 * 4 * 8
    conv = fl.workload("conv_bias_relu.n2c6hw9k4r3d2g2")
    assert (conv.flops, conv.outputs[0].strides) == (2 * 2 * 4 * 81 * 27, (324, 1, 36, 4))
