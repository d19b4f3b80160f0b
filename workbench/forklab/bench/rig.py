"""The worker's rig, with a problem's data, D in place of C, the flush and the error columns."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from forklab.backends.device import Device, Replay
from forklab.bench.data import PATTERNS, Draw
from forklab.bench.flags import Options
from forklab.errors import MeasureError
from forklab.graph import Graph
from forklab.measure import Measurement, Timing
from forklab.measure.buffers import Buffers
from forklab.measure.contestants import Contestant, PlanContestant
from forklab.measure.oracle import Oracle, is_worth_the_device
from forklab.measure.probes import InstructionFlush
from forklab.measure.rig import Entry, Rig
from forklab.measure.sharing import turn_on
from forklab.measure.tolerance import storage_order

DECADES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
LONGEST_RECORDING = 4096  # calls; a longer loop replays it
_FLUSH_TRIES = 10


@dataclass(frozen=True)
class Errors:
    """How a result differs from the reference, in the original's terms. They decide nothing."""

    reference_us: float
    is_on_device: bool  # the reference
    norm: float
    tolerances: tuple[float, float] | None  # the first (atol, rtol) that every element passes


@dataclass(frozen=True, repr=False)
class Outcome(Measurement):
    errors: Errors | None = None


@dataclass(frozen=True)
class RigFor:
    """Crosses to the worker, and makes the rig there."""

    options: Options

    def __call__(self, graph: Graph, device: Device, seed: int | None, inputs: Sequence[Any] | None) -> Rig:
        return BenchRig(self.options, graph, device, seed)


class InPlaceBuffers(Buffers):
    """Each D lies where its C does. The room that D would have had keeps C's values for the next check."""

    def __init__(self, graph: Graph, device: Device, arrays: Sequence[Any], pairs: dict[int, int]) -> None:
        self._pairs = pairs  # the position of each D, and of its C
        super().__init__(graph, device, arrays)

    def addresses(self, copy: int) -> list[int]:
        own = super().addresses(copy)
        return [own[self._pairs.get(position, position)] for position in range(len(own))]

    def keep_inputs(self) -> None:
        own = super().addresses(0)
        for d, c in self._pairs.items():
            self.device.copy(own[d], own[c], self.layouts[c].bytes)

    def poison_outputs(self, byte: int) -> None:
        super().poison_outputs(byte)
        own = super().addresses(0)
        for d, c in self._pairs.items():
            self.device.copy(own[c], own[d], self.layouts[c].bytes)


