"""A policy ranks the options of a fork, or declines."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forklab.engines.engine import name_id
from forklab.knobs import Choices

if TYPE_CHECKING:
    from forklab.engines.partition import Site
    from forklab.engines.schedules import Schedules
    from forklab.targets import Target


@dataclass(frozen=True)
class Suggestion:
    """Values for some or all of a kernel's knobs. Later policies decide the rest."""

    knobs: Choices
    why: str = ""


class Policy:
    """Each method returns suggestions, best first, or a string that says why it declines."""

    name: str
    warns: bool = False  # whether passing over one of its suggestions deserves a warning

    @property
    def id(self) -> int:
        return name_id(self.name)

    def rank(self, schedules: Schedules) -> Iterable[Suggestion] | str:
        """For one kernel. `schedules` is already narrowed by the pins and by earlier policies."""
        return ""

    def rank_fusions(self, site: Site, target: Target) -> Iterable[Suggestion] | str:
        """For one `FUSE` fork. Each suggestion's `FUSE` is a key of `site.regions`."""
        return ""

    def __repr__(self) -> str:
        return f"<policy {self.name}>"
