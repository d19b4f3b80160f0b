"""From a leaf to its tile programs, source and binaries. Each is made once for equal regions."""

from __future__ import annotations

import pickle
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

from forklab import backends
from forklab.backends.code import Binary, Source, TensorMap
from forklab.cache import on_disk, revision
from forklab.engines.region import Region
from forklab.errors import EngineError, ScheduleError
from forklab.knobs import Choices, KnobValue
from forklab.knobs.builtin import DETERMINISTIC, WORKSPACE_SIZE_LIMIT
from forklab.targets import Target
from forklab.tile import Buffer, Program

if TYPE_CHECKING:
    from forklab.engines.registry import Catalog

_ATOMIC_CALL = re.compile(r"\b(unsafeAtomic|atomic)[A-Z]\w*\s*\(|\b(atom|red)\.\w+\.|__(hip_)?atomic_")


@dataclass(eq=False)
class Code:
    """One launch."""

    source: Source
    target: Target
    original: Callable[[], Program | Source]  # what the engine built; a cached source does not need it
    _binary: Binary | None = None

    @property
    def program(self) -> Program | None:
        """None where an engine wrote the source itself."""
        original = self.original()
        return original if isinstance(original, Program) else None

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

    @cache
    def kernels() -> Sequence[Program | Source]:
        built = engine.build(region, target, chosen)
        is_list = isinstance(built, list | tuple) and len(built) > 0
        if not is_list or not all(isinstance(each, Program | Source) for each in built):
            raise EngineError(f"{engine.name}.build must return a list of tile programs or sources")
        require_room(scratch_of(built), chosen)
        return built

    def kernel(position: int) -> Program | Source:
        return kernels()[position]

    def write() -> list[Source]:
        return [_source_of(each, target, chosen) for each in kernels()]

    if engine in catalog.built_in:  # a plugin may build from files that no revision covers
        names = [region.name, *(each.name for each in region.graph.inputs)]
        identity = [names, region.key, backends.identity(target), leaf, revision(type(engine))]
        stored = on_disk("sources", identity, lambda: zlib.compress(pickle.dumps(write())))
        sources = pickle.loads(zlib.decompress(stored))
    else:
        sources = write()
    return tuple(Code(each, target, partial(kernel, position)) for position, each in enumerate(sources))


def _source_of(kernel: Program | Source, target: Target, chosen: Choices) -> Source:
    if isinstance(kernel, Program):
        return backends.lower(kernel, target)
    if chosen.get(DETERMINISTIC.name) and _ATOMIC_CALL.search(kernel.text):
        raise ScheduleError(
            f"{DETERMINISTIC.name}=1 rules out the atomics in the source of {chosen['ENGINE']}"
        )
    return _with_keywords(kernel)


def _with_keywords(source: Source) -> Source:
    """HIP is built with no header, so the keywords that an engine's own source uses are defined for it."""
    if source.language != "hip":
        return source
    from forklab.backends.gpu.prelude import helpers_for

    keywords = " ".join(re.findall(r"\b(?:__\w+|threadIdx|blockIdx|atomicAdd)\b", source.text))
    return replace(source, text=f"{helpers_for(keywords, 'hip', {})}\n{source.text}")


def require_room(size: int, chosen: Choices) -> None:
    limit = chosen.get(WORKSPACE_SIZE_LIMIT.name, size)
    if size > limit:
        raise ScheduleError(
            f"it needs {size} bytes of scratch or more; {WORKSPACE_SIZE_LIMIT.name} leaves {limit}"
        )


def scratch_of(kernels: Sequence[Program | Source]) -> int:
    """The workspace bytes of one region's kernels, which share buffers by name."""
    buffers: dict[str, Buffer] = {}
    for kernel in kernels:
        for argument in kernel.buffers if isinstance(kernel, Program) else kernel.arguments:
            buffer = argument.buffer if isinstance(argument, TensorMap) else argument
            if buffer.role in ("scratch", "zeroed"):
                buffers[buffer.name] = buffer
    return sum(buffer.bytes for buffer in buffers.values())
