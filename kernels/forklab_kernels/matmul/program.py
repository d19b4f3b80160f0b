"""The matmul tile program, for every target."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from forklab.dtypes import DType, arithmetic_type, f64
from forklab.targets import Instruction
from forklab.tile import (
    Axis,
    Grid,
    Index,
    Kernel,
    Piece,
    Program,
    Read,
    Tiling,
    Value,
    cast,
    ceil_div,
    combined,
    pieces,
)
from forklab.tile.index import index
from forklab_kernels.matmul.product import Product, Span
from forklab_kernels.rowwise.statistics import Rows, inverse_rms, square
from forklab_kernels.schedule import Schedule
from forklab_kernels.splits import Splits, main_name

STATISTICS_TILE = 4096  # elements that a pass over a norm's rows reads at a time


@dataclass(frozen=True)
class Block:
    """One block's tile: `m` rows of the result by `n` columns, summed `k` at a time."""

    m: int
    n: int
    k: int
    tiling: Tiling
    swapped: bool  # the dot's rows are the result's columns
    teams: int

    @staticmethod
    def of(schedule: Schedule, dtype: DType) -> Block:
        work, tile, swapped = schedule.work, schedule.tile, schedule.is_on("SWAP")
        teams = schedule.teams
        rows, columns, depth = work.rows // teams, work.columns, 1
        if schedule.reduce.cooperative:  # the grid's first side then lies along n
            rows, columns, depth = (rows, 1, columns) if swapped else (1, rows, columns)
        instruction = schedule.instruction(dtype)
        unit = (instruction.m, instruction.n, instruction.k) if instruction else (1, 1, 1)
        sides = (rows * tile.rows * unit[0], columns * tile.columns * unit[1])
        tiling = Tiling(instruction, rows, columns, depth, schedule.reduce.registers)
        return Block(sides[swapped], sides[not swapped], depth * tile.steps * unit[2], tiling, swapped, teams)

    def grid(self, product: Product) -> Grid:
        columns = ceil_div(product.columns, self.n)
        return Grid(product.batches, product.row_tiles(self.m), columns, product.steps(self.k))

    def sum_type(self, dtype: DType) -> DType:
        """That of the running sums, which f64 instructions make wider than f32 needs."""
        instruction = self.tiling.instruction
        return f64 if instruction and instruction.accumulator == f64 else arithmetic_type(dtype)

    @property
    def promotes(self) -> bool:
        """Whether each turn's dot is added to the sum apart, because the instruction sums too coarsely."""
        return self.tiling.instruction is not None and sums_coarsely(self.tiling.instruction)


def sums_coarsely(instruction: Instruction) -> bool:
    return instruction.operand.is_float and (
        instruction.accumulator.bits < 32 or instruction.operand.bits == 8
    )


def matmul(product: Product, schedule: Schedule, blocks_per_unit: int, step_back: int) -> list[Program]:
    """A last tile steps back inside the product by multiples of `step_back`; if that is 0, it overhangs."""
    block = Block.of(schedule, product.dtype)
    grid, summed_as = block.grid(product), arithmetic_type(product.dtype)
    m, n, k = Axis("m", block.m), Axis("n", block.n), Axis("k", block.k)
    result_axes = (n, m) if block.swapped else (m, n)

    def spans(piece: Piece, row: Index, column: Index) -> tuple[Span, Span]:
        rows, columns = (product.rows, product.columns) if step_back else (0, 0)
        return Span(piece.row, m.size, row, rows, step_back), Span(
            piece.column, n.size, column, columns, step_back
        )

    def finish(kernel: Kernel, piece: Piece, at: dict[Axis, Index], parts: list[list[Value]]) -> None:
        sums = [combined("add", each) for each in parts]
        if product.norm is not None and product.scales_late:
            scale = kernel.hold("scale", inverse_rms(sums.pop(), product.depth, product.norm))
            sums = [each * scale for each in sums]
        for place, value in product.results(piece.batch, *spans(piece, at[m], at[n]), sums):
            kernel.store(place, value, via=schedule.store)

    def accumulate(into: Read, left: Value, right: Value) -> None:
        a, b = (right, left) if block.swapped else (left, right)
        if block.promotes and block.tiling.instruction:
            turn = kernel.accumulator("turn_sum", result_axes, block.tiling.instruction.accumulator)
            kernel.dot(turn, a, b, k, block.tiling, fresh=True)
            kernel.assign(into, into + turn)
        else:
            kernel.dot(into, a, b, k, block.tiling)

    splits = Splits(
        product.formulas.region.name, schedule, grid, {m: product.live_rows(m.size), n: n.size}, finish
    )
    kernel = schedule.kernel(main_name(splits.name, schedule), blocks_per_unit, block.teams)
    ring = kernel.ring("operands", schedule.stage)
    resident = schedule.target.units * blocks_per_unit
    for piece in pieces(kernel, grid, schedule.raster, schedule.reduce, schedule.cluster, resident):
        rows, columns = spans(piece, m, n)
        normalise = _statistics_first(kernel, product, piece, rows, m)
        sums = [
            kernel.accumulator("acc", result_axes, block.sum_type(product.dtype)) for _ in range(product.sums)
        ]
        squares = [kernel.accumulator("squares", (m,), summed_as)] if product.scales_late else []
        for step in kernel.loop("step", piece.start, piece.stop):
            operands = []
            for line in range(product.lines):
                summed = Span(line * grid.steps + step, k.size, k)
                raw = left = product.left(piece.batch, rows, summed)
                if product.norm is not None:
                    left = product.weighted(normalise(raw), piece.batch, rows, summed)
                operands.append((left, *product.rights(piece.batch, columns, summed)))
            kernel.stage(ring, *itertools.chain(*operands))
            for into in squares:
                kernel.fold(into, square(raw), k)
            for left, *rights in operands:
                for into, right in zip(sums, rights, strict=True):
                    accumulate(into, left, right)
        sums = [
            each if each.dtype == summed_as else kernel.hold("sum", cast(each, summed_as)) for each in sums
        ]
        splits.deliver(kernel, piece, sums + squares)
    return splits.programs(kernel)


def _statistics_first(
    kernel: Kernel, product: Product, piece: Piece, rows: Span, m: Axis
) -> Callable[[Value], Value]:
    """The map that normalises the left side, after a pass over its rows; none if the sums are scaled."""
    if product.norm is None or product.scales_late:
        return lambda value: value
    column = kernel.axis("column", max(min(STATISTICS_TILE // m.size // 8 * 8, 1024), 8))
    passes = Rows(kernel, m, column, product.depth, 0, ceil_div(product.depth, column.size), product.dtype)
    return passes.normaliser(product.norm, lambda at: product.left(piece.batch, rows, Span(index(0), 0, at)))
