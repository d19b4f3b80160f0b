"""From the tile level to the scheduled level: one walk over the program for each warp role."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from forklab.backends.code import Launch
from forklab.backends.gpu.budgets import register_budgets
from forklab.backends.gpu.copies import store_tensor
from forklab.backends.gpu.dots import schedule_dot
from forklab.backends.gpu.hoist import hoisted
from forklab.backends.gpu.homes import memory_order
from forklab.backends.gpu.mail import Mail
from forklab.backends.gpu.registers import exchange, materialise, resolve, write
from forklab.backends.gpu.rings import ProducedRings, SharedRings
from forklab.backends.gpu.scheduled import (
    Compute,
    DotWait,
    Elected,
    Keep,
    Pointer,
    Registers,
    Role,
    Scheduled,
)
from forklab.backends.gpu.state import State
from forklab.errors import ScheduleError
from forklab.targets import Target
from forklab.tile import (
    Buffer,
    Constant,
    Index,
    Program,
    Read,
    Symbol,
    Value,
    ceil_div,
    less,
    minimum,
    unravel,
    where,
)
from forklab.tile import statements as ir
from forklab.tile.values import Variable, walk

KEPT_UNPACKED = 40  # a thread's share of a row: past this, unpacked copies would crowd out other blocks


def schedule(program: Program, target: Target) -> Scheduled:
    threads = program.computing_threads + program.producers * target.lanes
    if program.threads % target.lanes or threads > target.threads_per_block:
        raise ScheduleError(
            f"a block is whole warps of {target.lanes} threads, {target.threads_per_block} at most"
        )
    if program.cluster > target.largest_cluster:
        raise ScheduleError(f"clusters on {target} hold {target.largest_cluster} blocks at most")
    if program.teams > 1:
        _check_teams(program)
    state = State(program, target)
    symbols = (program.block, *reversed(program.ranks))
    for symbol, digit in zip(
        symbols, unravel(state.hardware_block, tuple(each.high + 1 for each in symbols)), strict=True
    ):
        state.emit(ir.Let(symbol, digit))
    if target.has_dependent_launch:
        state.call("let_next_kernel_start")
    mail = Mail(state)
    if program.producers:
        _with_roles(state, mail)
    else:
        _Consumer(state, SharedRings(state), mail).run()
    if state.memory.bytes > target.shared_bytes:
        raise ScheduleError(
            f"{state.memory.bytes} bytes of shared memory exceed {target}'s {target.shared_bytes}"
        )
    return Scheduled(
        program.name,
        hoisted(state.statements, program, target),
        Launch(program.blocks, threads, state.memory.bytes, program.cluster, program.dependent),
        program.blocks_per_unit,
        (*program.buffers, *state.tensor_maps),
        state.memory.offsets(),
        state.warp,
        state.lane,
    )


def _check_teams(program: Program) -> None:
    if program.teams > 2 or not program.producers:
        raise ScheduleError("teams come in twos, and need producer warps")
    if any(isinstance(each, ir.Share | ir.LastArrival | ir.Baton) for each in ir.flatten(program.body)):
        raise ScheduleError("teams cannot share their results with other blocks, or pass a baton")
    in_teams = {id(each) for team in ir.every(ir.Team, program.body) for each in ir.flatten(team.body)}
    work = (each for each in ir.flatten(program.body) if each.values or isinstance(each, ir.Prefetch))
    if not all(id(each) in in_teams for each in work):
        raise ScheduleError("in a block of two teams, all work on tiles belongs to one of them")


def _with_roles(state: State, mail: Mail) -> None:
    program, rings = state.program, ProducedRings(state)
    lean, rich = register_budgets(
        state.computing, program.producers, program.blocks_per_unit, not rings.one_thread, state.target
    )
    warp = Symbol("producer", 0, program.producers - 1)
    before_roles, state.statements = state.statements, []
    with state.nested(lambda body: Role("producer", warp, state.computing // state.target.lanes, body)):
        if lean < rich:
            state.call("give_registers", lean)
        with state.when(less(warp, 1) & Elected() if rings.one_thread else less(0, 1)):
            _only_stages(state, rings.produce, program.body)
            rings.drain()
        mail.stand_by()
        mail.leave()
    with state.nested(lambda body: Role("consumer", state.warp, 0, body)):
        if lean < rich:
            state.call("take_registers", rich)
        _Consumer(state, rings, mail).run()
    # The setup comes first, but only now are the tensor maps known.
    roles, state.statements = state.statements, before_roles
    rings.initialise()
    state.statements += roles


def _variables(statements: Sequence[ir.Statement]) -> dict[Variable, None]:
    """Those that the statements read or write, in order."""
    written = [
        each.variable for each in statements if isinstance(each, ir.Assign | ir.Dot | ir.Fold | ir.Scale)
    ]
    read = [value.variable for each in statements for value in walk(*each.values) if isinstance(value, Read)]
    return dict.fromkeys(written + read)


def _only_stages(state: State, stage: Callable[[ir.Prefetch], None], body: Sequence[ir.Statement]) -> None:
    """The program with all but its stages left out."""
    for statement in body:
        if isinstance(statement, ir.Let):
            state.emit(statement)
        elif isinstance(statement, ir.Prefetch):
            stage(statement)
        elif isinstance(statement, ir.Team):
            _only_stages(state, stage, statement.body)
        elif isinstance(statement, ir.Loop | ir.When) and ir.stages(statement.body):
            with state.nested(lambda inner, outer=statement: replace(outer, body=inner)):  # type: ignore[misc]
                _only_stages(state, stage, statement.body)


class _Consumer:
    """Schedules what the computing warps do."""

    def __init__(self, state: State, rings: SharedRings | ProducedRings, mail: Mail) -> None:
        self.state, self.rings, self.mail = state, rings, mail
        statements = list(ir.flatten(state.program.body))
        self._has = {type(each) for each in statements}
        self._last_of_team: ir.Statement | None = None  # after it, the other team takes over
        self._stores_tensors = any(isinstance(each, ir.Store) and each.via == "tma" for each in statements)

    def run(self) -> None:
        state = self.state
        if state.program.teams > 1:
            warp = Symbol("warp", 0, state.computing // state.target.lanes - 1)
            state.emit(ir.Let(state.team, warp // (state.warp.high + 1)))
            state.emit(ir.Let(state.warp, warp % (state.warp.high + 1)))
        if ir.Baton in self._has:
            with state.when(less(state.warp.high - 4, state.warp)):
                state.call("pass_baton", 0)
        self._body(state.program.body, outermost=True)
        state.settle()
        if ir.Baton in self._has:
            with state.when(less(state.warp, 4)):
                state.call("take_baton", 0)
        if self._stores_tensors:
            state.call("tensor_store_wait", 0)
        self.mail.leave()

    def _body(self, body: Sequence[ir.Statement], *, outermost: bool = False) -> None:
        state = self.state
        held: list[tuple[ir.Prefetch, Index]] = []
        for position, statement in enumerate(body):
            if outermost:
                state.rings_done = state.rings_done or not (held or self._uses_rings(body[position:]))
            if isinstance(statement, ir.Prefetch) and isinstance(self.rings, ProducedRings):
                held.append((statement, self.rings.consume(statement)))
            else:
                self._statement(statement)
            self._hand_over_after(statement)
            needed = set(ir.places(body[position + 1 :])) if held else set()
            for prefetch, slot in [each for each in held if needed.isdisjoint(each[0].loads)]:
                held.remove((prefetch, slot))
                self._release(prefetch, slot)

    def _uses_rings(self, body: Sequence[ir.Statement]) -> bool:
        staged = self.state.scope.staged
        return ir.stages(body) or (bool(staged) and not staged.keys().isdisjoint(ir.places(body)))

    def _release(self, prefetch: ir.Prefetch, slot: Index) -> None:
        """Now, or once the last asynchronous dot that reads the slot has been waited for."""
        assert isinstance(self.rings, ProducedRings)
        tiles = {copy.tile.buffer for copy in self.rings.copies(prefetch)}
        readers = [flight for flight in self.state.flights if not tiles.isdisjoint(flight.operands)]
        fetched = any(place.array.buffer in tiles for place, _ in self.state.scope.fetched)
        if self.rings.one_thread and (fetched or not readers):
            # A release can overtake this warp's loads from the slot, and so can the copy engine's refill.
            self.state.call("fence_async_proxy")
        (readers[-1].then if readers else self.state.statements).append(
            self.rings.release(prefetch.ring, slot)
        )
        for source in prefetch.loads:
            self.state.scope.staged.pop(source, None)

    def _statement(self, statement: ir.Statement) -> None:
        state = self.state
        match statement:
            case ir.Let():
                state.emit(statement)
            case ir.Assign(variable, value):
                self._assign(variable, value)
            case ir.Scale(variable, factor):
                held = state.variables[variable]
                self._set(variable, held * resolve(state, factor, held.layout))
            case ir.Fold(variable, function, value, axis):
                over = state.homes.of_axes((*variable.axes, axis))
                value = resolve(state, value, over)
                state.emit(Compute(self._writable(variable), value, over, function))
                if ir.Dot not in self._has and state.target.backend == "cuda":
                    packed = (
                        each for each in walk(value) if isinstance(each, Registers) and each.per_word > 1
                    )
                    state.statements += [Keep(each) for each in packed if each.layout.size > KEPT_UNPACKED]
            case ir.Dot(variable):
                state.scope.forget_conversions(variable)
                schedule_dot(state, statement, state.variables[variable])
            case ir.Store():
                self._store(statement)
            case ir.Share():
                self.mail.send(statement)
            case ir.Warm(buffer):
                self._warm(buffer)
            case ir.Baton(verb):
                group = state.warp // 4 + (verb == "pass")
                state.call(f"{verb}_baton", group % (state.program.threads // 128))
            case ir.Prefetch() if isinstance(self.rings, SharedRings):
                self.rings.fill_now(statement)
            case ir.Team():
                self._team(statement)
            case ir.Loop():
                self._loop(statement)
            case ir.When(_, body) if all(isinstance(each, ir.Assign) for each in body):
                # Dots that the branch does not depend on keep running through it.
                for variable in filter(state.variables.__contains__, _variables(body)):
                    state.settle(state.variables[variable], writing=True)
                with state.when(statement.condition):
                    self._body(body)
            case ir.When() | ir.LastArrival():
                state.settle()
                if isinstance(statement, ir.LastArrival):
                    state.touch(statement.counter)
                    if not any(each.name == "arrival" for each in state.memory.lasting):
                        state.memory.lasting.append(
                            Buffer("arrival", "shared", 0, statement.counter.dtype, 1, 4)
                        )
                with state.nested(lambda body: replace(statement, body=body)):
                    self._body(statement.body)
                    state.settle()

    def _assign(self, variable: Variable, value: Value) -> None:
        state = self.state
        layout, function = state.homes.of_variable(variable)
        if variable not in state.variables:
            state.variables[variable] = state.registers(variable.name, variable.dtype, layout)
        value = resolve(state, value, layout)
        if function == "add" and value != Constant(0, variable.dtype):
            for axis in (each for each in layout.axes if each not in variable.axes):
                value = where(less(axis, 1), value, 0)  # a sum held in parts gets the value in its first
        self._set(variable, value)

    def _set(self, variable: Variable, value: Value) -> None:
        held = self._writable(variable)
        self.state.emit(Compute(held, value, held.layout))

    def _writable(self, variable: Variable) -> Registers:
        self.state.settle(self.state.variables[variable], writing=True)
        self.state.scope.forget_conversions(variable)
        return self.state.variables[variable]

    def _store(self, store: ir.Store) -> None:
        state, place, value = self.state, store.place, store.value
        axes = tuple(dict.fromkeys(place.axes + value.axes))
        over = state.homes.of_axes(axes)
        if store.via == "tma":
            store_tensor(state, place, value, over)
            return
        if store.via == "smem":
            computed = materialise(state, f"{place.array}_tile", value, over)
            over = memory_order([place], axes, state.program.threads, hinted=False)
            value = exchange(state, computed, axes, over)
        write(state, place, value, over, "atomic add" if store.atomic else "store")
        state.scope.forget(place.array)

    def _warm(self, buffer: Buffer) -> None:
        """Each warp of the grid asks for one run of 16-byte units."""
        state = self.state
        warps, units = state.warp.high + 1, buffer.bytes // 16
        run = max(ceil_div(units, min(state.program.blocks, state.target.units) * warps), 32)
        first = (state.hardware_block * warps + state.warp) * run
        with state.when(less(first, units)), state.when(Elected()):
            start = Pointer(buffer, first * (128 // buffer.dtype.bits))
            state.call("warm_l2", start, minimum(units - first, run) * 16)

    def _team(self, team: ir.Team) -> None:
        """The teams meet once in each body: one has issued its dots, and the other has stored its results.

        So neither waits on a slot a lap early, and they never use the same shared memory at once.
        """
        state = self.state
        assert isinstance(self.rings, ProducedRings)
        on_rings = [each for each in team.body if ir.stages([each]) or ir.every(ir.Dot, [each])]
        if not on_rings:
            raise ScheduleError("a team needs a stage or a dot, after which the other takes over")
        other = (team.number + state.team) % 2
        with state.when(less(other, 1)):
            self._last_of_team, state.scope.repeats = on_rings[-1], True
            self._body(team.body)
            state.settle()
        with state.when(less(0, other)):
            _only_stages(state, self.rings.skip, team.body)
            if self._stores_tensors:
                state.call("tensor_store_wait", 0)
            state.call("consumer_barrier", state.computing, note="take over")

    def _hand_over_after(self, statement: ir.Statement) -> None:
        if statement is self._last_of_team:
            self._last_of_team = None
            if self.state.has_scratch:  # the dots may be reading it
                self.state.settle()
            self.state.call("consumer_barrier", self.state.computing, note="hand over")

    def _loop(self, loop: ir.Loop) -> None:
        state, rings = self.state, self.rings
        state.settle()
        if isinstance(rings, SharedRings) and (stages := rings.runs_ahead(loop)):
            with rings.pipelined(loop, stages):
                self._body([each for each in loop.body if each not in stages])
            return
        lagging = _lagging_rings(loop) if isinstance(rings, ProducedRings) else []
        with state.nested(lambda body: replace(loop, body=body), repeats=True):
            if lagging and isinstance(rings, ProducedRings):
                self._lagging_body(loop, rings, lagging)
            else:
                self._body(loop.body)
                state.settle()
        self._hand_over_after(loop)  # while its last dots still run
        state.settle()
        if lagging and isinstance(rings, ProducedRings):
            with state.when(less(loop.start, loop.stop)):
                state.statements += [rings.release_earlier(ring, 1) for ring in lagging]

    def _lagging_body(self, loop: ir.Loop, rings: ProducedRings, lagging: list[ir.Ring]) -> None:
        """Each turn's dots run on into the next turn, which then releases their slots."""
        state = self.state
        releases = tuple(rings.release_earlier(ring, 2) for ring in lagging)
        release = ir.When(less(loop.start, loop.symbol), releases)
        # A dot whose operands are computed waits for the one before, but only once they are ready.
        state.before_computed_dot = [DotWait(0, ()), release]
        for statement in loop.body:
            if isinstance(statement, ir.Prefetch):
                rings.consume(statement)
            else:
                self._statement(statement)
        if state.before_computed_dot:
            state.statements += [DotWait(len(state.flights), ()), release]
        state.before_computed_dot = []
        for flight in state.flights:
            flight.operands = ()  # their names end with the loop's body


def _lagging_rings(loop: ir.Loop) -> list[ir.Ring]:
    """The loop's rings, if it first takes a slot of each and then only adds to asynchronous sums."""
    stages = list(itertools.takewhile(lambda each: isinstance(each, ir.Prefetch), loop.body))
    rings = [each.ring for each in stages if isinstance(each, ir.Prefetch)]
    dots = [each for each in loop.body if isinstance(each, ir.Dot)]
    others = [each for each in loop.body[len(stages) :] if not isinstance(each, ir.Dot)]
    running = all(dot.tiling.is_asynchronous and not dot.fresh for dot in dots)
    plain = all(isinstance(each, ir.Fold) for each in others)
    apart = _variables(others).keys().isdisjoint(dot.variable for dot in dots)
    deep = all(ring.stage.depth > 2 for ring in rings) and len(set(rings)) == len(rings)
    return rings if dots and running and plain and apart and deep else []
