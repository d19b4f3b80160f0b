"""Host definitions of the MFMA and WMMA builtins that a source calls, read off their names."""

import re

from .ptx import require

BUILTIN = r"__builtin_amdgcn_(mfma|wmma)_[fi]32_(16|32)x\2x(\d+)_?(f16|bf16|f32|i8|iu8|fp8|bf8)(\w*)"


def define_builtins(text, target):
    return "".join(sorted({_define(match, target) for match in re.finditer(BUILTIN, text)}))


def _define(match, target):
    kind, size, k, operand, suffix = match.groups()
    family = "mfma" if kind == "mfma" else "wmma_gfx12" if suffix.endswith("gfx12") else "wmma_gfx11"
    chips = {"mfma": "gfx9", "wmma_gfx11": "gfx11", "wmma_gfx12": "gfx12"}[family]
    require(target.name.startswith(chips), f"{target.name} has no {match[0]}")
    fp8_kind = "fnuz" if target.name == "gfx942" else ""
    element = {"i8": "s8", "iu8": "s8", "fp8": f"e4m3{fp8_kind}", "bf8": f"e5m2{fp8_kind}"}.get(
        operand, operand
    )
    held = int(k) if family == "wmma_gfx11" else int(k) * int(size) // target.lanes
    operand_bytes = held * {"f32": 4, "f16": 2, "bf16": 2}.get(operand, 1)
    sum_bytes = 4 * int(size) ** 2 // target.lanes
    if operand == "iu8":
        parameters, expected = (
            "bool a_signed, A a, bool b_signed, A b, C c, bool clamp",
            "a_signed && b_signed",
        )
    elif kind == "mfma":
        parameters, expected = "A a, A b, C c, int cbsz, int abid, int blgp", "!cbsz && !abid && !blgp"
    else:
        parameters, expected = "A a, A b, C c", "true"
    return f"""template <class A, class C> C {match[0]}({parameters}) {{
  static_assert(sizeof a == {operand_bytes} && sizeof c == {sum_bytes});
  if (!({expected})) emu::fail("these modifiers are not emulated");
  emu::amd_matrix(emu::Family::{family}, {size}, {k}, emu::Type::{element}, &a, &b, &c);
  return c;
}}
"""
