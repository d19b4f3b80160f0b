"""The transports that carry a tile between global and shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from forklab.backends.code import TensorMap
from forklab.backends.gpu.homes import memory_order
from forklab.backends.gpu.layout import Layout, Mode, layout
from forklab.backends.gpu.registers import materialise, plan_move, write
from forklab.backends.gpu.scheduled import AsyncCopy, Elected, Move, Pointer, Unrolled
from forklab.backends.gpu.shared import SharedTile
from forklab.backends.gpu.state import State
from forklab.dtypes import u8
from forklab.errors import ScheduleError
from forklab.tile import Axis, Index, Load, Symbol, Value, load
from forklab.tile.access import LARGEST_BOX, LINE_BITS, Side, box, contiguous_axis, vector_width
from forklab.tile.index import index
from forklab.tile.statements import Let, Loop, flatten


@dataclass(frozen=True)
class Copy:
    """A load, and the ring tile that holds it with `order` as its sides.

    `views` has each of the program's loads that it serves, and where in the tile that one reads.
    """

    source: Load
    tile: SharedTile
    order: tuple[Axis, ...]
    views: tuple[tuple[Load, tuple[Index, ...]], ...]

    def slot(self, number: Index) -> Load:
        return load(self.tile, number, *self.order)

    def spread(self, threads: int) -> Layout:
        return memory_order([self.source], self.order, threads, hinted=False)

    @property
    def bytes(self) -> int:
        return self.source.dtype.bytes_for(math.prod(axis.size for axis in self.order))


def copy_through_registers(state: State, copies: list[Copy], threads: int) -> list[Value]:
    """Start the loads. `land` finishes the copy."""
    with state.unstaged():
        return [
            materialise(state, "staged", replace(each.source, fill=0.0), each.spread(threads))
            for each in copies
        ]


def land(state: State, copies: list[Copy], held: list[Value], slot: Index, threads: int) -> None:
    for copy, registers in zip(copies, held, strict=True):
        write(state, copy.slot(slot), registers, copy.spread(threads))


def copy_async(state: State, copy: Copy, slot: Index, threads: int) -> None:
    state.touch(copy.source)
    width = vector_width(copy.source, copy.order[-1])
    state.emit(AsyncCopy(copy.slot(slot), copy.source, copy.spread(threads), width))


def copy_tensor(state: State, copy: Copy, slot: Index, arrived: Pointer) -> None:
    """By the copy engine, a panel at a time. Blocks that want the same tile each fetch a part for all."""
    sides = box(copy.source)
    assert sides is not None
    state.touch(copy.source)
    rows = math.prod(side.extent for side in sides[1:])
    can_cut = len(sides) > 1 and sides[1].extent == rows
    mine, sharers, pattern, first_rank = _sharing(state, copy.source)
    if not can_cut or rows % (8 * sharers):
        mine, sharers = index(0), 1
    height = rows // sharers
    chunk = math.gcd(height, LARGEST_BOX) if can_cut and height > LARGEST_BOX else height
    width = copy.tile.panel if copy.tile.panel <= LARGEST_BOX else math.gcd(copy.tile.panel, LARGEST_BOX)
    extents = (width, chunk) if can_cut else (width,)
    tensor_map = _tensor_map(state, copy.source, sides, extents, copy.tile)
    for column in range(0, sides[0].extent, width):
        for top in range(0, height, chunk):
            row = mine * height + top
            corner = Pointer(copy.tile.buffer, copy.tile.corner(slot, row, index(column)))
            starts = _starts(copy.source, sides, index(column), row)
            if sharers > 1:
                state.call(
                    f"tensor_multicast_{len(starts)}d",
                    corner,
                    tensor_map,
                    arrived,
                    pattern,
                    first_rank,
                    *starts,
                )
            else:
                state.call(f"tensor_load_{len(starts)}d", corner, tensor_map, arrived, *starts)


def _sharing(state: State, source: Load) -> tuple[Index, int, int, Index]:
    """This block's number among those that share `source`, their count, and their ranks as a shifted mask."""
    mine, count, pattern, first_rank, place = index(0), 1, 1, index(0), 1
    used = set(source.address.symbols)
    for statement in reversed(list(flatten(state.program.body))):
        if isinstance(statement, Let | Loop) and statement.symbol in used:
            used |= (statement.index if isinstance(statement, Let) else statement.start).symbols
    for rank in state.program.ranks if state.program.multicast else ():
        size = rank.high + 1
        if rank in used:
            first_rank += rank * place
        else:
            mine, count = mine + rank * count, count * size
            pattern = sum(pattern << step * place for step in range(size))
        place *= size
    return mine, count, pattern, first_rank


