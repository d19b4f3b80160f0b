"""A model of one core, counted in cycles, and of how blocks share the cores."""

from __future__ import annotations

import math

from forklab.backends.cpu.host import host
from forklab.dtypes import DType, f64
from forklab.tile import Tiling, ceil_div
from forklab_kernels.schedule import Schedule, require

CYCLES = 3000  # in a microsecond
FETCH = 8  # bytes a cycle, from beyond a core's own caches
CLAIM = 150  # cycles to claim a block
HANDOVER = 6000  # cycles to bring in the other cores
LARGEST_TILE = 2**22  # elements
MOST_SUMS = 128  # vectors in a register tile


def lanes_of(dtype: DType) -> int:
    return host().lanes // (2 if dtype == f64 else 1)


def even(size: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, each of about `most` at most, that cover `size`."""
    size = max(size, 1)
    return ceil_div(ceil_div(size, ceil_div(size, max(most, 1))), multiple) * multiple


def register_tiles(rows: int, columns: int, lanes: int) -> list[tuple[int, int]]:
    """Heights and widths whose sums leave just room for the operands, cut down to a small problem."""
    full = [(6, 4), (8, 3), (12, 2), (16, 1)] if host().registers == 32 else [(6, 2), (4, 3), (12, 1)]
    full += [(rows, 8 // rows)] if 1 <= rows <= 2 else []
    shapes = [(even(rows, height), even(columns, vectors * lanes, lanes)) for height, vectors in full]
    return list(dict.fromkeys(shapes))


def check_dot(rows: int, columns: int, depth: int, tiling: Tiling) -> None:
    """These bound a core's local memory and the length of the source. They say nothing of speed."""
    spread, width = tiling.depth, columns // tiling.columns
    require(width > 0, "TILE cannot be unused here")
    is_vector = spread.bit_count() == 1 and spread <= 64
    require(is_vector, "under coop, WORK's second side is a vector's lanes: a power of two up to 64")
    vectors = width if spread > 1 else width // math.gcd(width, host().lanes)
    sums = rows // tiling.rows * vectors * tiling.registers
    require(sums <= MOST_SUMS, f"a register tile is {MOST_SUMS} vectors at most, not {sums}")
    largest = max(rows * columns, rows * depth, columns * depth)
    require(largest <= LARGEST_TILE, f"a block's tiles hold {LARGEST_TILE} elements at most, not {largest}")


def dot_cycles(
    rows: int, columns: int, depth: int, tiling: Tiling, lanes: int, reads: tuple[float, float] = (1, 1)
) -> float:
    """`reads` is the work of getting one vector of each operand."""
    height, width = rows // tiling.rows, columns // tiling.columns
    vectors = width if tiling.depth > 1 else ceil_div(width, lanes)
    sums, loading = height * vectors, height * reads[0] + vectors * reads[1]
    # A cycle has two multiply-adds, nearly two loads, and 4.5 instructions. A multiply-add takes four.
    turn = max(sums / 2, loading / 1.7, (sums + loading + 2) / 4.5, 4 / tiling.registers) + 0.15 * vectors
    spills = max((sums * tiling.registers + min(height, vectors) + 1) / host().registers, 1) ** 2
    ending = 20 + sums * tiling.registers * (8 if tiling.depth > 1 else 1.5)
    return tiling.rows * tiling.columns * (turn * spills * depth / min(tiling.depth, lanes) + ending)


def on_cores(schedule: Schedule, blocks: int, cycles: float) -> float:
    """The microseconds that `blocks` take. The slowest of many cores ends late, which favours small ones."""
    cores = min(schedule.target.units, max(blocks, 1))
    rounds = ceil_div(blocks, cores) + (0.55 - 0.9 / cores if cores > 1 else 0)
    return (rounds * (cycles + CLAIM) + HANDOVER * (cores > 1)) / CYCLES
