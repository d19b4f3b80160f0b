"""The doors to and from PyTorch. It is optional and slow to import, so it loads when one is used."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, cast

from forklab.errors import GraphError
from forklab.graph.graph import Graph

TorchFunction = Callable[..., tuple[Any, ...]]


def to_torch(graph: Graph) -> TorchFunction:
    """The graph as straight-line PyTorch code that takes one tensor for each input, and returns a tuple."""
    return cast(TorchFunction, _module("torch_export").to_torch(graph))


def torch_reference(graph: Graph, tensors: Sequence[Any]) -> list[Any]:
    """What `reference` gives, as float64 tensors on the device that holds `tensors`."""
    return list(_module("torch_export").torch_reference(graph, tensors))


def fused_call(graph: Graph) -> TorchFunction | None:
    """Like `to_torch`, but as one fused call into a vendor's GPU library, where there is one."""
    return cast(TorchFunction | None, _module("torch_export").fused_call(graph))


def from_torch(function: Callable[..., Any], *example_inputs: Any, **example_keywords: Any) -> Graph:
    """Traces a function or a module. The tensors among its arguments become the inputs, in order.

    Parameters, buffers and other tensors that it reads are bound to the graph.
    """
    return cast(Graph, _module("torch_import").from_torch(function, example_inputs, example_keywords))


def from_code(code: str) -> Graph:
    """Runs PyTorch code that ends in an expression. Each random tensor that it makes becomes an input."""
    return cast(Graph, _module("torch_import").from_code(code))


def _module(name: str) -> Any:
    if importlib.util.find_spec("torch") is None:
        raise GraphError("this needs PyTorch: pip install torch")
    return importlib.import_module(f"forklab.graph.{name}")
