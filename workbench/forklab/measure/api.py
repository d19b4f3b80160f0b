"""The measuring calls that users make."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forklab import backends, env, targets
from forklab.backends.arrays import Layout
from forklab.backends.executor import Executor, Step
from forklab.errors import ForklabError, MeasureError
from forklab.graph import Graph, to_json
from forklab.knobs.pins import format_in_use
from forklab.measure.contestants import PEERS, peers_for
from forklab.measure.meter import Job, Meter
from forklab.measure.result import Measurement
from forklab.measure.rig import Entry, describe
from forklab.measure.timing import QUICK, Timing

if TYPE_CHECKING:
    from forklab.engines import Region
    from forklab.engines.code import Code
    from forklab.engines.plan import Plan

Where = Meter | int | str | None  # a meter of one's own, or the device for the shared one
DEFAULT = Timing()


def measure(
    plan: Plan,
    timing: Timing = DEFAULT,
    *,
    device: Where = None,
    seed: int | None = None,
    inputs: Sequence[Any] | None = None,
    timeout: float | None = None,
) -> Measurement:
    """Verify the plan on random inputs, or on `inputs`, and time it if it is right."""
    return compare([plan], (), timing, device=device, seed=seed, inputs=inputs, timeout=timeout)[0]


def verify(
    plan: Plan, *, device: Where = None, seed: int | None = None, inputs: Sequence[Any] | None = None
) -> Measurement:
    """Check every element against the float64 reference. The status is "verified", or a failure."""
    return compare([plan], (), None, device=device, seed=seed, inputs=inputs)[0]


def compare(
    plans: Plan | Sequence[Plan],
    peers: str | Sequence[str] | None = None,
    timing: Timing | None = DEFAULT,
    *,
    graph: Graph | None = None,
    target: str | targets.Target | None = None,
    device: Where = None,
    seed: int | None = None,
    inputs: Sequence[Any] | None = None,
    timeout: float | None = None,
) -> list[Measurement]:
    """Verify plans of one graph, then its peers, and time them on the same data in alternating samples.

    `peers` defaults to all that apply. `graph` and `target` are needed only where there is no plan.
    """
    plans = _plans(plans)
    graph, chip = _subject(plans, graph, target)
    names = peers_for(graph, chip) if peers is None else _listed(peers)
    if unknown := [name for name in names if name not in PEERS]:
        raise MeasureError(f"unknown peer {unknown[0]!r}; the peers are {', '.join(PEERS)}")
    if inputs is not None:
        pairs = zip(graph.inputs, graph.arguments(inputs), strict=True)
        inputs = [Layout.of(tensor).conform(array) for tensor, array in pairs]
    meter = meter_for(chip, device)
    rows = [*entries_of(plans), *map(Entry, names)]
    entries = [row for row in rows if isinstance(row, Entry)]
    job = Job(to_json(graph), chip, entries, timing, seed=seed, inputs=inputs, timeout=timeout)
    measured = iter(meter.run(job))
    return [next(measured) if isinstance(row, Entry) else row for row in rows]


def sweep(
    plans: Sequence[Plan], timing: Timing | None = QUICK, *, device: Where = None
) -> Iterator[Measurement]:
    """Build plans of one graph on all cores, then verify and time each in turn, for a first look."""
    plans = _plans(plans)
    if not plans:
        return
    graph, chip = _subject(plans, None, None)
    meter, text = meter_for(chip, device), to_json(graph)
    with ThreadPoolExecutor(1) as background:  # the reference is computed while the plans build
        ready = background.submit(meter.run, Job(text, chip, (), None))
        rows = entries_of(plans)
        ready.result()
    for row in rows:
        yield meter.run(Job(text, chip, [row], timing))[0] if isinstance(row, Entry) else row


def measure_kernels(plan: Plan, timing: Timing = QUICK, *, device: Where = None) -> list[Measurement]:
    """Each region of the plan alone, in launch order. With no overlap or warm inputs, the sum runs high."""
    meter = meter_for(_checked(plan).target, device)
    plan.build()
    results: dict[tuple[Code, ...], Measurement] = {}
    rows = []
    for piece in plan.partition.pieces:
        codes = tuple(each.code for each in plan.kernels if each.piece is piece)
        if codes not in results:
            entry = Entry("", executor_of(piece.region, plan.target, codes), gates=plan.gates)
            (results[codes],) = meter.run(Job(to_json(piece.region.graph), plan.target, [entry], timing))
        pins = {key: value for key, value in plan.pins.items() if key.startswith(f"{piece.name}:")}
        rows.append(replace(results[codes], name=piece.name, part=piece.name, pins=pins))
    return rows


def executor_of(region: Region, target: targets.Target, codes: Sequence[Code]) -> Executor:
    """One region's kernels, exactly as its plan has them, run as if the region were the whole graph."""
    slots = tuple(range(len(region.graph.inputs) + len(region.graph.outputs)))
    inputs, outputs = slots[: len(region.graph.inputs)], slots[len(region.graph.inputs) :]
    steps = [Step(each.source, each.binary, region.name, inputs, outputs) for each in codes]
    return Executor(region.graph, target, steps, outputs)


def meter_for(target: targets.Target, device: Where = None) -> Meter:
    """The meter that calls share for a device. Its worker lives until it is closed or Python exits."""
    if isinstance(device, Meter):
        return device
    return _shared_meter(backends.find_device(target, device).label, env.home())


@cache
def _shared_meter(label: str, home: Path) -> Meter:
    return Meter(label)


def _listed(some: Any) -> list[Any]:
    return list(some) if isinstance(some, Iterable) and not isinstance(some, str) else [some]


def _plans(plans: Plan | Sequence[Plan]) -> list[Plan]:
    return [_checked(each) for each in _listed(plans)]


def _checked(plan: Plan) -> Plan:
    if not hasattr(type(plan), "executor"):
        raise MeasureError(f"only a plan can be measured, not a {type(plan).__name__}: fl.compile makes one")
    return plan


def _subject(
    plans: Sequence[Plan], graph: Graph | None, target: str | targets.Target | None
) -> tuple[Graph, targets.Target]:
    if not plans:
        if graph is None:
            raise MeasureError("there is nothing to measure: give a plan, or a graph for the peers")
        return graph, backends.target_or_default(target)
    first = plans[0]
    if any(
        (each.graph.key, each.target.backend) != (first.graph.key, first.target.backend) for each in plans
    ):
        raise MeasureError("plans that are measured together must have one graph and one backend")
    return first.graph, first.target


def entries_of(plans: Sequence[Plan]) -> list[Entry | Measurement]:
    """Each plan built, or the row that says why it could not be."""

    def entry(plan: Plan) -> Entry | Measurement:
        name = "forklab" if len(plans) == 1 else format_in_use(plan.knobs)
        try:
            return Entry(name, plan.executor, plan.pins, tuple(plan.gates))
        except ForklabError as error:
            return Measurement(name, "failed", describe(error), pins=plan.pins)

    with ThreadPoolExecutor(targets.target("cpu").units) as pool:
        return list(pool.map(entry, plans))
