"""Depthwise convolution. It has no sum over channels for a tensor core, so threads slide along the rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from forklab.dtypes import arithmetic_type
from forklab.engines import Engine, Region
from forklab.graph import Tensor
from forklab.knobs import Choices, builtin
from forklab.knobs.schedule import Tile, Work
from forklab.targets import Target
from forklab.tile import Index, Program, Read, Value, cast, ceil_div, combined, one_tile, unravel
from forklab.tile.index import index
from forklab_kernels import amd, cpu
from forklab_kernels.conv.engines import declining
from forklab_kernels.conv.implicit import biased_results, image_at
from forklab_kernels.formulas import Formulas, Indices
from forklab_kernels.matmul.product import Span
from forklab_kernels.rates import Rates, overlapped
from forklab_kernels.schedule import Schedule, at_least, dependent_launches, even_parts, require, texts

MOST_HELD = 224  # in one thread
MOST_PRODUCTS = 16384  # a bound on the size of unrolled code


@dataclass(frozen=True)
class Weights:
    """Fitted, like `Rates`. The first group counts a thread's operations."""

    per_load: float = 2.4
    per_element: float = 2.2  # to widen it
    per_result: float = 1.3
    per_thread: float = 21.0
    per_line: float = 0.79  # of the first-level cache, for each that a warp's load touches
    alone: float = 6.1  # how much one warp on a multiprocessor loses to its own waits
    looping: float = 1.5  # what that is multiplied by where each row of the filter is waited for in turn
    tail: float = 0.11  # the share of one block's life that nothing hides
    sharpness: float = 2.0


WEIGHTS = Weights()


def depthwise(formulas: Formulas, schedule: Schedule) -> Program:
    """Under `TILE=f7x2/k4` a worker takes a patch of 7 pixels on each of 4 image rows, by 2 channels.

    Each pixel that a patch sees is loaded once, and serves every tap that falls on it. A patch of one row
    loops over the filter's rows; a taller one is written out, in the order in which it meets the image's.
    """
    (anchor,), work, tile = formulas.region.anchors, schedule.work, schedule.tile
    images, filters, height, width = anchor.shape
    weight, real = anchor.inputs[1], arithmetic_type(anchor.dtype)
    (tall, wide), strides, dilations = weight.shape[2:], anchor.attrs["stride"], anchor.attrs["dilation"]
    kernel = schedule.kernel(
        formulas.region.name, min(schedule.resident_blocks(0, _registers(anchor, tile)), 4)
    )
    patch = kernel.axis("patch", work.rows, work.rows)
    lane = kernel.axis("channel", work.columns * tile.columns, work.columns)
    patches = (images, ceil_div(width, tile.rows), ceil_div(height, tile.steps))
    piece = one_tile(kernel, ceil_div(math.prod(patches), patch.size), ceil_div(filters, lane.size))
    image, across, down = unravel(piece.row * patch.size + patch, patches)
    # On a GPU the last patch steps back inside the image, which spares every store its test.
    top, left = (
        Span(number, size, index(0), extent * schedule.on_gpu).position
        for number, size, extent in ((down, tile.steps, height), (across, tile.rows, width))
    )
    channel = piece.column * lane.size + lane
    source = channel // (filters // anchor.attrs["groups"])

    @cache
    def factors(row: Index) -> list[Read]:
        taps = (formulas.at(weight, (channel, index(0), row, index(column))) for column in range(wide))
        return [kernel.hold("tap", cast(each, real)) for each in taps]

    @cache
    def sums(line: int) -> dict[Indices, Read]:
        pixels = ((image, top + line, left + each) for each in range(tile.rows))
        return {pixel: kernel.accumulator("acc", (patch, lane), real) for pixel in pixels}

    pixels_read: dict[tuple[Index, int], Value] = {}

    def pixel_under(line: int, number: int, row: Index, column: int) -> Value:
        key = (line * strides[0] + row * dilations[0], number * strides[1] + column * dilations[1])
        if key not in pixels_read:
            value = image_at(
                formulas, anchor, (image, top + line, left + number), source, (row, index(column))
            )
            # The CPU would keep a named tile in memory, and is better off loading it again.
            pixels_read[key] = (
                kernel.hold("pixel", cast(value, real), (patch, lane)) if schedule.on_gpu else value
            )
        return pixels_read[key]

    def add(line: int, row: Index) -> None:
        for number, held in enumerate(sums(line).values()):
            seen = [pixel_under(line, number, row, column) for column in range(wide)]
            products = [x * y for x, y in zip(seen, factors(row), strict=True)]
            kernel.assign(held, combined("add", [held, *products]))

    def store(line: int) -> None:
        for pixel, held in sums(line).items():
            for place, value in biased_results(formulas, anchor, pixel, channel, held):
                kernel.store(place, value)

    if tile.steps == 1:
        sums(0)  # ahead of the loop
        for turn in kernel.loop("tap_row", 0, tall):
            add(0, turn)
        store(0)
    else:
        for _, line, row in _meetings(anchor, tile):
            add(line, index(row))
            if row == tall - 1:
                store(line)
    return kernel.finish()


