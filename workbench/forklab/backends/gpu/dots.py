"""Scheduling a dot: on plain threads, on warp-level instructions, or on asynchronous warp groups."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from forklab.backends.gpu import homes
from forklab.backends.gpu.layout import Layout, blocked
from forklab.backends.gpu.registers import materialise, resolve, write
from forklab.backends.gpu.scheduled import Compute, Keep, MatrixDot, Registers, SharedOperand, Unrolled
from forklab.backends.gpu.shared import SharedTile
from forklab.backends.gpu.state import Flight, State
from forklab.errors import ScheduleError
from forklab.targets import Instruction
from forklab.tile import Axis, Constant, Index, Load, Symbol, Value, load
from forklab.tile.access import VECTOR_BITS
from forklab.tile.index import index
from forklab.tile.statements import Dot, stages
from forklab.tile.values import Map, loads, substitute, walk

OPERAND_WORDS = 64  # staged operands that need more registers than this are read a slice at a time


def schedule_dot(state: State, dot: Dot, target: Registers) -> None:
    instruction, tiling = dot.tiling.instruction, dot.tiling
    workers = tiling.rows * tiling.columns * tiling.depth * (state.target.lanes if instruction else 1)
    if workers != state.program.threads:
        raise ScheduleError(f"a dot on {tiling} does not use the kernel's {state.program.threads} threads")
    if instruction and instruction not in state.target.instructions:
        raise ScheduleError(f"{state.target} has no {instruction}")
    if instruction and instruction.warps > 1:
        _on_warp_groups(state, dot, target, instruction)
        return
    if dot.fresh:
        state.emit(Compute(target, Constant(0, target.dtype), target.layout))
    if instruction:
        _on_warps(state, dot, target, instruction)
        return
    with _sliced(state, dot, 1) as (a, b, steps):
        product = homes.product_layout(dot, steps, homes.is_turned(dot, state.program))
        state.emit(Compute(target, resolve(state, a * b, product), product, "add"))


def _on_warps(state: State, dot: Dot, target: Registers, instruction: Instruction) -> None:
    rows, columns, _ = homes.fragment_counts(dot, instruction)
    with _sliced(state, dot, instruction.k) as (a, b, steps):
        a_layout, b_layout, _ = homes.matrix_layouts(dot, instruction, steps, stages(state.program.body))
        b_registers = materialise(state, "b_fragments", b, b_layout)
        a_registers = materialise(state, "a_fragments", a, a_layout)
        state.emit(
            MatrixDot(
                target, a_registers, b_registers, instruction, rows, columns, steps, dot.tiling.registers
            )
        )


@contextmanager
def _sliced(state: State, dot: Dot, step_size: int) -> Iterator[tuple[Value, Value, int]]:
    """The operands and a worker's steps for one slice of the sum, inside a loop over the slices."""
    steps = homes.share_of(dot.axis, dot.tiling.depth * step_size)
    if steps % dot.tiling.registers:
        raise ScheduleError(f"{dot.tiling.registers} running sums do not divide a worker's {steps} steps")
    operands = loads(dot.a, dot.b)
    layouts = homes.dot_layouts(dot, state.program)
    words = (layouts[0].size * dot.a.dtype.bits + layouts[1].size * dot.b.dtype.bits) // 32
    narrow = homes.has_narrow_loads(dot) and step_size > 1
    slices = 1
    if any(each in state.scope.staged for each in operands) and not homes.reads_variables(dot) and not narrow:
        most = OPERAND_WORDS // (4 if homes.is_turned(dot, state.program) else 1)
        while words > most * slices and steps % (2 * slices * dot.tiling.registers) == 0:
            slices *= 2
    if slices == 1:
        yield dot.a, dot.b, steps
        return
    number, size = Symbol("slice", 0, slices - 1), dot.axis.size // slices
    moved: dict[Symbol, Index] = {dot.axis: number * size + (dot.axis if size > 1 else 0)}
    with state.nested(lambda body: Unrolled(number, body)):
        staged = state.scope.staged
        state.scope.staged = {
            source.substitute(moved): copy.substitute(moved) for source, copy in staged.items()
        }
        yield substitute(dot.a, moved), substitute(dot.b, moved), steps // slices


