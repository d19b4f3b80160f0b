"""The targets. Each GPU row describes one typical card of its architecture, by its vendor's figures."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

from forklab.dtypes import DType, f32, f64
from forklab.errors import TargetError
from forklab.targets import instructions
from forklab.targets.instructions import Instruction

KIB = 1024
MIB = 1024 * KIB


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # "cuda", "hip" or "cpu"
    arch: str  # as the compiler spells it
    card: str
    units: int  # multiprocessors, compute units or cores
    lanes: int
    shared_bytes: int  # the most that one block can have
    l2_bytes: int
    bytes_per_second: float
    plain_flops: float  # f32, without matrix instructions
    matrix_flops: float  # 16-bit operands
    instructions: tuple[Instruction, ...] = ()
    transports: tuple[str, ...] = ("smem",)
    largest_cluster: int = 1
    threads_per_block: int = 1024
    threads_per_unit: int = 2048
    registers_per_unit: int = 65536
    registers_per_thread: int = 255

    @property
    def has_dependent_launch(self) -> bool:
        return self.largest_cluster > 1

    @property
    def has_copy_engine(self) -> bool:
        return "smem-tma" in self.transports

    def matrix_rate(self, operand: DType) -> float:
        """The peak of its matrix instructions. Those for f64 are as fast as plain f32."""
        return self.plain_flops if operand == f64 else self.matrix_flops * 16 / operand.bits

    def peak_flops(self, dtype: DType) -> float:
        """The peak rate on operands of `dtype`, with no precision given up."""
        if dtype != f32 and any(each.operand == dtype for each in self.instructions):
            return self.matrix_rate(dtype)
        return self.plain_flops / (2 if dtype == f64 else 1)

    def __hash__(self) -> int:
        return hash(self.name)  # targets key many caches, and their instruction tables are slow to hash

    def __repr__(self) -> str:
        return self.name


def _host_cores() -> int:
    """A container may show many cores and grant the time of few."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


_ASYNC = ("smem", "smem-async")
_CORES = _host_cores()
# The host's own rates are not known. A floor must not be beaten, so these are the most that any core gives.
# The CPU's cost model counts cycles, and reads neither.
_HOST_FLOPS = _CORES * 64 * 6e9  # two 512-bit multiply-adds a cycle, at 6 GHz
_HOST_BYTES = _CORES * 100e9

# fmt: off
_ROWS = (
    Target("sm_80", "cuda", "sm_80", "A100 80GB", 108, 32, 163 * KIB, 40 * MIB, 2.0e12, 19.5e12, 312e12,
           instructions.AMPERE, _ASYNC),
    Target("sm_89", "cuda", "sm_89", "RTX 4090", 128, 32, 99 * KIB, 72 * MIB, 1.0e12, 82.6e12, 165e12,
           instructions.ADA, _ASYNC, threads_per_unit=1536),
    Target("sm_90", "cuda", "sm_90a", "H100 SXM", 132, 32, 227 * KIB, 50 * MIB, 3.35e12, 67e12, 989e12,
           instructions.HOPPER, (*_ASYNC, "smem-tma"), largest_cluster=16),
    Target("gfx90a", "hip", "gfx90a", "MI210", 104, 64, 64 * KIB, 8 * MIB, 1.6e12, 22.6e12, 181e12,
           instructions.CDNA2, registers_per_unit=131072),
    Target("gfx942", "hip", "gfx942", "MI300X", 304, 64, 64 * KIB, 256 * MIB, 5.3e12, 163e12, 1307e12,
           instructions.CDNA3, registers_per_unit=131072),
    Target("gfx950", "hip", "gfx950", "MI355X", 256, 64, 160 * KIB, 256 * MIB, 8.0e12, 157e12, 2500e12,
           instructions.CDNA4, registers_per_unit=131072),
    Target("gfx1100", "hip", "gfx1100", "RX 7900 XTX", 96, 32, 64 * KIB, 96 * MIB, 0.96e12, 61e12, 123e12,
           instructions.RDNA3, threads_per_unit=1024, registers_per_unit=98304),
    Target("gfx1201", "hip", "gfx1201", "RX 9070 XT", 64, 32, 64 * KIB, 64 * MIB, 0.64e12, 49e12, 195e12,
           instructions.RDNA4, threads_per_unit=1024, registers_per_unit=98304),
    Target("cpu", "cpu", "host", "this machine", _CORES, 1, 0, 32 * MIB, _HOST_BYTES, _HOST_FLOPS,
           _HOST_FLOPS, transports=("pack",), threads_per_block=65536),
)
# fmt: on
TARGETS = {row.name: row for row in _ROWS}


def target(name: str | Target) -> Target:
    if isinstance(name, Target):
        return name
    if not isinstance(name, str) or name not in TARGETS:
        raise TargetError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
