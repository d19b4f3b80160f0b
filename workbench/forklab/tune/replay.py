"""Goldens in and out: save, export, import and replay."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from forklab import backends
from forklab.engines.plan import Plan, compile
from forklab.engines.selection import UNMEASURED_ORDER
from forklab.errors import ForklabError, StoreError
from forklab.knobs.pins import format_pins
from forklab.measure import Measurement, Timing, compare
from forklab.measure.api import DEFAULT, Where
from forklab.measure.rig import describe
from forklab.tune import golden
from forklab.tune.golden import Golden, PathLike
from forklab.tune.store import Store


def save_golden(plan: Plan, measurement: Measurement, path: PathLike | None = None) -> Path:
    """Make a verified plan its graph's golden: in FORKLAB_HOME, where compiles find it, or in a file."""
    return golden.merge_into(path or golden.file_for(measurement.device), [Golden.of(plan, measurement)])


def export_goldens(path: PathLike) -> list[Golden]:
    """Add the winners of the searches in the store to a file."""
    winners = Store().winners()
    if not winners:
        raise StoreError("the store has no winner to export: a search with no pins makes one")
    golden.merge_into(path, winners)
    return winners


def import_goldens(path: PathLike) -> list[Golden]:
    """Add a file's goldens to those in FORKLAB_HOME."""
    found = golden.read(path)
    for device in {each.device for each in found}:
        golden.merge_into(golden.file_for(device), [each for each in found if each.device == device])
    return found


def realise(stored: Golden) -> Plan:
    """The golden's plan. Any difference from the stored knobs is an error: nothing stands in for them."""
    graph = stored.graph()
    if graph.key != stored.key:
        raise StoreError(f"{stored.name} is no longer the graph that was recorded")
    plan = compile(graph, stored.target, stored.pins, policies=UNMEASURED_ORDER, environment=False)
    realised = plan.pins
    if differing := [key for key in stored.pins | realised if stored.pins.get(key) != realised.get(key)]:
        wanted, got = (
            {key: pins.get(key, "nothing") for key in differing} for pins in (stored.pins, realised)
        )
        raise StoreError(f"it stores {format_pins(wanted)}, but {format_pins(got)} was realised")
    return plan


def replay_goldens(
    path: PathLike | None = None, timing: Timing | None = DEFAULT, *, device: Where = None
) -> Iterator[tuple[Golden, Measurement]]:
    """Rebuild, verify and time each golden of a file. A row fails alone.

    With no file, they are the installed goldens for the targets of this machine's devices.
    """
    if path is None:
        here = {each.target.name for each in backends.devices()}
        goldens = [each for each in golden.installed() if each.target in here]
    else:
        goldens = golden.read(path)
    for each in goldens:
        try:
            (result,) = compare(realise(each), (), timing, device=device)
        except ForklabError as error:
            result = Measurement("", "failed", describe(error), pins=each.pins)
        yield each, replace(result, name=each.name or each.key)
