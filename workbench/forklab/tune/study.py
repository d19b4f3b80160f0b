"""`Study`: what a search found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from forklab.display import Displayed
from forklab.engines.plan import Plan
from forklab.measure import Measurement
from forklab.tune.store import frame_of

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Study(Displayed):
    best: Plan
    measurement: Measurement | None  # of `best` as a whole; None if the search was stopped before that
    finalists: tuple[Measurement, ...]  # whole plans, timed in alternation, fastest first
    measurements: tuple[Measurement, ...]  # every candidate of this run, in order, failures too
    resumed: int  # leaves that earlier runs had measured
    twins: int  # leaves that were skipped, having another's binary
    seconds: float
    search_seconds: float  # until the finals began

    @property
    def interrupted(self) -> bool:
        return not self.finalists

    @property
    def rate(self) -> float:
        """Distinct binaries built, verified and timed per second of the search, its start-up included."""
        return sum(bool(each.samples) for each in self.measurements) / self.search_seconds

    def to_frame(self) -> pd.DataFrame:
        """A row for each finalist and each candidate, and a column for each knob."""
        frame = frame_of([*self.finalists, *self.measurements])
        frame.insert(0, "stage", ["final"] * len(self.finalists) + ["search"] * len(self.measurements))
        return frame.sort_values(["stage", "part", "median_us"], ignore_index=True)

    def __repr__(self) -> str:
        failed = sum(not each.ok for each in self.measurements)
        counts = {"failed": failed, "twins skipped": self.twins, "from earlier runs": self.resumed}
        notes = [f"{count} {what}" for what, count in counts.items() if count]
        if self.interrupted:
            notes.append("stopped early")
        tried = f"{len(self.measurements)} candidates in {self.seconds:.1f} s"
        lines = [f"Study of {self.best.graph.name or 'a graph'}: {', '.join([tried, *notes])}"]
        if found := self.measurement:
            lines.append(
                f"Best: {found.rank:.2f} us ({', '.join([found.status, found.device, *found.flags])})"
            )
        return "\n".join([*lines, repr(self.best)])
