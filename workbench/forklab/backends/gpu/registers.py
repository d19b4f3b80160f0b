"""Bringing values into registers, in a wanted layout, and writing registers to memory."""

from __future__ import annotations

import math
from functools import reduce

from forklab.backends.gpu.layout import Layout, Mode, layout
from forklab.backends.gpu.scheduled import Compute, Move, Registers, Shuffle
from forklab.backends.gpu.state import State
from forklab.errors import ScheduleError
from forklab.tile import Axis, Constant, Index, Load, Read, Value, combined, less, load, where
from forklab.tile.access import contiguous_axis, repeats, vector_width
from forklab.tile.language import IDENTITIES
from forklab.tile.values import Variable, loads, rewrite


def resolve(state: State, value: Value, over: Layout) -> Value:
    """`value` with every load and variable replaced by registers that can be read in layout `over`."""
    # All loads are issued before any is used, and the graph's inputs before any wait for another kernel.
    in_order = sorted(loads(value), key=lambda each: each.array.buffer.role != "input")
    fetches = {each: _fetch(state, each, over) for each in in_order}

    def resolved(leaf: Value) -> Value:
        if isinstance(leaf, Read):
            return _read(state, leaf.variable, over)
        if not isinstance(leaf, Load):
            return leaf
        fetched = fetches[leaf]
        if not leaf.fill or not leaf.guards or fetched in state.prefilled:
            return fetched
        inside = reduce(Value.__and__, (less(-1, guard) for guard in leaf.guards))
        return where(inside, fetched, leaf.fill)

    return rewrite(value, resolved)


def materialise(state: State, stem: str, value: Value, wanted: Layout) -> Registers:
    """`value` in exactly the layout `wanted`."""
    value = resolve(state, value, wanted)
    if isinstance(value, Registers) and value.layout == wanted:
        return value
    registers = state.registers(stem, value.dtype, wanted)
    state.emit(Compute(registers, value, wanted))
    return registers


def write(state: State, place: Load, value: Value, over: Layout, verb: str = "store") -> None:
    """Compute `value` in layout `over` and put it at `place`."""
    wanted, width, matrices = plan_move(state, place, over, verb)
    if width * place.dtype.bits < 8:
        raise ScheduleError("4-bit elements can only be stored in whole bytes")
    registers = materialise(state, f"{place.array}_out", value, wanted)
    state.touch(place)
    if place.array.buffer.role == "zeroed" and verb == "store":
        state.barrier()  # threads that hold copies of an element must all have read it
    state.emit(Move(verb, registers, place, wanted, width, matrices))


def plan_move(state: State, place: Load, over: Layout, verb: str) -> tuple[Layout, int, str]:
    """The order of registers, the vector width and the use of matrix moves that suit `place`."""
    if not place.axes:
        return over, 1, ""
    inner = contiguous_axis(place)
    widest = vector_width(place, inner)
    has_matrix_moves = state.target.backend == "cuda" and (verb == "load" or state.target.largest_cluster > 1)
    if (
        has_matrix_moves
        and verb != "send"
        and place.array.buffer.role == "shared"
        and widest * place.dtype.bits == 128
    ):
        matrices = _as_matrices(over, inner, place.dtype.bits)
        if matrices:
            return over, 32 // place.dtype.bits, matrices
    reordered = over.leading(inner)
    width = math.gcd(reordered.run(inner), widest)
    return over if width == math.gcd(over.run(inner), widest) else reordered, width, ""


def _as_matrices(over: Layout, inner: Axis, bits: int) -> str:
    """Whether each word of `over` is an 8x8 matrix as ldmatrix deals it out: 4 lanes a row, 8 rows."""
    lanes, packed = over.lanes_and_warps(32)[0], 32 // bits
    if len(lanes) != 2 or not packed or lanes[0].axis is None or lanes[1].axis is None:
        return ""
    across, down = lanes
    if (across.size, across.stride, down.stride) != (4, packed, 1) or over.run(lanes[0].axis) != packed:
        return ""
    if across.axis is inner:
        return "plain"
    return "transposed" if down.axis is inner and bits == 16 else ""


