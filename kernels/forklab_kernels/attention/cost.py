"""The cost model of attention on a GPU: two dots and a softmax a turn, as far as they can overlap."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from forklab.knobs.schedule import Raster
from forklab.tile import ceil_div
from forklab_kernels import amd
from forklab_kernels.attention.program import Block, Sizes
from forklab_kernels.attention.survey import Survey
from forklab_kernels.matmul.neighbours import GROUP
from forklab_kernels.matmul.survey import register_limit
from forklab_kernels.rates import Rates, overlapped
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Weights:
    """Fitted, like `Rates`."""

    per_score: float = 7.6  # a thread's operations
    per_copy: float = 6.2  # the same, to move 16 bytes
    chain: float = 0.063  # microseconds of latencies in one warp's turn
    warp_level: float = 1.9  # what a dot loses to fetching its operands
    in_step: float = 0.74  # how far the warps of one block fail to hide each other's waits
    per_sum: float = 2.2  # a thread's operations, to rescale one running sum
    per_tile: float = 0.013  # microseconds of a multiprocessor that a tile's first and last turns take
    streaming: float = 2.0  # how sharply memory alone sets the time
    filling: float = 2.0  # the share of a ring's first fill that nothing hides
    start: float = 1.16  # microseconds that a tile's first and last turns add
    direct_store: float = 13.0  # passes through the port
    parts: float = 16.0
    turn: float = 0.073  # microseconds of a multiprocessor for one turn's bookkeeping
    apart: float = 0.093  # what more loads cost if no neighbour shares them
    baton: float = 0.92  # what PINGPONG leaves of `in_step`
    turn_sharpness: float = 2.5
    sharpness: float = 4.5


WEIGHTS = Weights()
MOST_DEALT = 100_000  # with more tiles than this, persistent blocks get equal shares


def microseconds(survey: Survey, schedule: Schedule, block: Block) -> float:
    anchor, sizes, rates, reduce = survey.anchor, survey.sizes, Rates.of(schedule.target), schedule.reduce
    grid = block.grid(sizes)
    blocks = grid.rows * grid.columns * reduce.blocks
    crowd: float = rates.crowding(blocks, reduce.blocks if reduce.combine == "c" else 1)
    together = min(survey.resident_blocks(schedule, block), int(crowd))
    longest = usual = float(ceil_div(grid.steps, reduce.blocks))
    tail = 1.0  # the busiest block's turns, over the average
    if sizes.causal and blocks and grid.steps:
        places = min(blocks, together * schedule.target.units)
        usual, tail = _causal_turns(sizes, block, schedule.raster, reduce.blocks, places)
        crowd = max(blocks / schedule.target.units, 1)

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
    # Neighbouring blocks share their loads only if they have the same head.
    apart = min(schedule.raster.group / GROUP, 1) * WEIGHTS.apart
    receiving = max(
        loaded / rates.port, loaded * min(blocks / schedule.target.units, 1) * (1 + apart) / rates.l2_share
    )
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
    waves = max(crowd / together, 1) if sizes.causal else ceil_div(int(crowd), together)
    in_line = waves * (usual * chain + ends) * tail
    # Blocks that share a multiprocessor speed up as their neighbours end.
    side_by_side = crowd * (usual * shared_turn + WEIGHTS.per_tile) * tail ** (1 / together)
    busy = overlapped(WEIGHTS.sharpness, side_by_side, in_line)
    busy = overlapped(WEIGHTS.streaming, busy, survey.region.graph.bytes / rates.memory)
    busy += WEIGHTS.filling * together * min(schedule.stage.depth, longest) * loaded / rates.port
    time = (
        rates.launch
        + busy
        + rates.second_kernel * (reduce.combine == "k")
        + (rates.latency if schedule.raster.form else 0)
    )
    spills = max(survey.registers(schedule, block) / register_limit(schedule), 1) ** 6
    return schedule.with_small_gains(time * spills * amd.attention_penalty(schedule, block))


@lru_cache(maxsize=1024)
def _causal_turns(
    sizes: Sizes, block: Block, raster: Raster, splits: int, places: int
) -> tuple[float, float]:
    """A tile's average turns, and by what factor the last block to end has more than its share of them."""
    grid, (query_tiles, *_) = block.grid(sizes), block.tiles(sizes)
    seen = np.ceil(np.arange(query_tiles, 0, -1) * block.queries / block.keys)
    turns = np.minimum(seen, ceil_div(grid.steps, splits))
    costs = np.repeat(turns + 1, grid.columns // query_tiles * splits)  # a tile's ends count as a turn
    band = min(raster.group if raster.side == "m" else 1, grid.rows)
    share = grid.rows * costs.sum() / places
    if raster.form and grid.rows * len(costs) <= MOST_DEALT:
        bands = (min(band, grid.rows - first) for first in range(0, grid.rows, band))
        order = np.concatenate([np.repeat(costs, each) for each in bands])
        rounds = np.pad(order, (0, -len(order) % (2 * places))).reshape(-1, 2, places).sum(axis=0)
        latest = (rounds[0] + rounds[1, ::-1]).max()
    else:  # the last band's longest tile starts when the other bands are dealt out
        waves = (grid.rows - 1) // band * band * len(costs) / places
        latest = max(share, (waves >= 1) * (waves - 0.5) * costs.mean() + costs[0])
    return float(turns.mean()), float(latest / share)
