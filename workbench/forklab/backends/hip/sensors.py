"""A card's clocks and users, from AMD SMI. Its Python package comes with ROCm; without it there are none."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from forklab import logs
from forklab.backends.device import Reading

log = logs.logger(__name__)


@cache
def _open(bus_id: str) -> tuple[Any, Any]:
    """The package and its handle for the card."""
    try:
        smi = importlib.import_module("amdsmi")
        smi.amdsmi_init()
        return smi, smi.amdsmi_get_processor_handle_from_bdf(bus_id)
    except Exception as error:  # with no library to load, the import raises KeyError
        log.info("no clocks for the card at %s: %r", bus_id, error)
        return None, None


def reading(bus_id: str) -> Reading | None:
    smi, card = _open(bus_id)
    if smi is None:
        return None
    try:
        core, memory = (smi.amdsmi_get_clock_info(card, smi.AmdSmiClkType[name]) for name in ("GFX", "MEM"))
        return Reading(int(core["clk"]), int(memory["clk"]))
    except (smi.AmdSmiException, KeyError, ValueError):  # a clock may read "N/A"
        return None


def processes(bus_id: str) -> list[int]:
    smi, card = _open(bus_id)
    if smi is None:
        return []
    try:
        return [each["pid"] for each in smi.amdsmi_get_gpu_process_list(card)]
    except smi.AmdSmiException:
        return []
