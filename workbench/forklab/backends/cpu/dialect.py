"""Teaches numba the types and functions that kernels are written with. A kernel imports `*` from here.

Each function is ordinary Python that writes LLVM instructions. Its type is found by running it on a scrap.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.datamodel import models
from numba.core.types.misc import VarArg
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, register_model

from forklab.backends.cpu import arithmetic, memory
from forklab.backends.cpu.elements import ELEMENTS, Element
from forklab.backends.cpu.memory import ADDRESS, VOID, Guard, Pointer
from forklab.backends.cpu.vectors import BIT, DOUBLE, LONG, Vector, builder, equal, unequal


class Native(types.Type):
    """A vector, a guard, or a pointer to `element`: one LLVM value."""

    def __init__(self, layout: ir.Type, element: Element | None = None) -> None:
        self.layout, self.element = layout, element
        super().__init__(f"{element.name}*" if element else str(layout))


register_model(Native)(lambda manager, native: models.PrimitiveModel(manager, native, native.layout))
_PLAIN = {types.int64: LONG, types.float64: DOUBLE, types.boolean: BIT}


def _to_python(kind: Any, value: ir.Value) -> object:
    if isinstance(kind, types.IntegerLiteral):
        return kind.literal_value
    if isinstance(kind, types.Function):
        return kind.typing_key
    if not isinstance(kind, Native):
        return Vector(value, plain=True)
    if isinstance(kind.layout, ir.LiteralStructType):
        return Guard(*(Vector(builder.get().extract_value(value, part)) for part in range(2)))
    return Pointer(value, kind.element) if kind.element else Vector(value)


def _to_numba(result: Vector | Guard | Pointer | None) -> tuple[Any, ir.Value]:
    if result is None:
        return types.none, ADDRESS(None)
    if isinstance(result, Pointer):
        return Native(ADDRESS, result.element), result.value
    if isinstance(result, Guard):
        both = ir.LiteralStructType([BIT, result.mask.value.type])(ir.Undefined)
        for position, part in enumerate((result.whole, result.mask)):
            both = builder.get().insert_value(both, part.value, position)
        return Native(both.type), both
    layout = result.value.type
    return {LONG: types.int64, BIT: types.boolean}.get(layout, Native(layout)), result.value


def _run(function: Callable[..., Any], into: ir.IRBuilder, kinds: Any, values: Any) -> tuple[Any, ir.Value]:
    builder.set(into)
    return _to_numba(function(*map(_to_python, kinds, values)))


@cache
def _result_type(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    layouts = [kind.layout if isinstance(kind, Native) else _PLAIN.get(kind, LONG) for kind in kinds]
    scrap = ir.Function(ir.Module(), ir.FunctionType(VOID, layouts), "scrap")
    return _run(function, ir.IRBuilder(scrap.append_basic_block()), kinds, scrap.args)[0]


def _define(key: Callable[..., Any], function: Callable[..., Any], *operands: tuple[Any, ...]) -> None:
    """Make `key` mean `function`. An operator does so only on the `operands` given."""

    def generic(self: object, kinds: tuple[Any, ...], keywords: object) -> Any:
        if operands and not any(isinstance(kind, Native) for kind in kinds):
            return None
        return signature(_result_type(function, tuple(kinds)), *kinds)

    template = type("Template", (AbstractTemplate,), {"key": key, "generic": generic, "prefer_literal": True})
    infer_global(key, types.Function(template))
    for pattern in operands or [(VarArg(types.Any),)]:
        lower_builtin(key, *pattern)(lambda _, into, call, values: _run(function, into, call.args, values)[1])


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    key = function if isinstance(function, Element) else partial(function)  # numba may know the original
    _define(key, function)
    return key


_PAIRS = [
    (Native, Native),
    *(pair for plain in (types.Number, types.Boolean) for pair in ((Native, plain), (plain, Native))),
]
for _name in ["add", "sub", "mul", "and", "or", "xor", "lt", "le", "ge"]:
    _define(getattr(operator, f"__{_name}__"), getattr(Vector, f"__{_name}__"), *_PAIRS)
_define(operator.eq, equal, *_PAIRS)
_define(operator.ne, unequal, *_PAIRS)
_define(operator.truediv, arithmetic.divide, *_PAIRS)
_define(operator.neg, Vector.__neg__, (Native,))
_define(operator.invert, Vector.__invert__, (Native,))

_NAMES: dict[str, object] = {
    name: _named(each) for name, each in (arithmetic.FUNCTIONS | memory.FUNCTIONS | ELEMENTS).items()
}
_NAMES |= {"inf": math.inf, "nan": math.nan}
globals().update(_NAMES)
__all__ = list(_NAMES)
