"""Figures of measured times. A failure has no time, so it is named and never drawn as one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from forklab.report.bounds import peak_flops
from forklab.report.figures import chart as style
from forklab.report.figures.chart import WIDTH, Chart, duration, shortened, time_scale

if TYPE_CHECKING:
    from forklab.graph import Graph
    from forklab.measure import Measurement
    from forklab.targets import Target

_MOST_DOTS = 60  # of one distribution; the outline uses every sample
_MOST_VALUES = 8  # of one knob


def varied_knobs(measurements: Sequence[Measurement]) -> list[str]:
    """The keys on which the plans among these differ."""
    ours = [each.pins for each in measurements if not each.is_peer]
    keys = dict.fromkeys(key for pins in ours for key in pins)
    return [key for key in keys if len({pins[key] for pins in ours if key in pins}) > 1]


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """Each key without its kernel's name, if they all have the same one."""
    is_alone = len({key.rpartition(":")[0] for key in keys} - {""}) == 1
    return {key: key.rpartition(":")[2] if is_alone else key for key in keys}


def word(knob: str, value: object) -> str:
    """A value such as `w2x2` speaks for itself; one such as `on` or `4` needs its knob's name."""
    is_plain = isinstance(value, str) and (value == "coop" or any(map(str.isdigit, value)))
    return str(value) if is_plain else f"{knob}={value}"


def _labels(measurements: Sequence[Measurement]) -> list[str]:
    """A name for each: a peer's own, and for a plan the values that tell it from the others."""
    keys = varied_knobs(measurements) or {key: None for each in measurements for key in each.pins}

    def label(measurement: Measurement) -> str:
        by_kernel: dict[str, list[str]] = defaultdict(list)
        for key in keys:
            kernel, _, knob = key.rpartition(":")
            if (value := measurement.pins.get(key, "")) != "" and (knob != "ENGINE" or len(keys) == 1):
                by_kernel[kernel].append(word(knob, value))
        words = " + ".join(map(" ".join, by_kernel.values()))
        return words or ("the rest unused" if measurement.pins else measurement.name)

    return [each.name if each.is_peer else label(each) for each in measurements]


def _colour(measurement: Measurement, highlight: Measurement | None) -> str:
    if measurement.is_peer:
        return style.PEER
    return style.CHOSEN if highlight is None or measurement is highlight else style.OURS


def distributions(
    measurements: Sequence[Measurement] | Mapping[str, Measurement],
    *,
    highlight: Measurement | None = None,
    title: str = "",
) -> Chart:
    """One row each, in the order given: its samples, their outline and their median. Keys are labels."""
    if isinstance(measurements, Mapping):
        rows = list(measurements.items())
    else:
        rows = list(zip(_labels(measurements), measurements, strict=True))
    pitch, top = 29, 20 if title else 2
    summary = "; ".join(f"{name}: {_outcome(each)}" for name, each in rows)
    chart = Chart(f"Timing distributions. {summary}", top + pitch * max(len(rows), 1) + 18)
    chart.write(2, 8, title, fontsize=10, weight="bold")
    axes = chart.plot_area(2, top, WIDTH - 4, pitch * max(len(rows), 1))
    axes.set(ylim=(max(len(rows), 1), 0), yticks=[])
    # One interrupted sample must not squeeze all the others into a line.
    ends = [end for _, each in rows if each.samples for end in _whiskers(each.samples)]
    low, high = time_scale(axes.xaxis, ends)
    _drop_edge_ticks(axes, low, high)
    for position, (name, each) in enumerate(rows):
        colour = _colour(each, highlight) if each.samples else style.BAD
        weight = "bold" if each is highlight else "normal"
        line = top + pitch * position + 7
        name = f"{name} (baseline)" if each.is_peer else name
        chart.write(2, line, shortened(name, 70), family="monospace", fontsize=8, weight=weight)
        chart.write(WIDTH - 2, line, _outcome(each), ha="right", weight=weight)
        if each.samples:
            # A narrow distribution is only a tick, so a line ties it to its row.
            axes.plot([low, each.rank], [position + 0.68] * 2, color=colour, alpha=0.35, linewidth=0.8)
            _strip(axes, np.clip(each.samples, low, high), each.rank, position + 0.68, colour)
        else:
            chart.write(2, line + 12, shortened(each.reason, 96), color=colour, fontsize=8)
    return chart


def _outcome(measurement: Measurement) -> str:
    if not measurement.samples:
        return measurement.status
    doubt = f"{measurement.status}, " if measurement.status in ("noisy", "dropped") else ""
    return doubt + duration(measurement.rank)


def _whiskers(samples: Sequence[float]) -> tuple[float, float]:
    return min(samples), min(max(samples), 1.5 * float(np.percentile(samples, 75)))


def _drop_edge_ticks(axes: Axes, low: float, high: float) -> None:
    """A label centred on the very edge would be cut in half."""
    to_axes = axes.transData + axes.transAxes.inverted()
    inside = [tick for tick in axes.get_xticks() if low < tick < high]
    axes.set_xticks([tick for tick in inside if 0.03 < to_axes.transform((tick, 0))[0] < 0.97])


