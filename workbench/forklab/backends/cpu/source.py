"""A tile program as Python source: one function that runs one block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from forklab.backends.code import Launch, Source
from forklab.backends.cpu import sweeps
from forklab.backends.cpu.dots import write_dot
from forklab.backends.cpu.frame import Frame
from forklab.backends.cpu.nest import Nest, indented
from forklab.dtypes import u4
from forklab.errors import TileError
from forklab.tile import Constant, Program, Read, Value
from forklab.tile import statements as ir
from forklab.tile.values import Variable

IMPORT = "from forklab.backends.cpu.dialect import *"


def write_source(program: Program) -> Source:
    frame = Frame()
    name, block = frame.fresh(program.name), frame.name(program.block, "block")
    pointers = [
        f"{frame.name(buffer, buffer.name)} = pointer(word(arguments, {position}), {buffer.dtype})"
        for position, buffer in enumerate(program.buffers)
    ]
    for statement in ir.flatten(program.body):
        if isinstance(statement, ir.Dot):
            frame.place(statement.variable)
    body = list(_body(frame, program.body, packed=False))
    tiles = [
        f"{frame.name(tile, tile.name)} = pointer(local + {offset}, {tile.dtype})  # {tile.size} elements"
        for tile, offset in frame.offsets.items()
    ]
    head = [
        f"# {program.blocks} blocks, shared among the cores. Each has {frame.local_bytes} bytes at `local`.",
        *(IMPORT, "", ""),
        f"def {name}(arguments, local, {block}):",
    ]
    text = "\n".join([*head, *indented([*pointers, *tiles, *body]), ""])
    return Source(
        name, "python", text, program.buffers, Launch(program.blocks, shared_bytes=frame.local_bytes)
    )


def _body(frame: Frame, statements: Iterable[ir.Statement], packed: bool) -> Iterator[str]:
    for statement in statements:
        match statement:
            case ir.Prefetch():
                packed = True
            case ir.Dot(variable):
                yield f"# {variable} {'=' if statement.fresh else '+='} dot over {statement.axis}"
                yield from write_dot(frame, statement, packed)
            case ir.Assign(variable, value):
                yield from _assign(frame, variable, value)
            case ir.Scale(variable, factor):
                yield from _assign(frame, variable, Read(variable) * factor)
            case ir.Fold(variable, function, value, axis):
                yield f"# {variable} {function}= over {axis}"
                yield from sweeps.fold(frame, frame.place(variable), function, frame.resolve(value), axis)
            case ir.Store(place, value, atomic):
                single = "atomic_add" if atomic else "store_nibble" if place.dtype == u4 else ""
                yield from sweeps.write(frame, place, frame.resolve(value), single)
            case _:
                yield from _control(frame, statement, packed)


def _assign(frame: Frame, variable: Variable, value: Value) -> list[str]:
    value = frame.resolve(value)
    fastest, _ = sweeps.choose_vector(variable.axes, [value])
    return sweeps.write(frame, frame.place(variable, fastest), value)


def _control(frame: Frame, statement: ir.Statement, packed: bool) -> list[str]:
    nest = Nest(frame)
    match statement:
        case ir.Let(symbol, position):
            line = f"{frame.name(symbol, symbol.name)} = {nest.position(position).code}"
            return [*nest.lines, line]
        case ir.Loop(symbol, start, stop, step):
            limits = nest.call("range", nest.position(start), nest.position(stop), *[step] * (step > 1))
            nest.lines.append(f"for {frame.name(symbol, symbol.name)} in {limits.code}:")
        case ir.When(condition):
            test = nest.value(frame.resolve(condition), {})
            nest.lines.append(f"if {test.code}:")
        case ir.LastArrival(counter, amount, total):
            added = nest.bind("amount", nest.position(amount))
            nest.store(counter, {}, added, "atomic_add")
            nest.lines[-1] = f"if i64({nest.lines[-1]}) + {added.code} == {total}:"
            nest.lines.extend(indented(sweeps.write(frame, counter, Constant(0, counter.dtype))))
        case _:
            raise TileError(f"the CPU has no clusters, so it cannot run: {statement}")
    return [*nest.lines, *indented(_body(frame, statement.body, packed))]
