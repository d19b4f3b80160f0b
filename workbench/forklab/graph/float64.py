"""What a graph means: its value in float64, by NumPy alone. Nothing here is shared with the kernels."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from forklab import dtypes
from forklab.dtypes import DType
from forklab.errors import GraphError
from forklab.graph.data import Array, numpy_dtype, require_array_shape, unpack_u4
from forklab.graph.graph import Graph
from forklab.graph.node import Tensor

_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])

# The other pointwise functions are NumPy's of the same name.
_POINTWISE: dict[str, Callable[..., Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "erf": _erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}


def reference(graph: Graph, arrays: Sequence[Any]) -> list[Array]:
    """Each output as a float64 array. Only `cast` nodes round; true and false are 1 and 0."""
    return _evaluate(graph, arrays, np.float64)


def to_numpy(graph: Graph) -> Callable[..., tuple[Array, ...]]:
    """The same code in float32, as a baseline. Graphs with f64 or with integer sums stay in float64."""
    if any(node.attrs.get("fn") in ("erf", "gelu") for node in graph.nodes):
        raise GraphError("NumPy has no erf, and the reference's is too slow to be a fair baseline")
    kind = np.float64 if any(node.dtype in (dtypes.f64, dtypes.i32) for node in graph.nodes) else np.float32
    return lambda *arrays: tuple(_evaluate(graph, arrays, kind))


def _evaluate(graph: Graph, arrays: Sequence[Any], kind: type) -> list[Array]:
    values: list[Array] = [
        np.asarray(each, kind) for each in map(_unpacked, graph.inputs, graph.arguments(arrays))
    ]
    with np.errstate(all="ignore"):
        return graph.evaluate(values, lambda node, operands: np.asarray(_compute(node, operands), kind))


def value_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest finite value."""
    library = np if hasattr(np, dtype.long_name) else importlib.import_module("ml_dtypes")  # a slow import
    limits: Any = (library.finfo if dtype.is_float else np.iinfo)(numpy_dtype(dtype))
    return float(limits.min), float(limits.max)


def _unpacked(tensor: Tensor, array: Any) -> Array:
    if hasattr(array, "detach"):  # PyTorch's, whose narrow floats NumPy cannot take
        array = array.detach().cpu().double()
    values = np.asarray(array)
    require_array_shape(tensor, values.shape)
    return unpack_u4(values.astype(np.uint8)) if tensor.dtype == dtypes.u4 else values


def _compute(node: Tensor, operands: list[Array]) -> Any:
    attrs = node.attrs
    if node.op == "constant":
        return attrs["value"]
    x = operands[0]
    match node.op:
        case "pointwise" if attrs["fn"] == "cast":
            return _rounded(x, node.dtype)
        case "pointwise":
            return (_POINTWISE.get(attrs["fn"]) or getattr(np, attrs["fn"]))(*operands)
        case "reshape":
            return x.reshape(node.shape)
        case "permute":
            return x.transpose(attrs["dims"])
        case "slice":
            return x[slices_of(node)]
        case "expand":
            return np.broadcast_to(x, node.shape)
        case "concat":
            return np.concatenate(operands, attrs["axis"])
        case "matmul":
            return x @ operands[1]
        case "linear":
            return sum(operands[2:], x @ operands[1].T)
        case "softmax":
            return _softmax(x, attrs["axes"])
        case "reduce" if attrs["fn"] == "mean":
            return _mean(x, attrs["axes"])
        case "reduce":
            return getattr(x, attrs["fn"])(attrs["axes"], keepdims=True)
        case "norm":
            return _norm(node, *operands)
        case "attention":
            return _attention(node, *operands)
    return _conv2d(node, *operands)


def slices_of(node: Tensor) -> tuple[slice, ...]:
    """The index that a `slice` node stands for."""
    parts = zip(node.attrs["starts"], node.attrs["steps"], node.shape, strict=True)
    return tuple(slice(start, start + step * size, step) for start, step, size in parts)


def _rounded(x: Array, dtype: DType) -> Array:
    if dtype == dtypes.boolean:
        return np.asarray(x != 0)
    if not dtype.is_float:
        return np.asarray(np.clip(np.trunc(np.nan_to_num(x)), *value_range(dtype)))
    return np.asarray(np.clip(x, *value_range(dtype)) if dtype.bits == 8 else x).astype(numpy_dtype(dtype))


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _softmax(x: Array, axes: tuple[int, ...]) -> Array:
    weights: Array = x - x.max(axes, keepdims=True, initial=-np.inf)
    np.exp(weights, out=weights)
    weights /= weights.sum(axes, keepdims=True)
    return weights


def _norm(node: Tensor, x: Array, *affine: Array) -> Any:
    attrs = node.attrs
    centred = x - _mean(x, attrs["axes"]) if attrs["kind"] == "layer" else x
    result = centred * (1 / np.sqrt(_mean(centred * centred, attrs["axes"]) + attrs["eps"]))
    if attrs["has_weight"]:
        result *= affine[0]
    if attrs["has_bias"]:
        result += affine[-1]
    return result


def _attention(node: Tensor, query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    if mask is not None:
        bias = np.log(mask) if node.inputs[3].dtype == dtypes.boolean else mask  # 0 where true, else -inf
        mask = np.broadcast_to(bias, (batch, heads, queries, keys))
    future = ~np.tri(queries, keys, dtype=bool) if node.attrs["causal"] else None
    result = np.empty(node.shape, query.dtype)
    for sample, head in itertools.product(range(batch), range(heads)):
        shared = head * key.shape[1] // heads
        scores = (query[sample, head] * node.attrs["scale"]) @ key[sample, shared].T
        if mask is not None:
            scores += mask[sample, head]
        if future is not None:
            np.copyto(scores, -np.inf, where=future)
        weights = _softmax(scores, (1,))
        weights[scores.max(1, initial=-np.inf) == -np.inf] = 0
        result[sample, head] = weights @ value[sample, shared]
    return result


def _conv2d(node: Tensor, image: Array, weight: Array, bias: Array | None = None) -> Array:
    top, bottom, left, right = node.attrs["padding"]
    groups, stride, dilation = (node.attrs[key] for key in ("groups", "stride", "dilation"))
    batch, filters, height, width = node.shape
    channels = weight.shape[1]
    padded = np.pad(image, ((0, 0), (0, 0), (top, bottom), (left, right)))
    total = np.zeros((batch, groups, filters // groups, height * width), image.dtype)
    for row, column in np.ndindex(weight.shape[2:]):
        window = padded[:, :, row * dilation[0] :: stride[0], column * dilation[1] :: stride[1]]
        pixels = window[:, :, :height, :width].reshape(batch, groups, channels, height * width)
        total += weight[:, :, row, column].reshape(groups, filters // groups, channels) @ pixels
    return total.reshape(node.shape) if bias is None else total.reshape(node.shape) + bias[:, None, None]
