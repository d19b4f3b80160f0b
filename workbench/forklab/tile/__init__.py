"""The tile IR and the language that builds it. See docs/tile.md."""

from forklab.tile.index import Axis, Index, Symbol, maximum, minimum, ravel, unravel
from forklab.tile.language import Kernel
from forklab.tile.memory import Array, Buffer
from forklab.tile.statements import Cut, Program, Tiling
from forklab.tile.values import Constant, Load, Read, Value, apply, cast, less, load, where
from forklab.tile.work import Grid, Piece, ceil_div, pieces

__all__ = [
    "Array",
    "Axis",
    "Buffer",
    "Constant",
    "Cut",
    "Grid",
    "Index",
    "Kernel",
    "Load",
    "Piece",
    "Program",
    "Read",
    "Symbol",
    "Tiling",
    "Value",
    "apply",
    "cast",
    "ceil_div",
    "less",
    "load",
    "maximum",
    "minimum",
    "pieces",
    "ravel",
    "unravel",
    "where",
]
