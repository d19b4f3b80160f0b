"""A leaf's knob values as one record, and the rules that hold for every family."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from forklab.backends.gpu import check_stage
from forklab.dtypes import DType, f16, f32, f64
from forklab.engines import Region
from forklab.errors import ScheduleError
from forklab.graph.graph import topological_order
from forklab.knobs import Choices
from forklab.knobs.schedule import Cluster, Raster, Reduce, Stage, Tile, Work
from forklab.targets import Instruction, Target
from forklab.tile import Kernel, Program, ceil_div
from forklab.tile.statements import Dot, Warm, every
from forklab.tile.values import loads

EARLY_START = 0.5  # microseconds that PDL saves


@dataclass(frozen=True)
class Schedule:
    """A knob that is not decided yet reads as unused; `has` tells the two apart."""

    target: Target
    chosen: Choices
    work: Work
    tile: Tile
    reduce: Reduce
    stage: Stage
    raster: Raster
    cluster: Cluster

    @staticmethod
    def of(target: Target, chosen: Choices, tile_key: str = "TILE") -> Schedule:
        return Schedule(
            target,
            chosen,
            Work.parse(chosen.get("WORK", "")),
            Tile.parse(chosen.get(tile_key, "")),
            Reduce.parse(chosen.get("REDUCE", "")),
            Stage.parse(chosen.get("STAGE", "")),
            Raster.parse(chosen.get("RASTER", "")),
            Cluster.parse(chosen.get("CLUSTER", "")),
        )

    def has(self, *keys: str) -> bool:
        return all(map(self.chosen.__contains__, keys))

    def is_on(self, key: str) -> bool:
        return bool(self.chosen.get(key))

    @property
    def store(self) -> str:
        return str(self.chosen.get("STORE", ""))

    @property
    def threads(self) -> int:
        return self.work.threads(self.target.lanes)

    @property
    def teams(self) -> int:
        """Under PINGPONG, each half of the warps has tiles of its own."""
        return 2 if self.is_on("PINGPONG") else 1

    @property
    def on_gpu(self) -> bool:
        return self.target.backend != "cpu"

    def with_small_gains(self, microseconds: float) -> float:
        """A modelled time, with the knobs whose effect depends on the kernel before, not on this one."""
        prefetch = {"epilogue": 0.995, "all": 1.05}.get(str(self.chosen.get("PREFETCH")), 1.0)
        return microseconds * prefetch - self.is_on("PDL") * min(microseconds / 10, EARLY_START)

    def kernel(self, name: str, blocks_per_unit: int = 1, teams: int = 1) -> Kernel:
        return Kernel(
            name,
            self.threads // teams,
            producers=self.work.producers,
            dependent=self.is_on("PDL"),
            blocks_per_unit=blocks_per_unit,
            teams=teams,
        )

    def instruction(self, operand: DType, tile: Tile | None = None) -> Instruction | None:
        """What a dot on `operand` uses: None on a grid of threads."""
        if self.work.unit != "w":
            return None
        name = (tile or self.tile).instruction
        found = self.instructions(operand)
        chosen = next((each for each in found if (each.name == name if name else each.warps == 1)), None)
        if chosen is None:
            hint = (
                ": pin TF32=on to allow it, or use a grid of threads" if operand == f32 and not found else ""
            )
            raise ScheduleError(f"{self.target} has no {name or 'matrix'} instruction for {operand}{hint}")
        require(
            self.work.rows % chosen.warps == 0 and (chosen.warps == 1 or not self.reduce.cooperative),
            f"{chosen.name} is issued by stacks of {chosen.warps} warps along the rows, and takes no coop",
        )
        return chosen

    def instructions(self, operand: DType) -> tuple[Instruction, ...]:
        """The target's instructions for `operand` that the precision gates allow."""
        return _instructions(self.target, operand, self.is_on("TF32"), self.is_on("F16_ACCUMULATE"))

    def check_common(self) -> None:
        target, work, cluster = self.target, self.work, self.cluster
        if self.has("WORK"):
            require(bool(work.unit), "WORK cannot be unused here")
            require(work.unit == "w" or not work.producers, "producer warps go with a grid of warps")
            require(self.on_gpu or work.unit == "t", "the CPU has no warps: use a grid such as t16x16")
            everyone = self.threads + work.producers * target.lanes
            require(
                everyone <= target.threads_per_block,
                f"{everyone} threads exceed the {target.threads_per_block} of a block",
            )
            require(self.threads % target.lanes == 0, f"a block is whole warps of {target.lanes} threads")
            require(
                work.unit == "w" or not self.tile.instruction, "a matrix instruction needs a grid of warps"
            )
        if self.has("STAGE"):
            check_stage(self.stage, work.producers if self.has("WORK") else None, target)
        blocks = cluster.size * (self.reduce.blocks if self.reduce.combine == "c" else 1)
        require(
            blocks <= target.largest_cluster,
            f"a cluster on {target} holds {target.largest_cluster} blocks at most",
        )
        require(not self.is_on("PDL") or target.has_dependent_launch, f"{target} has no dependent launch")
        require(self.on_gpu or not self.store, "the CPU stores straight from its tiles")
        needs_engine = self.store == "tma" or self.is_on("PREFETCH")
        require(not needs_engine or target.has_copy_engine, f"{target} has no copy engine")
        require(
            self.reduce.combine != "c" or not self.raster.form,
            "a cluster combines once, so it cannot be persistent",
        )
        require(self.reduce.blocks == 1 or self.raster.form != "streamk", "streamk splits the sum by itself")
        if cluster.size > 1:
            require(not self.has("STAGE") or self.stage.transport == "smem-tma", "multicast needs smem-tma")
            rule = "blocks that share loads can split the sum only by atomics"
            require(self.reduce.combine not in ("c", "k"), rule)

    def require_shared(self, needed: int) -> None:
        limit = self.target.shared_bytes
        require(
            needed <= limit or not self.on_gpu,
            f"about {needed} bytes of shared memory exceed the {limit} of {self.target}",
        )

    def resident_blocks(self, shared_bytes: int, registers: int) -> int:
        """How many blocks fit on one multiprocessor if each computing thread needs `registers`."""
        target = self.target
        if not self.on_gpu:
            return 1
        warps = self.threads // target.lanes + self.work.producers
        warps_in_a_quarter = target.registers_per_unit // 4 // (target.lanes * ceil_div(registers, 8) * 8)
        by_shared = (target.shared_bytes + 1024) // (shared_bytes + 1024)
        return max(
            min(
                4 * warps_in_a_quarter // warps,
                by_shared,
                target.threads_per_unit // (warps * target.lanes),
                16,
            ),
            1,
        )


