"""The statements of the tile level, and the program that holds them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from forklab.knobs.schedule import Stage
from forklab.targets import Instruction
from forklab.tile.index import Axis, Index, Symbol
from forklab.tile.memory import Array, Buffer
from forklab.tile.values import Load, Value, Variable, loads, spell


class Statement:
    """`str` gives a statement's own line; `body` is what is nested under it."""

    body: tuple[Statement, ...] = ()

    @property
    def values(self) -> tuple[Value, ...]:
        """What it reads, apart from its body."""
        return ()


Kind = TypeVar("Kind", bound=Statement)


def _declared(variable: Variable) -> str:
    return f"{variable}: {variable.dtype}[{', '.join(map(str, variable.axes))}]"


@dataclass(frozen=True)
class Let(Statement):
    symbol: Symbol
    index: Index

    def __str__(self) -> str:
        return f"{self.symbol} = {self.index}"


@dataclass(frozen=True)
class Assign(Statement):
    """The value may lack some of the variable's axes."""

    variable: Variable
    value: Value

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    def __str__(self) -> str:
        return f"{_declared(self.variable)} = {spell(self.value)}"


@dataclass(frozen=True)
class Tiling:
    """How a dot is shared out. Workers are warps under an instruction, and threads without one."""

    instruction: Instruction | None = None
    rows: int = 1
    columns: int = 1
    depth: int = 1  # workers along the summed axis
    registers: int = 1  # separate running sums in each worker

    @property
    def is_asynchronous(self) -> bool:
        return self.instruction is not None and self.instruction.warps > 1

    def __repr__(self) -> str:
        unit = f"warps of {self.instruction}" if self.instruction else "threads"
        grid = f"{self.rows}x{self.columns}" + (f"x{self.depth}" if self.depth > 1 else "")
        return f"{grid} {unit}" + (f", {self.registers} running sums" if self.registers > 1 else "")


@dataclass(frozen=True)
class Dot(Statement):
    """variable[rows, columns] += sum over `axis` of a[rows, axis] * b[columns, axis]."""

    variable: Variable
    a: Value
    b: Value
    axis: Axis
    tiling: Tiling
    fresh: bool  # it starts from zero, not from what the variable holds

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.a, self.b)

    def __str__(self) -> str:
        start = f"{_declared(self.variable)} =" if self.fresh else f"{self.variable} +="
        return f"{start} dot over {self.axis} on {self.tiling}\n  a: {spell(self.a)}\n  b: {spell(self.b)}"


@dataclass(frozen=True)
class Fold(Statement):
    """Fold `value` along `axis` into `variable`, by "add", "max" or "min"."""

    variable: Variable
    function: str
    value: Value
    axis: Axis

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    def __str__(self) -> str:
        return f"{self.variable} {self.function}= over {self.axis}: {spell(self.value)}"


@dataclass(frozen=True)
class Scale(Statement):
    """Multiply a running sum. Unlike an assignment, this leaves it free to be kept in parts."""

    variable: Variable
    factor: Value

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.factor,)

    def __str__(self) -> str:
        return f"{self.variable} *= {spell(self.factor)}"


@dataclass(frozen=True)
class Store(Statement):
    """Write, or atomically add, `value` to the elements that `place` would read."""

    place: Load
    value: Value
    atomic: bool = False
    via: str = ""  # the STORE knob

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    def __str__(self) -> str:
        verb = "atomic add" if self.atomic else "store" + (f" via {self.via}" if self.via else "")
        return f"{verb} {self.place} = {spell(self.value)}"


@dataclass(frozen=True)
class Ring:
    """Room in fast memory for the tiles of `stage.depth` turns."""

    name: str
    stage: Stage


@dataclass(frozen=True)
class Prefetch(Statement):
    """For the rest of this body, these loads are served from one slot of the ring."""

    ring: Ring
    loads: tuple[Load, ...]

    def __str__(self) -> str:
        return f"stage {self.ring.name} as {self.ring.stage}: {', '.join(map(str, self.loads))}"


@dataclass(frozen=True)
class Cut:
    """The start of `axis`, cut into `pieces` runs, each as long as the axis `part`."""

    axis: Axis
    pieces: int
    part: Axis

    def __repr__(self) -> str:
        return f"{self.axis} in {self.pieces} of {self.part.size}"


@dataclass(frozen=True)
class Share(Statement):
    """Deal `value` out over a cluster: the cuts make one slice for each rank, in row-major order.

    Each block then finds, at `array[sender]`, its own slice of what every block had. Along a cut whose axis
    is not among `axes`, all ranks get the same.
    """

    array: Array
    axes: tuple[Axis, ...]
    cuts: tuple[Cut, ...]
    value: Value

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    def __str__(self) -> str:
        return f"share {self.array} = {spell(self.value)}, cut {list(self.cuts)}"


