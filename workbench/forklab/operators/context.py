"""Operations with their parameters, for one chip: what can run them, and their binaries."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import Any, Self

from forklab import backends, logs, targets
from forklab.engines import Plan, compile
from forklab.engines.schedules import Schedules
from forklab.engines.space import Space
from forklab.errors import DeviceError, GraphError, KnobError, OperatorError
from forklab.export import KernelBinary, kernel_binaries
from forklab.graph import Graph
from forklab.knobs import Choices, KnobValue
from forklab.knobs.knob import suggestion
from forklab.knobs.pins import as_choices, qualify
from forklab.operators.registry import Operator, converter_of, operator, plain_name

log = logs.logger(__name__)


@dataclass(frozen=True)
class EngineCaps:
    """An engine has a score or a reason for declining, never both."""

    name: str
    case: str
    score: float | None
    reason: str = ""


@dataclass(frozen=True)
class Caps:
    """Whether an operation can be built. `engines` is in the order of trial, with those that decline last."""

    operator: str
    engines: tuple[EngineCaps, ...] = ()
    reason: str = ""  # why it cannot

    @property
    def supported(self) -> bool:
        return not self.reason

    @property
    def chosen(self) -> EngineCaps | None:
        return self.engines[0] if self.supported else None

    def __bool__(self) -> bool:
        return self.supported

    def __str__(self) -> str:
        rows = [(each.name, each.case or "-", each.reason or f"{each.score:g}") for each in self.engines]
        title = f"supported by {self.chosen.name}" if self.chosen else f"not supported: {self.reason}"
        return _table(
            f"{self.operator}: {title}", [("engine", "case", "score or reason"), *rows] if rows else []
        )


class Operation:
    """One operator with values for its parameters."""

    def __init__(self, kind: Operator, target: targets.Target) -> None:
        self.operator, self.target = kind, target
        self._knobs = {each.name: each for each in kind.parameters}
        self._values = {each.name: each.default for each in kind.parameters}

    @property
    def attributes(self) -> Any:
        """The enum of this operation's parameters."""
        return self.operator.attributes

    @property
    def parameters(self) -> Mapping[str, KnobValue]:
        return MappingProxyType(self._values)

    def __getitem__(self, key: str | enum.Enum) -> KnobValue:
        return self._values[self._name_of(key)]

    def __setitem__(self, key: str | enum.Enum, value: KnobValue) -> None:
        self.set({key: value})

    def set(self, values: Mapping[Any, Any] | None = None, /, **named: Any) -> Self:
        """Sets parameters by name or by enum: all of them, or none if one is wrong."""
        if not isinstance(values, Mapping | None):
            raise OperatorError(f"set takes a dict or keywords, as in set(batch=2), not {values!r}")
        given = {self._name_of(key): value for key, value in {**(values or {}), **named}.items()}
        try:
            self._values.update({name: self._knobs[name].check(value) for name, value in given.items()})
        except KnobError as error:
            raise OperatorError(f"{self.operator.name}: {error}") from None
        return self

    def apply(self, custom: object) -> Self:
        """Sets the parameters that a value of a registered type stands for."""
        return self.set(converter_of(type(custom))(custom))

    def graph(self) -> Graph:
        return Graph(self.operator.build(SimpleNamespace(**self._values)), name=self.operator.name)

    def caps(self) -> Caps:
        """Every engine's verdict. Nothing is compiled, and parameters that do not fit are a reason."""
        try:
            return self._caps(self._main_kernel(self.graph())[1])
        except GraphError as error:
            return Caps(self.operator.name, reason=str(error))

    def plan(self, pins: Choices | str | None = None) -> Plan:
        """The plan of the engine that `caps` chose, unless `pins` names another."""
        graph = self.graph()
        name, schedules = self._main_kernel(graph)
        caps = self._caps(schedules)
        if caps.chosen is None:
            raise OperatorError(str(caps))
        log.info("%s", caps)
        given = dict(as_choices(pins))
        engine = given.pop("ENGINE", caps.chosen.name)
        return compile(graph, self.target, {qualify(name, "ENGINE"): engine} | given)

    def binaries(self, pins: Choices | str | None = None, *, relocatable: bool = False) -> list[KernelBinary]:
        """The kernels to launch, in order."""
        return kernel_binaries(self.plan(pins), relocatable=relocatable)

    def __repr__(self) -> str:
        rows = [
            (knob.name, repr(value), "" if value == knob.default else repr(knob.default), knob.description)
            for knob, value in zip(self._knobs.values(), self._values.values(), strict=True)
        ]
        return _table(
            f"{self.operator.name} on {self.target}", [("parameter", "value", "default", ""), *rows]
        )

    def _name_of(self, key: object) -> str:
        if isinstance(key, enum.Enum) and not isinstance(key, self.attributes):
            raise OperatorError(f"{key} is not a parameter of {self.operator.name}")
        name = str(key.value if isinstance(key, enum.Enum) else key)
        if name not in self._knobs:
            raise OperatorError(
                f"{self.operator.name} has no parameter {name!r}; {suggestion(name, self._knobs)}"
            )
        return name

    def _main_kernel(self, graph: Graph) -> tuple[str, Schedules]:
        """The name and the tree of the kernel that does most of the arithmetic."""
        space = Space(graph, self.target, None, environment=False)
        pieces = space.partitioner.cut(lambda site: next(iter(space.fusion_options(site))))
        if not isinstance(pieces, tuple) or not pieces:
            raise GraphError("the operation computes nothing")
        piece = max(pieces, key=lambda each: (len(each.region.anchors), each.region.graph.flops))
        return piece.name, Schedules(space.catalog, piece.region, self.target, piece.fuse)

    def _caps(self, schedules: Schedules) -> Caps:
        scores = {engine.name: score for engine, score in schedules.engines}
        verdicts = []
        for name, engine in schedules.catalog.engines.items():
            reason = schedules.declined.get(name) or schedules.problem({"ENGINE": name}) or ""
            verdicts.append(EngineCaps(name, engine.case, None if reason else scores[name], reason))

        def turn(each: EngineCaps) -> tuple[float, ...]:
            listed = _position(each.case, self.operator.cases), _position(each.name, self.operator.engines)
            return (bool(each.reason), *listed, -(each.score or 0))

        is_taken = any(each.score is not None for each in verdicts)
        return Caps(
            self.operator.name, tuple(sorted(verdicts, key=turn)), "" if is_taken else "every engine declines"
        )


