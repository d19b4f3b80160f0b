"""AMD's matrix instructions, behind the same signature as NVIDIA's."""

from __future__ import annotations

import math

from forklab.backends.gpu.expressions import register_type
from forklab.dtypes import f16, i8
from forklab.targets import Fragment, Instruction


def warp_dot(instruction: Instruction) -> tuple[str, str]:
    name, sum_type = instruction.spelling, register_type(instruction.accumulator)
    arguments = "x, y, z"
    if instruction.name == "mfma":
        arguments += ", 0, 0, 0"  # no broadcast between blocks or lanes
    elif instruction.operand == i8:
        arguments = "true, x, true, y, z, false"  # both signed, and no clamping
    return name, (
        f"DEVICE void {name}({sum_type}* c, const unsigned* a, const unsigned* b) {{\n"
        f"  {_operand_type(instruction)} x, y;\n"
        f"  {_vector(sum_type, _elements(instruction.c))} z;\n"
        "  __builtin_memcpy(&x, a, sizeof x);\n"
        "  __builtin_memcpy(&y, b, sizeof y);\n"
        "  __builtin_memcpy(&z, c, sizeof z);\n"
        f"  z = __builtin_amdgcn_{name}({arguments});\n"
        "  __builtin_memcpy(c, &z, sizeof z);\n"
        "}\n"
    )


def _operand_type(instruction: Instruction) -> str:
    """The type that clang declares for the builtin's A and B."""
    held = _elements(instruction.a)
    if instruction.operand == f16:
        return _vector("_Float16", held)
    if instruction.operand.bits == 16:
        return _vector("__bf16" if instruction.k == 32 else "short", held)
    if instruction.name == "mfma" and held <= 8:
        return "int" if held == 4 else "long"
    return _vector("int", held // 4)


def _elements(fragment: Fragment) -> int:
    return math.prod(size for _, size, _ in fragment.registers)


def _vector(element: str, count: int) -> str:
    return f"Vector<{element}, {count}>"
