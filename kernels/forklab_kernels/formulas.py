"""A region's views and pointwise nodes as tile values. This is all that fusion is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial

from forklab.dtypes import arithmetic_type, f32
from forklab.engines import Region
from forklab.engines.region import row_order
from forklab.graph import Tensor
from forklab.graph.layout import reshaped_strides
from forklab.tile import (
    Array,
    Constant,
    Index,
    Load,
    Value,
    apply,
    cast,
    less,
    load,
    ravel,
    unravel,
    where,
)
from forklab.tile.index import Call, index

LOG2_E = math.log2(math.e)
_LN2_HIGH = 355 / 512  # so few bits that its products with whole numbers are exact
Indices = tuple[Index, ...]
Known = Mapping[Tensor, Value | Callable[[Indices], Value]]  # anchors' results, or these by position


def _sigmoid_of_powers(powers: Value) -> Value:
    """The sigmoid of `powers / LOG2_E`."""
    return apply("reciprocal", 1 + apply("exp2", -powers))


def _wide_exp(x: Value) -> Value:
    """Rounding `x * LOG2_E` would show in a wide result, so whole multiples of ln 2 come out of `x` first."""
    whole = apply("floor", apply("min", apply("max", x * LOG2_E, -126.0), 127.0))
    rest = x - whole * _LN2_HIGH - whole * (math.log(2) - _LN2_HIGH)
    return apply("exp2", whole) * apply("exp2", rest * LOG2_E)


def _gelu_argument(x: Value, factor: float) -> Value:
    factor *= math.sqrt(2 / math.pi)
    return x * (factor + factor * 0.044715 * (x * x))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "maximum": partial(apply, "max"),
    "minimum": partial(apply, "min"),
    "gt": lambda x, y: apply("lt", y, x),
    "ge": lambda x, y: apply("le", y, x),
    "where": where,
    "exp": lambda x: apply("exp2", x * LOG2_E),
    "log": lambda x: apply("log2", x) * math.log(2),
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: apply("max", x, 0),
    "sigmoid": lambda x: _sigmoid_of_powers(x * LOG2_E),
    "silu": lambda x: x * _sigmoid_of_powers(x * LOG2_E),
    "gelu": lambda x: x * (0.5 + 0.5 * apply("erf", x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * _sigmoid_of_powers(_gelu_argument(x, 2 * LOG2_E)),
}
_COARSE: dict[str, Callable[..., Value]] = {
    "tanh": partial(apply, "coarse_tanh"),
    "sigmoid": lambda x: 0.5 + 0.5 * apply("coarse_tanh", x * 0.5),
    "silu": lambda x: x * (0.5 + 0.5 * apply("coarse_tanh", x * 0.5)),
    "gelu_tanh": lambda x: x * (0.5 + 0.5 * apply("coarse_tanh", _gelu_argument(x, 1))),
}


class Formulas:
    """`copies` names tensors that an earlier kernel of the region has put in workspace."""

    def __init__(
        self, region: Region, *, coarse: bool = False, copies: Mapping[Tensor, Array] | None = None
    ) -> None:
        self.region, self.coarse = region, coarse
        self.copies = dict(copies or {})
        self._arrays = dict(zip(region.graph.inputs, region.inputs, strict=True)) | self.copies
        self._orders: dict[Tensor, tuple[int, ...]] = {}
        for node in region.graph.nodes if len(region.anchors) == 1 else ():
            if order := row_order(node, [each for each in node.inputs if each in self._orders], self._orders):
                self._orders[node] = order

    def at(self, tensor: Tensor, indices: Indices, known: Known | None = None) -> Value:
        """`tensor` at `indices`. Outside the tensor any value may come, but no memory is touched."""
        done: dict[tuple[Tensor, Indices], Value] = {}

        def visit(node: Tensor, position: Indices, outer_shape: tuple[int, ...]) -> Value:
            position = _broadcast(node.shape, position, outer_shape)
            if (node, position) not in done:
                given = known.get(node) if known else None
                given = given(position) if callable(given) else given
                done[node, position] = given or self._evaluate(node, position, visit)
            return done[node, position]

        return visit(tensor, indices, tensor.shape)

    def beside(self, tensor: Tensor, indices: Indices, shape: tuple[int, ...]) -> Value:
        """`tensor`, broadcast to `shape`, at `indices`."""
        return self.at(tensor, _broadcast(tensor.shape, indices, shape))

    def results(self, indices: Indices, known: Known, mask: Indices = ()) -> list[tuple[Load, Value]]:
        """Where each of the region's outputs goes at the anchor's `indices`, and what goes there."""
        found = []
        for output, array in zip(self.region.graph.outputs, self.region.outputs, strict=True):
            own = tuple(indices[dim] for dim in self._orders.get(output, range(len(indices))))
            found.append((element(array, own, mask), self.at(output, own, known)))
        return found

    def array(self, node: Tensor) -> Array | None:
        """The node as a strided view of something stored, if it is one."""
        if node in self._arrays:
            return self._arrays[node]
        base = self.array(node.inputs[0]) if node.op in ("permute", "slice", "expand", "reshape") else None
        if base is None:
            return None
        offset = base.offset
        strides: tuple[int, ...] | None
        if node.op == "permute":
            strides = tuple(base.strides[dim] for dim in node.attrs["dims"])
        elif node.op == "slice":
            offset = base.address(tuple(map(index, node.attrs["starts"]))).constant
            strides = tuple(
                stride * step for stride, step in zip(base.strides, node.attrs["steps"], strict=True)
            )
        elif node.op == "expand":
            strides = tuple(
                stride * (size > 1) for stride, size in zip(base.strides, base.shape, strict=True)
            )
        else:
            strides = reshaped_strides(base.shape, base.strides, node.shape)
        return None if strides is None else Array(base.buffer, node.shape, strides, offset)

    def _evaluate(self, node: Tensor, position: Indices, visit: Callable[..., Value]) -> Value:
        if 0 in node.shape:
            return Constant(0, node.dtype)
        if array := self.array(node):
            return element(array, position)
        if node.op == "constant":
            return Constant(node.attrs["value"], arithmetic_type(node.dtype))
        if node.op == "pointwise":
            return self._apply(node, [visit(each, position, node.shape) for each in node.inputs])
        if node.op == "concat":
            return _concatenated(node, position, visit)
        source = node.inputs[0]
        if node.op == "permute":
            position = tuple(position[node.attrs["dims"].index(dim)] for dim in range(source.ndim))
        elif node.op == "slice":
            moves = zip(position, node.attrs["starts"], node.attrs["steps"], strict=True)
            position = tuple(start + each * step for each, start, step in moves)
        elif node.op == "reshape":
            position = unravel(ravel(position, node.shape), source.shape)
        return visit(source, position, node.shape if node.op == "expand" else source.shape)

    def _apply(self, node: Tensor, arguments: list[Value]) -> Value:
        name = node.attrs["fn"]
        if name == "cast":
            return cast(arguments[0], node.dtype)
        if name == "exp" and node.dtype.bits >= 32:
            return _wide_exp(arguments[0])
        functions = _FUNCTIONS | _COARSE if self.coarse and arithmetic_type(node.dtype) == f32 else _FUNCTIONS
        return functions[name](*arguments) if name in functions else apply(name, *arguments)


def _broadcast(shape: tuple[int, ...], position: Indices, outer_shape: tuple[int, ...]) -> Indices:
    skipped = len(outer_shape) - len(shape)
    pairs = zip(shape, position[skipped:], outer_shape[skipped:], strict=True)
    return tuple(each if size == outer else index(0) for size, each, outer in pairs)


def _concatenated(node: Tensor, position: Indices, visit: Callable[..., Value]) -> Value:
    axis, end = node.attrs["axis"], node.shape[node.attrs["axis"]]
    value = None
    for part in reversed(node.inputs):
        start = end - part.shape[axis]
        inside = visit(part, (*position[:axis], position[axis] - start, *position[axis + 1 :]), part.shape)
        value = inside if value is None else where(less(position[axis], end), inside, value)
        end = start
    assert value is not None
    return value


def element(array: Array, indices: Indices, mask: Indices = ()) -> Load:
    """A load in which the digits of one number, if they lie evenly in memory, are one dimension again."""
    sides = list(zip(indices, array.shape, array.strides, strict=True))
    while pair := _joinable(sides):
        (upper, upper_size, _), (lower, size, stride) = (sides[each] for each in pair)
        sides[pair[1]] = (upper * size + lower, upper_size * size, stride)
        del sides[pair[0]]
    joined = Array(
        array.buffer, tuple(side[1] for side in sides), tuple(side[2] for side in sides), array.offset
    )
    return load(joined, *(side[0] for side in sides), mask=mask)


def _joinable(sides: list[tuple[Index, int, int]]) -> tuple[int, int] | None:
    def calls(*indices: Index) -> int:
        return sum(isinstance(atom, Call) and bool(atom.axes) for each in indices for atom in each.terms)

    for first, second in itertools.permutations(range(len(sides)), 2):
        (upper, upper_size, upper_stride), (lower, size, stride) = sides[first], sides[second]
        even = upper_stride == size * stride or upper_size == 1
        if (
            even
            and lower.low >= 0
            and lower.high < size
            and calls(upper * size + lower) < calls(upper, lower)
        ):
            return first, second
    return None


def zero_outside(value: Value, position: Index, size: int) -> Value:
    """`value`, but zero from `size` on along `position`: the end of a sum must add nothing."""
    if isinstance(value, Load) and size - 1 - position in value.guards:
        return value
    return where(less(position, size), value, Constant(0, arithmetic_type(value.dtype)))
