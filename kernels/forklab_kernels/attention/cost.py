"""The cost model of attention on a GPU: two dots and a softmax a turn, as far as they can overlap."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.tile import ceil_div
from forklab_kernels import amd
from forklab_kernels.attention.program import Block
from forklab_kernels.attention.survey import Survey
from forklab_kernels.matmul.survey import register_limit
from forklab_kernels.rates import Rates, overlapped
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Weights:
    """Fitted, like `Rates`."""

    per_score: float = 7.7  # a thread's operations
    per_copy: float = 11.0  # the same, to move 16 bytes
    chain: float = 0.026  # microseconds of latencies in one warp's turn
    warp_level: float = 1.8  # what a dot loses to fetching its operands
    in_step: float = 0.73  # how far the warps of one block fail to hide each other's waits
    per_sum: float = 2.6  # a thread's operations, to rescale one running sum
    per_tile: float = 0.058  # microseconds of a multiprocessor that a tile's first and last turns take
    streaming: float = 2.3  # how sharply memory alone sets the time
    filling: float = 1.7  # the share of a ring's first fill that nothing hides
    start: float = 1.5  # microseconds that a tile's first and last turns add
    direct_store: float = 13.0  # passes through the port
    parts: float = 13.0
    turn: float = 0.066  # microseconds of a multiprocessor for one turn's bookkeeping
    baton: float = 0.9  # what PINGPONG leaves of `in_step`
    turn_sharpness: float = 2.1
    sharpness: float = 3.8


WEIGHTS = Weights()


def microseconds(survey: Survey, schedule: Schedule, block: Block) -> float:
    anchor, sizes, rates, reduce = survey.anchor, survey.sizes, Rates.of(schedule.target), schedule.reduce
    grid = block.grid(sizes)
    blocks = grid.batches * grid.rows * grid.columns * reduce.blocks
    crowd = rates.crowding(blocks, reduce.blocks if reduce.combine == "c" else 1)
    together = min(survey.resident_blocks(schedule, block), crowd)
    longest = usual = float(ceil_div(grid.steps, reduce.blocks))
    if anchor.attrs["causal"]:
        usual *= min((sizes.queries + block.queries) / 2 / max(sizes.keys, 1), 1)

    instruction, scores = block.scores.instruction, block.rows * block.keys
    rate = rates.matrix(instruction) if instruction else rates.plain(anchor.dtype) / 3
    dots = (
        2
        * scores
        * (block.depth + block.width)
        / rate
        * (1 if schedule.work.producers else WEIGHTS.warp_level)
    )
    loaded = block.keys * (block.depth + block.width) * anchor.dtype.bits / 8
    copies = 0 if schedule.work.producers else loaded / 16 * WEIGHTS.per_copy
    softmax = (
        scores * WEIGHTS.per_score + block.rows * block.width * WEIGHTS.per_sum + copies
    ) / rates.operations
    receiving = max(loaded / rates.port, loaded * min(blocks / schedule.target.units, 1) / rates.l2_share)
    shared_turn = WEIGHTS.turn + overlapped(WEIGHTS.turn_sharpness, dots, softmax, receiving)
    # One warp's turn is a chain, which no other warp can shorten.
    groups = schedule.threads / (4 * schedule.target.lanes)
    in_step = WEIGHTS.in_step * (WEIGHTS.baton if schedule.is_on("PINGPONG") else 1)
    chain = (dots + softmax) / groups * max(groups, 1) ** in_step + WEIGHTS.chain
    chain = (
        max(chain, rates.latency / (schedule.stage.depth - 1))
        if schedule.stage.depth > 1
        else chain + 2 * rates.latency
    )

    results = block.live_rows(sizes) * block.width
    ends = WEIGHTS.start + (0 if schedule.raster.form else rates.block_start + rates.latency)
    if reduce.blocks > 1:
        ends += rates.meeting + results * 4 * WEIGHTS.parts / rates.port
    elif schedule.store != "tma":
        ends += results * 2 * WEIGHTS.direct_store / rates.port
    in_line = max(ceil_div(crowd, together) * (usual * chain + ends), longest * chain + ends)
    busy = overlapped(WEIGHTS.sharpness, crowd * (usual * shared_turn + WEIGHTS.per_tile), in_line)
    busy = overlapped(WEIGHTS.streaming, busy, survey.region.graph.bytes / rates.memory)
    busy += WEIGHTS.filling * together * min(schedule.stage.depth, longest) * loaded / rates.port
    time = (
        rates.launch
        + busy
        + rates.second_kernel * (reduce.combine == "k")
        + (rates.latency if schedule.raster.form else 0)
    )
    spills = max(survey.registers(schedule, block) / register_limit(schedule), 1) ** 6
    return time * spills * amd.attention_penalty(schedule, block) * schedule.small_gains
