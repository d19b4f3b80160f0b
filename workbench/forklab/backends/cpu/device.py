"""The host's cores as a device. Launches are synchronous, and its memory is the process's own."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from functools import partial

import psutil

from forklab.backends.arrays import aligned_bytes
from forklab.backends.code import Binary, Source
from forklab.backends.cpu.cores import Kernel
from forklab.backends.cpu.host import host
from forklab.backends.device import Bytes, Device, Memory, Replay
from forklab.targets import target


class CpuDevice(Device):
    def __init__(self) -> None:
        self.target, self.index, self.uuid = target("cpu"), 0, "host"
        self.name = f"{host().model}, {self.target.units} cores, {host().lanes * 32}-bit vectors"
        self.memory_bytes = psutil.virtual_memory().total

    def allocate(self, size: int) -> Memory:
        owner = aligned_bytes(max(size, 1))  # NumPy does not keep the address of an empty slice
        return Memory(owner.ctypes.data, size, owner)

    def upload(self, address: int, data: Bytes) -> None:
        self.copy(address, data.ctypes.data, data.nbytes)

    def download(self, address: int, into: Bytes) -> None:
        self.copy(into.ctypes.data, address, into.nbytes)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def fill(self, address: int, byte: int, size: int) -> None:
        ctypes.memset(address, byte, size)

    def synchronize(self) -> None:
        pass

    def load(self, source: Source, binary: Binary) -> Kernel:
        return Kernel(source, binary)

    def capture(self, enqueue: Callable[[int], None]) -> Replay:
        return partial(enqueue, self.stream)

    def time(self, replay: Replay) -> float:
        start = time.perf_counter()
        replay()
        return time.perf_counter() - start
