"""Sharing within a cluster: each block sends to the others' shared memory, and waits for its own mail."""

from __future__ import annotations

import itertools
import math

from forklab.backends.gpu.homes import is_staged
from forklab.backends.gpu.registers import materialise, plan_move
from forklab.backends.gpu.scheduled import Move, Pointer
from forklab.backends.gpu.shared import shared_tile
from forklab.backends.gpu.state import State
from forklab.dtypes import f64
from forklab.errors import ScheduleError
from forklab.tile import Buffer, less, load, ravel
from forklab.tile.index import index
from forklab.tile.statements import Share, flatten


class Mail:
    """Sets up a barrier for each `Share`, which completes when all of its bytes have come.

    One cluster-wide barrier stands before the first send. It proves that every block has started and, where
    the mail will lie on top of the rings, that every block is done with those.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.shares = [each for each in flatten(state.program.body) if isinstance(each, Share)]
        self.barriers = Buffer("mail_arrived", "shared", 0, f64, len(self.shares), 8)
        self.arrives_early = not is_staged(state.program)
        if not self.shares:
            return
        state.memory.lasting.append(self.barriers)
        with state.when(less(state.thread, 1)):
            state.call("barriers_init", Pointer(self.barriers, index(0)), len(self.shares), 1)
            for number, share in enumerate(self.shares):
                state.call("barrier_expect", Pointer(self.barriers, index(number)), share.array.buffer.bytes)
            state.call("fence_barriers_init")
        if self.arrives_early:
            state.call("cluster_arrive")

    def stand_by(self) -> None:
        """Producer warps send nothing, but every thread counts in a cluster's barrier."""
        if self.shares:
            self.state.call("cluster_arrive")

    def leave(self) -> None:
        if self.shares:
            self.state.call("__syncwarp")
            self.state.call("cluster_wait")

    def send(self, share: Share) -> None:
        state, number = self.state, self.shares.index(share)
        if state.scope.repeats:
            raise ScheduleError("a cluster combines its results once, so its blocks cannot be persistent")
        tile = shared_tile(state.name(share.array.buffer.name), share.value.dtype, share.array.shape)
        cuts = {cut.axis: cut for cut in share.cuts}
        ranks = tuple(reversed(state.program.ranks))
        sender = ravel(ranks, tuple(rank.high + 1 for rank in ranks))
        wanted = tuple(cuts[axis].pieces * cuts[axis].part.size - 1 - axis for axis in share.axes)
        place = load(tile, sender, *(axis % cuts[axis].part.size for axis in share.axes), mask=wanted)
        over, width, _ = plan_move(state, place, state.homes.of_axes(share.axes), "send")
        width = math.gcd(width, cuts[share.axes[-1]].part.size)
        registers = materialise(state, f"{share.array}_mine", share.value, over)
        signal = Pointer(self.barriers, index(number))
        state.mailboxes[share.array] = (state.reserve(tile), signal)
        if number == 0:
            if not self.arrives_early:
                state.call("cluster_arrive")
            state.call("cluster_wait")
        digits = (
            [cut.axis // cut.part.size] if cut.axis in share.axes else map(index, range(cut.pieces))
            for cut in share.cuts
        )
        for receiver in itertools.product(*digits):
            rank = ravel(receiver, tuple(cut.pieces for cut in share.cuts))
            state.emit(Move("send", registers, place, over, width, rank=rank, signal=signal))
