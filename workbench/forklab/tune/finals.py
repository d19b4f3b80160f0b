"""The second stage of tuning: whole plans, made of the best leaves, race on one device."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

from forklab.engines.plan import Plan, plan_of
from forklab.engines.schedules import Leaf
from forklab.engines.space import Space
from forklab.errors import MeasureError
from forklab.graph import to_json
from forklab.measure import Measurement, Timing
from forklab.measure.api import DEFAULT, entries_of
from forklab.measure.meter import Job
from forklab.measure.rig import Entry
from forklab.tune.fleet import Fleet
from forklab.tune.search import Cut, total_us
from forklab.tune.store import Row, Store

SEMIFINALISTS, FINALISTS = 10, 3
CONTENDING = 1.4  # kernels timed alone lose their overlap and their warm inputs, so a sum is only rough


def final_timing(seconds: float) -> Timing:
    """The standard timing, cut down only where it would take more than a quarter of the budget."""
    each = 50 * seconds  # milliseconds
    floor, ceiling = min(DEFAULT.measure_time, each), min(DEFAULT.max_measure_time, each)
    return Timing(warmup_time=floor / 10, measure_time=floor, max_measure_time=ceiling)


def finals_seconds(timing: Timing) -> float:
    """With the warm-ups, the semifinal and the making of the plans."""
    return (FINALISTS + 2.5) * timing.measure_time / 1e3


def contenders(space: Space, cuts: Sequence[Cut]) -> Iterator[Plan]:
    """Whole plans, the likeliest first."""
    ordered = sorted(cuts, key=total_us)[:4]
    close = [cut for cut in ordered if total_us(cut) <= CONTENDING * total_us(ordered[0])]
    # A cut's best variant is taken to be as promising as the third best of the cut before it.
    options = [
        (rank + 2 * at, pins) for at, cut in enumerate(close) for rank, pins in enumerate(_variants(cut))
    ]
    for _, pins in sorted(options, key=lambda each: each[0])[:SEMIFINALISTS]:
        plan = plan_of(space.with_pins(pins | space.globals), {}, ())
        assert pins.items() <= plan.pins.items(), "a pin fell back"
        yield plan


def _variants(cut: Cut) -> list[Leaf]:
    """Pins for each kernel's best leaf, then for each one's second best, and so on."""
    ranked = [each.best_leaves(SEMIFINALISTS) for each in cut]
    variants: list[Leaf] = []
    for rank in range(max(map(len, ranked), default=1)):
        # Starting early does nothing for a kernel that is timed alone, so only a whole plan can judge it:
        # as the cost model would have it, for every kernel, and for none.
        for starts in (("on", ""), ("on",), ("",)) if rank < 2 else (("on", ""),):
            pins: Leaf = {}
            for kernel, leaves in zip(cut, ranked, strict=True):
                schedules, leaf = kernel.schedules, leaves[min(rank, len(leaves) - 1)]
                options = [leaf | {"PDL": each} for each in starts if schedules.region.produced]
                legal = [
                    (schedules.estimate(each) or 0, each) for each in options if not schedules.problem(each)
                ]
                pins |= schedules.qualified(min(legal, key=itemgetter(0), default=(0, leaf))[1])
            if pins not in variants:
                variants.append(pins)
    return variants


def race(
    plans: Sequence[Plan], fleet: Fleet, timing: Timing, stop: threading.Event
) -> list[tuple[Plan, Measurement]]:
    """The finalists, fastest first, or none if stopped. Neither a lucky sample nor a faster card can win."""
    built = zip(plans, entries_of(plans), strict=True)
    field = [(plan, entry) for plan, entry in built if isinstance(entry, Entry)]
    brief = timing.measure_time / 12
    semifinal = Timing(warmup_time=3, measure_time=brief, max_measure_time=brief, min_iters=3)
    for each_round in (semifinal, timing) if len(field) > FINALISTS else (timing,):
        job = Job(to_json(plans[0].graph), fleet.target, [entry for _, entry in field], each_round)
        results = _unless_stopped(fleet, job, stop)
        if not results:
            return []
        ranked = sorted(zip(field, results, strict=True), key=lambda each: each[1].rank)
        Store().add_rows(fleet.setting, [Row.of(plan, result) for (plan, _), result in ranked])
        field = [contender for contender, _ in ranked[:FINALISTS]]
    if not ranked[0][1].ok:
        raise MeasureError(f"each kernel was right alone, but no whole plan is: {ranked[0][1]}")
    return [(plan, result) for (plan, _), result in ranked]


def _unless_stopped(fleet: Fleet, job: Job, stop: threading.Event) -> list[Measurement]:
    background = ThreadPoolExecutor(1)
    running = background.submit(fleet.run, job)
    background.shutdown(wait=False)
    while not running.done():
        if stop.wait(0.01):
            return []
    return running.result()
