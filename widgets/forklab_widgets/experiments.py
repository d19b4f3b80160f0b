"""What the Explorer's buttons run. Each keeps its results as they come, and returns a last word."""

from __future__ import annotations

import itertools
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from forklab import targets
from forklab.engines import Fork, Plan, compile
from forklab.errors import ForklabError, KnobError
from forklab.graph import Graph, workload
from forklab.knobs import Choices, KnobValue
from forklab.knobs.knob import family, suggestion
from forklab.knobs.pins import qualify
from forklab.measure import Measurement, Meter, StoppedError, Timing, compare
from forklab.measure.api import entries_of
from forklab.report.bounds import Bound
from forklab.report.figures import duration
from forklab.tune.tuner import tune
from forklab_kernels.workloads import FORMS
from forklab_widgets.jobs import Job
from forklab_widgets.results import Results
from forklab_widgets.snippets import exact_pins, is_workload

# Long enough for a distribution, and short enough to answer a click.
BRIEF = Timing(warmup_time=10, sample_time=1, measure_time=50, max_measure_time=150, min_iters=10)
_WORTH_WARMING_US = 5_000  # a graph with a higher floor is not computed until someone asks for it
MOST_STEPS = 200  # of a sweep


def warm_up(meter: Meter, results: Results, root: Fork) -> None:
    graph, target = root.graph, root.target
    if Bound.of(graph, target).floor_us > _WORTH_WARMING_US:
        return
    with suppress(ForklabError):  # whatever is wrong, the first measurement will say so
        compare([], results.peers_to_time(graph, target), None, graph=graph, target=target, device=meter)
        root.compile().build()  # loads the toolchain


def time_plans(job: Job, results: Results, plans: Sequence[Plan], timing: Timing) -> list[Measurement]:
    """Plans of one graph, in alternation with its baselines. Returns the plans' rows, then the peers'."""
    peers = results.peers_to_time(plans[0].graph, plans[0].target)
    entries_of(plans)  # builds them, which Stop cannot interrupt
    job.check()
    measured = compare(plans, peers, timing, device=job.meter)
    results.add(plans, measured)
    return measured


def measure_leaf(job: Job, results: Results, plan: Plan, timing: Timing) -> str:
    job.step("Building, verifying and timing one leaf", 0.1)
    measured = time_plans(job, results, [plan], timing)[0]
    if not measured.samples:
        return f"This leaf has no time: {measured.status}."
    for position, part in enumerate(parts := parts_of(plan)):
        job.step(f"Timing kernel {position + 1} of {len(parts)} alone", 0.5 + position / len(parts) / 2)
        if results.find(part) is None:
            results.add([part], compare([part], (), timing, device=job.meter))
    return f"Verified and timed: {duration(measured.rank)}."


def parts_of(plan: Plan) -> list[Plan]:
    """Each distinct kernel as a plan of its own; none if the plan is a single region already."""
    if len(plan.partition.pieces) == 1:
        return []
    return [
        compile(each.schedules.region.graph, plan.target, each.leaf, environment=False)
        for each in plan.decisions
    ]


def measure_branch(job: Job, results: Results, branch: Fork, count: int, timing: Timing) -> str:
    job.step("Choosing leaves", 0.0)
    plans, done = itertools.islice(_unmeasured(job, results, branch), count), 0
    while batch := list(itertools.islice(plans, min(targets.target("cpu").units, 4))):
        job.step(f"Measuring {count} leaves: {done} done", done / count)
        time_plans(job, results, batch, timing)
        done += len(batch)
    return f"Measured {done} more leaves." if done else "Every leaf that builds here is measured already."


def _unmeasured(job: Job, results: Results, branch: Fork) -> Iterator[Plan]:
    """The policies' pick, then leaves at random, then whatever chance has missed."""
    known = results.of(branch.graph, branch.target)
    draw, seen = random.Random(len(known)), {frozenset(each.pins.items()) for each in known}
    for node in itertools.chain([branch], (branch.random_leaf(draw) for _ in range(200)), branch.leaves()):
        if job.stopping.is_set():
            return
        if frozenset(node.pins.items()) in seen:
            continue
        try:
            plan = node.compile()
        except KnobError as error:  # some rules only show when a kernel is lowered
            if node.is_leaf:
                refused = Measurement("forklab", "failed", str(error), pins=node.pins)
                results.show(node.graph, node.target, [refused])
                seen.add(frozenset(node.pins.items()))
            continue
        if (key := frozenset(plan.pins.items())) not in seen:
            seen.add(key)
            yield plan


