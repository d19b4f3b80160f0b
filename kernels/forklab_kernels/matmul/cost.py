"""The cost model of a product on a GPU: a roofline for each turn of a block, times turns, times waves."""

from __future__ import annotations

import math
from dataclasses import dataclass

from forklab.dtypes import f64
from forklab.tile import ceil_div
from forklab.tile.access import LINE_BITS
from forklab_kernels import amd
from forklab_kernels.matmul.neighbours import distinct_shares
from forklab_kernels.matmul.program import Block
from forklab_kernels.matmul.survey import Access, Survey, register_limit
from forklab_kernels.rates import Rates, overlapped
from forklab_kernels.schedule import Schedule


@dataclass(frozen=True)
class Weights:
    """Fitted, like `Rates`. The first group counts a thread's operations."""

    per_map: float = 2.9  # on one element of an operand
    per_decoding: float = 1.3  # the same, on a 4-bit one
    per_copy: float = 28.0  # to move one vector
    per_result: float = 2.0  # for one operation of the epilogue
    per_widening: float = 3.4  # to bring one element of an operand to an f64 instruction
    per_product: float = 1.2  # for one multiply-add on plain threads
    bytewise: float = 0.94  # what more 4-bit operands take when they are read a byte at a time
    held_up: float = 0.81  # the share of its own asynchronous dots that a warp waits for
    f64_alone: float = 1.12  # how much longer f64 instructions take if no other warp fills their gaps
    lockstep: float = 0.24  # what those lose when every turn ends in a barrier
    # Passes through the port that a result takes, by STORE, and that a partial sum takes, by REDUCE.
    store_tma: float = 1.9
    store_smem: float = 4.2
    store_direct: float = 17.0
    sum_in_cluster: float = 15.0
    sum_in_memory: float = 4.9
    sum_in_warps: float = 1.7
    direct_reads: float = 1.4  # how much more the first-level cache costs than shared memory
    l2_rate: float = 58e3  # bytes a microsecond for each multiprocessor, if no two ask for the same
    merging: float = 0.86  # how fully neighbours that share a load divide its cost
    merging_later: float = 0.63  # the same, where blocks start one by one as others end
    overhang: float = 0.71  # what the copy engine's filling in of zeros costs, against loading
    off_line_stores: float = 4.1  # passes that results add if their rows straddle lines of the cache
    narrow_store: float = 1.4  # passes that STORE=tma adds when its strips are half a line wide
    narrow_staged_store: float = 1.3  # the same for STORE=smem
    straddling: float = 2.4  # what more the copy engine asks for if rows straddle lines
    # Microseconds.
    per_line: float = 0.00049  # for the copy engine to ask for one line of the cache
    chain: float = 0.087  # of waits in a block's turn, which only other blocks can fill
    engine_start: float = 0.39  # for the copy engine to fetch its descriptors
    per_box: float = 0.013  # for it to start on one box
    odd_depth: float = 0.016  # to find the slot of a ring whose depth is no power of two
    ring_latency: float = 0.85  # of loads that are asked for turns ahead
    # Shares of a ring's first fill, and of its last turn, that nothing hides.
    filling: float = 0.44
    draining: float = 0.52
    hiding: float = 0.6  # how well blocks that share a multiprocessor hide each other's ends
    team_ending: float = 0.54  # the share of a tile's end that PINGPONG fails to hide
    turn_sharpness: float = 4.5
    sharpness: float = 3.5


WEIGHTS = Weights()
CAUTION = 1.05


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

    computing, waiting = _turn(survey, schedule, block, rates, together, blocks)
    ending = _ending(survey, schedule, block, rates)
    exposed = ending if block.teams == 1 else max(WEIGHTS.team_ending * ending, ending - turns * computing)
    restart = 0 if schedule.raster.form else rates.block_start + rates.latency
    # The first tile's loads and the last tile's end are never hidden; the others are by neighbouring blocks.
    hidden_ends = ((crowd - 1) * exposed + (waves - 1) * restart) / together**WEIGHTS.hiding
    busy = overlapped(
        WEIGHTS.turn_sharpness, in_turn * turns * computing, in_turn / together * max(turns - 1, 0) * waiting
    )
    streaming = _bytes_from_memory(survey, schedule, block) / rates.memory
    time = overlapped(WEIGHTS.sharpness, busy + hidden_ends, streaming) + ending
    # A block asks for its whole ring at once, so the first slot waits behind the others.
    queued = together * min(schedule.stage.depth, turns) * survey.stage_bytes(block) / rates.port
    time += WEIGHTS.filling * queued + WEIGHTS.draining * computing
    time += (
        rates.launch
        + rates.latency
        + WEIGHTS.engine_start * (schedule.stage.transport == "smem-tma")
        + rates.cluster_start * (clustered > 1)
        + rates.second_kernel * (reduce.combine == "k")
    )
    spills = max(survey.registers(schedule, block) / register_limit(schedule), 1) ** 4
    time *= spills * _caution(schedule, waves) * amd.matmul_penalty(survey, schedule, block)
    return schedule.with_small_gains(time)


