"""Arithmetic on shapes and strides. Strides count elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from forklab.errors import ShapeError

Shape = tuple[int, ...]

MAX_RANK = 12
MAX_ELEMENTS = 2**48


def integers(values: Any, what: str) -> Shape:
    """One integer or a sequence of them, as a tuple."""
    try:
        return tuple(map(operator.index, values if isinstance(values, Sequence) else [values]))
    except TypeError:
        raise ShapeError(f"{what} must be integers, not {values!r}") from None


def checked_shape(values: Any) -> Shape:
    shape = integers(values, "sizes")
    if len(shape) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}")
    if any(size < 0 for size in shape):
        raise ShapeError(f"sizes cannot be negative: {shape}")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ShapeError(f"a tensor has at most 2**48 elements; {shape} has more")
    return shape


def axis_index(axis: int, rank: int) -> int:
    """An axis, which may count from the end, as a position."""
    (axis,) = integers([axis], "dimensions")
    if not -rank <= axis < rank:
        raise ShapeError(f"dimension {axis} is out of range for a tensor with {rank} dimensions")
    return axis % rank


def sorted_axes(axes: int | Sequence[int] | None, rank: int) -> Shape:
    """Distinct axes as ascending positions. None stands for all of them."""
    if axes is None:
        return tuple(range(rank))
    positions = sorted(axis_index(axis, rank) for axis in integers(axes, "dimensions"))
    if len(set(positions)) != len(positions):
        raise ShapeError(f"dimensions {axes} name one dimension twice")
    return tuple(positions)


def broadcast_shapes(what: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        wanted = set(sizes) - {1}
        if len(wanted) > 1:
            raise ShapeError(f"{what}: shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(wanted.pop() if wanted else 1)
    return tuple(result)


def require_broadcast(what: str, shape: Shape, target: Shape) -> None:
    if broadcast_shapes(what, shape, target) != target:
        raise ShapeError(f"{what}: shape {shape} does not broadcast to {target}")


def dense_strides(shape: Shape, like: Sequence[int] | None = None) -> Shape:
    """Strides that leave no gaps, with the axes in the memory order of the strides `like`, else row-major."""
    order = list(range(len(shape)))
    if like is not None:
        # An axis of size one, or a broadcast one, says nothing about the order, so it keeps its place.
        telling = [axis for axis in order if shape[axis] != 1 and like[axis] != 0]
        for place, axis in zip(telling, sorted(telling, key=lambda each: -like[each]), strict=True):
            order[place] = axis
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def channels_last(shape: Shape) -> Shape:
    """The NHWC strides of a tensor whose logical shape is (n, c, h, w)."""
    _, channels, height, width = (max(size, 1) for size in shape)
    return (height * width * channels, 1, width * channels, channels)


def same_layout(shape: Shape, first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def is_dense(shape: Shape, strides: Shape) -> bool:
    return same_layout(shape, strides, dense_strides(shape, strides))


def is_disjoint(shape: Shape, strides: Shape) -> bool:
    """Whether each dimension steps over all that the finer ones cover, so that no two elements meet."""
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < covered and 0 not in shape:
            return False
        covered += (size - 1) * stride
    return True


def span(shape: Shape, strides: Shape) -> int:
    """How many elements of memory lie from the first element to the last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides that show the same memory as `new_shape`, or None where that takes a copy."""
    if 0 in shape:
        return dense_strides(new_shape)
    runs: list[tuple[int, int]] = []  # (elements, stride) of each evenly spaced run, outermost first
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            joins = bool(runs) and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if joins else size, stride))
    result = []
    left, step = 1, 1
    for size in reversed(new_shape):
        if left == 1 and size != 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))
