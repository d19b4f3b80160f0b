"""The cost model of a product on a GPU: a roofline for each turn of a block, times turns, times waves."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.tile import ceil_div
from forklab_kernels import amd
from forklab_kernels.matmul.program import Block
from forklab_kernels.matmul.survey import Survey, register_limit
from forklab_kernels.rates import Rates, overlapped
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Weights:
    """Fitted, like `Rates`. The first group counts a thread's operations."""

    per_map: float = 1.5  # on one element of an operand
    per_copy: float = 9.8  # to move one vector
    per_result: float = 2.4  # for one operation of the epilogue
    per_product: float = 1.3  # for one multiply-add on plain threads
    # How much one warp on a scheduler loses to its own waits, and a block without producers to its barriers.
    alone: float = 0.11
    barriers: float = 0.037
    held_up: float = 1.1  # the share of its own asynchronous dots that a warp waits for
    lockstep: float = 0.61  # what those lose when every turn ends in a barrier
    # Passes through the port that a result takes, by STORE, and that a partial sum takes, by REDUCE.
    store_tma: float = 0.38
    store_smem: float = 2.1
    store_direct: float = 8.8
    sum_in_cluster: float = 11.0
    sum_in_memory: float = 5.9
    sum_in_warps: float = 6.7
    direct_reads: float = 0.61  # how much more the first-level cache costs than shared memory
    hiding: float = 1.1  # how well blocks that share a multiprocessor hide each other's ends
    turn_sharpness: float = 4.3
    sharpness: float = 2.1


WEIGHTS = Weights()


def microseconds(survey: Survey, schedule: Schedule) -> float:
    product, rates, cluster, reduce = (
        survey.product,
        Rates.of(schedule.target),
        schedule.cluster,
        schedule.reduce,
    )
    block = Block.of(schedule, product.dtype)
    grid = block.grid(product)
    tiles = (
        grid.batches
        * ceil_div(grid.rows, cluster.rows)
        * ceil_div(grid.columns, cluster.columns)
        * cluster.size
    )
    blocks, clustered = tiles * reduce.blocks, cluster.size * (reduce.blocks if reduce.combine == "c" else 1)
    crowd = rates.crowding(blocks, clustered)
    together = min(survey.resident_blocks(schedule, block), crowd)
    waves = ceil_div(crowd, together)
    in_turn = blocks / schedule.target.units if schedule.raster.form == "streamk" else crowd
    turns = ceil_div(grid.steps, reduce.blocks)

    computing, waiting = _turn(
        survey, schedule, block, rates, together, min(blocks / schedule.target.units, 1)
    )
    ending = _ending(survey, schedule, block, rates)
    restart = 0 if schedule.raster.form else rates.block_start + rates.latency
    # The first tile's loads and the last tile's end are never hidden; the others are by neighbouring blocks.
    hidden_ends = ((crowd - 1) * ending + (waves - 1) * restart) / together**WEIGHTS.hiding
    busy = overlapped(
        WEIGHTS.turn_sharpness, in_turn * turns * computing, in_turn / together * max(turns - 1, 0) * waiting
    )
    streaming = _bytes_from_memory(survey, schedule, block) / rates.memory
    time = overlapped(WEIGHTS.sharpness, busy + hidden_ends, streaming) + ending + min(computing, 0.5)
    time += (
        rates.launch
        + rates.latency
        + rates.cluster_start * (clustered > 1)
        + rates.second_kernel * (reduce.combine == "k")
    )
    spills = max(survey.registers(schedule, block) / register_limit(schedule), 1) ** 4
    return time * spills * amd.matmul_penalty(survey, schedule, block) * schedule.small_gains


