"""Tables of what each chip has: lanes, memories, matrix instructions and peak rates."""

from forklab.targets.chips import TARGETS, Target, target
from forklab.targets.instructions import Fragment, Instruction

__all__ = ["TARGETS", "Fragment", "Instruction", "Target", "target"]
