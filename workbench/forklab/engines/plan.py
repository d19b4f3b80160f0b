"""`compile`, and the plan that it gives: the kernels of a graph with every knob decided."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from forklab import backends, env, logs
from forklab.backends.code import Binary, Source
from forklab.display import Displayed
from forklab.engines.code import Code, scratch_of
from forklab.engines.engine import Engine
from forklab.engines.explain import Text, explain
from forklab.engines.partition import Piece, Site
from forklab.engines.policy import Policy
from forklab.engines.region import Region
from forklab.engines.schedules import Leaf, Schedules
from forklab.engines.selection import Decision, choose, order_fusions, ordered_policies, ranked_engines
from forklab.engines.space import Fusions, Partition, Space
from forklab.errors import ForklabError
from forklab.graph import Graph
from forklab.knobs import Choices
from forklab.knobs.knob import family
from forklab.knobs.pins import format_in_use, qualify
from forklab.targets import Target, target
from forklab.tile import Program

if TYPE_CHECKING:
    from forklab.backends.executor import Executor

IR_LEVELS = ("graph", "tile", "scheduled", "source", "asm")

FusionReasons = dict[str, tuple[str, list[str]]]  # by kernel: who decided its FUSE, and the policies' notes


@dataclass(frozen=True)
class Kernel:
    """One launch. A structural knob can give a region several; equal regions share their `code`."""

    name: str
    piece: Piece
    engine: Engine
    knobs: Leaf
    code: Code

    @property
    def region(self) -> Region:
        return replace(self.piece.region, name=self.piece.name)

    @property
    def program(self) -> Program | None:
        return self.code.program

    @property
    def source(self) -> Source:
        return self.code.source

    @property
    def binary(self) -> Binary:
        return self.code.binary

    def ir(self, level: str = "tile") -> str:
        """This kernel as "graph", "tile", "scheduled", "source" or "asm"."""
        chip = self.code.target
        if level not in IR_LEVELS:
            raise ForklabError(f"unknown IR level {level!r}; the levels are {', '.join(IR_LEVELS)}")
        if level == "graph":
            return str(self.piece.region.graph)
        if level == "source":
            return self.source.text
        if level == "asm":
            return backends.disassemble(self.binary, chip)
        if self.program is None:
            return f"(no tile program: the engine {self.engine.name} writes its own source)"
        if level == "scheduled" and chip.backend != "cpu":  # the CPU branches off at tile level
            from forklab.backends import gpu

            return str(gpu.schedule(self.program, chip))
        return str(self.program)

    def __repr__(self) -> str:
        return f"{self.name}: {format_in_use(self.knobs)}"


class Plan(Displayed):
    """Call it on arrays, one for each of the graph's inputs. Its binaries are compiled on first use."""

    def __init__(
        self, space: Space, partition: Partition, decisions: Sequence[Decision], reasons: FusionReasons
    ) -> None:
        self.graph, self.target = space.graph, space.target
        self.space, self.partition, self.decisions, self.fusion_reasons = space, partition, decisions, reasons
        by_name = {name: decision for decision in decisions for name in decision.schedules.names}
        self.kernels = tuple(
            kernel for piece in partition.pieces for kernel in _kernels(piece, by_name[piece.name])
        )

    @property
    def schedules(self) -> tuple[Schedules, ...]:
        """The tree that each distinct kernel was picked from."""
        return self.partition.schedules

    @property
    def pins(self) -> Leaf:
        """Every knob of every kernel, qualified. Compiling the graph under these gives this plan again."""
        pins = {
            qualify(each.piece.name, key): value for each in self.kernels for key, value in each.knobs.items()
        }
        return pins | self.space.globals

    @property
    def knobs(self) -> Leaf:
        """The kernels' knobs in their shortest form: bare when there is one region."""
        if len(self.partition.pieces) == 1:
            return dict(self.kernels[0].knobs)
        return {key: value for key, value in self.pins.items() if key not in self.space.globals}

    @property
    def bindings(self) -> dict[str, list[str]]:
        """The kernels that each pin binds."""
        return {str(pin): names for pin, names in self.partition.bindings.items()}

    @property
    def gates(self) -> tuple[str, ...]:
        """The precision gates that are open in any kernel."""
        knobs = self.space.catalog.knobs
        settings = [
            (knobs[family(key)], value) for each in self.decisions for key, value in each.leaf.items()
        ]
        return tuple(
            dict.fromkeys(knob.name for knob, value in settings if knob.gate and value != knob.default)
        )

    @property
    def workspace_bytes(self) -> int:
        """What `global.workspace_size_limit` bounds: the intermediates' peak and the largest scratch."""
        built = (each.schedules.build(each.leaf) for each in self.decisions)
        scratch = max((scratch_of([code.source for code in codes]) for codes in built), default=0)
        return self.space.partitioner.intermediate_bytes(self.partition.pieces) + scratch

    def build(self) -> Plan:
        """Compiles each distinct kernel now, on all cores."""
        with ThreadPoolExecutor(target("cpu").units) as pool:
            list(pool.map(lambda code: code.binary, dict.fromkeys(each.code for each in self.kernels)))
        return self

    @cached_property
    def executor(self) -> Executor:
        from forklab.backends.executor import Executor, Step

        self.build()
        slots = {each: slot for slot, each in enumerate(self.graph.inputs)}

        def slots_of(tensors: Sequence[Any]) -> tuple[int, ...]:
            return tuple(slots.setdefault(each, len(slots)) for each in tensors)

        steps = [
            Step(
                each.source,
                each.binary,
                each.piece.name,
                slots_of(each.piece.reads),
                slots_of(each.piece.writes),
            )
            for each in self.kernels
        ]
        return Executor(self.graph, self.target, steps, slots_of(self.space.partitioner.results))

    def __call__(self, *arrays: Any) -> Any:
        return self.executor.call(*arrays)

    def ir(self, level: str = "tile") -> str:
        """The plan as "graph", "tile", "scheduled", "source" or "asm". Only the last needs a toolchain."""
        if level == "graph":
            return Text(self.graph)
        if level == "asm":
            self.build()
        mark = {"source": "# " if self.target.backend == "cpu" else "// "}.get(level, "")
        first_with: dict[Code, Kernel] = {}
        sections = []
        for number, kernel in enumerate(self.kernels):
            first = first_with.setdefault(kernel.code, kernel)
            body = kernel.ir(level).rstrip() if first is kernel else f"{mark}the same as {first.name}"
            sections.append(f"{mark}=== {number}: {kernel.name} ===\n{body}")
        return Text("\n\n".join(sections))

    def explain(self) -> str:
        """What decided each fork, what came second, and what is unexplored."""
        return explain(self)

    def __repr__(self) -> str:
        count = len(self.kernels)
        gates = f", with precision traded by {', '.join(self.gates)}" if self.gates else ""
        lines = [f"Plan for {self.target}: {count} kernel{'s' * (count != 1)}{gates}"]
        lines += [f"  {kernel}" for kernel in self.kernels[:20]]
        return "\n".join(lines + [f"  and {count - 20} more"] * (count > 20))


