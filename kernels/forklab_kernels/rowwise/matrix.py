"""A tensor seen as rows and columns, in the order that suits its memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from forklab.graph import Tensor
from forklab.tile import Axis, Index, Load, unravel
from forklab.tile.access import VECTOR_BITS, contiguous_axis, vector_width
from forklab.tile.index import Call
from forklab.tile.values import loads
from forklab_kernels.formulas import Formulas, Indices


@dataclass(frozen=True)
class Matrix:
    """A shape whose dimensions are dealt out to rows and to columns, each slowest first."""

    shape: tuple[int, ...]
    row_dims: tuple[int, ...]
    column_dims: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[dim] for dim in self.row_dims)

    @property
    def columns(self) -> int:
        return math.prod(self.shape[dim] for dim in self.column_dims)

    def indices(self, row: Index, column: Index) -> Indices:
        found: dict[int, Index] = {}
        for dims, flat in ((self.row_dims, row), (self.column_dims, column)):
            found |= zip(dims, unravel(flat, tuple(max(self.shape[dim], 1) for dim in dims)), strict=True)
        return tuple(found[dim] for dim in range(len(self.shape)))

    def mask(self, row: Index, column: Index) -> Indices:
        """A side with no dimensions has no bounds of its own."""
        return tuple(
            0 - flat for dims, flat in ((self.row_dims, row), (self.column_dims, column)) if not dims
        )


def _slowest_first(tensor: Tensor, strides: tuple[int, ...]) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: (tensor.shape[dim] > 1, -strides[dim]))


def _largest_load(formulas: Formulas, tensor: Tensor, indices: Indices) -> Load | None:
    found = (each for each in loads(formulas.at(tensor, indices)) if each.axes)
    return max(found, key=lambda each: (len(each.axes), each.array.buffer.bytes), default=None)


def _fastest_input_dim(formulas: Formulas, tensor: Tensor) -> int | None:
    """The dimension along which the largest input of `tensor` is contiguous."""
    axes = [Axis(f"dim{dim}", max(size, 1)) for dim, size in enumerate(tensor.shape)]
    main = _largest_load(formulas, tensor, tuple(axis + 0 for axis in axes))
    return axes.index(contiguous_axis(main)) if main else None


def rowwise_matrix(formulas: Formulas, anchor: Tensor) -> tuple[Matrix, bool]:
    """The reduced dimensions are the columns. Also returns whether the input is contiguous down the rows."""
    source, reduced = anchor.inputs[0], anchor.attrs["axes"]
    array = formulas.array(source)
    order = _slowest_first(source, array.strides if array else source.strides)
    rows, columns = (tuple(dim for dim in order if (dim in reduced) == wanted) for wanted in (False, True))
    return Matrix(source.shape, rows, columns), _fastest_input_dim(formulas, source) in rows


def is_plain_row(formulas: Formulas, anchor: Tensor, matrix: Matrix) -> bool:
    """Whether the input is one load of whole words of floats, whose own guard ends each row."""
    column = Axis("column", 2 * max(matrix.columns, 1))
    value = formulas.at(anchor.inputs[0], matrix.indices(Axis("row", max(matrix.rows, 1)) + 0, column + 0))
    if not (isinstance(value, Load) and value.dtype.is_float and value.dtype.bits >= 16):
        return False
    return (
        matrix.columns - 1 - column in value.guards and vector_width(value, column) * value.dtype.bits >= 32
    )


def run_bits(formulas: Formulas, tensor: Tensor, matrix: Matrix) -> int:
    """The widest vector in which the largest input of `tensor` can be read, either way."""
    axes = (Axis("row", 16 * max(matrix.rows, 1)), Axis("column", 16 * max(matrix.columns, 1)))
    main = _largest_load(formulas, tensor, matrix.indices(axes[0] + 0, axes[1] + 0))
    return max(vector_width(main, axis) for axis in main.axes) * main.dtype.bits if main else VECTOR_BITS


def pointwise_matrix(formulas: Formulas) -> tuple[Matrix, bool]:
    """The columns are as many of the output's fastest dimensions as take no division to address."""
    output = formulas.region.graph.outputs[0]
    order = _slowest_first(output, output.strides)
    fastest = _fastest_input_dim(formulas, output)
    if (
        fastest is not None
        and fastest != order[-1]
        and min(output.shape[fastest], output.shape[order[-1]]) >= 8
    ):
        rows = [dim for dim in order[:-1] if dim != fastest]
        return Matrix(output.shape, (*rows, fastest), (order[-1],)), True
    for cut in range(max(len(order), 1)):
        matrix = Matrix(output.shape, tuple(order[:cut]), tuple(order[cut:]))
        column = Axis("column", max(matrix.columns, 1))
        results = formulas.results(matrix.indices(Axis("row", max(matrix.rows, 1)) + 0, column + 0), {})
        addresses = [each.address for place, value in results for each in loads(place, value)]
        if not any(
            isinstance(atom, Call) and column in atom.symbols for each in addresses for atom in each.terms
        ):
            break
    return matrix, False
