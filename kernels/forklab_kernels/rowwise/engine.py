"""The row-wise and pointwise engines. WORK is a grid of threads, and TILE each thread's elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from forklab.engines import Engine, Region
from forklab.knobs import Choices, builtin
from forklab.knobs.schedule import Reduce, Tile, Work
from forklab.targets import Target
from forklab.tile import Program, ceil_div
from forklab_kernels import cpu
from forklab_kernels.formulas import Formulas
from forklab_kernels.rates import Rates
from forklab_kernels.rowwise.matrix import Matrix, pointwise_matrix, rowwise_matrix
from forklab_kernels.rowwise.program import pointwise, rowwise
from forklab_kernels.schedule import Schedule, at_least, dependent_launches, powers_of_two, require, texts
from forklab_kernels.splits import check_slices

MOST_ELEMENTS = 512  # in one thread of a GPU


@dataclass(frozen=True)
class Problem:
    matrix: Matrix
    reads_down: bool  # whether the main input is contiguous along the rows
    bits: int  # of the main input's elements
    passes: int  # over the input
    weighted: bool  # whether other tensors are read beside it


@lru_cache(maxsize=512)
def _problem(region: Region) -> Problem:
    formulas, graph = Formulas(region), region.graph
    bits = min((each.dtype.bits for each in graph.inputs if each.size >= graph.outputs[0].size), default=16)
    bits, weighted = max(bits, 8), len(graph.inputs) > 1
    if not region.anchors:
        return Problem(*pointwise_matrix(formulas), bits, 1, weighted)
    (anchor,) = region.anchors
    passes = 1 if anchor.op == "reduce" else 2 if anchor.attrs.get("kind") == "rms" else 3
    return Problem(*rowwise_matrix(formulas, anchor), bits, passes, weighted)


class _MatrixEngine(Engine):
    def offers(self, region: Region, target: Target, key: str, chosen: Choices) -> Iterable[str]:
        schedule, problem = Schedule.of(target, chosen), _problem(region)
        if not schedule.on_gpu:
            return texts(cpu.rowwise_offers(region, problem.matrix, problem.reads_down, schedule, key))
        if key == "PDL":
            return dependent_launches(region, target, several_kernels=schedule.reduce.combine == "k")
        if key == "STORE":
            return ["smem", ""] if problem.reads_down else [""]
        if key == "REDUCE":
            return texts(_reduces(problem, target))
        return texts(_works(problem, schedule) if key == "WORK" else _tiles(problem, schedule))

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
        schedule, problem = Schedule.of(target, chosen), _problem(region)
        if not schedule.on_gpu:
            return cpu.rowwise_microseconds(region, problem.matrix, problem.reads_down, schedule)
        rates, matrix, tile, splits = Rates.of(target), problem.matrix, schedule.tile, schedule.reduce.blocks
        rows, columns = _block(region, schedule)
        turns = ceil_div(matrix.columns, columns * splits)
        blocks = ceil_div(matrix.rows, rows) * (splits if region.anchors else turns)
        turns = turns if region.anchors else 1
        registers = _registers(problem, schedule)
        together = schedule.resident_blocks(0, registers)
        passes = problem.passes if turns > 1 else 1
        run_bits = problem.bits * min(tile.rows if problem.reads_down else tile.columns, 128 // problem.bits)
        in_a_line = (rows if problem.reads_down else columns) * problem.bits / 8
        streaming = region.graph.bytes / rates.memory * (0.7 + 0.3 * passes) * max(64 / in_a_line, 1)
        work = rows * columns * turns * (4 * problem.passes + 4 * 128 / run_bits) / rates.operations
        meetings = (problem.passes - 1) * (0.15 * (schedule.work.columns > target.lanes) + 0.4 * (splits > 1))
        block = rates.block_start + turns * passes * rates.latency + meetings + work * together / 2
        busy = max(blocks / (target.units * together), 1) * block + ceil_div(blocks, target.units) * work / 2
        moving = ceil_div(blocks, target.units) * region.graph.bytes / max(blocks, 1) / rates.l2_port
        penalty = max(registers * schedule.threads / target.registers_per_unit, registers / 255, 1) ** 4
        penalty *= 1.5 if problem.reads_down and not region.anchors and not schedule.store else 1
        return (
            rates.launch * (1 - 0.2 * schedule.is_on("PDL"))
            + (busy**3 + streaming**3 + moving**3) ** (1 / 3) * penalty
        )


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
                _problem(region).matrix,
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
        reduce, anchor = Schedule.of(target, chosen).reduce, region.anchors[0]
        if anchor.op == "reduce" and "TILE" in chosen and "WORK" in chosen:
            check_slices(Schedule.of(target, chosen), _block(region, Schedule.of(target, chosen))[0])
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
        problem = _problem(region)
        resident = schedule.resident_blocks(0, _registers(problem, schedule))
        return rowwise(formulas, region.anchors[0], problem.matrix, schedule, resident)


def _block(region: Region, schedule: Schedule) -> tuple[int, int]:
    work, tile = schedule.work, schedule.tile
    if region.anchors and not schedule.reduce.cooperative:
        return schedule.threads * tile.rows, tile.columns
    return work.rows * tile.rows, work.columns * tile.columns


def _registers(problem: Problem, schedule: Schedule) -> int:
    """A large share of a row is kept packed, and a small one unpacked, with the weights that it meets."""
    elements = schedule.tile.rows * schedule.tile.columns
    words = elements * max(problem.bits, 16) // 32
    return 32 + (words if elements > 40 else max(elements, words)) + (words if problem.weighted else 0)


def _reduces(problem: Problem, target: Target) -> list[Reduce]:
    matrix = problem.matrix
    found = [Reduce(cooperative=True)] + [Reduce()] * (matrix.columns <= 64 or problem.reads_down)
    long = [
        count for count in (2, 4, 8, 16) if matrix.columns >= (256 if problem.reads_down else 2048) * count
    ]
    found += [Reduce(True, 1, count, "c") for count in long if count <= target.largest_cluster]
    row_blocks = ceil_div(matrix.rows, 64 if problem.reads_down else 1)
    if problem.passes > 1 or row_blocks >= target.units:
        return found
    counts = [
        count for count in (16, 64, 256) if matrix.columns >= 1024 * count // (8 if problem.reads_down else 1)
    ]
    apart = [Reduce(True, 1, count, how) for how in "ka" for count in counts]
    return apart + found if len(counts) > 1 and row_blocks * 16 < target.units else found + apart


def _works(problem: Problem, schedule: Schedule) -> list[Work]:
    matrix, run = problem.matrix, 128 // problem.bits
    if schedule.has("REDUCE") and not schedule.reduce.cooperative:
        return [Work("t", 1, threads) for threads in (64, 128, 256)]
    found = []
    share = at_least(ceil_div(matrix.columns, schedule.reduce.blocks * (1 if problem.reads_down else run)))
    for threads in (128, 256, 512, 1024):
        most = min(threads // 4 if problem.reads_down else threads, share)
        for across in powers_of_two(max(most // 8, 1), most):
            if across == most or threads // across <= at_least(matrix.rows):
                found.append(Work("t", threads // across, across))
    return found


def _tiles(problem: Problem, schedule: Schedule) -> list[Tile]:
    matrix, work, run = problem.matrix, schedule.work, 128 // problem.bits
    serial = schedule.has("REDUCE") and not schedule.reduce.cooperative
    share = max(ceil_div(matrix.columns, schedule.reduce.blocks * (1 if serial else work.columns)), 1)
    if problem.reads_down:
        return [
            Tile("", rows, columns)
            for rows in (run, 1)
            for columns in (1, 4, 8)
            if columns <= at_least(share)
        ]
    whole = ceil_div(share, run) * run if share >= run else at_least(share)
    widths = [whole] * (whole <= (160 if problem.passes > 1 else 32)) + [
        each for each in (run, 2 * run, 4 * run) if each < whole
    ]
    return [
        Tile("", rows, columns)
        for columns in widths
        for rows in (1, 2, 4)
        if rows == 1 or (rows * columns <= 32 and rows * work.rows <= matrix.rows)
    ]
