"""The tile IR's functions on vectors. Those that fused graphs lean on are polynomials, good to 3e-7."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from forklab.backends.cpu.vectors import (
    DOUBLE,
    FLOAT,
    INT,
    Operand,
    Vector,
    alike,
    call,
    clamp,
    equal,
    external,
    from_lanes,
    unequal,
    where,
)

# Minimax fits, highest power first.
_EXP2 = (2.161291e-4, 0.00124678477, 0.00967545144, 0.0554852807, 0.240229306, 0.693147044, 1.0)  # on [0, 1]
# (tanh(x) / x - 1) / x² in x², up to 1.
_TANH = (-3.62526056e-4, 0.00231547669, -0.0079652287, 0.0214994117, -0.0538841073, 0.133324115, -0.333332989)
# erf(x) / x - 1 in x², up to 1, and log2(erfc(x)) from there to 4.
_ERF = (7.88911951e-5, -8.02084127e-4, 0.00518953534, -0.0268544446, 0.112836002, -0.376126271, 0.128379167)
_LOG2_ERFC = (
    2.67727978e-4,
    -4.24096904e-3,
    0.031458472,
    -0.148651597,
    -0.920764912,
    -1.62597513,
    -5.10294e-4,
)


def fma(left: Operand, right: Operand, addend: Operand) -> Vector:
    factor, other, total = alike(left, right, addend)
    return call("fmuladd", factor, other, total) if total.is_float else factor * other + total


def maximum(left: Operand, right: Operand) -> Vector:
    left, right = alike(left, right)
    return where(unequal(left, left), left, where(left > right, left, right))


def minimum(left: Operand, right: Operand) -> Vector:
    left, right = alike(left, right)
    return where(unequal(left, left), left, where(left < right, left, right))


def divide(left: Operand, right: Operand) -> Vector:
    left, right = alike(left, right)
    if left.is_float:
        return left / right
    # Lanes outside an array hold zeros, and an integer division by zero or of the lowest value by -1 traps.
    traps = equal(right, 0) | equal(right, -1)
    return where(traps, left * right, left / where(traps, 1, right))


def _across(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """Fold a vector's lanes into one, half against half."""
    while x.lanes > 1:
        positions = list(range(x.lanes))
        x = combine(x.shuffle(positions[: x.lanes // 2]), x.shuffle(positions[x.lanes // 2 :]))
    return x


def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    total = fma(x, *coefficients[:2])
    for coefficient in coefficients[2:]:
        total = fma(total, x, coefficient)
    return total


def _from_c_library(name: str, x: Vector) -> Vector:
    return from_lanes([Vector(external(name, DOUBLE, x.lane(each).value)) for each in range(x.lanes)])


def exp2(x: Vector) -> Vector:
    """Results below 2^-126 are zero, as on a GPU: arithmetic on subnormal numbers is slow."""
    if x.element == DOUBLE:
        return call("exp2", x)
    x = clamp(x, -127.0, 128.0)
    whole = call("floor", x)
    # Adding 2^23 leaves a whole number in the low bits, from where it moves to the exponent's.
    power = (whole + (2.0**23 + 127)).change("bitcast", INT) << 23
    return _polynomial(x - whole, _EXP2) * power.change("bitcast", FLOAT)


def tanh(x: Vector) -> Vector:
    if x.element == DOUBLE:
        return _from_c_library("tanh", x)
    far = divide(-2.0, exp2(abs(x) * (2 / math.log(2))) + 1.0) + 1.0
    near = fma(x * (x * x), _polynomial(x * x, _TANH), x)
    return call("copysign", where(abs(x) < 1.0, near, far), x)


def erf(x: Vector) -> Vector:
    if x.element == DOUBLE:
        return _from_c_library("erf", x)
    far = -exp2(_polynomial(clamp(abs(x), high=4.0), _LOG2_ERFC)) + 1.0
    return where(abs(x) < 1.0, fma(x, _polynomial(x * x, _ERF), x), call("copysign", far, x))


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "fma": fma,
    "maximum": maximum,
    "minimum": minimum,
    "divide": divide,
    "where": where,
    "spread": Vector.spread,
    "absolute": abs,
    "exp2": exp2,
    "tanh": tanh,
    "coarse_tanh": tanh,
    "erf": erf,
    "reciprocal": partial(divide, 1.0),
    "rsqrt": lambda x: divide(1.0, call("sqrt", x)),
    "power": partial(call, "pow"),
    **{name: partial(call, name) for name in ("log2", "sqrt", "sin", "cos", "floor")},
    # Of indices, which are never negative here: Python's own operators would pay for rounding down.
    "quotient": Vector.__floordiv__,
    "remainder": Vector.__mod__,
    "add_across": partial(_across, Vector.__add__),
    "max_across": partial(_across, maximum),
    "min_across": partial(_across, minimum),
}
