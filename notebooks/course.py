"""What the lessons measure with. Where no device runs the target, it replays recordings and says so."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from forklab import backends, targets
from forklab.engines import compile
from forklab.errors import CompileError, KnobError
from forklab.graph import Graph, workload
from forklab.knobs import Choices
from forklab.knobs.builtin import SCHEDULE_KNOBS
from forklab.knobs.pins import as_choices, format_pins, parse_pins
from forklab.measure import Measurement, Timing, compare, peers_for
from forklab.report import displays, figures, recordings
from forklab.report.markup import joined, note, picture, table, tag
from forklab.report.recordings import Recordings, Take
from forklab.tune.tuner import tune

from .exercises import Feedback, check, judge

__all__ = ["GPU", "Race", "check", "judge", "only", "opcodes", "race", "search"]

_BEST = backends.default_target()
GPU = "sm_90" if _BEST.backend == "cpu" else _BEST.name  # the one here, or else the recorded one
TIMING = Timing(warmup_time=15, measure_time=80, max_measure_time=160)
_TUNER = "tuner"  # the request under which a search's candidates are recorded

recorder: Recordings | None = None  # while the course is being recorded, it gets all that is measured


def only(text: str) -> dict[str, str]:
    """These pins, with the other schedule knobs pinned to unused, so that nothing else helps."""
    unused = {knob.name: "" for knob in SCHEDULE_KNOBS if knob.name not in ("WORK", "TILE")}
    return unused | parse_pins(text)


@dataclass(frozen=True, repr=False)
class Race:
    """Measurements of one graph, by label."""

    graph: Graph
    target: targets.Target
    results: dict[str, Measurement]
    stale: Sequence[str] = ()  # labels that were recorded from other source than today's

    def __getitem__(self, label: str) -> Measurement:
        return self.results[label]

    @property
    def fastest(self) -> str | None:
        """The label of our fastest leaf; baselines do not count."""
        ours = [label for label, each in self.results.items() if each.samples and not each.is_peer]
        return min(ours, key=lambda label: self[label].rank, default=None)

    def speedup(self, label: str, over: str) -> float | None:
        """None unless both have a time."""
        times = [self.results[each].median_us if each in self.results else None for each in (label, over)]
        return times[1] / times[0] if times[0] and times[1] else None

    def _repr_html_(self) -> str:
        measured = list(self.results.values())
        best = self[self.fastest] if self.fastest else None
        origin = recordings.provenance(measured) or "Nothing was measured"
        stale = f"The source has changed since this was recorded: {', '.join(self.stale)}."
        flags = sorted({flag for each in measured for flag in each.flags} - {recordings.RECORDED})
        parts = [
            tag("p", tag("b", self.graph.name), " ", tag("span.fl-badge", origin)),
            picture(figures.distributions(self.results, highlight=best)),
            note(
                f"{self.fastest}: " if best else None,
                displays.verdict(self.graph, self.target, best, [each for each in measured if each.is_peer]),
            ),
            note(f"During the run: {', '.join(flags)}.") if flags else None,
            note(stale) if self.stale else None,
        ]
        return displays.framed(joined(parts))

    def __repr__(self) -> str:
        return "\n".join(repr(replace(each, name=label)) for label, each in self.results.items())


def race(
    name: str,
    leaves: Mapping[str, Choices | str],
    peers: Sequence[str] = ("eager",),
    *,
    target: str = GPU,
    timing: Timing = TIMING,
) -> Race:
    """Verify a workload's leaves, each given by its pins, and time them in alternation with the peers."""
    graph, chip = workload(name), targets.target(target)
    requests = {label: format_pins(dict(sorted(as_choices(pins).items()))) for label, pins in leaves.items()}
    if not backends.devices_for(chip):
        return _replay(graph, chip, requests, peers, timing)
    results, plans = {}, {}
    for label, request in requests.items():
        try:
            plans[label] = compile(graph, chip, request, environment=False)
        except KnobError as error:
            results[label] = Measurement(label, "illegal", str(error))
    present = [peer for peer in peers if peer in peers_for(graph, chip)]
    measured = compare(list(plans.values()), present, timing, graph=graph, target=chip)
    results |= zip([*plans, *present], measured, strict=True)
    if recorder and chip.backend != "cpu":
        rows = [(requests.get(each, each), plans.get(each), results[each]) for each in (*plans, *present)]
        recorder.add(graph, chip, rows)
    return Race(graph, chip, {label: results[label] for label in (*leaves, *present)})


def _replay(
    graph: Graph, chip: targets.Target, leaves: Mapping[str, str], peers: Sequence[str], timing: Timing
) -> Race:
    requests = {**leaves, **{peer: peer for peer in peers}}
    takes = [
        each for each in recordings.shipped().of(graph, chip) if each.measurement.timing in (timing, None)
    ]
    # Times that were taken together stay together.
    overlap = Counter(each.run for each in takes if each.request in requests.values())
    takes.sort(key=lambda each: -overlap[each.run])
    results, stale = {}, []
    for label, request in requests.items():
        take = next((each for each in takes if each.request == request), None)
        if take is None and label not in peers:  # other pins may have given the same leaf
            try:
                pins = compile(graph, chip, request, environment=False).pins
            except KnobError as error:
                results[label] = Measurement(label, "illegal", str(error))
                continue
            take = next((each for each in takes if each.measurement.pins == pins), None)
        if take is None:
            reason = f"this was not recorded, and no device here runs {chip}"
            results[label] = Measurement(label, "not recorded", reason)
            continue
        results[label] = take.measurement
        takes.append(takes.pop(takes.index(take)))  # a leaf that is entered twice has two takes
        if _is_stale(graph, chip, take):
            stale.append(label)
    return Race(graph, chip, results, stale)


def _is_stale(graph: Graph, chip: targets.Target, take: Take) -> bool:
    if not take.source:
        return False
    try:
        plan = compile(graph, chip, take.measurement.pins, environment=False)
    except KnobError:
        return True
    return recordings.digest(plan.kernels) != take.source


def search(name: str, seconds: float, *, target: str = GPU) -> list[Measurement]:
    """Each whole plan that a fresh `fl.tune` tried, in order. A recording keeps its own length."""
    graph, chip = workload(name), targets.target(target)
    if not backends.devices_for(chip):
        return [each.measurement for each in recordings.shipped().of(graph, chip) if each.request == _TUNER]
    study = tune(graph, chip, seconds=seconds, resume=False, progress=False)
    tried = [each for each in (*study.measurements, *study.finalists) if not each.part]
    if recorder and chip.backend != "cpu":
        recorder.add(graph, chip, [(_TUNER, None, each) for each in tried])
    return tried


def opcodes(name: str, leaves: Mapping[str, Choices | str], wanted: Sequence[str]) -> Feedback:
    """How often each of these instructions stands in each leaf's H100 listing; not how often it runs."""
    rows: list[Sequence[object]] = []
    origins = set()
    for label, pins in leaves.items():
        try:
            kernel = compile(workload(name), "sm_90", pins, environment=False).kernels[-1]
            text, origin = recordings.text_of(kernel, "asm")
        except (CompileError, KnobError) as error:
            cause = "Illegal" if isinstance(error, KnobError) else "Not recorded"
            rows.append((label, tag("span.fl-faint", f"{cause}. {error}")))
            continue
        counts = Counter(re.findall(r"\*/\s+(?:@!?\w+\s+)?(\w+)", text))
        rows.append((label, *(counts[each] for each in wanted)))
        origins.add(origin)
    return Feedback(joined([table(["leaf", *wanted], rows), note(origins)]))
