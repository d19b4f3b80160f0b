"""The operators, and the custom types that set many of their parameters at once."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType, SimpleNamespace
from typing import Any

from forklab.errors import OperatorError
from forklab.graph import Tensor
from forklab.knobs import Knob
from forklab.knobs.knob import suggestion

# Gives the parameters, by name or enum, that a value of a custom type stands for.
Converter = Callable[[Any], Mapping[Any, Any]]


@dataclass(frozen=True)
class Operator:
    """A graph with named parameters. `build` gets them as attributes, and returns the result."""

    name: str
    parameters: Sequence[Knob]
    build: Callable[[SimpleNamespace], Tensor]
    cases: Sequence[str] = ()  # tried in this order, before the engines of any other case
    engines: Sequence[str] = ()  # tried in this order within a case, before the others by score

    @cached_property
    def attributes(self) -> Any:
        """The parameters as an enum: `attributes.HEAD_SIZE`."""
        return enum.Enum(self.name, {each.name.upper(): each.name for each in self.parameters})


_operators: dict[str, Operator] = {}
_types: dict[type, Converter] = {}


def plain_name(name: object) -> str:
    """A name without the prefix that AMDMLSS gives its macros."""
    return str(name).strip().upper().removeprefix("MLSS_")


def operators() -> tuple[Operator, ...]:
    return tuple(_operators.values())


def operator(name: str) -> Operator:
    if plain_name(name) not in _operators:
        raise OperatorError(f"unknown operator {name!r}; {suggestion(plain_name(name), _operators)}")
    return _operators[plain_name(name)]


def register_operator(new: Operator) -> Operator:
    """Adds an operator, or replaces the one of its name. Contexts that exist keep what they had."""
    if not isinstance(new, Operator) or not all(isinstance(each, Knob) for each in new.parameters):
        raise OperatorError("register_operator takes an Operator whose parameters are Knobs")
    if len({each.name.upper() for each in new.parameters}) < len(new.parameters):
        raise OperatorError(f"two parameters of {new.name} have the same name")
    _operators[plain_name(new.name)] = new
    return new


def unregister_operator(name: str) -> None:
    del _operators[plain_name(operator(name).name)]


def register_type(kind: type, converter: Converter) -> None:
    """Lets `Operation.apply` take values of `kind`."""
    if not isinstance(kind, type) or not callable(converter):
        raise OperatorError("register_type takes a class, and a function from its values to parameters")
    _types[kind] = converter


def unregister_type(kind: type) -> None:
    converter_of(kind)
    del _types[kind]


def custom_types() -> Mapping[type, Converter]:
    return MappingProxyType(_types)


def converter_of(kind: type) -> Converter:
    if kind not in _types:
        raise OperatorError(f"{getattr(kind, '__name__', kind)} is not a registered type; see register_type")
    return _types[kind]
