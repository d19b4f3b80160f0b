"""The grammar of the schedule knobs. Each value parses to a record whose `str` is its one spelling."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from forklab.errors import KnobError

_COUNT = r"([1-9][0-9]{0,4})"


def _groups(pattern: str, text: str, knob: str, syntax: str) -> tuple[str, ...]:
    """The groups of `pattern`, whose optional parts each start with the '/' that joins them."""
    match = re.fullmatch(pattern.replace("#", _COUNT), f"/{text}" if text else "")
    if match is None:
        raise KnobError(f"{text!r} is not a {knob} value: write {syntax}")
    return match.groups("")


def _joined(*parts: str | bool | int) -> str:
    return "/".join(part for part in parts if isinstance(part, str) and part)


@dataclass(frozen=True)
class Work:
    """A grid of warps or of threads. Under `REDUCE=coop` its second side lies along the summed axis."""

    SYNTAX: ClassVar = "w2x2 (warps), w8x1+p4 (with producer warps), t16x16 or t256 (threads)"

    unit: str = ""  # "w" or "t"
    rows: int = 1
    columns: int = 1
    producers: int = 0

    @staticmethod
    @cache
    def parse(text: str) -> Work:
        unit, rows, columns, producers = _groups(r"(?:/([wt])(?:#x)?#(?:\+p#)?)?", text, "WORK", Work.SYNTAX)
        return Work(unit, int(rows or 1), int(columns or 1), int(producers or 0))

    def threads(self, lanes: int) -> int:
        """How many threads compute; producers come on top."""
        return self.rows * self.columns * (lanes if self.unit == "w" else 1)

    def __str__(self) -> str:
        if not self.unit:
            return ""
        grid = str(self.columns) if (self.unit, self.rows) == ("t", 1) else f"{self.rows}x{self.columns}"
        return self.unit + grid + (f"+p{self.producers}" if self.producers else "")


@dataclass(frozen=True)
class Tile:
    """The fragments that one worker computes, and the instruction steps that make one stage."""

    SYNTAX: ClassVar = "[instruction/]f2x8[/k4]: fragments per worker, rows first, and steps per stage"

    instruction: str = ""
    rows: int = 0
    columns: int = 0
    steps: int = 1

    @staticmethod
    @cache
    def parse(text: str) -> Tile:
        pattern = r"(?:(?:/(wgmma|mma|mfma|wmma))?/f#x#(?:/k#)?)?"
        instruction, rows, columns, steps = _groups(pattern, text, "TILE", Tile.SYNTAX)
        return Tile(instruction, int(rows or 0), int(columns or 0), int(steps or 1))

    def __str__(self) -> str:
        if not self.rows:
            return ""
        return _joined(self.instruction, f"f{self.rows}x{self.columns}", self.steps > 1 and f"k{self.steps}")


@dataclass(frozen=True)
class Reduce:
    """How the summed axis is divided: among workers, among registers and among blocks."""

    SYNTAX: ClassVar = (
        "any of coop (workers), r4 (registers) and g2a, g2k or g2c "
        "(blocks, combined by atomics, a second kernel or a cluster), joined by '/' in that order"
    )

    cooperative: bool = False
    registers: int = 1
    blocks: int = 1
    combine: str = ""  # "a", "k" or "c"

    @staticmethod
    @cache
    def parse(text: str) -> Reduce:
        groups = _groups(r"(/coop)?(?:/r#)?(?:/g#([akc]))?", text, "REDUCE", Reduce.SYNTAX)
        blocks = int(groups[2] or 1)
        return Reduce(bool(groups[0]), int(groups[1] or 1), blocks, groups[3] if blocks > 1 else "")

    def __str__(self) -> str:
        return _joined(
            self.cooperative and "coop",
            self.registers > 1 and f"r{self.registers}",
            self.blocks > 1 and f"g{self.blocks}{self.combine}",
        )


@dataclass(frozen=True)
class Stage:
    """How operands reach fast memory, and how many stages are in flight."""

    SYNTAX: ClassVar = "d1/smem, d2/smem, d3/smem-async, d4/smem-tma, or d1/pack on the CPU"

    depth: int = 0
    transport: str = ""

    @staticmethod
    @cache
    def parse(text: str) -> Stage:
        depth, transport = _groups(r"(?:/d#/(smem|smem-async|smem-tma|pack))?", text, "STAGE", Stage.SYNTAX)
        return Stage(int(depth or 0), transport)

    def __str__(self) -> str:
        return f"d{self.depth}/{self.transport}" if self.depth else ""


@dataclass(frozen=True)
class Raster:
    """The order in which tiles are visited, and whether a block visits more than one."""

    SYNTAX: ClassVar = "persistent or streamk, gm8 or gn4 (groups of tile rows or columns), or one of each"

    form: str = ""
    side: str = ""  # "m" or "n"
    group: int = 1

    @staticmethod
    @cache
    def parse(text: str) -> Raster:
        form, side, group = _groups(
            r"(?:/(persistent|streamk))?(?:/g([mn])#)?", text, "RASTER", Raster.SYNTAX
        )
        return Raster(form, side, int(group or 1))

    def __str__(self) -> str:
        return _joined(self.form, self.side and f"g{self.side}{self.group}")


@dataclass(frozen=True)
class Cluster:
    """A grid of blocks that share their operand loads by multicast."""

    SYNTAX: ClassVar = "c2x1: blocks along the rows, then along the columns"

    rows: int = 1
    columns: int = 1

    @staticmethod
    @cache
    def parse(text: str) -> Cluster:
        rows, columns = _groups(r"(?:/c?#x#)?", text, "CLUSTER", Cluster.SYNTAX)
        return Cluster(int(rows or 1), int(columns or 1))

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def __str__(self) -> str:
        return f"c{self.rows}x{self.columns}" if self.size > 1 else ""