def _caution(schedule: Schedule, waves: int) -> float:
    """Forms whose times scatter widely about the model must be clearly better in it to be picked."""
    work, has_engine = schedule.work, schedule.target.has_copy_engine
    risks = (
        has_engine and work.unit == "w" and not work.producers,
        schedule.cluster.size > 1 and waves == 1,
        schedule.reduce.combine == "c" and schedule.reduce.blocks > 4,
        work.rows > 8 and work.unit == "w",
        schedule.raster.form == "streamk",
        schedule.is_on("PINGPONG") and schedule.tile.rows * schedule.tile.columns <= 16,
        work.unit == "t" and schedule.tile.rows * schedule.tile.columns > 96,
    )
    return CAUTION ** sum(risks)


def _turn(
    survey: Survey, schedule: Schedule, block: Block, rates: Rates, together: int, blocks: int
) -> tuple[float, float]:
    """The time for which one turn occupies a multiprocessor, and the time that it waits for its loads."""
    product, tiling, stage = survey.product, block.tiling, schedule.stage
    instruction, width = tiling.instruction, product.dtype.bits / 8
    products = block.m * block.n * block.k * product.sums * product.lines
    rows, columns = (block.n, block.m) if block.swapped else (block.m, block.n)
    readers = rows // 64 if tiling.is_asynchronous else tiling.rows
    read = (rows * tiling.columns + columns * readers * product.sums) * block.k * product.lines * width
    if instruction is None and tiling.depth == 1:
        read /= 4  # neighbouring threads share their reads
    repeats = dict(zip("nm" if block.swapped else "mn", (tiling.columns, tiling.rows), strict=True))
    decodes = any(each.bits < 8 for each in survey.major)
    operations = (
        (WEIGHTS.per_decoding if decodes else WEIGHTS.per_map)
        * sum(survey.maps[side] * getattr(block, side) * repeats[side] for side in "mn")
        * block.k
    )
    if tiling.is_asynchronous and decodes:
        operations *= 1 + WEIGHTS.bytewise  # wgmma fixes the order of the sum, so reads cannot be wide
    if instruction is None:
        operations += WEIGHTS.per_product * products * width / min(width, 4) + read / width * (width < 4)
    if stage.transport != "smem-tma":
        operations += WEIGHTS.per_copy * sum(each.bytes(block) * 8 / each.run_bits for each in survey.major)
    on_f64 = instruction is not None and instruction.operand == f64
    warps = schedule.threads / block.teams / schedule.target.lanes * together / 4
    multiplying = 2 * products / rates.matrix(instruction) if instruction else 0
    if tiling.is_asynchronous:
        # Only a dot that reads the ring itself, and runs on into the next turn, leaves its warps free.
        is_free = schedule.work.producers and not block.promotes and all(survey.in_place.values())
        issuing = operations / rates.operations + (0 if is_free else WEIGHTS.held_up * multiplying / warps)
        multiplying *= 1 if schedule.work.producers else 1 + WEIGHTS.lockstep
    elif on_f64:
        issuing = (operations / rates.operations + WEIGHTS.f64_alone * multiplying) / warps
    else:
        issuing = (operations / rates.operations + multiplying) / min(warps, 1)  # idle schedulers add nothing
    reading = (read if stage.transport else read * WEIGHTS.direct_reads) / rates.shared
    reading += WEIGHTS.per_widening * read / width / rates.operations * on_f64
    fetching, receiving, asking = _loading(survey, schedule, block, rates, blocks)
    chain = WEIGHTS.chain / together * bool(stage.transport)
    computing = overlapped(
        WEIGHTS.turn_sharpness, multiplying, issuing + chain, reading, fetching, receiving, asking
    )
    ahead = WEIGHTS.ring_latency + receiving
    waiting = ahead / (stage.depth - 1) if stage.depth > 1 else rates.latency + receiving + computing
    return computing + rates.turn + WEIGHTS.odd_depth * (stage.depth.bit_count() > 1), waiting


