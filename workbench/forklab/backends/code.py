"""What a backend makes of a tile program: source with its launch parameters, then a binary."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.dtypes import DType
from forklab.tile import Buffer


@dataclass(frozen=True)
class Launch:
    """A one-dimensional launch. On the CPU, the blocks are shared out among the cores."""

    blocks: int
    threads: int = 1
    shared_bytes: int = 0  # all dynamic
    cluster: int = 1
    # The kernel may start before the one ahead of it in its plan has ended; it waits where it must.
    dependent: bool = False

    def __str__(self) -> str:
        return f"{self.blocks} blocks of {self.threads} threads, {self.shared_bytes} bytes shared"


@dataclass(frozen=True)
class TensorMap:
    """A tiled TMA descriptor, passed by value. Dimensions run from the fastest; outside reads give zero."""

    name: str
    buffer: Buffer
    dtype: DType  # only its width matters
    byte_offset: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of every dimension but the first
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128


@dataclass(frozen=True)
class Source:
    """One kernel as text. A `Buffer` argument is a pointer."""

    name: str  # the entry point
    language: str  # "cuda", "hip" or "python"
    text: str
    arguments: tuple[Buffer | TensorMap, ...]
    launch: Launch
    relocatable: bool = False  # built for linking, not for loading


@dataclass(frozen=True)
class Binary:
    """A compiled kernel and what it needs of the chip. A count that the toolchain does not give is None."""

    image: bytes
    registers: int | None = None
    spilled_bytes: int | None = None
    log: str = ""
