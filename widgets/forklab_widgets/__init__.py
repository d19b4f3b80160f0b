"""The Explorer, and each of its panels as a widget of its own. See docs/explorer.md."""

from forklab_widgets.explorer import Explorer
from forklab_widgets.kernels import Code, Kernels, Tiles
from forklab_widgets.leaves import Leaves, Selected, Share
from forklab_widgets.plots import Analysis, Distributions, Sweeps
from forklab_widgets.session import Session
from forklab_widgets.tree import ForkTree

__all__ = [
    "Analysis",
    "Code",
    "Distributions",
    "Explorer",
    "ForkTree",
    "Kernels",
    "Leaves",
    "Selected",
    "Session",
    "Share",
    "Sweeps",
    "Tiles",
]
