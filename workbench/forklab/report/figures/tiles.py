"""The picture of a kernel: its launch order, one block's tile by warp, and one fragment by lane."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, hsv_to_rgb

from forklab.report.figures import chart as style
from forklab.report.figures.chart import Chart
from forklab.report.placement import Ownership, Visit, ownership, visits
from forklab.targets import Target
from forklab.tile import Program

_SIDE, _GAP, _TOP = 146, 14, 52
_EARLY_TO_LATE = LinearSegmentedColormap.from_list("order", [style.CHOSEN, "#e6edf8"])
_MOST_NUMBERED = 16  # cells along a side
_PATH = 64  # tiles that the line of the launch order passes through


def mapping(program: Program, target: Target) -> Chart:
    """From left to right, each picture enlarges a part of the one before."""
    chart = Chart(f"How {program.name} maps onto blocks, warps and fragments", _TOP + _SIDE + 4)
    _launch_order(chart, program, visits(program))
    held = None if target.backend == "cpu" else ownership(program, target)
    if held:
        _block(chart, held, program, target.lanes)
        _fragment(chart, held, target.lanes)
    return chart


def _panel(chart: Chart, position: int, colours: Any, title: str, *notes: str) -> Axes:
    """Cells are square unless that would leave a sliver."""
    left = 2 + position * (_SIDE + _GAP)
    chart.write(left, 7, title, weight="bold", fontsize=9)
    for line, note in enumerate(notes):
        chart.write(left, 19 + 11 * line, note, color=style.FAINT, fontsize=8)
    rows, columns = colours.shape[:2]
    width, height = (_SIDE * max(side / max(rows, columns), 0.2) for side in (columns, rows))
    width = min(width, style.WIDTH - left)
    axes = chart.plot_area(left, _TOP, width, height)
    axes.imshow(colours, aspect="auto", interpolation="none", extent=(0, columns, rows, 0))
    axes.set_axis_off()
    return axes


def _rule(axes: Axes, shape: tuple[int, ...], step: tuple[int, int], width: float) -> None:
    if shape[0] / step[0] <= 64:
        axes.hlines(range(0, shape[0] + 1, step[0]), 0, shape[1], color="white", linewidth=width)
    if shape[1] / step[1] <= 64:
        axes.vlines(range(0, shape[1] + 1, step[1]), 0, shape[0], color="white", linewidth=width)


def _number(axes: Axes, row: float, column: float, text: object, size: float = 6.5) -> None:
    axes.text(column + 0.5, row + 0.5, str(text), ha="center", va="center", fontsize=size, color=style.INK)


def _launch_order(chart: Chart, program: Program, launched: list[Visit]) -> None:
    tiles = list(
        dict.fromkeys((each.row, each.column) for each in launched if each.batch == launched[0].batch)
    )
    rows, columns = np.array(tiles).T
    order = np.full((rows.max() + 1, columns.max() + 1), np.nan)
    order[rows, columns] = np.linspace(0, 1, len(tiles))
    turns = max(each.turn for each in launched) + 1
    notes = (
        f"{program.blocks} blocks" + f", in clusters of {program.cluster}" * (program.cluster > 1),
        "{} x {} tiles".format(*order.shape)
        + " of clusters" * (program.cluster > 1)
        + f", {turns} each" * (turns > 1),
        "the line follows their order",
    )
    axes = _panel(chart, 0, _EARLY_TO_LATE(order), "Launch", *notes)
    _rule(axes, order.shape, (1, 1), 0.5)
    axes.plot(
        columns[:_PATH] + 0.5, rows[:_PATH] + 0.5, "-o", markevery=[0], color=style.PEER, lw=0.9, ms=3.5
    )


def _tints(numbers: Any) -> Any:
    """Pale enough to write on, and far in hue from the next number's."""
    return hsv_to_rgb(np.stack(np.broadcast_arrays((0.6 + numbers * 0.382) % 1, 0.24, 0.95), axis=-1))


def _block(chart: Chart, held: Ownership, program: Program, lanes: int) -> None:
    warps = program.threads // lanes
    sides = " x ".join(f"{axis.size} {axis}" for axis in held.axes)
    summed = f", {held.summed.size} {held.summed} at a time" if held.summed else ""
    owners = held.threads // lanes
    shown = len(np.unique(owners))
    sharing = f"{warps} warps" + (f"; {warps // shown} sum each element" if shown < warps else ", by colour")
    axes = _panel(
        chart,
        1,
        _tints(owners),
        "One block" if program.teams == 1 else "One of a block's two teams",
        sides + summed,
        sharing,
        f"{held.elements_each} elements a thread",
    )
    if held.instruction:
        _rule(axes, owners.shape, held.fragment, 0.4)
    for warp in np.unique(owners)[:_MOST_NUMBERED]:
        rows, columns = np.nonzero(owners == warp)
        # The middle of the warp's first run, which its own colour surrounds even where warps interleave.
        down = np.cumprod(owners[rows[0] :, columns[0]] == warp).sum()
        across = np.cumprod(owners[rows[0], columns[0] :] == warp).sum()
        if min(down / owners.shape[0], across / owners.shape[1]) >= 1 / _MOST_NUMBERED:
            _number(axes, rows[0] + (down - 1) / 2, columns[0] + (across - 1) / 2, f"w{warp}", 7.5)


def _fragment(chart: Chart, held: Ownership, lanes: int) -> None:
    rows, columns = held.fragment if held.instruction else (_MOST_NUMBERED, _MOST_NUMBERED // 2)
    owners = held.threads[:rows, :columns]
    if held.instruction:
        owners = owners % lanes
        name, shape = str(held.instruction).split(".", 1)
        axes = _panel(
            chart, 2, _tints(owners), "One fragment", f"one warp's {name}", shape, "numbered by lane"
        )
    else:
        axes = _panel(
            chart, 2, _tints(owners), "Its first corner", "no matrix instruction", "numbered by thread"
        )
    _rule(axes, owners.shape, (1, 1), 0.5)
    if max(owners.shape) <= _MOST_NUMBERED:
        for (row, column), owner in np.ndenumerate(owners):
            _number(axes, row, column, owner, 5.5 if owners.shape[1] <= 8 else 4.2)
