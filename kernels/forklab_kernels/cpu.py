"""Every family's offers and cost estimates on the CPU. Costs are counted in the cycles of one core."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from forklab.backends.cpu.host import Host, host
from forklab.dtypes import DType, f32, f64
from forklab.engines import Region
from forklab.graph import Tensor
from forklab.knobs.knob import KnobValue
from forklab.knobs.schedule import Raster, Reduce, Tile, Work
from forklab.targets import Target
from forklab.tile import Tiling, ceil_div
from forklab_kernels.attention.program import Block as AttentionBlock
from forklab_kernels.attention.program import Sizes
from forklab_kernels.conv.implicit import Convolution
from forklab_kernels.matmul.product import Product
from forklab_kernels.matmul.program import Block
from forklab_kernels.matmul.survey import Survey
from forklab_kernels.rowwise.matrix import Matrix
from forklab_kernels.schedule import Schedule, at_least, require

CYCLES = 3000  # in a microsecond
FETCH = 12  # bytes a cycle, from beyond a core's own caches
CLAIM = 300  # cycles to claim a block
HANDOVER = 6000  # cycles to bring in the other cores
LARGEST_TILE = 2**22  # elements
LARGEST_REGISTER_TILE = 128  # vectors
FEW_ROWS = 16

_survey = lru_cache(maxsize=512)(Survey.of)


def _lanes(dtype: DType) -> int:
    return host().lanes // (2 if dtype == f64 else 1)


def _register_tiles(rows: int, columns: int, dtype: DType) -> list[tuple[int, int]]:
    """Heights and widths whose sums leave just room for the operands, cut down to a small problem."""
    lanes = _lanes(dtype)
    full = ((6, 4), (8, 3), (12, 2), (16, 1)) if host().registers == 32 else ((6, 2), (4, 3), (12, 1))
    shapes = [(_even(rows, height), _even(columns, vectors * lanes, lanes)) for height, vectors in full]
    return list(dict.fromkeys(shapes))


def _even(size: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, each of about `most` at most, that cover `size`."""
    size = max(size, 1)
    return ceil_div(ceil_div(size, ceil_div(size, most)), multiple) * multiple


def _on_cores(schedule: Schedule, blocks: int, cycles: float) -> float:
    """The microseconds that `blocks` take. Cores never run quite evenly, which favours small ones."""
    cores = min(schedule.target.units, max(blocks, 1))
    rounds = ceil_div(blocks, cores) + 0.05 * (cores > 1)
    return (rounds * (cycles + CLAIM) + HANDOVER * (cores > 1)) / CYCLES


def _dot_cycles(
    rows: int, columns: int, depth: int, tiling: Tiling, lanes: int, reads: tuple[float, float]
) -> float:
    """`reads` is the work of getting one vector of each operand. A core does two of anything a cycle."""
    height, width = rows // tiling.rows, columns // tiling.columns
    vectors = width if tiling.depth > 1 else ceil_div(width, lanes)
    sums, loading = height * vectors, height * reads[0] + vectors * reads[1]
    turn = max(sums / 2, loading / 2, (sums + loading + 2) / 4.5, 4 / tiling.registers) + 0.15 * vectors
    turn *= max((sums * tiling.registers + min(height, vectors) + 1) / host().registers, 1) ** 2
    ending = 20 + sums * tiling.registers * (8 if tiling.depth > 1 else 1.5)
    return tiling.rows * tiling.columns * (turn * depth / min(tiling.depth, lanes) + ending)


def matmul_offers(product: Product, schedule: Schedule, key: str) -> Iterable[object]:
    if key == "SWAP":
        gains = (
            product.rows <= 8 * FEW_ROWS or product.columns < host().lanes or isinstance(product, Convolution)
        )
        return ["", "ab"] if gains and product.rows > 1 else [""]
    if key == "REDUCE":
        return _reduces(product, schedule)
    if key == "STAGE":
        return ["", "d1/pack"] if min(product.rows, product.columns) <= FEW_ROWS else ["d1/pack"]
    if key == "RASTER":
        grid = Block.of(schedule, product.dtype).grid(product)
        many = min(grid.rows, grid.columns) > 2 and schedule.reduce.blocks == 1
        return [Raster(), Raster("", "m", 4), Raster("persistent")] if many else [Raster()]
    pins = tuple((name, schedule.chosen[name]) for name in ("SWAP", "REDUCE", "STAGE") if schedule.has(name))
    shapes = _shortlist(product, schedule.target, pins, schedule.tile, host())
    if key == "WORK":
        return [work for work, _ in shapes]
    return [tile for work, tile in shapes if work == schedule.work] or [tile for _, tile in shapes]


