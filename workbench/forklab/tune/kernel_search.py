"""What a search knows of one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from forklab.engines.schedules import Leaf, Schedules
from forklab.graph import to_json
from forklab.knobs.knob import family
from forklab.knobs.pins import format_in_use
from forklab.measure import Measurement
from forklab.measure.rig import Entry
from forklab.tune.builders import Built
from forklab.tune.policies import agrees, as_part_of, is_current
from forklab.tune.store import Row
from forklab.tune.strategies import Identity, Strategy, identity


class KernelSearch:
    def __init__(self, schedules: Schedules, strategy: Strategy) -> None:
        self.schedules, self.strategy = schedules, strategy
        self.whole_graph = ""  # the key of the graph, if this kernel alone computes it
        self.graph = to_json(schedules.region.graph)
        self.results: dict[Identity, tuple[Leaf, Measurement]] = {}
        self.twins: dict[str, list[Leaf]] = {}  # the leaves that gave each binary
        self.is_used_up = False
        self.best_us = math.inf
        self.trials = 0

    def resume(self, rows: Sequence[Row]) -> None:
        """Take up earlier rows, unless the generated source has changed. Finalists are timed again anyway."""
        rows = [replace(row, knobs=as_part_of(self.schedules, row.knobs)) for row in rows]
        rows = [
            row for row in rows if agrees(self.schedules, row.knobs) and not self.schedules.problem(row.knobs)
        ]
        timed = [row for row in rows if row.measurement.samples]
        if timed and all(is_current(self.schedules, row.knobs, row.source) for row in timed[:2]):
            # Of a leaf's several rows the last stays: a brief one, as the new leaves' will be.
            for row in sorted(rows, key=lambda each: (each.measurement.is_brief, -each.measurement.rank)):
                self.learn(dict(row.knobs), row.measurement)

    def learn(self, leaf: Leaf, result: Measurement) -> None:
        self.results[identity(leaf)] = leaf, result
        self.best_us = min(self.best_us, result.rank)
        self.strategy.tell(leaf, result.rank)

    def best_leaves(self, count: int) -> list[Leaf]:
        """The fastest. Of twins, which share one measurement, only the first."""
        timed = {
            id(result): (leaf, result) for leaf, result in reversed(self.results.values()) if result.samples
        }
        return [leaf for leaf, _ in sorted(timed.values(), key=lambda each: each[1].rank)[:count]]

    def entry(self, leaf: Leaf, built: Built) -> Entry:
        knobs = self.schedules.catalog.knobs
        gates = [
            key for key, value in leaf.items() if (knob := knobs[family(key)]).gate and value != knob.default
        ]
        return Entry(format_in_use(leaf), built.executor, self.schedules.qualified(leaf), tuple(gates))