def run_tuner(job: Job, results: Results, root: Fork, pins: Choices, seconds: float, timing: Timing) -> str:
    started, tried = time.monotonic(), itertools.count(1)

    def note(measured: Measurement) -> None:
        if not measured.part:
            results.show(root.graph, root.target, [measured])
        with suppress(StoppedError):  # the tuner has the same flag, and winds down by itself
            job.step(f"Tuning: {next(tried)} candidates", (time.monotonic() - started) / seconds)

    job.step("Tuning", 0.0)
    study = tune(
        root.graph,
        root.target,
        pins,
        seconds=seconds,
        devices=[job.meter],
        progress=False,
        on_result=note,
        stop=job.stopping,
    )
    job.step("Timing the winner beside the baselines", 1.0)
    winner = time_plans(job, results, [study.best], timing)[0]
    outcome = duration(winner.rank) if winner.samples else winner.status
    return f"Tuned: {len(study.measurements)} candidates in {study.seconds:.0f} s. The winner: {outcome}."


@dataclass
class Sweep:
    """One measurement of ours at each step, and the fastest baseline beside it."""

    title: str
    along: str
    steps: Sequence[KnobValue]
    ours: list[Measurement] = field(default_factory=list)
    baselines: list[Measurement | None] = field(default_factory=list)


def dimensions(graph: Graph) -> dict[str, re.Match[str]]:
    """Where each size stands in a workload's name, by the letter of its form: M, N and K for a gemm."""
    if not is_workload(graph):
        return {}
    form, _ = FORMS[graph.name.partition(".")[0]]
    # A dtype has digits too, so the sizes begin where the form does.
    beginning = re.search(re.sub("[A-Z]", "[0-9]+", form.partition("[")[0]), graph.name)
    assert beginning
    sizes = re.compile(r"\d+").finditer(graph.name, beginning.start())
    return dict(zip(re.findall("[A-Z]", form), sizes, strict=False))


def sweepable(plan: Plan) -> list[str]:
    """Sizes, then the knobs that the plan's engines fork on."""
    knobs = [
        key if len(plan.partition.pieces) == 1 else qualify(each.schedules.names[0], key)
        for each in plan.decisions
        for key in each.schedules.keys(str(each.leaf["ENGINE"]))
    ]
    return [*dimensions(plan.graph), *knobs]


def default_steps(plan: Plan, along: str) -> list[KnobValue]:
    """Sizes around the present one, with its odd neighbours; or the values offered with the rest held."""
    if match := dimensions(plan.graph).get(along):
        size = int(match[0])
        return sorted({size // 4, size // 2, size * 3 // 4, size - 1, size, size + 1, size * 3 // 2} - {0})
    kernel, _, key = along.rpartition(":")
    decision = next(each for each in plan.decisions if kernel in ("", *each.schedules.names))
    first = decision.schedules.names[0]
    others = {name: value for name, value in plan.pins.items() if name != qualify(first, key)}
    for schedules in plan.space.with_pins(others).partition({}).schedules:
        if first in schedules.names:
            return list(dict.fromkeys([*schedules.offered(key), decision.leaf[key]]))
    return []


def sweep_points(plan: Plan, along: str | Callable[[int], Graph]) -> Callable[[KnobValue], Plan]:
    """From a step to its plan. Every other knob keeps the value that it has in `plan`."""
    if not callable(along) and along not in sweepable(plan):
        raise KnobError(f"cannot sweep {along!r}; {suggestion(along, sweepable(plan))}")
    pins = exact_pins(plan)

    def point(step: KnobValue) -> Plan:
        if callable(along):
            return compile(along(int(step)), plan.target, pins, environment=False)
        if match := dimensions(plan.graph).get(along):
            resized = workload(f"{match.string[: match.start()]}{step}{match.string[match.end() :]}")
            return compile(resized, plan.target, pins, environment=False)
        value = plan.space.catalog.knobs[family(along.rpartition(":")[2])].parse(str(step))
        key = along if ":" in along else qualify(plan.partition.pieces[0].name, along)
        return compile(plan.graph, plan.target, plan.pins | {key: value}, environment=False)

    return point


def run_sweep(
    job: Job, results: Results, sweep: Sweep, point: Callable[[KnobValue], Plan], timing: Timing
) -> str:
    for position, step in enumerate(sweep.steps):
        job.step(f"Sweeping {sweep.along}: {step or repr(step)}", position / len(sweep.steps))
        try:
            plan = point(step)
        except ForklabError as error:
            ours, peers = Measurement(str(step), "failed", str(error)), []
        else:
            ours, *peers = time_plans(job, results, [plan], timing)
        sweep.baselines.append(
            min((each for each in peers if each.samples), key=lambda each: each.rank, default=None)
        )
        sweep.ours.append(ours)
    return f"Swept {sweep.along} over {len(sweep.steps)} values."