class BenchRig(Rig):
    def __init__(self, options: Options, graph: Graph, device: Device, seed: int | None) -> None:
        self._options = options
        self._errors: dict[str, Errors] = {}
        super().__init__(graph, device, seed)
        random = replace(options, initialization="hpl")
        self._judge = BenchRig(random, graph, device, seed) if options.initialization in PATTERNS else None

    @property
    def bytes(self) -> int:
        return super().bytes + (self._judge.bytes if self._judge else 0)

    def load(self, inputs: Sequence[Any] | None) -> tuple[Buffers, Oracle]:
        graph, options = self.graph, self._options
        draws = [Draw(options, each, (self.seed, position)) for position, each in enumerate(graph.inputs)]
        is_large = is_worth_the_device(graph, self.device)
        arrays = [] if is_large else [each.on_host() for each in draws]
        pairs = _d_and_c(graph, len(options.m)) if options.c_equal_d else {}
        buffers = InPlaceBuffers(graph, self.device, arrays, pairs)
        with turn_on(self.device):
            if is_large:
                import torch

                for draw, address in zip(draws, buffers.addresses(0), strict=False):
                    draw.on_device(buffers, address)
                torch.cuda.synchronize(self.device.index)
            buffers.keep_inputs()
            start = time.perf_counter()
            oracle = Oracle(graph, arrays, buffers)
            self._reference_us = 1e6 * (time.perf_counter() - start)
        return buffers, oracle

    def measure(self, entries: Sequence[Entry], *arguments: Any, **settings: Any) -> list[Measurement]:
        self._errors.clear()
        results = super().measure(entries, *arguments, **settings)
        filled = [replace(each, fill=self._options.initialization) for each in results]
        return [Outcome(**vars(each), errors=self._errors.get(each.name)) for each in filled]

    def verify(self, entry: Entry) -> tuple[Contestant, float]:
        assert entry.executor is not None
        contestant = PlanContestant(entry.executor, self.buffers)
        self.buffers.poison_outputs(0xFF)
        if self._options.verify:  # first, so that a wrong result has them too
            self._errors[entry.name] = self._errors_at(contestant.run(0xFF))
        return contestant, Rig.verify(self._judge or self, entry)[1]

    def _errors_at(self, addresses: Sequence[int]) -> Errors:
        norm, needed = 0.0, [0.0] * len(DECADES)
        for position, (output, address) in enumerate(zip(self.graph.outputs, addresses, strict=True)):
            if not output.size:
                continue
            order = storage_order(output)
            if self.oracle.is_on_device:
                layout = self.buffers.layouts[len(self.graph.inputs) + position]
                got = self.buffers.tensor(layout, address).permute(order).double()
            else:
                got = self.oracle.result(position, address)
            shape = [output.shape[axis] for axis in order]
            batch_axis = order.index(0) if output.ndim == 3 else None
            expected = self.oracle.expected(position).reshape(shape)
            own_norm, own_needs = differences(got.reshape(shape), expected, batch_axis)
            norm, needed = norm + own_norm, list(map(max, needed, own_needs))
        passing = (
            (atol, rtol)
            for atol, least in zip(DECADES, needed, strict=True)
            for rtol in DECADES
            if rtol >= least
        )
        return Errors(self._reference_us, self.oracle.is_on_device, norm, next(passing, None))

    @cached_property
    def _flush(self) -> InstructionFlush:
        return InstructionFlush(self.device)

    def sampler(self, contestant: Contestant, calls: int, timing: Timing) -> Callable[[], float]:
        """As in the original, the flushes are timed alone too, and taken off."""
        if not self._options.flush or self.device.is_host:
            replay = _in_parts(contestant.record, calls)
            return lambda: self.sample(replay, timing)
        assert isinstance(contestant, PlanContestant)
        flush = self._flush

        def only_flushes(count: int) -> Replay:
            def enqueue(stream: int) -> None:
                for _ in range(count):
                    flush(stream)

            return self.device.capture(enqueue)

        both, alone = (
            _in_parts(lambda count: contestant.record(count, flush), calls),
            _in_parts(only_flushes, calls),
        )

        def seconds() -> float:
            for _ in range(_FLUSH_TRIES):
                if (difference := self.sample(both, timing) - self.sample(alone, timing)) > 0:
                    return difference
            raise MeasureError("the calls are too short to tell from the flush: time more of them")

        return seconds


def _d_and_c(graph: Graph, groups: int) -> dict[int, int]:
    """The position of each group's D, which is its first output, and of its C."""
    cs = [position for position, each in enumerate(graph.inputs) if each.name[0] == "C"]
    outputs_each = len(graph.outputs) // groups
    return {len(graph.inputs) + group * outputs_each: c for group, c in enumerate(cs)}


def _in_parts(record: Callable[[int], Replay], calls: int) -> Replay:
    whole, rest = divmod(calls, LONGEST_RECORDING)
    parts = [
        (record(size), times) for size, times in ((LONGEST_RECORDING, whole), (rest, 1)) if size and times
    ]

    def replay() -> None:
        for part, times in parts:
            for _ in range(times):
                part()

    return replay


def differences(got: Any, expected: Any, batch_axis: int | None = None) -> tuple[float, list[float]]:
    """The relative Frobenius error summed over batches, and the least rtol that passes with each atol."""
    with np.errstate(all="ignore"):
        gap, size = abs(got - expected), abs(expected)
        gap[got == expected] = 0  # equal infinities
        gap[gap != gap] = math.inf
        size[size == math.inf] = 0
        axes = tuple(axis for axis in range(gap.ndim) if axis != batch_axis)
        squares = [(each * each).sum(axes).reshape(-1).tolist() for each in (gap, size)]
        norm = sum(math.sqrt(error / (whole or 1)) for error, whole in zip(*squares, strict=True))
        size += 1e-300
        return norm, [float(((gap - atol) / size).max()) for atol in DECADES]
