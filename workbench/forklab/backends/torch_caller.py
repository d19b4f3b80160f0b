"""Calls on torch tensors where they are: no copy, no wait, and on torch's current stream.

This is the path whose host cost must stay under eager PyTorch's, so it allocates and finds the stream as
the code that torch.compile generates does.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from forklab import backends
from forklab.backends.arrays import Layout, is_torch
from forklab.backends.executor import Executor, Loaded
from forklab.errors import DeviceError
from forklab.graph.layout import same_layout
from forklab.graph.torch_export import torch_dtype

_native: Any = torch._C


class TorchCaller:
    def __init__(self, executor: Executor, place: torch.device) -> None:
        self._place, self._index = place, place.index
        self._on_gpu = executor.target.backend != "cpu"
        if place.type != ("cuda" if self._on_gpu else "cpu"):  # torch calls AMD's GPUs "cuda" too
            raise DeviceError(f"a plan for {executor.target.name} cannot take tensors on {place}")
        self._device = backends.find_device(executor.target, place.index)
        self._loaded = Loaded(executor, self._device)
        self._inputs = [
            (each.shape, each.strides, torch_dtype(each.dtype), each.alignment, each)
            for each in executor.inputs
        ]
        self._outputs = [
            (each.shape, each.strides, torch_dtype(each.dtype), home)
            for each, home in zip(executor.outputs, executor.homes, strict=True)
        ]
        self._allocate = getattr(_native._dynamo.guards, f"_empty_strided_{place.type}")
        self._bound = {id(array): array for array in executor.graph.bound.values()}
        self._moved: dict[int, torch.Tensor] = {}  # bound arrays that live elsewhere are brought over once
        self._workspaces: dict[int, tuple[torch.Tensor, list[int]]] = {}
        self._lock = threading.Lock()

    def __call__(self, given: Sequence[Any]) -> list[Any]:
        stream = 0
        if self._on_gpu:
            if _native._cuda_getDevice() != self._index:
                with torch.cuda.device(self._index):
                    return self(given)
            stream = _native._cuda_getCurrentRawStream(self._index)
        place, tensors, table = self._place, [], []
        for tensor, (shape, strides, dtype, alignment, layout) in zip(given, self._inputs):  # noqa: B905
            if not (
                getattr(tensor, "dtype", None) is dtype
                and tensor.shape == shape
                and tensor.stride() == strides
                and tensor.device == place
                and not (address := tensor.data_ptr()) % alignment
            ):
                tensor = self._conform(layout, tensor)
                address = tensor.data_ptr()
            tensors.append(tensor)
            table.append(address)
        for shape, strides, dtype, home in self._outputs:
            if home < len(tensors):
                tensor = tensors[home].as_strided(shape, strides)
            else:
                tensor = self._allocate(shape, strides, dtype)
            tensors.append(tensor)
            table.append(tensor.data_ptr())
        workspace = self._workspaces.get(stream) or self._new_workspace(stream)
        # The lock keeps one call's kernels together on their stream, so threads can share a workspace.
        with self._lock, self._device:
            self._loaded.launch(table + workspace[1], stream)
        return tensors[len(given) :]

    def _new_workspace(self, stream: int) -> tuple[torch.Tensor, list[int]]:
        plan = self._loaded.workspace
        memory = torch.empty(plan.bytes, dtype=torch.uint8, device=self._place)
        memory[: plan.zeroed_bytes].zero_()
        workspace = memory, self._loaded.addresses_in(memory.data_ptr())
        # What is made during a capture belongs to that graph, and is zeroed only when the graph is replayed.
        if not (self._on_gpu and torch.cuda.is_current_stream_capturing()):
            self._workspaces[stream] = workspace
        return workspace

    def _conform(self, layout: Layout, given: Any) -> torch.Tensor:
        layout.check(given)
        if is_torch(given) and given.device == self._place:
            tensor: torch.Tensor = given.detach()
            fits = same_layout(layout.shape, tensor.stride(), layout.strides)
            if fits and tensor.data_ptr() % layout.alignment == 0:
                return tensor
            if layout.overlaps:
                return self._upload(layout, tensor)
            return tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)
        if not self._on_gpu and not is_torch(given):
            return self._upload(layout, given)
        if id(given) not in self._bound:
            where = given.device if is_torch(given) else "the host"
            raise DeviceError(f"{layout.name} is on {where}, but the first argument is on {self._place}")
        if id(given) not in self._moved:
            self._moved[id(given)] = self._upload(layout, given)
        return self._moved[id(given)]

    def _upload(self, layout: Layout, given: Any) -> torch.Tensor:
        storage = torch.tensor(layout.storage(layout.conform(given)), device=self._place)
        return storage.view(torch_dtype(layout.dtype)).as_strided(layout.shape, layout.strides)
