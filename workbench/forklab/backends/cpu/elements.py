"""How each dtype lies in memory, and the type in which vectors hold its values."""

from __future__ import annotations

import math
from dataclasses import dataclass

from llvmlite import ir

from forklab.backends.cpu.host import host
from forklab.backends.cpu.vectors import (
    BIT,
    BYTE,
    DOUBLE,
    FLOAT,
    HALF,
    INT,
    LONG,
    SHORT,
    Operand,
    Vector,
    call,
    clamp,
    equal,
    typed,
    unequal,
    where,
)


@dataclass(frozen=True, eq=False)
class Element:
    """In a kernel's source it is also the function that casts to its dtype."""

    name: str
    stored: ir.Type
    held: ir.Type

    def decode(self, raw: Vector) -> Vector:
        return raw.to(self.held)

    def encode(self, x: Vector) -> Vector:
        return x.to(self.held).to(self.stored)

    def __call__(self, x: Operand) -> Vector:
        return self.decode(self.encode(x if isinstance(x, Vector) else typed(x, LONG)))


@dataclass(frozen=True, eq=False)
class Integer(Element):
    """Values beyond `low` and `high` saturate, and NaN becomes zero."""

    low: int
    high: int

    def decode(self, raw: Vector) -> Vector:
        return raw.change("sext" if self.low else "zext", INT)

    def encode(self, x: Vector) -> Vector:
        if x.is_float:
            # f32 cannot hold the bounds of i32.
            x = where(unequal(x, x), 0, x).to(DOUBLE if self.stored == INT else x.element)
        return super().encode(x if x.element in (BIT, self.stored) else clamp(x, self.low, self.high))


@dataclass(frozen=True, eq=False)
class SmallFloat(Element):
    """A float of 16 or 8 bits. Rounding is to nearest even; 8 bits saturate, and 16 overflow to infinity."""

    mantissa: int  # bits
    largest: int  # the code of the largest finite value; infinity's is next, if there is one
    has_infinity: bool = True

    @property
    def _sign(self) -> int:
        return int(self.stored.width) - 1

    @property
    def _bias(self) -> int:
        return (1 << (self._sign - self.mantissa - 1)) - 1

    def decode(self, raw: Vector) -> Vector:
        if self.name == "f16" and host().converts_f16:
            return raw.change("bitcast", HALF).to(FLOAT)
        code = raw.change("zext", INT)
        if self.name == "bf16":
            return (code << 16).change("bitcast", FLOAT)
        size = code & ((1 << self._sign) - 1)
        normal = ((size << (23 - self.mantissa)) + ((127 - self._bias) << 23)).change("bitcast", FLOAT)
        x = where(size < 1 << self.mantissa, size.to(FLOAT) * 2.0 ** (1 - self._bias - self.mantissa), normal)
        x = where(size > self.largest, math.nan, x)
        if self.has_infinity:
            x = where(equal(size, self.largest + 1), math.inf, x)
        return call("copysign", x, (code << (31 - self._sign)).change("bitcast", FLOAT))

    def encode(self, x: Vector) -> Vector:
        x = x.to(FLOAT)
        if self.name == "f16" and host().converts_f16:
            return x.to(HALF).change("bitcast", SHORT)
        dropped, not_a_number = 23 - self.mantissa, (1 << self._sign) - 1
        bits = (x if self.name == "bf16" else abs(x)).change("bitcast", INT)
        code = (bits + (bits >> dropped & 1) + ((1 << (dropped - 1)) - 1)) >> dropped
        if self.name != "bf16":
            code = clamp(code - ((127 - self._bias) << self.mantissa), high=self.largest + (self._sign > 8))
            # Next to this number, f32's spacing is that of the subnormal values, so adding it rounds.
            anchor = typed(2.0 ** (24 - self._bias - self.mantissa), FLOAT)
            subnormal = (abs(x) + anchor).change("bitcast", INT) - anchor.change("bitcast", INT)
            code = where(abs(x) < 2.0 ** (1 - self._bias), subnormal, code)
            code |= x.change("bitcast", INT) >> 31 << self._sign
        return where(unequal(x, x), not_a_number, code).to(self.stored)


ELEMENTS = {
    each.name: each
    for each in (
        Element("f64", DOUBLE, DOUBLE),
        Element("f32", FLOAT, FLOAT),
        SmallFloat("f16", SHORT, FLOAT, 10, 0x7BFF),
        SmallFloat("bf16", SHORT, FLOAT, 7, 0x7F7F),
        SmallFloat("f8e4m3", BYTE, FLOAT, 3, 0x7E, has_infinity=False),
        SmallFloat("f8e5m2", BYTE, FLOAT, 2, 0x7B),
        Element("i64", LONG, LONG),
        Integer("i32", INT, INT, -(2**31), 2**31 - 1),
        Integer("i8", BYTE, INT, -128, 127),
        Integer("u8", BYTE, INT, 0, 255),
        Integer("u4", BYTE, INT, 0, 15),
        Element("bool", BYTE, BIT),
    )
}
