"""Attention on the CPU. Both dots share WORK, so the head's width decides how many keys a turn can take."""

from __future__ import annotations

from collections.abc import Iterable

from forklab.backends.cpu.host import host
from forklab.knobs.schedule import Reduce, Tile, Work
from forklab.tile import ceil_div
from forklab_kernels.attention.program import Block, Sizes
from forklab_kernels.cpu.core import FETCH, check_dot, dot_cycles, even, on_cores, register_tiles
from forklab_kernels.schedule import Schedule, at_least


def attention_offers(sizes: Sizes, schedule: Schedule, key: str) -> Iterable[object]:
    across, lanes = schedule.work.columns, host().lanes
    if key == "REDUCE":
        return _reduces(sizes, schedule.target.units)
    if key == "STAGE":
        return ["d1/pack"]
    if key == "TILE@pj":
        width = even(sizes.width, ceil_div(sizes.width, across), lanes)
        return [Tile("", schedule.tile.rows, width, schedule.tile.columns * across)]
    heights = _heights(sizes)
    if key == "WORK":
        return heights
    fitting = heights.get(schedule.work) or [each for found in heights.values() for each in found]
    widths = register_tiles(host().registers, ceil_div(sizes.keys, across), lanes)
    return [
        Tile("", height, width, max(sizes.depth, 1))
        for height in fitting
        for most, width in widths
        if height <= most
    ]


def _reduces(sizes: Sizes, cores: int) -> list[Reduce]:
    tiles = max(sizes.batches * sizes.key_heads * ceil_div(sizes.queries * sizes.group, 16), 1)
    count = min(max(ceil_div(cores, tiles), 2), sizes.keys // 256)
    split = [Reduce(blocks=count, combine="k")] if count > 1 and tiles <= 4 * cores else []
    return [*split, Reduce()] if tiles < cores and sizes.keys >= 2048 else [Reduce(), *split]


def _heights(sizes: Sizes) -> dict[Work, list[int]]:
    """The grids that are worth trying, each with the heights of its register tiles."""
    grouped = at_least(sizes.queries) * sizes.group
    rows = grouped if sizes.group > 1 and grouped <= 64 else sizes.queries
    found: dict[Work, list[int]] = {}
    for height, width in register_tiles(rows, sizes.width, host().lanes):
        for most in (128, 64, 256, 24):
            work = Work(
                "t", even(ceil_div(rows, height), most // height), max(ceil_div(sizes.width, width), 1)
            )
            found.setdefault(work, []).append(height)
    return found


def check_attention(block: Block) -> None:
    check_dot(block.rows, block.keys, block.depth, block.scores)
    check_dot(block.rows, block.width, block.keys, block.values)


def attention_microseconds(sizes: Sizes, block: Block, schedule: Schedule) -> float:
    grid, lanes, splits = block.grid(sizes), host().lanes, schedule.reduce.blocks
    dots = dot_cycles(block.rows, block.keys, block.depth, block.scores, lanes)
    dots += dot_cycles(block.rows, block.width, block.keys, block.values, lanes)
    softmax = block.rows * (50 + (12 * block.keys + block.width + block.depth) / lanes)
    packing = block.keys * (block.depth + block.width) * (4 / lanes + 4 / FETCH)
    seen = (
        min((sizes.queries + block.queries + block.keys) / 2 / max(sizes.keys, 1), 1) if sizes.causal else 1
    )
    cycles = ceil_div(grid.steps, splits) * seen * (dots + softmax + packing) + block.rows * block.width
    return on_cores(schedule, grid.rows * grid.columns * splits, cycles)
