"""Winograd's F(2x2, 3x3): 16 multiplications for each 2x2 patch of results where the plain sum takes 36.

Filters and 4x4 patches of the image are transformed, multiplied as 16 matmuls, and transformed back.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from forklab.dtypes import arithmetic_type
from forklab.engines import Region
from forklab.graph import Tensor
from forklab.knobs import Choices, builtin
from forklab.targets import Target
from forklab.tile import Array, Index, Load, Program, Value, ceil_div, combined, load, unravel
from forklab.tile.index import index
from forklab_kernels.conv.engines import declining
from forklab_kernels.conv.implicit import biased_results, pixel_at
from forklab_kernels.formulas import Formulas, Indices, zero_outside
from forklab_kernels.matmul.engine import MatmulEngine
from forklab_kernels.matmul.product import Product, Span
from forklab_kernels.rowwise.matrix import Matrix
from forklab_kernels.rowwise.program import Results, pointwise
from forklab_kernels.schedule import Schedule, require

Transform = Sequence[Sequence[float]]
IMAGE: Transform = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
FILTER: Transform = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
RESULT: Transform = ((1, 1, 1, 0), (0, 1, -1, -1))
SMALL_WORKSPACE = 64 * 2**20  # bytes that are always allowed; past them, as many as the call itself moves


def _transformed(matrix: Transform, element: Callable[[int, int], Value]) -> list[Value]:
    """matrix . square . matrix^T, row by row."""
    span = range(len(matrix[0]))

    def mixed(weights: Sequence[float], values: Sequence[Value]) -> Value:
        pairs = zip(weights, values, strict=True)
        return combined("add", [value * float(weight) for weight, value in pairs if weight])

    halves = [[mixed(row, [element(y, x) for y in span]) for x in span] for row in matrix]
    return [mixed(row, half) for half in halves for row in matrix]


class Winograd(Product):
    batches = 16

    def __init__(self, formulas: Formulas) -> None:
        super().__init__(formulas)
        (self.anchor,) = formulas.region.anchors
        images, self.columns, height, width = self.anchor.shape
        self.patches = (images, ceil_div(height, 2), ceil_div(width, 2))
        self.rows, self.dtype = math.prod(self.patches), self.anchor.dtype
        self.depth = ceil_div(self.anchor.inputs[1].shape[1], 8) * 8
        self.image = Array.workspace("patches", "scratch", self.dtype, (16, self.rows, self.depth))
        self.filters = Array.workspace("filters", "scratch", self.dtype, (16, self.columns, self.depth))
        self.products = Array.workspace(
            "products", "scratch", arithmetic_type(self.dtype), (16, self.rows, self.columns)
        )

    def operands(self) -> dict[Tensor, int]:
        return {}

    def left(self, batch: Index, rows: Span, summed: Span) -> Value:
        return load(self.image, batch, rows.position, summed.position)

    def rights(self, batch: Index, columns: Span, summed: Span) -> list[Value]:
        return [load(self.filters, batch, columns.position, summed.position)]

    def results(self, batch: Index, rows: Span, columns: Span, sums: list[Value]) -> list[tuple[Load, Value]]:
        return [(load(self.products, batch, rows.position, columns.position), sums[0])]

    def around(self, main: list[Program], schedule: Schedule) -> list[Program]:
        knobs = {"WORK": "t16x16", "TILE": "f1x2"} if schedule.on_gpu else {"WORK": "t1", "TILE": "f8x16"}
        plain = Schedule.of(schedule.target, knobs | {"PDL": schedule.chosen.get("PDL", "")})

        def transform(name: str, rows: int, columns: int, results: Results) -> Program:
            return pointwise(
                f"{self.formulas.region.name}__{name}", Matrix((rows, columns), (0,), (1,)), results, plain
            )

        return [
            transform("filters", self.columns, self.depth, self._filters),
            transform("patches", self.rows, self.depth, self._patches),
            *main,
            transform("results", self.rows, self.columns, self._results),
        ]

    def _corner(self, patch: Index) -> Indices:
        image, y, x = unravel(patch, self.patches)
        return image, 2 * y, 2 * x

    def _spread(self, array: Array, at: Indices, values: list[Value]) -> list[tuple[Load, Value]]:
        channels = self.anchor.inputs[1].shape[1]
        return [
            (load(array, point, *at), zero_outside(each, at[1], channels))
            for point, each in enumerate(values)
        ]

    def _filters(self, at: Indices, _: Indices) -> list[tuple[Load, Value]]:
        weight = self.anchor.inputs[1]
        values = _transformed(FILTER, lambda y, x: self.formulas.at(weight, (*at, index(y), index(x))))
        return self._spread(self.filters, at, values)

    def _patches(self, at: Indices, _: Indices) -> list[tuple[Load, Value]]:
        corner = self._corner(at[0])
        values = _transformed(
            IMAGE, lambda y, x: pixel_at(self.formulas, self.anchor, corner, at[1], (index(y), index(x)))
        )
        return self._spread(self.image, at, values)

    def _results(self, at: Indices, _: Indices) -> list[tuple[Load, Value]]:
        image, top, left = self._corner(at[0])
        values = _transformed(RESULT, lambda y, x: load(self.products, 4 * y + x, *at))
        return [
            result
            for (y, x), value in zip(itertools.product((0, 1), repeat=2), values, strict=True)
            for result in biased_results(self.formulas, self.anchor, (image, top + y, left + x), at[1], value)
        ]


class WinogradEngine(MatmulEngine):
    """It scores below the implicit matmul, so only a measurement or a pin chooses it."""

    name = "conv_winograd"
    case = "MxN"
    knobs = (*MatmulEngine.knobs, builtin.WINOGRAD16)

    def product(self, formulas: Formulas, form: str) -> Product:
        return Winograd(formulas)

    def caps(self, region: Region, target: Target) -> float | str:
        if reason := declining(region, self.case):
            return reason
        (anchor,) = region.anchors
        if (
            anchor.inputs[1].shape[2:] != (3, 3)
            or set(anchor.attrs["stride"]) != {1}
            or anchor.attrs["groups"] > 1
        ):
            return "Winograd's transform is for 3x3 filters with a stride of 1 and one group"
        product = Winograd(Formulas(region))
        needed = sum(each.buffer.bytes for each in (product.image, product.filters, product.products))
        if not product.depth or needed > max(SMALL_WORKSPACE, region.graph.bytes):
            return f"its transforms would take {needed} bytes of workspace"
        return 0.5

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        exact_enough = region.anchors[0].dtype.bits > 16 or bool(chosen.get("WINOGRAD16"))
        require(
            exact_enough, "rounding the transforms to 16 bits loses precision: pin WINOGRAD16=on to allow it"
        )
        super().check(region, target, chosen)
