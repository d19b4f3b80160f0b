"""What an attention region's loads and stores allow, and what a block of it needs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from forklab.backends.gpu import CHUNK_BYTES
from forklab.dtypes import arithmetic_type
from forklab.engines import Region
from forklab.graph import Tensor
from forklab.tile import Axis, Constant, Symbol, ceil_div
from forklab.tile.access import box, contiguous_axis
from forklab.tile.values import loads
from forklab_kernels.attention.program import Block, Sizes
from forklab_kernels.formulas import Formulas, Indices
from forklab_kernels.matmul.survey import Access
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Survey:
    region: Region
    anchor: Tensor
    sizes: Sizes
    tiles: tuple[tuple[Access, ...], ...]  # the loads of the queries, of the keys and of the values
    in_place: bool  # whether all three are plain views of memory
    stores_boxes: bool

    @staticmethod
    @lru_cache(maxsize=512)
    def of(region: Region) -> Survey:
        formulas, (anchor,) = Formulas(region), region.anchors
        operands = [loads(formulas.at(each, _sample(each.shape))) for each in anchor.inputs[:3]]
        places = [place for place, _ in formulas.results(_sample(anchor.shape), {anchor: Constant(0)})]
        return Survey(
            region,
            anchor,
            Sizes.of(anchor),
            tuple(tuple(Access.of(each) for each in found if each.axes) for found in operands),
            all(formulas.array(each) for each in anchor.inputs[:3]),
            all(box(each) is not None and contiguous_axis(each).name == "k" for each in places),
        )

    @property
    def suits_matrices(self) -> bool:
        """Instructions on f64 would have the softmax done in f64 too."""
        return self.anchor.dtype.bits < 32

    def refusal(self, transport: str) -> str | None:
        reasons = (each.refusals.get(transport) for found in self.tiles for each in found if not each.minor)
        return next(filter(None, reasons), None)

    def shared_bytes(self, schedule: Schedule, block: Block) -> int:
        """An upper bound on what the scheduler will allot."""
        depth, reduce, real = (
            schedule.stage.depth,
            schedule.reduce,
            arithmetic_type(self.anchor.dtype).bits // 8,
        )
        shapes = ((block.rows, block.depth), (block.keys, block.depth), (block.keys, block.width))
        queries, keys, values = (
            sum(
                (columns if each.minor else ceil_div(rows, 8) * 8 * columns) * each.bits // 8
                for each in found
            )
            for found, (rows, columns) in zip(self.tiles, shapes, strict=True)
        )
        ring = queries * bool(depth) + depth * (keys + values)
        if schedule.stage.transport == "smem" and not block.scores.instruction:  # turned tiles pad their rows
            ring += CHUNK_BYTES * block.depth * (len(self.tiles[0]) + depth * len(self.tiles[1]))
        during = 1024 + block.rows * (block.keys + 8 * schedule.work.columns) * real * (
            schedule.work.columns > 1
        )
        if schedule.target.backend == "hip" and block.values.instruction:
            # AMD's results and operands lie differently across lanes, so the weights pass through memory.
            during += block.rows * block.keys * 2
        if schedule.tile.instruction and not (depth and self.in_place):
            during += 4 * block.keys * (block.depth + block.width)
        rows = block.live_rows(self.sizes) + 8 * reduce.blocks
        after = 2 * rows * (block.width + 8) * real * (reduce.combine == "c")
        outputs = self.region.graph.outputs
        stored = (
            block.rows * block.width * sum(each.dtype.bits for each in outputs) // 8 * bool(schedule.store)
        )
        if schedule.raster.form:
            strips = schedule.threads * 128 * len(outputs)
            return during + ring + after + (min(stored, strips) if schedule.store == "tma" else stored)
        return during + max(ring, after + stored)

    def registers(self, schedule: Schedule, block: Block) -> int:
        words = arithmetic_type(self.anchor.dtype).bits // 32
        operands = 0 if schedule.tile.instruction else 48
        return block.rows * (block.width + block.keys * 3 // 2) * words // schedule.threads + operands + 40

    def resident_blocks(self, schedule: Schedule, block: Block) -> int:
        return min(
            schedule.resident_blocks(self.shared_bytes(schedule, block), self.registers(schedule, block) + 8),
            4,
        )


def _sample(shape: tuple[int, ...]) -> Indices:
    """A tile of 16 whole rows of any head."""
    batch, head, tile = (Symbol("at", 0, max(size - 1, 0)) for size in (*shape[:2], ceil_div(shape[2], 16)))
    return batch + 0, head + 0, tile * 16 + Axis("m", 16), Axis("k", ceil_div(shape[3], 16) * 16 or 16)
