"""Leaves to binaries, in a process for each core: lowering is Python, and a compiler can crash."""

from __future__ import annotations

import hashlib
import queue
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

from forklab.backends.executor import Executor
from forklab.engines import Region, registry
from forklab.engines.code import build_code
from forklab.engines.schedules import Leaf, Schedules
from forklab.errors import ForklabError
from forklab.graph import from_json, to_json
from forklab.measure.api import executor_of
from forklab.measure.rig import describe
from forklab.measure.worker import Worker, heartbeat
from forklab.targets import Target
from forklab.tune.store import source_digest

PATIENCE = 120.0  # seconds for one leaf


@dataclass(frozen=True)
class Built:
    executor: Executor | None
    source: str = ""  # the digest of its source
    binary: str = ""  # the digest of all that runs: leaves with the same need only one measurement
    reason: str = ""  # why there is no executor


class Builders:
    def __init__(self, count: int) -> None:
        self.count = count
        self._plugins = registry.snapshot()
        self._threads = ThreadPoolExecutor(count)
        self._workers = [Worker() for _ in range(count)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for position in range(count):
            self._idle.put(position)
        self._is_closed = False

    def submit(self, schedules: Schedules, leaf: Leaf) -> Future[Built]:
        region = schedules.region
        data = (region.name, to_json(region.graph), region.produced)
        return self._threads.submit(self._ask, data, schedules.target, schedules.pins | leaf)

    def _ask(self, *job: object) -> Built:
        position = self._idle.get()
        try:
            if not (self._workers[position].is_alive or self._is_closed):
                self._workers[position] = Worker()
            return self._workers[position].call(_build, self._plugins, *job)
        except ForklabError as error:
            return Built(None, reason=describe(error))
        finally:
            self._idle.put(position)

    def close(self) -> None:
        """Abandons what is being built."""
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()


@lru_cache(maxsize=64)
def _region(name: str, graph: str, produced: frozenset[int]) -> Region:
    return Region(name, from_json(graph), produced)


def _build(plugins: bytes, data: tuple[str, str, frozenset[int]], target: Target, leaf: Leaf) -> Built:
    heartbeat(None, PATIENCE)
    registry.restore(plugins)
    region = _region(*data)
    try:
        codes = build_code(registry.catalog(), region, target, tuple(sorted(leaf.items())))
        executor = executor_of(region, target, codes)
    except Exception as error:  # an engine's own fault is one leaf's failure too
        return Built(None, reason=describe(error))
    runs = [(each.binary.image, each.source.launch, each.source.arguments) for each in codes]
    binary = hashlib.sha256(repr(runs).encode()).hexdigest()
    return Built(executor, source_digest(each.source for each in codes), binary)
