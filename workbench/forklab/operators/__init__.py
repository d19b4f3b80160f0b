"""Binaries for a chip from an operator's name and parameters: a thin layer over graphs and engines."""

from forklab.operators import builtin
from forklab.operators.context import Caps, Context, EngineCaps, Operation
from forklab.operators.registry import (
    Operator,
    custom_types,
    operator,
    operators,
    register_operator,
    register_type,
    unregister_operator,
    unregister_type,
)

__all__ = [
    "Caps",
    "Context",
    "EngineCaps",
    "Operation",
    "Operator",
    "custom_types",
    "operator",
    "operators",
    "register_operator",
    "register_type",
    "unregister_operator",
    "unregister_type",
]

for _each in builtin.OPERATORS:
    register_operator(_each)
