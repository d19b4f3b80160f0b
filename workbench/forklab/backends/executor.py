"""Runs a plan's kernels, in order, on NumPy arrays or torch tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forklab import backends
from forklab.backends.arrays import Layout, is_torch, to_torch_tensor
from forklab.backends.code import Binary, Source, TensorMap
from forklab.backends.device import Device, Kernel, Memory
from forklab.backends.workspace import Workspace
from forklab.graph import Graph, from_json, to_json
from forklab.targets import Target
from forklab.tile import Buffer

Caller = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Step:
    """One launch. A slot names a stored tensor; a graph's inputs have slots 0, 1, 2 and so on."""

    source: Source
    binary: Binary
    region: str  # the steps of one region share their scratch buffers
    inputs: tuple[int, ...]  # the slot of each of the region's inputs
    outputs: tuple[int, ...]

    @property
    def buffers(self) -> list[tuple[Hashable, Buffer]]:
        """Each argument's buffer, with its identity within the plan."""
        found: list[tuple[Hashable, Buffer]] = []
        for argument in self.source.arguments:
            buffer = argument.buffer if isinstance(argument, TensorMap) else argument
            if buffer.role in ("scratch", "zeroed"):
                found.append(((self.region, buffer.name), buffer))
            else:
                found.append(
                    ((self.outputs if buffer.role == "output" else self.inputs)[buffer.slot], buffer)
                )
        return found


class Executor:
    """Steps that compute a graph. `results` has the slot of each of the graph's outputs.

    Kernels find their memory in a table of addresses: the graph's inputs, then its outputs, then the
    buffers of the workspace.
    """

    def __init__(self, graph: Graph, target: Target, steps: Sequence[Step], results: Sequence[int]) -> None:
        self.graph, self.target, self.results = graph, target, tuple(results)
        self.steps = tuple(step for step in steps if step.source.launch.blocks)
        self.inputs = [Layout.of(each) for each in graph.inputs]
        self.outputs = [Layout.of(each) for each in graph.outputs]
        places: dict[Hashable, int] = {slot: slot for slot in range(len(self.inputs))}
        # Where each output is written. One that only reshapes an input or an earlier output is a view of it.
        self.homes = [places.setdefault(slot, at) for at, slot in enumerate(results, len(self.inputs))]
        uses = [(number, *use) for number, step in enumerate(self.steps) for use in step.buffers]
        self.workspace = Workspace(use for use in uses if use[1] not in places)
        for at, key in enumerate(self.workspace.offsets, len(self.inputs) + len(self.outputs)):
            places[key] = at
        self.places = [[places[key] for key, _ in step.buffers] for step in self.steps]
        self._callers: dict[object, Caller] = {}
        self.call: Callable[..., Any] = self  # the same, but quickest for the tensors of the last call

    def __call__(self, *given: Any) -> Any:
        """The graph's output, or a tuple of them, as the kind of array that came first."""
        arrays = given if len(given) == len(self.inputs) else self.graph.arguments(given)
        first = given[0] if given else arrays[0] if arrays else None
        place = getattr(first, "device", None)  # "cpu" for NumPy, and a torch.device for torch
        caller = self._callers.get(place) or self._callers.setdefault(place, self._caller(first))
        self.call = getattr(caller, "call", self)
        return caller(arrays)

    def _caller(self, first: Any) -> Caller:
        to_torch = is_torch(first)
        if to_torch and (first.device.type != "cpu" or self.target.backend == "cpu"):
            from forklab.backends.torch_caller import TorchCaller

            return TorchCaller(self, first.device)
        on_host = HostCaller(self)

        def call(arrays: Sequence[Any]) -> Any:
            outputs = tuple(map(to_torch_tensor, on_host(arrays)) if to_torch else on_host(arrays))
            return outputs[0] if len(outputs) == 1 else outputs

        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_data, (to_json(self.graph), self.target, self.steps, self.results)


def _from_data(graph: str, target: Target, steps: Sequence[Step], results: Sequence[int]) -> Executor:
    return Executor(from_json(graph), target, steps, results)


class Loaded:
    """An executor's kernels on one device. Launch inside `with device:`, from one thread at a time."""

    def __init__(self, executor: Executor, device: Device) -> None:
        self.device, self.workspace = device, executor.workspace
        self._places = executor.places
        self.kernels: list[Kernel] = []
        for step in executor.steps:
            source = step.source
            if not self.kernels:  # what ran before this call may still be writing its inputs
                source = replace(source, launch=replace(source.launch, dependent=False))
            self.kernels.append(device.load(source, step.binary))

    def new_workspace(self) -> Memory:
        memory = self.device.allocate(self.workspace.bytes)
        self.device.fill(memory.address, 0, self.workspace.zeroed_bytes)
        return memory

    def addresses_in(self, workspace: int) -> list[int]:
        """The last part of the table, for a workspace at this address."""
        return [workspace + offset for offset in self.workspace.offsets.values()]

    def launch(self, table: Sequence[int], stream: int) -> None:
        for kernel, places in zip(self.kernels, self._places, strict=True):
            kernel.launch(tuple([table[at] for at in places]), stream)


class HostCaller:
    """Calls on host arrays. The CPU works on them in place; a GPU gets copies, and the call waits for it."""

    def __init__(self, executor: Executor) -> None:
        self._inputs, self._outputs, self._homes = executor.inputs, executor.outputs, executor.homes
        self._device = backends.find_device(executor.target)
        self._loaded = Loaded(executor, self._device)
        self._workspace = self._loaded.new_workspace()
        self._buffers = self._loaded.addresses_in(self._workspace.address)
        self._lock = threading.Lock()

    def __call__(self, given: Sequence[Any]) -> list[Any]:
        arrays = [layout.conform(array) for layout, array in zip(self._inputs, given, strict=True)]
        layouts = [*self._inputs, *self._outputs]
        for layout, home in zip(self._outputs, self._homes, strict=True):
            is_view = home < len(arrays)
            arrays.append(layout.view(layouts[home].storage(arrays[home])) if is_view else layout.empty())
        with self._lock, self._device:
            if self._device.is_host:
                self._loaded.launch([array.ctypes.data for array in arrays] + self._buffers, 0)
            else:
                self._run_on_copies(
                    [each.storage(array) for each, array in zip(layouts, arrays, strict=True)]
                )
        return arrays[len(self._inputs) :]

    def _run_on_copies(self, storages: list[Any]) -> None:
        device, count = self._device, len(self._inputs)
        copies = [device.allocate(storage.size) for storage in storages]
        for copy, storage in zip(copies[:count], storages, strict=False):
            device.upload(copy.address, storage)
        self._loaded.launch([copy.address for copy in copies] + self._buffers, device.stream)
        device.synchronize()
        for home in set(self._homes).difference(range(count)):
            device.download(copies[home].address, storages[home])
