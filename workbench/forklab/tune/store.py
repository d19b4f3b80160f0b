"""Every measurement, with its samples and provenance, in one SQLite file in FORKLAB_HOME."""

from __future__ import annotations

import hashlib
import json
import math
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

import forklab
from forklab import backends, env
from forklab.backends.code import Source
from forklab.errors import StoreError
from forklab.graph import Graph
from forklab.knobs import Choices
from forklab.tune.golden import Golden

if TYPE_CHECKING:
    import pandas as pd

    from forklab.engines.plan import Plan
    from forklab.measure import Measurement

APPLICATION_ID, VERSION = 0x464B4C42, 1  # "FKLB", in the file's header
_SCHEMA = (
    """CREATE TABLE measurements (
        device TEXT, compiler TEXT, mode TEXT, graph TEXT, kernel TEXT, knobs TEXT, source TEXT,
        workload TEXT, is_quick INTEGER, median_us REAL, created REAL, version TEXT, measurement TEXT)""",
    "CREATE INDEX by_kernel ON measurements (kernel, device, compiler, mode, is_quick, median_us)",
    "CREATE INDEX by_graph ON measurements (graph, device, compiler, mode, is_quick, median_us)",
    # The plan that won the last search, filed under its graph's key and under each of its kernels'.
    """CREATE TABLE winners (subject TEXT, device TEXT, compiler TEXT, mode TEXT, source TEXT, golden TEXT,
        PRIMARY KEY (subject, device, compiler, mode))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_SETTING = "device = ? AND compiler = ? AND mode = ?"
_FACTS = ("name", "part", "status", "median_us", "rel_iqr", "error", "reason", "device", "flags", "samples")


@dataclass(frozen=True)
class Setting:
    """What must be the same for two times to be comparable."""

    device: str
    compiler: str
    mode: str = "cold"


@dataclass(frozen=True)
class Row:
    graph: str  # the key of the graph whose whole plan was measured, or ''
    kernel: str  # the key of the region, where one was measured alone, or ''
    knobs: Choices  # that region's leaf
    source: str  # the digest of the generated source
    workload: str
    measurement: Measurement
    number: int = 0  # in the order of storing

    @staticmethod
    def of(plan: Plan, measurement: Measurement) -> Row:
        pieces, name = plan.partition.pieces, plan.graph.name
        source = source_digest(each.source for each in plan.kernels)
        if len(pieces) == 1:
            return Row(plan.graph.key, pieces[0].region.key, plan.kernels[0].knobs, source, name, measurement)
        return Row(plan.graph.key, "", {}, source, name, measurement)


def source_digest(sources: Iterable[Source]) -> str:
    return hashlib.sha256(repr(list(sources)).encode()).hexdigest()[:32]


class Store:
    """Each call is one transaction on a connection of its own, so threads and processes can share it."""

    def __init__(self) -> None:
        self.path = env.home() / "measurements.sqlite"

    def add(self, plan: Plan, measurement: Measurement) -> None:
        """Keep a measurement of the plan, or of a peer on the plan's graph."""
        if measurement.is_peer:
            row = Row(plan.graph.key, "", {}, "", plan.graph.name, measurement)
        elif dict(measurement.pins) == plan.pins:
            row = Row.of(plan, measurement)
        else:
            raise StoreError("the measurement is not of this plan")
        mode = measurement.timing.mode if measurement.timing else "cold"
        self.add_rows(Setting(measurement.device, backends.compiler(plan.target), mode), [row])

    def add_rows(self, setting: Setting, rows: Iterable[Row]) -> None:
        values = [
            (
                *(*astuple(setting), row.graph, row.kernel, json.dumps(row.knobs), row.source, row.workload),
                *(row.measurement.is_brief, row.measurement.rank, time.time(), forklab.__version__),
                json.dumps(row.measurement.to_dict()),
            )
            for row in rows
        ]
        with self._open(write=True) as database:
            database.executemany(f"INSERT INTO measurements VALUES ({', '.join('?' * 13)})", values)

    def best(self, setting: Setting, *, kernel: str = "", graph: str = "", limit: int = 100) -> list[Row]:
        """A kernel's or a graph's rows, thorough ones first, then by time. The index makes this quick."""
        subject = "kernel" if kernel else "graph"
        condition = f"{subject} = ? AND {_SETTING} ORDER BY is_quick, median_us LIMIT ?"
        return self._rows(condition, (kernel or graph, *astuple(setting), limit))

    def wrong(self, setting: Setting, kernel: str) -> set[str]:
        """The digests of the kernel's sources that lately gave a wrong result, whatever they did before."""
        failed = f"kernel = ? AND {_SETTING} AND is_quick = 1 AND median_us = ? ORDER BY rowid DESC LIMIT 100"
        rows = self._rows(failed, (kernel, *astuple(setting), math.inf))
        return {row.source for row in rows if row.measurement.status == "wrong"}

    def set_winner(self, setting: Setting, plan: Plan, measurement: Measurement) -> None:
        golden = Golden.of(plan, measurement)
        subjects = {}
        for piece in {piece.region.key: piece for piece in plan.partition.pieces}.values():
            subjects[piece.region.key] = source_digest(
                each.source for each in plan.kernels if each.piece is piece
            )
        subjects[f"graph {golden.key}"] = source_digest(each.source for each in plan.kernels)
        text = json.dumps(golden.to_dict())
        values = [(subject, *astuple(setting), source, text) for subject, source in subjects.items()]
        with self._open(write=True) as database:
            database.executemany("REPLACE INTO winners VALUES (?, ?, ?, ?, ?, ?)", values)

    def winner(self, setting: Setting, *, kernel: str = "", graph: str = "") -> tuple[Golden, str] | None:
        """The plan that last won a search with this kernel or graph, and the digest of that part's source."""
        query = f"SELECT golden, source FROM winners WHERE subject = ? AND {_SETTING}"
        with self._open() as database:
            found = database.execute(query, (kernel or f"graph {graph}", *astuple(setting))).fetchone()
            return found and (Golden.from_dict(json.loads(found[0])), found[1])

    def winners(self) -> list[Golden]:
        """Each graph's, oldest first."""
        query = "SELECT golden FROM winners WHERE subject LIKE 'graph %' AND mode = 'cold' ORDER BY rowid"
        with self._open() as database:
            return [Golden.from_dict(json.loads(text)) for (text,) in database.execute(query)]

    def to_frame(self, graph: Graph | None = None) -> pd.DataFrame:
        """One row for each measurement, or for each of one graph's, oldest first."""
        import pandas as pd

        if not isinstance(graph, Graph | None):
            raise StoreError(f"to_frame takes a Graph, such as workload() gives, not {graph!r:.60}")
        columns = ("workload", "graph", "kernel", "source", "compiler", "mode", "created", "version")
        where = "WHERE graph = ?" if graph else ""
        query = f"SELECT measurement, {', '.join(columns)} FROM measurements {where} ORDER BY rowid"
        with self._open() as database:
            found = database.execute(query, [graph.key] if graph else []).fetchall()
            frame = frame_of([_parsed(each[0]) for each in found])
        provenance = pd.DataFrame([each[1:] for each in found], columns=list(columns))
        provenance["created"] = pd.to_datetime(provenance["created"], unit="s", utc=True)
        return pd.concat([provenance, frame], axis="columns")

    def _rows(self, condition: str, values: Sequence[Any]) -> list[Row]:
        columns = "graph, kernel, knobs, source, workload, measurement, rowid"
        with self._open() as database:
            found = database.execute(f"SELECT {columns} FROM measurements WHERE {condition}", values)
            return [
                Row(graph, kernel, json.loads(knobs), source, name, _parsed(data), number)
                for graph, kernel, knobs, source, name, data, number in found
            ]

    @contextmanager
    def _open(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """A transaction. Reading a store that is not there yet reads an empty one, and creates nothing."""
        advice = "It is left as it is: move it away, or set FORKLAB_HOME, to start another"
        try:
            if write:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            file = self.path if write or self.path.exists() else ":memory:"
            # The default rollback journal, because a write-ahead log does not work on network file systems.
            with closing(sqlite3.connect(file, timeout=60)) as database:
                database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                kind, version, schema = (
                    database.execute(f"PRAGMA {name}").fetchone()[0]
                    for name in ("application_id", "user_version", "schema_version")
                )
                if (kind, version, schema) == (0, 0, 0):
                    if not write:  # the file may be one that a writer has only just made
                        database = sqlite3.connect(":memory:")
                    for statement in _SCHEMA:
                        database.execute(statement)
                elif kind != APPLICATION_ID:
                    raise StoreError(f"{self.path} is not a forklab store. {advice}")
                elif version != VERSION:
                    raise StoreError(
                        f"{self.path} has version {version}; this forklab reads {VERSION}. {advice}"
                    )
                with closing(database), database:
                    yield database
        except (sqlite3.OperationalError, OSError) as error:
            raise StoreError(f"the store {self.path} cannot be used: {error}") from None
        except (sqlite3.DatabaseError, ValueError, KeyError, TypeError) as error:
            raise StoreError(f"the store {self.path} is damaged ({error}). {advice}") from None


def _parsed(text: str) -> Measurement:
    from forklab.measure import Measurement  # a compile that finds no rows need not import the timer

    return Measurement.from_dict(json.loads(text))


def frame_of(measurements: Sequence[Measurement]) -> pd.DataFrame:
    """A column for each fact and each knob. A knob keeps its kernel's name only in a plan of several."""
    import pandas as pd

    records = []
    for each in measurements:
        is_alone = len({key.partition(":")[0] for key in each.pins if ":" in key}) == 1
        knobs = {key.rpartition(":")[2] if is_alone else key: value for key, value in each.pins.items()}
        records.append({fact: getattr(each, fact) for fact in _FACTS} | knobs)
    return pd.DataFrame(records, columns=None if records else list(_FACTS)).astype({"median_us": float})