def _reduces(product: Product, schedule: Schedule) -> list[Reduce]:
    cores, results = schedule.target.units, product.batches * product.rows * product.columns
    whole = [Reduce()]
    if (product.columns if schedule.is_on("SWAP") else product.rows) <= FEW_ROWS:
        whole += [Reduce(True), Reduce(True, 2)]
    if product.depth < 512 or results > 128 * 128 * cores:
        return whole
    count = min(max(cores, 2), product.depth // 256)
    split = [Reduce(blocks=count, combine=how) for how in "ka"]
    # The first offer decides the structure, and only a split lets few long sums use every core.
    starved = (
        cores > 1 and results <= 32 * 32 * cores and results * product.depth >= 2**22 and product.rows > 8
    )
    return split + whole if starved else whole + split


@lru_cache(maxsize=2048)
def _shortlist(
    product: Product, target: Target, pins: tuple[tuple[str, KnobValue], ...], pinned: Tile, _: Host
) -> list[tuple[Work, Tile]]:
    """For each register tile, the three grids that the model likes best."""
    schedule = Schedule.of(target, {"STAGE": "d1/pack"} | dict(pins))
    if schedule.reduce.cooperative:
        schedule = Schedule.of(target, dict(pins))
    found = []
    for tile in [pinned] if pinned.rows else dict.fromkeys(_matmul_tiles(product, schedule)):
        trials = [
            replace(schedule, work=work, tile=tile) for work in dict.fromkeys(_works(product, schedule, tile))
        ]
        trials.sort(key=lambda trial: matmul_microseconds(product, trial))
        found += [(trial.work, tile) for trial in trials[:3]]
    return found


def _sides(product: Product, schedule: Schedule) -> tuple[int, int]:
    """The sizes along the dot's rows and columns."""
    return (product.columns, product.rows) if schedule.is_on("SWAP") else (product.rows, product.columns)


def _matmul_tiles(product: Product, schedule: Schedule) -> Iterator[Tile]:
    (rows, columns), reduce, lanes = _sides(product, schedule), schedule.reduce, _lanes(product.dtype)
    run = product.channels if isinstance(product, Convolution) and product.by_taps else product.depth
    share = max(product.depth // reduce.blocks, 1)
    if reduce.cooperative:
        height = _even(rows, 4 if host().registers == 16 else 6)
        widest = max((host().registers - 4) // reduce.registers // height, 1)
        steps = _even(ceil_div(run, lanes), max(min(share, 4096) // lanes, 1), reduce.registers)
        yield from (Tile("", height, min(width, widest, max(columns, 1)), steps) for width in (4, 2, 8))
        return
    for height, width in _register_tiles(rows, columns, product.dtype):
        for depth in (256, 128, 512):
            multiple = math.lcm(lanes if run >= lanes else 1, reduce.registers)
            yield Tile("", height, width, _even(run, min(depth, share), multiple))


def _works(product: Product, schedule: Schedule, tile: Tile) -> Iterator[Work]:
    (rows, columns), cores = _sides(product, schedule), schedule.target.units
    if schedule.reduce.cooperative:
        across = max(ceil_div(columns, tile.columns), 1)
        for most in (4, 16, 64, ceil_div(across, cores)):
            yield Work("t", _even(across, min(most, 256)), _lanes(product.dtype))
        return

    def counts(size: int, side: int, longest: int) -> set[int]:
        """Register tiles in a block, for each way to cut a side into about a power of two of even parts."""
        tiles, least = max(ceil_div(size, side), 1), max(ceil_div(size, longest), 1)
        parts = {
            base << power
            for base in (least, at_least(least), ceil_div(least, cores) * cores)
            for power in range(5)
        }
        return {ceil_div(tiles, each) for each in parts}

    for down in counts(rows, tile.rows, 1056):
        yield from (Work("t", down, across) for across in counts(columns, tile.columns, 1024))


def check_matmul(schedule: Schedule, block: Block) -> None:
    check_dot(schedule.tile, block.tiling)
    largest = max(block.m * block.n, block.m * block.k, block.n * block.k)
    require(largest <= LARGEST_TILE, "a block's tiles hold 4M elements each at most")


def check_dot(tile: Tile, tiling: Tiling) -> None:
    spread = tiling.depth
    require(
        spread.bit_count() == 1 and spread <= 64,
        "under coop, WORK's second side is a vector's lanes: a power of two up to 64",
    )
    vectors = tile.columns if spread > 1 else tile.columns // math.gcd(tile.columns, host().lanes)
    sums = tile.rows * vectors * tiling.registers
    require(
        sums <= LARGEST_REGISTER_TILE,
        f"a register tile is {LARGEST_REGISTER_TILE} vectors at most, not {sums}",
    )


def matmul_microseconds(product: Product, schedule: Schedule) -> float:
    survey, block, lanes = _survey(product), Block.of(schedule, product.dtype), _lanes(product.dtype)
    grid, tiling = block.grid(product), block.tiling
    first, second = "nm" if block.swapped else "mn"
    size = {"m": block.m, "n": block.n}
    reads, moving = {}, 0.0
    for side in "mn":
        access = next((each for each in survey.major if side in each.sides), None)
        inner, bits = (access.inner, access.bits) if access else ("k", 32)
        copies = product.sums if side == "n" else 1
        elements, work = size[side] * block.k * copies, 1 + (bits < 32) + survey.maps[side] / copies
        along = "k" if tiling.depth > 1 else side if side == second else ""
        strided = along not in ("", inner)
        if schedule.stage.transport:
            moving += elements * (
                (work + 2) / 2 / min(lanes, size[side] if inner == side else lanes) + 4 / lanes * strided
            )
            moving += (product.sums - copies) * elements * (work + 2) / 2 / lanes + size[side] * 10
        reads[side] = 1.0 if schedule.stage.transport else work + 2 * lanes * strided
        moving += (
            elements * bits / 8 / FETCH * (1 + 128 / (bits / 8 * (block.k if inner == "k" else size[side])))
        )
    dot = _dot_cycles(size[first], size[second], block.k, tiling, lanes, (reads[first], reads[second]))
    # The columns' panels should sit in the second-level cache, of which wide-vector cores have more.
    room = 65536 * max(host().lanes // 8, 1) * 2
    crowding = 1 + 0.03 * max(
        size[second] * block.k * product.sums * bool(schedule.stage.transport) / room * 2 - 1, 0
    )
    crowding += 0.01 * math.log2(max(block.m * block.n * product.sums / room, 1))
    ending = (
        block.m
        * block.n
        * ((4 + survey.maps["result"]) / lanes + (survey.stores[0].inner != second if survey.stores else 0))
    )
    splits = schedule.reduce.blocks
    ending *= 1 + (splits > 1) * (40 if schedule.reduce.combine == "a" else 2)
    cycles = ceil_div(grid.steps, splits) * (dot * product.sums * crowding + moving) + ending
    return _on_cores(schedule, grid.batches * grid.rows * grid.columns * splits, cycles)


def rowwise_offers(
    region: Region, matrix: Matrix, reads_down: bool, schedule: Schedule, key: str
) -> Iterable[object]:
    """A block is one TILE. Its vectors lie along the rows where the input does, and else they cooperate."""
    if key == "REDUCE":
        whole, cores = [Reduce(not reads_down)], schedule.target.units
        if region.anchors[0].op != "reduce" or matrix.columns < 4096:
            return whole
        split = [
            Reduce(not reads_down, 1, min(max(cores, 2) * 2, matrix.columns // 1024), how) for how in "ka"
        ]
        starved = (
            ceil_div(matrix.rows, 1024 if reads_down else 1) < cores and matrix.rows * matrix.columns >= 2**18
        )
        return split + whole if starved else whole + split
    if key != "TILE":
        return ["t1" if key == "WORK" else ""]
    lanes, tiles = 2 * host().lanes, []
    for elements in (16384, 4096, 65536):
        if reads_down:
            rows = _even(
                matrix.rows,
                elements // 16 if region.anchors else math.isqrt(elements) // 2,
                min(lanes, at_least(matrix.rows)),
            )
            columns = _even(matrix.columns, max(elements // rows, 1), min(lanes, at_least(matrix.columns)))
        else:
            share = ceil_div(matrix.columns, schedule.reduce.blocks)
            columns = share if 0 < share == matrix.columns <= elements else _even(share, elements, 4 * lanes)
            rows = _even(matrix.rows, max(elements // columns, 1))
        tiles.append(Tile("", rows, columns))
    return tiles


def rowwise_microseconds(region: Region, matrix: Matrix, reads_down: bool, schedule: Schedule) -> float:
    work, tile, splits = schedule.work, schedule.tile, schedule.reduce.blocks
    rows, columns = work.rows * tile.rows, work.columns * tile.columns
    turns = ceil_div(matrix.columns, columns * splits)
    blocks = ceil_div(matrix.rows, rows) * (splits if region.anchors else turns)
    elements = rows * columns * (turns if region.anchors else 1)
    each = (
        region.graph.bytes / max(matrix.rows * matrix.columns, 1) / FETCH
        + len(region.graph.nodes) / host().lanes
    )
    # Later passes find a small block in the first-level cache, and short runs defeat the prefetcher.
    each *= 1 + 0.02 * math.log2(max(elements / 4096, 1)) + 32 / max(rows if reads_down else elements, 1)
    return _on_cores(schedule, blocks, elements * each)


def attention_offers(sizes: Sizes, schedule: Schedule, key: str) -> Iterable[object]:
    cores, rows = schedule.target.units, at_least(sizes.queries) * sizes.group
    if key == "REDUCE":
        tiles = sizes.batches * sizes.key_heads * ceil_div(sizes.queries * sizes.group, 16)
        count = min(max(ceil_div(cores, max(tiles, 1)), 2), sizes.keys // 256)
        split = [Reduce(blocks=count, combine="k")] * (count > 1 and tiles <= 4 * cores)
        return [*split, Reduce()] if tiles < cores and sizes.keys >= 2048 else [Reduce(), *split]
    if key == "STAGE":
        return ["d1/pack"]
    # Both dots share WORK, so the head's width sets how many register tiles lie across each.
    rows = rows if sizes.group > 1 and rows <= 64 else sizes.queries
    shapes = [
        (
            Work(
                "t",
                _even(ceil_div(rows, height), max(most // height, 1)),
                max(ceil_div(sizes.width, width), 1),
            ),
            height,
            width,
        )
        for height, width in _register_tiles(rows, sizes.width, f32)
        for most in (128, 64, 256, 24)
    ]
    if key == "WORK":
        return [work for work, _, _ in shapes]
    across, lanes = schedule.work.columns, host().lanes
    if key == "TILE@pj":
        first = schedule.tile
        return [
            Tile(
                "",
                first.rows,
                _even(sizes.width, ceil_div(max(sizes.width, 1), across), lanes),
                first.columns * across,
            )
        ]
    heights = [height for work, height, _ in shapes if work == schedule.work] or [
        height for _, height, _ in shapes
    ]
    return [
        Tile("", height, width, max(sizes.depth, 1))
        for height in heights
        for tallest, width in _register_tiles(64, ceil_div(sizes.keys, across), f32)
        if height <= tallest + 1
    ]


def attention_microseconds(sizes: Sizes, block: AttentionBlock, schedule: Schedule, causal: bool) -> float:
    grid, lanes, splits = block.grid(sizes), host().lanes, schedule.reduce.blocks
    dots = _dot_cycles(block.rows, block.keys, block.depth, block.scores, lanes, (1, 1))
    dots += _dot_cycles(block.rows, block.width, block.keys, block.values, lanes, (1, 1))
    softmax = block.rows * (50 + (12 * block.keys + block.width + block.depth) / lanes)
    packing = block.keys * (block.depth + block.width) * (4 / lanes + 4 / FETCH)
    seen = min((sizes.queries + block.queries + block.keys) / 2 / max(sizes.keys, 1), 1) if causal else 1
    cycles = ceil_div(grid.steps, splits) * seen * (dots + softmax + packing) + block.rows * block.width
    return _on_cores(schedule, grid.batches * grid.rows * grid.columns * splits, cycles)


def depthwise_offers(anchor: Tensor, schedule: Schedule, key: str) -> Iterable[object]:
    _, filters, height, _ = anchor.shape
    if key == "WORK":
        return [Work("t", _even(height, most), 1) for most in (64, 16)]
    return [Tile("", pixels, _even(filters, 128, min(host().lanes, at_least(filters)))) for pixels in (1, 2)]
