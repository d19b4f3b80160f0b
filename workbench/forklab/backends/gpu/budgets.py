"""How many registers a thread may have."""

from __future__ import annotations

from forklab.targets import Target
from forklab.tile import ceil_div


def launch_registers(threads: int, producers: int, blocks: int, target: Target) -> int:
    """What each thread starts with. The fullest quarter of the multiprocessor sets the limit."""
    warps_in_a_quarter = ceil_div((threads + producers * target.lanes) * blocks, 4 * target.lanes)
    return min(
        target.registers_per_unit // (4 * target.lanes * warps_in_a_quarter) // 8 * 8,
        target.registers_per_thread,
    )


def register_budgets(
    threads: int, producers: int, blocks: int, gathers: bool, target: Target
) -> tuple[int, int]:
    """Registers for a producer and for a consumer thread. Whole groups of four warps can trade them."""
    everyone, even = threads + producers * target.lanes, launch_registers(threads, producers, blocks, target)
    lean = 72 if gathers else 24 if threads > 256 else 40
    if producers != 4 or threads % 128 or not lean < even < 232:
        return even, even
    return lean, min((even * everyone - lean * 128) // threads // 8 * 8, 240)