class Context:
    """Operations for one chip: "gfx1100", "MLSS_GFX1100", "sm_90", or "auto" for the best present."""

    def __init__(self, chip: str | targets.Target, *names: str) -> None:
        if not names:
            raise OperatorError(
                'a context needs a chip and at least one operator, as in Context("gfx942", "MHA")'
            )
        self.target = _target_of(chip)
        self.operations = tuple(Operation(operator(name), self.target) for name in names)

    def __getitem__(self, key: int | str) -> Operation:
        """An operation by its position, or by its operator's name if only one has it."""
        found = [
            each
            for position, each in enumerate(self.operations)
            if key in (position, position - len(self.operations))
            or plain_name(key) == plain_name(each.operator.name)
        ]
        if len(found) != 1:
            listed = ", ".join(f"{position}: {each.operator.name}" for position, each in enumerate(self))
            raise OperatorError(
                f"{key!r} names {len(found)} of this context's operations, which are {listed}"
            )
        return found[0]

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.operations)

    def caps(self) -> list[Caps]:
        return [each.caps() for each in self]

    def binaries(self, *, relocatable: bool = False) -> list[list[KernelBinary]]:
        """For each operation, the kernels to launch."""
        return [each.binaries(relocatable=relocatable) for each in self]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self))


def _target_of(chip: str | targets.Target) -> targets.Target:
    if isinstance(chip, targets.Target):
        return chip
    name = plain_name(chip).lower()
    if name not in ("auto", "gfxautofind"):
        return targets.target(f"gfx{name}" if f"gfx{name}" in targets.TARGETS else name)
    found = backends.default_target()
    if found.backend == "cpu":
        raise DeviceError("no GPU was found; name a chip, such as gfx1100 or sm_90")
    return found


def _position(name: str, order: Sequence[str]) -> int:
    return order.index(name) if name in order else len(order)


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([title, *(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)])
