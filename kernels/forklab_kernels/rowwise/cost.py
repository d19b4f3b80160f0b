"""The cost model of row-wise and pointwise kernels on a GPU: enough loads in flight, and little else."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.engines import Region
from forklab.tile import ceil_div
from forklab_kernels import amd
from forklab_kernels.rates import Rates, overlapped
from forklab_kernels.rowwise.survey import Survey
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Weights:
    """Fitted, like `Rates`."""

    per_element: float = 4.3  # a thread's operations in one pass
    per_thread: float = 2.4
    per_access: float = 37.0  # to load and store one vector
    per_block: float = 0.036  # microseconds, for each block of a cluster
    first_wave: float = 0.2  # the share of a block's life that memory waits for, at the start and the end
    per_warp: float = 0.01  # microseconds that each warp of a row adds to their meeting
    starting: float = 0.017  # of a block
    barrier: float = 0.0087  # microseconds for the warps of a row to meet
    meeting: float = 0.35  # the same for a cluster
    reread: float = 0.07  # of the traffic, for each pass over a row that was not kept
    again: float = 0.12  # the share of memory's latency that each later turn waits
    alone: float = 0.67  # how much one warp on a scheduler loses to its own waits
    sharpness: float = 3.4


WEIGHTS = Weights()


def microseconds(region: Region, survey: Survey, schedule: Schedule) -> float:
    target, matrix, tile, splits = schedule.target, survey.matrix, schedule.tile, schedule.reduce.blocks
    rates, (rows, columns) = Rates.of(target), survey.block(schedule)
    across = ceil_div(matrix.columns, columns * splits)
    blocks, turns = (splits, across) if region.anchors else (across, 1)
    blocks *= ceil_div(matrix.rows, rows)
    crowd = rates.crowding(blocks, splits if schedule.reduce.combine == "c" else 1)
    registers = survey.registers(schedule)
    together = min(schedule.resident_blocks(0, registers), crowd)
    reads = survey.passes if turns > 1 else 1

    run_bits = min(survey.bits * (tile.rows if survey.reads_down else tile.columns), survey.run_bits)
    line_bytes = min(rows, matrix.rows) if survey.reads_down else columns
    sparse = (
        max(64 / max(line_bytes * survey.bits / 8, 1), 1)
        if (matrix.rows if survey.reads_down else matrix.columns) > line_bytes
        else 1
    )
    traffic = region.graph.bytes * (1 + WEIGHTS.reread * (reads - 1)) * sparse
    operations = (
        rows
        * columns
        * turns
        * (WEIGHTS.per_element * survey.passes + WEIGHTS.per_access * survey.bits / run_bits)
    )
    work = (operations + WEIGHTS.per_thread * schedule.threads * survey.passes) / rates.operations
    work *= 1 + WEIGHTS.alone * 4 * target.lanes / (schedule.threads * together)
    warps = schedule.work.columns / target.lanes  # along one row
    meetings = (WEIGHTS.barrier + WEIGHTS.per_warp * warps) * (warps > 1)
    meetings += (WEIGHTS.meeting + WEIGHTS.per_block * splits) * (splits > 1)
    moving = traffic / max(blocks, 1) / rates.port
    life = (
        WEIGHTS.starting
        + (1 + WEIGHTS.again * (turns * reads - 1)) * rates.latency
        + max(survey.passes - 1, 1) * meetings
        + work
        + moving
    )
    time = rates.launch + overlapped(
        WEIGHTS.sharpness,
        crowd / together * life,
        crowd * work,
        crowd * moving,
        traffic / rates.memory + WEIGHTS.first_wave * life,
    )
    spills = max(registers * schedule.threads / target.registers_per_unit, registers / 255, 1) ** 4
    unturned = 1.5 if survey.reads_down and not region.anchors and not schedule.store else 1
    return schedule.with_small_gains(time * spills * unturned * amd.rowwise_penalty(schedule))
