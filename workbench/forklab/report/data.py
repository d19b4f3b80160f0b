"""A report as data: all that is needed to show it, compare it, or run it again. Stored as one JSON file."""

from __future__ import annotations

import json
import math
import os
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forklab.errors import ReportError
from forklab.graph import Graph, from_json
from forklab.knobs.knob import KnobValue
from forklab.measure import PEERS, Measurement, Timing
from forklab.report.fields import read_file
from forklab.targets import Target

VERSION = 1
MOST_BYTES = 256 << 20
MOST_ROUNDS = 100


@dataclass(kw_only=True)
class Settings:
    """How every row is measured."""

    target: str | None = None  # None: the best device present
    peers: list[str] | None = None  # None: all; those that do not apply to a row are left out of it
    tune_seconds: float = 0.0  # for each row; 0 takes the plan that an ordinary compile picks
    rounds: int = 3
    seed: int = 0
    timing: Timing = field(default_factory=Timing)

    def __post_init__(self) -> None:
        if not 1 <= self.rounds <= MOST_ROUNDS:
            raise ReportError(f"rounds must be from 1 to {MOST_ROUNDS}, not {self.rounds}")
        if not (0 <= self.tune_seconds < math.inf and self.seed >= 0):
            raise ReportError("tune_seconds and seed cannot be negative")
        if unknown := set(self.peers or ()) - set(PEERS):
            raise ReportError(f"unknown peer {min(unknown)!r}; the peers are {', '.join(PEERS)}")

    def differences(self, other: Settings) -> str:
        return ", ".join(key for key, value in vars(self).items() if value != getattr(other, key))


@dataclass
class Contender:
    """Our plan or one peer, with a measurement for each round."""

    name: str
    rounds: list[Measurement]

    @property
    def times(self) -> list[float]:
        """Each round's median. One failed round leaves the contender with no time at all."""
        medians = [each.rank for each in self.rounds if each.ok and 0 < each.rank < math.inf]
        return medians if len(medians) == len(self.rounds) else []

    @property
    def median_us(self) -> float | None:
        return statistics.median(self.times) if self.times else None

    @property
    def status(self) -> str:
        failures = [f"{each.status}: {each.reason}" for each in self.rounds if not each.ok]
        return failures[0] if failures else ", ".join(dict.fromkeys(each.status for each in self.rounds))


@dataclass
class Kernel:
    name: str
    engine: str
    knobs: dict[str, KnobValue]
    source: str  # for reading and comparing; it is never compiled or run from here


@dataclass
class Outcome:
    """What became of a row. `error` says why there is no plan or no measurement."""

    date: str
    environment: dict[str, str]
    pins: dict[str, KnobValue] = field(default_factory=dict)  # every knob, as realised
    gates: list[str] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    ours: Contender | None = None
    peers: list[Contender] = field(default_factory=list)
    floor_us: float | None = None
    error: str = ""


@dataclass
class Row:
    name: str
    graph: dict[str, Any]
    pins: dict[str, KnobValue] = field(default_factory=dict)  # as asked for
    versus: str = ""  # a row whose fastest time, ours included, this one is also set against
    outcome: Outcome | None = None

    def load_graph(self) -> Graph:
        return from_json(json.dumps(self.graph))

    @property
    def median_us(self) -> float | None:
        return self.outcome.ours.median_us if self.outcome and self.outcome.ours else None

    @property
    def peers(self) -> dict[str, float]:
        """The peers that have a time, fastest first."""
        peers = self.outcome.peers if self.outcome else []
        times = {each.name: each.median_us for each in peers if each.median_us}
        return dict(sorted(times.items(), key=lambda item: item[1]))

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.median_us is None

    @property
    def status(self) -> str:
        if self.outcome is None:
            return "not run"
        return self.outcome.ours.status if self.outcome.ours else f"failed: {self.outcome.error}"

    def __str__(self) -> str:
        if self.median_us is None:
            return f"{self.name}: {self.status}"
        peers = [f"{time / self.median_us:.2f}x {peer} ({time:.2f} us)" for peer, time in self.peers.items()]
        return ", ".join([f"{self.name}: {self.median_us:.2f} us", *peers[:1]])


@dataclass
class Floor:
    """The rates that a chip attains, to model a row's least time with, in place of its vendor's peaks."""

    matrix_tflops: float  # with 16-bit operands
    plain_tflops: float
    terabytes_per_second: float

    def __post_init__(self) -> None:
        if min(vars(self).values()) <= 0:
            raise ReportError("a floor's rates must be above 0")

    def applied_to(self, target: Target) -> Target:
        return replace(
            target,
            matrix_flops=1e12 * self.matrix_tflops,
            plain_flops=1e12 * self.plain_tflops,
            bytes_per_second=1e12 * self.terabytes_per_second,
        )


@dataclass(kw_only=True, repr=False)
class Report:
    version: int
    title: str
    description: str = ""
    settings: Settings
    floor: dict[str, Floor] = field(default_factory=dict)  # by target
    rows: list[Row]

    def __post_init__(self) -> None:
        names: set[str] = set()
        for row in self.rows:
            if row.name in names:
                raise ReportError(f"two rows are named {row.name!r}; give one of them a name of its own")
            names.add(row.name)
        if not names:
            raise ReportError("a report needs at least one row")
        if strays := {row.versus for row in self.rows} - {"", *names}:
            raise ReportError(f"versus names {min(strays)!r}, which is no row")

    def row(self, name: str) -> Row | None:
        return next((row for row in self.rows if row.name == name), None)

    def narrowed(self, rows: list[Row]) -> Report:
        names = {row.name for row in rows}
        return replace(self, rows=[row if row.versus in names else replace(row, versus="") for row in rows])

    def absorb(self, part: Report) -> None:
        """Takes over the rows that another part has run."""
        if changed := self.settings.differences(part.settings):
            raise ReportError(
                f"the parts of a report must have the same settings, but these differ: {changed}"
            )
        for row in part.rows:
            own = self.row(row.name)
            if own is None:
                self.rows.append(row)
            elif (own.graph, own.pins) != (row.graph, row.pins):
                raise ReportError(f"the parts ask for different graphs or pins under the name {row.name!r}")
            elif row.median_us or not own.outcome:
                own.outcome = row.outcome

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a kill leaves the last whole version."""
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        partial.write_text(json.dumps(self, default=vars), encoding="utf-8")
        partial.replace(path)

    def __repr__(self) -> str:
        return "\n".join([self.title, *map(str, self.rows)])

    def _repr_html_(self) -> str:
        from forklab.report import pages

        return pages.report_table(self)


def load(path: str | os.PathLike[str]) -> Report:
    """Reads a data file."""
    return read_file(Path(path), Report, json.loads, version=VERSION, most_bytes=MOST_BYTES)