@dataclass(frozen=True)
class Warm(Statement):
    """The first blocks of the grid ask, between them, for all of an input to be brought into the L2 cache."""

    buffer: Buffer

    def __str__(self) -> str:
        return f"warm {self.buffer.name}"


@dataclass(frozen=True)
class Baton(Statement):
    """Groups of four warps run what lies between "take" and "pass" one after another, round and round.

    One group's dots then run beside another's arithmetic, not beside its dots.
    """

    verb: str

    def __str__(self) -> str:
        return f"{self.verb} the baton"


@dataclass(frozen=True)
class Team(Statement):
    """Of a block's two teams, this one runs the body. The other takes over after the body's last dot.

    What follows that dot therefore runs beside the other team's dots. The teams share their shared memory.
    """

    number: Index
    body: tuple[Statement, ...] = ()

    def __str__(self) -> str:
        return f"team {self.number}:"


@dataclass(frozen=True)
class Loop(Statement):
    symbol: Symbol
    start: Index
    stop: Index
    step: int
    body: tuple[Statement, ...] = ()

    def __str__(self) -> str:
        return f"for {self.symbol} in {self.start} .. {self.stop}" + (
            f" by {self.step}:" if self.step > 1 else ":"
        )


@dataclass(frozen=True)
class When(Statement):
    """Run the body if a test on indices holds. The test has no axes, so a whole block agrees on it."""

    condition: Value
    body: tuple[Statement, ...] = ()

    def __str__(self) -> str:
        return f"if {spell(self.condition)}:"


@dataclass(frozen=True)
class LastArrival(Statement):
    """Add `amount` to a zeroed i32 counter. The block that brings it to `total` resets it and runs the body,
    in which it sees all that the others stored before they arrived."""

    counter: Load
    amount: Index
    total: int
    body: tuple[Statement, ...] = ()

    def __str__(self) -> str:
        return f"if ({self.counter} += {self.amount}) reaches {self.total}:"


@dataclass(frozen=True)
class Program:
    """One kernel. The body runs once for each value of `block` and of the cluster's `ranks`."""

    name: str
    body: tuple[Statement, ...]
    block: Symbol
    threads: int
    producers: int = 0  # warps, on top of `threads`, that only fill rings
    ranks: tuple[Symbol, ...] = ()  # a block's place in its cluster, fastest first
    multicast: bool = False  # a staged load is shared by the ranks that it does not mention
    dependent: bool = False  # it may start before the kernel ahead of it ends
    blocks_per_unit: int = 1  # how many blocks should fit on one multiprocessor
    teams: int = 1  # sets of `threads` threads, which take turns

    @property
    def computing_threads(self) -> int:
        return self.threads * self.teams

    @property
    def cluster(self) -> int:
        return math.prod(rank.high + 1 for rank in self.ranks)

    @property
    def blocks(self) -> int:
        return (self.block.high + 1) * self.cluster

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The kernel's arguments: inputs, outputs, then workspace."""
        found = dict.fromkeys(place.array.buffer for place in places(self.body))
        order = {"input": 0, "produced": 0, "output": 1, "scratch": 2, "zeroed": 2}
        arguments = [buffer for buffer in found if buffer.role in order]
        return tuple(sorted(arguments, key=lambda buffer: (order[buffer.role], buffer.slot, buffer.name)))

    def __str__(self) -> str:
        axes = dict.fromkeys(
            axis for each in flatten(self.body) for value in each.values for axis in value.axes
        )
        lines = [
            f"{self.blocks} blocks of {'2 teams of ' * (self.teams > 1)}{self.threads} threads"
            + (f" and {self.producers} producer warps" if self.producers else "")
            + (f", in clusters of {self.cluster}" if self.cluster > 1 else ""),
            *(f"{each.role} {each.name}: {each.dtype}[{each.size}]" for each in self.buffers),
            "axes " + ", ".join(f"{axis}: {axis.size}" for axis in axes),
        ]
        return "\n".join([f"kernel {self.name}", *(f"  # {line}" for line in lines), *listing(self.body)])


def flatten(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones included, in order."""
    for statement in body:
        yield statement
        yield from flatten(statement.body)


def every(kind: type[Kind], body: Iterable[Statement]) -> list[Kind]:
    """The statements of one kind, nested ones included, in order."""
    return [each for each in flatten(body) if isinstance(each, kind)]


def stages(body: Iterable[Statement]) -> bool:
    """Whether anything in it goes through a ring."""
    return bool(every(Prefetch, body))


def places(body: Iterable[Statement]) -> Iterator[Load]:
    """Every access to an array: loads, stores and counters."""
    for statement in flatten(body):
        yield from loads(*statement.values)
        if isinstance(statement, Store):
            yield statement.place
        elif isinstance(statement, LastArrival):
            yield statement.counter


def listing(body: Iterable[Statement], depth: int = 1) -> Iterator[str]:
    for statement in body:
        yield from ("  " * depth + line for line in str(statement).splitlines())
        yield from listing(statement.body, depth + 1)
