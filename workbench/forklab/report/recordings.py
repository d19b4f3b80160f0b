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
from forklab.errors import CompileError, ReportError
from forklab.knobs import Choices
from forklab.knobs.builtin import KERNEL_KNOBS
from forklab.knobs.knob import family
from forklab.knobs.pins import qualify
from forklab.measure import Measurement, Timing

if TYPE_CHECKING:
    from forklab.engines.plan import Kernel, Plan
    from forklab.graph import Graph
    from forklab.targets import Target

VERSION = 1
RECORDED = "recorded"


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
    source: str  # the digest of a plan's kernels; '' for a peer, and for the tuner's candidates
    measurement: Measurement


@dataclass
class Recordings:
    takes: list[Take] = field(default_factory=list)
    assembly: dict[str, dict[str, Any]] = field(default_factory=dict)  # by digest
    kernels: dict[str, Kernel] = field(default_factory=dict)  # those added, for their assembly

    def of(self, graph: Graph, target: Target) -> list[Take]:
        return [each for each in self.takes if (each.graph, each.target) == (graph.key, target.name)]

    def measurements(self, graph: Graph, target: Target, mode: str) -> list[Measurement]:
        """The fastest leaf's run comes first, since its peers met the same drift. Then the longest."""
        takes = [
            each for each in self.of(graph, target) if (each.measurement.timing or Timing()).mode == mode
        ]
        ours = (each for each in takes if not each.measurement.is_peer)
        best = min(ours, key=lambda each: each.measurement.rank, default=None)
        takes.sort(key=lambda each: (not best or each.run != best.run, -len(each.measurement.samples)))
        return [each.measurement for each in takes]

    def is_stale(self, plan: Plan) -> bool:
        """Whether this leaf was recorded, but only from other source."""
        sources = {
            each.source for each in self.of(plan.graph, plan.target) if each.measurement.pins == plan.pins
        }
        return any(sources) and digest(plan.kernels) not in sources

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
            self.kernels |= {digest([each]): each for each in (plan.kernels if plan else ())}

    def add_assembly(self, kernel: Kernel) -> None:
        counts = {"registers": kernel.binary.registers, "spilled_bytes": kernel.binary.spilled_bytes}
        self.assembly[digest([kernel])] = {"text": kernel.ir("asm"), **counts}

    def save(self, path: Path) -> None:
        takes = [vars(each) | {"measurement": each.measurement.to_dict()} for each in self.takes]
        document = {"version": VERSION, "takes": takes, "assembly": self.assembly}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lzma.compress(json.dumps(document).encode()))

    @staticmethod
    def load(path: Path) -> Recordings:
        """Empty if there is no such file."""
        if not path.exists():
            return Recordings()
        try:
            document = json.loads(lzma.decompress(path.read_bytes()))
            if document["version"] != VERSION:
                raise ValueError(f"its version is {document['version']}, not {VERSION}")
            for take in document["takes"]:
                measured = Measurement.from_dict(take["measurement"])
                take["measurement"] = replace(
                    measured, pins=_completed(measured.pins), flags=(RECORDED, *measured.flags)
                )
            return Recordings([Take(**take) for take in document["takes"]], document["assembly"])
        except (lzma.LZMAError, ValueError, KeyError, TypeError) as error:
            raise ReportError(f"cannot read the recordings in {path}: {error}") from None


def _completed(pins: Choices) -> Choices:
    """A knob that is newer than the recording was unused in it."""
    answered = {family(key) for key in pins}
    kernels = dict.fromkeys(key.rpartition(":")[0] for key in pins if ":" in key)
    newer = {qualify(kernel, knob.name): knob.default for kernel in kernels for knob in KERNEL_KNOBS}
    return {**pins, **{key: value for key, value in newer.items() if key not in answered}}


def shipped_path() -> Path:
    return Path(str(resources.files("forklab_notebooks"))) / "recorded.json.xz"


@cache
def shipped() -> Recordings:
    return Recordings.load(shipped_path())


def text_of(kernel: Kernel, level: str) -> tuple[str, str]:
    """`kernel.ir(level)`; with no toolchain, recorded assembly and a label that says so."""
    try:
        return kernel.ir(level), ""
    except CompileError:
        if found := shipped().assembly_of(kernel):
            return found[0], "Recorded assembly of this same source: there is no toolchain here."
        raise


def provenance(measurements: Sequence[Measurement]) -> str:
    """Where these times come from, as "Live on ..." or "Recorded on ..."."""
    origins = (
        f"{'Recorded' if RECORDED in each.flags else 'Live'} on {each.device}"
        for each in measurements
        if each.device
    )
    return "; ".join(dict.fromkeys(origins))
