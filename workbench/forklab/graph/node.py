"""`Tensor`, the one kind of node in a graph, with its views and its pointwise operations."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any, TypeAlias

from forklab import dtypes
from forklab.dtypes import DType, arithmetic_type
from forklab.errors import DTypeError, GraphError, ShapeError
from forklab.graph import layout
from forklab.graph.layout import Shape

VIEWS = frozenset({"reshape", "permute", "slice", "expand"})
ANCHORS = frozenset({"matmul", "linear", "norm", "softmax", "reduce", "attention", "conv2d"})

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_LOGICAL = {"and", "or", "not"}
_REAL_UNARY = {"exp", "log", "sqrt", "rsqrt", "reciprocal", "tanh", "erf", "sin", "cos", "floor"}
_REAL_UNARY |= {"sigmoid", "silu", "gelu", "gelu_tanh"}
_REAL = _REAL_UNARY | {"div", "pow"}  # these give a float even for integers
# Every pointwise function, with its number of operands.
POINTWISE = {
    **dict.fromkeys([*sorted(_REAL_UNARY), "neg", "abs", "relu", "not", "cast"], 1),
    **dict.fromkeys([*sorted(_COMPARISONS), "add", "sub", "mul", "div", "pow", "maximum", "minimum"], 2),
    **dict.fromkeys(["and", "or"], 2),
    "where": 3,
}

Operand: TypeAlias = "Tensor | float"


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """The result of one operation. It holds no data, never changes, and equals only itself."""

    op: str
    inputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    shape: Shape
    dtype: DType
    strides: Shape  # how it is laid out if it is stored; only inputs and `with_strides` leave gaps
    alignment: int = 16  # bytes
    name: str = ""
    serial: int = field(default_factory=itertools.count().__next__, init=False)  # the order of declaration

    __array_ufunc__ = None  # so that `array * tensor` reaches __rmul__, which says what is wrong

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The elements of memory that it covers, gaps included."""
        return layout.span(self.shape, self.strides)

    @property
    def type_text(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        if not layout.same_layout(self.shape, self.strides, layout.dense_strides(self.shape)):
            text += f" strides={self.strides}"
        return text if self.alignment == 16 else f"{text} alignment={self.alignment}"

    def __repr__(self) -> str:
        return f"<Tensor {self.name or self.attrs.get('fn', self.op)}: {self.type_text}>"

    def __bool__(self) -> bool:
        raise GraphError("a tensor in a graph has no value to branch on; use where()")

    def reshape(self, *sizes: int | Sequence[int]) -> Tensor:
        wanted = _unpacked(sizes, "sizes")
        if wanted.count(-1) == 1 and (known := -math.prod(wanted)) > 0:
            wanted = tuple(self.size // known if size == -1 else size for size in wanted)
        shape = layout.checked_shape(wanted)
        if math.prod(shape) != self.size:
            raise ShapeError(f"cannot reshape {self.shape} to {_unpacked(sizes, 'sizes')}")
        if shape == self.shape:
            return self
        return node("reshape", [self], shape, like=layout.reshaped_strides(self.shape, self.strides, shape))

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        order = tuple(layout.axis_index(dim, self.ndim) for dim in _unpacked(dims, "dimensions"))
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"permute: {order} is not an order of the dimensions of {self.shape}")
        if list(order) == sorted(order):
            return self
        shape = tuple(self.shape[dim] for dim in order)
        return node("permute", [self], shape, like=[self.strides[dim] for dim in order], dims=order)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        order = list(range(self.ndim))
        first, second = layout.axis_index(dim0, self.ndim), layout.axis_index(dim1, self.ndim)
        order[first], order[second] = second, first
        return self.permute(order)

    @property
    def T(self) -> Tensor:  # noqa: N802
        """The last two dimensions swapped."""
        return self.transpose(-2, -1)

    def unsqueeze(self, dim: int) -> Tensor:
        axis = layout.axis_index(dim, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def expand(self, *sizes: int | Sequence[int]) -> Tensor:
        wanted = _unpacked(sizes, "sizes")
        if len(wanted) < self.ndim:
            raise ShapeError(f"expand: shape {self.shape} does not broadcast to {wanted}")
        source = self.reshape((1,) * (len(wanted) - self.ndim) + self.shape)
        shape = tuple(old if new == -1 else new for old, new in zip(source.shape, wanted, strict=True))
        layout.require_broadcast("expand", source.shape, shape)
        return source if shape == source.shape else node("expand", [source], shape)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if chunks < 1:
            raise ShapeError(f"cannot cut a tensor into {chunks} chunks")
        return self.split(max(1, -(-self.shape[layout.axis_index(dim, self.ndim)] // chunks)), dim)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        axis = layout.axis_index(dim, self.ndim)
        length = self.shape[axis]
        if isinstance(sizes, int) and sizes > 0:
            edges = [*range(0, max(length, 1), sizes), length]
        else:
            edges = [0, *itertools.accumulate(layout.integers(sizes, "sizes"))]
        if edges[-1] != length or edges != sorted(edges):
            raise ShapeError(f"split: sizes {sizes} do not add up to {length}")
        return tuple(self[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise(edges))

    def __getitem__(self, index: Any) -> Tensor:
        """Basic indexing: integers, slices with positive steps, None and `...`."""
        given = index if isinstance(index, tuple) else (index,)
        items = [int(item) if isinstance(item, numbers.Integral) else item for item in given]
        if bool in map(type, given) or not all(
            isinstance(item, int | slice | None | EllipsisType) for item in items
        ):
            raise GraphError(f"only integers, slices, None and ... can index a tensor, not {index!r}")
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        if spare < 0 or items.count(...) > 1:
            raise ShapeError(f"too many indices for shape {self.shape}")
        gap = items.index(...) if ... in items else len(items)
        items[gap : gap + 1] = [slice(None)] * spare
        ranges: list[range] = []
        final_shape = []
        for item in items:
            if item is not None:
                ranges.append(_positions(item, self.shape[len(ranges)]))
            if not isinstance(item, int):
                final_shape.append(1 if item is None else len(ranges[-1]))
        shape = tuple(map(len, ranges))
        if shape == self.shape:
            return self.reshape(final_shape)
        starts = tuple(each.start if each else 0 for each in ranges)
        steps = tuple(each.step if len(each) > 1 else 1 for each in ranges)
        sliced = node("slice", [self], shape, like=self.strides, starts=starts, steps=steps)
        return sliced.reshape(final_shape)

    def __iter__(self) -> Any:
        raise GraphError("a tensor in a graph cannot be iterated; use split() or chunk()")

    def to(self, dtype: object) -> Tensor:
        """Converts: to a float by rounding, to an integer by truncating. Integers and fp8 saturate."""
        wanted = dtypes.dtype(dtype)
        return self if wanted == self.dtype else pointwise("cast", self, dtype=wanted)

    def with_strides(self, strides: Sequence[int]) -> Tensor:
        """The same values, to be stored with these strides. They may leave gaps, which are not written."""
        wanted = layout.integers(strides, "strides")
        if len(wanted) != self.ndim or not layout.is_disjoint(self.shape, wanted):
            raise ShapeError(f"each element needs its own place; strides {wanted} do not suit {self.shape}")
        if layout.same_layout(self.shape, self.strides, wanted):
            return self
        copy = node("pointwise", [self], self.shape, like=wanted, fn="cast")
        return copy if layout.is_dense(self.shape, wanted) else replace(copy, strides=wanted)

    def contiguous(self) -> Tensor:
        return self.with_strides(layout.dense_strides(self.shape))

    def __add__(self, other: Operand) -> Tensor:
        return pointwise("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return pointwise("sub", self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return pointwise("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return pointwise("sub", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return pointwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return pointwise("div", other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return self * self if other == 2 else pointwise("pow", self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return pointwise("pow", other, self)

    def __neg__(self) -> Tensor:
        return pointwise("neg", self)

    def __abs__(self) -> Tensor:
        return pointwise("abs", self)

    def __lt__(self, other: Operand) -> Tensor:
        return pointwise("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return pointwise("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return pointwise("gt", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return pointwise("ge", self, other)

    def __and__(self, other: Operand) -> Tensor:
        return pointwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return pointwise("or", self, other)

    def __invert__(self) -> Tensor:
        return pointwise("not", self)

    def __matmul__(self, other: Tensor) -> Tensor:
        from forklab.graph.anchors import matmul

        return matmul(self, other)


def node(
    op: str,
    inputs: Sequence[Tensor],
    shape: Shape,
    dtype: DType | None = None,
    like: Sequence[int] | None = None,
    **attrs: Any,
) -> Tensor:
    """A result, dense in the order of the strides `like`. The dtype defaults to the first input's."""
    strides = layout.dense_strides(layout.checked_shape(shape), like)
    return Tensor(op, tuple(inputs), attrs, shape, dtype or inputs[0].dtype, strides)


def tensor(
    name: str,
    shape: Sequence[int],
    dtype: object = "f32",
    *,
    strides: Sequence[int] | None = None,
    alignment: int = 16,
) -> Tensor:
    """Declares an input. `strides` count elements; `alignment` is that of its first element, in bytes."""
    if not isinstance(name, str):
        raise GraphError(f"a tensor's name must be text, not {name!r}")
    shape, kind = layout.checked_shape(shape), dtypes.dtype(dtype)
    row_major = layout.dense_strides(shape)
    strides = row_major if strides is None else layout.integers(strides, "strides")
    if len(strides) != len(shape) or not all(0 <= stride <= layout.MAX_ELEMENTS for stride in strides):
        raise ShapeError(
            f"{name!r}: shape {shape} needs a stride from 0 to 2**48 for each size, not {strides}"
        )
    if not isinstance(alignment, int) or alignment < kind.bytes_for(1) or alignment.bit_count() != 1:
        raise ShapeError(f"{name!r}: alignment {alignment!r} is not a power of two that holds one {kind}")
    if kind == dtypes.u4 and not (
        shape and shape[-1] % 2 == 0 and layout.same_layout(shape, strides, row_major)
    ):
        raise ShapeError(f"{name!r}: u4 packs two to a byte, so it must be row-major with an even last size")
    return Tensor("input", (), {}, shape, kind, strides, alignment, name)


def constant(value: float, dtype: object = "f32") -> Tensor:
    """A scalar known when the graph is built."""
    kind = dtypes.dtype(dtype)
    if not isinstance(value, numbers.Real):
        raise GraphError(f"expected a tensor of the graph or a number, not {type(value).__name__}")
    if kind.is_float:
        return node("constant", [], (), kind, value=float(value))
    if not -(2**31) <= value < 2**31 or value != int(value):
        raise DTypeError(f"{value} is not a value of {kind}")
    return node("constant", [], (), kind, value=bool(value) if kind == dtypes.boolean else int(value))


def require_tensors(what: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise GraphError(f"{what} takes tensors of a graph (see tensor()), not {type(value).__name__}")


def promoted_type(operands: Sequence[Operand]) -> DType:
    """PyTorch's promotion, except that integer arithmetic is i32 and fp8 arithmetic is f32."""
    if any(isinstance(each, Tensor) and each.op != "constant" for each in operands):
        # Beside a tensor, a constant counts as the Python number that it came from.
        operands = [getattr(each, "attrs", {}).get("value", each) for each in operands]
    kinds = {each.dtype for each in operands if isinstance(each, Tensor)}
    floats = {kind for kind in kinds if kind.is_float and kind.bits > 8}
    if floats:
        return floats.pop() if len(floats) == 1 else dtypes.f64 if dtypes.f64 in floats else dtypes.f32
    scalars = [each for each in operands if not isinstance(each, Tensor)]
    if any(kind.is_float for kind in kinds) or not all(
        isinstance(each, numbers.Integral) for each in scalars
    ):
        return dtypes.f32
    is_boolean = kinds <= {dtypes.boolean} and all(isinstance(each, bool) for each in scalars)
    return dtypes.boolean if is_boolean else dtypes.i32


def pointwise(fn: str, *operands: Operand, dtype: DType | None = None) -> Tensor:
    """Applies one of POINTWISE, with broadcasting. `dtype` is the result's, for `cast`.

    The inputs of the node share one arithmetic type, but for the condition of `where`.
    """
    if POINTWISE.get(fn) != len(operands):
        raise GraphError(f"there is no pointwise function {fn!r} of {len(operands)} operands")
    conditions, values = (operands[:1], operands[1:]) if fn == "where" else ((), operands)
    if (fn in _LOGICAL or conditions) and promoted_type(conditions or values) != dtypes.boolean:
        raise DTypeError(f"{fn} needs bool tensors, not {conditions or values}")
    common = promoted_type(values)
    if fn in _REAL and not common.is_float:
        common = dtypes.f32
    elif common == dtypes.boolean and fn not in _LOGICAL | {"where", "cast"}:
        common = dtypes.i32
    if fn == "cast" and dtype in (None, dtypes.u4):
        raise DTypeError(f"cannot cast to {dtype}")
    inputs = [_as_operand(each, dtypes.boolean) for each in conditions]
    inputs += [_as_operand(each, common) for each in values]
    shape = layout.broadcast_shapes(fn, *(each.shape for each in inputs))
    result = dtype if fn == "cast" else dtypes.boolean if fn in _COMPARISONS else common
    like = next((each.strides for each in inputs if each.shape == shape and each.op != "expand"), None)
    return node("pointwise", inputs, shape, result, like, fn=fn)


def _as_operand(value: Operand, common: DType) -> Tensor:
    if not isinstance(value, Tensor):
        return constant(value, arithmetic_type(common))  # as in PyTorch, a scalar is not rounded to 16 bits
    if arithmetic_type(value.dtype) == arithmetic_type(common):
        return value
    return value.to(arithmetic_type(common))


def _unpacked(arguments: tuple[Any, ...], what: str) -> Shape:
    """Sizes given either as f(2, 3) or as f((2, 3))."""
    return layout.integers(arguments[0] if len(arguments) == 1 else arguments, what)


def _positions(item: int | slice, size: int) -> range:
    if isinstance(item, int):
        if not -size <= item < size:
            raise ShapeError(f"index {item} is out of range for size {size}")
        return range(item % size, item % size + 1)
    layout.integers([part for part in (item.start, item.stop, item.step) if part is not None], "slice bounds")
    if item.step is not None and item.step < 1:
        raise ShapeError(f"a slice's step must be positive, not {item.step}")
    return range(size)[item]
