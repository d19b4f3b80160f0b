"""The calls that make, repeat, join and compare reports."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import filelock

from forklab import env, logs
from forklab.engines.plan import Plan
from forklab.errors import ReportError
from forklab.graph import Graph, workload
from forklab.knobs import Choices
from forklab.knobs.pins import as_choices
from forklab.report import pages, runner, table
from forklab.report.data import VERSION, Report, Row, Settings, load
from forklab.report.fields import typed
from forklab.report.spec import add_to_spec, new_row, read_spec, unused_name
from forklab.report.verdicts import TOLERANCE, Comparison, check_tolerance, verdicts
from forklab.targets import Target
from forklab.tune import Study

__all__ = ["add_to_spec", "compare", "load", "merge", "report", "rerun"]

File = str | os.PathLike[str]
Subject = str | Graph | Plan | Study
_SUFFIXES = (".json", ".html", ".csv")
log = logs.logger(__name__)


def report(
    subjects: File | Subject | Sequence[Subject],
    output: File = "report",
    *,
    title: str = "",
    pins: Choices | str | None = None,
    milliseconds: float | None = None,
    only: Sequence[str] = (),
    part: tuple[int, int] = (1, 1),
    device: int | str | None = None,
    restart: bool = False,
    progress: runner.Progress = log.info,
    **settings: Any,
) -> Report:
    """Measures a spec file, or workloads, graphs, plans and studies, into `output`.html, .csv and .json.

    Rows that `output`.json already has are kept, unless `restart`. `only` (patterns of names) and `part`
    ((2, 4) is the second of four) choose the rows to run. `settings` override those of `Settings`, and
    `milliseconds` is a short way to set the time that each contender gets in a round.
    """
    if isinstance(subjects, os.PathLike) or (
        isinstance(subjects, str) and subjects.lower().endswith(".toml")
    ):
        made = read_spec(subjects)
    else:
        made = _assemble(subjects)
    if isinstance(settings.get("target"), Target):
        settings["target"] = settings["target"].name
    made.title = title or made.title
    made.settings = typed(Settings, vars(made.settings) | settings)
    if milliseconds is not None:
        made.settings.timing = replace(
            made.settings.timing,
            warmup_time=milliseconds / 3,
            measure_time=milliseconds,
            max_measure_time=2 * milliseconds,
        )
    given = as_choices(pins)
    for row in made.rows:
        row.pins = {key: value for key, value in given.items() if value is not None} | row.pins
    path = _data_path(output)
    with _sole_writer(path):
        runner.run(made, _select(made, only, part), path, device, restart=restart, progress=progress)
    _write_views(made, path, progress)
    return made


def rerun(
    data: File,
    output: File | None = None,
    *,
    tolerance: float = TOLERANCE,
    only: Sequence[str] = (),
    part: tuple[int, int] = (1, 1),
    device: int | str | None = None,
    restart: bool = False,
    progress: runner.Progress = log.info,
) -> Comparison:
    """Regenerates a data file's kernels from its graphs and knobs, measures them, and judges each row."""
    check_tolerance(tolerance)
    original = load(data)
    chosen = [row for row in _select(original, only, part) if row.outcome]
    if not chosen:
        raise ReportError(f"{data} has run none of the chosen rows, so there is nothing to repeat")
    original = original.narrowed(chosen)
    rows = [
        replace(row, pins=row.outcome.pins or row.pins, outcome=None) for row in original.rows if row.outcome
    ]
    again = replace(original, settings=replace(original.settings, tune_seconds=0.0), rows=rows)

    # Resuming a finished rerun would measure nothing, and repeat old verdicts as new.
    numbered = (f"{Path(data).stem}-rerun{number}" for number in itertools.count(1))
    path = _data_path(output or next(each for each in numbered if not _is_finished(_data_path(each))))
    if path.resolve() == Path(data).resolve():
        raise ReportError("a rerun cannot replace the report that it is compared with")
    if not restart and _is_finished(path):
        raise ReportError(f"{path} holds a finished run; choose another output, or restart to replace it")
    with _sole_writer(path):
        runner.run(again, rows, path, device, restart=restart, progress=progress, is_rerun=True)
    comparison = verdicts(original, again, tolerance)
    _write_views(again, path, progress, comparison)
    return comparison


