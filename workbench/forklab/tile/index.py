"""Integer expressions with known ranges.

An index is kept as a sum of multiples of symbols and calls, simplified as it is built. That form answers
the questions that lowering asks: is this access contiguous, is it aligned, can it leave its array?
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping

_serials = itertools.count()


class Index:
    """`constant + sum(factor * atom)`, between `low` and `high` inclusive. Division rounds down."""

    terms: dict[Index, int]
    constant: int
    low: int
    high: int
    symbols: frozenset[Symbol]
    _hash: int | None = None

    def __init__(self, terms: dict[Index, int], constant: int) -> None:
        low = high = constant
        symbols: frozenset[Symbol] = frozenset()
        for atom, factor in terms.items():
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
            symbols |= atom.symbols
        self.terms, self.constant, self.low, self.high, self.symbols = terms, constant, low, high, symbols

    @property
    def axes(self) -> tuple[Axis, ...]:
        return in_order({symbol for symbol in self.symbols if isinstance(symbol, Axis)})

    def is_multiple_of(self, step: int) -> bool:
        return self.constant % step == 0 and all(factor % step == 0 for factor in self.terms.values())

    def substitute(self, values: Mapping[Symbol, Index]) -> Index:
        if self.symbols.isdisjoint(values):
            return self
        return sum((atom.substitute(values) * f for atom, f in self.terms.items()), index(self.constant))

    def __add__(self, other: Index | int) -> Index:
        other = index(other)
        if not other.terms and self.low < self.high:  # the terms are as simple as they get
            return _simplest(self.terms, self.constant + other.constant)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return _sum(terms, self.constant + other.constant)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        if factor == 1 and self.low < self.high:
            return self
        return _sum({atom: f * factor for atom, f in self.terms.items()}, self.constant * factor)

    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: Index | int) -> Index:
        return _divide(self, index(divisor))[0]

    def __mod__(self, divisor: Index | int) -> Index:
        return _divide(self, index(divisor))[1]

    def __xor__(self, other: Index) -> Index:
        if not other.terms and not self.terms:
            return index(self.constant ^ other.constant)
        if other.high == 0 or self.high == 0:
            return self + other
        return Call("^", self, other, 0, 2 ** max(self.high, other.high).bit_length() - 1)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return not self.terms and self.constant == other
        return type(other) is Index and (self.terms, self.constant) == (other.terms, other.constant)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant) if self.terms else self.constant)
        return self._hash

    def spell(self, atom_text: Callable[[Index], str] = str) -> str:
        """The sum as text, with each atom written by `atom_text`."""
        parts = [
            (f, atom_text(atom) + (f" * {abs(f)}" if abs(f) != 1 else "")) for atom, f in self.terms.items()
        ]
        if self.constant or not parts:
            parts.append((self.constant, str(abs(self.constant))))
        parts.sort(key=lambda part: part[0] < 0)
        text = " ".join(f"{'-' if factor < 0 else '+'} {part}" for factor, part in parts)
        return text[2:] if text[0] == "+" else "-" + text[2:]

    def __repr__(self) -> str:
        return self.spell()


class Symbol(Index):
    """An integer that is known at run time and is the same for a whole tile."""

    def __init__(self, name: str, low: int, high: int) -> None:
        self.name, self.low, self.high = name, low, high
        self.serial = next(_serials)
        self.terms, self.constant, self.symbols = {self: 1}, 0, frozenset([self])

    def substitute(self, values: Mapping[Symbol, Index]) -> Index:
        return values.get(self, self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return self.serial

    def __repr__(self) -> str:
        return self.name


class Axis(Symbol):
    """A named side of a tile. As an index it stands for every position along that side.

    `threads` asks for that many threads along it wherever no dot decides the layout.
    """

    def __init__(self, name: str, size: int, threads: int | None = None) -> None:
        super().__init__(name, 0, size - 1)
        self.size, self.threads = size, threads


class Call(Index):
    """`//`, `%`, `^`, `min` or `max` of two indices. Only `min` and `max` see negative arguments."""

    _hash: int

    def __init__(self, function: str, left: Index, right: Index, low: int, high: int) -> None:
        self.function, self.left, self.right, self.low, self.high = function, left, right, low, high
        self._hash = hash((function, left, right))
        self.terms, self.constant, self.symbols = {self: 1}, 0, left.symbols | right.symbols

    def substitute(self, values: Mapping[Symbol, Index]) -> Index:
        if self.symbols.isdisjoint(values):
            return self
        return _CALLS[self.function](self.left.substitute(values), self.right.substitute(values))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Call)
            and (self.function, self.left, self.right) == (other.function, other.left, other.right)
        )

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        if self.function in ("min", "max"):
            return f"{self.function}({self.left}, {self.right})"
        left, right = (
            f"({each})" if type(each) is Index and each.terms else each for each in (self.left, self.right)
        )
        return f"({left} {self.function} {right})"


def index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else Index({}, value)


def in_order(axes: set[Axis]) -> tuple[Axis, ...]:
    """Axes in the order in which they were made."""
    return tuple(sorted(axes, key=lambda axis: axis.serial))


def minimum(left: Index | int, right: Index | int) -> Index:
    left, right = index(left), index(right)
    gap = left - right
    if gap.high <= 0 or gap.low >= 0:
        return left if gap.high <= 0 else right
    return Call("min", left, right, min(left.low, right.low), min(left.high, right.high))


def maximum(left: Index | int, right: Index | int) -> Index:
    left, right = index(left), index(right)
    gap = left - right
    if gap.high <= 0 or gap.low >= 0:
        return right if gap.high <= 0 else left
    return Call("max", left, right, max(left.low, right.low), max(left.high, right.high))


def unravel(flat: Index, shape: tuple[int, ...]) -> tuple[Index, ...]:
    """Row-major coordinates. The first is not wrapped, so a position past the end stays past the end."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(flat % size)
        flat //= size
    return (flat, *reversed(coordinates)) if shape else ()


