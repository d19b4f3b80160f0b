"""A graph, a target and some pins: which partitions are legal, and each one's kernels."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from forklab import backends
from forklab.engines import binding, registry
from forklab.engines.partition import Partitioner, Piece, Site
from forklab.engines.schedules import Schedules, canonical
from forklab.errors import ForklabError, GraphError, PinError
from forklab.graph import Graph
from forklab.knobs import Choices
from forklab.knobs.builtin import WORKSPACE_SIZE_LIMIT
from forklab.knobs.knob import family, suggestion
from forklab.knobs.pins import Pin, distance, is_global, read_pins
from forklab.targets import Target

MOST_PARTITIONS_TRIED = 200  # in search of one under which every pin can be realised

Fusions = Mapping[Hashable, str]  # the FUSE value of each group of equal sites


@dataclass(frozen=True)
class Partition:
    """The kernels that exist once every `FUSE` is decided."""

    fusions: Fusions
    groups: dict[str, Hashable]  # the group of each kernel that has a FUSE fork
    pieces: tuple[Piece, ...]  # in launch order
    schedules: tuple[Schedules, ...]  # one for each distinct kernel
    bindings: dict[Pin, list[str]]  # the kernels that each pin binds


class Space:
    """What the fork tree shows and `compile` picks from."""

    def __init__(
        self, graph: Graph, target: str | Target | None, pins: Choices | str | None, environment: bool
    ) -> None:
        if not isinstance(graph, Graph):
            raise GraphError(f"expected a Graph, not a {type(graph).__name__}; see Graph() and workload()")
        self.graph, self.environment = graph, environment
        self.target = backends.target_or_default(target)
        self.catalog = registry.catalog()
        self.partitioner = Partitioner(graph)
        self._set_pins(self._read(pins, environment))

    def with_pins(self, pins: Choices) -> Space:
        """The same graph under other pins."""
        space = copy.copy(self)
        space._set_pins(self._read(pins, environment=False))
        return space

    def _read(self, pins: Choices | str | None, environment: bool) -> list[Pin]:
        knobs = self.catalog.knobs
        return [
            replace(pin, value=canonical(knobs[family(pin.key)], pin.value, self.target))
            for pin in read_pins(pins, knobs, environment)
        ]

    def _set_pins(self, pins: list[Pin]) -> None:
        self.pins = pins
        self.globals = {pin.key: pin.value for pin in self.pins if is_global(pin.key)}
        self._by_kernel: dict[str, list[tuple[int, Pin]]] = defaultdict(list)
        for precedence, pin in enumerate(self.pins):
            if not is_global(pin.key):
                self._by_kernel[pin.kernel].append((precedence, pin))
        self._options: dict[Hashable, dict[str, str | None]] = {}

    def group(self, site: Site) -> Hashable:
        """Sites that are equal, and are pinned alike, are one fork."""
        return site.key, tuple((pin.key, pin.value) for _, pin in self._by_kernel.get(site.name, ()))

    def advance(self, fusions: Fusions) -> Site | tuple[Piece, ...]:
        """The next open `FUSE` fork, or the pieces if there is none."""
        return self.partitioner.cut(lambda site: fusions.get(self.group(site)))

    def fusion_options(self, site: Site) -> dict[str, str | None]:
        """Each `FUSE` value, in order of preference, with why its own kernel is illegal, or None."""
        group = self.group(site)
        if group not in self._options:
            pinned = self._fuse_pins(site.name, list(site.pieces))
            values = [each for each in site.pieces if not pinned or each == pinned[0].value] or list(
                site.pieces
            )
            kernels = {value: self._bound(site.pieces[value], self.globals)[0] for value in values}
            ordered = sorted(values, key=lambda value: _reluctance(kernels[value]))
            self._options[group] = {value: kernels[value].problem() for value in ordered}
        return self._options[group]

    def is_pinned(self, site: Site) -> bool:
        return bool(self._fuse_pins(site.name, list(site.pieces)))

    def partition(self, fusions: Fusions, order: Callable[[Site], Sequence[str]] | None = None) -> Partition:
        """The legal partition below `fusions` that strays least from `order`, or the error of the first."""
        queue = deque([dict(fusions)])
        errors: list[ForklabError] = []

        def decide(site: Site) -> str:
            group = groups[site.name] = self.group(site)
            if group not in decided:
                options = self.fusion_options(site)
                first, *others = order(site) if order else options
                queue.extend(decided | {group: each} for each in others if not options[each])
                decided[group] = first
            return decided[group]

        groups: dict[str, Hashable]
        while queue and len(errors) < MOST_PARTITIONS_TRIED:
            decided, groups = queue.popleft(), {}
            pieces = self.partitioner.cut(decide)
            assert not isinstance(pieces, Site)
            try:
                return Partition(decided, groups, pieces, *self._bind(pieces))
            except ForklabError as error:
                errors.append(error)
        raise errors[0]

    def _pins_for(self, name: str) -> list[Pin]:
        return [pin for _, pin in sorted(self._by_kernel.get(name, []) + self._by_kernel.get("", []))]

    def _fuse_pins(self, name: str, values: Sequence[str]) -> list[Pin]:
        pins = self._pins_for(name)
        return [pin for pin in pins if pin.key == "FUSE" and (pin.kernel or pin.value in values)]

    def _free(self, piece: Piece, settings: Choices) -> Schedules:
        return Schedules(self.catalog, piece.region, self.target, piece.fuse, tuple(sorted(settings.items())))

    def _bound(self, piece: Piece, settings: Choices) -> tuple[Schedules, list[Pin]]:
        """A piece's tree under the pins that bind it, and those pins."""
        free = self._free(piece, settings)
        pins = [pin for pin in self._pins_for(piece.name) if pin.key != "FUSE"]
        # With its kernel's name left out, a pin is judged once for all the kernels that are pinned alike.
        nameless = {Pin(pin.kernel and "this", pin.key, pin.value, pin.source): pin for pin in pins}
        applicable = [nameless[each] for each in binding.applicable(free, tuple(nameless))]
        return binding.under(free, applicable), applicable

    def _bind(self, pieces: Sequence[Piece]) -> tuple[tuple[Schedules, ...], dict[Pin, list[str]]]:
        settings = self._settings(pieces)
        names: dict[Schedules, list[str]] = defaultdict(list)
        bindings: dict[Pin, list[str]] = {}
        for piece in pieces:
            schedules, pins = self._bound(piece, settings)
            values = piece.fuse_values
            pins += self._fuse_pins(piece.name, values)
            for pin in pins:
                bindings.setdefault(pin, [])
            for pin in binding.strongest(pins):
                if pin.key == "FUSE" and pin.value != piece.fuse:
                    raise _fuse_error(pin, piece.name, values)
                bindings[pin].append(piece.name)
            if schedules not in names and schedules.problem():
                raise self._refusal(piece, settings, [pin for pin in pins if pin.key != "FUSE"])
            names[schedules].append(piece.name)
        for pin in self.pins:
            is_default = pin.value == self.catalog.knobs[family(pin.key)].default and not pin.kernel
            if pin not in bindings and not is_default and not is_global(pin.key):
                raise self._unbound_error(pin, pieces, settings)
        return tuple(replace(each, names=tuple(shared)) for each, shared in names.items()), bindings

    def _settings(self, pieces: Sequence[Piece]) -> Choices:
        """The global knobs as each kernel sees them: the intermediates come out of the workspace first."""
        key = WORKSPACE_SIZE_LIMIT.name
        if self.globals.get(key, WORKSPACE_SIZE_LIMIT.default) == WORKSPACE_SIZE_LIMIT.default:
            return self.globals
        limit, size = int(self.globals[key]), self.partitioner.intermediate_bytes(pieces)
        if size > limit:
            pin = next(pin for pin in self.pins if pin.key == key)
            raise binding.pin_error(pin, "", f"the tensors between kernels take {size} bytes", [size])
        return self.globals | {key: limit - size}

    def _refusal(self, piece: Piece, settings: Choices, pins: list[Pin]) -> ForklabError:
        """The global pins take the blame only where the others alone can be realised."""
        free = self._free(piece, {})
        rule = binding.under(self._free(piece, settings), pins).problem() or ""
        if binding.under(free, pins).problem():
            return binding.refusal(free, piece.name, pins)
        return PinError(f"{piece.name} has no legal leaf{binding.company(pins)}: {rule}", rule)

    def _unbound_error(self, pin: Pin, pieces: Sequence[Piece], settings: Choices) -> ForklabError:
        names = [piece.name for piece in pieces]
        if pin.kernel or not pieces:
            return binding.pin_error(pin, "", f"the plan has no such kernel; {suggestion(pin.kernel, names)}")
        if pin.key == "FUSE":
            offered = {value: None for piece in pieces for value in piece.fuse_values}
            return _fuse_error(pin, names[0] if len(names) == 1 else "any kernel", list(offered))

        # The kernel most likely meant says which rule the pin breaks.
        def likelihood(piece: Piece) -> tuple[bool, int]:
            return self._free(piece, settings).takes(pin.key), piece.region.graph.flops

        piece = max(pieces, key=likelihood)
        return self._refusal(piece, settings, [pin, *self._bound(piece, settings)[1]])


def _reluctance(kernel: Schedules) -> int:
    """The rule for an unmeasured `FUSE` fork: take in all that the kernel's best engine prefers to."""
    if kernel.problem():
        return 2 if kernel.engines else 3
    engine = kernel.catalog.engines[str(next(kernel.leaves())["ENGINE"])]
    return 0 if not kernel.fuse or engine.prefers(kernel.region, kernel.target) else 1


def _fuse_error(pin: Pin, name: str, values: Sequence[str]) -> PinError:
    nearest = sorted(values, key=lambda value: distance(value, pin.value))[: binding.MOST_NEAREST]
    return binding.pin_error(pin, name, "the graph offers no such fusion there", nearest)
