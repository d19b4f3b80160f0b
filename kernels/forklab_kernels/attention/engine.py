"""The attention engine. `TILE@dd` shapes the scores' dot, and `TILE@pj` the one that applies them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from forklab.dtypes import arithmetic_type
from forklab.engines import Engine, Region
from forklab.knobs import Choices, builtin
from forklab.knobs.schedule import Raster, Reduce, Stage, Tile, Work
from forklab.targets import Target
from forklab.tile import Axis, Constant, Program, Symbol, ceil_div
from forklab.tile.access import box, contiguous_axis
from forklab.tile.values import loads
from forklab_kernels import amd, cpu
from forklab_kernels.attention.program import Block, Sizes, attention
from forklab_kernels.formulas import Formulas
from forklab_kernels.matmul.survey import Access, register_limit
from forklab_kernels.rates import Rates
from forklab_kernels.schedule import (
    Schedule,
    at_least,
    dependent_launches,
    prefetches,
    require,
    texts,
    warmed,
)
from forklab_kernels.splits import check_slices


class AttentionEngine(Engine):
    name = "attention"
    knobs = (
        builtin.WORK, builtin.TILE, builtin.REDUCE, builtin.STAGE, builtin.RASTER, builtin.STORE, builtin.PDL,
        builtin.PINGPONG, builtin.PREFETCH, builtin.APPROXIMATE,
    )  # fmt: skip

    def caps(self, region: Region, target: Target) -> float | str:
        return 1.0 if [each.op for each in region.anchors] == ["attention"] else "the region has no attention"

    def forks(self, region: Region, target: Target) -> Sequence[str]:
        keys = ("REDUCE", "WORK", "TILE@dd", "TILE@pj", "STAGE")
        return keys if target.backend == "cpu" else (*keys, "RASTER", "STORE", "PINGPONG", "PREFETCH", "PDL")

    def offers(self, region: Region, target: Target, key: str, chosen: Choices) -> Iterable[str]:
        schedule, sizes = Schedule.of(target, chosen, "TILE@dd"), Sizes.of(region.anchors[0])
        if not schedule.on_gpu:
            return texts(cpu.attention_offers(sizes, schedule, key))
        if key == "PREFETCH":
            return prefetches(region, target)
        if key == "PDL":
            return dependent_launches(region, target, several_kernels=schedule.reduce.combine == "k")
        return texts(_offers(region, sizes, schedule, key))

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule, (anchor,) = Schedule.of(target, chosen, "TILE@dd"), region.anchors
        schedule.check_common()
        reduce, transport = schedule.reduce, schedule.stage.transport
        require(
            not reduce.cooperative and reduce.registers == 1, "attention splits its keys across blocks only"
        )
        require(reduce.combine != "a", "softmax's parts have different scales, so atomics cannot add them")
        require(schedule.raster.form != "streamk", "attention has no streamk form")
        groups = schedule.work.producers and schedule.threads % 128 == 0 and schedule.threads > 128
        takes_turns = bool(groups) or not schedule.is_on("PINGPONG") or not schedule.has("WORK")
        require(takes_turns, "PINGPONG needs producer warps, and several groups of 4 warps")
        accesses, stores_boxes = _survey(region)
        for reason in (each.refusals.get(transport) for each in accesses if not each.minor):
            require(reason is None, str(reason))
        tensor_store = stores_boxes and schedule.work.unit != "t" and reduce.blocks == 1
        require(
            schedule.store != "tma" or tensor_store,
            "STORE=tma needs unsplit tensor-core results with aligned rows",
        )
        if not schedule.has("WORK", "TILE@dd", "TILE@pj"):
            return
        first, second = schedule.tile, Tile.parse(str(chosen["TILE@pj"]))
        require(
            first.rows > 0 and first.rows == second.rows,
            "TILE@dd and TILE@pj hold the same queries, so as many rows",
        )
        block, sizes = Block.of(schedule, anchor), Sizes.of(anchor)
        step = block.values.instruction.k if block.values.instruction else 1
        require(block.depth >= sizes.depth, f"TILE@dd's steps must cover the head size of {sizes.depth}")
        require(
            second.steps * step == block.keys, f"TILE@pj's steps must cover the {block.keys} keys of TILE@dd"
        )
        require(
            reduce.blocks <= max(block.grid(sizes).steps, 1),
            f"{reduce.blocks} blocks cannot share so few keys",
        )
        require(sizes.keys > 0 or not schedule.work.producers, "producer warps need keys to fetch")
        check_slices(schedule, block.live_rows(sizes) * block.width)
        if schedule.on_gpu:
            require(first.instruction == second.instruction, "both steps use one instruction")
            require(
                not first.instruction or max(first.columns, second.columns) <= 32,
                "wgmma is 256 columns wide at most",
            )
            whole = (
                block.rows == block.queries
                or sizes.key_heads == 1
                or sizes.group % (block.rows // block.queries) == 0
            )
            require(schedule.store != "tma" or whole, "STORE=tma cannot leave out the rows of other heads")
            require(
                _registers(region, schedule, block) - 16 <= register_limit(schedule),
                "the scores and sums do not fit the registers",
            )
            schedule.require_shared(_shared_bytes(region, schedule, block))
        else:
            cpu.check_attention(block)

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float:
        schedule, (anchor,) = Schedule.of(target, chosen, "TILE@dd"), region.anchors
        block, sizes = Block.of(schedule, anchor), Sizes.of(anchor)
        if not schedule.on_gpu:
            return cpu.attention_microseconds(sizes, block, schedule, anchor.attrs["causal"])
        rates, grid, splits = Rates.of(target), block.grid(sizes), schedule.reduce.blocks
        blocks = grid.batches * grid.rows * grid.columns * splits
        units = rates.usable_units(splits if schedule.reduce.combine == "c" else 1)
        together = min(_resident(region, schedule, block), ceil_div(blocks, units)) or 1
        longest = ceil_div(grid.steps, splits)
        usual = (
            longest * min((sizes.queries + block.queries) / 2 / max(sizes.keys, 1), 1)
            if anchor.attrs["causal"]
            else longest
        )
        instruction, scores = block.scores.instruction, block.rows * block.keys
        rate = rates.matrix(instruction) if instruction else rates.plain(anchor.dtype) / 3
        dots = 2 * scores * (block.depth + block.width) / rate * (1 + 16 / block.keys)
        softmax = (scores * 8 + block.rows * block.width) / rates.operations
        loaded = block.keys * (block.depth + block.width) * anchor.dtype.bits / 8
        stacks = schedule.threads / 128 * together
        hidden = 1 - (0.7 if schedule.work.producers else 1) / max(stacks, 1)
        turn = max(
            max(dots, softmax) + min(dots, softmax) * (1 - hidden),
            loaded / rates.l2_port,
            loaded * min(blocks, units) / rates.l2,
        )
        turn = max(turn, rates.latency / max(schedule.stage.depth - 1, 0.5) / together) + rates.turn
        ends = (0.6 if schedule.raster.form else rates.block_start + 2 * rates.latency) + (
            0 if schedule.store == "tma" else 0.3
        )
        ends += (splits > 1) * (0.6 + block.rows * block.width * 8 / rates.l2_port)
        busy = max(ceil_div(blocks, units) * (usual * turn + ends / together), longest * turn + ends)
        spills = max(_registers(region, schedule, block) / register_limit(schedule), 1) ** 6
        spills *= amd.attention_penalty(schedule, block)
        return (
            rates.launch * (1 - 0.2 * schedule.is_on("PDL"))
            + (busy**4 + (region.graph.bytes / rates.memory) ** 4) ** 0.25 * spills
        )

    def prefers(self, region: Region, target: Target) -> bool:
        """Keys and values are read by every tile of queries, and the copy engine cannot map them."""
        formulas = Formulas(region)
        return all(formulas.array(each) for each in region.anchors[0].inputs[:3])

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule, (anchor,) = Schedule.of(target, chosen, "TILE@dd"), region.anchors
        resident = min(_resident(region, schedule, Block.of(schedule, anchor)), 3)
        formulas = Formulas(region, coarse=schedule.is_on("APPROXIMATE"))
        main, *rest = attention(formulas, anchor, schedule, resident)
        return [warmed(main, schedule), *rest]


@lru_cache(maxsize=512)
def _survey(region: Region) -> tuple[list[Access], bool]:
    """The loads of a sample tile of queries, keys and values, and whether the outputs are boxes."""
    formulas, (anchor,) = Formulas(region), region.anchors

    def sample(shape: tuple[int, ...]) -> tuple[Symbol | Axis, ...]:
        batch, head, tile = (
            Symbol("at", 0, max(size - 1, 0)) for size in (*shape[:2], ceil_div(shape[2], 16))
        )
        return batch + 0, head + 0, tile * 16 + Axis("m", 16), Axis("k", ceil_div(shape[3], 16) * 16 or 16)  # type: ignore[return-value]

    operands = loads(*(formulas.at(each, sample(each.shape)) for each in anchor.inputs[:3]))
    places = [place for place, _ in formulas.results(sample(anchor.shape), {anchor: Constant(0)})]
    boxes = all(box(each) is not None and contiguous_axis(each).name == "k" for each in places)
    return [Access.of(each) for each in operands if each.axes], boxes


def _shared_bytes(region: Region, schedule: Schedule, block: Block) -> int:
    (anchor,), depth = region.anchors, schedule.stage.depth
    width, real = anchor.dtype.bits // 8, arithmetic_type(anchor.dtype).bits // 8
    turn = block.keys * (block.depth + block.width) * width
    staged = sum(not each.minor for each in _survey(region)[0])
    ring = (block.rows * block.depth * width * bool(depth) + depth * turn) * max(staged - 2, 1)
    during = 1024 + (
        block.rows * (block.keys + 8 * schedule.work.columns) * real if schedule.work.columns > 1 else 0
    )
    if schedule.tile.instruction and not (
        depth and all(Formulas(region).array(each) for each in anchor.inputs[1:3])
    ):
        during += 2 * turn
    after = (
        (block.live_rows(Sizes.of(anchor)) + 8 * schedule.reduce.blocks)
        * (block.width + 32)
        * real
        * (schedule.reduce.combine == "c")
    )
    stored = block.rows * block.width * sum(each.dtype.bits for each in region.graph.outputs) // 8
    after += (
        min(stored, schedule.threads * 128 * len(region.graph.outputs))
        if schedule.store == "tma" and schedule.raster.form
        else stored * bool(schedule.store)
    )
    return during + (ring + after if schedule.raster.form else max(ring, after))


def _registers(region: Region, schedule: Schedule, block: Block) -> int:
    words = arithmetic_type(region.anchors[0].dtype).bits // 32
    operands = 0 if schedule.tile.instruction else 48
    return (block.rows * (block.width + block.keys * 3 // 2)) * words // schedule.threads + operands + 40


def _resident(region: Region, schedule: Schedule, block: Block) -> int:
    return schedule.resident_blocks(
        _shared_bytes(region, schedule, block), _registers(region, schedule, block) + 8
    )


def _offers(region: Region, sizes: Sizes, schedule: Schedule, key: str) -> Iterator[object]:
    target, work, dtype = schedule.target, schedule.work, region.anchors[0].dtype
    instructions = schedule.instructions(dtype)
    m, n, k = (
        (instructions[0].m, instructions[0].n, instructions[0].k)
        if work.unit == "w" and instructions
        else (1, 1, 1)
    )
    rows = at_least(sizes.queries) * at_least(sizes.group)
    tiles = sizes.batches * sizes.key_heads * ceil_div(sizes.queries * sizes.group, 128)
    carried = [
        each
        for each in target.transports
        if not any(a.refusals[each] for a in _survey(region)[0] if not a.minor)
    ]
    if key == "REDUCE":
        counts = [
            count
            for count in (2, 4, 8, 16, 32, 64)
            if tiles * count <= 4 * target.units and sizes.keys >= 64 * count
        ]
        near = [
            Reduce(),
            *(Reduce(blocks=count, combine="c") for count in counts if count <= target.largest_cluster),
        ]
        apart = [Reduce(blocks=count, combine="k") for count in counts]
        starved = tiles * target.largest_cluster * 2 <= target.units and sizes.keys >= 2048
        yield from apart + near if starved else near + apart
    elif key == "WORK":
        if any(each.warps > 1 for each in instructions) and "smem-tma" in carried:
            yield from (
                Work("w", warps, 1, extra)
                for warps, extra in ((8, 4), (4, 1), (12, 4))
                if warps * 16 <= max(rows, 64)
            )
        if instructions:
            yield from (
                Work("w", warps, 1)
                for warps in (4, 8, 1)
                if warps * 16 <= max(rows, 64) and (warps > 1 or rows <= 32)
            )
        else:
            yield from (Work("t", *grid) for grid in ((16, 16), (8, 16), (4, 16)))
    elif key == "TILE@dd":
        steps = ceil_div(max(sizes.depth, 1), max(k, 16)) * max(k, 16) // k
        keys = [
            each
            for each in ((128, 64, 32, 16) if n == k == 16 else (128, 64, 32))
            if each <= max(at_least(sizes.keys), 32) and (each > 32 or not work.producers or sizes.keys <= 32)
        ]
        for count in (1, 2) if work.unit == "w" else (1, 4):
            if count == 1 or work.rows * count * m <= rows:
                yield from (
                    Tile("wgmma" * bool(work.producers), count, each // n // work.columns, steps)
                    for each in keys
                )
    elif key == "TILE@pj":
        first = schedule.tile
        whole = max(ceil_div(sizes.width, 16) * 16 // (n * work.columns), 1)
        for columns in (whole, whole // 2) if sizes.width > 128 else (whole,):
            yield Tile(first.instruction, first.rows, columns, first.columns * work.columns * n // k)
    elif key == "STAGE":
        if work.producers:
            yield from (Stage(depth, "smem-tma") for depth in (2, 3, 4))
        else:
            yield from (
                Stage(depth, each)
                for depth, each in ((2, "smem-async"), (3, "smem-async"), (1, "smem"))
                if each in carried
            )
    elif key == "RASTER":
        yield from [Raster()] + [Raster("persistent")] * bool(work.producers and tiles > target.units // 2)
    elif key == "PINGPONG":
        yield from ["on", ""] if work.producers and work.rows > 4 else [""]
    else:
        yield from ["tma", ""] if work.producers else [""]
