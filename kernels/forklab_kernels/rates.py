"""What the cost models know of a chip. Rates are per microsecond, and for one multiprocessor unless noted.

Peaks come from the target's table. The rest were fitted to an H100's measurements; see docs/performance.md.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from forklab.dtypes import DType, f64
from forklab.targets import Instruction, Target
from forklab.tile import ceil_div


@dataclass(frozen=True)
class Rates:
    target: Target
    # Shares of the peaks that kernels reach.
    memory_share: float = 0.88
    matrix_share: float = 0.99
    f64_share: float = 0.97
    outdone_share: float = 0.63  # of warp-level instructions, on a chip that has asynchronous ones
    # Bytes and operations.
    l2_share: float = 100e3  # what the L2 cache gives each multiprocessor when all are asking
    port: float = 270e3  # the most that one can take in
    shared: float = 220e3
    operations: float = 230e3  # of single threads
    # Microseconds.
    launch: float = 0.86
    latency: float = 0.54  # of memory
    block_start: float = 0.24
    cluster_start: float = 0.36
    meeting: float = 0.16  # of a cluster's partial sums
    second_kernel: float = 1.8
    turn: float = 0.0072  # a ring's bookkeeping

    @staticmethod
    @cache
    def of(target: Target) -> Rates:
        return Rates(target)

    @property
    def memory(self) -> float:
        """For the whole chip."""
        return self.memory_share * self.target.bytes_per_second / 1e6

    def plain(self, dtype: DType) -> float:
        return self.target.plain_flops / (2 if dtype == f64 else 1) / self.target.units / 1e6

    def matrix(self, instruction: Instruction) -> float:
        peak = self.target.matrix_rate(instruction.operand) / self.target.units / 1e6
        if instruction.operand == f64:
            return peak * self.f64_share
        outdone = instruction.warps == 1 and self.target.largest_cluster > 1
        return peak * (self.outdone_share if outdone else self.matrix_share)

    def crowding(self, blocks: int, cluster: int) -> int:
        """The blocks of the busiest multiprocessor. A cluster stays within a group of 16 or so of them."""
        units = self.target.units if cluster <= 2 else self.target.units * 10 // 11 // cluster * cluster
        return max(ceil_div(blocks, max(units, 1)), 1)


def overlapped(sharpness: float, *times: float) -> float:
    """The time of things that run side by side: the longest, and more where another comes close to it."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
