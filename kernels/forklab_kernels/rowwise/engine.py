"""The row-wise and pointwise engines. WORK is a grid of threads, and TILE each thread's elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from forklab.engines import Engine, Region
from forklab.knobs import Choices, builtin
from forklab.targets import Target
from forklab.tile import Program
from forklab_kernels import cpu
from forklab_kernels.formulas import Formulas
from forklab_kernels.rowwise import cost, offers
from forklab_kernels.rowwise.program import pointwise, rowwise
from forklab_kernels.rowwise.survey import Survey
from forklab_kernels.schedule import Schedule, dependent_launches, require, texts
from forklab_kernels.splits import check_slices

MOST_ELEMENTS = 512  # in one thread of a GPU


class _MatrixEngine(Engine):
    def offers(self, region: Region, target: Target, key: str, chosen: Choices) -> Iterable[str]:
        schedule, survey = Schedule.of(target, chosen), Survey.of(region)
        if not schedule.on_gpu:
            return texts(cpu.rowwise_offers(region, survey.matrix, survey.reads_down, schedule, key))
        if key == "PDL":
            return dependent_launches(region, target, several_kernels=schedule.reduce.combine == "k")
        return texts(offers.BY_KNOB[key](survey, schedule))

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule = Schedule.of(target, chosen)
        schedule.check_common()
        require(schedule.work.unit != "w", "this kernel has no dot, so it takes a grid of threads")
        require(schedule.store != "tma", "STORE=tma needs tensor-core results")
        if schedule.has("TILE"):
            tile = schedule.tile
            require(
                tile.rows > 0 and tile.steps == 1 and not tile.instruction,
                "TILE is each thread's rows by columns here",
            )
            fits = tile.rows * tile.columns <= MOST_ELEMENTS or not schedule.on_gpu
            require(fits, f"a thread holds {MOST_ELEMENTS} elements at most")
            if schedule.store:
                width = sum(each.dtype.bits for each in region.graph.outputs) // 8
                schedule.require_shared(schedule.threads * tile.rows * tile.columns * width + 8192)

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float:
        schedule, survey = Schedule.of(target, chosen), Survey.of(region)
        if not schedule.on_gpu:
            return cpu.rowwise_microseconds(region, survey.matrix, survey.reads_down, schedule)
        return cost.microseconds(region, survey, schedule)


class PointwiseEngine(_MatrixEngine):
    name = "pointwise"
    knobs = (builtin.WORK, builtin.TILE, builtin.STORE, builtin.PDL, builtin.APPROXIMATE)

    def caps(self, region: Region, target: Target) -> float | str:
        return "the region has more than views and pointwise operations" if region.anchors else 1.0

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule = Schedule.of(target, chosen)
        formulas = Formulas(region, coarse=schedule.is_on("APPROXIMATE"))
        return [
            pointwise(
                region.name,
                Survey.of(region).matrix,
                lambda at, mask: formulas.results(at, {}, mask),
                schedule,
            )
        ]


class RowwiseEngine(_MatrixEngine):
    name = "rowwise"
    knobs = (builtin.REDUCE, builtin.WORK, builtin.TILE, builtin.PDL, builtin.APPROXIMATE)

    def caps(self, region: Region, target: Target) -> float | str:
        if [each.op for each in region.anchors] not in (["norm"], ["softmax"], ["reduce"]):
            return "the region is not one norm, softmax or reduction"
        return 1.0

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        super().check(region, target, chosen)
        schedule, (anchor,) = Schedule.of(target, chosen), region.anchors
        reduce = schedule.reduce
        if anchor.op == "reduce" and schedule.has("WORK", "TILE"):
            check_slices(schedule, Survey.of(region).block(schedule)[0])
        require(reduce.registers == 1, "each element of TILE already has its own register here")
        require(
            reduce.combine != "k" or anchor.op == "reduce",
            "only a reduction can be finished by a second kernel",
        )
        require(
            reduce.combine != "a" or anchor.attrs.get("fn") in ("sum", "mean"),
            "only sums can be combined by atomics",
        )

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule = Schedule.of(target, chosen)
        formulas = Formulas(region, coarse=schedule.is_on("APPROXIMATE"))
        survey = Survey.of(region)
        resident = schedule.resident_blocks(0, survey.registers(schedule))
        return rowwise(formulas, region.anchors[0], survey, schedule, resident)
