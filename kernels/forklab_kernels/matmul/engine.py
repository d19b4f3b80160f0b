"""The matmul engine: which products it takes, the rules of its knobs, and its kernels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from forklab.backends.gpu import launch_registers
from forklab.engines import Engine, Region
from forklab.knobs import Choices, Knob, builtin
from forklab.knobs.schedule import Reduce
from forklab.targets import Target
from forklab.tile import Program
from forklab_kernels import cpu
from forklab_kernels.formulas import Formulas
from forklab_kernels.matmul import cost, offers
from forklab_kernels.matmul.product import Linear, Product
from forklab_kernels.matmul.program import Block, matmul
from forklab_kernels.matmul.survey import Survey, register_limit
from forklab_kernels.realign import aligned_copies
from forklab_kernels.schedule import Schedule, dependent_launches, prefetches, require, texts, warmed
from forklab_kernels.splits import check_slices

WGMMA_OTHER_REGISTERS = 32
MOST_OPERAND_REGISTERS = 1024  # a bound on the size of unrolled code, not on speed


class MatmulEngine(Engine):
    name = "matmul"
    knobs: Sequence[Knob] = (
        *builtin.SCHEDULE_KNOBS,
        builtin.TF32,
        builtin.F16_ACCUMULATE,
        builtin.APPROXIMATE,
    )

    def product(self, formulas: Formulas, form: str) -> Product:
        """`form` is what `self.form` gave."""
        return Linear(formulas)

    def form(self, schedule: Schedule) -> str:
        """Which of its ways to pose a product a schedule asks for, where an engine has several."""
        return ""

    def caps(self, region: Region, target: Target) -> float | str:
        operations = [each.op for each in region.anchors]
        if not {"linear", "matmul"} & set(operations):
            return "the region has no linear or matmul"
        return 1.0

    def forks(self, region: Region, target: Target) -> Sequence[str]:
        if target.backend == "cpu":
            return ("SWAP", "REDUCE", "WORK", "TILE", "STAGE", "RASTER")
        return ("PAD", *offers.BY_KNOB, "PREFETCH", "PDL")

    def offers(self, region: Region, target: Target, key: str, chosen: Choices) -> Iterable[str]:
        schedule = Schedule.of(target, chosen)
        survey = self._survey(region, schedule)
        if not schedule.on_gpu:
            return texts(cpu.matmul_offers(survey.product, schedule, key))
        if key == "PAD":
            worthwhile = min(survey.product.rows, survey.product.columns) > offers.FEW_ROWS
            return (["on", ""] if worthwhile else ["", "on"]) if survey.misaligned else [""]
        if key == "PREFETCH":
            return prefetches(region, target)
        if key == "PDL":
            several = schedule.is_on("PAD") or schedule.reduce.combine == "k"
            return dependent_launches(region, target, several_kernels=several)
        return texts(offers.BY_KNOB[key](survey, schedule))

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule = Schedule.of(target, chosen)
        schedule.check_common()
        survey, reduce, transport = self._survey(region, schedule), schedule.reduce, schedule.stage.transport
        product = survey.product
        if schedule.has("STAGE"):
            for reason in (each.refusals.get(transport) for each in survey.major if schedule.has("PAD")):
                require(reason is None, f"{reason}; PAD=on realigns them")
        if schedule.store == "tma":
            require(
                survey.stores_boxes, "STORE=tma needs outputs whose rows are contiguous and 16-byte aligned"
            )
            plain = not (reduce.cooperative or reduce.combine in ("c", "k") or schedule.work.unit == "t")
            require(plain, "STORE=tma needs tensor-core results that no other warp or kernel adds to")
            side = "m" if schedule.is_on("SWAP") else "n"
            matches = all(each.inner == side for each in survey.stores) or not schedule.has("SWAP")
            require(matches, "STORE=tma needs the dot's columns to be contiguous in the output: change SWAP")
        if schedule.is_on("PINGPONG"):
            _check_teams(schedule)
        if schedule.has("WORK") and not schedule.has("TILE") and not schedule.instructions(product.dtype):
            schedule.instruction(product.dtype)  # says why warps cannot multiply this type
        if not schedule.has("WORK", "TILE", "REDUCE"):
            return
        require(bool(schedule.tile.rows), "TILE cannot be unused here")
        block = Block.of(schedule, product.dtype)
        require(
            reduce.blocks <= max(product.steps(block.k), 1),
            f"{reduce.blocks} blocks cannot share {product.steps(block.k)} turns of the sum",
        )
        require(schedule.raster.form != "streamk" or product.depth > 0, "streamk needs a sum to share out")
        require(
            schedule.tile.steps % reduce.registers == 0,
            f"r{reduce.registers} needs TILE's steps to be a multiple of it",
        )
        check_slices(schedule, product.live_rows(block.m) * block.n)
        if schedule.on_gpu:
            self._check_block(survey, schedule, block)
        else:
            cpu.check_matmul(schedule, block)

    def _check_block(self, survey: Survey, schedule: Schedule, block: Block) -> None:
        instruction, limit = block.tiling.instruction, register_limit(schedule)
        if instruction and instruction.warps > 1:
            require(schedule.tile.columns <= 32, "wgmma is 256 columns wide at most: f?x32")
            # Warps may trade registers later, but ptxas holds each instruction to those at the launch.
            at_launch = launch_registers(schedule.threads, schedule.work.producers, 1, schedule.target)
            require(
                4 * schedule.tile.columns + WGMMA_OTHER_REGISTERS <= at_launch,
                f"a wgmma this wide does not fit the {at_launch} registers that each thread starts with",
            )
            odd = not instruction.operand.is_float and schedule.tile.columns > 4 and schedule.tile.columns % 2
            require(not odd, "integer wgmma past 32 columns takes them 16 at a time")
            require(
                not block.promotes or block.k <= 128,
                "8-bit floats are summed 128 at a time at most, to keep f32's precision",
            )
        needed = survey.sum_registers(schedule, block)
        require(
            needed + 24 <= limit,
            f"the sums take {needed} registers a thread, and a thread has {limit} for everything",
        )
        require(
            survey.operand_registers(schedule, block) <= MOST_OPERAND_REGISTERS,
            "a turn's operands are too large to unroll",
        )
        least = {"smem-tma": 128, "smem-async": 32, "smem": 8}.get(schedule.stage.transport, 0)
        for each in survey.major:
            whole = least == 0 or getattr(block, each.inner) * each.bits % least == 0
            require(
                whole,
                f"{schedule.stage.transport} needs the rows of a tile to be multiples of {least // 8} bytes",
            )
        schedule.require_shared(survey.shared_bytes(schedule, block))

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float:
        schedule = Schedule.of(target, chosen)
        survey = self._survey(region, schedule)
        return (
            cost.microseconds(survey, schedule)
            if schedule.on_gpu
            else cpu.matmul_microseconds(survey.product, schedule)
        )

    def prefers(self, region: Region, target: Target) -> bool:
        """A map before a dot is redone by every tile that reads it, so it pays only where those are few."""
        survey = self._survey(region, Schedule.of(target, {}))
        product = survey.product
        repeats = {"m": product.columns, "n": product.rows}
        if product.scales_late:
            return product.rows <= 1024 or target.backend == "cpu"
        return all(not survey.maps[side] or repeats[side] <= 256 or product.rows <= 16 for side in "mn")

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule = Schedule.of(target, chosen)
        survey = self._survey(region, schedule)
        block = Block.of(schedule, survey.product.dtype)
        # Only a kernel that counts on its neighbours is held to the registers that let them in.
        counts = bool(schedule.raster.form or schedule.work.producers or schedule.stage.transport == "smem")
        resident = min(survey.resident_blocks(schedule, block), 4) if counts else 1
        programs = matmul(survey.product, schedule, resident, survey.step_back(schedule))
        return survey.product.around([warmed(programs[0], schedule), *programs[1:]], schedule)

    def _survey(self, region: Region, schedule: Schedule) -> Survey:
        return _survey(
            self, region, schedule.is_on("PAD"), schedule.is_on("APPROXIMATE"), self.form(schedule)
        )


def _check_teams(schedule: Schedule) -> None:
    work = schedule.work
    require(
        not schedule.has("WORK") or (work.producers > 0 and work.rows % 8 == 0),
        "PINGPONG needs producer warps, and two teams of warps in stacks of 4, as in WORK=w8x1+p4",
    )
    require(schedule.reduce == Reduce(), "under PINGPONG each team takes whole sums, so REDUCE is unused")
    require(
        not schedule.has("RASTER") or schedule.raster.form == "persistent",
        "PINGPONG's teams take a block's tiles by turns, so RASTER is persistent",
    )


@lru_cache(maxsize=512)
def _survey(engine: MatmulEngine, region: Region, padded: bool, coarse: bool, form: str) -> Survey:
    formulas = Formulas(region, coarse=coarse)
    if padded:
        formulas = Formulas(
            region,
            coarse=coarse,
            copies=aligned_copies(formulas, engine.product(formulas, form).operands()),
        )
    return Survey.of(engine.product(formulas, form))
