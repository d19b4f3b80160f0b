"""Ring buffers, filled either ahead of time by the warps that compute, or by producer warps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from forklab.backends.gpu.copies import Copy, copy_async, copy_tensor, copy_through_registers, land
from forklab.backends.gpu.homes import is_turned
from forklab.backends.gpu.scheduled import Count, Intrinsic, Pointer, Unrolled
from forklab.backends.gpu.shared import SharedTile, padded_tile, shared_tile
from forklab.backends.gpu.state import State
from forklab.dtypes import f64
from forklab.errors import ScheduleError
from forklab.knobs.schedule import Stage
from forklab.targets import Target
from forklab.tile import Buffer, Index, Symbol, less, load
from forklab.tile.access import contiguous_axis, is_minor, refusal, vector_width
from forklab.tile.cover import covers
from forklab.tile.index import index
from forklab.tile.statements import Dot, Let, Loop, Prefetch, Ring, Statement, every


def check_stage(stage: Stage, producers: int | None, target: Target) -> None:
    """The rules that tie a transport to a target and, unless they are undecided, to the producer warps."""
    if stage.transport and stage.transport not in target.transports:
        raise ScheduleError(
            f"{target} has no {stage.transport} transport; it has {', '.join(target.transports)}"
        )
    if producers is None:
        return
    if producers and not target.has_copy_engine:
        raise ScheduleError(f"{target} has no producer warps")
    if stage.transport == "smem-tma" and not producers:
        raise ScheduleError("smem-tma is issued by producer warps: add +p1 or +p4 to WORK")
    if producers and not stage.transport:
        raise ScheduleError("producer warps need a STAGE to fill")
    if stage.transport in ("smem", "pack") and stage.depth > 2 and not producers:
        raise ScheduleError(f"{stage.transport} holds one tile ahead in registers, so its depth is 1 or 2")


class Rings:
    """The tiles of every ring."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._tiles: dict[tuple[Ring, int, tuple[int, ...]], SharedTile] = {}
        dots = every(Dot, state.program.body)
        self._summed_by_threads = {dot.axis for dot in dots if is_turned(dot, state.program)}
        # Tensor cores read shared memory through another path than stores and cp.async write it.
        self.fenced = any(dot.tiling.is_asynchronous for dot in dots)

    def copies(self, prefetch: Prefetch) -> list[Copy]:
        """What the ring carries, the graph's inputs first. Minor loads that it cannot carry stay direct."""
        ring, found = prefetch.ring, []
        check_stage(ring.stage, self.state.program.producers, self.state.target)
        for position, (source, views) in enumerate(covers(prefetch.loads, ring.stage.transport)):
            if not source.axes:
                continue
            inner, reason = contiguous_axis(source), refusal(source, ring.stage.transport)
            if is_minor(next(iter(views))) and (reason or vector_width(source, inner) == 1):
                continue
            if reason:
                raise ScheduleError(reason)
            make = shared_tile
            if len(source.axes) == 2 and len(sides := set(source.axes) - self._summed_by_threads) == 1:
                # Registers can turn a tile on the way, and threads then read one term of many rows at once.
                make, inner = padded_tile, sides.pop()
            order = tuple(sorted(source.axes, key=lambda axis: axis is inner))
            key = (ring, position, (ring.stage.depth, *(axis.size for axis in order)))
            if key not in self._tiles:
                self._tiles[key] = make(self.state.name(f"{source.array}_ring"), source.dtype, key[2])
                self.state.memory.rings.append(self._tiles[key].buffer)
            places = ((each, tuple(at.get(axis, axis) for axis in order)) for each, at in views.items())
            found.append(Copy(source, self._tiles[key], order, tuple(places)))
        return sorted(found, key=lambda copy: copy.source.array.buffer.role != "input")

    def fill(self, copies: list[Copy], ring: Ring, slot: Index, threads: int) -> None:
        """By the threads' own loads or asynchronous copies, not by the copy engine."""
        state = self.state
        if ring.stage.transport == "smem":
            land(state, copies, copy_through_registers(state, copies, threads), slot, threads)
            return
        for copy in copies:
            copy_async(state, copy, slot, threads)

    def serve(self, copies: Sequence[Copy], slot: Index) -> None:
        self.state.scope.staged |= {
            each: load(copy.tile, slot, *at) for copy in copies for each, at in copy.views
        }
        for copy in copies:
            self.state.scope.forget(copy.tile)


