"""The outer loop: policies are asked in order, and each ranks what is still open or declines."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from forklab import env, logs
from forklab.engines.engine import Engine
from forklab.engines.partition import Site
from forklab.engines.policy import Policy, Suggestion
from forklab.engines.registry import Catalog
from forklab.engines.schedules import Leaf, Schedules
from forklab.engines.space import Space
from forklab.engines.unmeasured import StaticOrdering
from forklab.errors import EngineError, PinError, PolicyError, ScheduleError
from forklab.knobs import Choices
from forklab.knobs.knob import family, suggestion
from forklab.knobs.pins import format_in_use, format_pins, is_global, label

UNMEASURED_ORDER = ("StaticOrdering", "CostModel")
DEFAULT_ORDER = ("Config", "Measurements", "Goldens", *UNMEASURED_ORDER)
MOST_BUILDS_TRIED = 64
MOST_SUGGESTIONS_TRIED = 8  # of one policy, before the next is asked
MOST_REFUSALS_NOTED = 3

log = logs.logger(__name__)


@dataclass
class Decision:
    """A kernel's leaf, and how it was reached."""

    schedules: Schedules
    leaf: Leaf
    deciders: dict[str, str]  # for each key, the policy that decided it
    notes: list[str]


def short_name(policy: Policy) -> str:
    return policy.name.removeprefix("SelectionHeuristic::")


def ordered_policies(catalog: Catalog, given: Sequence[str | int] | None, environment: bool) -> list[Policy]:
    """`FORKLAB_HEUR_POLICY_ORDER`, else `given`, else the plugins' policies after the rule file."""
    known = {short_name(each): each for each in catalog.policies.values()}
    tokens = (env.policy_order() if environment else None) or ([given] if isinstance(given, str) else given)
    if tokens is None:
        plugins = [name for name in known if name not in DEFAULT_ORDER]
        return [known[name] for name in (DEFAULT_ORDER[0], *plugins, *DEFAULT_ORDER[1:]) if name in known]
    aliases = known | {str(alias): each for each in known.values() for alias in (each.name, each.id)}
    for token in map(str, tokens):
        if token not in aliases:
            logs.warn(f"skipped the unknown policy {token!r}; {suggestion(token, known)}")
    return [aliases[token] for token in map(str, tokens) if token in aliases]


def _accepted(
    policy: Policy,
    ask: Callable[[], Iterable[Suggestion] | str],
    problem: Callable[[Choices], str | None],
    kernel: str,
    notes: list[str],
) -> Iterator[Suggestion]:
    """A policy's legal suggestions. Why it declined, or was passed over, goes to `notes`."""
    name, refusals = short_name(policy), 0
    try:
        answer = ask()
        if isinstance(answer, str):
            notes += [f"{name} declined: {answer}"] if answer else []
            return
        for each in answer:
            reason = problem(each.knobs)
            if reason is None:
                yield each
            elif (refusals := refusals + 1) <= MOST_REFUSALS_NOTED:
                _pass_over(policy, each, reason, kernel, notes)
    except Exception as error:
        if type(policy).__module__.partition(".")[0] == "forklab":
            raise
        notes.append(f"{name} failed with {error!r}")
        logs.warn(f"{kernel}: the policy {notes[-1]}")


def _suggestions(policy: Policy, schedules: Schedules, kernel: str, notes: list[str]) -> Iterator[Suggestion]:
    def problem(knobs: Choices) -> str | None:
        for key, value in knobs.items():
            knob = schedules.catalog.knobs.get(family(key))
            needs_pin = knob and (knob.gate or is_global(key)) and key not in schedules.pins
            if knob and needs_pin and value != knob.default:
                return f"only a pin can set {key}"
        return schedules.problem(knobs)

    return _accepted(policy, partial(policy.rank, schedules), problem, kernel, notes)


def _pass_over(policy: Policy, refused: Suggestion, reason: str, kernel: str, notes: list[str]) -> None:
    notes.append(f"{short_name(policy)}: passed over {_spelled(refused)}: {reason}")
    if policy.warns:
        logs.warn(f"{kernel}: {notes[-1]}")


def _spelled(chosen: Suggestion, apart_from: Choices | None = None) -> str:
    """The knobs in use, or only those that differ from another choice."""
    shown = {key: value for key, value in chosen.knobs.items() if value != (apart_from or {}).get(key, "")}
    return (format_pins(shown) or format_pins(chosen.knobs)) + (f" ({chosen.why})" if chosen.why else "")


