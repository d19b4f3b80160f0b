"""What can be verified and timed: our plans, and the peers that they are compared with."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from forklab.backends.device import Device, Replay
from forklab.backends.executor import Executor, Loaded
from forklab.errors import MeasureError
from forklab.graph import Graph, fused_call, to_numpy, to_torch
from forklab.measure.buffers import Buffers
from forklab.measure.sharing import turn_on
from forklab.targets import Target

_SDPA_BACKENDS = {
    "sdpa-flash": "FLASH_ATTENTION",
    "sdpa-cudnn": "CUDNN_ATTENTION",
    "sdpa-efficient": "EFFICIENT_ATTENTION",
    "sdpa-math": "MATH",
}
_COMPILE_MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
PEERS = ("eager", *_SDPA_BACKENDS, "fused", *_COMPILE_MODES, "numpy")


def peers_for(graph: Graph, target: Target, *, compiled: bool = True) -> list[str]:
    """The peers that apply. Without `compiled`, the two that take seconds to build are left out."""
    has_torch = find_spec("torch") is not None
    if target.backend == "cpu":
        needs_erf = any(each.attrs.get("fn") in ("erf", "gelu") for each in graph.nodes)  # NumPy has none
        return ["numpy"] * (not needs_erf) + ["eager"] * has_torch
    if not has_torch:
        return []
    names = ["eager"]
    if any(each.op == "attention" for each in graph.nodes):
        names += _SDPA_BACKENDS
    if fused_call(graph):
        names.append("fused")
    return [*names, *_COMPILE_MODES] if compiled else names


class Contestant(Protocol):
    def run(self, poison: int) -> list[int]:
        """Call once on the first copy of the buffers, and wait. Gives the address of each output."""

    def record(self, calls: int) -> Replay:
        """That many calls, back to back, each on the next copy of the buffers."""


class PlanContestant:
    def __init__(self, executor: Executor, buffers: Buffers) -> None:
        self._buffers, self._device, self._homes = buffers, buffers.device, executor.homes
        self._loaded = Loaded(executor, self._device)
        self._workspace = self._loaded.new_workspace()
        self._rest = self._loaded.addresses_in(self._workspace.address)

    def run(self, poison: int) -> list[int]:
        zeroed = self._loaded.workspace.zeroed_bytes
        self._device.fill(self._workspace.address + zeroed, poison, self._workspace.bytes - zeroed)
        table = self._buffers.addresses(0) + self._rest
        with self._device:
            self._loaded.launch(table, self._device.stream)
        self._device.synchronize()
        return [table[home] for home in self._homes]

    def record(self, calls: int, before_each: Callable[[int], None] = lambda stream: None) -> Replay:
        def enqueue(stream: int) -> None:
            for _ in range(calls):
                before_each(stream)
                self._loaded.launch(self._buffers.addresses(self._buffers.next_copy()) + self._rest, stream)

        return self._device.capture(enqueue)


class NumpyPeer:
    def __init__(self, graph: Graph, buffers: Buffers) -> None:
        if not buffers.device.is_host:
            raise MeasureError("NumPy is a peer on the CPU only")
        self._function, self._buffers, self._inputs = to_numpy(graph), buffers, len(graph.inputs)

    def run(self, poison: int) -> list[int]:
        arrays = self._buffers.arrays(0)
        for output, result in zip(
            arrays[self._inputs :], self._function(*arrays[: self._inputs]), strict=True
        ):
            np.copyto(output, result, casting="unsafe")
        return self._buffers.addresses(0)[self._inputs :]

    def record(self, calls: int) -> Replay:
        copies = [self._buffers.arrays(copy)[: self._inputs] for copy in range(self._buffers.count)]

        def replay() -> None:
            for _ in range(calls):
                self._function(*copies[self._buffers.next_copy()])

        return replay


class TorchPeer:
    def __init__(self, name: str, graph: Graph, buffers: Buffers) -> None:
        import torch

        self._name, self._buffers, self._inputs = name, buffers, len(graph.inputs)
        self._function: Any = fused_call(graph) if name == "fused" else to_torch(graph)
        if self._function is None:
            raise MeasureError("the vendor has no fused call for this graph")
        device = buffers.device
        self._stream = None if device.is_host else buffers.torch_stream()
        if name in _COMPILE_MODES:
            # With fullgraph, what cannot be compiled fails instead of running eagerly under this name.
            mode = _COMPILE_MODES[name]
            self._function = torch.compile(self._function, mode=mode, fullgraph=True, dynamic=False)
            with _autotuning_in_turn(device):
                self.run(poison=0)

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """The peer at its fastest with no precision given up."""
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self._name in _SDPA_BACKENDS:
                stack.enter_context(sdpa_kernel(getattr(SDPBackend, _SDPA_BACKENDS[self._name])))
            if self._stream is not None:
                stack.enter_context(
                    torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
                )
                stack.enter_context(torch.cuda.device(self._stream.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def run(self, poison: int) -> list[int]:
        self._buffers.device.synchronize()
        tensors = self._buffers.tensors(0)
        with self._settings():
            results = self._function(*tensors[: self._inputs])
            for output, result in zip(tensors[self._inputs :], results, strict=True):
                output.copy_(result)
        if self._stream is not None:
            self._stream.synchronize()
        return self._buffers.addresses(0)[self._inputs :]

    def record(self, calls: int) -> Replay:
        import torch

        buffers = self._buffers
        copies = [buffers.tensors(copy)[: self._inputs] for copy in range(buffers.count)]
        # On a GPU, results stay alive for a whole rotation, so that new ones are written elsewhere.
        kept = 0 if self._stream is None else buffers.count - 1

        def enqueue() -> None:
            results: deque[Any] = deque(maxlen=kept)
            with self._settings():
                for _ in range(calls):
                    results.append(self._function(*copies[buffers.next_copy()]))

        if self._stream is None:
            return enqueue
        graph = torch.cuda.CUDAGraph()
        with self._settings(), torch.cuda.graph(graph, stream=self._stream):
            enqueue()

        def replay() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        replay()  # the first replay uploads the graph
        buffers.device.synchronize()
        return replay


@contextmanager
def _autotuning_in_turn(device: Device) -> Iterator[None]:
    """Inductor picks kernels by timing them. Amid other work it would pick slow ones, and flatter us."""
    from torch._inductor.runtime.benchmarking import benchmarker

    def benchmark_alone(*arguments: Any, **options: Any) -> Any:
        with turn_on(device):
            return type(benchmarker).benchmark_gpu(benchmarker, *arguments, **options)

    vars(benchmarker)["benchmark_gpu"] = benchmark_alone
    try:
        yield
    finally:
        del vars(benchmarker)["benchmark_gpu"]


def make_peer(name: str, graph: Graph, buffers: Buffers) -> Contestant:
    """Compiling can take minutes, so call this outside a turn on the device: it takes its own."""
    return NumpyPeer(graph, buffers) if name == "numpy" else TorchPeer(name, graph, buffers)
