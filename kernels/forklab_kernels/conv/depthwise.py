"""Depthwise convolution. It has no sum over channels for a tensor core, so threads slide along the rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from forklab.dtypes import arithmetic_type
from forklab.engines import Engine, Region
from forklab.graph import Tensor
from forklab.knobs import Choices, builtin
from forklab.knobs.schedule import Cluster, Raster, Reduce, Tile, Work
from forklab.targets import Target
from forklab.tile import Grid, Index, Program, Read, cast, ceil_div, pieces, unravel
from forklab.tile.index import index
from forklab_kernels import amd, cpu
from forklab_kernels.conv.engines import declining
from forklab_kernels.conv.implicit import biased_results, image_at
from forklab_kernels.formulas import Formulas
from forklab_kernels.rates import Rates, overlapped
from forklab_kernels.schedule import Schedule, at_least, dependent_launches, require, texts
from forklab_kernels.splits import total

MOST_HELD = 224  # in one thread


def depthwise(formulas: Formulas, schedule: Schedule) -> Program:
    """Under `TILE=f14x2/k7` a worker takes a strip of 14 pixels by 2 channels, on 7 image rows in turn.

    Each pixel that a strip sees is loaded once, and serves every tap that falls on it. A worker that takes
    several rows keeps its whole filter in registers; otherwise it holds one row of the filter at a time.
    """
    (anchor,), work, tile = formulas.region.anchors, schedule.work, schedule.tile
    images, filters, height, width = anchor.shape
    weight, real = anchor.inputs[1], arithmetic_type(anchor.dtype)
    tall, wide = weight.shape[2:]
    kernel = schedule.kernel(
        formulas.region.name, min(schedule.resident_blocks(0, _registers(anchor, tile)), 4)
    )
    strip = kernel.axis("strip", work.rows, work.rows)
    lane = kernel.axis("channel", work.columns * tile.columns, work.columns)
    strips = (images, ceil_div(width, tile.rows), ceil_div(height, tile.steps))
    grid = Grid(1, ceil_div(math.prod(strips), strip.size), ceil_div(filters, lane.size), 1)

    def filter_row(channel: Index, row: Index) -> list[Read]:
        taps = (formulas.at(weight, (channel, index(0), row, index(column))) for column in range(wide))
        return [kernel.hold("tap", cast(each, real)) for each in taps]

    for piece in pieces(kernel, grid, Raster(), Reduce(), Cluster(), 0):
        image, left, top = unravel(piece.row * strip.size + strip, strips)
        channel = piece.column * lane.size + lane
        source = channel // (filters // anchor.attrs["groups"])
        kept = {index(row): filter_row(channel, index(row)) for row in range(tall) if tile.steps > 1}
        for down in kernel.loop("down", 0, tile.steps):
            pixels = [(image, top * tile.steps + down, left * tile.rows + each) for each in range(tile.rows)]
            sums = [kernel.accumulator("acc", (strip, lane), real) for _ in pixels]
            for row in kept or kernel.loop("tap_row", 0, tall):
                factors = kept.get(row) or filter_row(channel, row)
                for pixel, held in zip(pixels, sums, strict=True):
                    seen = (
                        image_at(formulas, anchor, pixel, source, (row, index(each))) for each in range(wide)
                    )
                    kernel.assign(held, total([held, *(x * y for x, y in zip(seen, factors, strict=True))]))
            for pixel, held in zip(pixels, sums, strict=True):
                for place, value in biased_results(formulas, anchor, pixel, channel, held):
                    kernel.store(place, value)
    return kernel.finish()


def _seen(anchor: Tensor, tile: Tile) -> int:
    """How many pixels of one image row a strip reads."""
    wide = anchor.inputs[1].shape[3]
    reach = (tile.rows - 1) * anchor.attrs["stride"][1] + (wide - 1) * anchor.attrs["dilation"][1] + 1
    return int(min(tile.rows * wide, reach))


def _registers(anchor: Tensor, tile: Tile) -> int:
    _, _, tall, wide = anchor.inputs[1].shape
    held = tile.rows + wide * (tall if tile.steps > 1 else 1) + _seen(anchor, tile) // 2
    return 20 + tile.columns * held * arithmetic_type(anchor.dtype).bits // 32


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
        heights = [each for each in (1, 4, 7, 8) if each <= max(anchor.shape[2], 1)]
        tiles = (Tile("", length, run, height) for length in lengths for run in runs for height in heights)
        return texts(each for each in tiles if each == Tile("", 1, 1) or _registers(anchor, each) <= 200)

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule = Schedule.of(target, chosen)
        schedule.check_common()
        require(schedule.work.unit != "w", "this kernel has no dot, so it takes a grid of threads")
        if schedule.has("TILE"):
            tile, taps = schedule.tile, math.prod(region.anchors[0].inputs[1].shape[2:])
            require(tile.rows > 0 and not tile.instruction, "TILE is each thread's pixels by channels here")
            held = (tile.rows + taps * (tile.steps > 1)) * (tile.columns if schedule.on_gpu else 1)
            require(held <= MOST_HELD, f"a thread keeps {MOST_HELD} sums and taps at most")

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float:
        """Operations and passes through the first-level cache, counting the threads that overhang."""
        schedule, (anchor,), rates = Schedule.of(target, chosen), region.anchors, Rates.of(target)
        if not schedule.on_gpu:
            return cpu.depthwise_microseconds(anchor, schedule)
        (images, filters, height, width), (_, _, tall, wide) = anchor.shape, anchor.inputs[1].shape
        work, tile, seen = schedule.work, schedule.tile, _seen(anchor, schedule.tile)
        strips = images * ceil_div(height, tile.steps) * ceil_div(width, tile.rows)
        crowd = rates.crowding(
            ceil_div(strips, work.rows) * ceil_div(filters, work.columns * tile.columns), 1
        )
        lines = (
            32 / work.columns if anchor.strides[1] == 1 else 32 * tile.columns
        )  # that one load of a warp touches
        operations = tile.steps * (
            tall * (tile.rows * wide * tile.columns + seen * (tile.columns + 3)) + 6 * tile.rows
        )
        passes = tile.steps * (tall * seen + tile.rows) * lines + tall * wide * tile.columns * work.columns
        registers = _registers(anchor, tile)
        warps = min(schedule.resident_blocks(0, registers), crowd) * schedule.threads / target.lanes
        busy = (
            crowd
            * schedule.threads
            * overlapped(2, operations + 60, 4 * passes)
            / rates.operations
            * (1 + 10 / warps)
        )
        time = rates.launch + rates.latency + overlapped(3, busy, region.graph.bytes / rates.memory)
        time *= amd.depthwise_penalty(schedule, registers)
        return time * max(registers / 200, 1) ** 4 * schedule.small_gains

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule = Schedule.of(target, chosen)
        return [depthwise(Formulas(region, coarse=schedule.is_on("APPROXIMATE")), schedule)]