def order_fusions(space: Space, site: Site, policies: Sequence[Policy]) -> tuple[list[str], str, list[str]]:
    """A site's `FUSE` values, best first; who decided that; and why."""
    options = space.fusion_options(site)
    if space.is_pinned(site):
        return list(options), "a pin", []
    notes: list[str] = []

    def problem(knobs: Choices) -> str | None:
        return options.get(knobs.get("FUSE", ""), "the graph offers no such fusion there")

    for policy in policies:
        ask = partial(policy.rank_fusions, site, space.target)
        for each in _accepted(policy, ask, problem, site.name, notes):
            notes.append(f"{short_name(policy)} chose {_spelled(each)}")
            return list(dict.fromkeys([each.knobs.get("FUSE", ""), *options])), short_name(policy), notes
    notes += [f"{label('FUSE', value)} is illegal: {reason}" for value, reason in options.items() if reason]
    return list(options), "unmeasured: the most that the engine prefers to take in", notes


def ranked_engines(schedules: Schedules, policies: Sequence[Policy]) -> list[Engine]:
    """The engines in the order in which the policies name them. The static order, if it answers, ends it."""
    names = [schedules.pins.get("ENGINE")]
    for policy in policies if names[0] is None else ():
        named = [each.knobs.get("ENGINE") for each in _suggestions(policy, schedules, schedules.names[0], [])]
        names += named
        if named and isinstance(policy, StaticOrdering):
            break
    else:
        names += [each.value for each in schedules.root.options if not each.reason]
    return [schedules.catalog.engines[str(name)] for name in dict.fromkeys(names) if name]


def choose(schedules: Schedules, policies: Sequence[Policy]) -> Decision:
    """The best-ranked leaf that builds."""
    notes: list[str] = []
    name = schedules.names[0]
    failures = []
    for leaf, deciders, reasons in itertools.islice(
        _ranked(schedules, policies, name, notes), MOST_BUILDS_TRIED
    ):
        try:
            schedules.build(leaf)
        except ScheduleError as error:
            failures.append(str(error))
            notes.append(f"passed over {_spelled(Suggestion(leaf))}: {error}")
            if any(policy.warns and short_name(policy) in deciders.values() for policy in policies):
                logs.warn(f"{name}: {notes[-1]}")
            continue
        log.info("%s on %s: %s", name, schedules.target, "; ".join([_spelled(Suggestion(leaf)), *reasons]))
        return Decision(schedules, leaf, deciders, notes + reasons)
    if not failures:
        raise PolicyError(f"no policy chose for {name}: {'; '.join(notes) or 'none had anything to say'}")
    if pinned := format_in_use(schedules.pins):
        raise PinError(f"{pinned} cannot be realised on {name}: {failures[0]}", failures[0])
    raise EngineError(f"none of the {len(failures)} best leaves of {name} can be built: {failures[0]}")


def _ranked(
    schedules: Schedules, policies: Sequence[Policy], kernel: str, notes: list[str], is_begun: bool = False
) -> Iterator[tuple[Leaf, dict[str, str], list[str]]]:
    """Leaves, best first, each with who decided which key, and why."""
    first = next(schedules.leaves())
    if all(key in schedules.pins for key in ("ENGINE", *schedules.keys(str(first["ENGINE"])))):
        yield first, {}, []
        return
    for position, policy in enumerate(policies):
        suggestions = itertools.chain(_suggestions(policy, schedules, kernel, notes), [None])
        for chosen, second in itertools.islice(itertools.pairwise(suggestions), MOST_SUGGESTIONS_TRIED):
            assert chosen is not None
            is_whole = len(chosen.knobs) >= len(first)
            spelled = f"this leaf ({chosen.why})" if is_whole and chosen.why else _spelled(chosen)
            reasons = [f"{short_name(policy)} chose {spelled}"]
            reasons += [f"  second: {_spelled(second, chosen.knobs)}"] if second else []
            narrowed, rest = schedules.narrowed(chosen.knobs), policies[position + 1 :]
            for leaf, deciders, later in _ranked(narrowed, rest, kernel, notes, is_begun=True):
                yield leaf, deciders | dict.fromkeys(chosen.knobs, short_name(policy)), reasons + later
    if is_begun or "ENGINE" in schedules.pins:
        # If no leaf of the first structure builds, one with no extra kernels or scratch still may.
        plain = schedules.shaped_like(dict.fromkeys(first, "") | {"ENGINE": first["ENGINE"]})
        for tree in (schedules, plain):
            yield from ((leaf, {}, []) for leaf in itertools.islice(tree.leaves(), MOST_SUGGESTIONS_TRIED))
