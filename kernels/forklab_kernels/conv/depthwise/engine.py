"""The depthwise engine: the patches worth trying, and the rules of its knobs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from forklab.engines import Engine, Region
from forklab.graph import Tensor
from forklab.knobs import Choices, builtin
from forklab.knobs.schedule import Tile, Work
from forklab.targets import Target
from forklab.tile import Program
from forklab_kernels import cpu
from forklab_kernels.conv.depthwise import cost
from forklab_kernels.conv.depthwise.patch import SLIDE, Patch, slide_refusal
from forklab_kernels.conv.depthwise.program import depthwise
from forklab_kernels.conv.engines import declining
from forklab_kernels.formulas import Formulas
from forklab_kernels.schedule import Schedule, at_least, dependent_launches, even_parts, require, texts

MOST_HELD = 224  # in one thread
MOST_PRODUCTS = 16384  # a bound on the size of unrolled code
MOST_PRODUCTS_OFFERED = 2500


class DepthwiseEngine(Engine):
    name = "conv_depthwise"
    case = "depthwise"
    knobs = (SLIDE, builtin.WORK, builtin.TILE, builtin.PDL, builtin.APPROXIMATE)

    def caps(self, region: Region, target: Target) -> float | str:
        return declining(region, self.case) or 1.0

    def forks(self, region: Region, target: Target) -> Sequence[str]:
        can_slide = not slide_refusal(region.anchors[0], target)
        return [key for key in super().forks(region, target) if can_slide or key != SLIDE.name]

    def offers(self, region: Region, target: Target, key: str, chosen: Choices) -> Iterable[str]:
        schedule, (anchor,) = Schedule.of(target, chosen), region.anchors
        if key == "PDL":
            return dependent_launches(region, target)
        if key == SLIDE.name:
            return ("", "on")
        if not schedule.on_gpu:
            return texts(cpu.depthwise_offers(anchor, schedule, key))
        return texts(_works(anchor) if key == "WORK" else _tiles(anchor, schedule))

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule, (anchor,) = Schedule.of(target, chosen), region.anchors
        schedule.check_common()
        require(schedule.work.unit != "w", "this kernel has no dot, so it takes a grid of threads")
        patch, tile = Patch.of(anchor, schedule), schedule.tile
        if patch.slides:
            require(not (reason := slide_refusal(anchor, target)), reason)
        if schedule.has("TILE"):
            written = patch.products // (1 if schedule.on_gpu else max(tile.columns, 1))
            require(written <= MOST_PRODUCTS, f"a patch writes out {MOST_PRODUCTS} multiply-adds at most")
            require(tile.rows > 0 and not tile.instruction, "TILE is each thread's pixels by channels here")
            held = (tile.rows + math.prod(patch.taps) * (tile.steps > 1)) * (
                tile.columns if schedule.on_gpu else 1
            )
            require(held <= MOST_HELD, f"a thread keeps {MOST_HELD} sums and taps at most")

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float:
        schedule = Schedule.of(target, chosen)
        if schedule.on_gpu:
            return cost.microseconds(region, schedule)
        return cpu.depthwise_microseconds(region.anchors[0], schedule)

    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program]:
        schedule = Schedule.of(target, chosen)
        return [depthwise(Formulas(region, coarse=schedule.is_on("APPROXIMATE")), schedule)]


def _works(anchor: Tensor) -> Iterator[Work]:
    widest = min(at_least(anchor.shape[1]), 32)  # a warp's loads should fill whole sectors of the cache
    sides = (max(widest // 2, 1), widest) if anchor.strides[1] == 1 else (1, 2)
    return (Work("t", threads // side, side) for threads in (128, 256) for side in sides)


def _tiles(anchor: Tensor, schedule: Schedule) -> list[Tile]:
    (_, filters, height, width), slides = anchor.shape, schedule.is_on(SLIDE.name)
    runs = [each for each in (1, 2, 4, 8) if each == 1 or each * schedule.work.columns <= at_least(filters)]
    lengths = even_parts(width, (1, 2, 4, 7, 8, 10, 14))
    heights = even_parts(height, (4, 7, 10, 14, 20, 28, 64) if slides else (1, 2, 4, 6, 7, 8))
    tiles = (Tile("", length, run, steps) for length in lengths for run in runs for steps in heights)
    patches = (Patch(anchor, each, slides) for each in tiles)
    fitting = [
        each.tile for each in patches if each.registers <= 200 and each.products <= MOST_PRODUCTS_OFFERED
    ]
    return fitting if slides else [Tile("", 1, 1), *fitting]
