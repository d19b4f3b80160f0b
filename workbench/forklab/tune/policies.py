"""The policies through which an ordinary compile learns from measurements and from goldens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from forklab import backends
from forklab.engines.policy import Policy, Suggestion
from forklab.errors import KnobError
from forklab.knobs import Choices
from forklab.knobs.builtin import BENCHMARKING
from forklab.knobs.knob import family
from forklab.knobs.pins import qualify
from forklab.targets import Target
from forklab.tune import golden
from forklab.tune.golden import Golden
from forklab.tune.store import Row, Setting, Store, source_digest

if TYPE_CHECKING:
    from forklab.engines.partition import Site
    from forklab.engines.schedules import Schedules

POLICY_API_VERSION = 1
MARGIN = 0.97  # to displace a search's winner or a golden, a time from another run must be clearly better
MODEL_SLACK = 1.25
MOST_STALE = 4  # each costs a lowering to find out


class Measurements(Policy):
    name = "Measurements"

    def rank(self, schedules: Schedules) -> Iterable[Suggestion] | str:
        wants_tuning = schedules.pins.get(BENCHMARKING.name) and backends.devices_for(schedules.target)
        found = _measured(schedules)
        if wants_tuning and isinstance(found, str):
            from forklab.tune.tuner import tune_kernel

            tune_kernel(schedules)
            return _measured(schedules)
        return found

    def rank_fusions(self, site: Site, target: Target) -> Iterable[Suggestion] | str:
        setting = _setting(target)
        if setting is None:
            return ""
        if winner := Store().winner(setting, graph=site.graph.key):
            return _fusion_in(winner[0], site, "won the last search")
        fastest: dict[object, Row] = {}
        for row in Store().best(setting, graph=site.graph.key):
            if row.measurement.samples and qualify(site.name, "FUSE") in row.measurement.pins:
                fastest.setdefault(row.measurement.pins[qualify(site.name, "FUSE")], row)
        if len(fastest) < 2 or any(each.key == site.graph.key for each in _goldens(target)):
            return ""
        return [Suggestion({"FUSE": str(value)}, _timed(row)) for value, row in fastest.items()]


class Goldens(Policy):
    name = "Goldens"

    def rank(self, schedules: Schedules) -> Iterable[Suggestion] | str:
        found = _golden_leaves(schedules)
        return [Suggestion(leaf, _described(each, "is the golden")) for each, leaf in found]

    def rank_fusions(self, site: Site, target: Target) -> Iterable[Suggestion] | str:
        found = (each for each in _goldens(target) if each.key == site.graph.key)
        return [fusion for each in found for fusion in _fusion_in(each, site, "is the golden")]


POLICIES = (Measurements(), Goldens())


def _setting(target: Target) -> Setting | None:
    if not Store().path.exists() or not (present := backends.devices_for(target)):
        return None
    return Setting(present[0].name, backends.compiler(target))


def _goldens(target: Target) -> list[Golden]:
    """This card's first, then those of other cards of its target. Processors differ too much to share."""
    found = [each for each in golden.installed() if each.target == target.name]
    here = {each.name for each in backends.devices_for(target)[:1]} if found else set()
    others = [] if target.backend == "cpu" else [each for each in found if each.device not in here]
    return [each for each in found if each.device in here] + others


def _leaves_in(plans: Iterable[Golden], schedules: Schedules) -> Iterator[tuple[Golden, Choices]]:
    for plan in plans:
        alike = [each.knobs for each in plan.kernels.values() if each.key == schedules.region.key]
        yield from ((plan, as_part_of(schedules, leaf)) for leaf in alike[:1])


def as_part_of(schedules: Schedules, leaf: Choices) -> Choices:
    """The same region may come of another graph's other fusion."""
    return schedules.completed(leaf) | {"FUSE": schedules.fuse}


def _golden_leaves(schedules: Schedules) -> list[tuple[Golden, Choices]]:
    return list(_leaves_in(_goldens(schedules.target), schedules))


