"""The knob values worth trying for a product on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from forklab.errors import ScheduleError
from forklab.knobs import KnobValue
from forklab.knobs.schedule import Cluster, Raster, Reduce, Stage, Tile, Work
from forklab.targets import Target
from forklab.tile import ceil_div
from forklab_kernels.matmul.neighbours import GROUP, compact_orders, is_dealt_in_order
from forklab_kernels.matmul.program import Block, sums_coarsely
from forklab_kernels.matmul.survey import Survey, register_limit
from forklab_kernels.schedule import Schedule, at_least

FEW_ROWS = 64  # up to here a product is bound by reading its right side, and wants other forms
SPLITS = (2, 3, 4, 8)
_DECIDE_TILES = ("WORK", "SWAP", "PINGPONG", "TF32", "F16_ACCUMULATE")


def _tiles(survey: Survey) -> int:
    product = survey.product
    return product.batches * ceil_div(product.rows, 128) * ceil_div(product.columns, 128)


def _has_groups(survey: Survey, schedule: Schedule) -> bool:
    """Whether groups of warps can multiply its type together."""
    return any(each.warps > 1 for each in schedule.instructions(survey.product.dtype))


def swaps(survey: Survey, schedule: Schedule) -> list[str]:
    product = survey.product
    # A tile's height comes in steps of 64 and its width in steps of 8, which matters while waves are few.
    few_waves = _tiles(survey) <= 3 * schedule.target.units and schedule.target.largest_cluster > 1
    helps = product.rows <= 512 or few_waves or not survey.in_place["n"]
    return ["", "ab"] if helps and schedule.instructions(product.dtype) else [""]


def reduces(survey: Survey, schedule: Schedule) -> Iterator[Reduce]:
    product, target, tiles = survey.product, schedule.target, _tiles(survey)
    splits = [Reduce()]
    if tiles < target.units:
        useful = [
            count
            for count in (*SPLITS, 16, 32)
            if product.depth >= 128 * count and tiles * count <= 4 * target.units
        ]
        splits += [Reduce(blocks=count, combine="c") for count in useful if count <= target.largest_cluster]
        apart = [Reduce(blocks=count, combine=how) for how in "ka" for count in useful if count != 3]
        # With nothing measured the first offer decides the structure, and a few long sums must be split.
        starved = target.largest_cluster == 1 and tiles * 16 <= target.units and product.depth >= 2048
        splits = apart + splits if starved else splits + apart
    for split in splits:
        yield split
        if product.rows <= FEW_ROWS or tiles * 16 <= target.units or product.columns <= 8:
            yield Reduce(True, 1, split.blocks, split.combine)
    if product.rows == 1:
        yield Reduce(True, 2)


def pingpongs(survey: Survey, schedule: Schedule) -> list[str]:
    """Two teams pay where a block has several tiles, and one team alone can keep the tensor cores busy."""
    has_several = _tiles(survey) > schedule.target.units // 2 and schedule.reduce == Reduce()
    only_dots = _has_groups(survey, schedule) and all(survey.in_place.values())
    return ["", "on"] if has_several and only_dots else [""]


def works(survey: Survey, schedule: Schedule) -> Iterator[Work]:
    product, lanes = survey.product, schedule.target.lanes
    instructions = schedule.instructions(product.dtype)
    outruns_threads = any(each.operand.bits < 64 for each in instructions)
    if schedule.reduce.cooperative:
        if instructions and not any(map(sums_coarsely, instructions)):  # the warps would meet at every turn
            yield from (Work("w", *grid) for grid in ((1, 4), (1, 8), (2, 4), (2, 2), (4, 2)))
            if schedule.target.has_copy_engine:
                yield from (Work("w", *grid, 1) for grid in ((1, 4), (2, 2), (2, 4), (4, 2)))
        tiny = product.batches * product.rows * product.columns <= 4096
        if not schedule.is_on("SWAP") and (product.rows <= 8 or tiny or not outruns_threads):
            yield from (
                Work("t", *grid)
                for grid in ((4, lanes), (8, lanes), (16, lanes), (2, 128), (1, 256), (16, 8))
            )
        return
    if schedule.is_on("PINGPONG"):
        yield Work("w", 8, 1, 4)
        return
    if _has_groups(survey, schedule):
        yield from (Work("w", *grid) for grid in ((8, 1, 4), (4, 1, 1), (8, 1, 1), (4, 1, 4), (12, 1, 4)))
    elif instructions and schedule.target.has_copy_engine:
        yield from (Work("w", *grid) for grid in ((4, 2, 4), (2, 4, 4), (2, 2, 1), (4, 2, 1)))
    if instructions:
        yield from (Work("w", *grid) for grid in ((2, 2), (2, 4), (4, 2), (4, 1), (1, 4)))
    if not schedule.is_on("SWAP"):
        yield from (Work("t", *grid) for grid in ((16, 16), (8, 16), (4, 16))[: 1 if outruns_threads else 3])


def tiles(survey: Survey, schedule: Schedule) -> list[Tile]:
    """Those that fit the registers and do not overhang the problem, or failing that, overhang it least."""
    product, splits = survey.product, schedule.reduce.blocks
    deciding = {key: schedule.chosen[key] for key in _DECIDE_TILES if key in schedule.chosen}
    deciding["REDUCE"] = str(Reduce(schedule.reduce.cooperative, schedule.reduce.registers))
    found = _fitting_tiles(survey, schedule.target, tuple(deciding.items()))
    shared = [each for each in found if product.steps(each[1]) >= splits or not product.depth]
    least = min((overhang for *_, overhang in shared), default=1)
    return [tile for tile, _, overhang in shared if overhang <= least]


@lru_cache(maxsize=1024)
def _fitting_tiles(
    survey: Survey, target: Target, deciding: tuple[tuple[str, KnobValue], ...]
) -> list[tuple[Tile, int, float]]:
    """Each with its turn's share of the sum, and the factor by which it overhangs."""
    product, schedule, found = survey.product, Schedule.of(target, dict(deciding)), []
    limit = register_limit(schedule)
    for tile in _candidate_tiles(survey, schedule):
        trial = replace(schedule, tile=tile)
        try:
            block = Block.of(trial, product.dtype)
        except ScheduleError:
            continue
        operands = survey.operand_registers(trial, block)
        others = 24 if block.teams == 1 else 40
        if survey.sum_registers(trial, block) + min(operands, 48) + others <= limit and operands <= 512:
            sides = ((block.m, product.rows), (block.n, product.columns), (block.k, product.depth))
            found.append((tile, block.k, math.prod(max(side / at_least(size), 1) for side, size in sides)))
    return found


