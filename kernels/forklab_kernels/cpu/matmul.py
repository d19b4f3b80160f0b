"""Matmul and convolution on the CPU. Tiles are cut to fit the problem, so edges waste little."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from forklab.backends.cpu.host import Host, host
from forklab.knobs.knob import KnobValue
from forklab.knobs.schedule import Raster, Reduce, Tile, Work
from forklab.targets import Target
from forklab.tile import ceil_div
from forklab_kernels.conv.implicit import Convolution
from forklab_kernels.cpu.core import FETCH, check_dot, dot_cycles, even, lanes_of, on_cores, register_tiles
from forklab_kernels.matmul.product import Product
from forklab_kernels.matmul.program import Block
from forklab_kernels.matmul.survey import Survey
from forklab_kernels.schedule import Schedule, at_least

FEW = 16  # rows or columns: with no more, each element of the other operand is used too little to pack
LONGEST_SIDE = 1056  # of a block's tile

_survey = lru_cache(maxsize=512)(Survey.of)


def matmul_offers(product: Product, schedule: Schedule, key: str) -> Iterable[object]:
    if key == "SWAP":  # only the dot's columns need a transpose, so they had better be the smaller side
        gains = 1 < product.rows <= 8 * FEW or isinstance(product, Convolution)
        return ["", "ab"] if gains else [""]
    if key == "REDUCE":
        return _reduces(product, schedule)
    if key == "STAGE":
        return ["", "d1/pack"] if min(product.rows, product.columns) <= FEW else ["d1/pack"]
    if key == "RASTER":
        grid = Block.of(schedule, product.dtype).grid(product)
        many = min(grid.rows, grid.columns) > 2 and schedule.reduce.blocks == 1
        return [Raster(), Raster("", "m", 4), Raster("persistent")] if many else [Raster()]
    decided = tuple(
        (each, schedule.chosen[each]) for each in ("SWAP", "REDUCE", "STAGE") if schedule.has(each)
    )
    shapes = _shortlist(product, schedule.target, decided, schedule.tile, host())
    if key == "WORK":
        return [work for work, _ in shapes]
    return [tile for work, tile in shapes if work == schedule.work] or [tile for _, tile in shapes]


def _reduces(product: Product, schedule: Schedule) -> list[Reduce]:
    cores, results = schedule.target.units, product.batches * product.rows * product.columns
    whole = [Reduce()]
    if min(product.rows, product.columns) <= FEW and not schedule.is_on("SWAP"):
        whole += [Reduce(cooperative=True), Reduce(cooperative=True, registers=2)]
    if product.depth < 512 or results > 128 * 128 * cores:
        return whole
    split = [Reduce(blocks=min(max(cores, 2), product.depth // 256), combine=how) for how in "ka"]
    # The first offer decides the structure, and only a split lets few long sums use every core.
    starved = cores > 1 and product.rows > FEW and results <= 32 * 32 * cores and product.depth >= 4096
    return split + whole if starved else whole + split


@lru_cache(maxsize=2048)
def _shortlist(
    product: Product, target: Target, decided: tuple[tuple[str, KnobValue], ...], pinned: Tile, _: Host
) -> list[tuple[Work, Tile]]:
    """For each register tile, the three grids that the model likes best. The host only keys the cache."""
    stage = "" if Schedule.of(target, dict(decided)).reduce.cooperative else "d1/pack"
    schedule = Schedule.of(target, {"STAGE": stage, **dict(decided)})
    found = []
    for tile in [pinned] if pinned.rows else dict.fromkeys(_tiles(product, schedule)):
        trials = [replace(schedule, work=work, tile=tile) for work in _works(product, schedule, tile)]
        trials.sort(key=lambda trial: matmul_microseconds(product, trial))
        found += [(trial.work, tile) for trial in trials[:3]]
    return found


def _sides(product: Product, schedule: Schedule) -> tuple[int, int]:
    """The sizes along the dot's rows and columns."""
    return (product.columns, product.rows) if schedule.is_on("SWAP") else (product.rows, product.columns)