def _strip(axes: Axes, samples: Any, median: float, middle: float, colour: str) -> None:
    low, high = _whiskers(samples)
    if len(samples) > 4 and high > low:
        spread = max(float(np.subtract(*np.percentile(samples, [75, 25]))), (high - low) / 20) / 3
        places = np.linspace(low, high, 48)
        density = np.exp(-0.5 * ((places[:, None] - samples) / spread) ** 2).sum(axis=1)
        reach = 0.22 * density / density.max()
        axes.fill_between(places, middle - reach, middle + reach, color=colour, alpha=0.28, linewidth=0)
    shown = np.sort(samples)[np.linspace(0, len(samples) - 1, min(len(samples), _MOST_DOTS)).astype(int)]
    jitter = (np.arange(len(shown)) * 0.618 % 1 - 0.5) * 0.26
    axes.plot(shown, middle + jitter, ".", color=colour, markersize=3, alpha=0.75, markeredgewidth=0)
    axes.plot([median, median], [middle - 0.22, middle + 0.22], color=colour, linewidth=1.8)


def history(measurement: Measurement) -> Chart:
    """Each sample against the time spent so far, with the running median and the point where it stopped."""
    samples = np.asarray(measurement.samples)
    verdict = f"{measurement.status} after {len(samples)} samples of {measurement.batch} calls"
    chart = Chart(f"Samples over time: {verdict}", 150)
    chart.write(WIDTH - 2, 7, f"stopped: {verdict}", ha="right")
    if not len(samples):
        return chart
    axes = chart.plot_area(48, 18, WIDTH - 66, 112)
    elapsed = np.cumsum(samples) * measurement.batch / 1e3
    low, high = time_scale(axes.yaxis, _whiskers(measurement.samples))
    colour = _colour(measurement, None)
    step = math.ceil(len(samples) / 300)
    dots = (elapsed[::step], np.clip(samples, low, high)[::step])
    axes.plot(*dots, ".", color=colour, markersize=3.5, alpha=0.5, markeredgewidth=0, clip_on=False)
    counts = np.unique(np.linspace(1, len(samples), 80).astype(int))
    axes.plot(elapsed[counts - 1], [np.median(samples[:count]) for count in counts], color=colour)
    axes.axvline(elapsed[-1], color=style.INK, linewidth=1)
    if measurement.timing and 0 < measurement.timing.measure_time < elapsed[-1] * 0.9:
        axes.axvline(measurement.timing.measure_time, color=style.FAINT, linewidth=0.8, linestyle=":")
        chart.write(48, 7, "dotted: its earliest stop", color=style.FAINT)
    axes.set_xlim(0, elapsed[-1] * 1.03)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g} ms"))
    return chart


def roofline(
    graph: Graph, target: Target, measurements: Sequence[Measurement], *, highlight: Measurement | None = None
) -> Chart:
    """Measured rates under the chip's two nominal limits. A graph with no products counts its bytes."""
    work, unit = (graph.flops, "FLOP") if graph.flops else (graph.bytes, "B")
    intensity = max(work, 1) / max(graph.bytes, 1)
    peak, bandwidth = peak_flops(graph, target), target.bytes_per_second
    ridge = peak / bandwidth
    chart = Chart(f"Roofline of {target.card}: this graph does {intensity:.3g} {unit} a byte", 180)
    axes = chart.plot_area(66, 6, WIDTH - 70, 144)
    reach = np.array([min(intensity, ridge) / 8, ridge, max(intensity, ridge) * 8])
    axes.loglog(reach, np.minimum(reach * bandwidth, peak), color=style.INK, linewidth=1.2)
    axes.axvline(intensity, color=style.FAINT, linewidth=0.6, linestyle=":")
    words: dict[str, Any] = {"textcoords": "offset points", "fontsize": style.SMALL, "parse_math": False}
    rate = ticker.EngFormatter(f"{unit}/s")
    limits = f"nominal: {ticker.EngFormatter('B/s')(bandwidth)}, {ticker.EngFormatter('FLOP/s')(peak)}"
    axes.annotate(limits, (reach[2], peak), (0, 5), ha="right", color=style.FAINT, **words)
    timed = sorted((each for each in measurements if each.samples), key=lambda each: each is highlight)
    for each in timed:
        marker = "D" if each.is_peer else "o"
        axes.plot(intensity, work / each.rank * 1e6, marker, color=_colour(each, highlight), markersize=5)
    peer = min((each for each in timed if each.is_peer), key=lambda each: each.rank, default=None)
    for named, side, offset in ((peer, "right", -7), (highlight, "left", 7)):
        if named and named.samples:
            speed = work / named.rank * 1e6
            text = f"{named.name if named.is_peer else 'selected'}: {rate(float(f'{speed:.3g}'))}"
            colour = _colour(named, None)
            axes.annotate(text, (intensity, speed), (offset, 0), color=colour, ha=side, va="top", **words)
    axes.set(xlim=(reach[0], reach[2]), ylim=(None, peak * 3))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.yaxis.set_major_formatter(rate)
    axes.minorticks_off()
    axes.grid(color=style.RULE, linewidth=0.5)
    chart.write(WIDTH / 2 + 30, 172, f"{unit} for each byte moved", color=style.FAINT, ha="center")
    return chart


