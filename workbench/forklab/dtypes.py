"""The element types of tensors and tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from forklab.errors import DTypeError


@dataclass(frozen=True)
class DType:
    """An element type. Four-bit elements are stored two to a byte, the first in the low half."""

    name: str
    kind: Literal["float", "int", "uint", "bool"]
    bits: int
    long_name: str  # as NumPy, ml_dtypes and PyTorch spell it
    eps: float = 0.0  # the gap between 1 and the next value

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    def bytes_for(self, elements: int) -> int:
        return -(-elements * self.bits // 8)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


f64 = DType("f64", "float", 64, "float64", 2.0**-52)
f32 = DType("f32", "float", 32, "float32", 2.0**-23)
f16 = DType("f16", "float", 16, "float16", 2.0**-10)
bf16 = DType("bf16", "float", 16, "bfloat16", 2.0**-7)
f8e4m3 = DType("f8e4m3", "float", 8, "float8_e4m3fn", 2.0**-3)
f8e5m2 = DType("f8e5m2", "float", 8, "float8_e5m2", 2.0**-2)
i32 = DType("i32", "int", 32, "int32")
i8 = DType("i8", "int", 8, "int8")
u8 = DType("u8", "uint", 8, "uint8")
u4 = DType("u4", "uint", 4, "uint4")
boolean = DType("bool", "bool", 8, "bool")

DTYPES = {each.name: each for each in (f64, f32, f16, bf16, f8e4m3, f8e5m2, i32, i8, u8, u4, boolean)}
_BY_ANY_NAME = DTYPES | {each.long_name: each for each in DTYPES.values()}


def dtype(spec: object) -> DType:
    """The type that a name, a NumPy dtype or a PyTorch dtype stands for."""
    name = getattr(spec, "__name__", str(spec)).removeprefix("torch.")
    if name not in _BY_ANY_NAME:
        raise DTypeError(f"unknown dtype {name!r}; the dtypes are {', '.join(DTYPES)}")
    return _BY_ANY_NAME[name]


def arithmetic_type(stored: DType) -> DType:
    """The type in which kernels compute on, and sum, values stored as `stored`."""
    if stored.is_float:
        return f64 if stored == f64 else f32
    return boolean if stored == boolean else i32
