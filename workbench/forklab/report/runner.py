"""Runs a report's rows. The data file is saved after each, so a run that is killed loses only one."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import forklab
from forklab import backends, targets
from forklab.backends.device import Device
from forklab.engines.plan import Plan, compile
from forklab.engines.selection import UNMEASURED_ORDER
from forklab.errors import ForklabError, ReportError
from forklab.graph import Graph
from forklab.knobs import Choices
from forklab.measure import Meter, compare, peers_for
from forklab.report.bounds import Bound
from forklab.report.data import Contender, Kernel, Outcome, Report, Row, Settings, load
from forklab.report.precompile import SLOW_PEERS, precompile
from forklab.tune import tune

Progress = Callable[[str], object]
_PACKAGES = ("numpy", "numba", "torch", "triton", "cuda-bindings", "nvidia-cublas", "nvidia-cudnn-cu13")
# These can halve a peer's speed, so a reader must be able to see them.
_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def run(
    report: Report,
    rows: Sequence[Row],
    path: Path,
    device: int | str | None,
    *,
    restart: bool,
    progress: Progress,
    is_rerun: bool = False,
) -> None:
    """Gives an outcome to each of `rows` that has no time yet, or whose kernels have changed since."""
    settings = report.settings
    target = backends.target_or_default(settings.target or None)
    settings.target = target.name
    found = backends.find_device(target, device)
    environment = _environment(found, target)
    if path.exists() and not restart:
        _resume(report, path, environment)
    pending = [(row, row.load_graph()) for row in rows if not _is_current(row, settings, is_rerun)]
    for row, _ in pending:
        row.outcome = None
    if len(pending) < len(rows):
        progress(f"kept {len(rows) - len(pending)} of {len(rows)} rows from {path}")
    report.save(path)

    graphs = {graph.key: graph for _, graph in pending}.values()
    slow = [(each, peer) for each in graphs for peer in _peers(each, target, settings) if peer in SLOW_PEERS]
    if len(slow) > len(SLOW_PEERS):
        progress(f"compiling {len(slow)} PyTorch peers")
        precompile(slow, found)

    with Meter(found.label) as meter:
        for number, (row, graph) in enumerate(pending, 1):
            outcome = Outcome(datetime.now(UTC).isoformat(timespec="seconds"), environment)
            outcome.floor_us = _floor_us(graph, target, report)
            try:
                plan = _plan(graph, row, settings, meter, is_rerun)
                outcome.pins, outcome.gates = dict(plan.pins), list(plan.gates)
                outcome.kernels = _kernels(plan)
                outcome.ours, *outcome.peers = _measure(plan, settings, meter)
            except ForklabError as error:
                outcome.error = str(error)
            row.outcome = outcome
            report.save(path)
            progress(f"[{number}/{len(pending)}] {row}")


def _resume(report: Report, path: Path, environment: dict[str, str]) -> None:
    """Takes over the outcomes of an earlier run."""
    earlier = load(path)
    advice = "choose another output, or restart to replace it"
    if changed := earlier.settings.differences(report.settings):
        raise ReportError(f"{path} was run with other settings ({changed}); {advice}")
    if not any(report.row(each.name) for each in earlier.rows):
        raise ReportError(f"{path} holds another report; {advice}")
    for row in report.rows:
        old = earlier.row(row.name)
        if old and old.outcome and (old.graph, old.pins) == (row.graph, row.pins):
            if old.outcome.environment.get("device") != environment["device"]:
                raise ReportError(f"{path} was run on another device; {advice}")
            row.outcome = old.outcome


def _is_current(row: Row, settings: Settings, is_rerun: bool) -> bool:
    if not (row.outcome and row.median_us):
        return False
    pins = row.outcome.pins if settings.tune_seconds else row.pins
    try:
        return _kernels(_compile(row.load_graph(), pins, settings, is_rerun)) == row.outcome.kernels
    except ForklabError:
        return False


def _plan(graph: Graph, row: Row, settings: Settings, meter: Meter, is_rerun: bool) -> Plan:
    if not settings.tune_seconds:
        return _compile(graph, row.pins, settings, is_rerun)
    study = tune(
        graph, settings.target, row.pins, seconds=settings.tune_seconds, devices=[meter], progress=False
    )
    if study.interrupted:
        raise KeyboardInterrupt  # the tuner caught it, but it was meant for the whole report
    return study.best


def _compile(graph: Graph, pins: Choices, settings: Settings, is_rerun: bool) -> Plan:
    if not is_rerun:
        return compile(graph, settings.target, pins)
    # Stored knobs leave nothing to choose, unless an engine has gained a knob. No store may choose then.
    return compile(graph, settings.target, pins, policies=UNMEASURED_ORDER, environment=False)


def _floor_us(graph: Graph, target: targets.Target, report: Report) -> float | None:
    if target.name in report.floor:
        return Bound.of(graph, report.floor[target.name].applied_to(target)).floor_us
    return None if target.backend == "cpu" else Bound.of(graph, target).floor_us  # its peaks are not known


def _kernels(plan: Plan) -> list[Kernel]:
    return [Kernel(each.name, each.engine.name, dict(each.knobs), each.source.text) for each in plan.kernels]


def _peers(graph: Graph, target: targets.Target, settings: Settings) -> list[str]:
    applicable = peers_for(graph, target)
    if settings.peers is None:
        return applicable
    return [each for each in dict.fromkeys(settings.peers) if each in (*applicable, *SLOW_PEERS)]


def _measure(plan: Plan, settings: Settings, meter: Meter) -> list[Contender]:
    """Ours, then the peers. Whoever fails a round sits out the rest."""
    contenders = [Contender(name, []) for name in ("forklab", *_peers(plan.graph, plan.target, settings))]
    running = contenders
    for _ in range(settings.rounds):
        peers = [each.name for each in running[1:]]
        results = compare(plan, peers, settings.timing, device=meter, seed=settings.seed)
        for contender, result in zip(running, results, strict=True):
            contender.rounds.append(result)
        if not results[0].ok:
            break
        running = [each for each in running if each.rounds[-1].ok]
    return contenders


def _environment(device: Device, target: targets.Target) -> dict[str, str]:
    facts = {
        "device": device.name,
        "driver": device.driver,
        "target": target.name,
        "compiler": backends.compiler(target),
        "forklab": forklab.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": str(targets.target("cpu").units),
    }
    versions = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    return {key: value for key, value in {**facts, **versions, **variables}.items() if value}
