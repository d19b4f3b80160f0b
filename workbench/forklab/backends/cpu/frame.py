"""What one block of a kernel owns: the names in its source, and the tiles in its core's local memory."""

from __future__ import annotations

import keyword
import re
from collections.abc import Hashable

from forklab.backends.cpu import arithmetic, memory
from forklab.backends.cpu.elements import ELEMENTS
from forklab.dtypes import DType, arithmetic_type
from forklab.tile import Array, Axis, Buffer, Load, Read, Value, load
from forklab.tile.values import Variable, rewrite

CACHE_LINE = 64  # bytes
_RESERVED = {*keyword.kwlist, *arithmetic.FUNCTIONS, *memory.FUNCTIONS, *ELEMENTS}
_RESERVED |= {"arguments", "local", "range", "inf", "nan"}


class Frame:
    def __init__(self) -> None:
        self.local_bytes = 0
        self.offsets: dict[Buffer, int] = {}  # of the tiles, in bytes
        self.held: dict[Variable, Load] = {}
        self._names: dict[Hashable, str] = {}
        self._taken = set(_RESERVED)

    def fresh(self, hint: str) -> str:
        """An unused identifier. Whatever the hint holds, it cannot become code."""
        stem = re.sub(r"[^A-Za-z0-9_]|^[0-9_]|^$", "x", hint)
        name, count = stem, 1
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def name(self, owner: Hashable, hint: str) -> str:
        if owner not in self._names:
            self._names[owner] = self.fresh(hint)
        return self._names[owner]

    def allocate(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        """A row-major tile. Rows are padded so that neighbours do not compete for one set of the cache."""
        dtype = arithmetic_type(dtype)
        strides, size = [], 1
        for side in reversed(shape):
            size += CACHE_LINE * 8 // dtype.bits if dtype.bytes_for(size) % 1024 == 0 else 0
            strides.append(size)
            size *= side
        buffer = Buffer(name, "scratch", -1 - len(self.offsets), dtype, size)
        self.offsets[buffer] = self.local_bytes
        self.local_bytes += -(-buffer.bytes // CACHE_LINE) * CACHE_LINE
        return Array(buffer, shape, tuple(reversed(strides)))

    def place(self, variable: Variable, fastest: Axis | None = None) -> Load:
        """Where a variable lives. The first to ask decides which of its axes is contiguous."""
        if variable not in self.held:
            axes = sorted(variable.axes, key=lambda axis: axis is fastest)
            tile = self.allocate(variable.name, variable.dtype, tuple(axis.size for axis in axes))
            self.held[variable] = load(tile, *axes)
        return self.held[variable]

    def resolve(self, value: Value) -> Value:
        """The value with each variable replaced by a load from its place."""
        return rewrite(value, lambda leaf: self.place(leaf.variable) if isinstance(leaf, Read) else leaf)