def _starts(place: Load, sides: tuple[Side, ...], column: Index, row: Index) -> list[Index]:
    per_byte = max(8 // place.dtype.bits, 1)
    outer = [side.start for side in sides[1:]] or [index(0)]
    return [(sides[0].start + column) // per_byte, outer[0] + row, *outer[1:]]


def _tensor_map(
    state: State, place: Load, sides: tuple[Side, ...], extents: tuple[int, ...], tile: SharedTile
) -> TensorMap:
    """`extents` replaces the first sides' own. Four-bit elements travel as bytes."""
    dtype, per_byte = place.dtype, max(8 // place.dtype.bits, 1)
    outer = sides[1:] or (Side(0, index(0), 1, 1, 128),)
    extents += tuple(side.extent for side in (sides[0], *outer)[len(extents) :])
    wanted = TensorMap(
        "",
        place.array.buffer,
        u8 if per_byte > 1 else dtype,
        dtype.bytes_for(place.array.offset),
        (sides[0].size // per_byte, *(side.size for side in outer)),
        tuple(dtype.bytes_for(side.stride) for side in outer),
        (extents[0] // per_byte, *extents[1:]),
        tile.swizzle_bytes,
    )
    known = next((each for each in state.tensor_maps if replace(each, name="") == wanted), None)
    if known is None:
        known = replace(wanted, name=state.name(f"{place.array}_map"))
        state.tensor_maps.append(known)
    return known


def store_tensor(state: State, place: Load, value: Value, over: Layout) -> None:
    """Each warp hands its 16-row strips to the copy engine, a panel at a time, with no block-wide wait."""
    sides = box(place) if len(place.axes) == 2 else None
    inner = contiguous_axis(place)
    outer = next(axis for axis in place.axes if axis is not inner) if sides else inner
    fragment = (Mode(inner, 2, 1), Mode(outer, 2, 8))
    lanes = over.lanes_and_warps(32)[0]
    if sides is None or over.registers[:2] != fragment or lanes != [Mode(inner, 4, 2), Mode(outer, 8, 1)]:
        raise ScheduleError(
            "STORE=tma needs tensor-core results whose rows are contiguous and 16-byte aligned"
        )
    strip, left = [], 16
    for side in sides[1:]:
        strip.append(min(side.extent, left))
        if max(side.extent, left) % strip[-1]:
            raise ScheduleError("STORE=tma needs each strip of 16 rows to be a box")
        left //= strip[-1]
    columns = 8 * math.prod(mode.size for mode in over.registers[2:] if mode.axis is inner)
    width = math.gcd(columns, LINE_BITS // place.dtype.bits)
    if width * place.dtype.bits < 128:
        raise ScheduleError("STORE=tma needs 16 bytes of each row in a warp")
    chunks = over.size // (width // 2)
    buffers = 2 - chunks % 2 if state.scope.repeats else chunks
    registers = materialise(state, f"{place.array}_out", value, over)
    state.touch(place)
    warp = Axis("strip", state.warp.high + 1)
    tile = state.scratch(f"{place.array}_smem", place.dtype, (warp.size * buffers, 16, width), per_warp=True)
    tensor_map = _tensor_map(state, place, sides, (width, *strip), tile)
    part = layout([*fragment, Mode(inner, width // 8, 8)], [*lanes, Mode(warp, warp.size, 1)])
    chunk = Symbol("chunk", 0, chunks - 1)
    first = chunk * part.size
    with state.nested(lambda body: Unrolled(chunk, body)):
        if state.scope.repeats:
            state.call("tensor_store_wait", buffers - 1, note="acquire")
        staged = load(tile, warp * buffers + chunk % buffers, outer, inner)
        _, run, matrices = plan_move(state, staged, part, "store")
        state.emit(Move("store", registers, staged, part, run, matrices, first))
        state.call("fence_async_proxy")
        state.call("__syncwarp")
        corner = place.substitute(over.coordinates(first, state.warp * 32))
        starts = [corner.indices[side.dimension] for side in sides]
        with state.when(Elected()):
            source = Pointer(tile.buffer, (state.warp * buffers + chunk % buffers) * tile.strides[0])
            state.call(f"tensor_store_{len(starts)}d", source, tensor_map, *starts, note="commit")
