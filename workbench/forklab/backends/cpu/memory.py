"""What a kernel's source does with memory: loads, stores, transposes and atomics. Offsets count elements."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from llvmlite import ir

from forklab.backends.cpu.elements import ELEMENTS, Element
from forklab.backends.cpu.host import host
from forklab.backends.cpu.vectors import (
    BIT,
    BYTE,
    INT,
    LONG,
    Operand,
    Vector,
    builder,
    external,
    from_lanes,
    shaped,
    suffix,
    typed,
    where,
)

ADDRESS = BYTE.as_pointer()
VOID = ir.VoidType()
KERNEL = ir.FunctionType(VOID, [LONG, LONG, LONG])  # the address of its arguments, its local memory, a number


@dataclass(frozen=True)
class Pointer:
    value: ir.Value
    element: Element

    def at(self, offset: Operand, lanes: int = 1) -> ir.Value:
        stored = self.element.stored
        first = builder.get().bitcast(self.value, stored.as_pointer())
        place = builder.get().gep(first, [typed(offset, LONG).value])
        return builder.get().bitcast(place, shaped(stored, lanes).as_pointer())


@dataclass(frozen=True)
class Guard:
    """Which lanes may touch memory. `whole` says that all may: a scalar test that skips the mask."""

    whole: Vector
    mask: Vector


def pointer(address: Operand, element: Element) -> Pointer:
    return Pointer(builder.get().inttoptr(typed(address, LONG).value, ADDRESS), element)


def word(address: Operand, position: Operand) -> Vector:
    """One of a table of 64-bit numbers."""
    return load(pointer(address, ELEMENTS["i64"]), position, 1)


def ramp(lanes: int, element: Element) -> Vector:
    return Vector(shaped(element.held, lanes)(list(range(lanes))))


def inside(lanes: int, *margins_and_steps: Operand) -> Guard:
    """The lanes where every `margin + step * lane` is at least zero. A margin may be a vector."""
    whole, mask = typed(1, BIT), typed(1, BIT, lanes)
    for margin, step in zip(margins_and_steps[::2], margins_and_steps[1::2], strict=True):
        assert isinstance(step, int)
        margin = margin if isinstance(margin, Vector) else typed(margin, LONG)
        if margin.lanes > 1:
            passed = margin >= 0
            whole &= Vector(external(f"llvm.vector.reduce.and.{suffix(passed)}", BIT, passed.value))
        else:
            least = Vector(shaped(LONG, lanes)([-step * lane for lane in range(lanes)])) if step else 0
            passed = margin >= least
            whole &= margin >= max(0, -step * (lanes - 1))
        mask &= passed
    return Guard(whole, mask)


def _either(guard: Guard | None, whole: Callable[[], Vector], partly: Callable[[Vector], Vector]) -> Vector:
    if guard is None:
        return whole()
    results = []
    ways: list[Callable[[], Vector]] = [whole, lambda: partly(guard.mask)]
    with builder.get().if_else(guard.whole.value, likely=True) as branches:
        for branch, compute in zip(branches, ways, strict=True):
            with branch:
                results.append((compute().value, builder.get().block))
    merged = builder.get().phi(results[0][0].type)
    for result in results:
        merged.add_incoming(*result)
    return Vector(merged)


def _read(memory: Pointer, offset: Operand, lanes: int) -> Vector:
    """Elements as they are stored; four-bit ones get a byte each."""
    if memory.element.name != "u4":
        return Vector(builder.get().load(memory.at(offset, lanes), align=1))
    first = typed(offset, LONG)
    pairs = Vector(builder.get().load(memory.at(first >> 1, -(-lanes // 2)), align=1))
    if lanes == 1:
        return pairs >> ((first & 1) * 4).to(BYTE) & 15
    if lanes == 2:
        return from_lanes([pairs & 15, pairs >> 4])
    return (pairs & 15).shuffle([lane // 2 + lane % 2 * pairs.lanes for lane in range(lanes)], pairs >> 4)


def load(
    memory: Pointer, offset: Operand, lanes: int, guard: Guard | None = None, fill: Operand = 0
) -> Vector:
    """Consecutive elements. Several four-bit ones must start at an even offset."""
    element = memory.element

    def partly(mask: Vector) -> Vector:
        if lanes == 1:
            return typed(fill, element.held)
        if element.name == "u4":
            return _gather_some(memory, offset, ramp(lanes, element), mask, fill)
        zeros, place = typed(0, element.stored, lanes).value, memory.at(offset, lanes)
        name = f"llvm.masked.load.{suffix(Vector(zeros))}.p0"
        return where(
            mask, element.decode(Vector(external(name, zeros.type, place, INT(1), mask.value, zeros))), fill
        )

    return _either(guard, lambda: element.decode(_read(memory, offset, lanes)), partly)


def _gather_all(memory: Pointer, offset: Operand, steps: Vector) -> Vector:
    offsets = [steps.lane(lane).to(LONG) + offset for lane in range(steps.lanes)]
    return memory.element.decode(from_lanes([_read(memory, each, 1) for each in offsets]))


def _gather_some(memory: Pointer, offset: Operand, steps: Vector, mask: Vector, fill: Operand) -> Vector:
    """The lanes that are masked off read the buffer's first element, which spares a branch for each."""
    return where(mask, _gather_all(memory, 0, where(mask, steps.to(LONG) + offset, 0)), fill)


