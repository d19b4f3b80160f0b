"""Named graphs. Their builders live beside the kernels, a layer above, so they load on first use."""

from __future__ import annotations

import importlib
import os

from forklab.graph.graph import Graph


def workload(name: str) -> Graph:
    """The graph that a name such as "gemm.f16.512x512x512" stands for."""
    graph: Graph = importlib.import_module("forklab_kernels.workloads").workload(name)
    return graph


def suite() -> tuple[str, ...]:
    """The names of the 32 workloads on which speed is judged."""
    return tuple(importlib.import_module("forklab_kernels.workloads").SUITE)


def from_model(
    model: str | os.PathLike[str], layer: int = 0, tokens: int = 512, cache: int = 0, dtype: object = None
) -> Graph:
    """One decoder layer of a Llama or Qwen3 model, from its config.json or its Hugging Face name.

    It takes `tokens` new tokens after `cache` earlier ones. `dtype` defaults to the model's own.
    """
    graph: Graph = importlib.import_module("forklab_kernels.models").from_model(
        model, layer, tokens, cache, dtype
    )
    return graph
