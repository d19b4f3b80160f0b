"""The right answer for one set of inputs, and the check of a result against it."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from forklab.backends.arrays import Layout, aligned_bytes
from forklab.backends.device import Device, Memory
from forklab.graph import Graph, Tensor, reference
from forklab.measure import tolerance
from forklab.measure.buffers import Buffers
from forklab.measure.probes import Comparer

_LARGE = 1e8  # roughly, elements that NumPy would pass over: past this, importing torch pays for itself


class WrongResultError(Exception):
    """An output is not what the reference says. The message names the worst element."""


class Oracle:
    def __init__(self, graph: Graph, arrays: Sequence[Any], buffers: Buffers) -> None:
        self._graph, self._device = graph, buffers.device
        self.is_on_device = is_worth_the_device(graph, self._device)
        if self.is_on_device:
            self._answers = self._on_device(buffers)
        else:
            with np.errstate(all="ignore"):
                values = reference(graph, arrays)
                self._answers = [
                    self._place(self._flat(*pair, np)) for pair in zip(graph.outputs, values, strict=True)
                ]
        kinds = set() if self._device.is_host else {output.dtype for output in graph.outputs}
        self._comparers = {dtype: Comparer(self._device, dtype) for dtype in kinds}

    @staticmethod
    def _flat(output: Tensor, value: Any, xp: Any) -> Sequence[Any]:
        value = xp.asarray(value, dtype=xp.float64)
        return tolerance.expected_and_scale(output, value, xp) if output.size else (value, value)

    def _place(self, arrays: Sequence[Any]) -> list[Memory]:
        placed = [self._device.allocate(array.nbytes) for array in arrays]
        for memory, array in zip(placed, arrays, strict=True):
            self._device.upload(memory.address, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return placed

    def _on_device(self, buffers: Buffers) -> list[list[Memory]]:
        import torch

        from forklab.graph import torch_reference

        answers = []
        with torch.cuda.stream(buffers.torch_stream()):
            values = torch_reference(self._graph, buffers.tensors(0)[: len(self._graph.inputs)])
            for output, value in zip(self._graph.outputs, values, strict=True):
                tensors = [each.contiguous() for each in self._flat(output, value, torch)]
                answers.append([Memory(each.data_ptr(), each.nbytes, each) for each in tensors])
        self._device.synchronize()
        torch.cuda.empty_cache()
        return answers

    def check(self, addresses: Sequence[int], gates: Collection[str]) -> float:
        """The largest share of its tolerance that any element uses. Above 1 is a WrongResultError."""
        worst = 0.0
        for position, (output, address) in enumerate(zip(self._graph.outputs, addresses, strict=True)):
            if not output.size:
                continue
            relative = tolerance.relative_tolerance(output, gates)
            bounds = relative, tolerance.absolute_tolerance(output, relative)
            expected, scale = self._answers[position]
            share = math.inf
            if (comparer := self._comparers.get(output.dtype)) and output.span == output.size:
                share = comparer.worst((address, expected.address, scale.address), output.size, *bounds)
            if share > 1:  # the host has the last word, and can say where
                share = self._check_on_host(position, address, *bounds)
            worst = max(worst, share)
        return worst

    def expected(self, position: int) -> Any:
        """An output's reference, flat and in storage order: a torch tensor if the device computed it."""
        memory = self._answers[position][0]
        return (
            memory.owner if self.is_on_device else self._read(memory.address, memory.bytes // 8, np.float64)
        )

    def result(self, position: int, address: int) -> Any:
        """An output in the same order, on the host and without its gaps."""
        output = self._graph.outputs[position]
        stored = Layout.of(output).view(self._read(address, output.dtype.bytes_for(output.span), np.uint8))
        return stored.transpose(tolerance.storage_order(output)).astype(np.float64, order="C").reshape(-1)

    def _check_on_host(self, position: int, address: int, relative: float, absolute: float) -> float:
        output = self._graph.outputs[position]
        expected, scale = (
            self._read(each.address, output.size, np.float64) for each in self._answers[position]
        )
        with np.errstate(all="ignore"):
            got = self.result(position, address)
            shares = np.abs(got - expected) / (relative * scale + absolute)
        shares[(got == expected) | (np.isnan(got) & np.isnan(expected))] = 0
        shares[np.isnan(shares)] = np.inf
        at = int(shares.argmax())
        if shares[at] <= 1:
            return float(shares[at])
        order = tolerance.storage_order(output)
        stored = np.unravel_index(at, [output.shape[axis] for axis in order])
        index = [int(stored[order.index(axis)]) for axis in range(output.ndim)]
        raise WrongResultError(
            f"{int((shares > 1).sum())} of {output.size} elements of output {position} are wrong: {index} is "
            f"{got[at]:.6g}, not {expected[at]:.6g} +- {relative * scale[at] + absolute:.3g}"
        )

    def _read(self, address: int, count: int, dtype: Any) -> Any:
        data = aligned_bytes(count * np.dtype(dtype).itemsize)
        self._device.download(address, data)
        return data.view(dtype)


def is_worth_the_device(graph: Graph, device: Device) -> bool:
    work = graph.flops / 1000 + sum(each.size for each in graph.nodes)
    if device.is_host or not find_spec("torch") or work < (_LARGE / 20 if "torch" in sys.modules else _LARGE):
        return False
    import torch

    return torch.cuda.is_available()
