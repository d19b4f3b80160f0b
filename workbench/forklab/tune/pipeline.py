"""Leaves on their way from a strategy, through a builder, to a device."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from forklab.engines.schedules import Leaf
from forklab.measure import Measurement, Timing
from forklab.measure.meter import Job
from forklab.tune.builders import Builders, Built
from forklab.tune.fleet import Fleet
from forklab.tune.kernel_search import KernelSearch
from forklab.tune.strategies import identity

SCREENING = Timing(warmup_time=1, sample_time=0.4, measure_time=4, max_measure_time=6, min_iters=3)
DROP = 1.25  # a leaf this much slower than its kernel's best gets only a few samples


@dataclass(frozen=True)
class _Trial:
    kernel: KernelSearch
    leaf: Leaf
    built: Built | None = None


class Pipeline:
    """Keeps the builders and the devices busy. On the CPU they take turns, since they share the cores."""

    def __init__(
        self,
        builders: Builders,
        fleet: Fleet,
        choose: Callable[[], KernelSearch | None],
        report: Callable[[KernelSearch, Leaf, Measurement, str], None],
    ) -> None:
        self._builders, self._fleet, self._choose, self._report = builders, fleet, choose, report
        self._takes_turns = fleet.target.backend == "cpu"
        self._threads = ThreadPoolExecutor(2 * len(fleet))
        self._building: dict[Future[Any], _Trial] = {}
        self._built: deque[_Trial] = deque()
        self._measuring: dict[Future[Any], _Trial] = {}

    def run(self, is_over: Callable[[], bool], stop: threading.Event) -> None:
        """When it is over, what a device has been given is still taken in: the finals would wait for it."""
        try:
            while not stop.is_set():
                if not is_over():
                    self._start_measuring()
                    self._start_building()
                elif not self._measuring:
                    return
                if not (self._building or self._measuring):
                    return
                done, _ = wait([*self._building, *self._measuring], 0.05, FIRST_COMPLETED)
                for future in done:
                    if future in self._building:
                        self._take_build(replace(self._building.pop(future), built=future.result()))
                    else:
                        self._take_result(self._measuring.pop(future), future.result()[0])
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _start_building(self) -> None:
        if self._takes_turns and (self._measuring or self._built or self._building):
            return
        # Few wait in line, because each was chosen without the results of those ahead of it.
        most = self._builders.count + (0 if self._takes_turns else 4)
        while len(self._building) < most and len(self._built) < most and (kernel := self._choose()):
            leaf = kernel.strategy.ask()
            if leaf is None:
                kernel.is_used_up = True
            else:
                kernel.trials += 1
                self._building[self._builders.submit(kernel.schedules, leaf)] = _Trial(kernel, leaf)

    def _start_measuring(self) -> None:
        if self._takes_turns and self._building:
            return
        while self._built and len(self._measuring) < 2 * len(self._fleet):
            trial = self._built.popleft()
            kernel = trial.kernel
            assert trial.built
            entries = [kernel.entry(trial.leaf, trial.built)]
            job = Job(kernel.graph, self._fleet.target, entries, SCREENING, DROP * kernel.best_us)
            self._measuring[self._threads.submit(self._fleet.run, job)] = trial

    def _take_build(self, trial: _Trial) -> None:
        kernel, built = trial.kernel, trial.built
        assert built
        if built.executor is None:
            entry = kernel.entry(trial.leaf, built)
            self._take_result(trial, Measurement(entry.name, "failed", built.reason, pins=entry.pins))
        elif built.binary not in kernel.twins:
            kernel.twins[built.binary] = [trial.leaf]
            self._built.append(trial)
        else:
            kernel.twins[built.binary].append(trial.leaf)
            if known := kernel.results.get(identity(kernel.twins[built.binary][0])):
                kernel.learn(trial.leaf, known[1])

    def _take_result(self, trial: _Trial, result: Measurement) -> None:
        kernel = trial.kernel
        assert trial.built
        part = "" if kernel.whole_graph else kernel.schedules.names[0]
        result = replace(result, part=part, device=self._fleet.setting.device)
        for leaf in kernel.twins.get(trial.built.binary, [trial.leaf]):
            kernel.learn(leaf, result)
        self._report(kernel, trial.leaf, result, trial.built.source)
