"""Which layout a tile lives in. Dots decide it for their axes; other tiles follow memory order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from forklab.backends.gpu.layout import Layout, Mode, blocked, layout
from forklab.errors import ScheduleError
from forklab.targets import Fragment, Instruction
from forklab.tile import Axis, Load, Program, Value
from forklab.tile import statements as ir
from forklab.tile.access import contiguous_axis, vector_width
from forklab.tile.index import in_order
from forklab.tile.values import Read, Variable, loads, walk


def share_of(axis: Axis, parts: int) -> int:
    if axis.size % parts:
        raise ScheduleError(f"the {axis.size} steps of axis {axis} do not divide into {parts} equal parts")
    return axis.size // parts


def reads_variables(dot: ir.Dot) -> bool:
    return any(isinstance(each, Read) for each in walk(dot.a, dot.b))


def has_narrow_loads(dot: ir.Dot) -> bool:
    """Whether several elements in one word of memory become more than one word of an operand."""
    along_sum = (each for each in loads(dot.a, dot.b) if dot.axis in each.axes)
    return any(each.dtype.bits < min(dot.a.dtype.bits, 32) for each in along_sum)


def _longest_run(axis: Axis, *values: Value) -> int:
    return max((vector_width(each, axis) for each in loads(*values) if axis in each.axes), default=1)


def is_turned(dot: ir.Dot, program: Program) -> bool:
    """Whether a dot's staged operands are stored with the summed axis outermost, however they were loaded."""
    rings = (each.ring for each in ir.every(ir.Prefetch, program.body))
    plain = dot.tiling.instruction is None and dot.tiling.depth == 1 and not reads_variables(dot)
    whole_words = all(each.dtype.bits >= 32 for each in loads(dot.a, dot.b))
    return plain and whole_words and {ring.stage.transport for ring in rings} == {"smem"}


