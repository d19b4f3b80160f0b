"""One kernel's own fork tree: its engine first, then that engine's knobs. Nothing is built until asked."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from forklab.engines.code import Code, build_code, require_room
from forklab.engines.engine import Engine
from forklab.engines.region import Region
from forklab.errors import EngineError, KnobError, ScheduleError
from forklab.knobs import Choices, Knob, KnobValue
from forklab.knobs.builtin import BUILTIN, DETERMINISTIC, KERNEL_KNOBS, TILE, WORKSPACE_SIZE_LIMIT
from forklab.knobs.knob import family, suggestion
from forklab.knobs.pins import distance, is_global, knob_of, qualify
from forklab.knobs.schedule import Tile
from forklab.targets import Target

if TYPE_CHECKING:
    from forklab.engines.registry import Catalog

COUNTED_EXACTLY = 200
DESCENTS = 48

Leaf = dict[str, KnobValue]
Order = Callable[[list["Branch"]], Iterable["Branch"]]


@lru_cache(maxsize=16384, typed=True)
def canonical(knob: Knob, value: KnobValue, target: Target) -> KnobValue:
    """A value's one spelling on a target. A warp grid implies the target's own warp-level instruction."""
    value = knob.check(value)
    if knob is TILE:
        tile = Tile.parse(value)
        if any(each.name == tile.instruction and each.warps == 1 for each in target.instructions):
            return str(replace(tile, instruction=""))
    return value


@lru_cache(maxsize=1024)
def _verdicts(catalog: Catalog, region: Region, target: Target) -> dict[str, float | str]:
    """Each engine's score or reason: those that accept first, best first."""
    verdicts: dict[str, float | str] = {}
    for name, engine in catalog.engines.items():
        try:
            verdict = engine.caps(region, target)
            verdicts[name] = verdict if isinstance(verdict, str) else float(verdict)
        except Exception as error:  # one engine's fault must not stop the graphs that others can take
            verdicts[name] = f"its caps failed with {error!r}"
    return dict(
        sorted(verdicts.items(), key=lambda item: (1, 0) if isinstance(item[1], str) else (0, -item[1]))
    )


