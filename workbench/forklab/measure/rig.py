"""One graph's data on one device, and everything that is verified and timed against it."""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from forklab.backends.device import Device, Replay
from forklab.backends.executor import Executor
from forklab.errors import DeviceError
from forklab.graph import Graph, random_inputs
from forklab.measure import tolerance
from forklab.measure.buffers import Buffers
from forklab.measure.contestants import Contestant, PlanContestant, make_peer
from forklab.measure.oracle import Oracle, WrongResultError
from forklab.measure.probes import Evictor
from forklab.measure.result import Measurement
from forklab.measure.sharing import Watch, turn_on
from forklab.measure.timing import Run, Timing, alternate

# All ones is NaN in every float type. The second run, on other bytes, catches an unwritten element that
# happens to equal its poison, and a kernel that did not leave its zeroed workspace zero.
POISONS = (0xFF, 0x5A)
RECHECKS = 16

# Told which entry's code is about to run, or None when it is no entry's.
Heartbeat = Callable[[int | None], None]


@dataclass(frozen=True)
class Entry:
    """A plan, built and ready to cross to another process; or, with no executor, the peer of that name."""

    name: str
    executor: Executor | None = None
    pins: Mapping[str, Any] = field(default_factory=dict)
    gates: tuple[str, ...] = ()

    @property
    def is_peer(self) -> bool:
        return self.executor is None


