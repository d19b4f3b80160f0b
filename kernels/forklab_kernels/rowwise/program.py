"""The row-wise and pointwise tile programs. Both see a tensor as a matrix of rows and columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from forklab.graph import Tensor
from forklab.knobs.schedule import Cluster, Raster
from forklab.tile import (
    Axis,
    Grid,
    Index,
    Kernel,
    Load,
    Piece,
    Program,
    Value,
    ceil_div,
    combined,
    one_tile,
    pieces,
)
from forklab.tile.index import index
from forklab_kernels.formulas import Formulas, Indices
from forklab_kernels.rowwise.matrix import Matrix
from forklab_kernels.rowwise.statistics import Rows, affine
from forklab_kernels.rowwise.survey import Survey
from forklab_kernels.schedule import Schedule
from forklab_kernels.splits import Splits, main_name

Results = Callable[[Indices, Indices], list[tuple[Load, Value]]]  # of indices and a mask


def _axes(kernel: Kernel, schedule: Schedule, *, across_columns: bool = True) -> tuple[Axis, Axis]:
    work, tile = schedule.work, schedule.tile
    down, across = (work.rows, work.columns) if across_columns else (work.rows * work.columns, 1)
    return kernel.axis("row", down * tile.rows, down), kernel.axis("column", across * tile.columns, across)


def pointwise(name: str, matrix: Matrix, results: Results, schedule: Schedule) -> Program:
    kernel = schedule.kernel(name)
    row, column = _axes(kernel, schedule)
    tile = one_tile(kernel, ceil_div(matrix.rows, row.size), ceil_div(matrix.columns, column.size))
    at = (tile.row * row.size + row, tile.column * column.size + column)
    for place, value in results(matrix.indices(*at), matrix.mask(*at)):
        kernel.store(place, value, via=schedule.store)
    return kernel.finish()


def rowwise(
    formulas: Formulas, anchor: Tensor, survey: Survey, schedule: Schedule, blocks_per_unit: int
) -> list[Program]:
    """Norms, softmax and reductions. If one turn covers a block's share, it is read once and kept."""
    matrix = survey.matrix
    source, length, splits = anchor.inputs[0], matrix.columns, schedule.reduce
    function = {"sum": "add", "mean": "add"}.get(anchor.attrs.get("fn", ""), anchor.attrs.get("fn", ""))

    def store_reduced(kernel: Kernel, piece: Piece, at: dict[Axis, Index], parts: list[list[Value]]) -> None:
        value = combined(function, parts[0])
        value = value / float(length) if anchor.attrs["fn"] == "mean" else value
        where = (piece.row * row.size + at[row], index(0))
        for place, result in formulas.results(matrix.indices(*where), {anchor: value}, matrix.mask(*where)):
            kernel.store(place, result)

    # Where a load's own guard ends the row, its fill saves a test on each element in each pass.
    is_padded = schedule.on_gpu and survey.is_plain

    def read(at: Indices) -> Value:
        value = formulas.at(source, at)
        fills = is_padded and anchor.op == "softmax"
        return replace(value, fill=-math.inf) if fills and isinstance(value, Load) else value

    name = formulas.region.name
    kernel = schedule.kernel(main_name(name, schedule), blocks_per_unit)
    row, column = _axes(kernel, schedule, across_columns=splits.cooperative)
    share = ceil_div(length, column.size * splits.blocks)
    grid = Grid(1, ceil_div(matrix.rows, row.size), 1, share * splits.blocks)
    meeting = Splits(name, schedule, grid, {row: row.size}, store_reduced)
    for piece in pieces(kernel, grid, Raster(), splits, Cluster(), 0):
        rows = piece.row * row.size + row

        def sample(columns: Index, rows: Index = rows) -> Value:
            return read(matrix.indices(rows, columns))

        blocks = 1 if function else splits.blocks
        passes = Rows(kernel, row, column, length, piece.start, piece.stop, source.dtype, blocks, is_padded)
        if function:
            meeting.deliver(kernel, piece, [passes.fold("total", sample, function)])
            continue
        result = passes.softmax(sample) if anchor.op == "softmax" else passes.normaliser(anchor, sample)

        def anywhere(at: Indices, result: Callable[[Value], Value] = result) -> Value:
            value = result(read(at))
            if anchor.op == "norm":
                return affine(anchor, value, lambda each: formulas.beside(each, at, anchor.shape))
            return value

        for columns in passes.columns():
            at, mask = matrix.indices(rows, columns), matrix.mask(rows, columns)
            for place, output in formulas.results(at, {anchor: anywhere}, mask):
                kernel.store(place, output)
    return meeting.programs(kernel)