def _candidate_tiles(survey: Survey, schedule: Schedule) -> Iterator[Tile]:
    work, cooperative, product = schedule.work, schedule.reduce.cooperative, survey.product
    rows: tuple[int, ...]
    if work.unit == "t":
        run = 128 // product.dtype.bits
        rows, columns = ((1, 2, 4, 8), (1, 2, 4)) if cooperative else ((1, 2, 4, 8, 12, 16), (1, 4, 8, 16))
        steps = [run * count for count in (1, 2, 3, 4, 8)] if cooperative else [8, 16, 32]
        yield from (
            Tile("", r, c, k)
            for r in rows
            for c in columns
            for k in steps
            if cooperative or c <= 4 * r or r == 1
        )
        return
    has_groups = _has_groups(survey, schedule)
    if has_groups and work.rows % 4 == 0 and not cooperative:
        yield from _group_tiles(survey, schedule)
    if cooperative or not (has_groups and work.producers):
        steps = [2, 4, 8, 16] if cooperative else [2, 4]
        yield from (
            Tile("", r, c, k) for r in (1, 2, 4) for c in (1, 2, 4, 8) for k in steps if cooperative or c >= r
        )


def _group_tiles(survey: Survey, schedule: Schedule) -> Iterator[Tile]:
    # A team with a small tile leaves gaps between its dots, and loads too much for each.
    needs_large = schedule.teams > 1 and not schedule.is_on("SWAP")
    for rows in (2,) if needs_large else (1, 2):
        height = schedule.work.rows // schedule.teams * rows * 16
        for columns in sorted({1, 2, 4, 8, 12, 16, 24, 32} | _filling_widths(survey, schedule, height)):
            steps = [4, 8] if rows * columns <= 16 and survey.product.dtype.bits > 8 else [4]
            if columns > 8 or not needs_large:
                yield from (Tile("wgmma", rows, columns, each) for each in steps)