def knob_effects(measurements: Sequence[Measurement]) -> Chart:
    """For each knob that varies, the times reached under each value; the knob that matters most is first.

    Other knobs are not held, so this shows what a value allows and not what it alone causes.
    """
    timed = [each for each in measurements if each.samples and not each.is_peer]
    knobs = {}
    for key in varied_knobs(timed):
        times = defaultdict(list)
        for each in timed:
            if key in each.pins:
                times[str(each.pins[key]) or "''"].append(each.rank)
        if len(times) > 1:
            knobs[key] = sorted(times.items(), key=lambda item: min(item[1]))[:_MOST_VALUES]
    order = sorted(knobs, key=lambda key: min(knobs[key][0][1]) / min(knobs[key][-1][1]))
    pitch, count = 12, sum(len(values) + 1.5 for values in knobs.values()) or 1
    chart = Chart(f"Each knob's effect, largest first: {', '.join(order)}", pitch * count + 18)
    axes = chart.plot_area(125, 0, WIDTH - 175, pitch * count)
    axes.set(ylim=(count, 0), yticks=[])
    time_scale(axes.xaxis, [each.rank for each in timed])
    row, names = 0.0, short_keys(order)
    dots, bests = [], []
    for key in order:
        row += 1.5
        chart.write(2, pitch * (row - 0.6), shortened(names[key], 28), weight="bold")
        for value, medians in knobs[key]:
            chart.write(10, pitch * (row + 0.5), shortened(value, 23), family="monospace", fontsize=8)
            chart.write(WIDTH - 2, pitch * (row + 0.5), duration(min(medians)), ha="right")
            dots += [(median, row + 0.5) for median in sorted(medians)[:_MOST_DOTS]]
            bests.append((min(medians), row + 0.5))
            row += 1
    for points, colour, size in ((dots, style.OURS, 3), (bests, style.CHOSEN, 5)):
        axes.plot(*np.reshape(points, (-1, 2)).T, "o", color=colour, markersize=size, markeredgewidth=0)
    return chart


def lines(steps: Sequence[object], series: Mapping[str, Sequence[float | None]], *, along: str = "") -> Chart:
    """A sweep or a trend: each series has a time for each step, or None, which leaves a gap."""
    shown = range(0, len(steps), math.ceil(len(steps) / 12) or 1)
    names = [shortened(str(steps[position]) or "''", 16) for position in shown]
    slant: dict[str, Any] = {"rotation": 20, "ha": "right"} if sum(map(len, names)) > 56 else {}
    rows = math.ceil(len(series) / 2)
    height = 188 + 13 * rows + 22 * bool(slant)
    chart = Chart(f"{', '.join(series)} along {along}", height)
    axes = chart.plot_area(50, 8 + 13 * rows, WIDTH - 56, 150)
    for position, (name, values) in enumerate(series.items()):
        colour = style.SERIES[position % len(style.SERIES)]
        axes.plot(np.array(values, float), "o-", color=colour, markersize=3.5, linewidth=1.3)
        left, top = 50 + 185 * (position % 2), 7 + 13 * (position // 2)
        chart.write(left, top, f"● {shortened(name, 36)}", color=colour)
    time_scale(axes.yaxis, [value for values in series.values() for value in values if value])
    axes.set_xticks(shown, names, parse_math=False, **slant)
    axes.set_xlim(-0.5, max(len(steps), 1) - 0.5)
    chart.write(WIDTH - 6, height - 6, along, color=style.FAINT, ha="right")
    return chart


def ratios(speedups: Mapping[str, float | None], *, title: str = "") -> Chart:
    """Bars to the right of 1 for what is faster, and to the left for what is slower."""
    pitch, top, count = 14, 20 if title else 2, max(len(speedups), 1)
    width = WIDTH + 100  # for a workload's name
    chart = Chart(title or "Ratios", top + pitch * count + 18, width)
    chart.write(2, 8, title, fontsize=10, weight="bold")
    axes = chart.plot_area(235, top, width - 280, pitch * count)
    for row, (name, ratio) in enumerate(speedups.items()):
        line = top + pitch * (row + 0.5)
        chart.write(2, line, shortened(name, 46), family="monospace", fontsize=8)
        chart.write(width - 2, line, f"{ratio:.2f}x" if ratio else "none", ha="right")
        if ratio:
            axes.barh(row + 0.5, math.log2(ratio), 0.6, color=style.CHOSEN if ratio >= 1 else style.PEER)
    axes.axvline(0, color=style.INK, linewidth=0.8)
    axes.set(ylim=(count, 0), yticks=[])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{2**value:.2g}x"))
    axes.xaxis.grid(color=style.RULE, linewidth=0.5)
    return chart
