"""Statements that visit each element of a tile once: assignments, stores and folds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from forklab.backends.cpu.frame import Frame
from forklab.backends.cpu.host import host
from forklab.backends.cpu.nest import Nest, Point, Text, constant, is_consecutive
from forklab.tile import Axis, Constant, Index, Load, Symbol, Value, apply, ceil_div, load, where
from forklab.tile.index import in_order
from forklab.tile.language import IDENTITIES
from forklab.tile.values import Map, NotNegative, walk

LONGEST_SUM = 32  # vectors
_COMBINE = {"add": "{} + {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}


def choose_vector(
    axes: Sequence[Axis], values: Sequence[Value], registers: int = 2
) -> tuple[Axis | None, int]:
    """The axis to lay along a vector and the count of lanes, up to `registers` wide, that cost least."""
    nodes = list(walk(*values))
    native = host().lanes

    def cost(option: tuple[Axis, int]) -> float:
        axis, lanes = option
        lane = Axis("lane", lanes)
        point: Point = {axis: Symbol("vector", 0, ceil_div(axis.size, lanes) - 1) * lanes + lane}
        work = 2.0
        for node in (each for each in nodes if axis in each.axes):
            scattered = isinstance(node, Load) and not is_consecutive(
                node, node.address.substitute(point), lane
            )
            work += 2 * lanes if scattered else ceil_div(lanes, native)
        # A last vector that is only partly full takes the slow way through each guard.
        return work * (ceil_div(axis.size, lanes) + 2 * bool(axis.size % lanes)) / axis.size

    widths = [native * registers >> power for power in range((native * registers).bit_length())]
    options = [(axis, lanes) for axis in reversed(axes) for lanes in widths if lanes < 2 * axis.size]
    return min(options, key=cost) if options else (None, 1)


@contextmanager
def _visit(nest: Nest, axes: Sequence[Axis], vector: Axis | None) -> Iterator[dict[Symbol, Index]]:
    """Open a loop for each axis, with the vector's innermost."""
    with ExitStack() as loops:
        point: dict[Symbol, Index] = {}
        for axis in sorted(axes, key=lambda axis: axis is vector):
            lanes = nest.lane.size if axis is vector else 1
            turn = loops.enter_context(nest.loop(axis.name, ceil_div(axis.size, lanes)))
            point[axis] = turn * lanes + nest.lane if axis is vector else turn
        yield point


def within(value: Value, axis: Axis, multiple: int, otherwise: float) -> Value:
    """`value`, with `otherwise` in the lanes that fill its axis up to a multiple."""
    if axis.size % multiple == 0:
        return value
    return where(NotNegative(axis.high - axis), value, Constant(otherwise, value.dtype))


def write(frame: Frame, place: Load, value: Value, function: str = "") -> list[str]:
    """Store a value. `function` is as in `Nest.store`."""
    if isinstance(value, Map) and value.function == "cast" and value.dtype == place.dtype:
        value = value.arguments[0]  # a store converts by itself
    axes = in_order({*place.axes, *value.axes})
    moving = [axis for axis in axes if axis in place.address.symbols and not function]
    vector, lanes = choose_vector(moving, [place, value])
    nest = Nest(frame, lanes)
    with _visit(nest, axes, vector) as point:
        nest.store(place, point, nest.value(value, point), function)
    return nest.lines


def fold(frame: Frame, total: Load, function: str, value: Value, axis: Axis) -> list[str]:
    """A sum is taken in parts that each start from zero, because a large running total rounds small terms."""
    # Four registers of running totals hide the latency of each step.
    vector, lanes = choose_vector([*total.axes, axis], [value], registers=4)
    combine, identity = _COMBINE[function].format, IDENTITIES[function]
    step = lanes if vector is axis else 1
    parts = ceil_div(axis.size, LONGEST_SUM * step) if function == "add" else 1
    length = ceil_div(axis.size, parts * step)
    value, nest = within(value, axis, parts * length * step, identity), Nest(frame, lanes)

    @contextmanager
    def apart(lines: list[str], into: Load) -> Iterator[Load]:
        """A tile to fold into, which then joins `into`."""
        tile = load(frame.allocate("partial", total.dtype, total.array.shape), *total.indices)
        lines.extend(write(frame, tile, Constant(identity, total.dtype)))
        yield tile
        lines.extend(write(frame, into, apply(function, into, tile)))

    if vector is not axis:
        outer = Nest(frame)
        with (
            apart(outer.lines, total) as sums,
            outer.loop("part", parts) as part,
            apart(outer.lines, sums) as tile,
        ):
            with nest.loop(axis.name, length) as turn, _visit(nest, total.axes, vector) as kept:
                before, more = nest.load(tile, kept), nest.value(value, kept | {axis: part * length + turn})
                nest.store(tile, kept, Text(combine(before.code, more.code)))
            outer.lines.extend(nest.lines)
        return outer.lines

    nothing = f"spread({constant(identity, total.dtype)}, {lanes})"
    with _visit(nest, total.axes, None) as kept:
        whole, partial = frame.fresh("whole"), frame.fresh("partial")
        nest.lines.extend([f"{whole} = {nothing}"] if parts > 1 else [])
        with nest.loop("part", parts) as part:
            nest.lines.append(f"{partial} = {nothing}")
            with nest.loop(axis.name, length) as turn:
                more = nest.value(value, kept | {axis: (part * length + turn) * lanes + nest.lane})
                nest.lines.append(f"{partial} = {combine(partial, more.code)}")
            nest.lines.append(f"{whole} = {combine(whole, partial) if parts > 1 else partial}")
        nest.store(total, kept, Text(combine(nest.load(total, kept).code, f"{function}_across({whole})")))
    return nest.lines
