"""A GPU behind a driver API. CUDA's and HIP's are alike enough to share everything here."""

from __future__ import annotations

import ctypes
import threading
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any

from forklab.backends.device import Bytes, Device, Memory, Replay

_NON_BLOCKING = 1  # a stream that does not wait for the default stream


class ArgumentBlock:
    """A kernel's `void **` parameter list, built once. Entry i points at `values[i]` unless redirected."""

    def __init__(self, count: int) -> None:
        self.values: Any = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self.values)
        self.entries = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self.address = ctypes.addressof(self.entries)


class DriverDevice(Device):
    """Calls are named as CUDA names them, without the `cu`. `__enter__` must nest."""

    relaxed_capture: Any  # the driver's constant for the relaxed stream capture mode

    def __init__(self) -> None:
        self._garbage: deque[tuple[str, Any]] = deque()
        self._lock = threading.RLock()

    @abstractmethod
    def call(self, name: str, *arguments: Any) -> Any:
        """Call the driver inside `with self:`. Return its result, if it has one, or raise DeviceError."""

    def release_with(self, owner: object, name: str, handle: Any) -> None:
        """Have the call `name` release `handle` some time after `owner` is collected.

        Not at once: the collector may run in the middle of somebody's stream capture, which that would end.
        """
        weakref.finalize(owner, self._garbage.append, (name, handle))

    @cached_property
    def stream(self) -> int:  # type: ignore[override]
        return int(self.call("StreamCreate", _NON_BLOCKING))

    @cached_property
    def _capture_stream(self) -> int:
        return int(self.call("StreamCreate", _NON_BLOCKING))

    @cached_property
    def _events(self) -> tuple[Any, Any]:
        return self.call("EventCreate", 0), self.call("EventCreate", 0)

    def allocate(self, size: int) -> Memory:
        self.collect_garbage()
        memory = Memory(int(self.call("MemAlloc", max(size, 1))), size)
        self.release_with(memory, "MemFree", memory.address)
        return memory

    def collect_garbage(self) -> None:
        with self._lock:
            if self._garbage:
                self.call("CtxSynchronize")
            while self._garbage:
                self.call(*self._garbage.popleft())

    def upload(self, address: int, data: Bytes) -> None:
        if data.size:
            self.call("MemcpyHtoDAsync", address, data.ctypes.data, data.size, self.stream)
        self.synchronize()

    def download(self, address: int, into: Bytes) -> None:
        if into.size:
            self.call("MemcpyDtoHAsync", into.ctypes.data, address, into.size, self.stream)
        self.synchronize()

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self.call("MemcpyDtoDAsync", destination, source, size, self.stream)

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            self.call("MemsetD8Async", address, byte, size, self.stream)

    def synchronize(self) -> None:
        self.call("StreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[int], None]) -> Replay:
        with self._lock, self:
            self.call("StreamBeginCapture", self._capture_stream, self.relaxed_capture)
            try:
                enqueue(self._capture_stream)
            finally:
                graph = self.call("StreamEndCapture", self._capture_stream)
            executable = self.call("GraphInstantiate", graph, 0)
            self.call("GraphDestroy", graph)
            self.call("GraphUpload", executable, self.stream)  # else the first replay would pay for it

        def replay() -> None:
            self.call("GraphLaunch", executable, self.stream)

        self.release_with(replay, "GraphExecDestroy", executable)
        return replay

    def time(self, replay: Replay) -> float:
        with self._lock:
            start, end = self._events
            self.call("EventRecord", start, self.stream)
            replay()
            self.call("EventRecord", end, self.stream)
            self.call("EventSynchronize", end)
            return float(self.call("EventElapsedTime", start, end)) / 1e3
