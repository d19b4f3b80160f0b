"""The knob values worth trying for attention on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from forklab.knobs.schedule import Raster, Reduce, Stage, Tile, Work
from forklab.targets import Instruction
from forklab.tile import ceil_div
from forklab_kernels.attention.survey import Survey
from forklab_kernels.schedule import Schedule, at_least, even_parts


def _tiles(survey: Survey) -> int:
    """How many blocks the queries alone give."""
    sizes = survey.sizes
    return sizes.batches * sizes.key_heads * ceil_div(sizes.queries * sizes.group, 128)


def _rows(survey: Survey) -> int:
    return at_least(survey.sizes.queries) * at_least(survey.sizes.group)


def _instructions(survey: Survey, schedule: Schedule) -> tuple[Instruction, ...]:
    return schedule.instructions(survey.anchor.dtype) if survey.suits_matrices else ()


def _fragment(survey: Survey, schedule: Schedule) -> tuple[int, int, int]:
    found = _instructions(survey, schedule)
    return (found[0].m, found[0].n, found[0].k) if schedule.work.unit == "w" and found else (1, 1, 1)


def reduces(survey: Survey, schedule: Schedule) -> list[Reduce]:
    target, tiles, keys = schedule.target, _tiles(survey), survey.sizes.keys
    counts = [
        count for count in (2, 4, 8, 16, 32, 64) if tiles * count <= 4 * target.units and keys >= 64 * count
    ]
    near = [
        Reduce(),
        *(Reduce(blocks=count, combine="c") for count in counts if count <= target.largest_cluster),
    ]
    apart = [Reduce(blocks=count, combine="k") for count in counts]
    # With nothing measured the first offer decides the structure.
    starved = tiles * target.largest_cluster * 4 <= target.units and keys >= 2048
    return apart + near if starved else near + apart


def works(survey: Survey, schedule: Schedule) -> list[Work]:
    instructions, rows = _instructions(survey, schedule), max(_rows(survey), 64)
    if not instructions:
        return [Work("t", *grid) for grid in ((16, 16), (8, 16), (4, 16))]
    grids = [(4, 1, 0), (8, 1, 0)] + [(1, 1, 0)] * (_rows(survey) <= 32)
    if any(each.warps > 1 for each in instructions) and survey.refusal("smem-tma") is None:
        grids = [(8, 1, 4), (4, 1, 1), (12, 1, 4), *grids]
    return [Work("w", *grid) for grid in grids if grid[0] * 16 <= rows]


def score_tiles(survey: Survey, schedule: Schedule) -> list[Tile]:
    work, sizes, (m, n, k) = schedule.work, survey.sizes, _fragment(survey, schedule)
    steps = ceil_div(max(sizes.depth, 1), max(k, 16)) * max(k, 16) // k
    fewest = 16 if n == k == 16 or work.unit == "t" else 64 if work.producers and sizes.keys > 32 else 32
    keys = [each for each in (128, 64, 32, 16) if fewest <= each <= max(at_least(sizes.keys), 32)]
    if work.producers:  # other widths may leave less of the last turn empty
        keys += [
            each for each in (112, 96, 80) if -sizes.keys % each < -sizes.keys % 128 or sizes.depth > 128
        ]
    more = 2 if work.unit == "w" else 4
    counts = [1] + [more] * (work.rows * more * m <= _rows(survey))
    name = "wgmma" if work.producers else ""
    return [Tile(name, count, each // n // work.columns, steps) for count in counts for each in keys]


def value_tiles(survey: Survey, schedule: Schedule) -> list[Tile]:
    work, first, (_, n, k) = schedule.work, schedule.tile, _fragment(survey, schedule)
    whole = max(ceil_div(survey.sizes.width, 16) * 16 // (n * work.columns), 1)
    widths = (whole, whole // 2) if survey.sizes.width > 128 else (whole,)
    return [
        Tile(first.instruction, first.rows, each, first.columns * work.columns * n // k) for each in widths
    ]


def stages(survey: Survey, schedule: Schedule) -> list[Stage]:
    if schedule.work.producers:
        return [Stage(depth, "smem-tma") for depth in (2, 3, 4)]
    wanted = (Stage(2, "smem-async"), Stage(3, "smem-async"), Stage(1, "smem"))
    staged = [
        each
        for each in wanted
        if each.transport in schedule.target.transports and not survey.refusal(each.transport)
    ]
    # With the widest heads even the smallest tile, of 8 queries and 16 keys and values, may not fit.
    head_bytes = max(survey.sizes.depth, survey.sizes.width) * survey.anchor.dtype.bits // 8
    is_smallest = schedule.work.unit == "t" and schedule.tile.rows == schedule.tile.columns == 1
    return staged + [Stage()] * (is_smallest and (8 + 2 * 16) * head_bytes > schedule.target.shared_bytes)


def rasters(survey: Survey, schedule: Schedule) -> list[Raster]:
    several_each = schedule.work.producers and _tiles(survey) > schedule.target.units // 2
    sizes, groups = survey.sizes, [1]
    if sizes.causal and _tiles(survey) > schedule.target.units // 4:
        # As many heads as keep their keys and values in the cache, or fewer, whose blocks share more loads.
        head_bytes = survey.anchor.dtype.bytes_for(sizes.keys * (sizes.depth + sizes.width))
        fit = max(schedule.target.l2_bytes // 3 // max(head_bytes, 1), 1)
        most = min(fit, heads := sizes.batches * sizes.key_heads)
        groups = even_parts(heads, (1, ceil_div(most, 3), most))[::-1]
    forms = ("", "persistent") if several_each else ("",)
    return [Raster(form, "m" * (group > 1), group) for form in forms for group in groups]


def stores(survey: Survey, schedule: Schedule) -> list[str]:
    return ["tma", ""] if schedule.work.producers else [""]


def batons(survey: Survey, schedule: Schedule) -> list[str]:
    return ["on", ""] if schedule.work.producers and schedule.work.rows > 4 else [""]


BY_KNOB: dict[str, Callable[[Survey, Schedule], Iterable[object]]] = {
    "REDUCE": reduces,
    "WORK": works,
    "TILE@dd": score_tiles,
    "TILE@pj": value_tiles,
    "STAGE": stages,
    "RASTER": rasters,
    "STORE": stores,
    "PINGPONG": batons,
}
