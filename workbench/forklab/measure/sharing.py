"""A device has other users: take turns with our own, and notice the rest."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from filelock import FileLock

from forklab import env
from forklab.backends.device import Device, Reading
from forklab.errors import MeasureError
from forklab.measure.worker import is_worker

_POLL_SECONDS = 0.005
_READING_SECONDS = 0.1
_BUSY_SHARE, _TICKS_SECONDS = 0.15, 0.02


@contextmanager
def turn_on(device: Device) -> Iterator[None]:
    """Hold the device against every other process with this FORKLAB_HOME. A killed holder lets go."""
    folder = env.home() / "locks"
    queue, turn = (FileLock(folder / f"{device.uuid}.{name}") for name in ("queue", "turn"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Whoever waits holds the queue, so a tuner cannot take one turn after another ahead of it.
        with queue.acquire(poll_interval=_POLL_SECONDS):
            turn.acquire(poll_interval=_POLL_SECONDS)
    except OSError as error:
        raise MeasureError(
            f"measuring needs to write in {folder} ({error}); FORKLAB_HOME moves it"
        ) from error
    try:
        yield
    finally:
        turn.release()


class Watch:
    """The device's clocks over a timed run, and what may have disturbed it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._readings: list[Reading] = []
        self._last = time.monotonic()
        self._start = _processor_seconds()

    def look(self, *, now: bool = False) -> None:
        if now or time.monotonic() - self._last > _READING_SECONDS:
            if reading := self._device.reading():
                self._readings.append(reading)
            self._last = time.monotonic()

    def clocks(self) -> tuple[tuple[int, int], ...]:
        return tuple((each.core_mhz, each.memory_mhz) for each in self._readings)

    def flags(self) -> tuple[str, ...]:
        causes = sorted({cause for each in self._readings for cause in each.throttled_by})
        flags = [f"throttled by {cause}" for cause in causes]
        if self._has_company():
            flags.append("another process is on the device")
        if self._device.is_host and self._share_of_others() > _BUSY_SHARE:
            flags.append("the host is busy")
        return tuple(flags)

    def _has_company(self) -> bool:
        users = self._device.processes()
        if os.getpid() not in users:  # in a container the ids are the host's, so we can only count
            return len(users) > 2  # a worker and its parent
        return not all(map(_is_family, users))

    def _share_of_others(self) -> float:
        """Of the host's processor time in the run. The counters tick coarsely, so a short run reads low."""
        passed, idle, ours = (now - then for now, then in zip(_processor_seconds(), self._start, strict=True))
        return (passed - idle - ours - _TICKS_SECONDS) / max(passed, _TICKS_SECONDS)


def _processor_seconds() -> tuple[float, float, float]:
    """The host's in all, those that it idled, and this process's."""
    times = psutil.cpu_times()
    return sum(times), times.idle + getattr(times, "iowait", 0.0), time.process_time()


def _is_family(process: int) -> bool:
    """Whether it is this process, the notebook that waits for it, or another of that notebook's workers."""
    try:
        parent = psutil.Process(process).ppid()
    except psutil.Error:
        return False
    if is_worker():
        return os.getppid() in (process, parent)
    return os.getpid() in (process, parent)
