"""What the scheduler knows at one point of a kernel, and the scheduled statements so far."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from forklab.backends.code import TensorMap
from forklab.backends.gpu.homes import Homes
from forklab.backends.gpu.layout import Layout
from forklab.backends.gpu.scheduled import Declare, DotWait, Intrinsic, Pointer, Registers
from forklab.backends.gpu.shared import SharedMemory, SharedTile, shared_tile
from forklab.dtypes import DType
from forklab.errors import ScheduleError
from forklab.targets import Target
from forklab.tile import Array, Buffer, Index, Load, Program, Symbol, Value
from forklab.tile.statements import Let, Loop, Statement, When, flatten
from forklab.tile.values import Variable

MOST_WORDS = 1024  # of one tile in one thread: far past what fits, but compilers stall on much more
RESERVED_NAMES = {"smem", "thread", "warp", "lane", "block", "producer", "address", "min", "max", *"rsij"}


@dataclass
class Scope:
    """What holds in one body, and in the bodies inside it."""

    staged: dict[Load, Load] = field(default_factory=dict)  # a load, and its copy in shared memory
    fetched: dict[tuple[Load, Layout], Registers] = field(default_factory=dict)
    converted: dict[tuple[Variable, Layout], Registers] = field(default_factory=dict)
    waited: bool = False  # for the kernel ahead
    repeats: bool = False
    left_rings: bool = False  # whether every warp is known to have read them for the last time

    def forget(self, array: Array) -> None:
        """What was fetched from an array is out of date once it is written."""
        name = array.buffer.name
        for key in [each for each in self.fetched if each[0].array.buffer.name == name]:
            del self.fetched[key]

    def forget_conversions(self, variable: Variable) -> None:
        for key in [each for each in self.converted if each[0] is variable]:
            del self.converted[key]


@dataclass(eq=False)
class Flight:
    """An asynchronous dot that has not been waited for, and what must happen once it has."""

    target: Registers
    operands: tuple[Registers | Buffer, ...]
    then: list[Statement] = field(default_factory=list)


class State:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.homes = Homes(program, target.lanes)
        self.hardware_block = Symbol("hardware_block", 0, program.blocks - 1)
        self.computing = program.computing_threads
        self.thread = Symbol("thread", 0, self.computing + program.producers * target.lanes - 1)
        self.lane = Symbol("lane", 0, target.lanes - 1)
        self.team = Symbol("team", 0, program.teams - 1)
        self.warp = Symbol(
            "team_warp" if program.teams > 1 else "warp", 0, program.threads // target.lanes - 1
        )
        self.scope = Scope()
        self.memory = SharedMemory()
        self.variables: dict[Variable, Registers] = {}
        self.mailboxes: dict[Array, tuple[SharedTile, Pointer]] = {}  # with the barrier that counts the mail
        self.prefilled: set[Registers] = set()  # with a load's fill, which its guards then leave in place
        self.tensor_maps: list[TensorMap] = []
        self.flights: list[Flight] = []
        self.rings_done = False
        self.has_scratch = False
        self.before_computed_dot: list[Statement] = []
        self.statements: list[Statement] = []
        named = (each.symbol for each in flatten(program.body) if isinstance(each, Let | Loop))
        self._names = {each.name for each in program.buffers} | RESERVED_NAMES
        self._names |= {each.name for each in (self.team, self.warp, *program.ranks, *named)}

    def emit(self, statement: Statement) -> None:
        self.statements.append(statement)

    def call(self, function: str, *arguments: Index | int | Pointer | TensorMap, note: str = "") -> None:
        self.emit(Intrinsic(function, arguments, note))

    @contextmanager
    def nested(
        self, wrap: Callable[[tuple[Statement, ...]], Statement], *, repeats: bool = False
    ) -> Iterator[None]:
        outside, scope = self.statements, self.scope
        self.statements = []
        self.scope = Scope(
            dict(scope.staged),
            dict(scope.fetched),
            {},
            scope.waited,
            scope.repeats or repeats,
            scope.left_rings,
        )
        yield
        statement = wrap(tuple(self.statements))
        self.statements, self.scope = outside, scope
        scope.converted.clear()
        if statement.body:
            self.emit(statement)

    @contextmanager
    def unstaged(self) -> Iterator[None]:
        """While this lasts, loads go to global memory even if a ring holds them."""
        staged, self.scope.staged = self.scope.staged, {}
        yield
        self.scope.staged = staged

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.nested(lambda body: When(condition, body))

    def name(self, stem: str) -> str:
        numbered = (f"{stem}{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([stem], numbered) if each not in self._names)
        self._names.add(name)
        return name

    def registers(self, stem: str, dtype: DType, layout: Layout) -> Registers:
        registers = Registers(self.name(stem), dtype, layout)
        if registers.words > MOST_WORDS:
            raise ScheduleError(
                f"{stem} would take {registers.words} registers a thread; {MOST_WORDS} is the most"
            )
        self.emit(Declare(registers))
        return registers

    def barrier(self, note: str = "") -> None:
        """Of all the threads that compute one tile."""
        if self.program.teams > 1:
            self.call("team_barrier", self.team, self.program.threads, note=note)
        elif self.program.producers:
            self.call("consumer_barrier", self.program.threads, note=note)
        else:
            self.call("__syncthreads", note=note)

    def scratch(
        self, stem: str, dtype: DType, shape: tuple[int, ...], *, per_warp: bool = False
    ) -> SharedTile:
        return self.reserve(shared_tile(self.name(stem), dtype, shape), per_warp=per_warp)

    def reserve(self, tile: SharedTile, *, per_warp: bool = False) -> SharedTile:
        """Find room for `tile`, and wait until it may be written."""
        overlaid = self.rings_done and bool(self.memory.rings)
        if (overlaid and not self.scope.left_rings) or (self.scope.repeats and not per_warp):
            self.settle()
            self.barrier()
        self.scope.left_rings |= overlaid
        self.has_scratch = True
        (self.memory.overlay if overlaid else self.memory.lasting).append(tile.buffer)
        return tile

    def touch(self, place: Load) -> None:
        """Under a dependent launch, only the graph's own inputs may be touched before the wait."""
        if (
            self.program.dependent
            and not self.scope.waited
            and place.array.buffer.role not in ("input", "shared")
        ):
            self.call("wait_for_previous_kernel")
            self.scope.waited = True

    def settle(self, needed: Registers | None = None, *, writing: bool = False) -> None:
        """Wait for the asynchronous dots up to the last that uses `needed`, or for all of them."""
        blocking = [
            position + 1
            for position, flight in enumerate(self.flights)
            if needed is None or needed is flight.target or (writing and needed in flight.operands)
        ]
        if blocking:
            finished, self.flights = self.flights[: blocking[-1]], self.flights[blocking[-1] :]
            in_use = {each for flight in self.flights for each in (flight.target, *flight.operands)}
            used = (each for flight in finished for each in (flight.target, *flight.operands))
            free = dict.fromkeys(each for each in used if isinstance(each, Registers) and each not in in_use)
            self.emit(DotWait(len(self.flights), tuple(free)))
            self.statements += [statement for flight in finished for statement in flight.then]
