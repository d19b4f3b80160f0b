"""Writes one nest of loops, and the formulas inside it, a vector at a time.

A formula is evaluated at a *point*: an index for each of its axes. One of those indices may hold the symbol
`lane`, which stands for all of a vector's lanes. Each part is computed in the outermost loop where it can be.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from forklab.backends.cpu.frame import Frame
from forklab.dtypes import DType, arithmetic_type, u4
from forklab.tile import Axis, Constant, Index, Load, Symbol, Value
from forklab.tile.index import Call, index
from forklab.tile.values import Map, NotNegative, walk

Point = Mapping[Symbol, Index]
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_OPERATORS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_RENAMED = {"max": "maximum", "min": "minimum", "abs": "absolute", "pow": "power", "neg": "-", "not": "~"}
_RENAMED |= {"//": "quotient", "%": "remainder"}
_LONGEST_INLINE = 48  # characters


@dataclass(frozen=True)
class Text:
    """An expression, and the number of the nest's loops that must be open to compute it."""

    code: str
    depth: int = 0


@dataclass
class _Scope:
    symbol: Symbol | None
    lines: list[str] = field(default_factory=list)
    known: dict[str, str] = field(default_factory=dict)  # the names of the expressions computed here


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]


def split_by_lane(position: Index, lane: Axis) -> tuple[Index, Index]:
    """The part that all lanes share, and the rest."""
    varying = {atom: factor for atom, factor in position.terms.items() if lane in atom.symbols}
    return position - Index(varying, 0), Index(varying, 0) + 0


def is_consecutive(place: Load, address: Index, lane: Axis) -> bool:
    first, steps = split_by_lane(address, lane)
    return steps == 0 or (steps is lane and (place.dtype != u4 or first.is_multiple_of(2)))


def _reach(position: Index) -> int:
    inner = [
        _reach(side) for atom in position.terms if isinstance(atom, Call) for side in (atom.left, atom.right)
    ]
    return max(-position.low, position.high, *inner)


def _hint(value: Value) -> str:
    return f"{value.array.buffer.name}_value" if isinstance(value, Load) else "t"


def constant(number: float, dtype: DType) -> str:
    is_whole = 0 < abs(number) < 2**31 and number % 1 == 0  # zero stays a float, to keep its sign
    return f"{dtype}({int(number) if is_whole else float(number)})"