def _kernels(piece: Piece, decision: Decision) -> list[Kernel]:
    engine = decision.schedules.catalog.engines[str(decision.leaf["ENGINE"])]
    kernels = []
    for code in decision.schedules.build(decision.leaf):
        entry, shared = code.source.name, piece.region.name
        name = piece.name + (entry.removeprefix(shared) if entry.startswith(shared) else f"__{entry}")
        kernels.append(Kernel(name, piece, engine, dict(decision.leaf), code))
    return kernels


def compile(
    graph: Graph,
    target: str | Target | None = None,
    pins: Choices | str | None = None,
    *,
    policies: Sequence[str | int] | None = None,
    environment: bool = True,
) -> Plan:
    """Picks a leaf for each kernel of the graph. This needs no device and no toolchain.

    `policies` orders the selection policies by name or id. With `environment=False`, the variables that pin
    knobs or order policies are ignored.
    """
    return plan_of(Space(graph, target, pins, environment), {}, policies)


def rank_engines(
    graph: Graph, target: str | Target | None = None, pins: Choices | str | None = None
) -> dict[str, list[Engine]]:
    """For each kernel of the graph, the engines that can build it, in the order of the policies."""
    space = Space(graph, target, pins, environment=True)
    policies = ordered_policies(space.catalog, None, environment=True)
    partition, _ = _partition(space, {}, policies)
    ranked = {each.names: ranked_engines(each, policies) for each in partition.schedules}
    return {name: engines for names, engines in ranked.items() for name in names}


def plan_of(space: Space, fusions: Fusions, policies: Sequence[str | int] | None = None) -> Plan:
    _dump(space.graph)
    ordered = ordered_policies(space.catalog, policies, space.environment)
    partition, reasons = _partition(space, fusions, ordered)
    return Plan(space, partition, [choose(each, ordered) for each in partition.schedules], reasons)


def _partition(space: Space, fusions: Fusions, policies: Sequence[Policy]) -> tuple[Partition, FusionReasons]:
    answers: dict[Hashable, tuple[list[str], str, list[str]]] = {}

    def order(site: Site) -> list[str]:
        group = space.group(site)
        if group not in answers:
            answers[group] = order_fusions(space, site, policies)
        return answers[group][0]

    partition = space.partition(fusions, order)
    reasons = {}
    for name, group in partition.groups.items():
        if group in answers:
            values, decider, notes = answers[group]
            reasons[name] = (
                decider if values[0] == partition.fusions[group] else "needed by the pins",
                notes,
            )
    return partition, reasons


def _dump(graph: Graph) -> None:
    directory = env.log_graph_dir()
    if directory is None:
        return
    from forklab.graph import to_json

    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"graph_{graph.key}.json").write_text(to_json(graph), encoding="utf-8")
    except OSError as error:
        logs.warn(f"the graph was not written to FORKLAB_LOG_GRAPH_DIR: {error}")