class Rig:
    """Draws the inputs and computes the reference once, however many contestants follow.

    A subclass can bring its own data (`load`), see each result (`verify`), or add to the calls (`sampler`).
    """

    def __init__(
        self, graph: Graph, device: Device, seed: int | None = None, inputs: Sequence[Any] | None = None
    ) -> None:
        if graph.bytes > device.memory_bytes:
            raise DeviceError(
                f"the graph needs {graph.bytes >> 20} MiB, and {device} has {device.memory_bytes >> 20}"
            )
        self.graph, self.device = graph, device
        self.seed = secrets.randbits(32) if seed is None else seed
        self._blank = Measurement("", "", device=device.name, fill="given")
        if inputs is None:
            self._blank = replace(self._blank, fill="normal", seed=self.seed)
        self.buffers, self.oracle = self.load(inputs)
        self._peers: dict[str, Contestant | Exception] = {}

    def load(self, inputs: Sequence[Any] | None) -> tuple[Buffers, Oracle]:
        arrays = random_inputs(self.graph, self.seed) if inputs is None else inputs
        buffers = Buffers(self.graph, self.device, arrays)
        with turn_on(self.device):  # the reference may be computed there
            return buffers, Oracle(self.graph, arrays, buffers)

    @property
    def bytes(self) -> int:
        """About what it holds on the device: the buffers, and two float64 numbers for each result."""
        results = sum(each.size for each in self.graph.outputs)
        return self.buffers.count * self.buffers.copy_bytes + 16 * results

    def measure(
        self,
        entries: Sequence[Entry],
        timing: Timing | None,
        cutoff_us: float = math.inf,
        heartbeat: Heartbeat = lambda position: None,
    ) -> list[Measurement]:
        """Verify each entry, then time the right ones in alternation. With no `timing`, only verify."""
        results = [
            replace(self._blank, name=each.name, pins=each.pins, is_peer=each.is_peer) for each in entries
        ]
        for position, entry in enumerate(entries):
            if entry.is_peer and entry.name not in self._peers:
                heartbeat(position)
                try:
                    self._peers[entry.name] = make_peer(entry.name, self.graph, self.buffers)
                except Exception as failure:  # it becomes the peer's row below
                    self._peers[entry.name] = failure
        heartbeat(None)  # others may hold the device for long
        right: dict[int, Contestant] = {}
        with turn_on(self.device):
            for position, entry in enumerate(entries):
                heartbeat(position)
                try:
                    right[position], error = self.verify(entry)
                    results[position] = replace(results[position], status="verified", error=error)
                except WrongResultError as wrong:
                    results[position] = replace(results[position], status="wrong", reason=str(wrong))
                except Exception as failure:  # a peer can raise anything
                    self.device.synchronize()  # raises if the device has faulted, and then nothing can go on
                    results[position] = replace(results[position], status="failed", reason=describe(failure))
            if timing and right:
                heartbeat(None)
                for position, outcome in self._time(right, timing, cutoff_us, heartbeat).items():
                    heartbeat(position)
                    timed = self._unless_impossible(replace(results[position], **outcome))
                    results[position] = self._unless_racy(timed, right[position], entries[position].gates)
        return results

    def verify(self, entry: Entry) -> tuple[Contestant, float]:
        contestant: Contestant
        if entry.executor is not None:
            contestant, gates = PlanContestant(entry.executor, self.buffers), entry.gates
        elif isinstance(peer := self._peers[entry.name], Exception):
            raise peer
        else:
            contestant, gates = peer, (tolerance.PEER,)
        error = self._check(contestant, gates)
        if entry.is_peer:
            contestant.record(1)  # a peer that cannot be recorded should fail alone, not amid the others
        return contestant, error

    def _check(self, contestant: Contestant, gates: Sequence[str]) -> float:
        """Once cold and once warm, since a race may show only when loads are late, or early."""
        error = 0.0
        for poison in POISONS:
            self.buffers.poison_outputs(poison)
            if poison == POISONS[0] and not self.device.is_host:
                _evictor(self.device)()
            error = max(error, self.oracle.check(contestant.run(poison), gates))
        return error

    def _unless_racy(self, result: Measurement, contestant: Contestant, gates: Sequence[str]) -> Measurement:
        """A plan that has been timed at length is checked again: it may be about to be trusted."""
        if result.is_peer or result.is_brief:
            return result
        try:
            for _ in range(1 if self.device.is_host else RECHECKS):
                self._check(contestant, gates)
        except WrongResultError as wrong:
            return replace(result, status="wrong", reason=f"right at first, but later {wrong}", samples=())
        return result

    def _time(
        self, contestants: Mapping[int, Contestant], timing: Timing, cutoff_us: float, heartbeat: Heartbeat
    ) -> dict[int, dict[str, Any]]:
        cold = 4 * self.device.target.l2_bytes
        self.buffers.rotate_through(cold if timing.rotating is None else timing.rotating)
        watch = Watch(self.device)

        def timer_of(position: int) -> Callable[[int], float]:
            samplers: dict[int, Callable[[], float]] = {}

            def timer(calls: int) -> float:
                heartbeat(position)
                if calls not in samplers:
                    samplers.clear()
                    samplers[calls] = self.sampler(contestants[position], calls, timing)
                seconds = samplers[calls]()
                watch.look()
                return 1e3 * seconds

            return timer

        runs = {position: Run(timer_of(position), timing, cutoff_us) for position in contestants}
        alternate(list(runs.values()))
        watch.look(now=True)
        rotated = self.buffers.count * self.buffers.copy_bytes
        shared = {
            "timing": timing,
            "rotated_bytes": rotated,
            "clocks": watch.clocks(),
            "flags": watch.flags(),
        }
        return {
            position: {"status": run.status, "samples": tuple(run.samples), "batch": run.batch, **shared}
            for position, run in runs.items()
        }

    def sampler(self, contestant: Contestant, calls: int, timing: Timing) -> Callable[[], float]:
        """What gives the seconds that this many calls take."""
        return partial(self.sample, contestant.record(calls), timing)

    def sample(self, replay: Replay, timing: Timing) -> float:
        # A recording always visits the same copies, and a short one only a few, so rotation alone would leave
        # them cached from the last sample. The untimed work also hides the host's time to launch the replay.
        if not self.device.is_host:
            (replay if timing.rotating == 0 else _evictor(self.device))()
        if not timing.host_clock:
            return self.device.time(replay)
        self.device.synchronize()
        start = time.perf_counter()
        replay()
        self.device.synchronize()
        return time.perf_counter() - start

    def _unless_impossible(self, result: Measurement) -> Measurement:
        if result.timing is None or result.timing.rotating is not None or _may_skip_input(self.graph):
            return result
        # The last writes of a sample may still be in the cache when it ends.
        moved = self.graph.bytes - self.device.target.l2_bytes / result.batch
        least_us = 1e6 * moved / self.device.bytes_per_second
        if result.rank >= least_us or result.rotated_bytes < 2 * self.device.target.l2_bytes:
            return result
        reason = f"{result.rank:.2f} us is less than the {least_us:.2f} us that the memory allows"
        return replace(result, status="impossible", reason=reason, samples=())


@cache
def _evictor(device: Device) -> Evictor:
    return Evictor(device)


def _may_skip_input(graph: Graph) -> bool:
    """Whether a right kernel might leave part of an input unread."""
    return any(
        each.op == "slice"
        or each.attrs.get("fn") == "where"
        or (each.op == "conv2d" and max(each.attrs["stride"]) > 1)
        or (each.op == "attention" and len(each.inputs) > 3)
        or (each.op == "attention" and each.attrs["causal"] and each.inputs[1].shape[2] > each.shape[2])
        for each in graph.nodes
    )


def describe(failure: BaseException) -> str:
    return f"{type(failure).__name__}: {failure}".strip()[:2000]
