"""A target's rates as the cost models use them: per microsecond, and for one multiprocessor unless noted."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from forklab.dtypes import DType, f64
from forklab.targets import Instruction, Target

CYCLES = 1700  # in a microsecond, under load


@dataclass(frozen=True)
class Rates:
    target: Target
    memory: float  # bytes, for the whole chip
    l2: float  # bytes, for the whole chip
    l2_port: float = 48 * CYCLES
    shared: float = 128 * CYCLES
    operations: float = 128 * CYCLES  # of single threads
    # Times, in microseconds.
    launch: float = 1.2
    latency: float = 0.7
    block_start: float = 0.4
    turn: float = 0.02

    @staticmethod
    @cache
    def of(target: Target) -> Rates:
        return Rates(target, 0.92 * target.bytes_per_second / 1e6, 25 * CYCLES * target.units)

    def plain(self, dtype: DType) -> float:
        return self.target.plain_flops / (2 if dtype == f64 else 1) / self.target.units / 1e6

    def matrix(self, instruction: Instruction) -> float:
        """A chip that has asynchronous instructions reaches its peak only with them."""
        outdone = instruction.warps == 1 and any(each.warps > 1 for each in self.target.instructions)
        peak = self.target.matrix_flops * 16 / instruction.operand.bits / self.target.units / 1e6
        return peak * (0.58 if outdone else 0.9)

    def usable_units(self, cluster: int) -> int:
        """A cluster lies within one group of 16 or so multiprocessors, so large ones leave some idle."""
        return self.target.units if cluster <= 2 else self.target.units * 10 // 11 // cluster * cluster
