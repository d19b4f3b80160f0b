"""From a leaf to its tile programs, source and binaries. Each is made once for equal regions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from forklab import backends
from forklab.backends.code import Binary, Source, TensorMap
from forklab.engines.engine import Engine
from forklab.engines.region import Region
from forklab.errors import EngineError, ScheduleError
from forklab.knobs import Choices, KnobValue
from forklab.knobs.builtin import DETERMINISTIC
from forklab.targets import Target
from forklab.tile import Buffer, Program

if TYPE_CHECKING:
    from forklab.engines.registry import Catalog

_ATOMIC_CALL = re.compile(r"\b(unsafeAtomic|atomic)[A-Z]\w*\s*\(|\b(atom|red)\.\w+\.|__(hip_)?atomic_")


@dataclass(eq=False)
class Code:
    """One launch. `program` is None where an engine wrote the source itself."""

    program: Program | None
    source: Source
    target: Target
    _binary: Binary | None = None

    @property
    def binary(self) -> Binary:
        """Compiled on first use, which alone needs a toolchain."""
        if self._binary is None:
            self._binary = backends.build(self.source, self.target)
        return self._binary


@lru_cache(maxsize=256)
def build_code(
    catalog: Catalog, region: Region, target: Target, leaf: tuple[tuple[str, KnobValue], ...]
) -> tuple[Code, ...]:
    chosen = dict(leaf)
    engine = catalog.engines[str(chosen["ENGINE"])]
    codes = []
    for each in _kernels(engine, region, target, chosen):
        if isinstance(each, Program):
            codes.append(Code(each, backends.lower(each, target), target))
        elif chosen.get(DETERMINISTIC.name) and _ATOMIC_CALL.search(each.text):
            raise ScheduleError(
                f"{DETERMINISTIC.name}=1 rules out the atomics in the source of {engine.name}"
            )
        else:
            codes.append(Code(None, each, target))
    return tuple(codes)


def scratch_bytes(engine: Engine, region: Region, target: Target, chosen: Choices) -> int:
    stated = engine.workspace_bytes(region, target, chosen)
    return scratch_of(_kernels(engine, region, target, chosen)) if stated is None else stated


def scratch_of(kernels: Sequence[Program | Source]) -> int:
    """The workspace bytes of one region's kernels, which share buffers by name."""
    buffers: dict[str, Buffer] = {}
    for kernel in kernels:
        for argument in kernel.buffers if isinstance(kernel, Program) else kernel.arguments:
            buffer = argument.buffer if isinstance(argument, TensorMap) else argument
            if buffer.role in ("scratch", "zeroed"):
                buffers[buffer.name] = buffer
    return sum(buffer.bytes for buffer in buffers.values())


def _kernels(engine: Engine, region: Region, target: Target, chosen: Choices) -> Sequence[Program | Source]:
    kernels = engine.build(region, target, chosen)
    is_list = isinstance(kernels, list | tuple) and all(
        isinstance(each, Program | Source) for each in kernels
    )
    if not is_list or not kernels:
        raise EngineError(f"{engine.name}.build must return a list of tile programs or sources")
    return kernels
