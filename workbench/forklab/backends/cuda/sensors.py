"""Clocks, throttling and processes, from NVML. Where it gives no reading, none is made up."""

from __future__ import annotations

from functools import cache
from typing import Any

import pynvml

from forklab.backends.device import Reading

# Bits of nvmlClocksEventReasons. The others are idleness and settings, which are not throttling.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


@cache
def _card(uuid: str) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def reading(uuid: str) -> Reading | None:
    try:
        card = _card(uuid)
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(card)
        return Reading(
            pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM),
            pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_MEM),
            tuple(name for bit, name in _THROTTLES.items() if reasons & bit),
        )
    except pynvml.NVMLError:
        return None


def processes(uuid: str) -> list[int]:
    try:
        return [each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(_card(uuid))]
    except pynvml.NVMLError:
        return []
