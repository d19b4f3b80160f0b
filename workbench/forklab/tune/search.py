"""The first stage of tuning: every kernel of every way to cut the graph is searched alone, all at once."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial

from forklab import targets
from forklab.engines.partition import Site
from forklab.engines.schedules import Leaf, Schedules
from forklab.engines.space import Fusions, Partition, Space
from forklab.errors import ForklabError
from forklab.measure import Measurement
from forklab.measure.meter import Job
from forklab.tune.builders import Builders
from forklab.tune.fleet import Fleet
from forklab.tune.kernel_search import KernelSearch
from forklab.tune.pipeline import Pipeline
from forklab.tune.store import Row, Store

Cut = Sequence[KernelSearch]  # the distinct kernels of one partition

MOST_PARTITIONS = 64
LOOK_FIRST = 6  # results that a kernel gets before it is judged
GIVE_UP = 40  # failures after which, once the time is up, a kernel is taken to have no right leaf


def total_us(cut: Cut) -> float:
    return sum(len(each.schedules.names) * each.best_us for each in cut)


class Search:
    def __init__(self, cuts: Sequence[Cut], fleet: Fleet, workload: str = "") -> None:
        self.cuts, self._fleet, self._workload = cuts, fleet, workload
        self.kernels = list(dict.fromkeys(each for cut in cuts for each in cut))
        self.measurements: list[Measurement] = []
        self.resumed = 0

    @property
    def best_us(self) -> float:
        return min(map(total_us, self.cuts))

    def run(
        self, deadline: float, stop: threading.Event, resume: bool, on_result: Callable[[Measurement], object]
    ) -> None:
        """Until the deadline; and past it, however short the budget, until there is one whole plan."""
        fleet, store = self._fleet, Store()

        def is_over() -> bool:
            return time.monotonic() >= deadline and (self.best_us < math.inf or self._is_hopeless())

        def record(kernel: KernelSearch, leaf: Leaf, result: Measurement, source: str) -> None:
            row = Row(kernel.whole_graph, kernel.schedules.region.key, leaf, source, self._workload, result)
            store.add_rows(fleet.setting, [row])
            self.measurements.append(result)
            on_result(result)

        cores = targets.target("cpu").units - (fleet.target.backend != "cpu")  # one feeds the GPU
        with closing(Builders(max(1, min(cores, 32 * len(fleet))))) as builders:
            for _ in range(len(fleet)):
                threading.Thread(target=self._prepare_a_device, daemon=True).start()
            for kernel in self.kernels if resume else ():
                kernel.resume(store.best(fleet.setting, kernel=kernel.schedules.region.key, limit=5000))
                self.resumed += len(kernel.results)
            Pipeline(builders, fleet, self._neediest, record).run(is_over, stop)

    def _prepare_a_device(self) -> None:
        """A worker starts, and computes the references, while the first leaves build."""
        with suppress(ForklabError):  # the first real job meets the same error, and reports it
            for kernel in self.kernels[:8]:
                self._fleet.run(Job(kernel.graph, self._fleet.target, (), None))

    def _is_hopeless(self) -> bool:
        hopeless = {
            each for each in self.kernels if each.best_us == math.inf and len(each.results) >= GIVE_UP
        }
        return all(hopeless.intersection(cut) for cut in self.cuts)

    def _neediest(self) -> KernelSearch | None:
        """A kernel's share of the trials follows its share of the time, while its partition contends."""
        best = self.best_us
        weights = dict.fromkeys(self.kernels, 0.02)
        for cut in self.cuts:
            total = total_us(cut)
            for kernel in cut:
                if len(kernel.results) < LOOK_FIRST or best == kernel.best_us == math.inf:
                    weights[kernel] = max(weights[kernel], 1.0 if cut is self.cuts[0] else 0.4)
                elif total < math.inf:
                    weights[kernel] = max(weights[kernel], total_us([kernel]) / total * (best / total) ** 4)
        open_kernels = [each for each in self.kernels if not each.is_used_up]
        return min(open_kernels, key=lambda each: (each.trials + 1) / weights[each], default=None)


def partitions(space: Space) -> Iterator[Partition]:
    """The unmeasured rule's, then those that differ from it in one `FUSE` fork, in two, and so on."""

    def order(wishes: Fusions, met: dict[Hashable, list[str]], site: Site) -> list[str]:
        options, group = space.fusion_options(site), space.group(site)
        met[group] = [value for value, problem in options.items() if not problem]
        return sorted(options, key=lambda value: value != wishes.get(group))

    pending: deque[Fusions] = deque([{}])
    seen: set[frozenset[tuple[Hashable, str]]] = set()
    while pending and len(seen) < MOST_PARTITIONS:
        met: dict[Hashable, list[str]] = {}
        partition = space.partition({}, partial(order, pending.popleft(), met))
        if (key := frozenset(partition.fusions.items())) not in seen:
            seen.add(key)
            yield partition
            pending += [{**partition.fusions, group: value} for group in met for value in met[group]]


def cuts_of(space: Space, make: Callable[[Schedules], KernelSearch]) -> list[Cut]:
    """Partitions that have a kernel in common share its search."""
    kernels: dict[Schedules, KernelSearch] = {}
    cuts: list[Cut] = []
    for partition in partitions(space):
        kernels |= {each: make(each) for each in partition.schedules if each not in kernels}
        cuts.append([kernels[each] for each in partition.schedules])
        if len(partition.pieces) == 1:
            cuts[-1][0].whole_graph = space.graph.key
    return cuts