class SharedRings(Rings):
    """Every warp copies and computes. A barrier both ends a wait and releases the slot before."""

    def fill_now(self, prefetch: Prefetch) -> None:
        state, copies = self.state, self.copies(prefetch)
        state.settle()
        state.barrier(f"acquire {prefetch.ring.name}")
        self.fill(copies, prefetch.ring, index(0), state.program.threads)
        self._commit(prefetch.ring)
        self._wait(prefetch.ring, 0)
        self.serve(copies, index(0))

    @staticmethod
    def runs_ahead(loop: Loop) -> list[Prefetch]:
        """The stages of `loop` that are copied turns ahead of their use."""
        stages = [each for each in loop.body if isinstance(each, Prefetch) and each.ring.stage.depth > 1]
        inner = {each.symbol for each in loop.body if isinstance(each, Let)}
        if any(inner & source.address.symbols for each in stages for source in each.loads):
            raise ScheduleError("a load that is staged ahead cannot use an index that its loop names")
        if len({each.ring.stage for each in stages}) > 1 or (stages and loop.step != 1):
            raise ScheduleError("without producer warps, the rings of one loop take one STAGE and unit steps")
        return stages

    @contextmanager
    def pipelined(self, loop: Loop, stages: list[Prefetch]) -> Iterator[None]:
        """Wraps the loop's body: while it works on one turn, the copies of later turns are under way."""
        state, ring = self.state, stages[0].ring
        copies = [copy for each in stages for copy in self.copies(each)]
        depth, threads = ring.stage.depth, state.program.threads

        def at(turn: Index) -> list[Copy]:
            return [replace(copy, source=copy.source.substitute({loop.symbol: turn})) for copy in copies]

        def start(turn: Index) -> None:
            with state.when(less(turn, loop.stop)):
                self.fill(at(turn), ring, (turn - loop.start) % depth, threads)
            self._commit(ring)

        state.barrier(f"acquire {ring.name}")
        early = Symbol("early", 0, depth - 2)
        with state.nested(lambda body: Unrolled(early, body)):
            start(loop.start + early)
        with state.nested(lambda body: replace(loop, body=body), repeats=True):
            slot = Symbol(state.name("slot"), 0, depth - 1)
            state.emit(Let(slot, (loop.symbol - loop.start) % depth))
            self._wait(ring, depth - 2)
            ahead = loop.symbol + depth - 1
            if ring.stage.transport == "smem-async":
                start(ahead)
            else:
                wanted = (loop.stop - 1 - ahead,)
                masked = [
                    replace(c, source=replace(c.source, mask=c.source.mask + wanted)) for c in at(ahead)
                ]
                held = copy_through_registers(state, masked, threads)
            self.serve(copies, slot)
            yield
            state.settle()
            if ring.stage.transport == "smem":
                land(state, masked, held, 1 - slot, threads)  # a later turn may be laid out otherwise

    def _commit(self, ring: Ring) -> None:
        if ring.stage.transport == "smem-async":
            self.state.call("copy_commit", note=f"commit {ring.name}")

    def _wait(self, ring: Ring, pending: int) -> None:
        if ring.stage.transport == "smem-async":
            self.state.call("copy_wait", pending)
        if self.fenced:
            self.state.call("fence_async_proxy")
        self.state.barrier(f"wait {ring.name}")


@dataclass(frozen=True)
class Gates:
    """A ring's barriers, one pair a slot, and each role's count of the turns that it has taken."""

    full: Buffer
    empty: Buffer
    turn: Symbol


