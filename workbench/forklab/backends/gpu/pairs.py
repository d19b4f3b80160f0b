"""Arithmetic on two 16-bit floats at a time, where that gives the very bits that f32 and a rounding would."""

from __future__ import annotations

from forklab.backends.gpu.expressions import c_index, c_value
from forklab.backends.gpu.layout import Layout
from forklab.backends.gpu.scheduled import Registers
from forklab.dtypes import DType, bf16, f16, u4, u8
from forklab.tile import Index, Value
from forklab.tile.values import Map, walk

# Of a pair: 1.0, and the power of two whose last place is 1.
_ONE = {bf16: 0x3F803F80, f16: 0x3C003C00}
_WHOLE = {bf16: 0x43004300, f16: 0x64006400}
_MINUS = 0x80008000


def c_pair(value: Value, over: Layout, register: Index, thread: Index) -> str | None:
    """The word that holds `value` at an even `register` and the next, or None if it takes f32."""
    if not (isinstance(value, Map) and value.function == "cast" and value.dtype in _ONE and over.registers):
        return None
    dtype, axis = value.dtype, over.registers[0].axis
    if axis is None or over.run(axis) % 2:
        return None

    def position(registers: Registers) -> Index:
        return registers.layout.register_at(over.offsets(register))

    def fma(*terms: str | int) -> str:
        return f"{dtype}_fma({', '.join(f'{each:#x}u' if isinstance(each, int) else each for each in terms)})"

    def is_repeated(node: Value) -> bool:
        leaves = [each for each in walk(node) if each.axes and not each.operands]
        modes = [mode for each in leaves if isinstance(each, Registers) for mode in each.layout.registers]
        stored = all(isinstance(each, Registers) for each in leaves)
        return stored and not any(mode.axis is axis and mode.stride == 1 for mode in modes)

    def exact(node: Value) -> str | None:
        """A value that needs no rounding."""
        if node.dtype == dtype and is_repeated(node):
            lines, text = c_value(node, over, register, thread, packed=False)
            return None if lines else f"{dtype}_pair({text}, {text})"
        if isinstance(node, Registers):
            whole = node.dtype == dtype and node.layout.run(axis) % 2 == 0
            return f"{node}[{c_index(position(node) // 2)}]" if whole else None
        source = _small_integer(node, dtype)
        if isinstance(source, Registers) and source.dtype == u4 and source.layout.run(axis) % 2 == 0:
            biased = f"nibble_pair({source}, {c_index(position(source))}, {_WHOLE[dtype]:#x}u)"
            return fma(biased, _ONE[dtype], _WHOLE[dtype] | _MINUS)
        is_difference = isinstance(node, Map) and node.function == "sub"
        return (
            rounded(node)
            if is_difference and all(_small_integer(each, dtype) for each in node.operands)
            else None
        )

    def rounded(node: Value) -> str | None:
        if not (isinstance(node, Map) and node.function in ("add", "sub", "mul")):
            return None
        left, right = map(exact, node.arguments)
        if left is None or right is None:
            return None
        if node.function == "mul":
            return fma(left, right, _MINUS)
        return fma(right, _ONE[dtype] | (_MINUS if node.function == "sub" else 0), left)

    return rounded(value.arguments[0]) or exact(value)


def _small_integer(node: Value, dtype: DType) -> Value | None:
    """What `node` converts to `dtype`, if that is an integer from 0 to 255."""
    is_cast = isinstance(node, Map) and node.function == "cast" and node.dtype == dtype
    return node.operands[0] if is_cast and node.operands[0].dtype in (u4, u8) else None
