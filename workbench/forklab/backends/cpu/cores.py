"""Runs a kernel's blocks on all the cores.

The calling thread and a helper on each other core claim blocks from one counter. The caller never waits for
a helper to wake, so a busy machine or a forked process only makes a call slower. Helpers spin in native code
for a moment after their last block, which lets the next kernel start at once, and then sleep.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from forklab import backends
from forklab.backends.code import Binary, Launch, Source
from forklab.backends.cpu.host import host
from forklab.backends.cpu.source import IMPORT
from forklab.backends.device import ALIGNMENT
from forklab.targets import target

ENTRY = "forklab_kernel"
_Function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)

# A job holds the kernel's entry, its blocks, the cores' local memory, each one's share, then the arguments.
_JOB_HEAD = 4
_SERVE = f"""{IMPORT}
UNCLAIMED, FINISHED, JOB = 0, 16, 32  # in separate cache lines
PATIENCE = 5000  # pauses of about 40 ns


def serve(shared, core, posted):
    board = pointer(shared, i64)
    if core == 0:
        store(board, JOB, 1, i64(posted))
        store(board, FINISHED, 1, i64(0))
        atomic_store(board, UNCLAIMED, word(posted, 1))
    idle = 0
    while idle < PATIENCE:
        if atomic_load(board, UNCLAIMED) > 0:
            finished = idle = 0
            left = atomic_add(board, UNCLAIMED, -1)
            while left > 0:
                # The job cannot end while a claimed block is unreported, so it is safe to read.
                job = word(shared, JOB)
                local = word(job, 2) + core * word(job, 3)
                invoke(word(job, 0), job + {8 * _JOB_HEAD}, local, word(job, 1) - left)
                finished += 1
                left = atomic_add(board, UNCLAIMED, -1)
            atomic_add(board, FINISHED, finished)
        if core > 0:
            idle += 1
        elif atomic_load(board, FINISHED) == word(posted, 1):
            return
        pause()
"""


def aligned(size: int) -> tuple[int, object]:
    """The address of new uninitialised memory, and what keeps it alive."""
    owner = np.empty(size + ALIGNMENT, np.uint8)
    return -(-owner.ctypes.data // ALIGNMENT) * ALIGNMENT, owner


def _link(binary: Binary) -> tuple[int, object]:
    """Load machine code. Returns its entry, and what keeps it loaded."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary.image))
    engine.finalize_object()
    return engine.get_function_address(ENTRY), engine


class Cores:
    def __init__(self, count: int) -> None:
        source = Source("serve", "python", _SERVE, (), Launch(1))
        entry, self._code = _link(backends.build(source, target("cpu")))
        self._serve: Callable[[int, int, int], None] = _Function(entry)
        self._count = count
        self._board, self._board_owner = aligned(512)
        ctypes.memset(self._board, 0, 512)
        self._local, self._local_owner, self._share = 0, object(), 0
        self._turn = threading.Lock()
        self._asleep: list[threading.Lock] = []
        for core in range(1, count):
            threading.Thread(
                target=self._help, args=(core,), name=f"forklab-core-{core}", daemon=True
            ).start()

    def _help(self, core: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self._serve(self._board, core, 0)
            self._asleep.append(alarm)
            alarm.acquire()

    def run(self, job: ctypes.Array[ctypes.c_int64], launch: Launch) -> None:
        with self._turn:
            if launch.shared_bytes > self._share:
                share = -(-launch.shared_bytes // 4096) * 4096
                self._local, self._local_owner = aligned(share * self._count)
                self._share = share
            job[2], job[3] = self._local, self._share
            for _ in range(min(launch.blocks - 1, len(self._asleep))):
                self._asleep.pop().release()
            self._serve(self._board, 0, ctypes.addressof(job))


@cache
def _cores() -> Cores:
    return Cores(target("cpu").units)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cores.cache_clear)  # threads do not survive a fork


class Kernel:
    def __init__(self, source: Source, binary: Binary) -> None:
        entry, self._code = _link(binary)
        self._launch = source.launch
        self._job = (ctypes.c_int64 * (_JOB_HEAD + len(source.arguments)))(entry, source.launch.blocks)
        _cores()

    def launch(self, addresses: tuple[int, ...], stream: int) -> None:
        self._job[_JOB_HEAD:] = list(addresses)
        _cores().run(self._job, self._launch)