class ProducedRings(Rings):
    """Producer warps walk the same loops as the consumers and fill slots as these are released."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.threads = state.program.producers * state.target.lanes
        self.gates: dict[Ring, Gates] = {}
        for ring in dict.fromkeys(each.ring for each in every(Prefetch, state.program.body)):
            full, empty = (
                Buffer(f"{ring.name}_{end}", "shared", 0, f64, ring.stage.depth, 8)
                for end in ("full", "empty")
            )
            state.memory.lasting += [full, empty]
            self.gates[ring] = Gates(full, empty, Symbol(f"{ring.name}_turn", 0, 2**30))
        self.one_thread = all(ring.stage.transport == "smem-tma" for ring in self.gates)
        self.releasers = state.program.cluster if state.program.multicast else 1
        if not self.one_thread and any(ring.stage.transport == "smem-tma" for ring in self.gates):
            raise ScheduleError("either all of a kernel's rings use smem-tma, or none does")

    def initialise(self) -> None:
        state = self.state
        consumers = (state.warp.high + 1) * self.releasers if self.one_thread else state.program.threads
        with state.when(less(state.thread, 1)):
            for tensor_map in state.tensor_maps:
                state.call("prefetch_tensor_map", tensor_map)
            for ring, gates in self.gates.items():
                fillers = 1 if self.one_thread else self.threads
                for buffer, arrivals in ((gates.full, fillers), (gates.empty, consumers)):
                    state.call("barriers_init", Pointer(buffer, index(0)), ring.stage.depth, arrivals)
            state.call("fence_barriers_init")
        for function in ("cluster_arrive", "cluster_wait") if self.releasers > 1 else ("__syncthreads",):
            state.call(function)
        state.statements += [Count(gates.turn, start=True) for gates in self.gates.values()]

    def drain(self) -> None:
        """A producer outlives its copies, and its block outlives the releases that other blocks send it."""
        if not self.one_thread:
            self.state.call("copy_wait_all")
        for ring, gates in self.gates.items() if self.releasers > 1 else ():
            last = Symbol("last", 0, ring.stage.depth - 1)
            with self.state.nested(partial(Unrolled, last)):
                self._take_turn(ring, gates.empty, 1, "drain")

    def produce(self, prefetch: Prefetch) -> None:
        state, ring, copies = self.state, prefetch.ring, self.copies(prefetch)
        gates = self.gates[ring]
        slot = self._take_turn(ring, gates.empty, 1, "acquire")
        full = Pointer(gates.full, slot)
        if self.one_thread:
            state.call("barrier_expect", full, sum(copy.bytes for copy in copies), note=f"commit {ring.name}")
            for copy in copies:
                copy_tensor(state, copy, slot, full)
            return
        self.fill(copies, ring, slot, self.threads)
        arrival = "barrier_arrive" if ring.stage.transport == "smem" else "barrier_arrive_after_copies"
        state.call(arrival, full, note=f"commit {ring.name}")

    def consume(self, prefetch: Prefetch) -> Index:
        slot = self._take_turn(prefetch.ring, self.gates[prefetch.ring].full, 0, "wait")
        if self.fenced and not self.one_thread:
            self.state.call("fence_async_proxy")
        self.serve(self.copies(prefetch), slot)
        return slot

    def skip(self, prefetch: Prefetch) -> None:
        """The other team takes this slot."""
        self.state.emit(Count(self.gates[prefetch.ring].turn))

    def release(self, ring: Ring, slot: Index) -> Statement:
        """A lane speaks for its warp only to the copy engine: racecheck cannot follow that for threads."""
        for_warp = "warp_release_in_cluster" if self.releasers > 1 else "warp_release"
        function = for_warp if self.one_thread else "barrier_arrive"
        ranks = (self.releasers,) if self.releasers > 1 else ()
        return Intrinsic(function, (Pointer(self.gates[ring].empty, slot), *ranks), f"release {ring.name}")

    def release_earlier(self, ring: Ring, turns_back: int) -> Statement:
        depth = ring.stage.depth
        return self.release(ring, (self.gates[ring].turn + (-turns_back) % depth) % depth)

    def _take_turn(self, ring: Ring, barriers: Buffer, laps_ahead: int, verb: str) -> Index:
        state, turn, depth = self.state, self.gates[ring].turn, ring.stage.depth
        slot = Symbol(state.name("slot"), 0, depth - 1)
        if depth > 1:
            state.emit(Let(slot, turn % depth))
        state.call(
            "barrier_wait",
            Pointer(barriers, slot),
            (turn // depth + laps_ahead) % 2,
            note=f"{verb} {ring.name}",
        )
        state.emit(Count(turn))
        return slot + 0