def ravel(coordinates: tuple[Index, ...], shape: tuple[int, ...]) -> Index:
    flat = index(0)
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate
    return flat


def _sum(terms: dict[Index, int], constant: int) -> Index:
    varying = {}
    for atom, factor in terms.items():
        if atom.low == atom.high:
            constant += factor * atom.low
        elif factor:
            varying[atom] = factor
    rejoined = _rejoin_digits(varying, constant) if len(varying) > 1 else None
    return _simplest(varying, constant) if rejoined is None else rejoined


def _simplest(terms: dict[Index, int], constant: int) -> Index:
    is_atom = constant == 0 and len(terms) == 1 and 1 in terms.values()
    return next(iter(terms)) if is_atom else Index(terms, constant)


def _rejoin_digits(terms: dict[Index, int], constant: int) -> Index | None:
    """`x // c * c + x % c` is `x`, and `x // c % d * c + x % c` is `x % (c * d)`."""
    calls = [atom for atom in terms if isinstance(atom, Call) and not atom.right.terms]
    for lower, upper in itertools.permutations(calls, 2):
        base = lower.right.constant
        if lower.function != "%" or terms[upper] != terms[lower] * base or upper.symbols != lower.symbols:
            continue
        quotient = lower.left // base
        if upper == quotient:
            whole = lower.left
        elif upper.function == "%" and upper.left == quotient:
            whole = lower.left % (base * upper.right.constant)
        else:
            continue
        others = {atom: factor for atom, factor in terms.items() if atom not in (lower, upper)}
        return Index(others, constant) + whole * terms[lower]
    return None


def _split(value: Index, divisor: int) -> tuple[Index, Index]:
    """`value = whole * divisor + rest`, taking whole terms only, with `rest.low` in [0, divisor)."""
    whole = {atom: factor // divisor for atom, factor in value.terms.items() if factor % divisor == 0}
    rest = _sum({atom: factor for atom, factor in value.terms.items() if atom not in whole}, value.constant)
    carry = rest.low // divisor
    return _sum(whole, carry), rest - carry * divisor


def _divide(value: Index, by: Index) -> tuple[Index, Index]:
    if by.terms:
        return Call("//", value, by, 0, value.high // max(by.low, 1)), Call("%", value, by, 0, by.high - 1)
    divisor = by.constant
    whole, rest = _split(value, divisor)
    if rest.high < divisor:
        return whole, rest
    # Small terms that cannot carry into the large ones pass through to the remainder.
    for common in sorted({math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}, reverse=True):
        large, small = _split(rest, common)
        if small.high < common:
            quotient, remainder = _divide(large, index(divisor // common))
            return whole + quotient, remainder * common + small
    if isinstance(rest, Call) and not rest.right.terms:
        inner = rest.right.constant
        if rest.function == "%" and inner % divisor == 0:
            quotient, remainder = _divide(rest.left, by)
            return whole + quotient % (inner // divisor), remainder
        if rest.function == "//":
            return whole + rest.left // (inner * divisor), Call("%", rest, by, 0, divisor - 1)
    quotient = Call("//", rest, by, rest.low // divisor, rest.high // divisor)
    return whole + quotient, Call("%", rest, by, 0, divisor - 1)


_CALLS: dict[str, Callable[[Index, Index], Index]] = {
    "//": Index.__floordiv__,
    "%": Index.__mod__,
    "^": Index.__xor__,
    "min": minimum,
    "max": maximum,
}
