"""Copies of a graph's inputs and outputs on a device, for calls to rotate through."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from forklab.backends.arrays import Layout
from forklab.backends.device import ALIGNMENT, Device
from forklab.graph import Graph

MOST_COPIES = 4096


class Buffers:
    """Each copy holds the inputs, then the outputs. Every copy has the same input values."""

    def __init__(self, graph: Graph, device: Device, arrays: Sequence[Any]) -> None:
        self.device, self._inputs = device, len(graph.inputs)
        self.layouts = [Layout.of(each) for each in (*graph.inputs, *graph.outputs)]
        self._offsets = []
        self.copy_bytes = 0
        for layout in self.layouts:
            # A tensor that declares a poor alignment gets no better.
            start = self.copy_bytes + (layout.alignment if layout.alignment < 16 else 0)
            self._offsets.append(start)
            self.copy_bytes = -(-(start + max(layout.bytes, 1)) // ALIGNMENT) * ALIGNMENT
        self._blocks = [device.allocate(self.copy_bytes)]
        self._starts = [self._blocks[0].address]
        self._tensors: dict[int, list[Any]] = {}
        for layout, array, address in zip(self.layouts, arrays, self.addresses(0), strict=False):
            device.upload(address, layout.storage(layout.conform(array)))
        self.count = 1
        self._next = 0

    def rotate_through(self, size: int) -> None:
        """Use so many copies that `size` bytes of others come between two uses of one."""
        is_its_own_rotation = self.copy_bytes > 8 * size
        self.count = 1 if is_its_own_rotation else min(1 + -(-size // self.copy_bytes), MOST_COPIES)
        if (missing := self.count - len(self._starts)) > 0:
            block = self.device.allocate(missing * self.copy_bytes)
            self._blocks.append(block)
            self._starts += range(block.address, block.address + block.bytes, self.copy_bytes)
            for start in self._starts[-missing:]:
                self.device.copy(start, self._starts[0], self.copy_bytes)
            self.device.synchronize()

    def poison_outputs(self, byte: int) -> None:
        for layout, address in list(zip(self.layouts, self.addresses(0), strict=True))[self._inputs :]:
            self.device.fill(address, byte, layout.bytes)

    def next_copy(self) -> int:
        self._next = (self._next + 1) % self.count
        return self._next

    def addresses(self, copy: int) -> list[int]:
        return [self._starts[copy] + offset for offset in self._offsets]

    def arrays(self, copy: int) -> list[Any]:
        """NumPy views of one copy, which must be on the host."""
        pairs = zip(self.layouts, self.addresses(copy), strict=True)
        return [layout.view(_host_bytes(address, layout.bytes)) for layout, address in pairs]

    def tensors(self, copy: int) -> list[Any]:
        """Torch views of one copy."""
        if copy not in self._tensors:
            self._tensors[copy] = list(map(self.tensor, self.layouts, self.addresses(copy)))
        return self._tensors[copy]

    def torch_stream(self) -> Any:
        """The device's own stream. Once a few have been used, an H100 adds 0.35 us to every launch."""
        import torch

        return torch.cuda.ExternalStream(self.device.stream, self.device.index)  # type: ignore[no-untyped-call]

    def tensor(self, layout: Layout, address: int) -> Any:
        import torch

        size = layout.bytes or 8  # torch cannot reinterpret no bytes, and every tensor is given room
        if self.device.is_host:
            data = torch.from_numpy(_host_bytes(address, size))
        else:
            interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            holder = SimpleNamespace(__cuda_array_interface__=interface)
            data = torch.as_tensor(holder, device=f"cuda:{self.device.index}")
        return (
            data.view(getattr(torch, layout.dtype.long_name))
            .as_strided(layout.shape, layout.strides)
            .detach()
        )


def _host_bytes(address: int, size: int) -> Any:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