def _on_warp_groups(state: State, dot: Dot, target: Registers, instruction: Instruction) -> None:
    rows, columns, steps = homes.fragment_counts(dot, instruction)
    if dot.tiling.rows % instruction.warps or dot.tiling.depth > 1 or columns * instruction.n > 256:
        raise ScheduleError(
            f"{instruction.name} needs warps in stacks of 4, no coop, and 256 columns a warp at most"
        )
    a_layout, b_layout, _ = homes.matrix_layouts(dot, instruction, steps, staged=True)
    row_axis, column_axis = dot.variable.axes
    first_thread = state.warp // instruction.warps * instruction.warps * state.target.lanes

    def first_row(layout: Layout, axis: Axis) -> Index:
        return layout.coordinates(index(0), first_thread)[axis]

    b_row = first_row(b_layout, column_axis)
    b = _in_place(state, dot.b, column_axis, dot.axis, b_row, columns * instruction.n)
    b = b or _through_shared(state, dot.b, column_axis, dot.axis, b_row)
    a_row = first_row(a_layout, row_axis)
    a = _in_place(state, dot.a, row_axis, dot.axis, a_row, 64) or _in_registers(state, dot.a, a_layout)
    state.emit(MatrixDot(target, a, b, instruction, rows, columns, steps, dot.tiling.registers, dot.fresh))
    operands = tuple(each if isinstance(each, Registers) else each.tile.buffer for each in (a, b))
    state.flights.append(Flight(target, operands))


def _in_registers(state: State, value: Value, wanted: Layout) -> Registers:
    """A map's inputs are fetched while the last turn's dots still run; only its result waits for them."""
    if isinstance(value, Map):
        value = resolve(state, value, wanted)
    _catch_up(state, *(each for each in walk(value) if isinstance(each, Registers)))
    return materialise(state, "a_fragments", value, wanted)


def _catch_up(state: State, *inputs: Registers) -> None:
    """Wait for the last turn's dots, which may still be reading what is about to be overwritten."""
    if state.before_computed_dot:
        state.statements += [*state.before_computed_dot, *map(Keep, inputs)]
        state.before_computed_dot = []


def _in_place(
    state: State, value: Value, side: Axis, summed: Axis, row: Index, extent: int
) -> SharedOperand | None:
    """A staged operand that needs no map, in a form that the tensor cores can read."""
    copy = state.scope.staged.get(value) if isinstance(value, Load) and not value.fill else None
    if copy is None or not isinstance(copy.array, SharedTile) or not copy.array.swizzle_bytes:
        return None
    slot, *order = copy.indices
    if order[1:] == [summed] and not (order[0] - side).terms:
        return SharedOperand(copy.array, slot, row + order[0] - side, transposed=False)
    if order == [summed, side] and value.dtype.bits == 16 and extent % copy.array.panel == 0:
        return SharedOperand(copy.array, slot, row, transposed=True)
    return None


def _through_shared(state: State, value: Value, side: Axis, summed: Axis, row: Index) -> SharedOperand:
    _catch_up(state)
    tile = state.scratch("b_mapped", value.dtype, (1, side.size, summed.size))
    place = load(tile, 0, side, summed)
    run = math.gcd(VECTOR_BITS // value.dtype.bits, summed.size)
    over = state.homes.known((side, summed)) or blocked(
        (side, summed), run, state.program.threads, hinted=False
    )
    write(state, place, value, over)
    state.call("fence_async_proxy")
    state.barrier()
    return SharedOperand(tile, index(0), row, transposed=False)
