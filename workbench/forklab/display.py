"""The hook by which a notebook shows forklab's objects."""

import importlib


class Displayed:
    """The drawing is in `forklab.report.displays`, which only a notebook ever loads."""

    def _repr_html_(self) -> str | None:
        page: str | None = importlib.import_module("forklab.report.displays").page(self)
        return page
