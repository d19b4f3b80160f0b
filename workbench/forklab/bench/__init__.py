"""Matmul problems as hipblaslt-bench's users write them. See docs/bench.md.

flags -> problem -> row_major -> solutions -> runner (with rig and data, in the worker) -> columns.
Only the first two are imported here, which keeps `forklab bench --help` quick.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from forklab import logs
from forklab.bench import reading
from forklab.bench.flags import read_words
from forklab.bench.problem import Problem, Refusal
from forklab.errors import BenchError, ForklabError

if TYPE_CHECKING:
    import pandas as pd

    from forklab.graph import Graph

__all__ = ["Problem", "graphs", "problems", "run"]

Source = str | os.PathLike[str]  # a str is the text itself; a file is a Path


def problems(source: Source, flags: str = "") -> list[Problem]:
    """The distinct problems of commands, a log or YAML, with `flags` laid over each. Bad lines warn."""
    listing = _listing(source, flags)
    reasons = [f"{each.place}: {each.reason}" for each in listing.refusals]
    if not listing.problems:
        raise BenchError(reasons[0])
    for each in reasons:
        logs.warn(each)
    return listing.problems


def graphs(source: Source, flags: str = "") -> list[Graph]:
    """A graph for each distinct problem, for `fl.compile`, `fl.tune` or the Explorer."""
    return [each.graph for each in problems(source, flags)]


def run(source: Source, flags: str = "") -> pd.DataFrame:
    """A row for each solution, in the command's columns; `status` and `reason` say why a row has no time."""
    import pandas as pd

    from forklab.bench.runner import results_of

    listing, rows = _listing(source, flags), []
    for problem in listing.problems:
        notes: list[str] = []
        try:
            found = [
                {"place": problem.place, **each.row, "solution": each.index, "pins": each.pins}
                | {"status": each.measurement.status, "reason": each.measurement.reason}
                for each in results_of(problem, notes.append)
            ]
            rows += [each | {"notes": "; ".join(notes)} for each in found]
        except ForklabError as error:
            listing.refusals.append(Refusal(problem.place, str(error)))
    rows += [each._asdict() | {"us": None, "status": "refused"} for each in listing.refusals]
    return pd.DataFrame(rows)


def _listing(source: Source, flags: str) -> reading.Listing:
    is_file_name = isinstance(source, str) and len(source.split()) == 1 and not source.startswith("-")
    if is_file_name or not isinstance(source, str | os.PathLike) or not isinstance(flags, str):
        raise BenchError("give the text, or a Path to its file, and any flags as text")
    overrides = read_words(reading.words_of(flags))
    listing = (
        reading.read(source, overrides)
        if isinstance(source, str)
        else reading.read_file(Path(source), overrides)
    )
    for each in listing.notes:
        logs.warn(each)
    return listing
