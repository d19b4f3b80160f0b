"""What all figures share: one look, and one way into HTML."""

from __future__ import annotations

import base64
import html
import io
import math
import threading
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

INK, FAINT, RULE = "#2b3038", "#69717d", "#d9dde3"
OURS, CHOSEN, PEER, BAD = "#7ea6e0", "#1f62c9", "#d9822b", "#c8372d"
SERIES = (CHOSEN, PEER, "#2f9e6e", "#9561c9", BAD, "#1b9aaa", "#8a7a2e", FAINT)
WIDTH = 420  # points, as are all lengths here
SMALL = 8.5

# A dark page inverts the picture and keeps its hues, so one drawing serves both themes.
CSS = """
img.forklab-chart { display: block; max-width: 100%; height: auto; }
[data-jp-theme-light="false"] img.forklab-chart, .vscode-dark img.forklab-chart {
  filter: invert(0.92) hue-rotate(180deg); }
"""

_saving = threading.Lock()  # matplotlib's settings and font cache belong to the whole process


class Chart(Figure):
    """A figure of a fixed size that shows itself in a notebook. `description` is its alternative text."""

    def __init__(self, description: str, height: float, width: float = WIDTH) -> None:
        super().__init__(figsize=(width / 72, height / 72))
        self.description, self._size = description, (width, height)

    def plot_area(self, left: float, top: float, width: float, height: float) -> Axes:
        """Axes at a fixed place. Automatic layout would draw everything twice."""
        across, down = self._size
        axes = self.add_axes((left / across, 1 - (top + height) / down, width / across, height / down))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.spines["bottom"].set_color(RULE)
        axes.tick_params(which="both", length=0, labelsize=SMALL, labelcolor=FAINT)
        axes.set_axisbelow(True)
        return axes

    def write(self, left: float, top: float, text: str, **style: Any) -> None:
        """Text stays text: a dollar sign in a name does not start a formula."""
        across, down = self._size
        usual: dict[str, Any] = {"color": INK, "fontsize": SMALL, "va": "center", "parse_math": False}
        self.text(left / across, 1 - top / down, text, **usual | style)

    def svg(self) -> str:
        """The same data gives the same bytes."""
        text = io.StringIO()
        with _saving, mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "forklab"}):
            self.savefig(text, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
        return text.getvalue()

    def html(self) -> str:
        """An image that needs no other file, and that survives a notebook viewer's sanitiser."""
        data = base64.b64encode(self.svg().encode()).decode()
        width, height = (round(side * 4 / 3) for side in self._size)
        return (
            f'<img class="forklab-chart" width="{width}" height="{height}" decoding="sync" '
            f'alt="{html.escape(self.description)}" src="data:image/svg+xml;base64,{data}">'
        )

    def __repr__(self) -> str:
        return self.description

    def _repr_html_(self) -> str:
        return f"<style>{CSS}</style>{self.html()}"


def duration(microseconds: float) -> str:
    """Three significant digits, in the unit that suits."""
    if microseconds >= 999_500:
        return f"{microseconds / 1e6:.2f} s"
    value, unit = (microseconds / 1e3, "ms") if microseconds >= 999.5 else (microseconds, "µs")
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def time_scale(axis: Axis, times: Sequence[float]) -> tuple[float, float]:
    """Make `axis` show microseconds, on a log scale if they are far apart. Returns its limits."""
    low, high = min(times, default=1.0), max(times, default=1.0)
    name = "x" if axis is axis.axes.xaxis else "y"
    if high > 6 * low > 0:
        margin = (high / low) ** 0.04
        limits = (low / margin, high * margin)
        axis.axes.set(**{f"{name}scale": "log"})
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if math.log10(high / low) < 2.4 else (1,)))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        margin = max(0.06 * (high - low), 0.02 * high)
        limits = (low - margin, high + margin)
        axis.set_major_locator(ticker.MaxNLocator(5))
    axis.axes.set(**{f"{name}lim": limits})
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _tick(value)))
    axis.grid(color=RULE, linewidth=0.5)
    return limits


def _tick(microseconds: float) -> str:
    return f"{microseconds / 1e3:.4g} ms" if microseconds >= 1000 else f"{microseconds:.4g} µs"


def shortened(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else text[: length - 1] + "…"
