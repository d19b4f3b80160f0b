"""Whether a later report's rows are as fast as an earlier one's."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from forklab.errors import ReportError
from forklab.report.data import Outcome, Report, Row

TOLERANCE = 0.05
REGRESSIONS = ("slower", "failed", "missing")
# Student's t for a 95% interval, from 2 degrees of freedom up. The last errs on the wide side for all beyond.
_STUDENT_T = (4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


@dataclass
class Verdict:
    name: str
    verdict: str  # reproduced, faster, slower, inconclusive, not comparable, failed or missing
    before_us: float | None = None
    after_us: float | None = None
    baseline: str = ""  # the peer that both times are divided by
    change: float | None = None  # later over earlier: above 1 is slower
    interval: tuple[float, float] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def change_text(self) -> str:
        if self.change is None:
            return ""
        bounds = (
            " ({:+.1%} to {:+.1%})".format(*(each - 1 for each in self.interval)) if self.interval else ""
        )
        return f"{self.change - 1:+.1%}{bounds}"


@dataclass
class Comparison:
    rows: list[Verdict]
    environment: list[str]  # what differs, as "name: before -> after"
    tolerance: float

    @property
    def ok(self) -> bool:
        return not any(row.verdict in REGRESSIONS for row in self.rows)

    def _repr_html_(self) -> str:
        from forklab.report import pages

        return pages.comparison_table(self)


def verdicts(before: Report, after: Report, tolerance: float = TOLERANCE) -> Comparison:
    """A verdict for each row of either report."""
    check_tolerance(tolerance)
    rows = []
    differences: dict[str, None] = {}
    for name in dict.fromkeys(row.name for row in (*before.rows, *after.rows)):
        old, new = before.row(name), after.row(name)
        rows.append(_judge_row(name, old, new, tolerance))
        if old and old.outcome and new and new.outcome:
            differences |= dict.fromkeys(_differences(old.outcome.environment, new.outcome.environment))
    return Comparison(rows, list(differences), tolerance)


def check_tolerance(tolerance: float) -> None:
    if not 0 < tolerance < 1:
        raise ReportError(f"the tolerance is a share between 0 and 1, as 0.05 for 5%; not {tolerance}")


def judge(
    before: Sequence[float], after: Sequence[float], tolerance: float
) -> tuple[str, float, tuple[float, float] | None]:
    """The verdict, the change and its 95% interval, from one figure per round. Rounds give the noise."""
    old, new = [math.log(each) for each in before], [math.log(each) for each in after]
    shift = statistics.fmean(new) - statistics.fmean(old)
    if min(len(old), len(new)) < 2:
        return "inconclusive", math.exp(shift), None
    error = math.sqrt(statistics.variance(old) / len(old) + statistics.variance(new) / len(new))
    margin = error * _STUDENT_T[min(len(old) + len(new) - 4, len(_STUDENT_T) - 1)]
    low, high = math.exp(shift - margin), math.exp(shift + margin)
    if low > 1 + tolerance:
        verdict = "slower"
    elif high < 1 - tolerance:
        verdict = "faster"
    elif low >= 1 - tolerance and high <= 1 + tolerance:
        verdict = "reproduced"
    else:
        verdict = "inconclusive"
    return verdict, math.exp(shift), (low, high)


def _judge_row(name: str, old: Row | None, new: Row | None, tolerance: float) -> Verdict:
    result = Verdict(name, "not comparable", old.median_us if old else None, new.median_us if new else None)
    if new and new.failed:
        result.verdict, result.notes = "failed", [new.status]
    elif not (old and old.outcome and old.median_us):
        result.notes = ["the earlier report has no time for it"]
    elif not (new and new.outcome):
        result.verdict = "missing"
    elif old.load_graph().key != new.load_graph().key:
        result.notes = ["the graph differs"]
    elif obstacles := _differences(_conditions(old.outcome), _conditions(new.outcome)):
        result.notes = obstacles + _plan_changes(old.outcome, new.outcome)
    else:
        # The card's drift moves a peer as it moves us, so it cancels in the ratio within each round.
        result.baseline = next((peer for peer in old.peers if peer in new.peers), "")
        figures = [_relative_times(row.outcome, result.baseline) for row in (old, new) if row.outcome]
        result.verdict, result.change, result.interval = judge(figures[0], figures[1], tolerance)
        result.notes = _plan_changes(old.outcome, new.outcome)
        if not result.baseline:
            result.notes.append("no peer in common, so drift is not cancelled")
        if not result.interval:
            result.notes.append("a verdict needs two rounds or more")
    return result


def _conditions(outcome: Outcome) -> dict[str, str]:
    """What must be equal for two times to mean the same."""
    assert outcome.ours
    first = outcome.ours.rounds[0]
    return {
        "device": first.device,
        "timing": first.timing.mode if first.timing else "",
        "precision gates": ", ".join(outcome.gates),
    }


def _relative_times(outcome: Outcome, baseline: str) -> list[float]:
    assert outcome.ours
    for peer in outcome.peers:
        if peer.name == baseline:
            return [ours / theirs for ours, theirs in zip(outcome.ours.times, peer.times, strict=False)]
    return outcome.ours.times


def _plan_changes(old: Outcome, new: Outcome) -> list[str]:
    notes = ["knobs differ"] if old.pins != new.pins else []
    if [each.source for each in old.kernels] != [each.source for each in new.kernels]:
        notes.append("source differs")
    return notes


def _differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key}: {old.get(key) or 'none'} -> {new.get(key) or 'none'}" for key in changed]
