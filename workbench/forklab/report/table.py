"""A report's figures: a line for each row, and their summary."""

from __future__ import annotations

import csv
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from forklab.knobs.pins import format_pins
from forklab.report.data import Report, Row


@dataclass
class Line:
    """Times are medians over rounds. A speedup above 1 means that ours is faster."""

    name: str
    status: str
    forklab_us: float | None
    best_peer: str
    best_peer_us: float | None
    speedup: float | None
    floor_us: float | None  # modelled
    time_over_floor: float | None
    versus: str
    versus_speedup: float | None
    untimed_peers: str  # they failed or were wrong, so the best peer is the best of the rest
    gates: str
    flags: str
    pins: str

    @property
    def remarks(self) -> str:
        versus = self.versus_speedup and f"{self.versus_speedup:.2f}x the fastest of {self.versus}"
        gates = self.gates and f"precision traded: {self.gates}"
        untimed = self.untimed_peers and f"no time for {self.untimed_peers}"
        return "; ".join(
            each for each in (self.status.partition("\n")[0], versus, gates, untimed, self.flags) if each
        )


def lines(report: Report) -> list[Line]:
    return [_line(row, report) for row in report.rows]


def peer_names(report: Report) -> list[str]:
    return list(dict.fromkeys(peer.name for row in report.rows if row.outcome for peer in row.outcome.peers))


def summary(report: Report) -> dict[str, str]:
    """Geometric means, over the rows that have both times. A mean that lacks some rows says so."""
    found = lines(report)
    facts = {"rows timed": f"{sum(bool(line.forklab_us) for line in found)} of {len(found)}"}

    def add_mean(label: str, ratios: list[float | None]) -> None:
        if known := [each for each in ratios if each]:
            scope = "" if len(known) == len(found) else f" ({len(known)} of {len(found)} rows)"
            facts[label] = f"{statistics.geometric_mean(known):.2f}x{scope}"

    add_mean("speedup over the best peer", [line.speedup for line in found])
    if speedups := {line.name: line.speedup for line in found if line.speedup}:
        worst = min(speedups, key=speedups.__getitem__)
        facts["worst row"] = f"{speedups[worst]:.2f}x ({worst})"
    add_mean("time over the modelled floor", [line.time_over_floor for line in found])
    for peer in ("eager", "compile"):
        add_mean(f"speedup over {peer}", [_ratio(row.peers.get(peer), row.median_us) for row in report.rows])
    return facts


def write_csv(report: Report, path: Path) -> None:
    peers = peer_names(report)
    records = [
        asdict(line) | {f"{peer}_us": row.peers.get(peer) for peer in peers}
        for row, line in zip(report.rows, lines(report), strict=True)
    ]
    write_records(records, path)


def write_records(records: Sequence[Mapping[Any, object]], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerows(records[:1])  # its keys
        writer.writerows(map(_cell, record.values()) for record in records)


def _line(row: Row, report: Report) -> Line:
    outcome = row.outcome
    peer, peer_us = next(iter(row.peers.items()), ("", None))
    floor_us = outcome.floor_us if outcome else None
    other = report.row(row.versus)
    rivals = [each for each in (other.median_us, *other.peers.values()) if each] if other else []
    rounds = outcome.ours.rounds if outcome and outcome.ours else []
    return Line(
        name=row.name,
        status=row.status,
        forklab_us=row.median_us,
        best_peer=peer,
        best_peer_us=peer_us,
        speedup=_ratio(peer_us, row.median_us),
        floor_us=floor_us,
        time_over_floor=_ratio(row.median_us, floor_us),
        versus=row.versus,
        versus_speedup=_ratio(min(rivals, default=None), row.median_us),
        untimed_peers=", ".join(each.name for each in outcome.peers if not each.times) if outcome else "",
        gates=", ".join(outcome.gates if outcome else ()),
        flags=", ".join(dict.fromkeys(flag for each in rounds for flag in each.flags)),
        pins=format_pins(outcome.pins if outcome else row.pins),
    )


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom and min(top, bottom) > 0 else None


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) and value != "-":
        return f"'{value}"  # a spreadsheet would take it for a formula
    return f"{value:.6g}" if isinstance(value, float) else value
