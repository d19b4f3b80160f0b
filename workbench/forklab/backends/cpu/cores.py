"""Runs a kernel's blocks on all the cores.

The calling thread, and a helper on each other core, each own a run of blocks, which keeps their data in the
same caches from call to call. A core that ends its own run takes blocks from the others', so the caller
never waits for a helper to wake. Helpers never leave native code. They spin for a moment after a kernel
ends, which lets the next one start at once, and then sleep.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import llvmlite.binding as llvm

from forklab import backends
from forklab.backends.arrays import aligned_bytes
from forklab.backends.code import Binary, Launch, Source
from forklab.backends.cpu.host import host
from forklab.backends.cpu.source import IMPORT
from forklab.targets import target

ENTRY = "forklab_kernel"
_Function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)

# A job holds the kernel's entry, its blocks, the cores' local memory, each one's share, then the arguments.
_JOB_HEAD = 4
# The cores share a board of words: a head, then a seat for each core, all in separate cache lines.
_SEAT = 16
_UNFINISHED, _JOB, _CORES, _SLEEP, _WAKE = 0, _SEAT, _SEAT + 1, _SEAT + 2, _SEAT + 3
_UNCLAIMED, _ASLEEP, _ALARM = 2 * _SEAT, 2 * _SEAT + 1, 2 * _SEAT + 2  # of the first seat
_PATIENCE = 20_000  # pauses, of 15 to 50 ns

_SERVE = f"""{IMPORT}


def serve(shared, core, posted):
    board, cores = pointer(shared, i64), word(shared, {_CORES})
    if core == 0:
        blocks = word(posted, 1)
        if blocks == 1:
            invoke(word(posted, 0), posted + {8 * _JOB_HEAD}, word(posted, 2), 0)
            return
        store(board, {_JOB}, 1, i64(posted))
        atomic_store(board, {_UNFINISHED}, blocks)
        for owner in range(minimum(blocks, cores)):
            seat = owner * {_SEAT}
            atomic_store(board, {_UNCLAIMED} + seat, quotient(blocks + cores - 1 - owner, cores))
            if atomic_load(board, {_ASLEEP} + seat):
                atomic_store(board, {_ASLEEP} + seat, 0)
                invoke(word(shared, {_WAKE}), word(shared, {_ALARM} + seat), 0, 0)
    idle, is_due = 0, core == 0
    while True:
        if is_due or atomic_load(board, {_UNCLAIMED} + core * {_SEAT}) > 0:
            idle, is_due = 0, False
            for step in range(cores):
                owner = remainder(core + step, cores)
                finished, seat = 0, owner * {_SEAT}
                while atomic_load(board, {_UNCLAIMED} + seat) > 0:
                    left = atomic_add(board, {_UNCLAIMED} + seat, -1)
                    if left > 0:
                        # The job cannot end while a claimed block is unreported, so it is safe to read.
                        job = word(shared, {_JOB})
                        each, spare = quotient(word(job, 1), cores), remainder(word(job, 1), cores)
                        block = (owner + 1) * each + minimum(owner + 1, spare) - left
                        invoke(word(job, 0), job + {8 * _JOB_HEAD}, word(job, 2) + core * word(job, 3), block)
                        finished += 1
                if finished:
                    atomic_add(board, {_UNFINISHED}, -finished)
        if atomic_load(board, {_UNFINISHED}) == 0:
            if core == 0:
                return
            idle += 1
            if idle == {_PATIENCE}:
                idle = 0
                atomic_store(board, {_ASLEEP} + core * {_SEAT}, 1)
                invoke(word(shared, {_SLEEP}), word(shared, {_ALARM} + core * {_SEAT}), 1, 0)
        pause()
"""


def _link(binary: Binary) -> tuple[int, object]:
    """Load machine code. Returns its entry, and what keeps it loaded."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary.image))
    engine.finalize_object()
    return engine.get_function_address(ENTRY), engine


def _python_function(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


class Cores:
    def __init__(self, count: int) -> None:
        source = Source("serve", "python", _SERVE, (), Launch(1))
        entry, self._code = _link(backends.build(source, target("cpu")))
        self._serve: Callable[[int, int, int], None] = _Function(entry)
        self._count, self._turn = count, threading.Lock()
        self._local = self._share = 0  # the address of the cores' local memory, and each one's bytes of it

        # Helpers sleep on Python's own locks, which every platform has and which need no GIL.
        self._board = (ctypes.c_int64 * (_SEAT * (2 + count)))()
        self._board[_CORES] = count
        self._board[_SLEEP] = _python_function("PyThread_acquire_lock")
        self._board[_WAKE] = _python_function("PyThread_release_lock")
        new_lock = ctypes.CFUNCTYPE(ctypes.c_int64)(_python_function("PyThread_allocate_lock"))
        for core in range(1, count):
            self._board[_ALARM + core * _SEAT] = lock = new_lock()
            _Function(self._board[_SLEEP])(lock, 1, 0)
            threading.Thread(target=self._work, args=(core, 0), name=f"forklab-{core}", daemon=True).start()

    def _work(self, core: int, job: int) -> None:
        self._serve(ctypes.addressof(self._board), core, job)

    def run(self, job: ctypes.Array[ctypes.c_int64], local_bytes: int) -> None:
        with self._turn:
            if local_bytes > self._share:
                share = -(-local_bytes // 4096) * 4096
                self._memory = aligned_bytes(share * self._count)
                self._local, self._share = self._memory.ctypes.data, share
            job[2], job[3] = self._local, self._share
            self._work(0, ctypes.addressof(job))


@cache
def _cores() -> Cores:
    return Cores(target("cpu").units)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cores.cache_clear)  # threads do not survive a fork


class Kernel:
    def __init__(self, source: Source, binary: Binary) -> None:
        entry, self._code = _link(binary)
        self._local_bytes = source.launch.shared_bytes
        self._job = (ctypes.c_int64 * (_JOB_HEAD + len(source.arguments)))(entry, source.launch.blocks)
        _cores()  # starts the helpers now, so that the first launch does not pay for it

    def launch(self, addresses: tuple[int, ...], stream: int) -> None:
        self._job[_JOB_HEAD:] = list(addresses)
        _cores().run(self._job, self._local_bytes)
