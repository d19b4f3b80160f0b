"""A child process that runs functions for us, and that may crash or hang without taking us along.

It is a fresh interpreter, not a multiprocessing child, so it never imports the user's script or notebook.
Only the two ends of its pipes read the pickles.
"""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from forklab import logs
from forklab.errors import DeviceError, ForklabError, MeasureError

Result = TypeVar("Result")
_START = "from forklab.measure.worker import serve; serve()"
# The peers' idle threads spin for tens of milliseconds by default, through the next contestant's sample.
# These make them sleep after some tenths of one, as ours do.
_SHORT_SPINS = {"OPENBLAS_THREAD_TIMEOUT": "19", "GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


class WorkerLostError(MeasureError):
    """The worker died or was ended. `during` is what its last heartbeat named."""

    def __init__(self, status: str, reason: str, during: Any) -> None:
        super().__init__(status, reason, during)
        self.status, self.reason, self.during = status, reason, during

    def __str__(self) -> str:
        return self.reason


class Worker:
    """Starts at once, without waiting. Once lost it stays lost: make another."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        search_path = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=_SHORT_SPINS | os.environ | {"PYTHONPATH": search_path},
            start_new_session=True,  # an interrupt is for the parent to act on
        )
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_read, args=(self.process.stdout, self._messages), daemon=True).start()
        self.close = weakref.finalize(self, _end, self.process, self._errors)

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)` in the worker. Its ForklabError is raised here. One thread at a time."""
        job = pickle.dumps((logs.get_log_level(), function, arguments))
        during, patience = None, None
        try:
            with suppress(OSError, ValueError):  # a dead worker is noticed below
                assert self.process.stdin
                pickle.dump(job, self.process.stdin)
                self.process.stdin.flush()
            while message := self._messages.get(timeout=patience):
                kind, content = message
                if kind == "log":
                    logs.receive(content)
                elif kind == "heartbeat":
                    during, patience = content
                else:
                    break
        except queue.Empty:
            self.close()
            raise WorkerLostError(
                "timeout", f"no answer in {patience:.0f} s, so its worker was ended", during
            ) from None
        except BaseException:
            self.close()  # its answer would be taken for the next call's
            raise
        if message is None or kind == "fatal":
            self._messages.put(None)
            reason = content if message else self._last_words()
            self.close()
            raise WorkerLostError("faulted", reason, during)
        if kind == "error":
            raise content
        return content  # type: ignore[no-any-return]

    def _last_words(self) -> str:
        code = self.process.wait()
        with suppress(ValueError):  # the file is closed if the worker was ended on purpose
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 1000))
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return f"its worker died ({cause}) {self._errors.read().decode(errors='replace')}".strip()
        return "its worker was ended"


def _end(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    errors.close()
    process.kill()
    process.wait()
    with suppress(OSError):
        assert process.stdin
        process.stdin.close()


def _read(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(None)


_to_parent: list[IO[bytes]] = []  # empty unless this process is a worker
_sending = threading.Lock()


def is_worker() -> bool:
    return bool(_to_parent)


def _send(kind: str, content: Any) -> None:
    data = pickle.dumps((kind, content))
    with _sending:
        for pipe in _to_parent:
            pipe.write(data)
            pipe.flush()


def heartbeat(during: Any, patience: float | None) -> None:
    """In a worker: say what is running, and after how many silent seconds the parent should give up."""
    _send("heartbeat", (during, patience))


def serve() -> None:
    _to_parent.append(os.fdopen(os.dup(1), "wb"))
    from_parent = os.fdopen(os.dup(0), "rb")
    os.dup2(2, 1)  # what libraries print must not get into the pipe
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        _read(from_parent, jobs)
        os._exit(0)  # the parent has gone, and the main thread may be stuck in a kernel

    threading.Thread(target=listen, daemon=True).start()
    while job := jobs.get():
        try:
            level, function, arguments = pickle.loads(job)
            logs.forward(lambda message: _send("log", message), level)
            _send("result", function(*arguments))
        except DeviceError as error:  # most are sticky, and only a new process clears them
            _send("fatal", str(error))
        except ForklabError as error:
            _send("error", error)
        except Exception as error:
            _send("fatal", f"{type(error).__name__}: {error}")
