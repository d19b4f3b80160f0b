"""Layouts: which register of which thread holds each element of a tile."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from forklab.tile.index import Axis, Index, Symbol, in_order, index


@dataclass(frozen=True)
class Mode:
    """One digit of a register or thread number. It moves `stride` along `axis`; with no axis, it copies."""

    axis: Axis | None
    size: int
    stride: int = 0

    def __repr__(self) -> str:
        return f"{self.size} copies" if self.axis is None else f"{self.axis}:{self.size}*{self.stride}"


@dataclass(frozen=True)
class Layout:
    """Modes, fastest first. Build one with `layout`, so that equal maps compare equal."""

    registers: tuple[Mode, ...]
    threads: tuple[Mode, ...]

    @property
    def size(self) -> int:
        """Elements in each thread."""
        return math.prod(mode.size for mode in self.registers)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return in_order({mode.axis for mode in self.registers + self.threads if mode.axis is not None})

    def offsets(self, register: Index) -> dict[Symbol, Index]:
        """How far a register's element lies from the thread's first."""
        return _positions(self.registers, register)

    def coordinates(self, register: Index, thread: Index) -> dict[Symbol, Index]:
        near, far = self.offsets(register), _positions(self.threads, thread)
        return {axis: far.get(axis, index(0)) + near.get(axis, 0) for axis in self.axes}

    def register_at(self, offsets: Mapping[Symbol, Index]) -> Index:
        """The inverse of `offsets`."""
        register, place = index(0), 1
        for mode in self.registers:
            if mode.axis is not None and mode.axis in offsets:
                register += offsets[mode.axis] // mode.stride % mode.size * place
            place *= mode.size
        return register

    def copy_number(self, thread: Index) -> Index:
        """Zero in one of each set of threads that hold the same elements."""
        return sum((digit for mode, digit in _digits(self.threads, thread) if mode.axis is None), index(0))

    def project(self, axes: Collection[Axis]) -> Layout:
        """The layout of a tile over `axes` alone that can be broadcast against this one."""
        return layout(
            (mode for mode in self.registers if mode.axis in axes),
            (mode if mode.axis in axes else Mode(None, mode.size) for mode in self.threads),
        )

    def serves(self, other: Layout) -> bool:
        """Whether every thread already holds what `other` needs of it."""
        return self.threads == other.project(self.axes).threads

    def leading(self, axis: Axis) -> Layout:
        """The same elements in each thread, with the run along `axis` in consecutive registers."""
        first = sorted((mode for mode in self.registers if mode.axis is axis), key=lambda mode: mode.stride)
        return layout([*first, *(mode for mode in self.registers if mode.axis is not axis)], self.threads)

    def run(self, axis: Axis) -> int:
        """How many consecutive registers hold consecutive elements along `axis`."""
        first = self.registers[0] if self.registers else Mode(None, 1)
        return first.size if first.axis is axis and first.stride == 1 else 1

    def lanes_and_warps(self, lanes: int) -> tuple[list[Mode], list[Mode]]:
        """The thread modes that stay inside a warp, and the others."""
        inside: list[Mode] = []
        outside: list[Mode] = []
        for mode in self.threads:
            part = math.gcd(mode.size, lanes)
            inside.append(Mode(mode.axis, part, mode.stride))
            outside.append(Mode(mode.axis, mode.size // part, mode.stride * part))
            lanes = lanes // part if part == mode.size else 1
        return [mode for mode in inside if mode.size > 1], [mode for mode in outside if mode.size > 1]

    def __repr__(self) -> str:
        return f"registers {list(self.registers)} threads {list(self.threads)}"


def layout(registers: Iterable[Mode], threads: Iterable[Mode]) -> Layout:
    return Layout(_merged(registers), _merged(threads))


def blocked(axes: Sequence[Axis], vector: int, threads: int, *, hinted: bool = True) -> Layout:
    """Runs of `vector` along the last axis, with neighbouring threads on neighbouring runs."""
    runs, across, rest = [], [], []
    for axis in reversed(axes):
        wanted = axis.threads if hinted else None
        vector = math.gcd(vector, axis.size // (wanted or 1))
        count = math.gcd(wanted or axis.size // vector, threads)
        runs.append(Mode(axis, vector, 1))
        across.append(Mode(axis, count, vector))
        rest.append(Mode(axis, axis.size // (vector * count), vector * count))
        threads, vector = threads // count, 1
    return layout(runs + rest, [*across, Mode(None, threads)])


def _merged(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    merged: list[Mode] = []
    for mode in modes:
        if merged and merged[-1].axis is mode.axis and merged[-1].size * merged[-1].stride == mode.stride:
            merged[-1] = Mode(mode.axis, merged[-1].size * mode.size, merged[-1].stride)
        elif mode.size > 1:
            merged.append(mode)
    return tuple(merged)


def _digits(modes: Iterable[Mode], number: Index) -> Iterable[tuple[Mode, Index]]:
    place = 1
    for mode in modes:
        yield mode, number // place % mode.size
        place *= mode.size


def _positions(modes: Iterable[Mode], number: Index) -> dict[Symbol, Index]:
    positions: dict[Symbol, Index] = {}
    for mode, digit in _digits(modes, number):
        if mode.axis is not None:
            positions[mode.axis] = positions.get(mode.axis, index(0)) + digit * mode.stride
    return positions
