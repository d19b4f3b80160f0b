"""Convolution as a matmul whose left side is gathered from the image: no patch matrix is ever stored."""

from __future__ import annotations

import math
from functools import cache

from forklab.graph import Tensor
from forklab.tile import Index, Load, Value, ceil_div, less, unravel, where
from forklab_kernels.formulas import Formulas, Indices, zero_outside
from forklab_kernels.matmul.product import Product, Span
from forklab_kernels.schedule import powers_of_two, require


def pixel_at(formulas: Formulas, anchor: Tensor, pixel: Indices, channel: Index, offsets: Indices) -> Value:
    """The image, so many rows and columns from where an output pixel's window starts. The padding is zero."""
    image, attrs = anchor.inputs[0], anchor.attrs
    moves = zip(pixel[1:], offsets, attrs["stride"], attrs["padding"][::2], strict=True)
    position = [each * stride + offset - before for each, offset, stride, before in moves]
    value = formulas.at(image, (pixel[0], channel, *position))
    for each, size in zip(position, image.shape[2:], strict=True):
        if not (isinstance(value, Load) and each in value.guards):
            value = where(less(-1, each), value, 0.0)
        value = zero_outside(value, each, size)
    return value


def biased_results(
    formulas: Formulas, anchor: Tensor, pixel: Indices, channel: Index, value: Value, mask: Indices = ()
) -> list[tuple[Load, Value]]:
    if len(anchor.inputs) > 2:
        value = value + formulas.at(anchor.inputs[2], (channel,))
    return formulas.results((pixel[0], channel, *pixel[1:]), {anchor: value}, mask)


@cache
def _best_box(pixels: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Images by height by width, of `size` pixels in all, that covers `pixels` in the fewest tiles."""
    sides = powers_of_two(1, min(size, 256))
    boxes = [
        (size // (height * width), height, width)
        for width in reversed(sides)
        for height in reversed(sides)
        if size % (height * width) == 0
    ]
    return min(boxes, key=lambda box: math.prod(map(ceil_div, pixels, box)))


@cache
def _tall_box(pixels: tuple[int, ...], size: int, halo: int) -> tuple[int, ...]:
    """The same, with whole groups of 8 pixels on each line, and the fewest pixels loaded with its halo."""
    sides = powers_of_two(1, 128)
    boxes = [
        (images, size // (images * width), width)
        for width in reversed(sides)
        for images in sides
        if images * width % 8 == size % (images * width) == 0 and halo < size // (images * width) <= 128
    ]
    require(bool(boxes), f"HALO needs a tile of more than {8 * halo} pixels, in groups of 8")
    return min(boxes, key=lambda box: math.prod(map(ceil_div, pixels, box)) * (2 + halo / box[1]))


class Convolution(Product):
    """Rows are output pixels, columns are filters, batches are groups, and the sum is taps by channels."""

    def __init__(self, formulas: Formulas, *, boxed: bool) -> None:
        super().__init__(formulas)
        (self.anchor,) = formulas.region.anchors
        attrs, (images, filters, height, width) = self.anchor.attrs, self.anchor.shape
        _, self.channels, *taps = self.anchor.inputs[1].shape
        self.pixels, self.taps, self.dtype = (images, height, width), tuple(taps), self.anchor.inputs[0].dtype
        self.batches = attrs["groups"]
        self.rows, self.columns = math.prod(self.pixels), filters // self.batches
        self.depth = math.prod(self.taps) * self.channels
        in_place = self.taps == (1, 1) and set(attrs["stride"]) == {1} and not any(attrs["padding"])
        self.boxed = boxed and not in_place and set(attrs["stride"]) == {1}
        # With enough channels a turn stays within one tap; with few, it runs through several.
        self.by_taps = self.channels >= 32 or self.taps == (1, 1)

    def row_tiles(self, size: int) -> int:
        return (
            math.prod(map(ceil_div, self.pixels, self._box(size))) if self.boxed else super().row_tiles(size)
        )

    def live_rows(self, size: int) -> int:
        return size if self.boxed else super().live_rows(size)

    def steps(self, size: int) -> int:
        return math.prod(self.taps) * ceil_div(self.channels, size) if self.by_taps else super().steps(size)

    def operands(self) -> dict[Tensor, int]:
        return dict.fromkeys(self.anchor.inputs[:2], 1)

    def _box(self, size: int) -> tuple[int, ...]:
        return _best_box(self.pixels, size)

    def _within(self, row: Index, box: tuple[int, ...]) -> Indices:
        return unravel(row, box)

    def _pixel(self, rows: Span) -> Indices:
        if not self.boxed:
            return unravel(rows.position, self.pixels)
        box = self._box(rows.size)
        corner = unravel(rows.tile, tuple(map(ceil_div, self.pixels, box)))
        return tuple(
            tile * side + offset
            for tile, side, offset in zip(corner, box, self._within(rows.offset, box), strict=True)
        )

    def _term(self, summed: Span) -> tuple[Index, Indices, Index, int]:
        """A term's channel and tap, then the index that may run past the sum's end, and that end."""
        if self.by_taps:
            *tap, part = unravel(summed.tile, (*self.taps, max(ceil_div(self.channels, summed.size), 1)))
            channel = part * summed.size + summed.offset
            return channel, tuple(tap), channel, self.channels
        *tap, channel = unravel(summed.position, (*self.taps, max(self.channels, 1)))
        return channel, tuple(tap), summed.position, self.depth

    def left(self, batch: Index, rows: Span, summed: Span) -> Value:
        channel, tap, position, end = self._term(summed)
        offsets = tuple(each * step for each, step in zip(tap, self.anchor.attrs["dilation"], strict=True))
        value = pixel_at(
            self.formulas, self.anchor, self._pixel(rows), batch * self.channels + channel, offsets
        )
        return zero_outside(value, position, end)

    def rights(self, batch: Index, columns: Span, summed: Span) -> list[Value]:
        channel, tap, position, end = self._term(summed)
        value = self.formulas.at(
            self.anchor.inputs[1], (batch * self.columns + columns.position, channel, *tap)
        )
        return [zero_outside(value, position, end)]

    def results(self, batch: Index, rows: Span, columns: Span, sums: list[Value]) -> list[tuple[Load, Value]]:
        own_group = (self.columns - 1 - columns.position,) if self.batches > 1 else ()
        channel = batch * self.columns + columns.position
        return biased_results(self.formulas, self.anchor, self._pixel(rows), channel, sums[0], own_group)


class HaloConvolution(Convolution):
    """A turn takes a whole column of taps. A tile's lines are outermost, so each tap's pixels are a window
    on one taller tile, which a ring then carries once."""

    def __init__(self, formulas: Formulas) -> None:
        super().__init__(formulas, boxed=True)
        self.lines = self.taps[0]

    def steps(self, size: int) -> int:
        return super().steps(size) // self.lines

    def reach(self, rows: int) -> int:
        return rows + (self.lines - 1) * rows // self._box(rows)[1]

    def _box(self, size: int) -> tuple[int, ...]:
        return _tall_box(self.pixels, size, self.lines - 1)

    def _within(self, row: Index, box: tuple[int, ...]) -> Indices:
        line, image, column = unravel(row, (box[1], box[0], box[2]))
        return image, line, column
