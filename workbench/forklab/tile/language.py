"""The small Python language in which tile programs are written. Calls append statements to a kernel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from forklab.dtypes import DType, arithmetic_type, f32
from forklab.errors import TileError
from forklab.knobs.schedule import Stage
from forklab.tile import statements as ir
from forklab.tile.index import Axis, Index, Symbol, index
from forklab.tile.memory import Array
from forklab.tile.values import Constant, Load, Read, Value, Variable, cast, load, loads

IDENTITIES = {"add": 0.0, "max": -math.inf, "min": math.inf}


class Kernel:
    """A program under construction. `for` over `loop`, and `with` on `when`, record their body once."""

    def __init__(
        self,
        name: str,
        threads: int,
        *,
        producers: int = 0,
        dependent: bool = False,
        blocks_per_unit: int = 1,
        teams: int = 1,
    ) -> None:
        self._program = ir.Program(
            name,
            (),
            Symbol("block", 0, 0),
            threads,
            producers,
            dependent=dependent,
            blocks_per_unit=blocks_per_unit,
            teams=teams,
        )
        self._bodies: list[list[ir.Statement]] = [[]]
        self._names: Counter[str] = Counter()

    def finish(self) -> ir.Program:
        return replace(self._program, body=tuple(self._bodies[0]))

    def launch(self, count: int) -> Symbol:
        """Run the program on `count` blocks, or clusters of blocks. Returns this one's number."""
        self._program = replace(self._program, block=Symbol("block", 0, count - 1))
        return self._program.block

    def cluster(self, name: str, size: int, *, multicast: bool = False) -> Index:
        """Add a side to the cluster. Returns this block's rank along it."""
        if size == 1:
            return index(0)
        rank = Symbol(self._fresh(name), 0, size - 1)
        self._program = replace(self._program, ranks=(*self._program.ranks, rank), multicast=multicast)
        return rank

    def axis(self, name: str, size: int, threads: int | None = None) -> Axis:
        return Axis(self._fresh(name), size, threads)

    def let(self, name: str, value: Index, high: int | None = None) -> Index:
        """Name an index. `high` states a bound that is tighter than its form shows."""
        if not value.terms:
            return value
        symbol = Symbol(self._fresh(name), value.low, value.high if high is None else min(high, value.high))
        self._add(ir.Let(symbol, value))
        return symbol + 0

    def loop(self, name: str, start: Index | int, stop: Index | int, step: int = 1) -> Iterator[Index]:
        start, stop = index(start), index(stop)
        if (stop - start).high <= 0:
            return
        if not (stop - start).terms and (stop - start).constant <= step:
            yield start  # one turn needs no loop, and what it loads stays in registers for what follows
            return
        symbol = Symbol(self._fresh(name), start.low, stop.high - 1)
        with self._nested(lambda body: ir.Loop(symbol, start, stop, step, body)):
            yield symbol + 0

    def when(self, condition: Value) -> AbstractContextManager[None]:
        if condition.axes:
            raise TileError(f"a condition must be the same for the whole tile, but {condition} is not")
        return self._nested(lambda body: ir.When(condition, body))

    def last_to_arrive(self, counter: Load, amount: Index | int, total: int) -> AbstractContextManager[None]:
        return self._nested(lambda body: ir.LastArrival(counter, index(amount), total, body))

    def hold(self, name: str, value: Value, axes: tuple[Axis, ...] | None = None) -> Read:
        """Compute `value` now and keep it. A formula that reads it sees what later calls put there."""
        held = Read(Variable(self._fresh(name), value.axes if axes is None else axes, value.dtype))
        self.assign(held, value)
        return held

    def assign(self, held: Read, value: Value) -> None:
        _require_axes(value, held.variable.axes)
        self._add(ir.Assign(held.variable, cast(value, held.dtype)))

    def accumulator(
        self, name: str, axes: tuple[Axis, ...], dtype: DType = f32, function: str = "add"
    ) -> Read:
        return self.hold(name, Constant(IDENTITIES[function], dtype), axes)

    def dot(
        self, into: Read, a: Value, b: Value, axis: Axis, tiling: ir.Tiling, *, fresh: bool = False
    ) -> None:
        """into[rows, columns] += a[rows, axis] * b[columns, axis], or `=` if `fresh`."""
        rows, columns = into.variable.axes
        _require_axes(a, (rows, axis))
        _require_axes(b, (columns, axis))
        if tiling.instruction:
            a, b = cast(a, tiling.instruction.operand), cast(b, tiling.instruction.operand)
        self._add(ir.Dot(into.variable, a, b, axis, tiling, fresh))

    def fold(self, into: Read, value: Value, axis: Axis, function: str = "add") -> None:
        _require_axes(value, (*into.variable.axes, axis))
        self._add(ir.Fold(into.variable, function, value, axis))

    def reduce(self, name: str, value: Value, axis: Axis, function: str = "add") -> Read:
        """`value` folded along `axis`, across the block."""
        kept = tuple(each for each in value.axes if each is not axis)
        total = self.accumulator(name, kept, arithmetic_type(value.dtype), function)
        self.fold(total, value, axis, function)
        return total

    def scale(self, held: Read, factor: Value) -> None:
        _require_axes(factor, held.variable.axes)
        self._add(ir.Scale(held.variable, factor))

    def ring(self, name: str, stage: Stage) -> ir.Ring:
        return ir.Ring(self._fresh(name), stage)

    def stage(self, ring: ir.Ring, *values: Value) -> None:
        """Bring the loads under `values` through the ring. With no transport they stay direct."""
        tiles = tuple(each for each in loads(*values) if each.axes)
        if ring.stage.transport and tiles:
            self._add(ir.Prefetch(ring, tiles))

    def share(self, name: str, held: Read, cuts: Sequence[ir.Cut] | None = None) -> list[Value]:
        """What each block of the cluster holds: this block's slice of it under `cuts`, or else all of it."""
        axes, blocks = held.variable.axes, self._program.cluster
        if cuts is None:
            everyone = Axis("rank", 1)
            cuts = [*(ir.Cut(axis, 1, axis) for axis in axes), ir.Cut(everyone, blocks, everyone)]
        if math.prod(cut.pieces for cut in cuts) != blocks:
            raise TileError(f"the cuts {list(cuts)} do not make one slice for each of {blocks} blocks")
        parts = [next(cut.part for cut in cuts if cut.axis is axis) for axis in axes]
        shape = (blocks, *(part.size for part in parts))
        array = Array.workspace(self._fresh(name), "shared", held.dtype, shape)
        self._add(ir.Share(array, axes, tuple(cuts), held))
        return [load(array, sender, *parts) for sender in range(blocks)]

    @contextmanager
    def baton(self, wanted: bool = True) -> Iterator[None]:
        """Groups of warps take turns at what is inside."""
        if wanted:
            self._add(ir.Baton("take"))
        yield
        if wanted:
            self._add(ir.Baton("pass"))

    def team(self, number: Index) -> AbstractContextManager[None]:
        """Where a block has two teams, they take what is inside by turns: this is the `number`th."""
        teams = self._program.teams
        return self._nested(lambda body: ir.Team(number % teams, body)) if teams > 1 else nullcontext()

    def store(self, place: Load, value: Value, *, via: str = "") -> None:
        self._add(ir.Store(place, cast(value, place.dtype), via=via))

    def atomic_add(self, place: Load, value: Value) -> None:
        self._add(ir.Store(place, cast(value, place.dtype), atomic=True))

    def _add(self, statement: ir.Statement) -> None:
        self._bodies[-1].append(statement)

    @contextmanager
    def _nested(self, wrap: Callable[[tuple[ir.Statement, ...]], ir.Statement]) -> Iterator[None]:
        self._bodies.append([])
        yield
        statement = wrap(tuple(self._bodies.pop()))
        if not (isinstance(statement, ir.When) and isinstance(statement.condition, Constant)):
            self._add(statement)
        elif statement.condition.number:
            self._bodies[-1].extend(statement.body)

    def _fresh(self, name: str) -> str:
        if not (name.isascii() and name.isidentifier()):
            raise TileError(f"{name!r} cannot name part of a kernel: use letters, digits and '_'")
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"


def _require_axes(value: Value, allowed: tuple[Axis, ...]) -> None:
    extra = [axis for axis in value.axes if axis not in allowed]
    if extra:
        raise TileError(f"a value over {list(value.axes)} cannot go where the axes are {list(allowed)}")
