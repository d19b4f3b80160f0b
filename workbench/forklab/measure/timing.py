"""Adaptive timing: how long to warm up, how many calls make a sample, and when to stop."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np

from forklab.errors import MeasureError

Timer = Callable[[int], float]  # runs this many calls back to back, and gives the milliseconds they took
LEAST_SAMPLES = 10  # for a standard deviation to be trusted
LARGEST_BATCH = 100_000
_TICK = 1e-6  # milliseconds: no span counts as less, so that a clock that did not move cannot stall a loop


@dataclass(frozen=True)
class Timing:
    """The settings of a timed run. Times are milliseconds, and a ceiling of 0 is no ceiling."""

    warmup_time: float = 50
    sample_time: float = 1
    measure_time: float = 500
    max_measure_time: float = 2000
    min_iters: int = 10
    max_iters: int = 0
    noise_threshold: float = 0.01
    stability_threshold: float = 0.05
    stability_window: int = 32
    stability_interval: int = 16
    # The bytes of inputs and outputs that calls rotate through. None is four times the cache; 0 is warm.
    rotating: int | None = None
    # If not 0, nothing adapts: `cold_iters` untimed calls, then one sample of this many.
    iters: int = 0
    cold_iters: int = 0
    host_clock: bool = False  # the wall clock around a synchronised sample, in place of device events

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None and each.name == "rotating":
                continue
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise MeasureError(f"{each.name} must be a number that is not negative, not {value!r}")
            if each.type != "float" and not isinstance(value, int):
                raise MeasureError(f"{each.name} must be a whole number, not {value!r}")
        if self.min_iters > self.max_iters > 0:
            raise MeasureError(f"min_iters ({self.min_iters}) is above max_iters ({self.max_iters})")
        if self.measure_time > self.max_measure_time > 0:
            raise MeasureError(
                f"measure_time ({self.measure_time}) is above max_measure_time ({self.max_measure_time})"
            )
        if not (self.max_measure_time or self.max_iters):
            raise MeasureError("a run needs a ceiling: max_measure_time or max_iters must be above 0")
        if self.stability_threshold and (self.stability_window < 2 or self.stability_interval < 1):
            raise MeasureError("stability_window must be at least 2, and stability_interval at least 1")

    @property
    def mode(self) -> str:
        """What makes times comparable: "cold", "warm" or "rotating N", with the clock if it is the host's."""
        cache = {None: "cold", 0: "warm"}.get(self.rotating, f"rotating {self.rotating}")
        return f"{cache}, host clock" if self.host_clock else cache


# For looking around. Its ceiling comes early, so a close call deserves the default settings.
QUICK = Timing(warmup_time=3, sample_time=0.5, measure_time=12, max_measure_time=20, min_iters=3)


def variation(values: Sequence[float]) -> float:
    """The standard deviation, with n - 1, over the mean."""
    mean = statistics.fmean(values)
    return float(np.std(values, ddof=1)) / mean if len(values) > 1 and mean else 0.0


def relative_iqr(values: Sequence[float]) -> float:
    low, median, high = np.percentile(values, [25, 50, 75])
    return float((high - low) / median) if median else 0.0


class Run:
    """One contestant's samples, in microseconds per call. `status` is None until the run is over."""

    def __init__(self, timer: Timer, timing: Timing, cutoff_us: float = math.inf) -> None:
        self._timer, self._timing, self._cutoff_us = timer, timing, cutoff_us
        self._spreads: deque[float] = deque(maxlen=timing.stability_window)
        self.samples: list[float] = []
        self.batch = timing.iters
        self.spent = 0.0
        self.status: str | None = None

    def warm_up(self) -> None:
        timing = self._timing
        if timing.iters:
            if timing.cold_iters:
                self._timer(timing.cold_iters)
            return
        self._timer(1)  # the cold call is not charged
        spent, chunk = 0.0, 1
        while True:
            span = max(self._timer(chunk), _TICK)
            spent += span
            self.batch = self._batch_for(span / chunk)
            if spent >= timing.warmup_time:
                return
            if span < timing.sample_time / 2:  # a new size costs a new recording, so near enough will do
                chunk = self.batch

    def _batch_for(self, estimate: float) -> int:
        most = max(1, self._timing.max_iters // 2) if self._timing.max_iters else LARGEST_BATCH
        return min(max(1, math.ceil(self._timing.sample_time / estimate)), most)

    def take_sample(self) -> None:
        span = max(self._timer(self.batch), _TICK)
        self.spent += span
        self.samples.append(1e3 * span / self.batch)
        self.status = self._verdict()

    def _verdict(self) -> str | None:
        timing, count = self._timing, len(self.samples)
        calls = count * self.batch
        if timing.iters:
            return "-"
        if count <= 3 and min(self.samples) > self._cutoff_us * (4 - count):
            return "dropped"
        if self.spent < timing.measure_time or calls < timing.min_iters:
            return None
        if timing.noise_threshold:
            if count >= LEAST_SAMPLES and variation(self.samples) / math.sqrt(count) < timing.noise_threshold:
                return "converged"
            if self._has_levelled_off():
                return "stable"
        if 0 < timing.max_measure_time <= self.spent or 0 < timing.max_iters <= calls:
            return "noisy" if timing.noise_threshold else "-"
        return None

    def _has_levelled_off(self) -> bool:
        timing = self._timing
        if not timing.stability_threshold or len(self.samples) % timing.stability_interval:
            return False
        self._spreads.append(relative_iqr(self.samples))
        is_full = len(self._spreads) == timing.stability_window
        return is_full and variation(list(self._spreads)) < timing.stability_threshold


def alternate(runs: Sequence[Run]) -> None:
    """Finish the runs in turns. The one that has had least time goes next, so all meet the same drift."""
    for run in runs:
        run.warm_up()
    while unfinished := [run for run in runs if run.status is None]:
        min(unfinished, key=lambda run: run.spent).take_sample()
