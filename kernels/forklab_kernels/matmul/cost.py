"""The cost model of a product on a GPU: a roofline for each turn of a block, times turns, times waves."""

from __future__ import annotations

from forklab.tile import ceil_div
from forklab_kernels import amd
from forklab_kernels.matmul.program import Block
from forklab_kernels.matmul.survey import Survey, register_limit
from forklab_kernels.rates import Rates
from forklab_kernels.schedule import Schedule


def microseconds(survey: Survey, schedule: Schedule) -> float:
    product, target, rates = survey.product, schedule.target, Rates.of(schedule.target)
    block = Block.of(schedule, product.dtype)
    grid, splits = block.grid(product), schedule.reduce.blocks
    cluster = schedule.cluster
    blocks = (
        grid.batches
        * ceil_div(grid.rows, cluster.rows)
        * ceil_div(grid.columns, cluster.columns)
        * cluster.size
        * splits
    )
    units = rates.usable_units(cluster.size * (splits if schedule.reduce.combine == "c" else 1))
    in_turn = blocks / units if schedule.raster.form == "streamk" else ceil_div(blocks, units)
    together = min(survey.resident_blocks(schedule, block), ceil_div(blocks, units))
    turns = ceil_div(grid.steps, splits)

    computing, waiting = _turn(survey, schedule, block, rates, together, min(blocks, units))
    ending = _ending(survey, schedule, block, rates)
    # Blocks that share a multiprocessor hide each other's waits; a producer hides the next tile's.
    exposed = (0 if schedule.raster.form else rates.block_start) + rates.latency * (not schedule.raster.form)
    busy = in_turn * turns * max(computing, waiting / together) + in_turn * (ending + exposed) / together**0.7
    streaming = _bytes_from_memory(survey, schedule, block) / rates.memory
    spills = max(survey.registers(schedule, block) / register_limit(schedule), 1) ** 4
    spills *= amd.matmul_penalty(survey, schedule, block)
    slowest = (busy**4 + (streaming + rates.latency + ending) ** 4) ** 0.25
    return (
        rates.launch * (1 + (schedule.reduce.combine == "k") - 0.2 * schedule.is_on("PDL")) + slowest * spills
    )


def _turn(
    survey: Survey, schedule: Schedule, block: Block, rates: Rates, together: int, active: int
) -> tuple[float, float]:
    """The time for which one turn occupies a multiprocessor, and the time that it waits for its loads."""
    product, tiling, stage = survey.product, block.tiling, schedule.stage
    instruction = tiling.instruction
    flops = 2 * block.m * block.n * block.k * product.sums
    rows, columns = (block.n, block.m) if block.swapped else (block.m, block.n)
    width = product.dtype.bits / 8
    loaded = sum(each.bytes(block) for each in survey.major)
    if instruction is None:
        arithmetic = (
            flops
            / rates.plain(product.dtype)
            * (1.15 + 2 / min(rows / tiling.rows, columns / tiling.columns) * (width < 4))
        )
        read = (
            (rows * tiling.columns + columns * tiling.rows) * block.k * width / (1 if tiling.depth > 1 else 4)
        )
    else:
        arithmetic = flops / rates.matrix(instruction)
        stacks = tiling.rows // instruction.warps if instruction.warps == 1 else rows // 64
        read = (rows * tiling.columns + columns * stacks) * block.k * width * product.sums
    shares = {
        "m": tiling.rows if block.swapped else tiling.columns,
        "n": tiling.columns if block.swapped else tiling.rows,
    }
    maps = (
        sum(survey.maps[side] * getattr(block, side) * block.k * shares[side] for side in "mn")
        * 2
        / rates.operations
    )
    narrow = sum(each.bytes(block) * 8 / each.run_bits for each in survey.major) * 6 / rates.operations
    issuing = maps + (0 if stage.transport == "smem-tma" else narrow)
    warps = schedule.threads // schedule.target.lanes * together
    overlap = (
        1.0
        if schedule.work.producers and warps > 4
        else 1.08
        if schedule.work.producers
        else 1.1 + 1.6 / warps
    )
    on_chip = (
        max(arithmetic, (read + loaded * bool(stage.transport)) / rates.shared, issuing) * overlap
        + 0.3 * issuing
    )
    sharers = {"m": schedule.cluster.columns, "n": schedule.cluster.rows}
    fetched = sum(
        each.bytes(block) / max(sharers.get(side, 1) for side in each.sides) for each in survey.major
    )
    fetched = max(fetched, 0 if stage.transport else read / 3)
    arriving = max(fetched * active / rates.l2, loaded / rates.l2_port)
    in_flight = max(stage.depth - 1, 0.8)
    return (on_chip**6 + arriving**6) ** (
        1 / 6
    ) + rates.turn / together, rates.latency / in_flight + on_chip / (in_flight + 1)


def _ending(survey: Survey, schedule: Schedule, block: Block, rates: Rates) -> float:
    """From a tile's last turn until its block is free."""
    elements, reduce = block.m * block.n, schedule.reduce
    stored = sum(elements * each.bits / 8 for each in survey.stores)
    scattered = max((128 / min(each.run_bits, 128) for each in survey.stores), default=1)
    by_store = {"tma": 0.25, "smem": 1.0 * scattered**0.3, "": 1.6 * scattered**0.5 * (1 + block.swapped)}
    time = (
        stored / rates.l2_port * by_store[schedule.store]
        + elements * (survey.maps["result"] + 1) * 1.5 / rates.operations
    )
    partial = elements * 4 * survey.product.sums
    if block.tiling.depth > 1:
        time += partial * block.tiling.depth * 2 / rates.shared / (1 if block.tiling.instruction else 4) + 0.1
    if reduce.combine == "c":
        return time / reduce.blocks + partial * 2.5 / rates.l2_port + 0.6
    if reduce.combine or schedule.raster.form == "streamk":
        return time + partial * (2 if reduce.combine == "k" else 6) / rates.l2_port + rates.latency
    return time


def _bytes_from_memory(survey: Survey, schedule: Schedule, block: Block) -> float:
    """Operands that outgrow the L2 cache are read again by each wave of tiles."""
    product, raster, target = survey.product, schedule.raster, schedule.target
    once = product.formulas.region.graph.bytes
    grid = block.grid(product)
    if (product.rows + product.columns) * product.depth * product.dtype.bits / 8 < 0.5 * target.l2_bytes:
        return once
    group = raster.group * (schedule.cluster.rows if raster.side == "m" else schedule.cluster.columns)
    across = min(
        grid.columns,
        target.units / min(group, grid.rows)
        if raster.side == "m"
        else group
        if raster.side
        else target.units,
    )
    down = min(target.units / across, grid.rows)
    waves = grid.batches * grid.rows * grid.columns / (across * down)
    return max(once, waves * (down * block.m + across * block.n) * product.depth * product.dtype.bits / 8)
