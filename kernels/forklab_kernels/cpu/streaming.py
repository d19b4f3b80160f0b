"""The families that have no dot, on the CPU. A block is one TILE, small enough to stay in a core's caches."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

from forklab.backends.cpu.host import host
from forklab.engines import Region
from forklab.graph import Tensor
from forklab.knobs.schedule import Reduce, Tile, Work
from forklab.tile import Axis, ceil_div
from forklab.tile.access import contiguous_axis
from forklab.tile.values import loads
from forklab_kernels.cpu.core import FETCH, even, on_cores
from forklab_kernels.formulas import Formulas
from forklab_kernels.rowwise.matrix import Matrix
from forklab_kernels.schedule import Schedule, at_least


def rowwise_offers(
    region: Region, matrix: Matrix, reads_down: bool, schedule: Schedule, key: str
) -> Iterable[object]:
    if key == "REDUCE":
        return _reduces(region.anchors[0], matrix, reads_down, schedule)
    if key == "TILE":
        return [_tile(region, matrix, reads_down, schedule, elements) for elements in (16384, 4096, 65536)]
    return ["t1" if key == "WORK" else ""]


def _reduces(anchor: Tensor, matrix: Matrix, reads_down: bool, schedule: Schedule) -> list[Reduce]:
    """A vector's lanes cooperate on one row, unless the input is contiguous across the rows."""
    whole, cores = [Reduce(not reads_down)], schedule.target.units
    if anchor.op != "reduce" or matrix.columns < 2048:
        return whole
    blocks = min(max(cores, 2) * 2, matrix.columns // 1024)
    split = [Reduce(not reads_down, blocks=blocks, combine=how) for how in "ka"]
    starved = (
        ceil_div(matrix.rows, 256 if reads_down else 1) < cores and matrix.rows * matrix.columns >= 2**18
    )
    return split + whole if starved else whole + split


def _tile(region: Region, matrix: Matrix, reads_down: bool, schedule: Schedule, elements: int) -> Tile:
    def whole_vectors(size: int, most: int) -> int:
        return size if 0 < size <= most else even(size, most, 2 * host().lanes)

    if region.anchors and reads_down:
        rows = whole_vectors(matrix.rows, elements // 16)
        return Tile("", rows, even(ceil_div(matrix.columns, schedule.reduce.blocks), 512))
    widest = math.isqrt(elements) // 2 if not region.anchors and _transposes(region, matrix) else elements
    columns = whole_vectors(ceil_div(matrix.columns, schedule.reduce.blocks), widest)
    return Tile("", even(matrix.rows, elements // columns), columns)


@lru_cache(maxsize=512)
def _transposes(region: Region, matrix: Matrix) -> bool:
    """Whether a pointwise region reads something across its lines, each of which later rows will want too."""
    row, column = Axis("row", max(matrix.rows, 1)), Axis("column", max(matrix.columns, 1))
    values = [value for _, value in Formulas(region).results(matrix.indices(row + 0, column + 0), {})]
    return any(len(each.axes) == 2 and contiguous_axis(each) is row for each in loads(*values))


def rowwise_microseconds(region: Region, matrix: Matrix, reads_down: bool, schedule: Schedule) -> float:
    work, tile, splits = schedule.work, schedule.tile, schedule.reduce.blocks
    rows, columns = work.rows * tile.rows, work.columns * tile.columns
    turns = ceil_div(matrix.columns, columns * splits)
    blocks = ceil_div(matrix.rows, rows) * (splits if region.anchors else turns)
    elements = max(rows * columns * (turns if region.anchors else 1), 1)
    fetching = region.graph.bytes / max(matrix.rows * matrix.columns, 1) / FETCH
    # Later passes find a small block in the first-level cache, but short runs defeat the prefetcher.
    run = rows if region.anchors and reads_down else elements
    slowdown = 1 + 0.02 * math.log2(max(elements / 4096, 1)) + 64 / run
    return on_cores(
        schedule, blocks, elements * (fetching + len(region.graph.nodes) / host().lanes) * slowdown
    )


def depthwise_offers(anchor: Tensor, schedule: Schedule, key: str) -> Iterable[object]:
    _, filters, height, _ = anchor.shape
    if key == "WORK":
        return [Work("t", even(height, most), 1) for most in (64, 16)]
    return [Tile("", pixels, even(filters, 128, min(host().lanes, at_least(filters)))) for pixels in (1, 2)]


def depthwise_microseconds(anchor: Tensor, schedule: Schedule) -> float:
    (images, filters, height, width), (_, _, tall, wide) = anchor.shape, anchor.inputs[1].shape
    work, tile = schedule.work, schedule.tile
    channels = work.columns * tile.columns
    blocks = ceil_div(images * height * ceil_div(width, tile.rows), work.rows) * ceil_div(filters, channels)
    # Each tap is two loads and a guard, and a gather unless the channels are contiguous.
    tap = 3 / host().lanes if anchor.strides[1] == 1 else 1.5
    return on_cores(schedule, blocks, (work.rows * tile.rows + 2) * channels * (tall * wide + 2) * tap)
