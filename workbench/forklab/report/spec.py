"""A spec: the TOML file that says what a report measures."""

from __future__ import annotations

import itertools
import json
import os
import tomllib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING

from forklab import targets
from forklab.errors import ForklabError, ReportError
from forklab.graph import Graph, load_graph, save_graph, suite, to_json, workload
from forklab.knobs.knob import KnobValue
from forklab.knobs.pins import as_choices, format_pins
from forklab.report import data
from forklab.report.data import Floor, Report, Row, Settings
from forklab.report.fields import read_file
from forklab.report.perturb import perturb

if TYPE_CHECKING:
    from forklab.engines.plan import Plan

VERSION = 1
MOST_BYTES = 1 << 20
MOST_ROWS = 500


@dataclass
class _RowSpec:
    workload: str = ""
    graph: str = ""  # a file, relative to the spec
    name: str = ""
    pins: dict[str, KnobValue] | str = ""
    versus: str = ""


@dataclass(kw_only=True)
class _Spec(Settings):
    version: int = VERSION
    title: str = ""
    description: str = ""
    workloads: list[str] = field(default_factory=list)  # "suite" stands for the 32 of the benchmark
    perturb_seed: int | None = None
    floor: dict[str, Floor] = field(default_factory=dict)
    row: list[_RowSpec] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.floor:
            targets.target(name)  # a misspelt name would leave its rates unused


def read_spec(path: str | os.PathLike[str]) -> Report:
    """The report that a spec asks for, with no row run yet."""
    path = Path(path)
    spec = _read(path)
    names = [name for each in spec.workloads for name in (suite() if each == "suite" else [each])]
    if spec.perturb_seed is not None:
        names = [perturb(name, spec.perturb_seed) for name in names]
    try:
        if len(names) + len(spec.row) > MOST_ROWS:
            raise ReportError(f"it has more rows than the limit of {MOST_ROWS}")
        return Report(
            version=data.VERSION,
            title=spec.title or path.stem,
            description=spec.description.strip(),
            settings=Settings(**{each.name: getattr(spec, each.name) for each in fields(Settings)}),
            floor=spec.floor,
            rows=[_row(each, path.parent) for each in (*map(_RowSpec, names), *spec.row)],
        )
    except ForklabError as error:
        raise ReportError(f"{path}: {error}") from error


def new_row(graph: Graph, name: str = "", pins: Mapping[str, KnobValue] | None = None) -> Row:
    return Row(name or graph.name or f"graph {graph.key[:8]}", json.loads(to_json(graph)), dict(pins or {}))


def unused_name(name: str, taken: Container[str]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def add_to_spec(path: str | os.PathLike[str], plan: Plan, name: str = "") -> str:
    """Appends a row that pins this plan, creating the spec if need be. Returns the row's name."""
    path = Path(path)
    taken = set()
    if path.exists():
        spec = _read(path)
        if spec.target not in (None, plan.target.name):
            raise ReportError(f"{path} is for {spec.target}, and this plan for {plan.target.name}")
        taken = {row.name for row in read_spec(path).rows} if spec.workloads or spec.row else set()
    name = unused_name(name or plan.graph.name or "graph", taken)
    graph_file = path.with_name(f"graph_{plan.graph.key}.json")
    text = "" if path.exists() else f'version = {VERSION}\ntarget = "{plan.target.name}"\n'
    text += "\n[[row]]\n"
    for key, value in {"name": name, "graph": graph_file.name, "pins": format_pins(plan.pins)}.items():
        text += f"{key} = {_toml_string(value)}\n"
    if path.exists():
        _check_appendable(path, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_graph(plan.graph, graph_file)
    with path.open("a", encoding="utf-8") as file:
        file.write(text)
    return name


def _check_appendable(path: Path, text: str) -> None:
    """TOML lets no [[row]] extend a list that was written as `row = [...]`."""
    try:
        tomllib.loads(path.read_text(encoding="utf-8-sig") + text)
    except tomllib.TOMLDecodeError:
        raise ReportError(f"cannot add to {path}: write its rows as [[row]] tables, not as a list") from None


def _read(path: Path) -> _Spec:
    return read_file(path, _Spec, tomllib.loads, version=VERSION, most_bytes=MOST_BYTES)


def _row(spec: _RowSpec, folder: Path) -> Row:
    if bool(spec.workload) == bool(spec.graph):
        raise ReportError("each [[row]] takes either a workload or a graph")
    graph = workload(spec.workload) if spec.workload else load_graph(folder / spec.graph)
    pins = dict(as_choices(spec.pins))
    row = new_row(graph, spec.name or spec.workload or spec.graph, pins)
    row.versus = spec.versus
    return row


def _toml_string(text: str) -> str:
    """TOML's escapes are JSON's, except that it has no surrogate pairs and must escape DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
