"""A sum that is split across blocks: how its parts meet. Every family's `g2a`, `g2k` and `g2c`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forklab.dtypes import i32
from forklab.knobs.schedule import Cluster, Raster, Reduce
from forklab.tile import Array, Axis, Constant, Grid, Index, Kernel, Piece, Program, Read, Value
from forklab.tile import less, load, pieces, unravel
from forklab_kernels.schedule import Schedule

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
    axes: tuple[Axis, ...]  # of the result tile
    finish: Finish
    _parts: Sequence[tuple[Array, tuple[Axis, ...]]] = ()

    @property
    def main_name(self) -> str:
        return f"{self.name}__partial" if self.schedule.reduce.combine == "k" else self.name

    def deliver(self, kernel: Kernel, piece: Piece, sums: Sequence[Read]) -> None:
        combine, here = self.schedule.reduce.combine, {axis: axis + 0 for axis in self.axes}
        if combine == "k":
            count = (piece.slot.high + 1, self.schedule.reduce.blocks)
            self._parts = [(_workspace(each, "scratch", count), each.axes) for each in sums]
            for (array, axes), each in zip(self._parts, sums, strict=True):
                kernel.store(load(array, piece.slot, piece.split, *axes), each)
        elif combine == "c":
            arrays = [(kernel.share(f"{each}_parts", each, each.axes), each.axes) for each in sums]
            self._finish_slice(kernel, piece, arrays, self.schedule.reduce.blocks, ())
        elif combine == "a":
            self._add_atomically(kernel, piece, sums)
        elif self.schedule.raster.form == "streamk":
            with kernel.when(less(self.grid.steps - 1, piece.stop - piece.start)):
                self.finish(kernel, piece, here, [[each] for each in sums])
            with kernel.when(less(piece.stop - piece.start, self.grid.steps)):
                self._add_atomically(kernel, piece, sums)
        else:
            self.finish(kernel, piece, here, [[each] for each in sums])

    def programs(self, main: Kernel) -> list[Program]:
        if not self._parts:
            return [main.finish()]
        schedule, elements = self.schedule, math.prod(axis.size for axis in self.axes)
        slices = (
            math.gcd(elements, 1 << max(elements // COMBINE_ELEMENTS, 1).bit_length() - 1)
            if schedule.on_gpu
            else 1
        )
        kernel = Kernel(self.name, COMBINE_THREADS, dependent=schedule.is_on("PDL"))
        order = Raster("", schedule.raster.side, schedule.raster.group)
        for piece in pieces(kernel, self.grid, order, Reduce(blocks=slices, combine="k"), Cluster(), 0):
            self._finish_slice(kernel, piece, self._parts, slices, (piece.slot,))
        return [main.finish(), kernel.finish()]

    def _finish_slice(
        self,
        kernel: Kernel,
        piece: Piece,
        arrays: Sequence[tuple[Array, tuple[Axis, ...]]],
        slices: int,
        lead: tuple[Index, ...],
    ) -> None:
        """Each of `slices` blocks takes its share of the tile from every split."""
        cuts = []
        for axis in self.axes:
            cuts.append(math.gcd(axis.size, slices))
            slices //= cuts[-1]
        spare, *corners = unravel(piece.split, (slices, *cuts))
        at = {
            axis: corner * (axis.size // cut) + kernel.axis(f"{axis}_part", axis.size // cut)
            for axis, cut, corner in zip(self.axes, cuts, corners, strict=True)
        }
        splits = range(self.schedule.reduce.blocks)
        with kernel.when(less(spare, 1)):
            parts = [
                [load(array, *lead, each, *(at[axis] for axis in axes)) for each in splits]
                for array, axes in arrays
            ]
            self.finish(kernel, piece, at, [list(each) for each in parts])

    def _add_atomically(self, kernel: Kernel, piece: Piece, sums: Sequence[Read]) -> None:
        slots = (piece.slot.high + 1,)
        places = [load(_workspace(each, "zeroed", slots), piece.slot, *each.axes) for each in sums]
        for place, each in zip(places, sums, strict=True):
            kernel.atomic_add(place, each)
        counter = load(Array.workspace("arrivals", "zeroed", i32, slots), piece.slot)
        with kernel.last_to_arrive(counter, piece.stop - piece.start, self.grid.steps):
            totals = [kernel.hold(f"{each}_total", place) for place, each in zip(places, sums, strict=True)]
            for place in places:
                kernel.store(place, Constant(0, place.dtype))
            self.finish(kernel, piece, {axis: axis + 0 for axis in self.axes}, [[each] for each in totals])


def _workspace(held: Read, role: str, lead: tuple[int, ...]) -> Array:
    shape = (*lead, *(axis.size for axis in held.axes))
    return Array.workspace(f"{held}_{role}", role, held.dtype, shape)  # type: ignore[arg-type]


def total(parts: Sequence[Value]) -> Value:
    return sum(parts[1:], parts[0])
