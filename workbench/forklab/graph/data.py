"""The NumPy arrays that stand for tensors, and seeded random ones for a graph."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forklab import dtypes
from forklab.dtypes import DType
from forklab.errors import DTypeError, GraphError, ShapeError
from forklab.graph.graph import Graph, topological_order
from forklab.graph.layout import Shape
from forklab.graph.node import VIEWS, Tensor

Array = NDArray[Any]

_CHUNK = 1 << 20  # elements drawn at once, so that a large input needs no large f32 copy
_MASK_KEEPS = 0.8


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """The dtype of an array that holds `dtype`. For u4 that is uint8, two to a byte."""
    if dtype == dtypes.u4 or hasattr(np, dtype.long_name):
        return np.dtype("uint8" if dtype == dtypes.u4 else dtype.long_name)
    import ml_dtypes  # slow to import, and only bf16 and fp8 need it

    return np.dtype(cast(type[np.generic], getattr(ml_dtypes, dtype.long_name)))


def array_shape(tensor: Tensor) -> Shape:
    """The shape of an array that holds `tensor`."""
    return (*tensor.shape[:-1], tensor.shape[-1] // 2) if tensor.dtype == dtypes.u4 else tensor.shape


def require_array_shape(tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(shape) != array_shape(tensor):
        raise ShapeError(f"{tensor.name!r} needs an array of shape {array_shape(tensor)}, not {tuple(shape)}")


def pack_u4(values: Array) -> Array:
    """Packs values from 0 to 15 in pairs along the last axis, the first in the low half of its byte."""
    values = np.asarray(values)
    if not values.ndim or values.shape[-1] % 2:
        raise ShapeError(f"pack_u4: the last size of {values.shape} must be even")
    if not np.all((values >= 0) & (values <= 15)):
        raise DTypeError(f"pack_u4 takes values from 0 to 15, not from {values.min()} to {values.max()}")
    nibbles = values.astype(np.uint8, copy=False)
    return np.asarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)


def unpack_u4(packed: Array) -> Array:
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])


@dataclass
class Fill:
    """How to draw one input: floats are normal times `scale`, and integers uniform within `bounds`."""

    scale: float = 1.0
    is_positive: bool = False
    bounds: tuple[int, int] = (0, 255)


def fills(graph: Graph) -> list[Fill]:
    """A distribution for each input that keeps results finite and near one, read off how it is used."""
    found = {
        each: Fill(bounds=(-127, 127) if each.dtype.kind == "int" else (0, 255)) for each in graph.inputs
    }
    for each in graph.nodes:
        fn = each.attrs.get("fn")
        if each.op in ("linear", "matmul", "conv2d"):
            weight = each.inputs[1]
            fan_in = math.prod(weight.shape[1:]) if each.op == "conv2d" else each.inputs[0].shape[-1]
            _fill_weight(found, weight, 1 / math.sqrt(max(fan_in, 1)))
        elif fn in ("log", "sqrt", "rsqrt", "reciprocal", "pow", "div"):
            source = _source(each.inputs[-1 if fn == "div" else 0], through=("add", "cast"))
            found.get(source, Fill()).is_positive = True
    return list(found.values())


def random_inputs(graph: Graph, seed: int = 0) -> list[Array]:
    """One array for each input, with exactly its strides and alignment. Gaps hold random values too."""
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise GraphError(f"a seed is a whole number that is not negative, not {seed!r}")
    arrays = []
    for position, (each, fill) in enumerate(zip(graph.inputs, fills(graph), strict=True)):
        memory = _allocate(each)
        draw = functools.partial(_draw_chunk, memory, each.dtype, fill, (seed, position))
        with ThreadPoolExecutor() as pool:
            list(pool.map(draw, range(0, memory.size, _CHUNK)))
        strides = None if each.dtype == dtypes.u4 else [stride * memory.itemsize for stride in each.strides]
        arrays.append(np.ndarray(array_shape(each), memory.dtype, memory.view(np.uint8), strides=strides))
    return arrays


def _source(value: Tensor, through: tuple[str, ...] = ("cast",)) -> Tensor:
    while value.op in VIEWS or value.attrs.get("fn") in through:
        value = value.inputs[0]
    return value


def _fill_weight(found: dict[Tensor, Fill], weight: Tensor, scale: float) -> None:
    source = _source(weight)
    if source.attrs.get("fn") == "mul" and (scales := _source(source.inputs[1])) in found:
        integers = _source(source.inputs[0], through=("cast", "sub"))
        if integers.op == "input" and not integers.dtype.is_float:  # quantised: (integers - zeros) * scales
            found[scales].scale = scale * 2.5 / 2**integers.dtype.bits
            for each in topological_order([source.inputs[0]]):
                if each.op == "input" and each.dtype != integers.dtype:
                    found[each].bounds = (0, 2**integers.dtype.bits - 1)
    elif source in found and source.dtype.bits > 8:  # fp8 would lose such small values
        found[source].scale = scale


def _allocate(tensor: Tensor) -> Array:
    """Flat memory that starts on the tensor's alignment and, below 16 bytes, on no greater one."""
    size = tensor.dtype.bytes_for(tensor.span)
    boundary = max(tensor.alignment, 64)
    raw = np.empty(size + 2 * boundary, np.uint8)
    start = -raw.ctypes.data % boundary + tensor.alignment % 16
    return raw[start : start + size].view(numpy_dtype(tensor.dtype))


def _draw_chunk(memory: Array, dtype: DType, fill: Fill, seed: tuple[int, int], start: int) -> None:
    """Each chunk has its own generator, so the values do not depend on the number of threads."""
    generator, part = np.random.default_rng([*seed, start]), memory[start : start + _CHUNK]
    if dtype == dtypes.boolean:
        part[:] = generator.random(part.size, np.float32) < _MASK_KEEPS
    elif not dtype.is_float:
        part[:] = generator.integers(*fill.bounds, part.size, np.int16, endpoint=True)
    else:
        normal = generator.standard_normal(part.size, np.float64 if dtype == dtypes.f64 else np.float32)
        part[:] = (np.abs(normal) + 0.5 if fill.is_positive else normal) * fill.scale