def product_layout(dot: ir.Dot, steps: int, turned: bool) -> Layout:
    """For a dot on plain threads: who multiplies which pair, when each thread takes `steps` of the sum."""
    rows, columns = dot.variable.axes
    tiling = dot.tiling
    registers, threads = [], []
    for axis, workers, count, operands in (
        (columns, tiling.columns, share_of(columns, tiling.columns), (dot.b,)),
        (rows, tiling.rows, share_of(rows, tiling.rows), (dot.a,)),
        (dot.axis, tiling.depth, steps, (dot.a, dot.b)),
    ):
        run = math.gcd(4 if turned else _longest_run(axis, *operands), count)
        registers += [Mode(axis, run, 1), Mode(axis, count // run, run * workers)]
        # Neighbouring lanes that read the same 16 bytes share one pass over the banks: a 2x2 start does that
        # for both operands.
        first = math.gcd(workers, 2) if axis is not dot.axis else workers
        threads.append((Mode(axis, first, run), Mode(axis, workers // first, run * first)))
    across, down, deep = threads
    return layout(registers, [deep[0], across[0], down[0], across[1], down[1]])


def fragment_counts(dot: ir.Dot, instruction: Instruction) -> tuple[int, int, int]:
    """Fragments along the rows and the columns, and instruction steps, in each warp."""
    rows, columns = dot.variable.axes
    return (
        share_of(rows, dot.tiling.rows * instruction.m),
        share_of(columns, dot.tiling.columns * instruction.n),
        share_of(dot.axis, dot.tiling.depth * instruction.k),
    )


def _steps_in_a_run(dot: ir.Dot, instruction: Instruction, steps: int, staged: bool) -> int:
    """Over how many steps a lane should hold consecutive elements of the sum; 0 for the hardware's order.

    A sum does not mind its order, so both operands may take any order that makes their loads wide.
    """
    if instruction.warps > 1 or reads_variables(dot) or (staged and not has_narrow_loads(dot)):
        return 0
    held = math.prod(size for side, size, _ in instruction.b.registers if side == "k")
    run = _longest_run(dot.axis, dot.a, dot.b)
    return math.gcd(run // held, steps) if run >= held else 0


def matrix_layouts(dot: ir.Dot, instruction: Instruction, steps: int, staged: bool) -> tuple[Layout, ...]:
    """The layouts of a, b and the result, when each warp takes `steps` instruction steps at a time."""
    rows, columns = dot.variable.axes
    summed, tiling, stacked = dot.axis, dot.tiling, instruction.warps
    row_count, column_count, _ = fragment_counts(dot, instruction)
    sides = {"m": rows, "n": columns, "k": summed, "": None}
    along_rows = Mode(rows, row_count, instruction.m * stacked)
    along_columns = Mode(columns, column_count, instruction.n)
    warps = [
        Mode(rows, stacked, instruction.m),
        Mode(summed, tiling.depth, instruction.k * steps),
        Mode(columns, tiling.columns, instruction.n * column_count),
        Mode(rows, tiling.rows // stacked, along_rows.stride * row_count),
    ]
    run = _steps_in_a_run(dot, instruction, steps, staged)

    def modes(digits: Iterable[tuple[str, int, int]]) -> list[Mode]:
        return [Mode(sides[side], size, stride) for side, size, stride in digits]

    def operand(fragment: Fragment, repeated: Mode, kept: Axis) -> Layout:
        registers, lanes = modes(fragment.registers), modes(fragment.lanes)
        if run:
            registers.append(Mode(summed, run))
            reach = 1
            for group in (registers, lanes):
                for position, mode in enumerate(group):
                    if mode.axis is summed:
                        group[position] = Mode(summed, mode.size, reach)
                        reach *= mode.size
        registers += [Mode(summed, steps // (run or 1), instruction.k * (run or 1)), repeated]
        return layout(registers, lanes + warps).project((kept, summed))

    result = layout(
        [*modes(instruction.c.registers), along_columns, along_rows, Mode(summed, tiling.registers, 1)],
        modes(instruction.c.lanes) + warps,
    )
    return operand(instruction.a, along_rows, rows), operand(instruction.b, along_columns, columns), result


def dot_layouts(dot: ir.Dot, program: Program) -> tuple[Layout, ...]:
    """The layouts of a, b and the result. The result keeps modes on the summed axis: it is held in parts."""
    if dot.tiling.instruction:
        steps = fragment_counts(dot, dot.tiling.instruction)[2]
        return matrix_layouts(dot, dot.tiling.instruction, steps, ir.stages(program.body))
    rows, columns = dot.variable.axes
    product = product_layout(dot, share_of(dot.axis, dot.tiling.depth), is_turned(dot, program))
    sums = [*product.project((rows, columns)).registers, Mode(dot.axis, dot.tiling.registers, 1)]
    return (
        product.project((rows, dot.axis)),
        product.project((columns, dot.axis)),
        layout(sums, product.threads),
    )


def memory_order(
    places: Collection[Load], axes: Collection[Axis], threads: int, *, hinted: bool = True
) -> Layout:
    """A layout in which the largest of these accesses are coalesced and wide."""
    ordered, vector = list(in_order(set(axes))), 1
    places = [each for each in places if each.axes]
    if places:
        main = max(places, key=lambda each: (len(each.axes), each.array.buffer.role != "shared"))
        inner = contiguous_axis(main)
        ordered.sort(key=lambda axis: axis is inner)
        vector = max(vector_width(each, inner) for each in places if len(each.axes) == len(main.axes))
    return blocked(ordered, vector, threads, hinted=hinted)


class Homes:
    """The layout for each set of axes, and for each variable, of one program."""

    def __init__(self, program: Program, lanes: int) -> None:
        self._program = program
        self._by_axes: dict[frozenset[Axis], Layout] = {}
        self._in_parts: dict[Variable, tuple[Layout, str]] = {}
        dots = {each: dot_layouts(each, program) for each in ir.every(ir.Dot, program.body)}
        for dot, (_, _, result) in dots.items():
            self._in_parts[dot.variable] = (result, "add")
            # Parts in different warps meet in shared memory, from where any layout is as near as another.
            if all(mode.axis is not dot.axis for mode in result.lanes_and_warps(lanes)[1]):
                self._by_axes.setdefault(frozenset(dot.variable.axes), result.project(dot.variable.axes))
        for dot, (a, b, _) in dots.items():
            rows, columns = dot.variable.axes
            self._by_axes.setdefault(frozenset((rows, dot.axis)), a)
            if not dot.tiling.is_asynchronous:
                self._by_axes.setdefault(frozenset((columns, dot.axis)), b)
        # The widest tiles first, so that what is broadcast against them already lies where it is needed.
        stored = (each.place.axes + each.value.axes for each in ir.every(ir.Store, program.body))
        for axes in sorted(map(set, stored), key=len, reverse=True):
            if len(axes) > 1:
                self.of_axes(axes)
        for fold in ir.every(ir.Fold, program.body):
            over = self.of_axes((*fold.variable.axes, fold.axis))
            kept = layout(over.project(fold.variable.axes).registers, over.threads)
            self._in_parts.setdefault(fold.variable, (kept, fold.function))

    def known(self, axes: Collection[Axis]) -> Layout | None:
        return self._by_axes.get(frozenset(axes))

    def of_axes(self, axes: Collection[Axis]) -> Layout:
        key = frozenset(axes)
        if key not in self._by_axes:
            wider = next((home for known, home in self._by_axes.items() if key < known), None)
            if wider is None:
                places = [each for each in ir.places(self._program.body) if set(each.axes) <= key]
                wider = memory_order(places, key, self._program.threads)
            self._by_axes[key] = wider.project(key)
        return self._by_axes[key]

    def of_variable(self, variable: Variable) -> tuple[Layout, str]:
        """A variable's layout, and the function that combines its parts if it is held in parts."""
        return self._in_parts.get(variable) or (self.of_axes(variable.axes), "")
