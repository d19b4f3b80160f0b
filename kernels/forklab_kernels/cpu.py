"""Every family's offers and cost estimates on the CPU."""

from __future__ import annotations

from collections.abc import Iterable

from forklab.engines import Region
from forklab.graph import Tensor
from forklab.knobs.schedule import Tile
from forklab.tile import ceil_div
from forklab_kernels.attention.program import Block as AttentionBlock
from forklab_kernels.attention.program import Sizes
from forklab_kernels.matmul.product import Product
from forklab_kernels.matmul.program import Block
from forklab_kernels.rowwise.matrix import Matrix
from forklab_kernels.schedule import Schedule, at_least, require


def matmul_offers(product: Product, schedule: Schedule, key: str) -> Iterable[object]:
    coop = schedule.reduce.cooperative
    return {
        "REDUCE": ["", "coop", "g2k", "g2a"],
        "WORK": ["t8x8"] if coop else ["t4x4", "t32x16"],
        "TILE": ["f1x4/k16"] if coop else ["f6x16/k32", "f6x16/k256"],
        "STAGE": ["d1/pack", ""],
        "RASTER": ["", "gm4"],
    }[key]


def check_matmul(schedule: Schedule, block: Block) -> None:
    require(block.m * block.n <= 2**22, "a block's tile holds 4M elements at most")


def matmul_microseconds(product: Product, schedule: Schedule) -> float:
    block = Block.of(schedule, product.dtype)
    grid = block.grid(product)
    turns = ceil_div(grid.batches * grid.rows * grid.columns, schedule.target.units) * grid.steps
    return turns * block.k * (block.m * block.n + 16 * (block.m + block.n)) / 40e3


def rowwise_offers(
    region: Region, matrix: Matrix, reads_down: bool, schedule: Schedule, key: str
) -> Iterable[object]:
    columns = min(at_least(matrix.columns), 1024)
    return {"REDUCE": ["coop"], "WORK": ["t1"], "TILE": [Tile("", 1024 // columns, columns)]}.get(key, [""])


def rowwise_microseconds(region: Region, matrix: Matrix, reads_down: bool, schedule: Schedule) -> float:
    return region.graph.bytes / schedule.target.bytes_per_second * 1e6


def attention_offers(sizes: Sizes, schedule: Schedule, key: str) -> Iterable[object]:
    return {
        "REDUCE": ["", "g2k"],
        "WORK": ["t8x4"],
        "TILE@dd": [Tile("", 4, 16, max(sizes.depth, 1))],
        "TILE@pj": [Tile("", 4, max(ceil_div(sizes.width, 32), 1) * 8, 64)],
        "STAGE": ["d1/pack"],
    }[key]


def attention_microseconds(sizes: Sizes, block: AttentionBlock, schedule: Schedule) -> float:
    grid = block.grid(sizes)
    turns = ceil_div(grid.batches * grid.rows * grid.columns, schedule.target.units) * grid.steps
    return turns * block.rows * block.keys * (block.depth + block.width) / 40e3


def depthwise_offers(anchor: Tensor, schedule: Schedule, key: str) -> Iterable[object]:
    return ["t8x1"] if key == "WORK" else ["f4x16"]
