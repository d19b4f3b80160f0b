"""What the form of a load's indices proves about how it can be moved."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache

from forklab.tile.index import Axis, Index, Symbol, index, ravel
from forklab.tile.values import Load

VECTOR_BITS = 128
LINE_BITS = 1024  # of the caches, and of one pass over the banks of shared memory
LARGEST_BOX = 256


def _in_runs(axis: Axis, width: int) -> tuple[dict[Symbol, Index], Symbol]:
    """Rewrite `axis` as runs of `width` elements. Returns the substitution and the position in a run."""
    element = Symbol("element", 0, width - 1)
    return {axis: Symbol("run", 0, max(axis.size // width - 1, 0)) * width + element}, element


@lru_cache(maxsize=4096)
def vector_width(load: Load, axis: Axis) -> int:
    """The longest runs along `axis` that are contiguous, aligned, and each wholly in or out of bounds."""
    width = min(VECTOR_BITS, load.array.buffer.alignment * 8) // load.dtype.bits
    while width > 1:
        if axis.size % width == 0:
            runs, element = _in_runs(axis, width)
            start = load.address.substitute(runs) - element
            uniform = [start, *(guard.substitute(runs) // width for guard in load.guards)]
            if start.is_multiple_of(width) and not any(element in each.symbols for each in uniform):
                return width
        width //= 2
    return 1


@lru_cache(maxsize=4096)
def contiguous_axis(load: Load) -> Axis:
    """The axis whose first step moves least far in memory, among those that move at all."""
    origin = dict.fromkeys(load.address.symbols, index(0))

    def distance(axis: Axis) -> float:
        moving = Index({atom: f for atom, f in load.address.terms.items() if axis in atom.symbols}, 0)
        step = moving.substitute(origin | {axis: index(1)}) - moving.substitute(origin)
        return abs(step.constant) or float("inf")

    return min(reversed(load.axes), key=distance)


@lru_cache(maxsize=4096)
def repeats(load: Load, axis: Axis) -> int:
    """The longest runs along `axis`, a power of two, in which every position reads the same element."""
    width = 1
    while axis.size % (2 * width) == 0:
        runs, element = _in_runs(axis, 2 * width)
        uniform = [
            load.address.substitute(runs),
            *(guard.substitute(runs) // (2 * width) for guard in load.guards),
        ]
        if any(element in each.symbols for each in uniform):
            break
        width *= 2
    return width


def is_minor(load: Load) -> bool:
    """A vector, or a tile that repeats its elements, such as group scales. It need not be staged."""
    unguarded = Load(replace(load.array, shape=(2**62,) * len(load.indices)), load.indices)
    return len(load.axes) < 2 or any(repeats(unguarded, axis) > 1 for axis in load.axes)


@dataclass(frozen=True)
class Side:
    """One dimension of a box: `extent` elements from `start`, of `size` that lie `stride` apart."""

    dimension: int  # of the array
    start: Index
    extent: int
    size: int
    stride: int


def box(load: Load) -> tuple[Side, ...] | None:
    """The load as a box that the copy engine can move, fastest side first, or None if it is not one."""
    array, inner = load.array, contiguous_axis(load)
    unit = VECTOR_BITS // load.dtype.bits
    outer = [axis for axis in load.axes if axis is not inner]
    if load.mask or len(outer) > 1 or array.buffer.alignment < 16 or array.offset % unit:
        return None
    moving: dict[Index, Side] = {}
    fixed = []
    for dimension, position in enumerate(load.indices):
        size, stride = array.shape[dimension], array.strides[dimension]
        start = position.substitute(dict.fromkeys(load.axes, index(0)))
        local = position - start
        side = Side(dimension, start, local.high + 1, size, stride if size > 1 or local == inner else unit)
        if local.symbols != set(local.axes) or local.low < 0 or local in moving:
            return None
        if local.terms:
            moving[local] = side
        elif position.low < 0 or position.high >= size or (stride and size > 1):
            fixed.append(side)
    first = moving.pop(inner, None)
    if first is None or first.stride != 1 or first.extent % unit or not first.start.is_multiple_of(unit):
        return None
    for order in itertools.permutations(moving):
        rest = (*(moving[local] for local in reversed(order)), *fixed)
        if ravel(order, tuple(moving[local].extent for local in order)) == sum(outer, index(0)):
            strided = all(side.stride > 0 and side.stride % unit == 0 for side in rest)
            # A longer side is moved in parts, each of which must start on a 128-byte line of shared memory.
            line = LINE_BITS // load.dtype.bits if not order else 2 * unit
            parts = [(first, line), *((side, 8 if len(order) == 1 else 0) for side in rest)]
            small = all(
                side.extent <= LARGEST_BOX or (step and side.extent % step == 0) for side, step in parts
            )
            whole_bytes = first.size * load.dtype.bits % 8 == 0
            return (first, *rest) if strided and small and whole_bytes and len(rest) < 5 else None
    return None


def refusal(load: Load, transport: str) -> str | None:
    """Why `transport` cannot carry `load`, or None if it can."""
    bits = vector_width(load, contiguous_axis(load)) * load.dtype.bits
    if transport == "smem-tma" and box(load) is None:
        return "smem-tma needs operands that are boxes whose rows are contiguous and 16-byte aligned"
    if transport == "smem-async" and bits < 32:
        return "smem-async needs operands whose rows are contiguous and 4-byte aligned"
    if transport == "smem" and bits < 8:
        return "smem needs 4-bit operands whose rows are contiguous whole bytes"
    return None
