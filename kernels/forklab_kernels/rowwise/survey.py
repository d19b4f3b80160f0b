"""What a row-wise or pointwise region is like, and what a block of it needs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from forklab.engines import Region
from forklab_kernels.formulas import Formulas
from forklab_kernels.rowwise.matrix import Matrix, is_plain_row, pointwise_matrix, rowwise_matrix, run_bits
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Survey:
    matrix: Matrix
    reads_down: bool  # whether the main input is contiguous along the rows
    bits: int  # of the main input's elements
    weighted: bool  # whether other tensors are read beside it
    folds: bool
    passes: int  # over the input
    run_bits: int  # of its widest vector
    is_plain: bool  # whether a row that ends inside a tile needs no test on each element

    @staticmethod
    @lru_cache(maxsize=512)
    def of(region: Region) -> Survey:
        formulas, graph = Formulas(region), region.graph
        widths = (each.dtype.bits for each in graph.inputs if each.size >= graph.outputs[0].size)
        bits, weighted = max(min(widths, default=16), 8), len(graph.inputs) > 1
        if not region.anchors:
            matrix, reads_down = pointwise_matrix(formulas)
            run = run_bits(formulas, graph.outputs[0], matrix)
            return Survey(matrix, reads_down, bits, weighted, False, 1, run, is_plain=True)
        (anchor,) = region.anchors
        passes = 1 if anchor.op == "reduce" else 2 if anchor.attrs.get("kind") == "rms" else 3
        matrix, reads_down = rowwise_matrix(formulas, anchor)
        run, is_plain = run_bits(formulas, anchor.inputs[0], matrix), is_plain_row(formulas, anchor, matrix)
        return Survey(matrix, reads_down, bits, weighted, True, passes, run, is_plain)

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
        is_ragged = self.matrix.columns % (self.block(schedule)[1] * schedule.reduce.blocks) > 0
        is_packed = elements > 40 and self.run_bits >= 32 and (self.is_plain or not is_ragged)
        spare = 32 + 8 * is_ragged + 16 * (self.run_bits < 32)
        return spare + (words if is_packed else max(elements, words)) + (words if self.weighted else 0)