def _turn(
    survey: Survey, schedule: Schedule, block: Block, rates: Rates, together: int, active: float
) -> tuple[float, float]:
    """The time for which one turn occupies a multiprocessor, and the time that it waits for its loads."""
    product, tiling, stage = survey.product, block.tiling, schedule.stage
    instruction, width = tiling.instruction, product.dtype.bits / 8
    products = block.m * block.n * block.k * product.sums
    rows, columns = (block.n, block.m) if block.swapped else (block.m, block.n)
    loaded = sum(each.bytes(block) for each in survey.major)
    readers = rows // 64 if instruction and instruction.warps > 1 else tiling.rows
    read = (rows * tiling.columns + columns * readers * product.sums) * block.k * width
    if instruction is None and tiling.depth == 1:
        read /= 4  # neighbouring threads share their reads
    repeats = dict(zip("nm" if block.swapped else "mn", (tiling.columns, tiling.rows), strict=True))
    operations = (
        WEIGHTS.per_map
        * sum(survey.maps[side] * getattr(block, side) * repeats[side] for side in "mn")
        * block.k
    )
    if instruction is None:
        operations += WEIGHTS.per_product * products * width / min(width, 4) + read / width * (width < 4)
    if stage.transport != "smem-tma":
        operations += WEIGHTS.per_copy * sum(each.bytes(block) * 8 / each.run_bits for each in survey.major)
    warps = schedule.threads / schedule.target.lanes * together / 4
    stalls = 1 + (WEIGHTS.alone + WEIGHTS.barriers * (not schedule.work.producers)) / warps
    multiplying = 2 * products / rates.matrix(instruction) if instruction else 0
    if instruction and instruction.warps > 1:
        # Only a dot that reads the ring itself, and runs on into the next turn, leaves its warps free.
        is_free = schedule.work.producers and not block.promotes and all(survey.in_place.values())
        issuing = (
            operations / rates.operations + (0 if is_free else WEIGHTS.held_up * multiplying / warps)
        ) * stalls
        multiplying *= 1 if schedule.work.producers else 1 + WEIGHTS.lockstep
    else:
        issuing = (operations / rates.operations + multiplying) * stalls
    reading = (read + loaded if stage.transport else read * WEIGHTS.direct_reads) / rates.shared
    sharers = {"m": schedule.cluster.columns, "n": schedule.cluster.rows}
    live = {"m": product.live_rows(block.m) / block.m}
    arriving = [
        (each.bytes(block) * live.get(each.sides.replace("k", ""), 1), each.sides) for each in survey.major
    ]
    fetching = (
        sum(size / max(sharers.get(side, 1) for side in sides) for size, sides in arriving)
        * active
        / rates.l2_share
    )
    receiving = sum(size for size, _ in arriving) / rates.port
    computing = overlapped(WEIGHTS.turn_sharpness, multiplying, issuing, reading, fetching, receiving)
    round_trip = rates.latency + receiving
    waiting = round_trip / (stage.depth - 1) if stage.depth > 1 else round_trip + computing
    return computing + rates.turn, waiting


def _ending(survey: Survey, schedule: Schedule, block: Block, rates: Rates) -> float:
    """From a tile's last turn until its block is free."""
    elements, reduce = survey.product.live_rows(block.m) * block.n, schedule.reduce
    stored = sum(elements * each.bits / 8 for each in survey.stores)
    scattered = max((128 / min(each.run_bits, 128) for each in survey.stores), default=1)
    passes = {
        "tma": WEIGHTS.store_tma,
        "smem": WEIGHTS.store_smem * scattered**0.4,
        "": WEIGHTS.store_direct * scattered**0.7 * (1 + block.swapped),
    }["smem" if reduce.combine in ("c", "k") else schedule.store]
    finishing: float = (
        stored * passes / rates.port
        + elements * (survey.maps["result"] + 1) * WEIGHTS.per_result / rates.operations
    )
    partial = elements * 4 * survey.product.sums
    folding = (
        block.m
        * block.n
        * 4
        * survey.product.sums
        * (block.tiling.depth - 1)
        * WEIGHTS.sum_in_warps
        / rates.shared
    )
    if reduce.combine == "c":
        return (
            folding
            + finishing / reduce.blocks
            + rates.meeting
            + partial * WEIGHTS.sum_in_cluster / rates.port
        )
    if reduce.combine == "k":
        return folding + finishing / reduce.blocks + partial * WEIGHTS.sum_in_memory / rates.port
    if reduce.combine or schedule.raster.form == "streamk":
        return folding + finishing + 3 * rates.latency + 4 * partial * WEIGHTS.sum_in_memory / rates.port
    return folding + finishing


def _bytes_from_memory(survey: Survey, schedule: Schedule, block: Block) -> float:
    """Operands that outgrow the L2 cache are read again by each wave of tiles."""
    product, raster, cluster, target = survey.product, schedule.raster, schedule.cluster, schedule.target
    once, grid = product.formulas.region.graph.bytes, block.grid(product)
    if once < target.l2_bytes / 2 or product.batches > 1:
        return once
    # A wave covers `down` rows of tiles by `across` columns.
    band = {"m": raster.group * cluster.rows, "n": target.units / (raster.group * cluster.columns)}
    down = min(max(band.get(raster.side, cluster.rows), target.units / grid.columns), grid.rows)
    across = min(target.units / down, grid.columns)
    left, right = (
        count * grid.steps * sum(each.bytes(block) for each in survey.major if side in each.sides)
        for side, count in (("m", down), ("n", across))
    )
    # What the next wave shares with this one stays in the cache, if it fits.
    kept, new = (
        (left, right)
        if raster.side == "m"
        else (right if raster.side else right * grid.columns / across, left)
    )
    each_wave = new if kept < target.l2_bytes / 3 else left + right
    return max(once, min(grid.rows * grid.columns / (across * down) * each_wave, 8 * once))
