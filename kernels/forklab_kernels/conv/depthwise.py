"""Depthwise convolution. It has no sum over channels for a tensor core, so threads slide along the rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from forklab.dtypes import arithmetic_type
from forklab.engines import Engine, Region
from forklab.knobs import Choices, builtin
from forklab.knobs.schedule import Cluster, Raster, Reduce, Tile, Work
from forklab.targets import Target
from forklab.tile import Grid, Program, Value, cast, ceil_div, pieces, unravel
from forklab.tile.index import index
from forklab_kernels import cpu
from forklab_kernels.conv.engines import declining
from forklab_kernels.conv.implicit import biased_results, image_at
from forklab_kernels.formulas import Formulas
from forklab_kernels.rates import Rates
from forklab_kernels.schedule import Schedule, at_least, dependent_launches, require, texts

MOST_SUMS = 128  # in one thread


def depthwise(formulas: Formulas, schedule: Schedule) -> Program:
    """A worker takes a strip of `TILE` rows' worth of neighbouring pixels, for `TILE` columns of channels.

    Each pixel of the image that the strip sees is loaded once, and serves every tap that falls on it.
    """
    (anchor,), work, tile = formulas.region.anchors, schedule.work, schedule.tile
    images, filters, height, width = anchor.shape
    weight, real = anchor.inputs[1], arithmetic_type(anchor.dtype)
    kernel = schedule.kernel(formulas.region.name)
    strip = kernel.axis("strip", work.rows, work.rows)
    lane = kernel.axis("channel", work.columns * tile.columns, work.columns)
    strips = (images, ceil_div(width, tile.rows), height)
    grid = Grid(1, ceil_div(math.prod(strips), strip.size), ceil_div(filters, lane.size), 1)
    for piece in pieces(kernel, grid, Raster(), Reduce(), Cluster(), 0):
        image, left, y = unravel(piece.row * strip.size + strip, strips)
        pixels = [(image, y, left * tile.rows + each) for each in range(tile.rows)]
        channel = piece.column * lane.size + lane
        source = channel // (filters // anchor.attrs["groups"])
        sums = [kernel.accumulator("acc", (strip, lane), real) for _ in pixels]
        for row in kernel.loop("tap_row", 0, weight.shape[2]):
            taps = [(row, index(column)) for column in range(weight.shape[3])]
            weights = [
                kernel.hold("tap", cast(formulas.at(weight, (channel, index(0), *tap)), real)) for tap in taps
            ]
            for pixel, held in zip(pixels, sums, strict=True):
                total: Value = held
                for tap, factor in zip(taps, weights, strict=True):
                    total = total + image_at(formulas, anchor, pixel, source, tap) * factor
                kernel.assign(held, total)
        for pixel, held in zip(pixels, sums, strict=True):
            for place, value in biased_results(formulas, anchor, pixel, channel, held):
                kernel.store(place, value)
    return kernel.finish()


class DepthwiseEngine(Engine):
    name = "conv_depthwise"
    case = "depthwise"
    knobs = (builtin.WORK, builtin.TILE, builtin.PDL, builtin.APPROXIMATE)

    def caps(self, region: Region, target: Target) -> float | str:
        return declining(region, self.case) or 1.0

    def offers(self, region: Region, target: Target, key: str, chosen: Choices) -> Iterable[str]:
        schedule, (anchor,) = Schedule.of(target, chosen), region.anchors
        _, filters, _, width = anchor.shape
        if key == "PDL":
            return dependent_launches(region, target)
        if not schedule.on_gpu:
            return texts(cpu.depthwise_offers(anchor, schedule, key))
        if key == "WORK":
            sides = (4, 8, 16, 32) if anchor.strides[1] == 1 else (1, 2)
            return texts(Work("t", threads // side, side) for threads in (128, 256) for side in sides)
        runs = [
            each for each in (1, 2, 4, 8) if each == 1 or each * schedule.work.columns <= at_least(filters)
        ]
        lengths = [each for each in (1, 2, 4, 7, 8, 14) if each <= max(width, 1)]
        return texts(Tile("", length, run) for length in lengths for run in runs if length * run <= 64)

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule = Schedule.of(target, chosen)
        schedule.check_common()
        require(schedule.work.unit != "w", "this kernel has no dot, so it takes a grid of threads")
        if schedule.has("TILE"):
            tile = schedule.tile
            require(
                tile.rows > 0 and tile.steps == 1 and not tile.instruction,
                "TILE is each thread's pixels by channels here",
            )
            require(
                tile.rows * (tile.columns if schedule.on_gpu else 1) <= MOST_SUMS,
                f"a thread keeps {MOST_SUMS} sums at most",
            )

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float:
        """Instructions issued, counting the threads that overhang, over how well they hide latency."""
        schedule, (anchor,), rates = Schedule.of(target, chosen), region.anchors, Rates.of(target)
        if not schedule.on_gpu:
            return cpu.depthwise_microseconds(anchor, schedule)
        (images, filters, height, width), (_, _, tall, wide) = anchor.shape, anchor.inputs[1].shape
        work, tile = schedule.work, schedule.tile
        blocks = ceil_div(images * height * ceil_div(width, tile.rows), work.rows) * ceil_div(
            filters, work.columns * tile.columns
        )
        seen = min(
            tile.rows * wide,
            (tile.rows - 1) * anchor.attrs["stride"][1] + (wide - 1) * anchor.attrs["dilation"][1] + 1,
        )
        line = work.columns * tile.columns * anchor.dtype.bits / 8
        loading = (
            (4 + 4 * max(64 / line, 1) * tile.columns / 4)
            if anchor.strides[1] == 1
            else 4 * tile.columns * tile.rows**0.5
        )
        each = tall * (tile.rows * wide * tile.columns + (seen + wide) * (tile.columns + loading)) + 60
        registers = 32 + tile.columns * (tile.rows + wide + seen)
        warps = (
            min(schedule.resident_blocks(0, registers), ceil_div(blocks, target.units))
            * schedule.threads
            / 32
        )
        busy = (
            ceil_div(blocks, target.units)
            * schedule.threads
            * each
            / rates.operations
            * (1 + 4 / max(warps, 1))
        )
        return rates.launch * (1 - 0.2 * schedule.is_on("PDL")) + busy * max(registers / 255, 1) ** 4

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule = Schedule.of(target, chosen)
        return [depthwise(Formulas(region, coarse=schedule.is_on("APPROXIMATE")), schedule)]
