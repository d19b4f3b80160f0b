"""`tune`: search each kernel of each way to cut the graph, then race the best whole plans."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from tqdm.auto import tqdm

from forklab.engines.plan import Plan, plan_of
from forklab.engines.schedules import Schedules
from forklab.engines.selection import UNMEASURED_ORDER
from forklab.engines.space import Space
from forklab.errors import MeasureError
from forklab.graph import Graph
from forklab.knobs import Choices
from forklab.knobs.builtin import BENCHMARKING
from forklab.measure import Measurement, Meter
from forklab.targets import Target
from forklab.tune import finals
from forklab.tune.fleet import Fleet
from forklab.tune.kernel_search import KernelSearch
from forklab.tune.search import Search, cuts_of
from forklab.tune.store import Store
from forklab.tune.strategies import STRATEGIES, Guided
from forklab.tune.study import Study

BENCHMARKING_SECONDS = 3
Devices = Sequence[int | str | Meter] | int | str | Meter | None


def tune(
    graph: Graph,
    target: str | Target | None = None,
    pins: Choices | str | None = None,
    *,
    seconds: float = 10,
    strategy: str = "guided",
    devices: Devices = None,
    ray: str | None = None,
    seed: int = 0,
    resume: bool = True,
    progress: bool = True,
    on_result: Callable[[Measurement], object] = lambda result: None,
    stop: threading.Event | None = None,
) -> Study:
    """Search the graph's fork tree, under the pins, for about `seconds` in all.

    An interrupt, or setting `stop`, ends the search with the best so far. `devices` lists local devices;
    with `ray`, the address of a cluster, it is how many to take. Without `resume`, neither the store nor
    the goldens are read.
    """
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise MeasureError(f"seconds must be a number above 0, not {seconds!r}")
    if strategy not in STRATEGIES:
        raise MeasureError(f"unknown strategy {strategy!r}; the strategies are {', '.join(STRATEGIES)}")
    started, stop = time.monotonic(), stop or threading.Event()
    space = Space(graph, target, pins, environment=True)
    cuts = cuts_of(space, lambda each: KernelSearch(each, STRATEGIES[strategy](each, seed)))
    timing = finals.final_timing(seconds)
    total = seconds if seconds < math.inf else None
    with (
        closing(_fleet(space.target, devices, ray)) as fleet,
        tqdm(total=total, bar_format="{desc} {bar} {elapsed}", disable=None if progress else True) as bar,
    ):
        search = Search(cuts, fleet, graph.name)

        def show(result: Measurement) -> None:
            best = f", best {search.best_us:.2f} us" if search.best_us < math.inf else ""
            bar.set_description_str(f"{len(search.measurements)} candidates{best}", refresh=False)
            bar.update(min(time.monotonic() - started, seconds) - bar.n)
            on_result(result)

        finalists: list[tuple[Plan, Measurement]] = []
        search_seconds = math.nan
        try:
            search.run(started + seconds - finals.finals_seconds(timing), stop, resume, show)
            search_seconds = time.monotonic() - started
            if not stop.is_set():
                finalists = finals.race(_field(space, search, resume, seconds / 25), fleet, timing, stop)
                bar.update((total or bar.n) - bar.n)
        except KeyboardInterrupt:
            if search.best_us == math.inf:  # there is no best so far to return
                raise
        if finalists and all(pin.key == BENCHMARKING.name for pin in space.pins):
            Store().set_winner(fleet.setting, *finalists[0])
    for _, result in finalists:
        on_result(result)
    best, measurement = finalists[0] if finalists else _best_so_far(space, search)
    spent = time.monotonic() - started
    return Study(
        best=best,
        measurement=measurement,
        finalists=tuple(result for _, result in finalists),
        measurements=tuple(search.measurements),
        resumed=search.resumed,
        twins=sum(len(leaves) - 1 for each in search.kernels for leaves in each.twins.values()),
        seconds=spent,
        search_seconds=spent if math.isnan(search_seconds) else search_seconds,
    )


def tune_kernel(schedules: Schedules) -> None:
    """Measure some of one kernel's leaves into the store, for `global.benchmarking`."""
    with closing(Fleet.local(schedules.target, None)) as fleet:
        search = Search([[KernelSearch(schedules, Guided(schedules, seed=0))]], fleet)
        search.run(time.monotonic() + BENCHMARKING_SECONDS, threading.Event(), False, lambda result: None)


def _fleet(target: Target, devices: Devices, ray: str | None) -> Fleet:
    if ray is None:
        return Fleet.local(target, [devices] if isinstance(devices, int | str | Meter) else devices)
    if not (devices is None or (isinstance(devices, int) and devices > 0)):
        raise MeasureError(f"on a Ray cluster, devices is how many to take, not {devices!r}")
    from forklab.tune.ray_fleet import on_cluster

    return on_cluster(ray, target, devices)


def _field(space: Space, search: Search, with_incumbent: bool, seconds: float) -> list[Plan]:
    _require_a_plan(search)
    plans: list[Plan] = []
    deadline = time.monotonic() + seconds  # each plan is lowered again here, which for some is slow
    for plan in finals.contenders(space, search.cuts):
        plans.append(plan)
        if len(plans) >= finals.FINALISTS and time.monotonic() > deadline:
            break
    # The model's pick runs too, and what a compile picks today, so that a short search cannot make it worse.
    if BENCHMARKING.name not in space.globals:
        for policies in (UNMEASURED_ORDER, None) if with_incumbent else (UNMEASURED_ORDER,):
            incumbent = plan_of(space, {}, policies)
            if all(incumbent.pins != each.pins for each in plans):
                plans.append(incumbent)
    return plans


def _best_so_far(space: Space, search: Search) -> tuple[Plan, Measurement | None]:
    _require_a_plan(search)
    plan = next(finals.contenders(space, search.cuts))
    whole = (each for each in search.measurements if not each.part and each.pins == plan.pins)
    return plan, next(whole, None)


def _require_a_plan(search: Search) -> None:
    if search.best_us == math.inf:
        failures = [each for each in search.measurements if not each.ok]
        reason = f"{len(failures)} failed, first {failures[0]}" if failures else "it was stopped too soon"
        raise MeasureError(f"the search has no verified plan: {reason}")
