"""Matrix instructions, and which lane holds which element of their operands."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.dtypes import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, i32

# One digit of a register or lane number, fastest first: (side, size, stride). The side is "m", "n" or "k",
# or "" where the lanes hold copies.
Digit = tuple[str, int, int]


@dataclass(frozen=True)
class Fragment:
    """One operand of one instruction, spread over a warp."""

    registers: tuple[Digit, ...]
    lanes: tuple[Digit, ...]


@dataclass(frozen=True)
class Instruction:
    """C[m, n] += A[m, k] * B[n, k], as one warp sees it."""

    name: str
    operand: DType
    accumulator: DType
    m: int
    n: int
    k: int
    a: Fragment
    b: Fragment
    c: Fragment
    spelling: str  # what follows the shape in PTX, or the name of the AMD builtin
    warps: int = 1  # warps that issue it together, stacked along m; several means that it is asynchronous

    def __hash__(self) -> int:
        return hash((self.name, self.spelling))

    def __repr__(self) -> str:
        return f"{self.name}.m{self.m * self.warps}n{self.n}k{self.k}.{self.operand}"


_PTX_TYPES = {f16: "f16", bf16: "bf16", f32: "tf32", f64: "f64", i8: "s8", f8e4m3: "e4m3", f8e5m2: "e5m2"}


def _nvidia(name: str, operand: DType, accumulator: DType, warps: int) -> Instruction:
    packed = max(32 // operand.bits, 1)
    return Instruction(
        name,
        operand,
        accumulator,
        16,
        8,
        8 * packed,
        a=Fragment((("k", packed, 1), ("m", 2, 8), ("k", 2, 4 * packed)), (("k", 4, packed), ("m", 8, 1))),
        b=Fragment((("k", packed, 1), ("k", 2, 4 * packed)), (("k", 4, packed), ("n", 8, 1))),
        c=Fragment((("n", 2, 1), ("m", 2, 8)), (("n", 4, 2), ("m", 8, 1))),
        spelling=_PTX_TYPES[operand],
        warps=warps,
    )


def _amd(name: str, operand: DType, builtin: str, lanes: int, k: int, held: int) -> Instruction:
    """A 16x16 instruction whose lanes each hold `held` consecutive steps of one row of A or B."""
    groups = lanes // 16
    copies = held == k
    upper: Digit = ("", groups, 0) if copies else ("k", groups, held)
    rows = 16 // groups
    result = Fragment((("m", rows, 1),), (("n", 16, 1), ("m", groups, rows)))
    interleaved = Fragment((("m", rows, groups),), (("n", 16, 1), ("m", groups, 1)))
    return Instruction(
        name,
        operand,
        i32 if operand == i8 else f32,
        16,
        16,
        k,
        a=Fragment((("k", held, 1),), (("m", 16, 1), upper)),
        b=Fragment((("k", held, 1),), (("n", 16, 1), upper)),
        c=interleaved if copies else result,
        spelling=builtin,
    )


_AMPERE_TYPES = ((f16, f32), (bf16, f32), (f32, f32), (f16, f16), (i8, i32))
_ADA_TYPES = (*_AMPERE_TYPES, (f8e4m3, f32), (f8e5m2, f32))

AMPERE = tuple(_nvidia("mma", *types, warps=1) for types in _AMPERE_TYPES)
ADA = tuple(_nvidia("mma", *types, warps=1) for types in _ADA_TYPES)
HOPPER = (
    *ADA,
    _nvidia("mma", f64, f64, warps=1),
    *(_nvidia("wgmma", *types, warps=4) for types in _ADA_TYPES),
)

CDNA2 = (
    _amd("mfma", f16, "mfma_f32_16x16x16f16", 64, 16, 4),
    _amd("mfma", bf16, "mfma_f32_16x16x16bf16_1k", 64, 16, 4),
    _amd("mfma", i8, "mfma_i32_16x16x16i8", 64, 16, 4),
)
# CDNA3 multiplies fp8 too, but of the fnuz kinds, which are not among our dtypes.
CDNA3 = (*CDNA2[:2], _amd("mfma", i8, "mfma_i32_16x16x32_i8", 64, 32, 8))
CDNA4 = (
    _amd("mfma", f16, "mfma_f32_16x16x32_f16", 64, 32, 8),
    _amd("mfma", bf16, "mfma_f32_16x16x32_bf16", 64, 32, 8),
    _amd("mfma", i8, "mfma_i32_16x16x64_i8", 64, 64, 16),
    _amd("mfma", f8e4m3, "mfma_f32_16x16x32_fp8_fp8", 64, 32, 8),
    _amd("mfma", f8e5m2, "mfma_f32_16x16x32_bf8_bf8", 64, 32, 8),
)
RDNA3 = (
    _amd("wmma", f16, "wmma_f32_16x16x16_f16_w32", 32, 16, 16),
    _amd("wmma", bf16, "wmma_f32_16x16x16_bf16_w32", 32, 16, 16),
    _amd("wmma", i8, "wmma_i32_16x16x16_iu8_w32", 32, 16, 16),
)
RDNA4 = (
    _amd("wmma", f16, "wmma_f32_16x16x16_f16_w32_gfx12", 32, 16, 8),
    _amd("wmma", bf16, "wmma_f32_16x16x16_bf16_w32_gfx12", 32, 16, 8),
    _amd("wmma", i8, "wmma_i32_16x16x16_iu8_w32_gfx12", 32, 16, 8),
    _amd("wmma", f8e4m3, "wmma_f32_16x16x16_fp8_fp8_w32_gfx12", 32, 16, 8),
    _amd("wmma", f8e5m2, "wmma_f32_16x16x16_bf8_bf8_w32_gfx12", 32, 16, 8),
)
