"""The matplotlib figures of the Explorer and of reports. None goes through pyplot, so none lingers."""

from forklab.report.figures.chart import Chart, duration
from forklab.report.figures.tiles import mapping
from forklab.report.figures.times import (
    distributions,
    history,
    knob_effects,
    lines,
    ratios,
    roofline,
)

__all__ = [
    "Chart",
    "distributions",
    "duration",
    "history",
    "knob_effects",
    "lines",
    "mapping",
    "ratios",
    "roofline",
]
