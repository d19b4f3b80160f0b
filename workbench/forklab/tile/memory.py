"""A kernel's arguments, and strided views of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from forklab.dtypes import DType
from forklab.tile.index import Index, index

Role = Literal["input", "produced", "output", "scratch", "zeroed", "shared"]


@dataclass(frozen=True)
class Buffer:
    """A run of memory.

    - `input`, `produced` and `output` are the region's tensor at position `slot`. An earlier kernel of the
      plan writes a `produced` input.
    - `scratch` and `zeroed` are workspace, shared by name among one region's kernels. A `zeroed` buffer is
      zero before a call, and the kernels leave it so.
    - `shared` lies in the shared memory of a block or a cluster, and is no argument.
    """

    name: str
    role: Role
    slot: int
    dtype: DType
    size: int  # elements
    alignment: int = 16  # bytes

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_for(self.size)


@dataclass(frozen=True)
class Array:
    """A strided view of a buffer, in elements."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def workspace(name: str, role: Role, dtype: DType, shape: tuple[int, ...]) -> Array:
        strides = tuple(math.prod(shape[position + 1 :]) for position in range(len(shape)))
        return Array(Buffer(name, role, 0, dtype, math.prod(shape)), shape, strides)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def address(self, indices: tuple[Index, ...]) -> Index:
        return sum(
            (each * stride for each, stride in zip(indices, self.strides, strict=True)), index(self.offset)
        )

    def bounds(self, indices: tuple[Index, ...]) -> tuple[Index, ...]:
        """What must not be negative for `indices` to lie inside. What ranges already prove is left out."""
        pairs = zip(indices, self.shape, strict=True)
        return tuple(bound for each, size in pairs for bound in (each, size - 1 - each) if bound.low < 0)

    def __repr__(self) -> str:
        return self.buffer.name