def _filling_widths(survey: Survey, schedule: Schedule, height: int) -> set[int]:
    """Tile widths, in fragments, that leave the fewest multiprocessors idle in the last wave."""
    product, units = survey.product, schedule.target.units
    down, across = product.batches * product.row_tiles(height), product.columns
    if schedule.is_on("SWAP"):
        down, across = product.batches * ceil_div(product.columns, height), product.rows
    fewest = max(ceil_div(down * ceil_div(across, 256), units), 1)
    counts = (int(max(waves * units // max(down, 1), 1)) for waves in (0, fewest / 2, fewest, fewest + 1))
    widths = {ceil_div(across, 8 * count) for count in counts}
    # Results leave in whole sectors of the cache only if a row has an even number of fragments.
    even = {each + each % 2 * (each > 4) for each in widths}
    return {each for each in even | (widths if schedule.is_on("SWAP") else set()) if 0 < each <= 32}


def stages(survey: Survey, schedule: Schedule) -> list[Stage]:
    block, target = Block.of(schedule, survey.product.dtype), schedule.target
    turns = ceil_div(survey.product.steps(block.k), schedule.reduce.blocks)
    carried = [
        each for each in target.transports if not any(access.refusals[each] for access in survey.major)
    ]
    fit = (target.shared_bytes - 256) // max(survey.stage_bytes(block), 1)

    def depths(*wanted: int) -> list[int]:
        return sorted({max(min(depth, fit, max(turns, 2)), 1) for depth in wanted})

    if schedule.work.producers:
        transport = next((each for each in ("smem-tma", "smem-async") if each in carried), None)
        if transport is None or (transport == "smem-async" and schedule.work.producers < 4):
            return []
        # The deepest ring, one that leaves room to stage results, and those that let more blocks in.
        least = min(3, max(turns, 2), max(fit, 2))
        wanted = depths(min(fit, 8), min(fit - 1, 7), 4, min(fit // 2, 6), 3)
        return [Stage(depth, transport) for depth in reversed(wanted) if depth >= least]
    found = (
        [Stage()]
        if survey.operand_registers(schedule, block) <= 160 and schedule.tile.instruction == ""
        else []
    )
    if "smem-async" in carried:
        found += [Stage(depth, "smem-async") for depth in depths(2, 3, 4)]
    if (
        "smem" in carried
        and not schedule.reduce.cooperative
        and survey.stage_bytes(block) <= 256 * schedule.threads
    ):
        found += [Stage(1, "smem"), Stage(2, "smem")]
    return found


def clusters(survey: Survey, schedule: Schedule) -> list[Cluster]:
    grid = Block.of(schedule, survey.product.dtype).grid(survey.product)
    if schedule.stage.transport != "smem-tma" or schedule.reduce.blocks > 1 or not schedule.tile.instruction:
        return [Cluster()]
    # Rows that straddle lines of the cache keep the copy engine busy, so sharing both sides can pay.
    square = [Cluster(2, 2)] * all(each.off_lines > 0 for each in survey.major)
    return [
        each
        for each in (Cluster(), Cluster(2, 1), Cluster(1, 2), *square)
        if each.rows <= grid.rows and each.columns <= grid.columns
    ]


def rasters(survey: Survey, schedule: Schedule) -> list[Raster]:
    block = Block.of(schedule, survey.product.dtype)
    grid, units = block.grid(survey.product), schedule.target.units
    count = grid.batches * grid.rows * grid.columns
    if schedule.reduce.blocks > 1:
        return [Raster()]
    order_matters = is_dealt_in_order(schedule) and count > GROUP and schedule.tile.instruction
    compact = compact_orders(replace(grid, steps=1), block.m, block.n) if order_matters else []
    if count <= units:
        return [Raster("persistent")] if block.teams > 1 else [*compact, Raster()]
    orders = [*((each.side, each.group) for each in compact[:1]), ("", 1)]
    if min(grid.rows, grid.columns) > 4 and count > 2 * units:
        orders += [("m", 8), ("m", 4), ("n", 4)]
    forms = ["", "persistent"] if schedule.work.producers and schedule.tile.instruction else [""]
    found = [Raster(form, *order) for form in forms for order in orders]
    waves = 4 * (len(forms) > 1) + 8 * (schedule.work.unit == "t" and not schedule.reduce.cooperative)
    uneven = count % units and count < waves * units and grid.steps >= 32
    return found + [Raster("streamk")] * bool(uneven and schedule.cluster.size == 1)


def stores(survey: Survey, schedule: Schedule) -> list[str]:
    if schedule.work.unit == "t" or schedule.reduce.cooperative or schedule.reduce.blocks > 1:
        return [""]
    return ["tma", "smem", ""] if schedule.tile.instruction else ["", "smem"]


BY_KNOB: dict[str, Callable[[Survey, Schedule], Iterable[object]]] = {
    "SWAP": swaps,
    "REDUCE": reduces,
    "PINGPONG": pingpongs,
    "WORK": works,
    "TILE": tiles,
    "STAGE": stages,
    "CLUSTER": clusters,
    "RASTER": rasters,
    "STORE": stores,
}
