"""What a product's loads and stores allow, found once from a sample tile, and what a block of it needs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from forklab.backends.gpu import CHUNK_BYTES, register_budgets
from forklab.dtypes import arithmetic_type
from forklab.tile import Axis, Constant, Load, Symbol, Value, ceil_div
from forklab.tile.access import LINE_BITS, box, contiguous_axis, is_minor, refusal, repeats, vector_width
from forklab.tile.values import loads, walk
from forklab_kernels.matmul.product import Product, Span
from forklab_kernels.matmul.program import Block
from forklab_kernels.schedule import Schedule

SAMPLE = 64


@dataclass(frozen=True)
class Access:
    """One load or store, over some of the sides "m", "n" and "k"."""

    sides: str
    inner: str  # the contiguous side
    bits: int
    run_bits: int  # the widest vector
    off_lines: float  # the share of its rows that do not start a line of the cache
    is_matrix: bool  # whether its rows lie along one dimension, unlike a box of pixels
    minor: bool
    repeats: dict[str, int]  # along each side, in how long runs an element is read again
    refusals: dict[str, str | None]

    @staticmethod
    def of(load: Load) -> Access:
        inner = contiguous_axis(load)
        sides = zip(load.array.strides, load.array.shape, strict=True)
        row_step = math.gcd(*(stride for stride, size in sides if min(stride, size) > 1))
        return Access(
            "".join(axis.name for axis in load.axes),
            inner.name,
            load.dtype.bits,
            vector_width(load, inner) * load.dtype.bits,
            1 - math.gcd(LINE_BITS, row_step * load.dtype.bits) / LINE_BITS,
            sum(side.extent > 1 for side in box(load) or ()) <= 2,
            is_minor(load),
            {axis.name: repeats(load, axis) for axis in load.axes},
            {transport: refusal(load, transport) for transport in ("smem", "smem-async", "smem-tma")},
        )

    def bytes(self, block: Block) -> int:
        return math.prod(getattr(block, side) for side in self.sides) * self.bits // 8

    def staged_bytes(self, block: Block) -> int:
        """In shared memory, rows come in groups of 8."""
        sizes = {side: ceil_div(getattr(block, side), self.repeats[side]) for side in self.sides}
        row = sizes.pop(self.inner) * self.bits // 8
        rows = math.prod(sizes.values())
        if self.minor and rows == 1:  # a vector has no swizzle to make room for
            return ceil_div(row, 128) * 128
        return ceil_div(ceil_div(rows, 8) * 8 * row, 1024) * 1024


@dataclass(frozen=True, eq=False)
class Survey:
    product: Product
    major: tuple[Access, ...]  # the operands' own tiles
    minor: tuple[Access, ...]
    stores: tuple[Access, ...]
    stores_boxes: bool
    updates: bool  # whether the results are made from an input of their shape, which may be their own memory
    in_place: dict[str, bool]  # whether the tensor cores can read the "m" or "n" operand as it is staged
    maps: dict[str, int]  # operations on each element of the "m" and "n" operands, and of the "result"
    _stage_bytes: dict[tuple[int, int, int], int] = field(default_factory=dict)

    @staticmethod
    def of(product: Product) -> Survey:
        batch = Symbol("batch", 0, max(product.batches - 1, 0)) + 0
        counts = (product.row_tiles(SAMPLE), ceil_div(product.columns, SAMPLE), product.steps(SAMPLE))
        rows, columns, summed = (
            Span(Symbol(name, 0, max(count - 1, 0)) + 0, SAMPLE, Axis(name, SAMPLE))
            for name, count in zip("mnk", counts, strict=True)
        )
        left = product.left(batch, rows, summed)
        if product.norm is not None:
            left = product.weighted(left * 1.0, batch, rows, summed)
        operands = {"m": [left], "n": product.rights(batch, columns, summed)}
        results = product.results(
            batch, rows, columns, [Constant(0, arithmetic_type(product.dtype))] * product.sums
        )
        accesses = [Access.of(each) for each in loads(left, *operands["n"]) if each.axes]

        def is_plain(side: str) -> bool:
            return all(
                isinstance(each, Load)
                and not is_minor(each)
                and (contiguous_axis(each).name == "k" or each.dtype.bits == 16)
                for each in operands[side]
            )

        return Survey(
            product,
            tuple(each for each in accesses if not each.minor),
            tuple(each for each in accesses if each.minor),
            tuple(Access.of(place) for place, _ in results if place.axes),
            all(len(place.axes) == 2 and box(place) is not None for place, _ in results),
            any(
                len(each.axes) == 2 and each.array.buffer.role == "input"
                for _, value in results
                for each in loads(value)
            ),
            {side: is_plain(side) for side in operands},
            {side: _operations(each) for side, each in operands.items()}
            | {"result": sum(bool(node.operands) for node in walk(*(value for _, value in results)))},
        )

    @property
    def misaligned(self) -> bool:
        """Whether PAD would open faster forms. Tensor cores cannot transpose 8-bit operands."""
        turned = self.product.dtype.bits == 8 and any(each.inner != "k" for each in self.major)
        return turned or any(each.refusals["smem-tma"] and each.run_bits < 128 for each in self.major)

    def step_back(self, schedule: Schedule) -> int:
        """By how many elements a tile can move and keep its vectors aligned; 0 if tiles must not overlap."""
        across = [each.bits for each in self.major + self.stores if each.inner != "k"]
        return 128 // min([16, *across]) if schedule.on_gpu and not self.updates else 0

    def stage_bytes(self, block: Block) -> int:
        sides = (block.m, block.n, block.k)
        if sides not in self._stage_bytes:  # every check of every fork asks
            tiles = (each.staged_bytes(block) * self.tiles(each, block) for each in self.major + self.minor)
            self._stage_bytes[sides] = sum(map(math.ceil, tiles))
        return self._stage_bytes[sides]

    def tiles(self, access: Access, block: Block) -> float:
        """How many tiles' worth of an operand one turn loads."""
        return self.product.reach(block.m) / block.m if "m" in access.sides else self.product.lines

    def shared_bytes(self, schedule: Schedule, block: Block) -> int:
        """An upper bound on what the scheduler will allot."""
        product, tiling, reduce = self.product, block.tiling, schedule.reduce
        tile = ceil_div(block.m, 8) * 8 * block.n
        sums = tile * arithmetic_type(product.dtype).bits // 8 * product.sums
        stored = sum(tile * each.bits // 8 for each in self.stores)
        ring = schedule.stage.depth * self.stage_bytes(block)
        if schedule.stage.transport == "smem" and not tiling.instruction:  # turned tiles pad their rows
            ring += schedule.stage.depth * len(self.major) * CHUNK_BYTES * block.k
        warps_deep = tiling.depth if tiling.instruction else ceil_div(tiling.depth, schedule.target.lanes)
        running = tile * block.sum_type(product.dtype).bits // 8 * product.sums
        after = folded = running * (warps_deep if warps_deep > 1 else 0)
        if reduce.combine == "c":  # each sender's slice is padded to whole groups of 8 rows
            live = product.live_rows(block.m)
            rows, columns = (block.n, live) if block.swapped else (live, block.n)
            padding = 8 * columns * reduce.blocks * (rows % (8 * reduce.blocks) > 0 or block.swapped)
            after += 2 * (sums * live // max(block.m, 8) + 4 * padding * product.sums + 1024 * reduce.blocks)
        if schedule.store == "tma" and schedule.raster.form:
            after += min(stored, schedule.threads // block.teams // 32 * 4096 * len(self.stores)) * (
                1 + (schedule.raster.form == "streamk")
            )
        elif schedule.store:
            after += stored * (1 + (schedule.raster.form == "streamk"))
        during = 256 + folded * block.promotes + (4 * block.m * 32 if product.norm is not None else 0)
        if tiling.instruction and tiling.is_asynchronous:
            side = "m" if block.swapped else "n"
            if not (
                self.in_place[side]
                and schedule.stage.transport
                and tiling.instruction.operand == product.dtype
            ):
                during += (
                    getattr(block, side)
                    * block.k
                    * tiling.instruction.operand.bits
                    // 8
                    * product.sums
                    * product.lines
                )
        return during + (ring + after if schedule.raster.form else max(ring, after))

    def sum_registers(self, schedule: Schedule, block: Block) -> int:
        words = block.sum_type(self.product.dtype).bits // 32 * (self.product.sums + block.promotes)
        return (
            block.m
            * block.n
            * block.tiling.depth
            * block.tiling.registers
            * words
            * block.teams
            // schedule.threads
        )

    def operand_registers(self, schedule: Schedule, block: Block) -> int:
        """What a thread holds of the operands at once, if it holds a whole turn's."""
        tiling, instruction = block.tiling, block.tiling.instruction
        sides = (block.n, block.m) if block.swapped else (block.m, block.n)
        rows, columns = sides[0] // tiling.rows, sides[1] // tiling.columns
        if tiling.is_asynchronous:
            rows, columns = 0 if self.in_place["n" if block.swapped else "m"] else rows, 0
        elements = (rows + columns * self.product.sums) * block.k // tiling.depth
        return elements * self.product.dtype.bits // 32 // (schedule.target.lanes if instruction else 1)

    def registers(self, schedule: Schedule, block: Block) -> int:
        """About how many a computing thread needs."""
        operands, transport = self.operand_registers(schedule, block), schedule.stage.transport
        through_registers = transport == "smem" and not schedule.work.producers
        if transport:  # staged operands are read a slice at a time
            operands = min(operands, 8 if through_registers and not block.tiling.instruction else 64)
        copies = self.stage_bytes(block) // 4 // schedule.threads if through_registers else 0
        sums = self.sum_registers(schedule, block)
        is_scattered = schedule.store == "smem" and any(each.run_bits < 128 for each in self.stores)
        addresses = sums // 2 * (is_scattered and block.teams > 1)
        return sums + operands + copies + addresses + 32

    def resident_blocks(self, schedule: Schedule, block: Block) -> int:
        return schedule.resident_blocks(
            self.shared_bytes(schedule, block), self.registers(schedule, block) + 8
        )


def _operations(operands: list[Value]) -> int:
    """On each element. Those on scales and other minor loads are shared by many elements."""
    return sum(bool(node.operands) and not all(map(is_minor, loads(node))) for node in walk(*operands))


def register_limit(schedule: Schedule) -> int:
    gathers = schedule.has("STAGE") and schedule.stage.transport != "smem-tma"
    return register_budgets(schedule.threads, schedule.work.producers, 1, gathers, schedule.target)[1]