def _meetings(anchor: Tensor, tile: Tile) -> list[tuple[int, int, int]]:
    """Each image row that a patch reads, with the rows of the patch and of the filter that meet on it."""
    stride, dilation, tall = anchor.attrs["stride"][0], anchor.attrs["dilation"][0], anchor.inputs[1].shape[2]
    return sorted(
        (line * stride + row * dilation, line, row) for line in range(tile.steps) for row in range(tall)
    )


def _seen(anchor: Tensor, tile: Tile) -> int:
    """How many pixels of one image row a patch reads."""
    wide = anchor.inputs[1].shape[3]
    reach = (tile.rows - 1) * anchor.attrs["stride"][1] + (wide - 1) * anchor.attrs["dilation"][1] + 1
    return int(min(tile.rows * wide, reach))


def _products(anchor: Tensor, tile: Tile) -> int:
    """How many multiply-adds are written out."""
    _, _, tall, wide = anchor.inputs[1].shape
    return tile.rows * tile.columns * wide * (tile.steps * tall if tile.steps > 1 else 1)


def _registers(anchor: Tensor, tile: Tile) -> int:
    _, _, tall, wide = anchor.inputs[1].shape
    held = (tile.rows + wide) * min(tile.steps, tall) + _seen(anchor, tile) // 2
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
            widest = min(at_least(filters), 32)  # a warp's loads should fill whole sectors of the cache
            sides = (max(widest // 2, 1), widest) if anchor.strides[1] == 1 else (1, 2)
            return texts(Work("t", threads // side, side) for threads in (128, 256) for side in sides)
        runs = [
            each for each in (1, 2, 4, 8) if each == 1 or each * schedule.work.columns <= at_least(filters)
        ]
        lengths, heights = (
            even_parts(width, (1, 2, 4, 7, 8, 10, 14)),
            even_parts(anchor.shape[2], (1, 2, 4, 6, 7, 8)),
        )
        tiles = (Tile("", length, run, height) for length in lengths for run in runs for height in heights)
        fitting = (
            each for each in tiles if _registers(anchor, each) <= 200 and _products(anchor, each) <= 2500
        )
        return texts([Tile("", 1, 1), *fitting])

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule = Schedule.of(target, chosen)
        schedule.check_common()
        require(schedule.work.unit != "w", "this kernel has no dot, so it takes a grid of threads")
        if schedule.has("TILE"):
            tile, taps = schedule.tile, math.prod(region.anchors[0].inputs[1].shape[2:])
            written = _products(region.anchors[0], tile) // (1 if schedule.on_gpu else max(tile.columns, 1))
            require(written <= MOST_PRODUCTS, f"a patch writes out {MOST_PRODUCTS} multiply-adds at most")
            require(tile.rows > 0 and not tile.instruction, "TILE is each thread's pixels by channels here")
            held = (tile.rows + taps * (tile.steps > 1)) * (tile.columns if schedule.on_gpu else 1)
            require(held <= MOST_HELD, f"a thread keeps {MOST_HELD} sums and taps at most")

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float:
        """Operations and passes through the first-level cache, counting the threads that overhang."""
        schedule, (anchor,), rates = Schedule.of(target, chosen), region.anchors, Rates.of(target)
        if not schedule.on_gpu:
            return cpu.depthwise_microseconds(anchor, schedule)
        (images, filters, height, width), (_, _, tall, wide) = anchor.shape, anchor.inputs[1].shape
        work, tile = schedule.work, schedule.tile
        patches = images * ceil_div(height, tile.steps) * ceil_div(width, tile.rows)
        crowd = rates.crowding(
            ceil_div(patches, work.rows) * ceil_div(filters, work.columns * tile.columns), 1
        )
        # The lines of the cache that one load of a warp touches.
        lines = 32 / work.columns if anchor.strides[1] == 1 else 32 * tile.columns
        read = _seen(anchor, tile) * len({row for row, *_ in _meetings(anchor, tile)})
        results, taps = tile.rows * tile.steps, tall * wide
        operations = (
            results * (taps + WEIGHTS.per_result) * tile.columns
            + read * WEIGHTS.per_load
            + (read + taps) * tile.columns * WEIGHTS.per_element
            + WEIGHTS.per_thread
        )
        passes = (read + results) * lines + taps * tile.columns * min(work.columns, taps * tile.columns / 2)
        registers = _registers(anchor, tile)
        together = min(schedule.resident_blocks(0, registers), 4, crowd)
        waits = WEIGHTS.alone * (WEIGHTS.looping if tile.steps == 1 else 1) * target.lanes
        block = schedule.threads * overlapped(2, operations, WEIGHTS.per_line * passes) / rates.operations
        busy = (crowd + WEIGHTS.tail * together) * block * (1 + waits / (together * schedule.threads))
        streaming = region.graph.bytes / rates.memory
        time = rates.launch + rates.latency + overlapped(WEIGHTS.sharpness, busy, streaming)
        time *= amd.depthwise_penalty(schedule, registers)
        return schedule.with_small_gains(time * max(registers / 200, 1) ** 4)

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule = Schedule.of(target, chosen)
        return [depthwise(Formulas(region, coarse=schedule.is_on("APPROXIMATE")), schedule)]
