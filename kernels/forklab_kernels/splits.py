"""A sum that is split across blocks: how its parts meet. Every family's `g2a`, `g2k` and `g2c`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forklab.dtypes import i32
from forklab.knobs.schedule import Cluster, Raster, Reduce
from forklab.tile import (
    Array,
    Axis,
    Constant,
    Cut,
    Grid,
    Index,
    Kernel,
    Piece,
    Program,
    Read,
    Value,
    less,
    load,
    pieces,
    unravel,
)
from forklab.tile.memory import Role
from forklab_kernels.schedule import Schedule, at_least, require

# Called with the kernel, the piece, where each axis now points, and for each sum its value in each split.
Finish = Callable[[Kernel, Piece, dict[Axis, Index], list[list[Value]]], None]

COMBINE_THREADS = 128
COMBINE_ELEMENTS = 512  # of a tile, for one block of the second kernel


@dataclass
class Splits:
    """`deliver` ends each piece of the main kernel; `programs` then gives it and any that must follow."""

    name: str
    schedule: Schedule
    grid: Grid
    extents: dict[Axis, int]  # the result tile's axes, and how much of each can lie inside the problem
    finish: Finish
    _parts: Sequence[tuple[Array, tuple[Axis, ...]]] = ()

    def deliver(self, kernel: Kernel, piece: Piece, sums: Sequence[Read]) -> None:
        reduce = self.schedule.reduce
        if reduce.combine == "k":
            count = (piece.slot.high + 1, reduce.blocks)
            self._parts = [(self._workspace(each, "scratch", count), each.axes) for each in sums]
            for (array, axes), each in zip(self._parts, sums, strict=True):
                kernel.store(load(array, piece.slot, piece.split, *axes), each)
        elif reduce.combine == "c":
            cuts, at = self._slice(kernel, piece, reduce.blocks)
            self.finish(kernel, piece, at, [kernel.share(f"{each}_parts", each, cuts) for each in sums])
        elif reduce.combine == "a":
            self._add_atomically(kernel, piece, sums)
        elif self.schedule.raster.form == "streamk":
            with kernel.when(less(self.grid.steps - 1, piece.stop - piece.start)):
                self._finish_whole(kernel, piece, sums)
            with kernel.when(less(piece.stop - piece.start, self.grid.steps)):
                self._add_atomically(kernel, piece, sums)
        else:
            self._finish_whole(kernel, piece, sums)

    def programs(self, main: Kernel) -> list[Program]:
        if not self._parts:
            return [main.finish()]
        schedule, elements = self.schedule, math.prod(self.extents.values())
        slices = math.gcd(elements, at_least(elements // COMBINE_ELEMENTS)) if schedule.on_gpu else 1
        kernel = Kernel(self.name, COMBINE_THREADS, dependent=schedule.is_on("PDL"))
        order = Raster("", schedule.raster.side, schedule.raster.group)
        splits = range(schedule.reduce.blocks)
        for piece in pieces(kernel, self.grid, order, Reduce(blocks=slices, combine="k"), Cluster(), 0):
            _, at = self._slice(kernel, piece, slices)
            parts: list[list[Value]] = [
                [load(array, piece.slot, split, *(at[axis] for axis in axes)) for split in splits]
                for array, axes in self._parts
            ]
            self.finish(kernel, piece, at, parts)
        return [main.finish(), kernel.finish()]

    def _slice(self, kernel: Kernel, piece: Piece, slices: int) -> tuple[list[Cut], dict[Axis, Index]]:
        """The tile cut into `slices`, and where the axes point in the slice that this block finishes."""
        cuts = []
        for axis, extent in self.extents.items():
            count = math.gcd(extent, slices)
            cuts.append(Cut(axis, count, kernel.axis(f"{axis}_part", extent // count)))
            slices //= count
        corners = unravel(piece.split, tuple(cut.pieces for cut in cuts))
        pairs = zip(cuts, corners, strict=True)
        return cuts, {cut.axis: corner * cut.part.size + cut.part for cut, corner in pairs}

    def _finish_whole(self, kernel: Kernel, piece: Piece, sums: Sequence[Read]) -> None:
        self.finish(kernel, piece, {axis: axis + 0 for axis in self.extents}, [[each] for each in sums])

    def _add_atomically(self, kernel: Kernel, piece: Piece, sums: Sequence[Read]) -> None:
        slots = (piece.slot.high + 1,)
        places = [load(self._workspace(each, "zeroed", slots), piece.slot, *each.axes) for each in sums]
        for place, each in zip(places, sums, strict=True):
            kernel.atomic_add(place, each)
        counter = load(Array.workspace("arrivals", "zeroed", i32, slots), piece.slot)
        with kernel.last_to_arrive(counter, piece.stop - piece.start, self.grid.steps):
            totals = [kernel.hold(f"{each}_total", place) for place, each in zip(places, sums, strict=True)]
            for place in places:
                kernel.store(place, Constant(0, place.dtype))
            self._finish_whole(kernel, piece, totals)

    def _workspace(self, held: Read, role: Role, lead: tuple[int, ...]) -> Array:
        shape = (*lead, *(self.extents[axis] for axis in held.axes))
        return Array.workspace(f"{held}_{role}", role, held.dtype, shape)


def check_slices(schedule: Schedule, elements: int) -> None:
    """A cluster's blocks each finish an equal slice of a tile of `elements`."""
    reduce = schedule.reduce
    rule = f"{reduce.blocks} blocks cannot each finish an equal slice of {elements} results"
    require(reduce.combine != "c" or elements % reduce.blocks == 0, rule)


def main_name(name: str, schedule: Schedule) -> str:
    """The region's own name goes to the kernel that stores its results."""
    return f"{name}__partial" if schedule.reduce.combine == "k" else name
