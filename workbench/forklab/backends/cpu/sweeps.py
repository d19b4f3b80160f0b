"""Statements that visit each element of a tile once: assignments, stores and folds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from forklab.backends.cpu.frame import Frame
from forklab.backends.cpu.host import host
from forklab.backends.cpu.nest import Nest, Point, Text, constant, is_consecutive
from forklab.tile import Axis, Constant, Index, Load, Symbol, Value, ceil_div, where
from forklab.tile.index import in_order
from forklab.tile.language import IDENTITIES
from forklab.tile.values import Map, NotNegative, walk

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
    # Four registers of running totals hide the latency of each step.
    vector, lanes = choose_vector([*total.axes, axis], [value], registers=4)
    nest = Nest(frame, lanes)
    combine = _COMBINE[function].format
    if vector is not axis:
        with _visit(nest, [axis, *total.axes], vector) as point:
            before, more = nest.load(total, point), nest.value(value, point)
            nest.store(total, point, Text(combine(before.code, more.code)))
        return nest.lines
    identity = IDENTITIES[function]
    with _visit(nest, total.axes, None) as kept:
        partial = frame.fresh("partial")
        nest.lines.append(f"{partial} = spread({constant(identity, total.dtype)}, {lanes})")
        with _visit(nest, [axis], axis) as along:
            more = nest.value(within(value, axis, lanes, identity), kept | along)
            nest.lines.append(f"{partial} = {combine(partial, more.code)}")
        nest.store(total, kept, Text(combine(nest.load(total, kept).code, f"{function}_across({partial})")))
    return nest.lines
