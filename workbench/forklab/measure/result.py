"""`Measurement`: what became of one plan, or one peer, on one device."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from forklab.display import Displayed
from forklab.measure.timing import Timing, relative_iqr, variation

# "-" ran a fixed budget; "dropped" was too slow to go on with; "verified" was not asked to be timed.
# The other statuses are failures, which docs/measuring.md lists.
SUCCESSES = ("converged", "stable", "noisy", "-", "dropped", "verified")
THOROUGH_MS = 100  # a shorter run may be lucky, and it meets a card that has not yet slowed under load


@dataclass(frozen=True, repr=False)
class Measurement(Displayed):
    """Samples are microseconds per call. A failure has a reason and no samples, so it has no time."""

    name: str
    status: str
    reason: str = ""
    samples: tuple[float, ...] = ()
    batch: int = 0  # calls in a sample
    error: float | None = None  # of the worst element, as a share of what it is allowed
    is_peer: bool = False
    pins: Mapping[str, Any] = field(default_factory=dict)  # every knob, as realised
    part: str = ""  # the kernel's name, if only one kernel of a larger plan was measured
    device: str = ""
    timing: Timing | None = None
    rotated_bytes: int = 0
    fill: str = ""
    seed: int | None = None
    clocks: tuple[tuple[int, int], ...] = ()  # MHz of the cores and of the memory, read during the run
    flags: tuple[str, ...] = ()  # what may have disturbed the run

    @property
    def ok(self) -> bool:
        return self.status in SUCCESSES

    @property
    def median_us(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    @property
    def mean_us(self) -> float | None:
        return statistics.fmean(self.samples) if self.samples else None

    @property
    def min_us(self) -> float | None:
        return min(self.samples, default=None)

    @property
    def cv(self) -> float | None:
        return variation(self.samples) if self.samples else None

    @property
    def rel_iqr(self) -> float | None:
        return relative_iqr(self.samples) if self.samples else None

    @property
    def is_brief(self) -> bool:
        return sum(self.samples) * self.batch < 1e3 * THOROUGH_MS

    @property
    def rank(self) -> float:
        """A sort key: the median, with failures last."""
        return statistics.median(self.samples) if self.samples else float("inf")

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        return asdict(self)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Measurement:
        rebuilt = {
            "samples": tuple(map(float, data.get("samples", ()))),
            "timing": Timing(**data["timing"]) if data.get("timing") else None,
            "clocks": tuple((core, memory) for core, memory in data.get("clocks", ())),
            "flags": tuple(data.get("flags", ())),
        }
        return Measurement(**{**data, **rebuilt})

    def __repr__(self) -> str:
        if not self.samples:
            return f"{self.name}: {self.status}" + (f" ({self.reason})" if self.reason else "")
        count = f"{len(self.samples)} samples of {self.batch}"
        mode = [self.timing.mode] if self.timing else []
        details = [self.status, count, *mode, self.device, *self.flags]
        return f"{self.name}: {self.median_us:.2f} us ({', '.join(details)})"