class Nest:
    def __init__(self, frame: Frame, lanes: int = 1) -> None:
        self.frame, self.lane = frame, Axis("lane", lanes)
        self._scopes = [_Scope(None)]

    @property
    def lines(self) -> list[str]:
        """Those of the innermost open loop."""
        return self._scopes[-1].lines

    @contextmanager
    def loop(self, name: str, count: int) -> Iterator[Index]:
        if count == 1:
            yield index(0)
            return
        symbol = Symbol(name, 0, count - 1)
        self._scopes.append(_Scope(symbol))
        yield symbol
        body = self._scopes.pop().lines
        self.lines.extend([f"for {self.frame.name(symbol, name)} in range({count}):", *indented(body)])

    def bind(self, hint: str, text: Text) -> Text:
        """Give an expression a name, in the outermost loop that can compute it."""
        if text.code.isidentifier():
            return text
        scope = self._scopes[text.depth]
        if text.code not in scope.known:
            scope.known[text.code] = self.frame.fresh(hint)
            scope.lines.append(f"{scope.known[text.code]} = {text.code}")
        return Text(scope.known[text.code], text.depth)

    def call(self, function: str, *arguments: Text | str | int) -> Text:
        texts = [each if isinstance(each, Text) else Text(str(each)) for each in arguments]
        return Text(
            f"{function}({', '.join(each.code for each in texts)})", max(each.depth for each in texts)
        )

    def position(self, position: Index, width: str = "") -> Text:
        """An index: a scalar, or if it varies by lane a vector, of 32 bits where its range allows."""
        width = width or ("i32" if _reach(position) < 2**31 else "i64")

        def atom_text(atom: Index) -> str:
            if atom is self.lane:
                return self.bind("lane", self.call("ramp", self.lane.size, width)).code
            if isinstance(atom, Symbol):
                return self.frame.name(atom, atom.name)
            assert isinstance(atom, Call)
            left, right = (self.position(side, width) for side in (atom.left, atom.right))
            if atom.function == "^":
                return f"(({left.code}) ^ ({right.code}))"
            return self.bind("at", self.call(_RENAMED[atom.function], left, right)).code

        depths = (depth for depth, scope in enumerate(self._scopes) if scope.symbol in position.symbols)
        return Text(position.spell(atom_text), max(depths, default=0))

    def value(self, value: Value, point: Point) -> Text:
        nodes = list(walk(value))
        uses = Counter(operand for node in nodes for operand in node.operands)
        texts: dict[Value, Text] = {}
        for node in nodes:
            if isinstance(node, Map):
                text = self._map(node, [texts[each] for each in node.arguments])
            elif isinstance(node, Load):
                text = self.load(node, point)
            elif isinstance(node, NotNegative):
                margin = self.position(node.index.substitute(point))
                text = Text(f"({margin.code} >= 0)", margin.depth)
            else:
                assert isinstance(node, Constant)
                text = Text(constant(node.number, node.dtype))
            shared = uses[node] > 1 and not isinstance(node, Constant)
            texts[node] = self.bind(_hint(node), text) if shared or len(text.code) > _LONGEST_INLINE else text
        return texts[value]

    def _map(self, node: Map, arguments: list[Text]) -> Text:
        depth = max(each.depth for each in arguments)
        arguments = [
            self.bind(_hint(operand), text)
            if text.depth < depth and not isinstance(operand, Constant)
            else text
            for operand, text in zip(node.arguments, arguments, strict=True)
        ]
        if node.function in _OPERATORS:
            return Text(f"({arguments[0].code} {_OPERATORS[node.function]} {arguments[1].code})", depth)
        if node.function != "cast":
            return self.call(_RENAMED.get(node.function, node.function), *arguments)
        exact = node.dtype == arithmetic_type(node.arguments[0].dtype)
        return arguments[0] if exact else self.call(node.dtype.name, *arguments)

    def _access(self, place: Load, point: Point) -> tuple[str, Text, Text | int, list[Text]]:
        """A place's pointer, its offset, a count of consecutive lanes or each one's step, and any guard."""
        buffer, address = place.array.buffer, place.address.substitute(point)
        first, steps = split_by_lane(address, self.lane)
        consecutive = is_consecutive(place, address, self.lane)
        # A vector may run past the end of its axis, where the ranges that spared a guard no longer hold.
        limits = (*place.guards, *(axis.high - axis for axis in place.axes))
        margins = dict.fromkeys(each for limit in limits if (each := limit.substitute(point)).low < 0)
        if steps == 0 and any(self.lane in margin.symbols for margin in margins):
            consecutive = False
        lanes = self.lane.size if self.lane in steps.symbols or not consecutive else 1
        tests: list[Text | int] = []
        for margin in margins:
            shared, varying = split_by_lane(margin, self.lane)
            linear = varying.terms.keys() <= {self.lane}
            tests += [self.position(shared if linear else margin), varying.terms.get(self.lane, 0) * linear]
        guard = [self.bind("guard", self.call("inside", lanes, *tests))] if tests else []
        pointer = self.frame.name(buffer, buffer.name)
        if consecutive:
            return pointer, self.position(first), lanes, guard
        spread = self.position(steps) if steps != 0 else Text(f"ramp({lanes}, i32) * 0")
        return pointer, self.position(first), self.bind("steps", spread), guard

    def load(self, place: Load, point: Point) -> Text:
        """Unlike `value`, this never moves out of a loop, so it sees what the loop has stored."""
        outside = constant(place.fill, arithmetic_type(place.dtype))
        if place.array.buffer.size == 0:
            return Text(outside)
        pointer, offset, lanes, guard = self._access(place, point)
        fill = [outside] if guard and place.fill else []
        return self.call(
            "load" if isinstance(lanes, int) else "gather", pointer, offset, lanes, *guard, *fill
        )

    def store(self, place: Load, point: Point, value: Text, function: str = "") -> None:
        """`function` names one that writes a single element, in place of the plain store."""
        pointer, offset, lanes, guard = self._access(place, point)
        shape = [] if function else [lanes]
        function = function or ("store" if isinstance(lanes, int) else "scatter")
        self.lines.append(self.call(function, pointer, offset, *shape, value, *guard).code)

    def prefetch(self, place: Load, point: Point) -> None:
        buffer, offset = place.array.buffer, self.position(place.address.substitute(point))
        self.lines.append(self.call("prefetch", self.frame.name(buffer, buffer.name), offset).code)