def merge(parts: Sequence[File], output: File, *, progress: runner.Progress = log.info) -> Report:
    """Joins the data files of a report's parts. Where two have timed a row, the later argument wins."""
    if not parts or isinstance(parts, str | os.PathLike):
        raise ReportError("a merge takes a list of data files")
    path = _data_path(output)
    with _sole_writer(path):
        whole, *rest = [load(each) for each in ([path] if path.exists() else []) + list(parts)]
        for part in rest:
            whole.absorb(part)
        whole.save(path)
    _write_views(whole, path, progress)
    return whole


def compare(*reports: File | Report, tolerance: float = TOLERANCE, output: File | None = None) -> Comparison:
    """Judges the last report against the one before it. The page at `output` plots all of them as a trend."""
    if len(reports) < 2:
        raise ReportError("a comparison takes two reports or more")
    loaded = [each if isinstance(each, Report) else load(each) for each in reports]
    comparison = verdicts(loaded[-2], loaded[-1], tolerance)
    if output:
        names = [each.title if isinstance(each, Report) else Path(each).stem for each in reports]
        if len(set(names)) < len(names):
            names = [f"{number}: {name}" for number, name in enumerate(names, 1)]
        page = pages.comparison_page(dict(zip(names, loaded, strict=True)), comparison)
        _data_path(output).with_suffix(".html").write_text(page, encoding="utf-8")
    return comparison


def _assemble(subjects: Subject | Sequence[Subject]) -> Report:
    listed = subjects if isinstance(subjects, list | tuple) else [subjects]
    rows: dict[str, Row] = {}
    targets = set()
    for each in listed:
        subject = each.best if isinstance(each, Study) else workload(each) if isinstance(each, str) else each
        if isinstance(subject, Plan):
            row = new_row(subject.graph, pins=subject.pins)
            targets.add(subject.target.name)
        elif isinstance(subject, Graph):
            row = new_row(subject)
        else:
            raise ReportError(f"a report takes workload names, graphs, plans and studies, not {each!r:.60}")
        row.name = unused_name(row.name, rows)
        rows[row.name] = row
    if len(targets) > 1:
        raise ReportError(f"a report has one target, and these plans are for {', '.join(sorted(targets))}")
    settings = Settings(target=next(iter(targets), None))
    return Report(version=VERSION, title="Report", settings=settings, rows=list(rows.values()))


def _select(made: Report, only: Sequence[str], part: tuple[int, int]) -> list[Row]:
    number, count = part
    if not 1 <= number <= count:
        raise ReportError(f"there is no part {number} of {count}")
    patterns = [only] if isinstance(only, str) else only
    chosen = set()
    for pattern in patterns or ["*"]:
        matches = {row.name for row in made.rows if row.name == pattern or fnmatchcase(row.name, pattern)}
        if not matches:
            raise ReportError(f"no row matches {pattern!r}")
        chosen |= matches
    return [row for row in made.rows if row.name in chosen][number - 1 :: count]


def _data_path(output: File) -> Path:
    """A dot in a name, as in a workload's, starts no suffix."""
    path = Path(output)
    if path.is_dir():
        raise ReportError(f"{path} is a folder; name the files too, as {path / 'report'}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"{path.stem if path.suffix in _SUFFIXES else path.name}.json")


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    """Two runs with one data file would save over each other's rows."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    lock = filelock.FileLock(env.home() / "locks" / name)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ReportError(
            f"another run is writing {path}; give each its own output, then merge them"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _is_finished(path: Path) -> bool:
    return path.exists() and all(row.outcome for row in load(path).rows)


def _write_views(
    made: Report, path: Path, progress: runner.Progress, comparison: Comparison | None = None
) -> None:
    table.write_csv(made, path.with_suffix(".csv"))
    path.with_suffix(".html").write_text(pages.report_page(made, comparison), encoding="utf-8")
    progress(f"wrote {path.with_suffix('.html')}, .csv and .json")
