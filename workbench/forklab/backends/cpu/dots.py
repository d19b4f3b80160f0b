"""A dot, as register tiles of fused multiply-adds, on operands that are packed into panels or read in place.

The columns' operand is packed whole and stays in the second-level cache. The rows' operand is packed one
register tile's rows at a time, just before they meet every column, so it never leaves the first.
"""

from __future__ import annotations

import itertools
import math

from forklab.backends.cpu.frame import Frame
from forklab.backends.cpu.host import host
from forklab.backends.cpu.nest import Nest, Point, Text, constant
from forklab.backends.cpu.sweeps import choose_vector, within, write
from forklab.errors import TileError
from forklab.tile import Axis, Index, Load, Value, cast, ceil_div, load
from forklab.tile.index import index
from forklab.tile.statements import Dot
from forklab.tile.values import loads, substitute

RUN = 16  # steps of a sum between prefetches, at most: a cache line of f32


def write_dot(frame: Frame, dot: Dot, packed: bool) -> list[str]:
    (rows, columns), tiling = dot.variable.axes, dot.tiling
    if tiling.instruction or rows.size % tiling.rows or columns.size % tiling.columns:
        raise TileError(f"the CPU cannot share a {rows.size}x{columns.size} tile among {tiling}")
    if tiling.depth.bit_count() != 1:
        raise TileError(f"a sum is spread over a power of two of a vector's lanes, not over {tiling.depth}")
    total = frame.place(dot.variable)
    a, b = (cast(frame.resolve(operand), total.dtype) for operand in (dot.a, dot.b))
    height, width = rows.size // tiling.rows, columns.size // tiling.columns

    outer = Nest(frame)
    if packed:
        b = _pack_columns(outer, b, columns, width, dot)
    with outer.loop("tile_row", tiling.rows) as tile_row:
        row = Axis("row", height)
        a, total_rows = (substitute(each, {rows: tile_row * height + row}) for each in (a, total))
        ahead = _worth_prefetching(frame, a, row, dot)
        # What a variable holds is already a panel.
        if packed and not (isinstance(a, Load) and a.array.buffer in frame.offsets):
            a = _pack(outer, "a_panel", a, (row, dot.axis))
        assert isinstance(total_rows, Load)
        outer.lines.extend(_register_tiles(frame, dot, total_rows, a, b, row, ahead))
    return outer.lines


def _worth_prefetching(frame: Frame, a: Value, row: Axis, dot: Dot) -> list[Load]:
    """Loads of rows that lie evenly apart. A turn reads too little of each for the hardware to run ahead."""
    if dot.tiling.rows == 1 or dot.tiling.depth > 1 or dot.axis.size % (RUN // 2 * dot.tiling.registers):
        return []
    outside = (each for each in loads(a) if each.array.buffer not in frame.offsets)
    return [each for each in outside if row in each.address.terms and each.address.terms.get(dot.axis) == 1]


def _pack(outer: Nest, name: str, value: Value, axes: tuple[Axis, Axis]) -> Load:
    """Compute a value into local memory, contiguous along whichever axis reads it best."""
    vector, _ = choose_vector(axes, [value])
    ordered = sorted(axes, key=lambda axis: axis is vector)
    panel = load(outer.frame.allocate(name, value.dtype, tuple(axis.size for axis in ordered)), *ordered)
    outer.lines.extend(write(outer.frame, panel, value))
    return panel


def _pack_columns(outer: Nest, b: Value, columns: Axis, width: int, dot: Dot) -> Load:
    """Panels one register tile wide, each in the order in which the sum reads it."""
    frame, k, count = outer.frame, dot.axis, dot.tiling.columns
    if dot.tiling.depth > 1:
        return _pack(outer, "b_panels", b, (columns, k))
    panels = frame.allocate("b_panels", b.dtype, (count, k.size, width))
    side = math.gcd(width, k.size, host().lanes)
    column = Axis("column", width)
    if side > 1 and choose_vector((k, columns), [b])[0] is k:
        with outer.loop("panel", count) as panel:
            lying = _pack(outer, "b_rows", substitute(b, {columns: panel * width + column}), (column, k))
            with outer.loop("across", width // side) as across, outer.loop("along", k.size // side) as along:
                source = lying.address.substitute({column: across * side, k: along * side})
                target = panels.address((panel, along * side, across * side))
                step = lying.address.terms.get(column, 0)
                names = [frame.name(each.buffer, each.buffer.name) for each in (panels, lying.array)]
                to, at = outer.position(target), outer.position(source)
                outer.lines.append(
                    outer.call("transpose", names[0], to, panels.strides[1], names[1], at, step, side).code
                )
    else:
        panel = Axis("panel", count)
        outer.lines.extend(
            write(frame, load(panels, panel, k, column), substitute(b, {columns: panel * width + column}))
        )
    return load(panels, columns // width, k, columns % width)


def _register_tiles(
    frame: Frame, dot: Dot, total: Load, a: Value, b: Value, row: Axis, ahead: list[Load]
) -> list[str]:
    """One row of register tiles. A vector lies along the columns or, if the sum is cooperative, along it."""
    columns, k, tiling = dot.variable.axes[1], dot.axis, dot.tiling
    width, cooperative = columns.size // tiling.columns, tiling.depth > 1
    lanes = tiling.depth if cooperative else math.gcd(width, 2 * host().lanes)
    nest = Nest(frame, lanes)
    along = [part * tiling.depth + (nest.lane if cooperative else 0) for part in range(tiling.registers)]
    across = [
        first + (0 if cooperative else nest.lane) for first in range(0, width, 1 if cooperative else lanes)
    ]
    stride = tiling.registers * tiling.depth
    a, b = (within(each, k, stride, 0.0) for each in (a, b))
    cells = list(itertools.product(range(row.size), range(len(across))))

    with nest.loop("tile_column", tiling.columns) as tile_column:

        def point(cell: tuple[int, int], step: Index | int = 0) -> Point:
            places: dict[Axis, Index | int] = {
                row: cell[0],
                columns: tile_column * width + across[cell[1]],
                k: step,
            }
            return {axis: index(place) for axis, place in places.items()}

        sums = {cell: [frame.fresh("sum_{}_{}".format(*cell)) for _ in along] for cell in cells}
        names = " = ".join(name for parts in sums.values() for name in parts)
        nest.lines.append(f"{names} = spread({constant(0, total.dtype)}, {lanes})")
        turns = ceil_div(k.size, stride)
        run = math.gcd(turns, RUN) if ahead else turns
        with nest.loop(f"{k}_run", turns // run) as which:
            # Between them, the tiles of this row ask for the rows of the next.
            share = ceil_div(row.size, tiling.columns)
            for place, each in itertools.product(ahead, range(share)):
                later = (tile_column * share + each) % row.size + row.size
                nest.prefetch(place, {row: later, k: which * run * stride})
            with nest.loop(k.name, run) as turn:
                for (part, step), cell in itertools.product(enumerate(along), cells):
                    here, name = point(cell, (which * run + turn) * stride + step), sums[cell][part]
                    right, left = nest.bind("b", nest.value(b, here)), nest.bind("a", nest.value(a, here))
                    nest.lines.append(f"{name} = fma({left.code}, {right.code}, {name})")
        for cell in cells:
            result = " + ".join(sums[cell])
            result = f"add_across({result})" if cooperative else result
            if not dot.fresh:
                earlier = nest.load(total, point(cell)).code
                result = f"{earlier} + ({result})" if " " in result else f"{earlier} + {result}"
            nest.store(total, point(cell), Text(result))
    return nest.lines
