"""An epilogue's loads, such as a bias, are issued ahead of the sum if there are registers to hold them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from forklab.backends.gpu.budgets import register_budgets
from forklab.backends.gpu.scheduled import Declare, Move, Registers, Role
from forklab.targets import Target
from forklab.tile import Buffer, Program, ceil_div
from forklab.tile import statements as ir
from forklab.tile.values import loads

OTHER_REGISTERS = 40  # of a thread: addresses, counters and what is on its way
MOST_HOISTED = 32


def hoisted(body: Sequence[ir.Statement], program: Program, target: Target) -> tuple[ir.Statement, ...]:
    sums = [each for each in ir.flatten(program.body) if isinstance(each, ir.Dot | ir.Fold)]
    if not sums or target.backend != "cuda":  # on AMD chips registers are too scarce
        return tuple(body)
    summed = {each.array.buffer for statement in sums for each in loads(*statement.values)}
    ready = ("input",) if program.dependent else ("input", "produced")
    late = {each for each in program.buffers if each.role in ready and each not in summed}
    return _hoisted(body, late, _tiers(program, target))


def _hoisted(body: Sequence[ir.Statement], late: set[Buffer], tiers: list[int]) -> tuple[ir.Statement, ...]:
    result: list[ir.Statement] = []
    taken = 0
    for statement in body:
        if isinstance(statement, Role | ir.When | ir.Loop):
            statement = replace(statement, body=_hoisted(statement.body, late, tiers))
        result.append(statement)
        if isinstance(statement, Move) and statement.place.array.buffer in late:
            start = result.index(Declare(statement.registers))
            before, fetch = result[:start], result[start:]
            if taken + _words(statement.registers) <= _room(before, tiers):
                taken += _words(statement.registers)
                at = _earliest(before, statement)
                result = before[:at] + fetch + before[at:]
    return tuple(result)


def _earliest(before: Sequence[ir.Statement], fetch: Move) -> int:
    """Where work on tiles begins, or later if the address is not known by then."""
    needed = fetch.place.address.symbols.union(*(each.symbols for each in fetch.place.guards))
    named = (at + 1 for at, each in enumerate(before) if isinstance(each, ir.Let) and each.symbol in needed)
    begins = next((at for at, each in enumerate(before) if isinstance(each, Declare)), len(before))
    return max([begins, *named])


def _tiers(program: Program, target: Target) -> list[int]:
    """A thread's registers, for each number of blocks that may have to share a multiprocessor."""
    threads = program.computing_threads
    most = min(ceil_div(program.blocks, target.units), target.threads_per_unit // threads)
    counts = range(program.blocks_per_unit, max(most, program.blocks_per_unit) + 1)
    return [register_budgets(threads, program.producers, each, True, target)[1] for each in counts]


def _room(before: Sequence[ir.Statement], tiers: list[int]) -> int:
    """How many more registers a thread can hold, with no spill and no fewer blocks at a time."""
    sizes = sorted(_words(each.registers) for each in ir.every(Declare, before))
    held = sum(sizes[-2:]) + OTHER_REGISTERS
    return min(min((each for each in tiers if each >= held), default=held) - held, MOST_HOISTED)


def _words(registers: Registers) -> int:
    return registers.words * max(registers.dtype.bits // 32, 1)
