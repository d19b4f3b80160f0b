"""The original's initialisations, written once for NumPy and torch: large inputs are drawn on the device."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forklab.backends.arrays import Layout
from forklab.bench.flags import Options
from forklab.bench.problem import is_complex, matrix
from forklab.graph import Tensor
from forklab.graph.float64 import value_range
from forklab.measure.buffers import Buffers

# Constants would hide most faults, and sines can cancel to less than a right sum's rounding error.
# So a kernel that is timed on these is verified on random data.
PATTERNS = ("trig_float", "special", "zero")
_HOST_CHUNK, _DEVICE_CHUNK = 2**18, 2**25  # elements drawn at once
_SPECIAL = {"a": 65280.0, "b": 6.07967376708984375e-05}


@dataclass(frozen=True)
class Draw:
    """Fills one input of a problem's graph, gaps and all."""

    options: Options
    tensor: Tensor
    seed: tuple[int, int]

    def on_host(self) -> Any:
        memory = self._flat.empty()

        def fill(start: int) -> None:
            position = np.arange(start, min(start + _HOST_CHUNK, memory.size))
            uniform = np.random.default_rng([*self.seed, start]).random((2, position.size))
            memory[start : start + _HOST_CHUNK] = self._values(np, position, uniform)

        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, range(0, memory.size, _HOST_CHUNK)))
        return Layout.of(self.tensor).view(memory.view(np.uint8))

    def on_device(self, buffers: Buffers, address: int) -> None:
        import torch

        memory = buffers.tensor(self._flat, address)
        generator = torch.Generator(memory.device).manual_seed(hash(self.seed) % 2**63)
        for start in range(0, len(memory), _DEVICE_CHUNK):
            position = torch.arange(start, min(start + _DEVICE_CHUNK, len(memory)), device=memory.device)
            uniform = torch.rand(
                (2, len(position)), generator=generator, device=memory.device, dtype=torch.float64
            )
            memory[start : start + _DEVICE_CHUNK].copy_(self._values(torch, position, uniform))

    @property
    def _flat(self) -> Layout:
        return replace(Layout.of(self.tensor), shape=(self.tensor.span,), strides=(1,))

    def _values(self, xp: Any, position: Any, uniform: Any) -> Any:
        dtype = self.tensor.dtype
        values = self._real(xp, position, *uniform)
        return xp.clip(values if dtype.is_float else xp.round(values), *value_range(dtype))

    def _real(self, xp: Any, position: Any, uniform: Any, second: Any) -> Any:
        name, _, group = self.tensor.name.lower().partition(".")
        dtype, method = self.tensor.dtype, self.options.initialization
        if name.startswith("scale"):
            return (1 + xp.floor(10 * uniform)) / 10
        if name == "bias" or method == "rand_int":
            low, high = (1, 3) if dtype.name == "i8" else (-2, 2) if dtype.bits == 16 else (1, 10)
            whole = low + xp.floor((high - low + 1) * uniform)
            if name != "b":
                return whole
            stored = matrix(self.options, name, int(group or 0))
            element = position // (2 if is_complex(self.options) else 1)
            row = element % stored.ld
            column = (element % stored.stride if stored.stride else element) // stored.ld
            return whole * (1 - 2 * ((row + column) % 2))  # B's signs alternate, as on a chessboard
        match method:
            case "zero":
                return 0 * uniform
            case "special" if name in _SPECIAL:
                return 0 * uniform + _SPECIAL[name]
            case "trig_float":
                return (xp.cos if name == "b" else xp.sin)(0 * uniform + position)
            case "uniform_01":
                return uniform
            case "norm_dist":
                return xp.sqrt(-2 * xp.log1p(-uniform)) * xp.cos(2 * xp.pi * second)
        return (uniform - 0.5) * (1 if dtype.is_float else 4)  # whole numbers would all be zero
