"""The attention engine. `TILE@dd` shapes the scores' dot, and `TILE@pj` the one that applies them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from forklab.engines import Engine, Region
from forklab.errors import ScheduleError
from forklab.knobs import Choices, builtin
from forklab.knobs.schedule import Tile
from forklab.targets import Target
from forklab.tile import Program
from forklab_kernels import cpu
from forklab_kernels.attention import cost, offers
from forklab_kernels.attention.program import Block, Sizes, attention
from forklab_kernels.attention.survey import Survey
from forklab_kernels.formulas import Formulas
from forklab_kernels.matmul.survey import register_limit
from forklab_kernels.schedule import (
    Schedule,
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
        return texts(offers.BY_KNOB[key](Survey.of(region), schedule))

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule, survey = Schedule.of(target, chosen, "TILE@dd"), Survey.of(region)
        schedule.check_common()
        reduce, work = schedule.reduce, schedule.work
        require(
            not reduce.cooperative and reduce.registers == 1, "attention splits its keys across blocks only"
        )
        require(reduce.combine != "a", "softmax's parts have different scales, so atomics cannot add them")
        require(
            survey.suits_matrices or work.unit != "w", "attention on 32 bits or more takes a grid of threads"
        )
        require(schedule.raster.form != "streamk", "attention has no streamk form")
        if schedule.is_on("PINGPONG") and schedule.has("WORK"):
            groups = work.producers > 0 and schedule.threads % 128 == 0 and schedule.threads > 128
            require(groups, "PINGPONG needs producer warps, and several groups of 4 warps")
        if reason := survey.refusal(schedule.stage.transport):
            raise ScheduleError(reason)
        if schedule.store == "tma":
            unsplit = survey.stores_boxes and work.unit != "t" and reduce.blocks == 1
            require(unsplit, "STORE=tma needs unsplit tensor-core results with aligned rows")
        if schedule.has("WORK", "TILE@dd", "TILE@pj"):
            _check_block(survey, schedule)

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float:
        schedule, survey = Schedule.of(target, chosen, "TILE@dd"), Survey.of(region)
        block = Block.of(schedule, survey.anchor)
        if not schedule.on_gpu:
            return cpu.attention_microseconds(survey.sizes, block, schedule)
        return cost.microseconds(survey, schedule, block)

    def prefers(self, region: Region, target: Target) -> bool:
        """Keys and values are read by every tile of queries, and the copy engine cannot map them."""
        return Survey.of(region).in_place

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule, survey = Schedule.of(target, chosen, "TILE@dd"), Survey.of(region)
        resident = survey.resident_blocks(schedule, Block.of(schedule, survey.anchor))
        formulas = Formulas(region, coarse=schedule.is_on("APPROXIMATE"))
        main, *rest = attention(formulas, survey.anchor, schedule, resident)
        return [warmed(main, schedule), *rest]


def _check_block(survey: Survey, schedule: Schedule) -> None:
    first, second = schedule.tile, Tile.parse(str(schedule.chosen["TILE@pj"]))
    require(0 < first.rows == second.rows, "TILE@dd and TILE@pj hold the same queries, so as many rows")
    block, sizes, splits = Block.of(schedule, survey.anchor), survey.sizes, schedule.reduce.blocks
    step = block.values.instruction.k if block.values.instruction else 1
    require(block.depth >= sizes.depth, f"TILE@dd's steps must cover the head size of {sizes.depth}")
    require(second.steps * step == block.keys, f"TILE@pj's steps must cover the {block.keys} keys of TILE@dd")
    require(splits <= max(block.grid(sizes).steps, 1), f"{splits} blocks cannot share so few keys")
    require(sizes.keys > 0 or not schedule.work.producers, "producer warps need keys to fetch")
    check_slices(schedule, block.live_rows(sizes) * block.width)
    if not schedule.on_gpu:
        cpu.check_attention(block)
        return
    require(first.instruction == second.instruction, "both steps use one instruction")
    require(
        not first.instruction or max(first.columns, second.columns) <= 32, "wgmma is 256 columns wide at most"
    )
    own_heads = sizes.key_heads == 1 or sizes.group % (block.rows // block.queries) == 0
    require(schedule.store != "tma" or own_heads, "STORE=tma cannot leave out the rows of other heads")
    fits = survey.registers(schedule, block) - 16 <= register_limit(schedule)
    require(fits, "the scores and sums do not fit the registers")
    schedule.require_shared(survey.shared_bytes(schedule, block))
