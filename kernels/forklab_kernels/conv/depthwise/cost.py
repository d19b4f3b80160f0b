"""The cost model of a depthwise convolution on a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.engines import Region
from forklab.tile import ceil_div
from forklab_kernels import amd
from forklab_kernels.conv.depthwise.patch import Patch
from forklab_kernels.rates import Rates, overlapped
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Weights:
    """Fitted, like `Rates`. The first group counts a thread's operations."""

    per_load: float = 2.0
    per_element: float = 1.5  # to widen it
    per_result: float = 1.2
    per_thread: float = 18.0
    per_turn: float = 15.0  # of SLIDE's loop, for each row of the filter
    per_line: float = 0.9  # of the first-level cache, for each that a warp's load touches
    alone: float = 3.5  # how much one warp on a multiprocessor loses to its own waits
    looping: float = 0.97  # what that is multiplied by where each row of the filter is waited for in turn
    sliding: float = 1.0  # the same under SLIDE
    tail: float = 0.031  # the share of one block's life that nothing hides
    sharpness: float = 1.5


WEIGHTS = Weights()
QUICK_TO_BUILD = 650  # multiply-adds written out. More can take over a second, so only a search picks them


def microseconds(region: Region, schedule: Schedule) -> float:
    """Operations and passes through the first-level cache, counting the threads that overhang."""
    (anchor,), target, rates = region.anchors, schedule.target, Rates.of(schedule.target)
    patch, work, tile = Patch.of(anchor, schedule), schedule.work, schedule.tile
    (images, filters, height, width), (tall, wide) = anchor.shape, patch.taps
    patches = images * ceil_div(height, tile.steps) * ceil_div(width, tile.rows)
    crowd = rates.crowding(ceil_div(patches, work.rows) * ceil_div(filters, work.columns * tile.columns), 1)
    # The lines of the cache that one load of a warp touches.
    lines = 32 / work.columns if anchor.strides[1] == 1 else 32 * tile.columns
    rows = len({row for row, *_ in patch.meetings})
    read = patch.seen * rows
    results, taps = tile.rows * tile.steps, tall * wide
    operations = (
        results * (taps + WEIGHTS.per_result) * tile.columns
        + read * WEIGHTS.per_load
        + (read + taps) * tile.columns * WEIGHTS.per_element
        + WEIGHTS.per_turn * rows * tall * patch.slides
        + WEIGHTS.per_thread
    )
    passes = (read + results) * lines + taps * tile.columns * min(work.columns, taps * tile.columns / 2)
    registers = patch.registers
    together = min(schedule.resident_blocks(0, registers), 4, crowd)
    waits = (
        WEIGHTS.alone
        * (WEIGHTS.sliding if patch.slides else WEIGHTS.looping if tile.steps == 1 else 1)
        * target.lanes
    )
    block = schedule.threads * overlapped(2, operations, WEIGHTS.per_line * passes) / rates.operations
    busy = (crowd + WEIGHTS.tail * together) * block * (1 + waits / (together * schedule.threads))
    streaming = region.graph.bytes / rates.memory
    time = rates.launch + rates.latency + overlapped(WEIGHTS.sharpness, busy, streaming)
    time *= amd.depthwise_penalty(schedule, registers) * (2 if patch.products > QUICK_TO_BUILD else 1)
    return schedule.with_small_gains(time * max(registers / 200, 1) ** 4)
