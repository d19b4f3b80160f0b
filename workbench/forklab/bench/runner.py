"""Runs problems: each solution is verified, then timed, by the same worker and timer as everything else."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec

from forklab import backends, targets
from forklab.backends.device import Device
from forklab.bench import columns
from forklab.bench.data import PATTERNS
from forklab.bench.flags import Options
from forklab.bench.problem import Problem
from forklab.bench.rig import Outcome, RigFor
from forklab.bench.solutions import Solution, asks_for_all, solutions
from forklab.engines import Plan
from forklab.errors import DeviceError
from forklab.graph import to_json
from forklab.knobs.pins import format_pins
from forklab.measure import Measurement, Timing
from forklab.measure.api import entries_of, meter_for
from forklab.measure.meter import Job
from forklab.measure.rig import Entry

MIB = 2**20


@dataclass(frozen=True)
class Result:
    index: int  # among the problem's solutions
    plan: Plan
    measurement: Measurement
    row: columns.Row

    @property
    def pins(self) -> str:
        """What `--pins` takes to run this solution again."""
        return format_pins(self.plan.knobs)


def timing_of(options: Options) -> Timing:
    shared = Timing(rotating=options.rotating * MIB, host_clock=not options.use_gpu_timer)
    if not options.adaptive:
        return replace(shared, iters=max(options.iters, 1), cold_iters=options.cold_iters)
    given = {name: value for name, value in vars(options).items() if name.startswith("adaptive_")}
    return replace(
        shared, **{name.removeprefix("adaptive_"): each for name, each in given.items() if each is not None}
    )


def results_of(problem: Problem, note: Callable[[str], None]) -> Iterator[Result]:
    """A result for each solution, as it is measured. What stops the whole problem raises a ForklabError."""
    options, timing = problem.options, timing_of(problem.options)
    if options.function_filter not in options.function:
        note(f"function_filter {options.function_filter!r} leaves out {options.function}")
        return
    target = backends.target_or_default(options.target or None)
    device = backends.find_device(target, options.device)
    require_memory(problem, device)
    note(f"on {device}; in PyTorch, {problem.in_pytorch}")
    for each in problem.notes + ("flush has no effect on the CPU",) * (options.flush and device.is_host):
        note(each)
    meter = meter_for(target, options.device)
    job = Job(to_json(problem.graph), target, (), timing, rig=RigFor(options))
    best_warm_up, count = math.inf, 0
    for count, (solution, entry) in enumerate(_built(solutions(problem, target)), 1):
        if isinstance(entry, Entry) and options.skip_slow_solution_ratio:
            trial = replace(timing, iters=max(options.cold_iters, 1), cold_iters=0)
            warm_up = meter.run(replace(job, entries=[entry], timing=trial))[0].median_us
            best_warm_up = min(best_warm_up, warm_up or math.inf)
            if warm_up and warm_up * options.skip_slow_solution_ratio > best_warm_up:
                note(f"skipped solution {count - 1}: {warm_up:g} us in warm-up, against {best_warm_up:g}")
                continue
        measured = meter.run(replace(job, entries=[entry]))[0] if isinstance(entry, Entry) else entry
        for each in measured.flags:
            note(each)
        if count == 1 and isinstance(measured, Outcome) and measured.errors and measured.errors.is_on_device:
            note("the reference was computed on the GPU, and the CPU columns hold its time")
        yield Result(
            count - 1, solution.plan, measured, columns.row_of(problem, solution, measured, device.target)
        )
    if asks_for_all(options) and 0 < options.max_solutions <= count:
        note(f"stopped at the tree's best {options.max_solutions} leaves; --max_solutions 0 times them all")


def _built(pending: Iterator[Solution]) -> Iterator[tuple[Solution, Entry | Measurement]]:
    """A few at a time, on all cores, and never while one is being timed."""
    while some := list(itertools.islice(pending, targets.target("cpu").units)):
        yield from zip(some, entries_of([each.plan for each in some]), strict=True)


def require_memory(problem: Problem, device: Device) -> None:
    """Refuses, before anything is allocated, what cannot fit together with its float64 reference."""
    data, reference = problem.bytes, 0
    if data <= device.memory_bytes:  # a larger one may be too large even to be a graph
        graph, sets = problem.graph, 2 if problem.options.initialization in PATTERNS else 1
        stored = [*graph.inputs, *graph.outputs]
        data = sets * sum(each.dtype.bytes_for(each.span) for each in stored)
        reference = 8 * (
            sets * sum(each.size for each in stored) + 4 * max(each.size for each in graph.nodes)
        )
    rotating = problem.options.rotating * MIB
    needs = {device: data + (rotating + data if rotating else 0)}
    where = device if find_spec("torch") else backends.find_device(targets.target("cpu"))
    needs[where] = needs.get(where, data) + reference
    for place, size in needs.items():
        if size > place.memory_bytes:
            raise DeviceError(
                f"too large for memory: it needs at least {size / 2**30:.1f} GiB with its reference, "
                f"and {place} has {place.memory_bytes / 2**30:.1f}"
            )
