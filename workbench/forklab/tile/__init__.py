"""The tile IR and the language that builds it. See docs/tile.md."""

from forklab.tile.index import Axis, Index, Symbol, maximum, minimum, ravel, unravel
from forklab.tile.language import Kernel
from forklab.tile.memory import Array, Buffer
from forklab.tile.statements import Cut, Program, Tiling
from forklab.tile.values import Constant, Load, Read, Value, apply, cast, combined, less, load, where
from forklab.tile.work import Grid, Piece, ceil_div, one_tile, pieces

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
    "combined",
    "less",
    "load",
    "maximum",
    "minimum",
    "one_tile",
    "pieces",
    "ravel",
    "unravel",
    "where",
]