@dataclass(frozen=True)
class Schedules:
    """The ways to run one region under some pins. A leaf is a dict that answers every knob."""

    catalog: Catalog
    region: Region
    target: Target
    fuse: str = ""
    bound: tuple[tuple[str, KnobValue], ...] = ()
    names: tuple[str, ...] = ()  # the kernels of the plan that share this region and these pins
    structure: tuple[tuple[str, str], ...] = ()  # if given, only options with these effects are offered

    @cached_property
    def pins(self) -> Leaf:
        return dict(self.bound)

    @cached_property
    def root(self) -> Branch:
        return _root(replace(self, names=()))

    @property
    def engines(self) -> list[tuple[Engine, float]]:
        """The engines that accept the region, with their scores, best first."""
        verdicts = _verdicts(self.catalog, self.region, self.target).items()
        return [(self.catalog.engines[name], score) for name, score in verdicts if not isinstance(score, str)]

    @property
    def declined(self) -> dict[str, str]:
        verdicts = _verdicts(self.catalog, self.region, self.target).items()
        return {name: reason for name, reason in verdicts if isinstance(reason, str)}

    def narrowed(self, chosen: Choices) -> Schedules:
        """The same tree with more knobs pinned. Raises `KnobError` on a bad value or a changed pin."""
        pins = dict(self.pins)
        for key, value in chosen.items():
            if value is None:
                continue
            knob = knob_of(key, self.catalog.knobs)
            value = canonical(knob, knob.check(value), self.target)
            held = self.fuse if key == "FUSE" else pins.setdefault(key, value)
            if held != value:
                raise ScheduleError(f"{key} is already {held!r}, not {value!r}")
        return replace(self, bound=tuple(sorted(pins.items())))

    def shaped_like(self, leaf: Choices) -> Schedules:
        """The part of the tree whose leaves have the same engine and the same kernels as this one."""
        knobs = {key: self.catalog.knobs[family(key)] for key in leaf}
        effects = tuple((key, knob.structure(leaf[key])) for key, knob in knobs.items() if knob.structure)
        return replace(self.narrowed({"ENGINE": leaf["ENGINE"]}), structure=effects)

    def problem(self, chosen: Choices | None = None) -> str | None:
        """Why no leaf has these values, offered or not, or None if one has."""
        try:
            return self._branch(chosen).reason
        except KnobError as error:
            return str(error)

    def leaves(self, chosen: Choices | None = None) -> Iterator[Leaf]:
        """The legal leaves with these values, in the order in which they are offered."""
        return self._branch(chosen).leaves()

    def random_leaf(self, rng: random.Random | int = 0, chosen: Choices | None = None) -> Leaf:
        """Takes each fork evenly among its legal options. `rng` may be a seed."""
        draw = rng if isinstance(rng, random.Random) else random.Random(rng)
        branch = self._branch(chosen)
        if branch.reason:
            raise ScheduleError(branch.reason)
        return next(branch.leaves(lambda options: draw.sample(options, len(options))))

    def neighbours(self, leaf: Choices) -> Iterator[Leaf]:
        """The leaves that differ in one fork. Later knobs move too where they must, as little as they can."""

        def closest_first(options: list[Branch]) -> list[Branch]:
            if len(options) < 2:
                return options
            return sorted(options, key=lambda each: distance(each.value, leaf.get(each.key, "")))

        branch = self.root
        while nearest := [
            (option, found)
            for option in closest_first(branch.options)
            for found in itertools.islice(option.leaves(closest_first), 1)
        ]:
            branch = nearest[0][0]
            yield from (found for option, found in nearest if option.value != leaf.get(option.key))
            if branch.value != leaf.get(branch.key):  # the leaf is off the offered list from here on
                branch = Branch(
                    branch.rules, branch.chosen | {branch.key: leaf.get(branch.key, branch.value)}
                )

    def offered(self, key: str) -> Iterator[KnobValue]:
        """Each value that some legal branch offers for a key."""
        seen: set[KnobValue] = set()
        pending = [self.root]
        while pending:
            branch = pending.pop()
            if branch.next_key == key:
                fresh = [each.value for each in branch.options if each.value not in seen and not each.reason]
                seen.update(fresh)
                yield from fresh
            elif branch is self.root or key in branch.keys:
                pending += [each for each in reversed(branch.options) if not each.broken_rule]

    def keys(self, engine: str) -> tuple[str, ...]:
        """What an engine forks on here, in tree order."""
        return _keys(self.catalog, engine, self.region, self.target)

    def completed(self, stored: Choices) -> Leaf:
        """A stored leaf, with any knob that its engine has gained since at its default."""
        engine = next((each for each in self.root.options if each.value == stored.get("ENGINE")), None)
        keys = (
            _blank(self.catalog, engine.engine_name, tuple(engine.keys)) if engine and engine.accepts else ()
        )
        return {key: self.catalog.knobs[family(key)].default for key in keys} | dict(stored)

    def takes(self, key: str) -> bool:
        """Whether an engine that may build this kernel has the knob."""
        return any(key in each.keys or key in each.declared for each in self.root.options if each.accepts)

    def estimate(self, leaf: Choices) -> float | None:
        """The engine's modelled microseconds for a leaf, if it has a model."""
        return self.catalog.engines[leaf["ENGINE"]].estimate(self.region, self.target, {**self.pins, **leaf})

    def ranked(self) -> list[Leaf]:
        """The best leaves by the cost model, best first. Without a model, the first ones offered."""
        from forklab.engines.ranking import modelled

        return [dict(leaf) for _, leaf in modelled(self)] or list(itertools.islice(self.leaves(), 64))

    def build(self, leaf: Choices) -> tuple[Code, ...]:
        """A leaf's programs and source, made once for equal regions. May raise `ScheduleError`."""
        chosen = tuple(sorted({**self.pins, **leaf}.items()))
        return build_code(self.catalog, self.region, self.target, chosen)

    def qualified(self, leaf: Choices) -> Leaf:
        """The pins that give this leaf to each kernel that shares the region."""
        return {qualify(name, key): value for name in self.names for key, value in leaf.items()}

    def _branch(self, chosen: Choices | None) -> Branch:
        return self.narrowed(chosen).root if chosen else self.root

    def __repr__(self) -> str:
        return f"<schedules of {', '.join(self.names) or self.region.name} on {self.target}>"


