"""The measurements that a session shows: the store's where a device runs the target, else the recordings."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from forklab import backends
from forklab.engines import Plan
from forklab.engines.partition import Site
from forklab.engines.space import Space
from forklab.errors import ForklabError
from forklab.graph import Graph
from forklab.knobs import Choices, KnobValue
from forklab.knobs.knob import family
from forklab.knobs.pins import Pin, is_global, qualify
from forklab.measure import Measurement, peers_for
from forklab.report import recordings
from forklab.targets import Target
from forklab.tune.store import Setting, Store, source_digest

MOST_LOADED = 5000  # rows of one graph, the fastest first


class Results:
    """One measurement for each leaf and each peer. A new one replaces the old here, but not in the store."""

    def __init__(self, peers: Sequence[str] | None, mode: str, on_change: Callable[[], None]) -> None:
        self._peers, self._mode, self._on_change = peers, mode, on_change
        self._known: dict[tuple[str, str], dict[Hashable, Measurement]] = {}
        self._stored_sources: dict[int, str] = {}  # by the id of a measurement in `_known`
        self._lock = threading.RLock()

    def of(self, graph: Graph, target: Target) -> list[Measurement]:
        """Fastest first, failures last."""
        with self._lock:
            return sorted(self._table(graph, target).values(), key=lambda each: each.rank)

    def find(self, plan: Plan) -> Measurement | None:
        with self._lock:
            return self._table(plan.graph, plan.target).get(frozenset(plan.pins.items()))

    def is_stale(self, plan: Plan) -> bool:
        """Whether the leaf's time was measured on source other than what it generates today."""
        found = self.find(plan)
        if found and recordings.RECORDED in found.flags:
            return recordings.shipped().is_stale(plan)
        stored = self._stored_sources.get(id(found))
        return stored is not None and stored != source_digest(each.source for each in plan.kernels)

    def peers_to_time(self, graph: Graph, target: Target) -> list[str]:
        """Those that were never timed, and the fastest, which meets each new leaf under the same drift."""
        wanted = peers_for(graph, target, compiled=False) if self._peers is None else self._peers
        known = [each for each in self.of(graph, target) if each.is_peer and each.name in wanted]
        fresh = [name for name in wanted if all(each.name != name for each in known)]
        return [each.name for each in known[:1] if each.samples] + fresh

    def add(self, plans: Sequence[Plan], measured: Sequence[Measurement]) -> None:
        """Keep the rows of `compare(plans, peers)`, here and in the store."""
        graph, target = plans[0].graph, plans[0].target
        device = backends.find_device(target).name  # a kernel that faults cannot say where it did
        measured = [replace(each, device=each.device or device) for each in measured]
        self.show(graph, target, measured)
        for position, each in enumerate(measured):
            Store().add(plans[0 if each.is_peer else position], each)

    def show(self, graph: Graph, target: Target, measured: Sequence[Measurement]) -> None:
        """Keep rows here only."""
        with self._lock:
            table = self._table(graph, target)
            for each in measured:
                self._stored_sources.pop(id(table.get(_identity(each))), None)
                table[_identity(each)] = each
        self._on_change()

    def _table(self, graph: Graph, target: Target) -> dict[Hashable, Measurement]:
        key = (graph.key, target.name)
        if key not in self._known:
            table: dict[Hashable, Measurement] = {}
            if devices := backends.devices_for(target):
                setting = Setting(devices[0].name, backends.compiler(target), self._mode)
                for row in Store().best(setting, graph=graph.key, limit=MOST_LOADED):
                    if table.setdefault(_identity(row.measurement), row.measurement) is row.measurement:
                        self._stored_sources[id(row.measurement)] = row.source
            else:
                for measured in recordings.shipped().measurements(graph, target, self._mode):
                    table.setdefault(_identity(measured), measured)
            self._known[key] = table
        return self._known[key]


class Allowed:
    """Holds the leaves that keep each pin in every kernel that it binds, and open no unpinned gate."""

    def __init__(self, space: Space) -> None:
        self._space = space
        gates = {name for name, knob in space.catalog.knobs.items() if knob.gate}
        self._shut = gates - {pin.key for pin in space.pins}
        self._bindings: dict[frozenset[tuple[str, KnobValue]], dict[Pin, list[str]] | None] = {}

    def __contains__(self, leaf: Choices) -> bool:
        if any(value and key.rpartition(":")[2] in self._shut for key, value in leaf.items()):
            return False
        if not self._space.pins:
            return True
        fusions = frozenset((key, value) for key, value in leaf.items() if key.endswith(":FUSE"))
        if fusions not in self._bindings:
            self._bindings[fusions] = self._bindings_under(leaf)
        bindings, schema = self._bindings[fusions], self._space.catalog.knobs
        return bindings is not None and all(
            leaf.get(qualify(kernel, pin.key), schema[family(pin.key)].default) == pin.value
            for pin in self._space.pins
            for kernel in ([""] if is_global(pin.key) else bindings.get(pin, ()))
        )

    def _bindings_under(self, leaf: Choices) -> dict[Pin, list[str]] | None:
        """The kernels that each pin binds if the graph is cut as in `leaf`; None if no such cut is legal."""

        def order(site: Site) -> list[str]:
            value = str(leaf.get(qualify(site.name, "FUSE")))
            return [value] if value in site.pieces else list(site.pieces)

        try:
            return self._space.partition({}, order).bindings
        except ForklabError:
            return None


def origin(graph: Graph, target: Target) -> str:
    """Where this target's times come from."""
    if devices := backends.devices_for(target):
        return f"Live on {devices[0].name}"
    recorded = recordings.provenance([each.measurement for each in recordings.shipped().of(graph, target)])
    return recorded or f"No {target} device here, and no recording of this graph"


def _identity(measured: Measurement) -> Hashable:
    return measured.name if measured.is_peer else frozenset(measured.pins.items())
