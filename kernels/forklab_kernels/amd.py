"""What steers the cost models away from kernels that spill on AMD chips.

LLVM issues all of a turn's loads before it uses any, so it needs more registers than NVIDIA's compiler. The
counts here are fitted to those that hipRTC 6.3 and clang 22 report.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from forklab.targets import Instruction
from forklab_kernels.matmul.survey import Survey, register_limit
from forklab_kernels.schedule import Schedule

if TYPE_CHECKING:
    from forklab_kernels.attention.program import Block as AttentionBlock
    from forklab_kernels.matmul.program import Block as MatmulBlock


def attention_penalty(schedule: Schedule, block: AttentionBlock) -> float:
    instruction = block.values.instruction
    if schedule.target.backend != "hip" or instruction is None:
        return 1.0
    copies = _copies(instruction)
    sums = block.rows * (block.width + 2 * block.keys) // schedule.threads
    value_words = block.keys * block.width // 2
    values = value_words * copies // schedule.target.lanes + value_words // schedule.threads
    statistics = 6 * block.rows * instruction.n // schedule.threads
    joining = 13 * schedule.reduce.blocks  # the kernel that joins a split holds every part at once
    return _penalty(max(sums + values + statistics + 12 + 30 * copies, joining), schedule)


def depthwise_penalty(schedule: Schedule, nvidia_registers: int) -> float:
    return _penalty(9 * nvidia_registers // 4, schedule) if schedule.target.backend == "hip" else 1.0


def rowwise_penalty(schedule: Schedule) -> float:
    """A row is held as f32, whatever its type in memory."""
    if schedule.target.backend != "hip":
        return 1.0
    return _penalty(schedule.tile.rows * schedule.tile.columns * 3 // 2 + 24, schedule)


def matmul_penalty(survey: Survey, schedule: Schedule, block: MatmulBlock) -> float:
    if schedule.target.backend != "hip":
        return 1.0
    instruction = block.tiling.instruction
    operands = survey.operand_registers(schedule, block)
    if schedule.stage.transport:
        operands = min(operands, 64)
    # An operand that is mapped, or multiplied by plain threads, is held as f32 too.
    widened = instruction is None or survey.maps["m"] or survey.maps["n"]
    more = operands * (_copies(instruction) - 1 + bool(widened))
    return _penalty(survey.registers(schedule, block) + more + 16, schedule)


def _copies(instruction: Instruction | None) -> int:
    """How many lanes hold each element of an operand: two on gfx11."""
    return math.prod(size for side, size, _ in instruction.a.lanes if not side) if instruction else 1


def _penalty(needed: int, schedule: Schedule) -> float:
    """The factor on a leaf's time. Where every leaf would spill, the one that spills least comes first."""
    share = needed / register_limit(schedule)
    return 1.0 if share <= 1 else 4 * share**16
