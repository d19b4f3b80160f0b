"""`Meter`: measures on one device, from a worker process, so that a bad kernel costs only its own row."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from forklab import backends
from forklab.backends.device import Device
from forklab.errors import DeviceError, MeasureError
from forklab.graph import Graph, from_json
from forklab.measure.result import Measurement
from forklab.measure.rig import Entry, Rig
from forklab.measure.timing import Timing
from forklab.measure.worker import Worker, WorkerLostError, heartbeat
from forklab.targets import Target

_PEER_PATIENCE = 900.0  # seconds: max-autotune compiles for minutes
_MOST_RIGS = 32


@dataclass(frozen=True)
class Job:
    """All that one measuring call needs, as data."""

    graph: str  # JSON
    target: Target
    entries: Sequence[Entry]
    timing: Timing | None  # None only verifies
    cutoff_us: float = math.inf  # what is clearly slower than this is dropped after a few samples
    seed: int | None = None
    inputs: Sequence[Any] | None = None
    timeout: float | None = None  # seconds for one call or sample of a plan
    rig: Callable[[Graph, Device, int | None, Sequence[Any] | None], Rig] = Rig  # equal ones share a rig

    def __post_init__(self) -> None:
        timing, seed, timeout = self.timing, self.seed, self.timeout
        if timing is not None and not isinstance(timing, Timing):
            raise MeasureError(f"timing must be a Timing, not {timing!r}")
        if seed is not None and not (isinstance(seed, int) and seed >= 0):
            raise MeasureError(f"a seed is a whole number that is not negative, not {seed!r}")
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout <= threading.TIMEOUT_MAX
        ):
            raise MeasureError(f"timeout must be a finite number of seconds above 0, not {timeout!r}")


class StoppedError(MeasureError):
    """`Meter.stop` ended the measurement."""


class Meter:
    """Its worker keeps each graph's data and reference, so the next plan for that graph is quick."""

    def __init__(self, device: int | str | None = None, *, isolated: bool = True) -> None:
        self.device, self._isolated = device, isolated
        self._worker: Worker | None = None
        self._stops = 0
        self._lock = threading.Lock()

    def run(self, job: Job) -> list[Measurement]:
        """A row for each entry. If one faults or hangs, that is its status, and the rest start again."""
        if not self._isolated:
            return _run(job, self.device)
        results: dict[int, Measurement] = {}
        stops = self._stops
        with self._lock:
            while True:
                left = [position for position in range(len(job.entries)) if position not in results]
                if stops != self._stops:
                    raise StoppedError("the measurement was stopped")
                if not left and job.entries:  # a job with no entries still prepares its rig
                    break
                if self._worker is None or not self._worker.is_alive:
                    self._worker = Worker()
                if stops != self._stops:  # while the worker was starting
                    self._worker.close()
                try:
                    rest = replace(job, entries=[job.entries[position] for position in left])
                    results.update(zip(left, self._worker.call(_run, rest, self.device), strict=True))
                    break
                except WorkerLostError as lost:
                    if lost.during is not None:
                        entry = rest.entries[lost.during]
                        results[left[lost.during]] = Measurement(
                            entry.name, lost.status, lost.reason, is_peer=entry.is_peer, pins=entry.pins
                        )
                    elif stops == self._stops:
                        raise DeviceError(f"could not prepare to measure: {lost}") from None
        return [results[position] for position in sorted(results)]

    def stop(self) -> None:
        """From any thread: end the worker. Calls in progress raise StoppedError; later ones start anew."""
        self._stops += 1
        if self._worker is not None:
            self._worker.close()

    close = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


_rigs: dict[tuple[object, ...], Rig] = {}


@lru_cache(maxsize=_MOST_RIGS)
def _key_of(graph: str) -> str:
    """A kernel that is a whole graph differs from it in names alone, so one reference serves both."""
    return from_json(graph).key


def _run(job: Job, wanted: int | str | None) -> list[Measurement]:
    device = backends.find_device(job.target, wanted)
    key = (_key_of(job.graph), device.label, job.seed, job.rig)
    rig = _rigs.pop(key, None) if job.inputs is None else None
    room = 2**29 if device.is_host else device.memory_bytes // 16  # for the rigs of other graphs
    while len(_rigs) >= _MOST_RIGS or sum(each.bytes for each in _rigs.values()) > room:
        del _rigs[next(iter(_rigs))]
    rig = rig or job.rig(from_json(job.graph), device, job.seed, job.inputs)
    patience = job.timeout or _patience(rig.graph, job.target, job.timing)

    def beat(position: int | None) -> None:
        if position is None:
            heartbeat(None, None)
        else:
            heartbeat(position, _PEER_PATIENCE if job.entries[position].is_peer else patience)

    results = rig.measure(job.entries, job.timing, job.cutoff_us, beat)
    if job.inputs is None and not any(each.status == "wrong" and not each.is_peer for each in results):
        _rigs[key] = rig  # a wrong kernel may have written over the inputs, and the next would be blamed
    return results


def _patience(graph: Graph, target: Target, timing: Timing | None) -> float:
    """Seconds after which a kernel has hung: some, and a thousand times what a plain one would take."""
    on_host = target.backend == "cpu"
    plain = graph.flops / target.plain_flops + graph.bytes / target.bytes_per_second
    plain *= 5 if on_host else 1  # the host's nominal rates are those of the fastest processors
    calls = max(timing.iters, timing.cold_iters, 1) if timing else 1
    sample = timing.sample_time / 1e3 if timing else 0
    return (30 if on_host else 10) + 1000 * (plain + 1e-6) * calls + 10 * sample
