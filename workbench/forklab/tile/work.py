"""The work iterator: which tiles a block visits, and which part of each one's sum it takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from forklab.knobs.schedule import Cluster, Raster, Reduce
from forklab.tile.index import Index, index, maximum, minimum, ravel, unravel
from forklab.tile.language import Kernel
from forklab.tile.values import less


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


@dataclass(frozen=True)
class Grid:
    """A problem counted in tiles, each a sum of `steps` turns."""

    batches: int
    rows: int
    columns: int
    steps: int
    uneven: bool = False  # whether tiles stop short of `steps` by differing amounts


@dataclass(frozen=True)
class Piece:
    """Turns `start` to `stop` of one tile: part `split` of its sum. `slot` numbers the tiles in progress."""

    batch: Index
    row: Index
    column: Index
    start: Index
    stop: Index
    split: Index
    slot: Index


def pieces(
    kernel: Kernel, grid: Grid, raster: Raster, reduce: Reduce, cluster: Cluster, resident: int
) -> Iterator[Piece]:
    """Launch the kernel over `grid`. A persistent launch has `resident` blocks at most.

    A cluster moves as one, so a ragged grid gives it tiles that lie wholly outside the problem.
    """
    row_rank = kernel.cluster("row_rank", cluster.rows, multicast=True)
    column_rank = kernel.cluster("column_rank", cluster.columns, multicast=True)
    shape = (grid.batches, ceil_div(grid.rows, cluster.rows), ceil_div(grid.columns, cluster.columns))
    tiles = shape[0] * shape[1] * shape[2]
    resident = max(resident // cluster.size, 1)

    def piece(tile: Index, start: Index, stop: Index, split: Index, slot: Index) -> Piece:
        batch, row, column = _position(kernel, tile, shape, raster)
        row, column = row * cluster.rows + row_rank, column * cluster.columns + column_rank
        slot = slot * cluster.size + ravel((column_rank, row_rank), (cluster.columns, cluster.rows))
        return Piece(batch, row, column, start, stop, split, slot)

    if raster.form == "streamk":
        share = ceil_div(tiles * grid.steps, resident)
        first = kernel.launch(ceil_div(tiles * grid.steps, share)) * share
        last = minimum(first + share, tiles * grid.steps)
        for tile in kernel.loop("tile", first // grid.steps, (last - 1) // grid.steps + 1):
            start = kernel.let("start", maximum(first - tile * grid.steps, 0), grid.steps - 1)
            stop = kernel.let("stop", minimum(last - tile * grid.steps, grid.steps))
            # Of the tiles that a block starts, it leaves one unfinished at most.
            yield piece(tile, start, stop, index(0), tile * grid.steps // share)
        return

    in_grid = 1 if reduce.combine == "c" else reduce.blocks
    split_rank = kernel.cluster("split", reduce.blocks // in_grid)
    count = tiles * in_grid
    persistent = raster.form == "persistent" and count > resident
    turns = _rounds(kernel, count, resident, grid.uneven) if persistent else _only_round(kernel, count)
    for turn in turns:
        tile, split = turn // in_grid, turn % in_grid + split_rank
        start, stop = (each * grid.steps // reduce.blocks for each in (split, split + 1))
        yield piece(tile, start, stop, split, tile)


def one_tile(kernel: Kernel, rows: int, columns: int) -> Piece:
    """Launch a block for each tile of a grid that has no sum to share out. Returns this block's."""
    (piece,) = pieces(kernel, Grid(1, rows, columns, 1), Raster(), Reduce(), Cluster(), 0)
    return piece


def _only_round(kernel: Kernel, count: int) -> Iterator[Index]:
    block = kernel.launch(count)
    with kernel.team(index(0)):
        yield block + 0


def _rounds(kernel: Kernel, count: int, resident: int, uneven: bool) -> Iterator[Index]:
    """Every other round is dealt out backwards, which evens out tiles whose cost falls as they go."""
    rounds = ceil_div(count, resident)
    # Equal tiles get the fewest blocks that need no more rounds: idle units cost no power.
    blocks = resident if uneven else ceil_div(count, rounds)
    block = kernel.launch(blocks)
    for number in kernel.loop("round", 0, rounds):
        mirrored = block - number % 2 * blocks
        turn = number * blocks + maximum(maximum(mirrored, 0), -1 - mirrored)  # the 0 only bounds it
        with kernel.when(less(turn, count)), kernel.team(number):
            yield kernel.let("tile", turn, count - 1)


def _position(kernel: Kernel, tile: Index, shape: tuple[int, int, int], raster: Raster) -> tuple[Index, ...]:
    """Row-major order, or down each band of `raster.group` tile rows (or columns) before moving along it."""
    _, rows, columns = shape
    batch, row, column = unravel(tile, shape)
    if raster.side:
        across, along = (rows, columns) if raster.side == "m" else (columns, rows)
        group = min(raster.group, across)
        band, offset = unravel(tile % (rows * columns), (1, group * along))
        width = minimum(across - band * group, group)
        row, column = band * group + offset % width, offset // width
        if raster.side == "n":
            row, column = column, row
    return (
        kernel.let("batch", batch),
        kernel.let("row", row, rows - 1),
        kernel.let("column", column, columns - 1),
    )
