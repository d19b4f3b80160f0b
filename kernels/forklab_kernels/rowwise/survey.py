"""What a row-wise or pointwise region is like, and what a block of it needs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from forklab.engines import Region
from forklab_kernels.formulas import Formulas
from forklab_kernels.rowwise.matrix import Matrix, pointwise_matrix, rowwise_matrix
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Survey:
    matrix: Matrix
    reads_down: bool  # whether the main input is contiguous along the rows
    bits: int  # of the main input's elements
    weighted: bool  # whether other tensors are read beside it
    folds: bool
    passes: int  # over the input

    @staticmethod
    @lru_cache(maxsize=512)
    def of(region: Region) -> Survey:
        formulas, graph = Formulas(region), region.graph
        widths = (each.dtype.bits for each in graph.inputs if each.size >= graph.outputs[0].size)
        bits, weighted = max(min(widths, default=16), 8), len(graph.inputs) > 1
        if not region.anchors:
            return Survey(*pointwise_matrix(formulas), bits, weighted, folds=False, passes=1)
        (anchor,) = region.anchors
        passes = 1 if anchor.op == "reduce" else 2 if anchor.attrs.get("kind") == "rms" else 3
        return Survey(*rowwise_matrix(formulas, anchor), bits, weighted, folds=True, passes=passes)

    def block(self, schedule: Schedule) -> tuple[int, int]:
        """The rows and columns of a block's tile."""
        work, tile = schedule.work, schedule.tile
        if self.folds and not schedule.reduce.cooperative:
            return schedule.threads * tile.rows, tile.columns
        return work.rows * tile.rows, work.columns * tile.columns

    def registers(self, schedule: Schedule) -> int:
        """A large share of a row is kept packed, and a small one unpacked, with the weights that it meets."""
        elements = schedule.tile.rows * schedule.tile.columns
        words = elements * max(self.bits, 16) // 32
        return 32 + (words if elements > 40 else max(elements, words)) + (words if self.weighted else 0)
