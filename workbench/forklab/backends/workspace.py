"""Where the tensors that pass between a plan's kernels lie in one allocation."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from forklab.backends.device import ALIGNMENT
from forklab.tile import Buffer


@dataclass
class _Lifetime:
    first: int
    last: int
    bytes: int
    zeroed: bool


class Workspace:
    """Offsets for buffers, given each use as (kernel number, the buffer's identity, the buffer).

    The first `zeroed_bytes` must start out as zeros. Past them, buffers that are never live together
    share bytes.
    """

    def __init__(self, uses: Iterable[tuple[int, Hashable, Buffer]]) -> None:
        lives: dict[Hashable, _Lifetime] = {}
        for step, key, buffer in uses:
            life = lives.setdefault(key, _Lifetime(step, step, 0, buffer.role == "zeroed"))
            life.last = step
            life.bytes = max(life.bytes, -(-buffer.bytes // ALIGNMENT) * ALIGNMENT)
        self.offsets: dict[Hashable, int] = {}
        self.zeroed_bytes = 0
        for key, life in lives.items():
            if life.zeroed:
                self.offsets[key] = self.zeroed_bytes
                self.zeroed_bytes += life.bytes
        self.bytes = self.zeroed_bytes
        live: list[tuple[int, _Lifetime]] = []
        for key, life in lives.items():
            if not life.zeroed:
                live = sorted((each for each in live if each[1].last >= life.first), key=lambda each: each[0])
                self.offsets[key] = self._first_gap(live, life.bytes)
                live.append((self.offsets[key], life))
                self.bytes = max(self.bytes, self.offsets[key] + life.bytes)

    def _first_gap(self, live: list[tuple[int, _Lifetime]], size: int) -> int:
        start = self.zeroed_bytes
        for offset, life in live:
            if start + size <= offset:
                break
            start = max(start, offset + life.bytes)
        return start
