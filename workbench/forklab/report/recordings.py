"""GPU measurements and assembly that ship with the course, for machines that cannot make their own.

All that comes out of here carries the flag "recorded". What is not here is reported as missing.
"""

from __future__ import annotations

import hashlib
import json
import lzma
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forklab.backends.code import Binary
from forklab.errors import ReportError
from forklab.measure import Measurement

if TYPE_CHECKING:
    from forklab.engines.plan import Kernel, Plan
    from forklab.graph import Graph
    from forklab.targets import Target

VERSION = 1
RECORDED = "recorded"
_TIMES, _ASSEMBLY = "times.jsonl", "assembly.json.xz"


def digest(kernels: Sequence[Kernel]) -> str:
    """Tells whether a recording was made from the source that is generated today."""
    return hashlib.sha256("".join(each.source.text for each in kernels).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Take:
    """One measurement. Those with the same `run` were timed together."""

    run: int
    graph: str  # its key
    target: str
    request: str  # the pins that were asked for, or a peer's name
    source: str  # the digest of a plan's kernels
    measurement: Measurement


@dataclass
class Recordings:
    takes: list[Take] = field(default_factory=list)
    assembly: dict[str, dict[str, Any]] = field(default_factory=dict)  # by digest

    def of(self, graph: Graph, target: Target) -> list[Take]:
        return [each for each in self.takes if (each.graph, each.target) == (graph.key, target.name)]

    def is_stale(self, plan: Plan) -> bool:
        """Whether this leaf was recorded, but only from other source."""
        sources = {
            each.source for each in self.of(plan.graph, plan.target) if each.measurement.pins == plan.pins
        }
        return bool(sources) and digest(plan.kernels) not in sources

    def assembly_of(self, kernel: Kernel) -> tuple[str, Binary] | None:
        """The listing and the resource counts of exactly this source."""
        found = self.assembly.get(digest([kernel]))
        return (found["text"], Binary(b"", found["registers"], found["spilled_bytes"])) if found else None

    def add(self, graph: Graph, target: Target, rows: Sequence[tuple[str, Plan | None, Measurement]]) -> None:
        """One run: what was asked for, the plan if it is ours, and what came of it."""
        run = self.takes[-1].run + 1 if self.takes else 0
        for request, plan, measured in rows:
            kept = replace(
                measured, samples=tuple(float(f"{each:.5g}") for each in measured.samples), clocks=()
            )
            source = digest(plan.kernels) if plan else ""
            self.takes.append(Take(run, graph.key, target.name, request, source, kept))

    def add_assembly(self, kernel: Kernel) -> None:
        counts = {"registers": kernel.binary.registers, "spilled_bytes": kernel.binary.spilled_bytes}
        self.assembly[digest([kernel])] = {"text": kernel.ir("asm"), **counts}

    def save(self, folder: Path) -> None:
        rows = [vars(each) | {"measurement": each.measurement.to_dict()} for each in self.takes]
        lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in [{"version": VERSION}, *rows])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _TIMES).write_text("".join(lines), encoding="utf-8")
        (folder / _ASSEMBLY).write_bytes(lzma.compress(json.dumps(self.assembly).encode()))

    @staticmethod
    def load(folder: Path) -> Recordings:
        """Empty if the folder has none."""
        if not (folder / _TIMES).exists():
            return Recordings()
        head, *rows = map(json.loads, (folder / _TIMES).read_text(encoding="utf-8-sig").splitlines())
        if head != {"version": VERSION}:
            raise ReportError(f"{folder / _TIMES} is not a recording of version {VERSION}")
        for row in rows:
            measured = Measurement.from_dict(row["measurement"])
            row["measurement"] = replace(measured, flags=(RECORDED, *measured.flags))
        assembly = json.loads(lzma.decompress((folder / _ASSEMBLY).read_bytes()))
        return Recordings([Take(**row) for row in rows], assembly)


def shipped_folder() -> Path:
    return Path(str(resources.files("forklab_notebooks"))) / "recorded"


@cache
def shipped() -> Recordings:
    return Recordings.load(shipped_folder())


def provenance(measurements: Sequence[Measurement]) -> str:
    """Where these times come from, as "Live on ..." or "Recorded on ..."."""
    origins = (
        f"{'Recorded' if RECORDED in each.flags else 'Live'} on {each.device}"
        for each in measurements
        if each.device
    )
    return "; ".join(dict.fromkeys(origins))
