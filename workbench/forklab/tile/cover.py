"""The fewest elements that a ring must carry to serve some loads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from forklab.tile.access import contiguous_axis, repeats
from forklab.tile.index import Axis, Index, Symbol, index
from forklab.tile.values import Load


class Cover(NamedTuple):
    """A load, and those that it serves. Each has its positions along the axes that it does not share."""

    source: Load
    views: dict[Load, dict[Axis, Index]]


def covers(loads: Sequence[Load], transport: str) -> list[Cover]:
    if transport == "smem":  # its threads hold whole tiles, each laid out over the load's own axes
        return [Cover(each, {each: {}}) for each in loads]
    groups: dict[Load, dict[Load, int]] = {}
    for each in loads:
        first = next((other for other in groups if _rows_after(other, each)), each)
        groups.setdefault(first, {})[each] = _rows_after(first, each)
    return [
        _stretched(first, group) if len(group) > 1 else _distinct(first) for first, group in groups.items()
    ]


def _distinct(load: Load) -> Cover:
    """Each run of repeats, such as a group's scale, is read once."""
    starts: dict[Symbol, Index] = {}
    positions: dict[Axis, Index] = {}
    for axis in load.axes:
        if (run := repeats(load, axis)) > 1:
            short = Axis(f"{axis.name}_run", axis.size // run)
            starts[axis], positions[short] = short * run if short.size > 1 else index(0), axis // run
    return Cover(load.substitute(starts), {load: positions})


def _stretched(first: Load, windows: dict[Load, int]) -> Cover:
    """Windows that slide down one tile, as a filter's rows do over an image, are read as one taller tile."""
    rows = _rows(first)
    taller = Axis(f"{rows.name}_reach", rows.size + max(windows.values()))
    return Cover(
        first.substitute({rows: taller}), {each: {taller: rows + at} for each, at in windows.items()}
    )


def _rows(load: Load) -> Axis:
    return next(axis for axis in load.axes if axis is not contiguous_axis(load))


def _rows_after(first: Load, later: Load) -> int:
    """By how many rows `later` is `first` slid on; 0 if it is not, or not by whole groups of 8."""
    if first.array != later.array or first.axes != later.axes or len(first.axes) != 2:
        return 0
    rows = _rows(first)
    for one, other in zip(first.indices, later.indices, strict=True):
        if rows in one.symbols and not (other - one).terms:
            extent = (one - one.substitute({rows: index(0)})).high + 1
            offset = (other - one).constant * rows.size // extent
            fits = 0 < offset < rows.size and offset % 8 == 0
            if fits and first.substitute({rows: rows + offset}) == later:
                return offset
    return 0