def _tiles(product: Product, schedule: Schedule) -> Iterator[Tile]:
    (rows, columns), reduce, lanes = _sides(product, schedule), schedule.reduce, lanes_of(product.dtype)
    run = product.channels if isinstance(product, Convolution) and product.by_taps else product.depth
    share = product.depth // reduce.blocks
    if reduce.cooperative:
        steps = even(ceil_div(run, lanes), min(share, 4096) // lanes, reduce.registers)
        few = even(min(rows, columns), host().registers // 4)
        for most in (4, 2, 8):
            many = even(max(rows, columns), min(most, (host().registers - 4) // reduce.registers // few))
            yield Tile("", few, many, steps) if rows <= columns else Tile("", many, few, steps)
        return
    multiple = math.lcm(lanes if run >= lanes else 1, reduce.registers)
    for height, width in register_tiles(rows, columns, lanes):
        # A short turn streams a few whole rows of a right side that is contiguous along its columns.
        for depth in (256, 128, 512, 8) if rows <= 4 else (256, 128, 512):
            yield Tile(
                "", height, width, even(run, min(depth, share), multiple if depth > 8 else reduce.registers)
            )


def _works(product: Product, schedule: Schedule, tile: Tile) -> list[Work]:
    (rows, columns), cores = _sides(product, schedule), schedule.target.units

    def counts(size: int, side: int) -> list[int]:
        """Register tiles in a block, for each way to cut a side into about a power of two of even parts."""
        tiles, least = max(ceil_div(size, side), 1), max(ceil_div(size, LONGEST_SIDE), 1)
        bases = (least, at_least(least), ceil_div(least, cores) * cores)
        return sorted({ceil_div(tiles, base << power) for base in bases for power in range(5)})

    if schedule.reduce.cooperative:
        side = tile.rows if schedule.is_on("SWAP") else tile.columns
        return [Work("t", count, lanes_of(product.dtype)) for count in counts(product.columns, side)]
    return [
        Work("t", down, across)
        for down in counts(rows, tile.rows)
        for across in counts(columns, tile.columns)
    ]


def check_matmul(schedule: Schedule, block: Block) -> None:
    rows, columns = (block.n, block.m) if block.swapped else (block.m, block.n)
    check_dot(rows, columns, block.k, block.tiling)


def matmul_microseconds(product: Product, schedule: Schedule) -> float:
    survey, block, lanes = _survey(product), Block.of(schedule, product.dtype), lanes_of(product.dtype)
    grid, splits, packed = block.grid(product), schedule.reduce.blocks, bool(schedule.stage.transport)
    first, second = "nm" if block.swapped else "mn"
    rows, columns = getattr(block, first), getattr(block, second)
    along = "k" if block.tiling.depth > 1 else ""
    moving_a, reading_a = _operand(survey, block, first, along, packed)
    moving_b, reading_b = _operand(survey, block, second, along or second, packed)
    dot = dot_cycles(rows, columns, block.k, block.tiling, lanes, (reading_a, reading_b)) * product.sums
    # The panels should sit in half of the second-level cache, of which wide-vector cores have more.
    room = 2**16 * max(host().lanes // 8, 1)
    panels, totals = columns * block.k * packed / room, rows * columns / room
    dot *= 1 + 0.03 * max(panels - 1, 0) + 0.005 * math.log2(max(totals, 1))
    scattered = any(each.inner != second for each in survey.stores)
    ending = rows * columns * ((4 + survey.maps["result"]) / lanes + scattered)
    ending *= {"": 1, "k": 3, "a": 40}[schedule.reduce.combine]
    cycles = ceil_div(grid.steps, splits) * (dot + moving_a + moving_b) + ending
    return on_cores(schedule, grid.batches * grid.rows * grid.columns * splits, cycles)


def _operand(survey: Survey, block: Block, side: str, along: str, packed: bool) -> tuple[float, float]:
    """The cycles that a turn takes to fetch and pack an operand, and the dot's work to read a vector of it.

    `along` is the side on which the dot lays its vectors, or empty where it broadcasts single elements.
    """
    product, lanes, size = survey.product, lanes_of(survey.product.dtype), getattr(block, side)
    access = next((each for each in survey.major if side in each.sides), None)
    inner, bits = (access.inner, access.bits) if access else ("k", 32)
    copies = product.sums if side == "n" else 1
    elements, work = size * block.k * copies, 1 + (bits < 32) + survey.maps[side] / copies
    run_bytes = (block.k if inner == "k" else size) * bits / 8
    fetching = elements * bits / 8 / FETCH * (1 + 128 / run_bytes)
    crosswise = along not in ("", inner)
    if packed:
        packing = size * block.k * product.sums * ((work + 2) / 2 + 4 * crosswise) / lanes
        return fetching + packing + 10 * size, 1
    # Lines that lie a power of two apart share one set of the first-level cache, which has eight ways.
    streams = block.k if inner != "k" else size // (block.tiling.columns if along else block.tiling.rows)
    return fetching * (3 if streams > 8 else 1), work + 2 * lanes * crosswise
