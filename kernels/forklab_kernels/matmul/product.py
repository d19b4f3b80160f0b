"""What the matmul program multiplies. Convolution is another kind of `Product`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from forklab.dtypes import DType, f16
from forklab.graph import Tensor
from forklab.tile import Index, Load, Program, Value, ceil_div, minimum, unravel
from forklab_kernels.formulas import Formulas, Indices, zero_outside
from forklab_kernels.realign import copy_programs
from forklab_kernels.rowwise.statistics import affine
from forklab_kernels.schedule import Schedule, at_least


@dataclass(frozen=True)
class Span:
    """Tile number `tile` of `size` elements along one side, at `offset` within it.

    With `stay_within`, a tile that would overhang that many elements steps back onto its neighbour, and
    computes some results again. That costs nothing, and the copy engine is slow to fill an overhang.
    """

    tile: Index
    size: int
    offset: Index
    stay_within: int = 0
    unit: int = 1  # of a step back

    @property
    def position(self) -> Index:
        if self.stay_within <= self.size:
            return self.tile * self.size + self.offset
        unit = math.gcd(self.size, self.unit)
        last = ceil_div(self.stay_within - self.size, unit)
        return minimum(self.tile * (self.size // unit), last) * unit + self.offset


class Product(ABC):
    """`batches` products of `rows` x `depth` by `depth` x `columns`: with one or two right sides."""

    batches: int
    rows: int
    columns: int
    depth: int
    dtype: DType
    sums = 1
    lines = 1  # how many tiles of the sum one turn takes
    norm: Tensor | None = None  # what the left side is the norm of

    def __init__(self, formulas: Formulas) -> None:
        self.formulas = formulas

    def row_tiles(self, size: int) -> int:
        return ceil_div(self.rows, size)

    def live_rows(self, size: int) -> int:
        """The leading rows that hold all of the product's: a power of two, so threads can share them."""
        return min(size, at_least(self.rows))

    def steps(self, size: int) -> int:
        """The turns of the sum. Turn `t` takes tiles `t`, `t + steps` and so on, `lines` in all."""
        return ceil_div(self.depth, size)

    def reach(self, rows: int) -> int:
        """The rows of the left side that one turn reads for a tile of so many."""
        return rows

    @property
    def scales_late(self) -> bool:
        """Whether the norm can be applied to the sums. In f16, the unscaled operand could overflow."""
        norm = self.norm
        return (
            norm is not None
            and norm.attrs["kind"] == "rms"
            and not norm.attrs["has_bias"]
            and self.dtype != f16
        )

    @abstractmethod
    def operands(self) -> dict[Tensor, int]:
        """The tensors that PAD may copy, each with the dimension that should then be contiguous."""

    @abstractmethod
    def left(self, batch: Index, rows: Span, summed: Span) -> Value:
        """Zero past the end of the sum. Under a norm, this is the norm's input."""

    @abstractmethod
    def rights(self, batch: Index, columns: Span, summed: Span) -> list[Value]: ...

    @abstractmethod
    def results(
        self, batch: Index, rows: Span, columns: Span, sums: list[Value]
    ) -> list[tuple[Load, Value]]: ...

    def weighted(self, value: Value, batch: Index, rows: Span, summed: Span) -> Value:
        """`value` under the norm's weight and bias."""
        return value

    def around(self, main: list[Program], schedule: Schedule) -> list[Program]:
        """The product's own kernels, with those that must run before and after them."""
        return [*copy_programs(self.formulas.region, self.formulas.copies, schedule), *main]


class Linear(Product):
    """`linear` and `matmul`. Where the right side has no batches, the left's are folded into its rows."""

    def __init__(self, formulas: Formulas) -> None:
        super().__init__(formulas)
        anchors = formulas.region.anchors
        self.anchors = [each for each in anchors if each.op != "norm"]
        self.norm = next((each for each in anchors if each.op == "norm"), None)
        first = self.anchors[0]
        self.source, right = first.inputs[:2]
        self.raw = self.source if self.norm is None else self.norm.inputs[0]
        self.shape = first.shape
        batched = math.prod(right.shape[:-2]) > 1
        self._batch_shape = self.shape[:-2] if batched else ()
        self._row_shape = self.shape[len(self._batch_shape) : -1]
        self.batches, self.rows = math.prod(self._batch_shape), math.prod(self._row_shape)
        self.columns, self.depth = self.shape[-1], self.source.shape[-1]
        self.dtype, self.sums = self.source.dtype, len(self.anchors)

    def operands(self) -> dict[Tensor, int]:
        rights = {
            each.inputs[1]: each.inputs[1].ndim - (1 if each.op == "linear" else 2) for each in self.anchors
        }
        return {self.raw: self.raw.ndim - 1} | rights

    def _leading(self, batch: Index, rows: Span) -> Indices:
        return (*unravel(batch, self._batch_shape), *unravel(rows.position, self._row_shape))

    def _on_left(self, tensor: Tensor, batch: Index, rows: Span, summed: Span) -> Value:
        at = (*self._leading(batch, rows), summed.position)
        return self.formulas.beside(tensor, at, (*self.shape[:-1], self.depth))

    def left(self, batch: Index, rows: Span, summed: Span) -> Value:
        value = self._on_left(self.raw, batch, rows, summed)
        return zero_outside(value, summed.position, self.depth)

    def weighted(self, value: Value, batch: Index, rows: Span, summed: Span) -> Value:
        assert self.norm is not None
        weighted = affine(self.norm, value, lambda each: self._on_left(each, batch, rows, summed))
        return zero_outside(weighted, summed.position, self.depth)

    def rights(self, batch: Index, columns: Span, summed: Span) -> list[Value]:
        found = []
        for anchor in self.anchors:
            right = anchor.inputs[1]
            lead = self._batch_shape or right.shape[:-2]
            sides = (columns.position, summed.position)[:: 1 if anchor.op == "linear" else -1]
            value = self.formulas.beside(right, (*unravel(batch, lead), *sides), (*lead, *right.shape[-2:]))
            found.append(zero_outside(value, summed.position, self.depth))
        return found

    def results(self, batch: Index, rows: Span, columns: Span, sums: list[Value]) -> list[tuple[Load, Value]]:
        at = (*self._leading(batch, rows), columns.position)
        known = {
            anchor: value + self.formulas.at(anchor.inputs[2], at[-1:]) if len(anchor.inputs) > 2 else value
            for anchor, value in zip(self.anchors, sums, strict=True)
        }
        return self.formulas.results(at, known)
