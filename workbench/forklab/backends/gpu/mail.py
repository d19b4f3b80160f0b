"""Sharing within a cluster: each block sends to the others' shared memory, and waits for its own mail."""

from __future__ import annotations

import itertools

from forklab.backends.gpu.registers import materialise, plan_move, write
from forklab.backends.gpu.scheduled import Intrinsic, Move, Pointer
from forklab.backends.gpu.shared import SharedTile, shared_tile
from forklab.backends.gpu.state import State
from forklab.dtypes import f64
from forklab.errors import ScheduleError
from forklab.tile import Buffer, Index, less, load, maximum, minimum, ravel
from forklab.tile.index import index
from forklab.tile.statements import Share, Statement, When, every, flatten, stages

BULK_BYTES = 8192  # from here on, mail is laid out at home and carried by the copy engine


class Mail:
    """Sets up a barrier for each `Share`, which completes when all of its bytes have come.

    A cluster-wide barrier stands before the first send. It proves that every block has started and, where
    the mail will lie on top of the rings, that every block is done with those. After mail in bulk, another
    keeps each block alive until the copy engine has read what it sent.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        shares = every(Share, state.program.body)
        self.tiles = {each: _tile(state, each) for each in shares}
        self.barriers = Buffer("mail_arrived", "shared", 0, f64, len(shares), 8)
        self.arrives_early = not stages(state.program.body)
        if not shares:
            return
        state.memory.lasting.append(self.barriers)
        with state.when(less(state.thread, 1)):
            state.call("barriers_init", Pointer(self.barriers, index(0)), len(shares), 1)
            state.call("fence_barriers_init")
        if self.arrives_early:
            state.call("cluster_arrive")

    def stand_by(self) -> None:
        """Producer warps send nothing, but every thread counts in a cluster's barrier.

        They arrive after their last copy: under compute-sanitizer, one that arrives first never makes it.
        """
        statements = flatten(self.state.program.body)
        after = itertools.dropwhile(lambda each: not isinstance(each, Share), statements)
        if stages(after):
            raise ScheduleError("producer warps cannot fill a ring once the cluster has shared its results")
        for function in ("__syncwarp", "cluster_arrive", "cluster_wait") if self.tiles else ():
            self.state.call(function)

    def leave(self) -> None:
        for function in ("cluster_arrive", "cluster_wait") if any(map(_in_bulk, self.tiles)) else ():
            self.state.call(function)

    def send(self, share: Share) -> None:
        state, number = self.state, list(self.tiles).index(share)
        if state.scope.repeats:
            raise ScheduleError("a cluster combines its results once, so its blocks cannot be persistent")
        tile, signal = state.reserve(self.tiles[share]), Pointer(self.barriers, index(number))
        state.mailboxes[share.array] = (tile, signal)
        if number == 0 and not self.arrives_early:
            state.settle()
            state.call("cluster_arrive")
        parts = {cut.axis: cut for cut in share.cuts}
        ranks = tuple(reversed(state.program.ranks))
        sender = ravel(ranks, tuple(rank.high + 1 for rank in ranks))
        wanted = tuple(parts[axis].pieces * parts[axis].part.size - 1 - axis for axis in share.axes)
        within = [axis % parts[axis].part.size for axis in share.axes]
        digits = (
            [cut.axis // cut.part.size] if cut.axis in share.axes else map(index, range(cut.pieces))
            for cut in share.cuts
        )
        receivers = [
            ravel(each, tuple(cut.pieces for cut in share.cuts)) for each in itertools.product(*digits)
        ]
        over = state.homes.of_axes(share.axes)
        if _in_bulk(share):
            # The block's own slice goes straight to its inbox: the copy engine serves other blocks only.
            slot = receivers[0] + _differs(receivers[0], sender) * state.program.cluster
            write(state, load(tile, slot, *within, mask=wanted), share.value, over)
            state.call("fence_async_proxy")
            state.barrier()
            sends = self._bulk_sends(tile, sender, signal)
        else:
            place = load(tile, sender, *within, mask=wanted)
            over, width, _ = plan_move(state, place, over, "send")
            registers = materialise(state, f"{share.array}_mine", share.value, over)
            sends = [
                Move("send", registers, place, over, width, rank=each, signal=signal) for each in receivers
            ]
        if number == 0:
            state.call("cluster_wait")
        state.statements += sends
        from_others = tile.dtype.bytes_for(tile.strides[0]) * (state.program.cluster - 1)
        with state.when(less(state.thread, 1)):
            state.call("barrier_expect", signal, from_others if _in_bulk(share) else share.array.buffer.bytes)

    def _bulk_sends(self, tile: SharedTile, sender: Index, signal: Pointer) -> list[Statement]:
        blocks, slot, thread = self.state.program.cluster, tile.strides[0], self.state.thread
        receiver = (sender + 1 + thread) % blocks
        inbox, outbox = (Pointer(tile.buffer, each * slot) for each in (sender, blocks + receiver))
        send = Intrinsic("send_in_bulk", (inbox, outbox, tile.dtype.bytes_for(slot), signal, receiver))
        return [When(less(thread, blocks - 1), (send,))]


def _tile(state: State, share: Share) -> SharedTile:
    """A slot for what each block sends to this one; for mail in bulk, then one for what goes to each."""
    blocks, *sides = share.array.shape
    slots = 2 * blocks if _in_bulk(share) else blocks
    return shared_tile(state.name(share.array.buffer.name), share.value.dtype, (slots, *sides))


def _differs(left: Index, right: Index) -> Index:
    return minimum(maximum(left - right, right - left), 1)


def _in_bulk(share: Share) -> bool:
    each_to_one = all(cut.axis in share.axes or cut.pieces == 1 for cut in share.cuts)
    return each_to_one and share.array.buffer.bytes >= BULK_BYTES
