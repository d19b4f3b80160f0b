"""The one lowering of CUDA and HIP: tile level, scheduled level, source. It needs no toolchain."""

from forklab.backends.code import Source
from forklab.backends.gpu.budgets import launch_registers, register_budgets
from forklab.backends.gpu.rings import check_stage
from forklab.backends.gpu.scheduler import schedule
from forklab.backends.gpu.shared import CHUNK_BYTES
from forklab.backends.gpu.source import emit
from forklab.targets import Target
from forklab.tile import Program

__all__ = ["CHUNK_BYTES", "check_stage", "launch_registers", "lower", "register_budgets", "schedule"]


def lower(program: Program, target: Target) -> Source:
    return emit(schedule(program, target), target)
