"""Indices and values as C expressions."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping

from forklab.backends.gpu.layout import Layout
from forklab.backends.gpu.scheduled import Elected, Registers
from forklab.dtypes import DType, arithmetic_type, f32, f64, i8, u4, u8
from forklab.tile import Constant, Index, Symbol, Value
from forklab.tile.index import Call
from forklab.tile.values import Map, NotNegative, walk

_C_TYPES = {"f64": "double", "f32": "float", "i32": "int", "bool": "bool"}
_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&&", "or": "||",
}  # fmt: skip
_RANGES = {i8: (-128, 127), u8: (0, 255), u4: (0, 15)}


def value_type(dtype: DType) -> str:
    return _C_TYPES[arithmetic_type(dtype).name]


def register_type(dtype: DType) -> str:
    return value_type(dtype) if dtype.bits >= 32 else "unsigned"


def memory_type(dtype: DType) -> str:
    return (
        value_type(dtype) if dtype.bits >= 32 else "unsigned short" if dtype.bits == 16 else "unsigned char"
    )


def index_type(value: Index) -> str:
    """Wide enough for every partial sum."""
    reach = abs(value.constant) + sum(abs(f) * max(atom.high, -atom.low) for atom, f in value.terms.items())
    return "int" if reach < 2**31 - 2**20 else "long long"


def c_index(value: Index | int) -> str:
    if isinstance(value, int):
        return str(value)
    widen = "" if index_type(value) == "int" else "(long long)"
    return value.spell(lambda atom: widen + _c_atom(atom))


def _c_atom(atom: Index) -> str:
    if not isinstance(atom, Call):
        return str(atom)
    left, right, function = c_index(atom.left), c_index(atom.right), atom.function
    if function in ("min", "max"):
        widen = "" if index_type(atom.left) == index_type(atom.right) == "int" else "(long long)"
        return f"{function}({widen}({left}), {widen}({right}))" if widen else f"{function}({left}, {right})"
    left, right = (text if text.isidentifier() or text.isdigit() else f"({text})" for text in (left, right))
    divisor = atom.right.constant
    if function != "^" and not atom.right.terms and divisor.bit_count() == 1:
        return f"({left} >> {divisor.bit_length() - 1})" if function == "//" else f"({left} & {divisor - 1})"
    return f"({left} {function[0]} {right})"


def c_all_not_negative(guards: Iterable[Index]) -> str:
    """An empty text if the ranges already prove it."""
    sides = (NotNegative(_coarsest(guard)).sides() for guard in guards if guard.low < 0)
    return " && ".join(f"{c_index(left)} <= {c_index(right)}" for left, right in sides)


def _coarsest(margin: Index) -> Index:
    """Rounding down keeps the sign. Where it drops a term, a whole run of elements shares one test."""
    for run in (8, 4, 2):
        coarse = margin // run
        if len(coarse.terms) < len(margin.terms) and coarse.terms.keys() <= margin.terms.keys():
            return coarse
    return margin


def _literal(constant: Constant) -> str:
    number, dtype = constant.number, arithmetic_type(constant.dtype)
    if not dtype.is_float:
        return str(int(number))
    if not math.isfinite(number) or (dtype == f32 and abs(number) > 3.4028235e38):
        bits = struct.unpack("I", struct.pack("f", number * math.inf))[0]
        return f"({value_type(dtype)})__uint_as_float({bits:#x}u)"
    return repr(float(number)) + ("" if dtype == f64 else "f")


def c_function(function: str, dtype: DType, arguments: list[str]) -> str:
    """`function` of arguments whose arithmetic type is `dtype`."""
    listed = ", ".join(arguments)
    if function in _OPERATORS:
        return f"({arguments[0]} {_OPERATORS[function]} {arguments[1]})"
    if function in ("neg", "not"):
        return f"({'-' if function == 'neg' else '!'}({listed}))"
    if function == "where":
        return "({} ? {} : {})".format(*arguments)
    if dtype == f32 and function in ("exp2", "reciprocal", "coarse_tanh", "max", "min"):
        return f"{function}_f32({listed})"
    if function in ("max", "min"):
        return f"{'larger' if function == 'max' else 'smaller'}<{value_type(dtype)}>({listed})"
    if function == "reciprocal":
        return f"(1.0 / {listed})"
    name = "fabs" if function == "abs" and dtype.is_float else function
    return f"{name}{'f' if dtype == f32 else ''}({listed})"


def _converted(text: str, source: DType, dtype: DType) -> str:
    """To the arithmetic type of `dtype`, within its range, but not yet rounded to it."""
    if dtype in _RANGES:
        return "saturated<{}, {}>({})".format(*_RANGES[dtype], text)
    if source in (u4, u8) and arithmetic_type(dtype) == f32:
        return f"small_to_float({text})"
    return text if arithmetic_type(source) == arithmetic_type(dtype) else f"({value_type(dtype)}){text}"


def c_element(registers: Registers, position: Index) -> str:
    if registers.per_word == 1:
        return f"{registers}[{c_index(position)}]"
    return f"{registers.dtype}_at({registers}, {c_index(position)})"


def c_value(
    value: Value, over: Layout, register: Index, thread: Index, *, packed: bool
) -> tuple[list[str], str]:
    """The element of `value` at `register` of layout `over`: declarations of shared parts, then the result.

    If it is to be `packed`, the packing does its last rounding.
    """
    offsets: Mapping[Symbol, Index] = over.offsets(register)
    nodes = list(walk(value))
    uses = Counter(operand for node in nodes for operand in node.operands)
    texts: dict[Value, str] = {}
    lines: list[str] = []
    for node in nodes:
        match node:
            case Constant():
                text = _literal(node)
            case NotNegative():
                margin = node.index.substitute(over.coordinates(register, thread))
                text = f"({c_all_not_negative([margin]) or 1})"
            case Elected():
                text = str(node)
            case Registers():
                same = node.layout.registers == over.registers
                text = c_element(node, register if same else node.layout.register_at(offsets))
            case Map(function="cast", arguments=(source,), dtype=dtype):
                text = _converted(texts[source], source.dtype, dtype)
                exact = source.dtype in _RANGES and dtype.bits == 16
                if dtype.is_float and dtype.bits < 32 and not exact and not (packed and node is value):
                    text = f"rounded<{dtype}_pair, {dtype}_at>({text})"
            case Map():
                common = arithmetic_type(node.arguments[-1].dtype)
                text = c_function(node.function, common, [texts[each] for each in node.arguments])
        if (uses[node] > 1 or len(text) > 90) and node is not value and not isinstance(node, Constant):
            lines.append(f"const {value_type(node.dtype)} t{len(lines)} = {text};")
            text = f"t{len(lines) - 1}"
        texts[node] = text
    return lines, texts[value]
