"""One background job at a time, with progress and a Stop that works."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

from forklab.errors import ForklabError, MeasureError
from forklab.measure import Meter, StoppedError


@dataclass(frozen=True)
class Status:
    text: str = ""
    progress: float | None = None  # from 0 to 1 while a job runs
    is_error: bool = False


class Job:
    """Runs `work(job)` on a thread. What `work` returns is the job's last word."""

    def __init__(self, work: Callable[[Job], str], meter: Meter, report: Callable[[Status], None]) -> None:
        self.meter, self._report = meter, report
        self.stopping = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name="forklab job", daemon=True)
        self.is_running = True
        report(Status("Starting", 0.0))
        self._thread.start()

    def step(self, text: str, progress: float) -> None:
        """Say what comes next, unless the job is to stop."""
        self.check()
        self._report(Status(text, min(progress, 1.0)))

    def check(self) -> None:
        if self.stopping.is_set():
            raise StoppedError("the job was stopped")

    def stop(self) -> None:
        """Ends the worker too, so that a slow or hung kernel cannot keep the job alive."""
        if self.is_running:
            self.stopping.set()
            self.meter.stop()

    def wait(self, seconds: float | None = None) -> None:
        """Raises what made the job fail, once. Interrupting the wait stops the job."""
        try:
            self._thread.join(seconds)
        except KeyboardInterrupt:
            self.stop()
            raise
        if self._thread.is_alive():
            raise MeasureError(f"the job is still running after {seconds} s")
        error, self._error = self._error, None
        if error:
            raise error

    def _run(self, work: Callable[[Job], str]) -> None:
        try:
            outcome = Status(work(self))
        except Exception as error:
            if not self.stopping.is_set():
                self._error = error
            outcome = failure(error)
        if self.stopping.is_set():
            self.meter.stop()  # it may have started a worker just as it was stopped
        self.is_running = False
        self._report(Status("Stopped. What was measured is kept.") if self.stopping.is_set() else outcome)


def failure(error: Exception, progress: float | None = None) -> Status:
    is_expected = isinstance(error, ForklabError | OSError)
    return Status(str(error) if is_expected else f"{type(error).__name__}: {error}", progress, is_error=True)