@lru_cache(maxsize=128)
def _root(schedules: Schedules) -> Branch:
    return Branch(schedules, {})


@lru_cache(maxsize=1024)
def _keys(catalog: Catalog, name: str, region: Region, target: Target) -> tuple[str, ...]:
    keys = tuple(catalog.engines[name].forks(region, target))
    if unknown := [key for key in keys if family(key) not in catalog.knobs]:
        raise EngineError(f"the engine {name} forks on {unknown[0]}, which is not among its knobs")
    return keys


def _declared(engine: Engine) -> list[str]:
    """The knobs that an engine reads even where it does not fork on them: gates, and a plugin's own."""
    return [knob.name for knob in engine.knobs if knob.gate or knob.name not in BUILTIN]


@lru_cache(maxsize=256)
def _blank(catalog: Catalog, engine: str, keys: tuple[str, ...]) -> dict[str, KnobValue | None]:
    """An engine's leaf with nothing decided: None for each key that it forks on, and defaults elsewhere."""
    blank: dict[str, KnobValue | None] = {}
    for name in (
        *(knob.name for knob in KERNEL_KNOBS),
        *map(family, keys),
        *_declared(catalog.engines[engine]),
    ):
        forked = [key for key in keys if family(key) == name]
        blank |= dict.fromkeys(forked) or {name: catalog.knobs[name].default}
    return blank


