"""Tile values: pure expressions over named axes, which broadcast by name.

A value is a formula and takes no storage: it is computed where a statement uses it. Only a `Variable` is
stored. Arithmetic happens in `arithmetic_type`; a narrower dtype means that the value has been rounded.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

from forklab.dtypes import DType, arithmetic_type, boolean, f32, f64, i32
from forklab.errors import TileError
from forklab.tile.index import Axis, Index, Symbol, in_order, index
from forklab.tile.memory import Array

# `max` and `min` return NaN if either side is NaN. `floor` and the transcendentals take floats.
# `exp2`, `rsqrt` and `reciprocal` may be the hardware's, which are good to a unit or two in the last place.
_TESTS = frozenset(["lt", "le", "eq", "ne", "and", "or", "not"])
_ARITHMETIC = frozenset(["add", "sub", "mul", "div", "neg", "abs", "max", "min", "where", "cast"])
_ROOTS = frozenset(["pow", "exp2", "log2", "sqrt", "rsqrt", "reciprocal", "floor"])
FUNCTIONS = _TESTS | _ARITHMETIC | _ROOTS | {"tanh", "coarse_tanh", "erf", "sin", "cos"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


class Value:
    dtype: DType

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    @property
    def indices_used(self) -> tuple[Index, ...]:
        return ()

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        parts: tuple[Value | Index, ...] = (*self.operands, *self.indices_used)
        return in_order({axis for part in parts for axis in part.axes})

    def __add__(self, other: Value | float) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return apply("sub", self, other)

    def __mul__(self, other: Value | float) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return apply("div", self, other)

    def __rsub__(self, other: float) -> Value:
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __and__(self, other: Value) -> Value:
        if isinstance(other, Constant):
            return self if other.number else other
        return other & self if isinstance(self, Constant) else apply("and", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Constant(Value):
    number: float
    dtype: DType = f32

    def __repr__(self) -> str:
        return f"{self.number:.7g}"


@dataclass(frozen=True)
class NotNegative(Value):
    """Whether an index is at least zero: the one form of every test on positions."""

    index: Index
    dtype: DType = boolean

    @property
    def indices_used(self) -> tuple[Index, ...]:
        return (self.index,)

    def sides(self) -> tuple[Index, Index]:
        """The same test as `left <= right`, with no minus signs."""
        negative = Index({a: -f for a, f in self.index.terms.items() if f < 0}, max(-self.index.constant, 0))
        return negative, self.index + negative

    def __repr__(self) -> str:
        return "({} <= {})".format(*self.sides())


@dataclass(frozen=True)
class Load(Value):
    """Elements of an array. Those outside it, or where an index of `mask` is negative, read as `fill`."""

    array: Array
    indices: tuple[Index, ...]
    mask: tuple[Index, ...] = ()
    fill: float = 0.0
    dtype: DType = field(init=False)

    def __post_init__(self) -> None:
        if len(self.indices) != len(self.array.shape):
            raise TileError(f"{self.array} has {len(self.array.shape)} dimensions, not {len(self.indices)}")
        object.__setattr__(self, "dtype", self.array.dtype)

    @property
    def indices_used(self) -> tuple[Index, ...]:
        return self.indices + self.mask

    @cached_property
    def address(self) -> Index:
        return self.array.address(self.indices)

    @cached_property
    def guards(self) -> tuple[Index, ...]:
        """Every index that must not be negative for an element to be touched."""
        return tuple(dict.fromkeys(self.array.bounds(self.indices) + self.mask))

    def substitute(self, values: Mapping[Symbol, Index]) -> Load:
        indices, mask = (
            tuple(each.substitute(values) for each in part) for part in (self.indices, self.mask)
        )
        return Load(self.array, indices, mask, self.fill)

    def __repr__(self) -> str:
        tests = " and ".join(str(NotNegative(each)) for each in self.mask)
        extras = (f"; if {tests}" if tests else "") + (f"; else {self.fill:g}" if self.fill else "")
        return f"{self.array}[{', '.join(map(str, self.indices))}{extras}]"


@dataclass(frozen=True, eq=False)
class Map(Value):
    """One of `FUNCTIONS`, element by element."""

    function: str
    arguments: tuple[Value, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments

    def spell(self, arguments: list[str]) -> str:
        if self.function in _INFIX:
            return f"({arguments[0]} {_INFIX[self.function]} {arguments[1]})"
        return f"{self.dtype if self.function == 'cast' else self.function}({', '.join(arguments)})"

    def __repr__(self) -> str:
        return self.spell([str(each) for each in self.arguments])


@dataclass(frozen=True, eq=False)
class Variable:
    """A stored tile. It keeps its value from one turn of a loop to the next."""

    name: str
    axes: tuple[Axis, ...]
    dtype: DType

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Read(Value):
    """What a variable holds when the statement that uses this runs."""

    variable: Variable
    dtype: DType = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.variable.dtype)

    @property
    def indices_used(self) -> tuple[Index, ...]:
        return self.variable.axes

    def __repr__(self) -> str:
        return self.variable.name


def load(array: Array, *indices: Index | int, mask: tuple[Index, ...] = (), fill: float = 0.0) -> Load:
    return Load(array, tuple(map(index, indices)), tuple(each for each in mask if each.low < 0), fill)


def less(left: Index | int, right: Index | int) -> Value:
    margin = index(right) - left - 1
    return NotNegative(margin) if margin.low < 0 <= margin.high else Constant(margin.low >= 0, boolean)


def apply(function: str, *arguments: Value | float) -> Value:
    """A function of values and plain numbers, in the widest arithmetic type among the values."""
    if function not in FUNCTIONS - {"cast"}:
        raise TileError(f"unknown tile function {function!r}; there are {', '.join(sorted(FUNCTIONS))}")
    conditions = arguments[:1] if function == "where" else ()
    operands = arguments[len(conditions) :]
    types = {arithmetic_type(each.dtype) for each in operands if isinstance(each, Value)}
    if any(isinstance(each, float) for each in operands):
        types.add(f32)
    common = next((each for each in (f64, f32, i32, boolean) if each in types), i32)
    values = [_as_type(each, boolean) for each in conditions] + [_as_type(each, common) for each in operands]
    return Map(function, tuple(values), boolean if function in _TESTS else common)


def combined(function: str, parts: Sequence[Value]) -> Value:
    """The "add", "max" or "min" of one value or more, from left to right."""
    return reduce(partial(apply, function), parts)


def _as_type(operand: Value | float, dtype: DType) -> Value:
    if not isinstance(operand, Value):
        return Constant(operand, dtype)
    return operand if arithmetic_type(operand.dtype) == dtype else cast(operand, dtype)


def cast(value: Value, dtype: DType) -> Value:
    """Floats round to nearest even, and saturate in 8 bits. Integers are cut toward zero."""
    return value if value.dtype == dtype else Map("cast", (value,), dtype)


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    if isinstance(condition, Constant):
        decided = chosen if condition.number else otherwise
        return decided if isinstance(decided, Value) else Constant(decided)
    return apply("where", condition, chosen, otherwise)


def walk(*values: Value) -> Iterator[Value]:
    """Every distinct value under `values`, operands first."""
    seen: set[Value] = set()
    stack = [(value, False) for value in reversed(values)]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            yield value
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            for operand in reversed(value.operands):
                stack.append((operand, False))


def rewrite(value: Value, replace_leaf: Callable[[Value], Value]) -> Value:
    """`value` with each leaf replaced. What was shared stays shared."""
    done: dict[Value, Value] = {}
    for node in walk(value):
        if isinstance(node, Map):
            done[node] = Map(node.function, tuple(done[each] for each in node.arguments), node.dtype)
        else:
            done[node] = replace_leaf(node)
    return done[value]


def substitute(value: Value, values: Mapping[Symbol, Index]) -> Value:
    """`value` at other positions. Variables are not moved."""

    def moved(leaf: Value) -> Value:
        if isinstance(leaf, NotNegative):
            return less(-1, leaf.index.substitute(values))
        return leaf.substitute(values) if isinstance(leaf, Load) else leaf

    return rewrite(value, moved)


def loads(*values: Value) -> list[Load]:
    return [each for each in walk(*values) if isinstance(each, Load)]


def spell(value: Value) -> str:
    """`value` as text. A part that is used more than once is written once, under a name."""
    nodes = list(walk(value))
    uses = Counter(operand for node in nodes for operand in node.operands)
    texts: dict[Value, str] = {}
    shared: list[str] = []
    for node in nodes:
        texts[node] = (
            node.spell([texts[each] for each in node.arguments]) if isinstance(node, Map) else str(node)
        )
        if isinstance(node, Map | Load) and uses[node] > 1:
            shared.append(f"t{len(shared)} = {texts[node]}")
            texts[node] = f"t{len(shared) - 1}"
    return texts[value] + (f" where {', '.join(shared)}" if shared else "")