def gather(
    memory: Pointer, offset: Operand, steps: Vector, guard: Guard | None = None, fill: Operand = 0
) -> Vector:
    """The elements at `offset + steps`."""
    return _either(
        guard,
        lambda: _gather_all(memory, offset, steps),
        lambda mask: _gather_some(memory, offset, steps, mask, fill),
    )


def store(memory: Pointer, offset: Operand, lanes: int, x: Vector, guard: Guard | None = None) -> None:
    raw, place = memory.element.encode(x).spread(lanes), memory.at(offset, lanes)

    def whole() -> Vector:
        builder.get().store(raw.value, place, align=1)
        return raw

    def partly(mask: Vector) -> Vector:
        if lanes > 1:
            external(f"llvm.masked.store.{suffix(raw)}.p0", VOID, raw.value, place, INT(1), mask.value)
        return raw

    _either(guard, whole, partly)


def scatter(memory: Pointer, offset: Operand, steps: Vector, x: Vector, guard: Guard | None = None) -> None:
    raw = memory.element.encode(x).spread(steps.lanes)
    for lane in range(steps.lanes):
        with builder.get().if_then(guard.mask.lane(lane).value) if guard else nullcontext():
            builder.get().store(raw.lane(lane).value, memory.at(steps.lane(lane).to(LONG) + offset), align=1)


def store_nibble(memory: Pointer, offset: Operand, x: Vector, guard: Guard | None = None) -> None:
    """Atomically, because another core may be writing the other half of the byte."""
    nibble = typed(offset, LONG)
    place, shift = memory.at(nibble >> 1), ((nibble & 1) * 4).to(BYTE)
    with builder.get().if_then(guard.whole.value) if guard else nullcontext():
        builder.get().atomic_rmw("and", place, (typed(15, BYTE) << (shift ^ 4)).value, "monotonic")
        builder.get().atomic_rmw("or", place, (memory.element.encode(x) << shift).value, "monotonic")


def transpose(
    target: Pointer, to: Operand, to_step: int, source: Pointer, at: Operand, step: int, side: int
) -> None:
    """Copy a square of `side` rows, turning them into columns."""
    rows = [load(source, typed(at, LONG) + row * step, side) for row in range(side)]
    # Each round swaps the off-diagonal quarters of the squares of one size.
    for half in (2**power for power in range(side.bit_length() - 1)):
        upper = [lane + side - half if lane & half else lane for lane in range(side)]
        lower = [lane + half for lane in upper]
        for row in (row for row in range(side) if not row & half):
            first, second = rows[row], rows[row + half]
            rows[row], rows[row + half] = first.shuffle(upper, second), first.shuffle(lower, second)
    for row, column in enumerate(rows):
        store(target, typed(to, LONG) + row * to_step, side, column)


def prefetch(memory: Pointer, offset: Operand) -> None:
    """Ask for a cache line. Any address will do: this cannot fault."""
    place = memory.at(typed(offset, LONG) >> int(memory.element.name == "u4"))
    external("llvm.prefetch.p0", VOID, builder.get().bitcast(place, ADDRESS), INT(0), INT(2), INT(1))


def atomic_add(memory: Pointer, offset: Operand, x: Operand, guard: Guard | None = None) -> Vector:
    """Returns what was there. It orders this core's other loads and stores too."""
    amount = typed(x, memory.element.stored)
    operation = "fadd" if amount.is_float else "add"
    return _either(
        guard,
        lambda: Vector(builder.get().atomic_rmw(operation, memory.at(offset), amount.value, "seq_cst")),
        lambda _: amount,
    )


def atomic_load(memory: Pointer, offset: Operand) -> Vector:
    return Vector(builder.get().load_atomic(memory.at(offset), "seq_cst", 8))


def atomic_store(memory: Pointer, offset: Operand, x: Operand) -> None:
    builder.get().store_atomic(typed(x, LONG).value, memory.at(offset), "seq_cst", 8)


def pause() -> None:
    """Tell the core that it is waiting in a loop."""
    if host().is_arm:
        external("llvm.aarch64.isb", VOID, INT(15))
    elif host().triple.startswith("x86"):
        external("llvm.x86.sse2.pause", VOID)


def invoke(kernel: Operand, *arguments: Operand) -> None:
    function = builder.get().inttoptr(typed(kernel, LONG).value, KERNEL.as_pointer())
    builder.get().call(function, [typed(each, LONG).value for each in arguments])


FUNCTIONS: dict[str, Callable[..., object]] = {
    each.__name__: each
    for each in (
        *(pointer, word, ramp, inside, load, gather, store, scatter, store_nibble, transpose, prefetch),
        *(atomic_add, atomic_load, atomic_store, pause, invoke),
    )
}
