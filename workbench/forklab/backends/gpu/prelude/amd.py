"""AMD's matrix instructions, behind the same signature as NVIDIA's."""

from __future__ import annotations

import math

from forklab.dtypes import f16
from forklab.targets import Instruction


def warp_dot(instruction: Instruction) -> tuple[str, str]:
    held, sums = (math.prod(size for _, size, _ in each.registers) for each in (instruction.a, instruction.c))
    wide_bf16 = instruction.k == 32
    element = "_Float16" if instruction.operand == f16 else "__bf16" if wide_bf16 else "short"
    flags = ", 0, 0, 0" if instruction.name == "mfma" else ""
    return instruction.spelling, (
        f"DEVICE void {instruction.spelling}(float* c, const unsigned* a, const unsigned* b) {{\n"
        f"  {element} __attribute__((ext_vector_type({held}))) x, y;\n"
        f"  float __attribute__((ext_vector_type({sums}))) z;\n"
        "  __builtin_memcpy(&x, a, sizeof x);\n"
        "  __builtin_memcpy(&y, b, sizeof y);\n"
        "  __builtin_memcpy(&z, c, sizeof z);\n"
        f"  z = __builtin_amdgcn_{instruction.spelling}(x, y, z{flags});\n"
        "  __builtin_memcpy(c, &z, sizeof z);\n"
        "}\n"
    )
