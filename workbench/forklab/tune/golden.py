"""`Golden`: the best knobs found for one graph on one device, and the diffable files that hold them."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forklab import env
from forklab.errors import ForklabError, GraphError, StoreError
from forklab.graph import Graph, from_json, to_json, workload
from forklab.graph.documents import malformed_as_error, parse_object, read_text
from forklab.knobs import KnobValue
from forklab.knobs.pins import qualify

if TYPE_CHECKING:
    from forklab.engines.plan import Plan
    from forklab.measure import Measurement

FORMAT, VERSION = "forklab-goldens", 1
SHIPPED = Path(__file__).with_name("shipped")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class GoldenKernel:
    key: str  # of its region, so that the knobs also serve that kernel in other graphs
    knobs: Mapping[str, KnobValue]


@dataclass(frozen=True)
class Golden:
    name: str
    device: str
    target: str
    key: str  # of the graph
    median_us: float | None
    kernels: Mapping[str, GoldenKernel]  # by name
    graph_data: Mapping[str, Any] | None  # None where the name is a workload's, which says it all

    @staticmethod
    def of(plan: Plan, measurement: Measurement) -> Golden:
        if not measurement.ok:
            raise StoreError(f"a plan that is not verified cannot be a golden: {measurement}")
        if dict(measurement.pins) != plan.pins:
            raise StoreError("the measurement is not of this plan")
        graph = plan.graph
        kernels = {each.piece.name: GoldenKernel(each.piece.region.key, each.knobs) for each in plan.kernels}
        median = measurement.median_us and round(measurement.median_us, 2)
        data = None if _is_workload(graph) else json.loads(to_json(graph))
        return Golden(graph.name, measurement.device, plan.target.name, graph.key, median, kernels, data)

    def graph(self) -> Graph:
        return workload(self.name) if self.graph_data is None else from_json(json.dumps(self.graph_data))

    @property
    def pins(self) -> dict[str, KnobValue]:
        kernels = self.kernels.items()
        return {qualify(name, key): value for name, each in kernels for key, value in each.knobs.items()}

    def to_dict(self) -> dict[str, Any]:
        kernels = {name: {"key": each.key, "knobs": dict(each.knobs)} for name, each in self.kernels.items()}
        data = {**vars(self), "kernels": kernels}
        return {key: value for key, value in data.items() if value is not None}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Golden:
        kernels = {
            name: GoldenKernel(each["key"], dict(each["knobs"])) for name, each in data["kernels"].items()
        }
        texts = [data[key] for key in ("name", "device", "target", "key")]
        if not all(isinstance(each, str) for each in (*texts, *(kernel.key for kernel in kernels.values()))):
            raise TypeError("its name, device, target and keys must be text")
        if not all(
            isinstance(each, str | int | float) for k in kernels.values() for each in k.knobs.values()
        ):
            raise TypeError("a knob's value must be text or a number")
        median = None if data.get("median_us") is None else float(data["median_us"])
        if median is not None and not 0 < median < math.inf:
            raise ValueError(f"median_us must be a time, not {median}")
        return Golden(texts[0], texts[1], texts[2], texts[3], median, kernels, data.get("graph_data"))


def _is_workload(graph: Graph) -> bool:
    try:
        return workload(graph.name).key == graph.key
    except ForklabError:
        return False


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        with malformed_as_error(str(path)):
            yield
    except GraphError as error:  # which already names the file
        raise StoreError(str(error)) from None
    except (StoreError, OSError) as error:
        raise StoreError(f"{path}: {error}") from None


def read(path: PathLike) -> list[Golden]:
    """The goldens of a file, which is only ever parsed as JSON."""
    with _naming(Path(path)):
        document = parse_object(read_text(path))
        if document.get("format") != FORMAT:
            raise StoreError(f'not a golden file: expected "format": "{FORMAT}"')
        if document.get("version") != VERSION:
            raise StoreError(f"it has version {document.get('version')!r}; this forklab reads {VERSION}")
        if not isinstance(document["goldens"], list):
            raise TypeError('"goldens" must be a list')
        return [Golden.from_dict(each) for each in document["goldens"]]


def merge_into(path: PathLike, goldens: Iterable[Golden]) -> Path:
    """Add goldens to a file, replacing those for the same graph and device. Sorted, and one knob a line."""
    from filelock import FileLock

    path = Path(path)
    with _naming(path):
        env.home().mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(env.home() / "goldens.lock"):
        merged = {
            (each.device, each.key): each for each in (*(read(path) if path.exists() else ()), *goldens)
        }
        ordered = sorted(merged.values(), key=lambda each: (each.device, each.name, each.key))
        document = {"format": FORMAT, "version": VERSION, "goldens": [each.to_dict() for each in ordered]}
        partial = path.with_name(f"{path.name}.partial")
        with _naming(path):
            partial.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
            partial.replace(path)
    return path


def file_for(device: str) -> Path:
    """Where the user's own goldens for a device are kept."""
    return env.home() / "goldens" / f"{re.sub(r'[^a-z0-9]+', '-', device.lower()).strip('-')[:100]}.json"


def installed() -> Sequence[Golden]:
    """The user's goldens, then the shipped ones."""
    paths = [path for folder in (env.home() / "goldens", SHIPPED) for path in sorted(folder.glob("*.json"))]
    return _read_all(tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths))


@lru_cache(maxsize=1)
def _read_all(files: tuple[tuple[Path, int, int], ...]) -> list[Golden]:
    return [each for path, *_ in files for each in read(path)]