def _fetch(state: State, source: Load, over: Layout) -> Registers:
    place = state.scope.staged.get(source, source)
    if place.array in state.mailboxes:
        tile, arrived = state.mailboxes[place.array]
        place = Load(tile, place.indices)
        if not any(known.array is tile for known, _ in state.scope.fetched):
            state.call("barrier_wait", arrived, 0, note=f"receive {tile}")
    wanted, width, matrices = plan_move(
        state, place, _without_repeats(place, over.project(place.axes)), "load"
    )
    if (place, wanted) not in state.scope.fetched:
        state.touch(place)
        registers = state.registers(f"{source.array}_regs", place.dtype, wanted)
        if place.fill and place.guards and place.dtype.bits >= 16 and width * place.dtype.bits >= 32:
            state.emit(Compute(registers, Constant(place.fill, place.dtype), wanted))
            state.prefilled.add(registers)
        state.emit(Move("load", registers, place, wanted, width, matrices))
        state.scope.fetched[place, wanted] = registers
    return state.scope.fetched[place, wanted]


def _without_repeats(place: Load, over: Layout) -> Layout:
    """Registers that would all read one element, such as a group's scale, become one register."""
    kept = []
    for mode in over.registers:
        run = (
            mode.stride * math.gcd(mode.size, repeats(place, mode.axis) // mode.stride or 1)
            if mode.axis
            else 0
        )
        kept.append(
            Mode(mode.axis, mode.size * mode.stride // run, run) if mode.stride.bit_count() == 1 else mode
        )
    return layout(kept, over.threads)


def _read(state: State, variable: Variable, over: Layout) -> Registers:
    """The one conversion: nothing if the threads have what they need, else shuffles, else shared memory."""
    wanted = over.project(variable.axes)
    if (variable, wanted) not in state.scope.converted:
        held = state.variables[variable]
        state.settle(held)
        function = state.homes.of_variable(variable)[1]
        held = _combine_within_warps(state, held, variable.axes, function)
        if not (set(held.layout.axes) <= set(variable.axes) and held.layout.serves(wanted)):
            held = exchange(state, held, variable.axes, wanted, function)
        state.scope.converted[variable, wanted] = held
    return state.scope.converted[variable, wanted]


def _combine_within_warps(state: State, held: Registers, axes: tuple[Axis, ...], function: str) -> Registers:
    """Fold the parts that lie in different registers and lanes. The variable itself stays in parts."""
    lanes, warps = held.layout.lanes_and_warps(state.target.lanes)
    masks, place = [], 1
    for mode in lanes:
        if mode.axis is not None and mode.axis not in axes:
            masks += [place << bit for bit in range(mode.size.bit_length() - 1)]
        place *= mode.size
    kept = held.layout.project(axes).registers
    if not masks and kept == held.layout.registers:
        return held
    folded = [mode if mode.axis in axes else Mode(None, mode.size) for mode in lanes]
    total = state.registers(f"{held}_total", held.dtype, layout(kept, folded + warps))
    if kept == held.layout.registers:
        state.emit(Compute(total, held, total.layout))
    else:
        state.emit(Compute(total, Constant(IDENTITIES[function], held.dtype), total.layout))
        state.emit(Compute(total, held, held.layout, function))
    if masks:
        state.emit(Shuffle(total, function, tuple(masks)))
    return total


def exchange(
    state: State, held: Registers, axes: tuple[Axis, ...], wanted: Layout, function: str = ""
) -> Registers:
    """Through shared memory into layout `wanted`, folding by `function` the parts that other warps hold."""
    parted = [mode for mode in held.layout.threads if mode.axis is not None and mode.axis not in axes]
    part = Axis("part", math.prod(mode.size for mode in parted))
    threads = [Mode(part, mode.size, 1) if mode in parted else mode for mode in held.layout.threads]
    source = layout(held.layout.registers, threads)
    leading = next((mode.axis for mode in wanted.registers + wanted.threads if mode.axis), None)
    order: list[Index] = sorted(axes, key=lambda axis: axis is leading) or [Axis("unit", 1)]
    tile = state.scratch(f"{held}_smem", held.dtype, (part.size, *(axis.high + 1 for axis in order)))
    write(state, load(tile, part + 0, *order), Registers(held.name, held.dtype, source), source)
    state.barrier()
    parts: list[Value] = [load(tile, number, *order) for number in range(part.size)]
    return materialise(state, f"{held}_moved", combined(function, parts), wanted)
