"""NVIDIA's instructions whose operand lists depend on a shape, as (name, definition) pairs."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from forklab.backends.gpu.expressions import register_type
from forklab.dtypes import f64, i32
from forklab.targets import Instruction

Helper = tuple[str, str]
_SUM_TYPES = {"f64": ("f64", "d"), "f32": ("f32", "f"), "f16": ("f16", "r"), "i32": ("s32", "r")}


def _numbers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + offset}" for offset in range(count)) + "}"


def _operands(constraint: str, array: str, count: int) -> list[str]:
    return [f'"{constraint}"({array}[{position}])' for position in range(count)]


def _function(name: str, parameters: str, code: str, outputs: Iterable[str], inputs: Iterable[str]) -> Helper:
    text = "\n".join(f'    "{line}"' for line in textwrap.wrap(code, 110, drop_whitespace=False))
    lists = (
        textwrap.fill(f": {', '.join(each)}", 116, subsequent_indent="      ") for each in (outputs, inputs)
    )
    clobber = "" if name.startswith("mma") else '\n    : "memory"'
    operands = "".join(f"\n    {each}" for each in lists)
    return name, f"DEVICE void {name}({parameters}) {{\n  asm volatile(\n{text}{operands}{clobber});\n}}\n"


def _sum_words(instruction: Instruction, columns: int) -> int:
    return columns // 2 * min(instruction.accumulator.bits, 32) // 32


def warp_dot(instruction: Instruction) -> Helper:
    kind, constraint = _SUM_TYPES[instruction.accumulator.name]
    words, operand = _sum_words(instruction, 8), instruction.spelling
    code = (
        f"mma.sync.aligned.m16n8k{instruction.k}.row.col.{kind}.{operand}.{operand}.{kind} "
        f"{_numbers(0, words)}, {_numbers(words, 4)}, {_numbers(words + 4, 2)}, {_numbers(0, words)};"
    )
    parameters = f"{register_type(instruction.accumulator)}* c, const unsigned* a, const unsigned* b"
    held, form = ("d", "((const double*){})") if instruction.operand == f64 else ("r", "{}")
    inputs = _operands(held, form.format("a"), 4) + _operands(held, form.format("b"), 2)
    return _function(
        f"mma_{operand}_{kind}", parameters, code, _operands(f"+{constraint}", "c", words), inputs
    )


def group_dot(
    instruction: Instruction, columns: int, a_transposed: bool | None, b_transposed: bool
) -> Helper:
    """`a_transposed` is None when A comes from registers."""
    kind, constraint = _SUM_TYPES[instruction.accumulator.name]
    words, operand = _sum_words(instruction, columns), instruction.spelling
    in_registers = a_transposed is None
    a_inputs = _operands("r", "a", 4) if in_registers else ['"l"(a)']
    b_number = words + len(a_inputs)
    transposes = [int(each) for each in (a_transposed, b_transposed) if each is not None]
    flags = ([] if instruction.accumulator == i32 else [1, 1]) + (
        transposes if instruction.operand.bits == 16 else []
    )
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k{instruction.k}.{kind}.{operand}.{operand}"
    a = _numbers(words, 4) if in_registers else f"%{words}"
    arguments = ", ".join([_numbers(0, words), a, f"%{b_number}", "p", *map(str, flags)])
    code = f"{{ .reg .pred p; setp.ne.b32 p, %{b_number + 1}, 0; {opcode} {arguments}; }}"
    a_type = "const unsigned*" if in_registers else "unsigned long long"
    parameters = f"{register_type(instruction.accumulator)}* c, {a_type} a, unsigned long long b, int keep"
    forms = ("r" if in_registers else "t" if a_transposed else "s") + ("t" if b_transposed else "s")
    name = f"wgmma_n{columns}_{operand}_{kind}_{forms}"
    inputs = [*a_inputs, '"l"(b)', '"r"(keep)']
    return _function(name, parameters, code, _operands(f"+{constraint}", "c", words), inputs)


def matrix_move(verb: str, count: int, transposed: bool) -> Helper:
    shape = f"sync.aligned.m8n8.x{count}{'.trans' if transposed else ''}.shared.b16"
    name = f"{verb}_matrices_x{count}{'_transposed' if transposed else ''}"
    address = ['"r"(shared(row))']
    if verb == "load":
        code = f"ldmatrix.{shape} {_numbers(0, count)}, [%{count}];"
        return _function(name, "unsigned* x, const void* row", code, _operands("=r", "x", count), address)
    code = f"stmatrix.{shape} [%0], {_numbers(1, count)};"
    return _function(name, "const unsigned* x, void* row", code, [], address + _operands("r", "x", count))


def tensor_move(name: str) -> Helper:
    """`tensor_load_2d`, `tensor_multicast_3d`, `tensor_store_2d` and so on."""
    _, verb, rank = name.split("_")
    count = int(rank[0])
    coordinates = ", ".join(f"int x{position}" for position in range(count))
    inputs = ['"r"(shared(tile))', '"l"(map)', *(f'"r"(x{position})' for position in range(count))]
    place = f"[%1, {_numbers(2, count)}]"
    if verb == "store":
        opcode = f"cp.async.bulk.tensor.{rank}.global.shared::cta.bulk_group"
        code = f"{opcode} {place}, [%0]; cp.async.bulk.commit_group;"
        return _function(name, f"void* tile, const TensorMap* map, {coordinates}", code, [], inputs)
    opcode = f"cp.async.bulk.tensor.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes"
    parameters, operands = "void* tile, const TensorMap* map, void* barrier", f"[%0], {place}, [%{count + 2}]"
    inputs.append('"r"(shared(barrier))')
    if verb == "multicast":
        opcode, operands = f"{opcode}.multicast::cluster", f"{operands}, %{count + 3}"
        parameters += ", int ranks, int first_rank"
        inputs.append('"h"((unsigned short)(ranks << first_rank))')
    return _function(name, f"{parameters}, {coordinates}", f"{opcode} {operands};", [], inputs)