@cache
def _instructions(target: Target, operand: DType, tf32: bool, narrow_sums: bool) -> tuple[Instruction, ...]:
    if operand == f32 and not tf32:
        operand = f64  # holds every f32 exactly, and every product of two
    if (
        operand.is_float
        and operand.bits == 8
        and all(each.operand != operand for each in target.instructions)
    ):
        operand = f16  # holds every 8-bit float exactly
    narrow = narrow_sums and operand == f16
    return tuple(
        each
        for each in target.instructions
        if each.operand == operand and (each.accumulator == f16) == narrow
    )


def warmed(program: Program, schedule: Schedule) -> Program:
    """`program`, starting with its PREFETCH. An input that would crowd the cache is never asked for."""
    wanted = schedule.chosen.get("PREFETCH")
    operands = loads(*(value for dot in every(Dot, program.body) for value in dot.values))
    skipped = {each.array.buffer for each in operands if wanted == "epilogue"}
    inputs = (each for each in program.buffers if wanted and each.role == "input" and each not in skipped)
    fitting = (
        each for each in inputs if each.alignment >= 16 and 16 <= each.bytes <= schedule.target.l2_bytes // 3
    )
    return replace(program, body=(*map(Warm, fitting), *program.body))


@lru_cache(maxsize=256)
def prefetches(region: Region, target: Target) -> list[str]:
    """A kernel's loads queue behind its requests, so "all" pays only while it waits for another kernel."""
    if not target.has_copy_engine:
        return [""]
    operands = {
        each
        for anchor in region.anchors
        for each in topological_order(anchor.inputs[: 3 if anchor.op == "attention" else 2])
    }
    own = [each for slot, each in enumerate(region.graph.inputs) if slot not in region.produced]
    return (
        ["epilogue"] * any(each not in operands for each in own)
        + [""]
        + ["all"] * bool(own and region.produced)
    )


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise ScheduleError(rule)


def powers_of_two(low: int, high: int) -> list[int]:
    return [1 << power for power in range(max(high, 1).bit_length()) if low <= 1 << power <= high]


def at_least(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def even_parts(size: int, longest: Iterable[int]) -> list[int]:
    """For each length, the shortest that covers `size` in as few parts."""
    return sorted({ceil_div(size, ceil_div(size, each)) if size else 1 for each in longest})


def texts(values: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(map(str, values)))


def dependent_launches(region: Region, target: Target, *, several_kernels: bool = False) -> list[str]:
    """PDL is worth trying where another kernel of the plan runs first."""
    return ["on", ""] if target.has_dependent_launch and (region.produced or several_kernels) else [""]
