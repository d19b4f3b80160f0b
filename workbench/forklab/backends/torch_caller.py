"""Calls on torch tensors where they are: no copy, no wait, and on torch's current stream.

This is the path whose host cost must stay under eager PyTorch's, so it is generated for each plan, and
allocates and finds the stream as the code that torch.compile generates does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from forklab import backends
from forklab.backends.arrays import Layout, is_torch
from forklab.backends.executor import Executor, Loaded
from forklab.errors import DeviceError
from forklab.graph.layout import dense_strides, same_layout
from forklab.graph.torch_export import torch_dtype

_native: Any = torch._C


# One plan's call, with its loops written out. What it does not expect goes the long way round.
_CALL = """
def call(*given):
    try:
        [{inputs}] = given
        is_expected = {expected}
    except (ValueError, AttributeError, RuntimeError):  # too few, not dense tensors, or a thread's first call
        is_expected = False
    if not is_expected:
        return otherwise(*given)
    stream = {stream}
    {allocations}
    [{buffers}] = workspaces.get(stream) or new_workspace(stream)
    with lock:  # keeps one call's kernels together on their stream, so threads can share a workspace
        {launches}
    return {outputs}
"""


def _stride_test(layout: Layout) -> str:
    """`is_contiguous` is the quicker, and does not mind the strides of sides of 1."""
    is_plain = layout.strides == dense_strides(layout.shape)
    return "is_contiguous()" if is_plain else f"stride() == {layout.strides}"


class TorchCaller:
    """`call` takes tensors that are exactly as the kernels expect; `__call__` first makes them so."""

    def __init__(self, executor: Executor, place: torch.device) -> None:
        self._place, self._inputs = place, executor.inputs
        self._on_gpu = executor.target.backend != "cpu"
        if place.type != ("cuda" if self._on_gpu else "cpu"):  # torch calls AMD's GPUs "cuda" too
            raise DeviceError(f"a plan for {executor.target.name} cannot take tensors on {place}")
        self._device = backends.find_device(executor.target, place.index)
        self._loaded = Loaded(executor, self._device)
        self._bound = {id(array): array for array in executor.graph.bound.values()}
        self._moved: dict[int, torch.Tensor] = {}  # bound arrays that live elsewhere are brought over once
        self._workspaces: dict[int, list[Any]] = {}
        self._thread = threading.local()
        names = {
            "thread": self._thread,
            "native": _native,
            "allocate": getattr(_native._dynamo.guards, f"_empty_strided_{place.type}"),
            "workspaces": self._workspaces,
            "new_workspace": self._new_workspace,
            "lock": threading.Lock(),
            "otherwise": executor,
            **{
                f"type{at}": torch_dtype(each.dtype)
                for at, each in enumerate(self._inputs + executor.outputs)
            },
            **{f"launch{at}": each.launch for at, each in enumerate(self._loaded.kernels)},
        }
        exec(self._source(executor), names)  # only numbers are written into it
        self.call: Callable[..., Any] = names["call"]

    def __call__(self, given: Sequence[Any]) -> Any:
        if self._on_gpu and _native._cuda_getDevice() != self._place.index:
            with torch.cuda.device(self._place):
                return self(given)
        self._device.adopt()
        self._thread.is_ready = True
        return self.call(*map(self._conform, self._inputs, given))

    def _source(self, executor: Executor) -> str:
        """Tensor `t2` and its address `a2` are named by their place in the executor's table."""
        count, index = len(executor.inputs), self._place.index
        has_choice = self._on_gpu and torch.cuda.device_count() > 1
        on_device = f"t{{0}}.is_{self._place.type}" + f" and t{{0}}.get_device() == {index}" * has_choice
        expected = ["thread.is_ready"] + [
            f"t{at}.dtype is type{at} and t{at}.shape == {each.shape} "
            f"and t{at}.{_stride_test(each)} and {on_device.format(at)} "
            f"and not t{at}.is_neg() and not (a{at} := t{at}.data_ptr()) % {each.alignment}"
            for at, each in enumerate(executor.inputs)
        ]
        allocations = []
        for at, (each, home) in enumerate(zip(executor.outputs, executor.homes, strict=True), count):
            form = f"{each.shape}, {each.strides}"
            made = f"t{home}.as_strided({form})" if home < at else f"allocate({form}, type{at})"
            allocations += [f"t{at} = {made}", f"a{at} = t{at}.data_ptr()"]
        end = count + len(executor.outputs)
        launches = [
            f"launch{number}(({''.join(f'a{at}, ' for at in places)}), stream)"
            for number, places in enumerate(executor.places)
        ]
        return _CALL.format(
            inputs=", ".join(f"t{at}" for at in range(count)),
            expected=" and ".join(expected + [f"native._cuda_getDevice() == {index}"] * has_choice),
            stream=f"native._cuda_getCurrentRawStream({index})" if self._on_gpu else 0,
            allocations="; ".join(allocations),
            buffers=", ".join(f"a{at}" for at in range(end, end + len(executor.workspace.offsets) + 1)),
            launches="; ".join(launches) or "pass",
            outputs=", ".join(f"t{at}" for at in range(count, end)),
        )

    def _new_workspace(self, stream: int) -> list[Any]:
        """The addresses of its buffers, then the tensor that holds them."""
        plan = self._loaded.workspace
        memory = torch.empty(plan.bytes, dtype=torch.uint8, device=self._place)
        memory[: plan.zeroed_bytes].zero_()
        workspace = [*self._loaded.addresses_in(memory.data_ptr()), memory]
        # What is made during a capture belongs to that graph, and is zeroed only when the graph is replayed.
        if not (self._on_gpu and torch.cuda.is_current_stream_capturing()):
            self._workspaces[stream] = workspace
        return workspace

    def _conform(self, layout: Layout, given: Any) -> torch.Tensor:
        layout.check(given)
        if is_torch(given) and given.device == self._place:
            tensor: torch.Tensor = given.resolve_neg()  # a view can leave its sign out of its memory
            if not tensor.data_ptr() % layout.alignment:
                if tensor.stride() == layout.strides:
                    return tensor
                if same_layout(layout.shape, tensor.stride(), layout.strides):
                    return tensor.as_strided(layout.shape, layout.strides)
            tensor = tensor.detach()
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
