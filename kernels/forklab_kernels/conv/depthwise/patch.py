"""One worker's share of a depthwise convolution, and what it takes to compute."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.dtypes import arithmetic_type
from forklab.graph import Tensor
from forklab.knobs import Knob
from forklab.knobs.schedule import Tile
from forklab.targets import Target
from forklab_kernels.schedule import Schedule

SLIDE = Knob("conv.SLIDE", "", "loop down a patch's rows instead of writing them all out", values=("", "on"))


@dataclass(frozen=True)
class Patch:
    """Under `TILE=f7x2/k4` it is 7 pixels on each of 4 image rows, by 2 channels."""

    anchor: Tensor
    tile: Tile
    slides: bool

    @staticmethod
    def of(anchor: Tensor, schedule: Schedule) -> Patch:
        return Patch(anchor, schedule.tile, schedule.is_on(SLIDE.name))

    @property
    def taps(self) -> tuple[int, int]:
        """The filter's rows and columns."""
        _, _, tall, wide = self.anchor.inputs[1].shape
        return tall, wide

    @property
    def meetings(self) -> list[tuple[int, int, int]]:
        """Each image row that it reads, with the rows of the patch and of the filter that meet on it."""
        stride, dilation = self.anchor.attrs["stride"][0], self.anchor.attrs["dilation"][0]
        lines, rows = range(self.tile.steps), range(self.taps[0])
        return sorted((line * stride + row * dilation, line, row) for line in lines for row in rows)

    @property
    def seen(self) -> int:
        """How many pixels of one image row it reads."""
        attrs, length, wide = self.anchor.attrs, self.tile.rows, self.taps[1]
        return int(
            min(length * wide, (length - 1) * attrs["stride"][1] + (wide - 1) * attrs["dilation"][1] + 1)
        )

    @property
    def products(self) -> int:
        """How many multiply-adds are written out."""
        tile, (tall, wide) = self.tile, self.taps
        rows = tall if self.slides else tile.steps * tall if tile.steps > 1 else 1
        return tile.rows * tile.columns * wide * rows

    @property
    def registers(self) -> int:
        tile, (tall, wide) = self.tile, self.taps
        open_rows = tall if self.slides else min(tile.steps, tall)
        held = (tile.rows + wide) * open_rows + (2 * self.seen if self.slides else self.seen // 2)
        return 20 + tile.columns * held * arithmetic_type(self.anchor.dtype).bits // 32


def slide_refusal(anchor: Tensor, target: Target) -> str:
    if target.backend == "cpu":
        return "SLIDE keeps rows of sums in a GPU thread's registers; the CPU has no such form"
    is_plain = anchor.attrs["stride"][0] == anchor.attrs["dilation"][0] == 1
    return "" if is_plain else "SLIDE needs a stride and a dilation of 1 down the image"
