"""Tiles in shared memory. The swizzled form serves plain loads, ldmatrix, the copy engine and wgmma."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from forklab.dtypes import DType
from forklab.tile import Array, Buffer, Index, ceil_div, ravel
from forklab.tile.access import LINE_BITS, VECTOR_BITS

CHUNK_BYTES, LINE_BYTES = VECTOR_BITS // 8, LINE_BITS // 8


@dataclass(frozen=True, repr=False)
class SharedTile(Array):
    """Indexed by slot, then rows, then the contiguous side, which is cut into panels of `panel` elements.

    Within a panel, a row's 16-byte chunks are permuted by its number, so that eight rows at one column
    fall in different banks.
    """

    panel: int = 1
    rows: int = 1
    swizzle_bytes: int = 0

    def address(self, indices: tuple[Index, ...]) -> Index:
        slot, *outer, column = indices
        row, within = ravel(tuple(outer), self.shape[1:-1]), column % self.panel
        if self.swizzle_bytes:
            chunk = CHUNK_BYTES * 8 // self.dtype.bits
            key = row // (LINE_BYTES // self.swizzle_bytes) % (self.swizzle_bytes // CHUNK_BYTES)
            within = (within // chunk ^ key) * chunk + within % chunk
        return self.corner(slot, row, column // self.panel * self.panel) + within

    def corner(self, slot: Index, row: Index, column: Index) -> Index:
        """The address before swizzling, which is what hardware that swizzles for itself is given."""
        in_slot = (column // self.panel * self.rows + row) * self.panel + column % self.panel
        return slot * self.strides[0] + in_slot

    def bounds(self, indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return ()


def shared_tile(name: str, dtype: DType, shape: tuple[int, ...]) -> SharedTile:
    slots, *outer, columns = shape
    rows, row_bits = math.prod(outer), columns * dtype.bits
    swizzle = next((span for span in (128, 64, 32) if outer and row_bits % (span * 8) == 0), 0)
    panel = swizzle * 8 // dtype.bits if swizzle else columns
    rows = ceil_div(rows, 8) * 8 if swizzle else rows
    alignment = max(8 * swizzle, LINE_BYTES)
    slot_size = ceil_div(dtype.bytes_for(rows * columns), alignment) * alignment * 8 // dtype.bits
    buffer = Buffer(name, "shared", 0, dtype, slot_size * slots, alignment)
    return SharedTile(buffer, shape, (slot_size,), 0, panel, rows, swizzle)


def padded_tile(name: str, dtype: DType, shape: tuple[int, ...]) -> SharedTile:
    """For threads that read row after row: a gap parts the banks, and each row is a constant further on."""
    slots, rows, columns = shape
    panel = columns + CHUNK_BYTES * 8 // dtype.bits
    buffer = Buffer(name, "shared", 0, dtype, slots * rows * panel, CHUNK_BYTES)
    return SharedTile(buffer, shape, (rows * panel,), 0, panel, rows)


@dataclass
class SharedMemory:
    """A block's shared memory. What is needed only after the rings are done with lies on top of them."""

    rings: list[Buffer] = field(default_factory=list)
    overlay: list[Buffer] = field(default_factory=list)
    lasting: list[Buffer] = field(default_factory=list)

    def offsets(self) -> dict[Buffer, int]:
        found: dict[Buffer, int] = {}

        def place(buffers: list[Buffer], offset: int) -> int:
            for buffer in sorted(buffers, key=lambda each: -each.alignment):
                found[buffer] = ceil_div(offset, buffer.alignment) * buffer.alignment
                offset = found[buffer] + buffer.bytes
            return offset

        place(self.lasting, max(place(self.rings, 0), place(self.overlay, 0)))
        return found

    @property
    def bytes(self) -> int:
        return max((offset + buffer.bytes for buffer, offset in self.offsets().items()), default=0)