def agrees(schedules: Schedules, leaf: Choices) -> bool:
    """Whether a leaf has the pinned values, and opens no gate that the pins do not."""
    knobs = schedules.catalog.knobs
    for key, value in leaf.items():
        knob = knobs.get(family(key))
        if knob is None or value != schedules.pins.get(key, knob.default if knob.gate else value):
            return False
    return True


def is_current(schedules: Schedules, leaf: Choices, source: str) -> bool:
    """Whether the leaf still gives the source that was measured."""
    if schedules.problem(leaf):
        return False
    try:
        return source == source_digest(each.source for each in schedules.build(leaf))
    except KnobError:
        return False


def _measured(schedules: Schedules) -> list[Suggestion] | str:
    """The best leaf that the store knows and the one after it, or why there is none."""
    setting = _setting(schedules.target)
    options = _options(schedules, setting) if setting else "nothing is measured on a device here"
    if isinstance(options, str):
        return options
    for position, (suggestion, source) in enumerate(options[:MOST_STALE]):
        if is_current(schedules, suggestion.knobs, source):
            others = [each for each, _ in options[position:] if each.knobs != suggestion.knobs]
            return [suggestion, *others[:1]]
    return "the generated source has changed since it was measured"


def _options(schedules: Schedules, setting: Setting) -> list[tuple[Suggestion, str]] | str:
    """Leaves that agree with the pins, best first, each with the digest of the source that was measured."""

    def options_of(rows: Iterable[Row]) -> list[tuple[Suggestion, str]]:
        return [(Suggestion(as_part_of(schedules, row.knobs), _timed(row)), row.source) for row in rows]

    store, key = Store(), schedules.region.key
    wrong = store.wrong(setting, key)
    rows = [row for row in store.best(setting, kernel=key) if agrees(schedules, row.knobs)]
    timed = [row for row in rows if row.measurement.samples and row.source not in wrong]
    if (found := store.winner(setting, kernel=key)) and found[1] not in wrong:
        winner, source = found
        ((_, leaf),) = _leaves_in([winner], schedules)
        if agrees(schedules, leaf):
            # What was measured before the winner has already lost to it, whatever its time says.
            won_at = max((row.number for row in timed if row.source == source), default=0)
            challengers = [row for row in _clearly_faster(timed, winner) if row.number > won_at]
            champion = Suggestion(leaf, _described(winner, "won the last search")), source
            return [*options_of(challengers), champion, *options_of(timed)]
    if not timed:
        return "no leaf is measured"
    if goldens := [each for each, leaf in _golden_leaves(schedules) if agrees(schedules, leaf)]:
        return options_of(_clearly_faster(timed, goldens[0])) or "nothing measured clearly beats the golden"
    if _model_knows_better(schedules, timed):
        return "only leaves that the cost model rates far below its own pick are measured"
    return options_of(timed)


def _clearly_faster(timed: list[Row], plan: Golden) -> list[Row]:
    """The rows that beat a plan. One kernel's time says nothing against a plan of several."""
    bar = MARGIN * (plan.median_us or 0) if len(plan.kernels) == 1 else 0
    return [row for row in timed if not row.measurement.is_brief and row.measurement.rank < bar]


def _model_knows_better(schedules: Schedules, timed: list[Row]) -> bool:
    """Timing a naive leaf out of curiosity must not make it the default."""
    pick, fastest = schedules.ranked()[0], as_part_of(schedules, timed[0].knobs)
    if any(row.knobs == pick for row in timed) or schedules.problem(fastest):
        return False
    return (schedules.estimate(fastest) or 0) > MODEL_SLACK * (schedules.estimate(pick) or float("inf"))


def _fusion_in(plan: Golden, site: Site, verb: str) -> list[Suggestion]:
    kernel = plan.kernels.get(site.name)
    return [Suggestion({"FUSE": kernel.knobs.get("FUSE", "")}, _described(plan, verb))] if kernel else []


def _timed(row: Row) -> str:
    found = row.measurement
    return f"{found.rank:.2f} us measured{' briefly' * found.is_brief} on {found.device}"


def _described(plan: Golden, verb: str) -> str:
    time = f", {plan.median_us:.2f} us" if plan.median_us else ""
    return f"{verb} of {plan.name or 'its graph'} on {plan.device}{time}"
