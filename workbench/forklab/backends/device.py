"""What every device can do: hold memory, launch kernels, and time a batch of work."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from forklab.backends.code import Binary, Source
from forklab.targets import Target

Bytes = NDArray[np.uint8]
Replay = Callable[[], None]
ALIGNMENT = 256  # of every allocation


@dataclass(frozen=True, eq=False)
class Memory:
    """An allocation. It is released when the last reference to it goes."""

    address: int
    bytes: int
    owner: object = None  # whatever keeps the bytes alive


@dataclass(frozen=True)
class Reading:
    """What a card's management library says about it at one moment."""

    core_mhz: int
    memory_mhz: int
    throttled_by: tuple[str, ...] = ()


class Kernel(Protocol):
    """A loaded kernel. It is launched from one thread at a time, inside `with device:`."""

    def launch(self, addresses: tuple[int, ...], stream: int) -> None:
        """Start the kernel. There is an address for each argument; a tensor map gets its buffer's."""


class Device(ABC):
    """A GPU, or the host's cores. Its own work runs in order on `stream`. Failures raise DeviceError."""

    target: Target
    index: int  # among the devices of its backend
    name: str  # the model, such as "NVIDIA H100 80GB HBM3": measurements are filed under it
    uuid: str  # the same in every process, whichever devices it can see
    memory_bytes: int
    driver: str = ""  # the driver's version
    bytes_per_second: float = math.inf  # the most that its memory can move, where that is known
    stream: int = 0

    def __enter__(self) -> Self:
        """Make this the calling thread's device."""
        return self

    def __exit__(self, *failure: object) -> None:  # noqa: B027
        """Give the thread its previous device back."""

    def adopt(self) -> None:  # noqa: B027
        """Where PyTorch has this as the thread's device, let the thread launch without `with`."""

    def __repr__(self) -> str:
        return f"{self.label} ({self.name}, {self.target.name})"

    @property
    def label(self) -> str:
        """How users name the device: "cuda:0", "hip:1" or "cpu:0"."""
        return f"{self.target.backend}:{self.index}"

    @property
    def is_host(self) -> bool:
        """Whether addresses are the host's own, so that NumPy arrays need no copy."""
        return self.target.backend == "cpu"

    def runs(self, target: Target) -> bool:
        """Whether binaries built for a target of this device's backend load here."""
        return target.arch == self.target.arch

    def reading(self) -> Reading | None:
        return None

    def processes(self) -> list[int]:
        """The ids of the processes that use the device, where it can tell."""
        return []

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Uninitialised memory, aligned to ALIGNMENT. The size may be zero."""

    @abstractmethod
    def upload(self, address: int, data: Bytes) -> None:
        """Copy contiguous bytes from the host, and wait."""

    @abstractmethod
    def download(self, address: int, into: Bytes) -> None:
        """Copy bytes to a contiguous host array, and wait."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def fill(self, address: int, byte: int, size: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the device's work. A kernel's fault is raised here."""

    @abstractmethod
    def load(self, source: Source, binary: Binary) -> Kernel: ...

    @abstractmethod
    def capture(self, enqueue: Callable[[int], None]) -> Replay:
        """Record, without running them, the launches that `enqueue(stream)` makes. The result runs them."""

    @abstractmethod
    def time(self, replay: Replay) -> float:
        """The seconds from the start to the end of the work that `replay` puts on `stream`."""