def _loading(
    survey: Survey, schedule: Schedule, block: Block, rates: Rates, blocks: int
) -> tuple[float, ...]:
    """How long one turn's loads occupy the L2 cache, the multiprocessor's port, and its copy engine."""
    shares = distinct_shares(block.grid(survey.product), schedule, blocks)
    merging = (
        WEIGHTS.merging if blocks <= schedule.target.units or schedule.raster.form else WEIGHTS.merging_later
    )
    arriving = [
        (_arriving(survey, schedule, block, each), min(shares.get(side, 1) for side in each.sides))
        for each in survey.major
    ]
    active = min(blocks / schedule.target.units, 1)
    fetching = sum(size * share**merging for size, share in arriving) * active / WEIGHTS.l2_rate
    receiving = sum(size for size, _ in arriving) / rates.port
    asking = sum(
        _asking(survey, schedule, block, each)
        for each in survey.major
        if schedule.stage.transport == "smem-tma"
    )
    return fetching, receiving, asking


def _arriving(survey: Survey, schedule: Schedule, block: Block, access: Access) -> float:
    """The bytes that would cost as much as one turn's tile of an operand."""
    product = survey.product
    inside = min(product.rows / block.m, 1) if "m" in access.sides else 1
    inside *= product.depth / max(product.steps(block.k) * block.k * product.lines, 1)
    overhang = (1 - inside) * WEIGHTS.overhang * (schedule.stage.transport == "smem-tma")
    size = access.bytes(block) * survey.tiles(access, block)
    return size * (inside + overhang)


def _asking(survey: Survey, schedule: Schedule, block: Block, access: Access) -> float:
    """The copy engine's time for one turn's tile of an operand, which it asks for line by line."""
    sharers = schedule.cluster.columns if "m" in access.sides else schedule.cluster.rows
    panels: float = getattr(block, access.inner) * access.bits / LINE_BITS
    lines = access.bytes(block) / 128 * survey.tiles(access, block)
    if not access.is_matrix or access.bytes(block) / 128 / panels % (8 * sharers):
        sharers = 1  # it cannot be cut in equal parts
    return (
        WEIGHTS.per_line * lines * (1 + WEIGHTS.straddling * access.off_lines) / sharers
        + WEIGHTS.per_box * panels
    )


def _ending(survey: Survey, schedule: Schedule, block: Block, rates: Rates) -> float:
    """From a tile's last turn until its block is free."""
    elements, reduce = survey.product.live_rows(block.m) * block.n, schedule.reduce
    stored = sum(elements * each.bits / 8 for each in survey.stores)
    scattered = max((128 / min(each.run_bits, 128) for each in survey.stores), default=1)
    # Threads lie along a row only as far as a power of two divides it.
    spans = (
        math.gcd(getattr(block, each.inner) * each.bits, LINE_BITS, 32 * each.run_bits)
        for each in survey.stores
    )
    narrow = max((LINE_BITS / each - 1 for each in spans), default=0)
    passes = {
        "tma": WEIGHTS.store_tma + WEIGHTS.narrow_store * (8 / math.gcd(schedule.tile.columns, 8) - 1),
        "smem": WEIGHTS.store_smem * scattered**0.4 + WEIGHTS.narrow_staged_store * narrow,
        "": WEIGHTS.store_direct * scattered**0.7 * (1 + block.swapped),
    }["smem" if reduce.combine in ("c", "k") else schedule.store]
    passes += WEIGHTS.off_line_stores * max((each.off_lines for each in survey.stores), default=0)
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
    if raster.form == "streamk":  # its blocks are all at different places in the sum, so they share nothing
        return max(
            once, grid.rows * grid.columns * grid.steps * survey.stage_bytes(block) * (once > target.l2_bytes)
        )
    # A wave covers `down` rows of tiles by `across` columns.
    band = {"m": raster.group * cluster.rows, "n": target.units / (raster.group * cluster.columns)}
    down = min(max(band.get(raster.side, cluster.rows), target.units / grid.columns), grid.rows)
    across = min(target.units / down, grid.columns)
    left, right = (
        count
        * grid.steps
        * product.lines
        * sum(each.bytes(block) for each in survey.major if side in each.sides)
        for side, count in (("m", down), ("n", across))
    )
    # The taps of a filter read the same pixels, which come from memory once.
    left = min(left, once * down / grid.rows)
    # What the next wave shares with this one stays in the cache, if it fits.
    kept, new = (
        (left, right)
        if raster.side == "m"
        else (right if raster.side else right * grid.columns / across, left)
    )
    each_wave = new if kept < target.l2_bytes / 3 else left + right
    return max(once, min(grid.rows * grid.columns / (across * down) * each_wave, 8 * once))
