"""The original's tuning flags as pins, and its list of solutions as leaves of the fork tree."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from forklab import dtypes
from forklab.bench.flags import Options
from forklab.bench.problem import Problem
from forklab.engines import Plan, Schedules, compile, forks
from forklab.engines.schedules import Leaf
from forklab.errors import BenchError, ScheduleError
from forklab.knobs import Choices
from forklab.knobs.builtin import TF32, WORKSPACE_SIZE_LIMIT
from forklab.knobs.pins import parse_pins, qualify
from forklab.knobs.schedule import Raster, Reduce
from forklab.targets import Target


@dataclass(frozen=True)
class Solution:
    plan: Plan
    splitk: int
    wgm: int


def asks_for_all(options: Options) -> bool:
    if options.algo_method == "heuristic":
        return options.requested_solution < 0
    return options.algo_method == "all"


def _wanted_leaves(options: Options) -> int | None:
    """How many leaves to time for each --splitk and --wgm. None is the whole tree."""
    if asks_for_all(options):
        return options.max_solutions or None
    return 1 if options.algo_method == "index" else options.requested_solution


def solutions(problem: Problem, target: Target) -> Iterator[Solution]:
    """Our pick first. A pair of --splitk and --wgm that cannot be realised raises, as any pin does."""
    options = problem.options
    if 0 < options.sm_count_target < target.units:
        target = replace(target, units=options.sm_count_target)
    for splitk, wgm in itertools.product(options.splitk or (0,), options.wgm or (0,)):
        pick = compile(problem.graph, target, _pins(problem, target, splitk, wgm))
        plans: Iterator[Plan] = itertools.chain([pick], _others(pick))
        if options.streamk_tile_scheduling == "off":
            plans = _without_streamk(pick, plans)
        for plan in itertools.islice(plans, _wanted_leaves(options)):
            yield Solution(plan, splitk, wgm)


def products(schedules: tuple[Schedules, ...]) -> list[Schedules]:
    """The kernels that multiply, the largest first."""
    found = [
        each for each in schedules if any(node.op in ("linear", "matmul") for node in each.region.anchors)
    ]
    return sorted(found, key=lambda each: -each.region.graph.flops)


def _pins(problem: Problem, target: Target, splitk: int, wgm: int) -> Choices:
    options = problem.options
    pins: Leaf = dict(parse_pins(",".join(options.pins)))
    if options.workspace:
        pins.setdefault(WORKSPACE_SIZE_LIMIT.name, options.workspace)
    form = "streamk" if options.streamk_tile_scheduling == "on" else ""
    if not (splitk or wgm or form or options.compute_type == "xf32_r"):
        return pins
    for kernel in products(next(forks(problem.graph, target, pins).partitions()).schedules):
        # For each knob, the values that do what its flag asks, the one to prefer first.
        choices = {}
        if options.compute_type == "xf32_r" and kernel.region.anchors[0].inputs[0].dtype == dtypes.f32:
            choices[TF32.name] = ["on"]
        if form or wgm:
            choices["RASTER"] = [str(Raster(form, "m" * (wgm > 1), max(wgm, 1)))]
        if splitk:
            choices["REDUCE"] = [str(Reduce(blocks=splitk, combine=how)) for how in "cak"]
        chosen: Leaf = {}
        for key, values in choices.items():
            if kernel.pins.get(key, values[0]) not in values:
                raise BenchError(
                    f"{key} is pinned to {kernel.pins[key]!r}, and a flag asks for {values[0]!r}"
                )
            legal = (each for each in values if not kernel.problem(chosen | {key: each}))
            chosen[key] = next(legal, values[-1])
        pins |= {qualify(name, key): value for name in kernel.names for key, value in chosen.items()}
    return pins


def _others(pick: Plan) -> Iterator[Plan]:
    """The largest product's other leaves: those that the cost model ranked, then the rest of its tree."""
    for kernel in products(pick.schedules)[:1]:
        pins = pick.pins
        seen = {frozenset(pins.items())}
        for leaf in itertools.chain(kernel.ranked(), kernel.leaves()):
            changed = pins | kernel.qualified(leaf)
            if frozenset(changed.items()) not in seen:
                seen.add(frozenset(changed.items()))
                try:
                    kernel.build(leaf)
                except ScheduleError:  # a rule that only building can check
                    continue
                yield compile(pick.graph, pick.target, changed, environment=False)


def _without_streamk(pick: Plan, plans: Iterator[Plan]) -> Iterator[Plan]:
    """Where stream-K was chosen, the same kernel with whole tiles."""
    if any("streamk" in str(each.pins.get("RASTER")) for each in pick.schedules):
        raise BenchError("RASTER is pinned to stream-K, and streamk_tile_scheduling is off")
    for plan in plans:
        pins = plan.pins
        if not any("streamk" in str(value) for value in pins.values()):
            yield plan
        elif plan is pick:
            whole = {
                key: value.replace("streamk", "persistent")
                for key, value in pins.items()
                if isinstance(value, str)
            }
            yield compile(plan.graph, plan.target, pins | whole, environment=False)
