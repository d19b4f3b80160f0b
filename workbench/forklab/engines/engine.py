"""An engine is one way to compute a region of a graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from forklab.knobs import Choices, Knob, KnobValue
from forklab.knobs.knob import family
from forklab.knobs.pins import is_global
from forklab.knobs.schedule import Raster, Reduce

if TYPE_CHECKING:
    from forklab.backends.code import Source
    from forklab.engines.region import Region
    from forklab.targets import Target
    from forklab.tile import Program


def name_id(name: str) -> int:
    """The id of an engine or policy, as in hipDNN: FNV-1a 64 of its name, read as signed."""
    value = 0xCBF29CE484222325 if name else 0
    for byte in name.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value - 2**64 if value >= 2**63 else value


class Engine(ABC):
    """Only `name`, `caps` and `build` are required. Every method must depend on its arguments alone.

    `chosen` holds the keys decided so far and all pins, so a later key may already be in it.
    """

    name: str
    knobs: Sequence[Knob] = ()
    case: str = ""  # its family among the engines of one operator: "1x1", "depthwise"

    @property
    def id(self) -> int:
        return name_id(self.name)

    @property
    def knob_lookup(self) -> dict[str, Knob]:
        return {knob.name: knob for knob in self.knobs}

    @abstractmethod
    def caps(self, region: Region, target: Target) -> float | str:
        """A score, the higher the better, or the reason for declining."""

    @abstractmethod
    def build(self, region: Region, target: Target, chosen: Choices) -> Sequence[Program | Source]:
        """The kernels of a complete leaf, in launch order. May raise `ScheduleError`."""

    def forks(self, region: Region, target: Target) -> Sequence[str]:
        """The keys that it decides here, in tree order. Other knobs keep their defaults."""
        return [
            knob.name for knob in self.knobs if not (knob.gate or knob.deprecated or is_global(knob.name))
        ]

    def offers(self, region: Region, target: Target, key: str, chosen: Choices) -> Iterable[KnobValue]:
        """The values worth trying for `key`. The first is the one taken when nothing ranks them."""
        return self.knob_lookup[family(key)].offered()

    def check(self, region: Region, target: Target, chosen: Choices) -> None:  # noqa: B027
        """Raise `ScheduleError(rule)` if the choices so far cannot go together. Builds nothing."""

    def estimate(self, region: Region, target: Target, chosen: Choices) -> float | None:
        """The modelled microseconds of a complete leaf, or None if the engine has no model."""
        return None

    def prefers(self, region: Region, target: Target) -> bool:
        """Whether this fused region should be taken over smaller ones, when nothing is measured."""
        return True

    def deterministic(self, region: Region, target: Target, chosen: Choices) -> bool:
        """Whether the choices so far leave reruns bit-equal."""
        is_streamk = Raster.parse(chosen.get("RASTER", "")).form == "streamk"
        return Reduce.parse(chosen.get("REDUCE", "")).combine != "a" and not is_streamk

    def least_workspace(self, region: Region, target: Target, chosen: Choices) -> int:
        """The least scratch that the choices so far need, in bytes. A built leaf is checked exactly."""
        reduce, main = Reduce.parse(chosen.get("REDUCE", "")), (region.anchors or region.graph.outputs)[-1]
        sums = {"k": reduce.blocks, "a": 1}.get(reduce.combine, 0) * main.size
        sums += Raster.parse(chosen.get("RASTER", "")).form == "streamk"
        operands = main.inputs[:2] if chosen.get("PAD") else ()
        return 4 * sums + min((each.dtype.bytes_for(each.size) for each in operands), default=0)

    def __repr__(self) -> str:
        return f"<engine {self.name}>"
