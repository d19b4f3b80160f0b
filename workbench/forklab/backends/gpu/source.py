"""The scheduled level as CUDA or HIP source. The two differ by their preludes alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from forklab.backends.code import Source, TensorMap
from forklab.backends.gpu import scheduled as ir
from forklab.backends.gpu.expressions import (
    c_all_not_negative,
    c_element,
    c_function,
    c_index,
    c_value,
    index_type,
    memory_type,
    register_type,
    value_type,
)
from forklab.backends.gpu.layout import Layout
from forklab.backends.gpu.pairs import c_pair
from forklab.backends.gpu.prelude import amd, helpers_for, nvidia
from forklab.dtypes import arithmetic_type
from forklab.targets import Target
from forklab.tile import Buffer, Constant, Index, Load, Symbol
from forklab.tile.index import Call, index
from forklab.tile.statements import LastArrival, Let, Loop, Statement, When


def emit(kernel: ir.Scheduled, target: Target) -> Source:
    writer = _Writer(kernel, target)
    parameters = ",\n    ".join(map(_parameter, kernel.arguments))
    bounds = (
        f"{kernel.launch.threads}, {kernel.blocks_per_unit}"
        if target.backend == "cuda"
        else kernel.launch.threads
    )
    with writer.block(
        f'extern "C" __global__ void __launch_bounds__({bounds}) {kernel.name}(\n    {parameters})'
    ):
        if kernel.shared:
            writer.line("extern __shared__ __align__(1024) unsigned char smem[];")
        for buffer, offset in kernel.shared.items():
            writer.line(f"auto* const {buffer.name} = ({memory_type(buffer.dtype)}*)(smem + {offset});")
        writer.line("const int hardware_block = blockIdx.x, thread = threadIdx.x;")
        writer.line(f"const int warp = warp_number(), lane = thread & {target.lanes - 1};")
        writer.statements(kernel.body)
    text = "\n".join(writer.lines) + "\n"
    launch = kernel.launch
    header = f"// For {target.arch}: {launch}.\n"
    prelude = helpers_for(text, target.backend, writer.helpers | {"LANES": f"#define LANES {target.lanes}\n"})
    return Source(kernel.name, target.backend, f"{header}\n{prelude}\n{text}", kernel.arguments, launch)


def _parameter(argument: Buffer | TensorMap) -> str:
    if isinstance(argument, TensorMap):
        return f"const __grid_constant__ TensorMap {argument.name}"
    if argument.role == "input":
        return f"const {memory_type(argument.dtype)}* __restrict__ {argument.name}"
    return f"{memory_type(argument.dtype)}* {argument.name}"


def _pointer(buffer: Buffer, offset: Index) -> str:
    return f"&{buffer.name}[{c_index(offset // max(8 // buffer.dtype.bits, 1))}]"


def _address(place: Load) -> str:
    return _pointer(place.array.buffer, place.address)


def _words(registers: ir.Registers, element: Index) -> str:
    return f"&{registers}[{c_index(element // registers.per_word)}]"


def _divides(position: Index) -> bool:
    """Whether a thread must divide to find it, by more than a shift."""
    return any(
        _divides(atom.left) or (atom.function in ("//", "%") and atom.right.constant.bit_count() != 1)
        for atom in position.terms
        if isinstance(atom, Call)
    )


def _one_move(move: ir.Move, place: Load, address: str, element: Index, at: dict[Symbol, Index]) -> str:
    """The statement for one vector, which starts at `element` of the registers."""
    registers, bits = move.registers, move.width * place.dtype.bits
    words = _words(registers, element)
    if move.verb == "atomic add":
        each_one = (
            f"atomicAdd({address} + {n}, {c_element(registers, element + n)});" for n in range(move.width)
        )
        return f"{{ {' '.join(each_one)} }}"
    if move.rank is not None and move.signal is not None:
        signal, rank = _pointer(move.signal.buffer, move.signal.offset), c_index(move.rank.substitute(at))
        return f"send<{bits // 32}>({address}, (const unsigned*){words}, {signal}, {rank});"
    if bits >= 32:
        return (
            f"move<{bits // 8}>({f'{words}, {address}' if move.verb == 'load' else f'{address}, {words}'});"
        )
    narrow, number = "unsigned short*" if bits == 16 else "unsigned char*", c_index(element // move.width)
    if move.verb == "store":
        return f"*({narrow}){address} = bits_at<{bits}>({registers}, {number});"
    half = f" >> ({c_index(place.address % 2 * 4)}) & 15" if bits == 4 else ""
    return f"insert<{bits}>({registers}, {number}, *(const {narrow}){address}{half});"


class _Writer:
    def __init__(self, kernel: ir.Scheduled, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.thread = kernel.warp * target.lanes + kernel.lane
        self.lines: list[str] = []
        self.helpers: dict[str, str] = {}
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def guarded(self, condition: str, text: str) -> None:
        self.line(f"if ({condition}) {text}" if condition else text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[Index]:
        with self.block(f"UNROLL for (int {name} = 0; {name} < {count}; ++{name})" if count > 1 else ""):
            yield Symbol(name, 0, count - 1) + 0

    def helper(self, made: tuple[str, str]) -> str:
        self.helpers[made[0]] = made[1]
        return made[0]

    def statements(self, body: Iterable[Statement]) -> None:
        for statement in body:
            if isinstance(statement, When) and isinstance(statement.condition, Constant):
                self.statements(statement.body if statement.condition.number else ())
            elif header := self._header(statement):
                with self.block(header):
                    if isinstance(statement, ir.Role):
                        self._enter(statement)
                    self.statements(statement.body)
            else:
                self._simple(statement)

    def _header(self, statement: Statement) -> str:
        match statement:
            case Loop(symbol, start, stop, step):
                span = f"{symbol} = {c_index(start)}; {symbol} < {c_index(stop)}; {symbol} += {step}"
                return f"for ({index_type(stop + step)} {span})"
            case ir.Unrolled(symbol):
                return f"UNROLL for (int {symbol} = 0; {symbol} <= {symbol.high}; ++{symbol})"
            case When(condition):
                lines, text = c_value(condition, Layout((), ()), index(0), index(0), packed=False)
                return f"if ({' '.join(lines)}{text})"
            case ir.Role(first_warp=first_warp):
                return f"if (warp >= {first_warp})" if first_warp else "else"
            case LastArrival(counter, amount, total):
                computing = (self.kernel.warp.high + 1) * self.target.lanes
                barrier = (
                    "__syncthreads()"
                    if computing == self.kernel.launch.threads
                    else f"consumer_barrier({computing})"
                )
                self.line(f"{barrier};")
                self.line(
                    f"if (thread == 0) *arrival = arrive({_address(counter)}, {c_index(amount)}, {total});"
                )
                self.line(f"{barrier};")
                return "if (*arrival)"
        return ""

    def _enter(self, role: ir.Role) -> None:
        if role.first_warp:
            self.line(f"[[maybe_unused]] const int {role.warp} = warp - {role.first_warp};")
        self.thread = role.warp * self.target.lanes + self.kernel.lane

    def _simple(self, statement: Statement) -> None:
        match statement:
            case Let(symbol, value):
                self.line(f"const {index_type(symbol)} {symbol} = {c_index(value)};")
            case ir.Count(symbol, start):
                self.line(f"unsigned {symbol} = 0;" if start else f"++{symbol};")
            case ir.Declare(registers):
                self.line(
                    f"alignas(16) {register_type(registers.dtype)} {registers}[{registers.words}] = {{}};"
                )
            case ir.Intrinsic():
                self._intrinsic(statement)
            case ir.Compute():
                self._compute(statement)
            case ir.Move():
                (self._matrix_move if statement.matrices else self._vector_move)(statement)
            case ir.AsyncCopy():
                self._async_copy(statement)
            case ir.Shuffle(registers, function, masks):
                for mask in masks:
                    with self.unrolled("r", registers.layout.size) as register:
                        mine = c_element(registers, register)
                        both = c_function(function, registers.dtype, [mine, f"shuffle({mine}, {mask})"])
                        self.line(f"{mine} = {both};")
            case ir.MatrixDot():
                (self._group_dot if statement.instruction.warps > 1 else self._warp_dot)(statement)
            case ir.Keep(registers):
                self.line(f"pin({registers});")
            case ir.DotWait(pending, finished):
                self.line(" ".join([f"dots_wait({pending});", *(f"pin({each});" for each in finished)]))
            case _:
                raise NotImplementedError(f"no source for {statement}")

    def _intrinsic(self, call: ir.Intrinsic) -> None:
        def argument(each: Index | int | ir.Pointer | TensorMap) -> str:
            if isinstance(each, ir.Pointer):
                return _pointer(each.buffer, each.offset)
            return f"&{each.name}" if isinstance(each, TensorMap) else c_index(each)

        if call.function.startswith("tensor_") and call.function.endswith("d"):
            self.helper(nvidia.tensor_move(call.function))
        comment = f"  // {call.note}" if call.note else ""
        self.line(f"{call.function}({', '.join(map(argument, call.arguments))});{comment}")

    def _compute(self, compute: ir.Compute) -> None:
        target, value, over = compute.target, compute.value, compute.over
        packed = target.per_word > 1
        if packed and isinstance(value, ir.Registers) and self._copies_words(target, value):
            return
        if packed and value == Constant(0, target.dtype):
            self.line(f"UNROLL for (int r = 0; r < {target.words}; ++r) {target}[r] = 0;")
            return
        word = Symbol("r", 0, target.words - 1) + 0
        if self.target.backend == "cuda" and (pair := c_pair(value, over, word * 2, self.thread)):
            with self.unrolled("r", target.words):
                self.line(f"{target}[{c_index(word)}] = {pair};")
            return
        if not packed:
            self._evaluate(compute, target.name)
            return
        with self.block(""):
            self.line(f"{value_type(target.dtype)} wide[{over.size}];")
            self._evaluate(compute, "wide")
            self.line(f"pack<{target.dtype.bits}, {target.dtype}_pair>({target}, wide);")

    def _evaluate(self, compute: ir.Compute, array: str) -> None:
        target, over = compute.target, compute.over
        with self.unrolled("r", over.size) as register:
            lines, text = c_value(compute.value, over, register, self.thread, packed=target.per_word > 1)
            position = (
                register if target.layout == over else target.layout.register_at(over.offsets(register))
            )
            element = f"{array}[{c_index(position)}]"
            if compute.function:
                text = c_function(compute.function, arithmetic_type(target.dtype), [element, text])
            for line in (*lines, f"{element} = {text};"):
                self.line(line)

    def _copies_words(self, target: ir.Registers, source: ir.Registers) -> bool:
        """Reorder packed registers without unpacking them, if their words hold the same elements."""
        if (source.dtype, source.layout) == (target.dtype, target.layout):
            self.line(f"UNROLL for (int r = 0; r < {target.words}; ++r) {target}[r] = {source}[r];")
            return True
        axis = target.layout.registers[0].axis if target.layout.registers else None
        if axis is None or source.dtype != target.dtype:
            return False
        if any(each.layout.run(axis) % each.per_word for each in (target, source)):
            return False
        with self.unrolled("r", target.words) as word:
            origin = source.layout.register_at(target.layout.offsets(word * target.per_word))
            self.line(f"{target}[{c_index(word)}] = {source}[{c_index(origin // source.per_word)}];")
        return True

    def _vector_move(self, move: ir.Move) -> None:
        with self.unrolled("r", move.layout.size // move.width) as run:
            # The layout lacks an axis along which every position reads the same element.
            at = dict.fromkeys(move.place.axes, index(0)) | move.layout.coordinates(
                run * move.width, self.thread
            )
            place = move.place.substitute(at)
            only_one = () if move.verb == "load" else (0 - move.layout.copy_number(self.thread),)
            condition, address = c_all_not_negative((*place.guards, *only_one)), _address(place)
            if condition and move.verb == "load" and _divides(place.address):
                # Under the test, each load would divide anew, in a branch that holds back the next load.
                self.line(f"auto* const address = {address};")
                address = "address"
            self.guarded(condition, _one_move(move, place, address, run * move.width + move.first, at))

    def _matrix_move(self, move: ir.Move) -> None:
        """Each word is an 8x8 matrix. Lane n gives the address of row n % 8 of matrix n // 8."""
        registers, lane, layout = move.registers, self.kernel.lane, move.layout
        words = layout.size // registers.per_word
        count = next(each for each in (4, 2, 1) if words % each == 0)
        function = self.helper(nvidia.matrix_move(move.verb, count, move.matrices == "transposed"))
        across, down = layout.lanes_and_warps(32)[0]
        rows = across.axis if move.matrices == "transposed" else down.axis
        assert rows is not None
        with self.unrolled("r", words // count) as group:
            word = group * count + lane // 8 % count
            corner = layout.coordinates(word * registers.per_word, self.thread - lane)
            place = move.place.substitute(corner | {rows: corner[rows] + lane % 8})
            only_one = () if move.verb == "load" else (0 - layout.copy_number(self.thread),)
            held = _words(registers, group * count * registers.per_word + move.first)
            self.guarded(c_all_not_negative(only_one), f"{function}((unsigned*){held}, {_address(place)});")

    def _async_copy(self, copy: ir.AsyncCopy) -> None:
        with self.unrolled("r", copy.layout.size // copy.width) as run:
            at = copy.layout.coordinates(run * copy.width, self.thread)
            source = copy.source.substitute(at)
            inside, origin = c_all_not_negative(source.guards), _address(source)
            if inside:
                self.line(f"const bool inside = {inside};")
                origin = f"inside ? {origin} : {source.array}"
            arguments = (
                f"{_address(copy.destination.substitute(at))}, {origin}, {'inside' if inside else 'true'}"
            )
            only_one = c_all_not_negative([0 - copy.layout.copy_number(self.thread)])
            self.guarded(only_one, f"copy_async<{copy.width * source.dtype.bits // 8}>({arguments});")

    def _warp_dot(self, dot: ir.MatrixDot) -> None:
        assert isinstance(dot.a, ir.Registers)
        assert isinstance(dot.b, ir.Registers)
        function = self.helper((nvidia if self.target.backend == "cuda" else amd).warp_dot(dot.instruction))
        with (
            self.unrolled("s", dot.steps) as step,
            self.unrolled("i", dot.rows) as row,
            self.unrolled("j", dot.columns) as column,
        ):
            sums = (step % dot.sums * dot.rows + row) * dot.columns + column
            c = _fragment(dot.target, sums, dot.sums * dot.rows * dot.columns)
            a = _fragment(dot.a, row * dot.steps + step, dot.rows * dot.steps)
            b = _fragment(dot.b, column * dot.steps + step, dot.columns * dot.steps)
            self.line(f"{function}({c}, (unsigned*){a}, (unsigned*){b});")

    def _group_dot(self, dot: ir.MatrixDot) -> None:
        a, b, instruction = dot.a, dot.b, dot.instruction
        assert isinstance(b, ir.SharedOperand)
        a_transposed = a.transposed if isinstance(a, ir.SharedOperand) else None
        function = self.helper(
            nvidia.group_dot(instruction, dot.columns * instruction.n, a_transposed, b.transposed)
        )
        with self.block(""):
            for name, operand in (("a_tile", a), ("b_tile", b)):
                if isinstance(operand, ir.SharedOperand):
                    tile = operand.tile
                    start = _pointer(tile.buffer, _corner(operand, operand.slot, operand.row, index(0)))
                    panel_bytes = tile.rows * tile.swizzle_bytes if operand.transposed else 16
                    self.line(
                        f"const auto {name} = descriptor({start}, {panel_bytes}, {tile.swizzle_bytes});"
                    )
            self.line(
                "".join(f"pin({each}); " for each in (dot.target, a) if isinstance(each, ir.Registers))
                + "dots_begin();"
            )
            with self.unrolled("s", dot.steps) as step, self.unrolled("i", dot.rows) as row:
                c = _fragment(dot.target, step % dot.sums * dot.rows + row, dot.sums * dot.rows)
                if isinstance(a, ir.Registers):
                    left = f"(unsigned*){_fragment(a, row * dot.steps + step, dot.rows * dot.steps)}"
                else:
                    left = _advanced(
                        "a_tile", a, row * instruction.m * instruction.warps, step * instruction.k
                    )
                right = _advanced("b_tile", b, index(0), step * instruction.k)
                keeps = f"{c_index(step)} >= {dot.sums}" if dot.fresh else "1"
                self.line(f"{function}({c}, {left}, {right}, {keeps});")
            self.line("dots_commit();")


def _fragment(registers: ir.Registers, number: Index, count: int) -> str:
    return _words(registers, number * (registers.layout.size // count))


def _corner(operand: ir.SharedOperand, slot: Index, row: Index, summed: Index) -> Index:
    return operand.tile.corner(slot, *((summed, row) if operand.transposed else (row, summed)))


def _advanced(name: str, operand: ir.SharedOperand, row: Index, summed: Index) -> str:
    """A descriptor counts its start in units of 16 bytes."""
    units = _corner(operand, index(0), row, summed) * operand.tile.dtype.bits // 128
    return f"{name} + ({c_index(units)})"