class Branch:
    """A node of a kernel's tree: `chosen` holds its decisions in order. It remembers what it has seen."""

    def __init__(self, rules: Schedules, chosen: Leaf) -> None:
        self.rules, self.chosen = rules, chosen
        self.key, self.value = next(reversed(chosen.items()), ("", ""))

    @property
    def accepts(self) -> bool:
        """Whether its engine takes the region."""
        rules = self.rules
        verdict = _verdicts(rules.catalog, rules.region, rules.target).get(self.engine_name, "")
        return not isinstance(verdict, str)

    @property
    def engine_name(self) -> str:
        return str(self.chosen.get("ENGINE", ""))

    @cached_property
    def keys(self) -> Sequence[str]:
        """What its engine forks on."""
        return self.rules.keys(self.engine_name) if self.accepts else ()

    @property
    def declared(self) -> list[str]:
        return _declared(self.rules.catalog.engines[self.engine_name])

    @cached_property
    def next_key(self) -> str | None:
        return next((key for key in ("ENGINE", *self.keys) if key not in self.chosen), None)

    @cached_property
    def options(self) -> list[Branch]:
        """The next fork, illegal options included. A pinned fork has one option."""
        rules, key = self.rules, self.next_key
        if key is None or self.broken_rule:
            return []
        if key in rules.pins:
            values: Iterable[KnobValue] = [rules.pins[key]]
        elif key == "ENGINE":
            values = _verdicts(rules.catalog, rules.region, rules.target)
        else:
            engine, knob = rules.catalog.engines[self.engine_name], rules.catalog.knobs[family(key)]
            offers = engine.offers(rules.region, rules.target, key, rules.pins | self.chosen)
            values = dict.fromkeys(canonical(knob, each, rules.target) for each in offers)
            if knob.structure and (effect := dict(rules.structure).get(key)) is not None:
                values = [each for each in values if knob.structure(each) == effect]
        options = [Branch(rules, self.chosen | {key: value}) for value in values]
        for option in options if self.chosen else ():
            option.keys = self.keys
        if key not in rules.pins and list(values) == [""] and options[0].next_key:
            options[0].broken_rule = None  # the knob can only be unused, so the next fork's check will do
        return options

    @property
    def knobs(self) -> dict[str, KnobValue | None]:
        """Every knob. None is not decided yet; a knob that the engine does not fork on has its default."""
        rules = self.rules
        known = {"FUSE": rules.fuse} | rules.pins | self.chosen
        if not self.accepts:
            return {knob.name: known.get(knob.name) for knob in KERNEL_KNOBS}
        blank = _blank(rules.catalog, self.engine_name, tuple(self.keys))
        return {key: known.get(key, default) for key, default in blank.items()}

    @cached_property
    def leaf(self) -> Leaf:
        return {key: value for key, value in self.knobs.items() if value is not None}

    @cached_property
    def broken_rule(self) -> str | None:
        """The rule that these choices themselves break."""
        try:
            if self.chosen:
                self._check()
        except ScheduleError as error:
            return str(error) or "the engine refuses it"
        return None

    @cached_property
    def dead_end(self) -> Branch | None:
        """None if a legal leaf lies below. Otherwise the failure that came closest to being one."""
        if self.broken_rule or self.next_key is None:
            return self if self.broken_rule else None
        ends = []
        for option in self.options:
            if option.dead_end is None:
                return None
            ends.append(option.dead_end)
        return max(ends, key=lambda end: (end.accepts, len(end.chosen)), default=self)

    @property
    def reason(self) -> str | None:
        """Why no legal leaf lies below, or None."""
        end = self.dead_end
        if end is None:
            return None
        if not end.accepts and "ENGINE" not in self.rules.pins | self.chosen:
            reasons = [f"{name}: {reason}" for name, reason in self.rules.declined.items()]
            return f"no engine takes it ({'; '.join(reasons) or 'none is installed'})"
        return end.broken_rule or f"{end.engine_name} offers no {end.next_key} for these choices"

    def leaves(self, order: Order = iter) -> Iterator[Leaf]:
        if self.next_key is None and not self.broken_rule:
            yield dict(self.leaf)
        for option in order(self.options):
            yield from option.leaves(order)

    @cached_property
    def size(self) -> int:
        """How many leaves lie below. Past a few, this is Knuth's estimate from some random descents."""
        counted = sum(1 for _ in itertools.islice(self.leaves(), COUNTED_EXACTLY + 1))
        if counted <= COUNTED_EXACTLY:
            return counted
        draw, total = random.Random(0), 0
        for _ in range(DESCENTS):
            branch, product = self, 1
            while product and branch.next_key is not None:
                options = [each for each in branch.options if not each.broken_rule]
                branch, product = draw.choice(options or [branch]), product * len(options)
            total += product
        return max(round(total / DESCENTS), counted)

    def _check(self) -> None:
        rules, name = self.rules, self.engine_name
        if self.key == "ENGINE":
            self._check_engine()
        engine = rules.catalog.engines[name]
        chosen = rules.pins | (self.chosen if self.next_key else self.leaf)
        engine.check(rules.region, rules.target, chosen)
        if chosen.get(DETERMINISTIC.name) and not engine.deterministic(rules.region, rules.target, chosen):
            raise ScheduleError(f"{DETERMINISTIC.name}=1 rules out atomics")
        if WORKSPACE_SIZE_LIMIT.name in chosen:
            require_room(engine.least_workspace(rules.region, rules.target, chosen), chosen)
            # Only building shows what an engine's own knobs do to its scratch.
            if self.next_key is None and not BUILTIN.keys() >= set(self.declared):
                rules.build(chosen)

    def _check_engine(self) -> None:
        rules, name = self.rules, self.engine_name
        if name not in rules.catalog.engines:
            raise ScheduleError(f"there is no engine {name!r}; {suggestion(name, rules.catalog.engines)}")
        if not self.accepts:
            raise ScheduleError(f"{name} declines: {rules.declined[name]}")
        for key, value in rules.pins.items():
            is_read = key == "ENGINE" or is_global(key) or key in self.keys or key in self.declared
            if not is_read and value != rules.catalog.knobs[family(key)].default:
                if steps := [each for each in self.keys if family(each) == family(key)]:
                    problem = "is ambiguous" if key == family(key) else "names no step"
                    raise ScheduleError(f"{key} {problem} in {name}; write {' or '.join(steps)}")
                raise ScheduleError(f"{name} has no {key} for this kernel on {rules.target}")
