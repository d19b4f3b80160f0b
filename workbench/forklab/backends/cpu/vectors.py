"""Vectors whose operators write LLVM instructions, so that an intrinsic reads as the formula that it is."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from llvmlite import ir

BIT, BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()

builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def _arithmetic(on_floats: str, on_integers: str) -> Callable[[Operand, Operand], Vector]:
    def operate(left: Operand, right: Operand) -> Vector:
        left, right = alike(left, right)
        emit = getattr(builder.get(), on_floats if left.is_float else on_integers)
        return Vector(emit(left.value, right.value))

    return operate


def _comparison(test: str) -> Callable[[Operand, Operand], Vector]:
    def compare(left: Operand, right: Operand) -> Vector:
        left, right = alike(left, right)
        on_floats = builder.get().fcmp_unordered if test == "!=" else builder.get().fcmp_ordered
        on_integers = builder.get().icmp_unsigned if left.element == BIT else builder.get().icmp_signed
        return Vector((on_floats if left.is_float else on_integers)(test, left.value, right.value))

    return compare


equal, unequal = _comparison("=="), _comparison("!=")


@dataclass(frozen=True, eq=False)
class Vector:
    """Lanes of one type. A single lane is a scalar, and is repeated to fit the vectors that it meets."""

    value: ir.Value
    plain: bool = False  # a Python number in the kernel's source, which also takes the type of what it meets

    __add__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __mul__ = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "sdiv")
    __floordiv__ = _arithmetic("", "udiv")
    __mod__ = _arithmetic("", "urem")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    @property
    def lanes(self) -> int:
        return int(getattr(self.value.type, "count", 1))

    @property
    def element(self) -> ir.Type:
        return getattr(self.value.type, "element", self.value.type)

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def __neg__(self) -> Vector:
        return self * -1

    def __invert__(self) -> Vector:
        return self ^ 1

    def __abs__(self) -> Vector:
        return call("fabs", self) if self.is_float else where(self < 0, -self, self)

    def change(self, instruction: str, element: ir.Type) -> Vector:
        """The result of one of LLVM's cast instructions."""
        return Vector(getattr(builder.get(), instruction)(self.value, shaped(element, self.lanes)))

    def to(self, element: ir.Type) -> Vector:
        """The same numbers in another type. They must fit it."""
        if element == self.element:
            return Vector(self.value)
        if element == BIT:
            return unequal(self, 0)
        if self.element == BIT:
            return self.change("zext", INT).to(element)
        if self.is_float == isinstance(element, ir.IntType):
            return self.change("fptosi" if self.is_float else "sitofp", element)
        wider, narrower = ("fpext", "fptrunc") if self.is_float else ("sext", "trunc")
        return self.change(wider if _bits(element) > _bits(self.element) else narrower, element)

    def lane(self, position: int) -> Vector:
        return self if self.lanes == 1 else Vector(builder.get().extract_element(self.value, INT(position)))

    def shuffle(self, positions: list[int], other: Vector | None = None) -> Vector:
        """The lanes at `positions`, where those of `other` follow this vector's own."""
        if len(positions) == 1:
            return self.lane(positions[0])
        order = shaped(INT, len(positions))(positions)
        return Vector(builder.get().shuffle_vector(self.value, (other or self).value, order))

    def spread(self, lanes: int) -> Vector:
        if lanes == self.lanes:
            return self
        empty = ir.VectorType(self.element, lanes)(ir.Undefined)
        return Vector(builder.get().insert_element(empty, self.value, INT(0))).shuffle([0] * lanes)


Operand = Vector | float


def shaped(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _bits(element: ir.Type) -> int:
    return int(element.intrinsic_name[1:])


def typed(operand: Operand, element: ir.Type, lanes: int = 1) -> Vector:
    if isinstance(operand, Vector):
        return operand.to(element).spread(lanes)
    number = element(int(operand) if isinstance(element, ir.IntType) else float(operand))
    return Vector(number if lanes == 1 else shaped(element, lanes)([number] * lanes))


def alike(*operands: Operand) -> list[Vector]:
    """The operands with one type and one count of lanes."""
    vectors = sorted((each for each in operands if isinstance(each, Vector)), key=lambda each: each.plain)
    element = vectors[0].element if vectors else LONG
    return [typed(each, element, max((vector.lanes for vector in vectors), default=1)) for each in operands]


def external(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """A call of a function of LLVM's or of the C library's."""
    module = builder.get().module
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.get().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def suffix(vector: Vector) -> str:
    return (f"v{vector.lanes}" if vector.lanes > 1 else "") + str(vector.element.intrinsic_name)


def call(intrinsic: str, *operands: Operand) -> Vector:
    """One of LLVM's functions on lanes."""
    vectors = alike(*operands)
    name = f"llvm.{intrinsic}.{suffix(vectors[0])}"
    return Vector(external(name, vectors[0].value.type, *(each.value for each in vectors)))


def from_lanes(scalars: list[Vector]) -> Vector:
    whole = scalars[0].spread(len(scalars)).value
    for position, scalar in enumerate(scalars[1:], 1):
        whole = builder.get().insert_element(whole, scalar.value, INT(position))
    return Vector(whole)


def where(condition: Vector, chosen: Operand, otherwise: Operand) -> Vector:
    sides = alike(chosen, otherwise)
    lanes = max(condition.lanes, sides[0].lanes)
    return Vector(builder.get().select(condition.value, *(each.spread(lanes).value for each in sides)))


def clamp(x: Vector, low: float = -math.inf, high: float = math.inf) -> Vector:
    """NaN stays NaN."""
    x = x if low == -math.inf else where(x < low, low, x)
    return x if high == math.inf else where(x > high, high, x)
