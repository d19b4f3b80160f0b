"""Who computes what: read from a tile program itself, and from the layouts that its lowering uses."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forklab.backends.gpu.homes import Homes
from forklab.backends.gpu.layout import Layout
from forklab.targets import Instruction, Target
from forklab.tile import Axis, Index, Program
from forklab.tile import statements as ir
from forklab.tile.index import Symbol, in_order, index
from forklab.tile.values import NotNegative

_POSITION = re.compile(r"(batch|row|column)(?:_\d+)?")  # as the work iterator names them
_MOST_VISITS = 4096


@dataclass(frozen=True)
class Visit:
    """Block (or cluster) `block` works on this tile in its turn number `turn`."""

    block: int
    turn: int
    batch: int = 0
    row: int = 0
    column: int = 0


def visits(program: Program) -> list[Visit]:
    """The first visits in the order of launch, found by running the program's index arithmetic."""
    blocks = [_visits_of(program, block) for block in range(min(program.block.high + 1, _MOST_VISITS))]
    rounds = itertools.chain.from_iterable(itertools.zip_longest(*blocks))
    return list(itertools.islice(filter(None, rounds), _MOST_VISITS))


def _visits_of(program: Program, block: int) -> Iterator[Visit]:
    known = {program.block: index(block)} | dict.fromkeys(program.ranks, index(0))
    return (Visit(block, turn, **each) for turn, each in enumerate(_positions(program.body, known)))


def _positions(body: Sequence[ir.Statement], known: dict[Symbol, Index]) -> Iterator[dict[str, int]]:
    """Of each tile that the body works on."""
    position: dict[str, int] = {}
    for statement in body:
        match statement:
            case ir.Let(symbol, value):
                known[symbol] = value.substitute(known)
                if match := _POSITION.fullmatch(symbol.name):
                    position.setdefault(match[1], known[symbol].constant)
            case ir.Loop(symbol, start, stop, step) if symbol.name in ("tile", "round"):
                for turn in range(start.substitute(known).constant, stop.substitute(known).constant, step):
                    yield from _positions(statement.body, known | {symbol: index(turn)})
                return
            case ir.When(NotNegative(margin)) if len(body) == 1:  # the last round may lack this block's tile
                if margin.substitute(known).constant >= 0:
                    yield from _positions(statement.body, known)
                return
            case ir.Team():
                yield from _positions(statement.body, known)
                return
    yield position


@dataclass(frozen=True)
class Ownership:
    """`threads[i, j]` is the first thread that holds that element of a block's tile."""

    axes: tuple[Axis, ...]
    threads: NDArray[np.int64]
    elements_each: int
    instruction: Instruction | None = None
    fragment: tuple[int, int] = (1, 1)  # what one warp gets from one instruction
    summed: Axis | None = None


def ownership(program: Program, target: Target) -> Ownership | None:
    """Of the result of a GPU program's first dot, or else of its first store. None if it has neither."""
    statements = list(ir.flatten(program.body))
    homes = Homes(program, target.lanes)
    for dot in (each for each in statements if isinstance(each, ir.Dot)):
        axes = in_order(set(dot.variable.axes))
        result = homes.of_variable(dot.variable)[0].project(axes)
        instruction = dot.tiling.instruction
        sides = dict(
            zip(dot.variable.axes, (instruction.m, instruction.n) if instruction else (1, 1), strict=True)
        )
        fragment = (sides[axes[0]], sides[axes[1]])
        return Ownership(
            axes, _owners(result, axes, program.threads), result.size, instruction, fragment, dot.axis
        )
    for store in (each for each in statements if isinstance(each, ir.Store) and each.place.axes):
        axes, home = store.place.axes, homes.of_axes(store.place.axes)
        return Ownership(axes, _owners(home, axes, program.threads), home.size)
    return None


def _owners(layout: Layout, axes: tuple[Axis, ...], threads: int) -> NDArray[np.int64]:
    firsts = [layout.coordinates(index(0), index(thread)) for thread in range(threads)]
    offsets = [layout.offsets(index(register)) for register in range(layout.size)]

    def along(axis: Axis, points: list[dict[Symbol, Index]]) -> NDArray[np.int64]:
        return np.array([point.get(axis, index(0)).constant for point in points])

    owners = np.full([axis.size for axis in axes], threads)
    places = tuple(along(axis, firsts)[:, None] + along(axis, offsets) for axis in axes)
    np.minimum.at(owners, places, np.arange(threads)[:, None])
    return owners.reshape(-1, axes[-1].size)
