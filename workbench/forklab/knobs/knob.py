"""The one knob type: named, typed, constrained and described."""

from __future__ import annotations

import difflib
import math
import numbers
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from forklab.errors import KnobError

KnobValue = int | float | str
Choices = Mapping[str, Any]  # decided knobs only, by key: "TILE", "TILE@dd", "demo.block"

_TYPE_NAMES = {int: "an int", float: "a float", str: "a string"}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z0-9_]+)*")
_LARGEST_FLOAT: Any = sys.float_info.max  # NaN and infinity are no values
_INT64 = range(-(2**63), 2**63)


class Written(str):
    """A value from a variable or a command. Its knob says whether it is a number."""


@dataclass(frozen=True)
class Knob:
    """A tuning dimension. Its default gives its type. `values`, if any, override every other constraint."""

    name: str
    default: KnobValue
    description: str = ""
    _: KW_ONLY
    values: tuple[KnobValue, ...] = ()
    minimum: int | float | None = None  # bounds are inclusive
    maximum: int | float | None = None
    step: int = 1  # counted from the minimum
    max_length: int | None = None
    deprecated: bool = False
    # A schedule knob's constraint: `str(grammar(text))` is the one spelling of a value.
    grammar: Callable[[str], object] | None = field(default=None, repr=False)
    syntax: str = field(default="", repr=False)
    steps: tuple[str, ...] = field(default=(), repr=False)  # its suffixes: TILE@dd
    gate: bool = False  # trades precision, so only a pin moves it from its default
    # For a knob that can change which kernels exist: what a value does to them, '' for nothing.
    structure: Callable[[Any], str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise KnobError(f"{self.name!r} is not a knob name: write words joined by dots, as demo.block")
        if type(self.default) not in _TYPE_NAMES:
            raise KnobError(f"the default of {self.name} must be an int, a float or a string")
        if self.step < 1 or (self.step > 1 and (self.minimum is None or self.type is not int)):
            raise KnobError(f"the step of {self.name} must be at least 1, and counts from an int's minimum")
        if self.type is str and (self.minimum, self.maximum) != (None, None):
            raise KnobError(f"{self.name} is a string, so it can have no minimum or maximum")
        if not isinstance(self.values, Iterable):
            raise KnobError(f"the values of {self.name} must be a tuple, not {self.values!r}")
        object.__setattr__(self, "values", tuple(self._typed(value) for value in self.values))
        self.check(self.default)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def type(self) -> type:
        return type(self.default)

    @property
    def constraint(self) -> str:
        """What a value must be, in words."""
        if self.values:
            return "one of " + ", ".join(repr(value) for value in self.values)
        words = [
            self.syntax or _TYPE_NAMES[self.type],
            "" if self.minimum is None else f"from {self.minimum}",
            "" if self.maximum is None else f"up to {self.maximum}",
            "" if self.step == 1 else f"in steps of {self.step}",
            "" if self.max_length is None else f"of at most {self.max_length} characters",
        ]
        return " ".join(word for word in words if word)

    def check(self, value: object) -> KnobValue:
        """The canonical form of a value, or a `KnobError`."""
        if isinstance(value, Written):
            return self.parse(value)
        typed = self._typed(value)
        if not self._allows(typed):
            raise KnobError(f"{self.name} must be {self.constraint}, not {typed!r}")
        return str(self.grammar(typed)) if self.grammar and isinstance(typed, str) else typed

    def parse(self, text: str) -> KnobValue:
        """`check` for a value that was typed in a variable, a command or a text box."""
        try:
            value = self.type(text)
        except ValueError:
            raise KnobError(f"{self.name} must be {self.constraint}, not {text!r}") from None
        return self.check(value)

    def offered(self) -> Iterable[KnobValue]:
        """The default, then the other valid values, or every step of a short range."""
        others: Iterable[KnobValue] = self.values
        if not others and self.type is int and self.minimum is not None and self.maximum is not None:
            stride = self.step * max(1, math.ceil((self.maximum - self.minimum) / self.step / 16))
            others = range(int(self.minimum), int(self.maximum) + 1, stride)
        return dict.fromkeys([self.default, *(() if self.gate else others)])

    def _typed(self, value: object) -> KnobValue:
        if self.type is str and isinstance(value, str):
            return value
        if self.type is int and isinstance(value, numbers.Integral) and int(value) in _INT64:
            return int(value)
        if self.type is float and isinstance(value, numbers.Real) and abs(value) <= _LARGEST_FLOAT:
            return float(value)
        raise KnobError(f"{self.name} takes {_TYPE_NAMES[self.type]}, not {value!r}")

    def _allows(self, value: KnobValue) -> bool:
        if self.values:
            return value in self.values
        if isinstance(value, str):
            return self.max_length is None or len(value) <= self.max_length
        if self.minimum is not None and value < self.minimum:
            return False
        if self.maximum is not None and value > self.maximum:
            return False
        return isinstance(value, float) or (value - (self.minimum or 0)) % self.step == 0


def family(key: str) -> str:
    """The knob that a key belongs to: `TILE` for `TILE@dd`."""
    return key.partition("@")[0]


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, else all of them."""
    by_lower = {name.lower(): name for name in known}
    close = [name for name in by_lower if name.endswith("." + word.lower())]
    close += difflib.get_close_matches(word.lower()[:100], by_lower, n=1)
    if close:
        return f"did you mean {by_lower[close[0]]}?"
    return "there are: " + ", ".join(list(by_lower.values())[:30])
