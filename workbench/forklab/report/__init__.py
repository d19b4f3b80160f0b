"""Figures, reports and their comparison. See docs/reports.md."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forklab.report.api import add_to_spec, compare, load, merge, report, rerun

__all__ = ["add_to_spec", "compare", "load", "merge", "report", "rerun"]


def __getattr__(name: str) -> Any:
    """Loads the calls on first use, because showing a plan in a notebook imports this package too."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("forklab.report.api"), name)
