"""The depthwise tile program. Each pixel that a patch sees is loaded once, and serves every tap on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from forklab.dtypes import arithmetic_type
from forklab.tile import (
    Index,
    Program,
    Read,
    Value,
    cast,
    ceil_div,
    combined,
    less,
    minimum,
    one_tile,
    unravel,
)
from forklab.tile.index import index
from forklab_kernels.conv.depthwise.patch import Patch
from forklab_kernels.conv.implicit import biased_results, pixel_at
from forklab_kernels.formulas import Formulas
from forklab_kernels.matmul.product import Span
from forklab_kernels.schedule import Schedule

Pixels = Callable[[int], Value]  # one row of the image, by the columns from a patch's edge


def depthwise(formulas: Formulas, schedule: Schedule) -> Program:
    worker = _Worker(formulas, schedule)
    patch = worker.patch
    (_slide if patch.slides else _write_out if patch.tile.steps > 1 else _loop_over_filter)(worker)
    return worker.kernel.finish()


class _Worker:
    """Where a patch lies, and the steps that all ways through it share. A `line` is one of its rows."""

    def __init__(self, formulas: Formulas, schedule: Schedule) -> None:
        (anchor,), work, tile = formulas.region.anchors, schedule.work, schedule.tile
        images, filters, height, width = anchor.shape
        self.formulas, self.anchor, self.on_gpu = formulas, anchor, schedule.on_gpu
        self._factors: dict[Index, list[Read]] = {}
        self.patch, self.real = Patch.of(anchor, schedule), arithmetic_type(anchor.dtype)
        resident = min(schedule.resident_blocks(0, self.patch.registers), 4)
        self.kernel = kernel = schedule.kernel(formulas.region.name, resident)
        self.axes = patch, lane = (
            kernel.axis("patch", work.rows, work.rows),
            kernel.axis("channel", work.columns * tile.columns, work.columns),
        )
        patches = (images, ceil_div(width, tile.rows), ceil_div(height, tile.steps))
        piece = one_tile(kernel, ceil_div(math.prod(patches), patch.size), ceil_div(filters, lane.size))
        self.image, across, down = unravel(piece.row * patch.size + patch, patches)
        # On a GPU the last patch steps back inside the image, which spares every store its test.
        self.top, self.left = (
            Span(number, size, index(0), extent * schedule.on_gpu).position
            for number, size, extent in ((down, tile.steps, height), (across, tile.rows, width))
        )
        self.channel = piece.column * lane.size + lane

    def factors(self, row: Index) -> list[Read]:
        """One row of the filter, which is loaded when it is first asked for."""
        if row not in self._factors:
            places = ((self.channel, index(0), row, index(column)) for column in range(self.patch.taps[1]))
            taps = (self.formulas.at(self.anchor.inputs[1], each) for each in places)
            self._factors[row] = [self.kernel.hold("tap", cast(each, self.real)) for each in taps]
        return self._factors[row]

    def sums(self) -> list[Read]:
        return [self.kernel.accumulator("acc", self.axes, self.real) for _ in range(self.patch.tile.rows)]

    def columns(self, number: int) -> list[int]:
        """Of the image, from the patch's edge, under each tap of one result."""
        stride, dilation = self.anchor.attrs["stride"][1], self.anchor.attrs["dilation"][1]
        return [number * stride + column * dilation for column in range(self.patch.taps[1])]

    def pixel(self, down: Index, across: int) -> Value:
        """The image, so many of its rows and columns from the patch's corner."""
        source = self.channel // (self.anchor.shape[1] // self.anchor.attrs["groups"])
        return pixel_at(
            self.formulas, self.anchor, (self.image, self.top, self.left), source, (down, index(across))
        )

    def widened(self, pixel: Value) -> Read:
        return self.kernel.hold("pixel", cast(pixel, self.real), self.axes)

    def image_row(self, down: Index) -> Pixels:
        @cache
        def pixel(across: int) -> Value:
            # The CPU would keep a named tile in memory, and is better off loading it again.
            return self.widened(self.pixel(down, across)) if self.on_gpu else self.pixel(down, across)

        return pixel

    def add_row(self, into: list[Read], onto: list[Read], pixel: Pixels, row: Index) -> None:
        """A line's sums, after one more row of the filter. `onto` has them so far, or is empty."""
        for number, held in enumerate(into):
            seen = [pixel(across) for across in self.columns(number)]
            products = [x * y for x, y in zip(seen, self.factors(row), strict=True)]
            self.kernel.assign(held, combined("add", [*onto[number : number + 1], *products]))

    def store(self, line: Index, sums: list[Read]) -> None:
        for number, held in enumerate(sums):
            at = (self.image, self.top + line, self.left + number)
            for place, value in biased_results(self.formulas, self.anchor, at, self.channel, held):
                self.kernel.store(place, value)


def _loop_over_filter(worker: _Worker) -> None:
    """A patch of one line takes the filter a row at a time."""
    sums = worker.sums()
    for row in worker.kernel.loop("tap_row", 0, worker.patch.taps[0]):
        worker.add_row(sums, sums, worker.image_row(row * worker.anchor.attrs["dilation"][0]), row)
    worker.store(index(0), sums)


def _write_out(worker: _Worker) -> None:
    """No loop: the lines are summed in the order in which they meet the image's rows."""
    sums, image_row = cache(lambda line: worker.sums()), cache(worker.image_row)
    for down, line, row in worker.patch.meetings:
        worker.add_row(sums(line), sums(line), image_row(index(down)), index(row))
        if row == worker.patch.taps[0] - 1:
            worker.store(index(line), sums(line))


def _slide(worker: _Worker) -> None:
    """A loop down the image, loading a row ahead. Each turn hands each open line to the filter's next row."""
    kernel, lines, tall = worker.kernel, worker.patch.tile.steps, worker.patch.taps[0]
    columns = sorted({each for number in range(worker.patch.tile.rows) for each in worker.columns(number)})
    pixels = {each: worker.widened(worker.pixel(index(0), each)) for each in columns}
    for row in range(tall):
        worker.factors(index(row))  # ahead of the loop
    sums, last = [worker.sums() for _ in range(tall)], lines + tall - 2
    for down in kernel.loop("down", 0, last + 1):
        below = minimum(down + 1, last)
        ahead = {each: kernel.hold("ahead", worker.pixel(below, each), worker.axes) for each in columns}
        for row in reversed(range(tall)):
            line = down - row
            with kernel.when(less(-1, line) & less(line, lines)):
                worker.add_row(sums[row], sums[row - 1] if row else [], pixels.__getitem__, index(row))
                if row == tall - 1:
                    worker.store(line, sums[row])
        # Widening waits for the load, so it comes last.
        for each in columns:
            kernel.assign(pixels[each], ahead[each])
