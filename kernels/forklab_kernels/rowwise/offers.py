"""The knob values worth trying for a row-wise or pointwise kernel on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from forklab.knobs.schedule import Reduce, Tile, Work
from forklab.tile import ceil_div
from forklab_kernels.rowwise.survey import Survey
from forklab_kernels.schedule import Schedule, at_least, powers_of_two


def reduces(survey: Survey, schedule: Schedule) -> list[Reduce]:
    matrix, target = survey.matrix, schedule.target
    found = [Reduce(cooperative=True)] + [Reduce()] * (matrix.columns <= 64 or survey.reads_down)
    long = [
        count for count in (2, 4, 8, 16) if matrix.columns >= (256 if survey.reads_down else 2048) * count
    ]
    found += [Reduce(True, 1, count, "c") for count in long if count <= target.largest_cluster]
    row_blocks = ceil_div(matrix.rows, 64 if survey.reads_down else 1)
    if survey.passes > 1 or row_blocks >= target.units:
        return found
    counts = [
        count for count in (16, 64, 256) if matrix.columns >= 1024 * count // (8 if survey.reads_down else 1)
    ]
    apart = [Reduce(True, 1, count, how) for how in "ka" for count in counts]
    return apart + found if len(counts) > 1 and row_blocks * 16 < target.units else found + apart


def works(survey: Survey, schedule: Schedule) -> list[Work]:
    matrix, run = survey.matrix, 128 // survey.bits
    if schedule.has("REDUCE") and not schedule.reduce.cooperative:
        return [Work("t", 1, threads) for threads in (64, 128, 256)]
    found = []
    share = at_least(ceil_div(matrix.columns, schedule.reduce.blocks * (1 if survey.reads_down else run)))
    for threads in (128, 256, 512, 1024):
        most = min(threads // 4 if survey.reads_down else threads, share)
        for across in powers_of_two(max(most // 8, 1), most):
            if across == most or threads // across <= at_least(matrix.rows):
                found.append(Work("t", threads // across, across))
    return found


def tiles(survey: Survey, schedule: Schedule) -> list[Tile]:
    matrix, work, run = survey.matrix, schedule.work, 128 // survey.bits
    serial = schedule.has("REDUCE") and not schedule.reduce.cooperative
    share = max(ceil_div(matrix.columns, schedule.reduce.blocks * (1 if serial else work.columns)), 1)
    if survey.reads_down:
        return [
            Tile("", rows, columns)
            for rows in (run, 1)
            for columns in (1, 4, 8)
            if columns <= at_least(share)
        ]
    whole = ceil_div(share, run) * run if share >= run else at_least(share)
    most = (
        max(160 * survey.run_bits // 128, 24) if survey.passes > 1 else 32
    )  # narrow loads take more registers
    widths = [whole] * (whole <= most) + [each for each in (run, 2 * run, 4 * run) if each < whole]
    return [
        Tile("", rows, columns)
        for columns in widths
        for rows in (1, 2, 4)
        if rows == 1 or (rows * columns <= 32 and rows * work.rows <= matrix.rows)
    ]


def stores(survey: Survey, schedule: Schedule) -> list[str]:
    return ["smem", ""] if survey.reads_down else [""]


BY_KNOB: dict[str, Callable[[Survey, Schedule], Iterable[object]]] = {
    "REDUCE": reduces,
    "WORK": works,
    "TILE": tiles,
    "STORE": stores,
}
