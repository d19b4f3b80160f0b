"""Turns a trace of PyTorch code into a graph."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

from forklab import dtypes
from forklab.errors import ForklabError, GraphError
from forklab.graph import layout
from forklab.graph.functional import full
from forklab.graph.graph import Graph
from forklab.graph.node import Tensor, tensor
from forklab.graph.torch_rules import Arguments, rule_for
from forklab.graph.torch_trace import Call, Tracer, Value, values_in


class Translation:
    """The nodes of some calls. A value that none of them made becomes an input."""

    def __init__(self, names: Mapping[Any, str] | None = None) -> None:
        self.nodes: dict[Value, Tensor] = {}
        self.inputs: dict[Tensor, Value] = {}
        self.captured: dict[Tensor, Any] = {}
        self._names = names or {}

    def node(self, value: Value) -> Tensor:
        example = value.example
        if value in self.nodes:
            return self.nodes[value]
        if value.is_constant and example.dtype == torch.int64 and example.int().long().equal(example):
            example = example.int()  # such as positions from arange
        if value.is_constant and example.ndim == 0:
            self.nodes[value] = full((), example.item(), example.dtype)
        else:
            name = self._names.get(value) or self._names.get(example) or f"input{len(self.inputs)}"
            address = example.storage_offset() * example.itemsize if is_fake(example) else example.data_ptr()
            # Weights mapped from a file can start in the middle of an element. A call copies those.
            alignment = 16 if address % example.itemsize else math.gcd(address, 16)
            self.nodes[value] = tensor(
                name, example.shape, example.dtype, strides=example.stride(), alignment=alignment
            )
            self.inputs[self.nodes[value]] = value
            if value.is_captured:
                self.captured[self.nodes[value]] = example.detach()
        return self.nodes[value]

    def add(self, call: Call) -> None:
        if (rule := rule_for(call.op)) is None:
            raise GraphError(f"unsupported operation {call.op}")
        try:
            positional, keywords = call.arguments_from(self.node)
            schema = call.op._schema.arguments
            named = Arguments({each.name: each.default_value for each in schema}, **keywords)
            named.update(zip((each.name for each in schema), positional, strict=False))
            named.update(result=call.results[0].example, source_device=call.operands[0].example.device)
            results = zip(call.results, pytree.tree_leaves(rule(named)), strict=True)
            self.nodes |= {value: _typed_as(value, node) for value, node in results if value.is_used}
        except GraphError as error:
            raise type(error)(f"unsupported operation {call.op}: {error}") from None

    def output(self, value: Value) -> Tensor:
        """The node of `value`, laid out as PyTorch lays it out, less any gaps."""
        node = self.node(value)
        return node.with_strides(layout.dense_strides(node.shape, value.example.stride()))


def _typed_as(value: Value, node: Tensor | None) -> Tensor:
    if node is None:
        raise GraphError("its indices are not supported")
    dtype = dtypes.dtype(value.example.dtype)
    if dtype.kind in ("int", "uint") and node.dtype != dtype:
        raise GraphError(f"arithmetic in {dtype} is not supported")
    return node.to(dtype)


def from_torch(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Graph:
    tracer = Tracer()
    returned = _run(tracer, function, arguments, keywords)
    names: dict[Any, str] = dict(
        zip(tracer.inputs, _argument_names(function, arguments, keywords), strict=True)
    )
    if isinstance(function, torch.nn.Module):
        names |= {each: name for name, each in (*function.named_parameters(), *function.named_buffers())}
    translation = Translation(names)
    outputs = _outputs(translation, tracer, returned)
    inputs = [translation.node(value) for value in tracer.inputs]
    bound = translation.captured
    name = getattr(function, "__name__", type(function).__name__)
    return Graph(*outputs, inputs=[*inputs, *bound], bound=bound, name=name)


class _CodeTracer(Tracer):  # type: ignore[no-untyped-call]
    """Runs the calls that set tensors and modules up, and records the rest."""

    SETUP = frozenset(
        {"to", "detach", "contiguous", "lift_fresh", "fill_", "zero_", "uniform_", "normal_", "tril", "triu"}
        | {"randn_like", "rand_like", "_has_compatible_shallow_copy_type"}
    )

    def runs_for_real(self, op: Any, tensors: list[Any]) -> bool:
        return not tensors or (op.overloadpacket.__name__ in self.SETUP and not any(map(is_fake, tensors)))


def from_code(code: str) -> Graph:
    scope: dict[str, Any] = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "math": math}

    def run() -> Any:
        module = ast.parse(code.strip(), "<code>")
        last = module.body.pop() if module.body else None
        if not isinstance(last, ast.Expr):
            raise GraphError("the code must end in an expression, such as F.relu(torch.randn(8, 64))")
        exec(compile(module, "<code>", "exec"), scope)
        return eval(compile(ast.Expression(last.value), "<code>", "eval"), scope)

    tracer = _CodeTracer()
    returned = _run(tracer, run, (), {})
    names = {value: name for name, value in scope.items() if isinstance(value, torch.Tensor)}
    return Graph(*_outputs(Translation(names), tracer, returned), name="code")


def _run(
    tracer: Tracer, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> list[Value]:
    try:
        returned = tracer.run(function, arguments, keywords)
    except ForklabError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise GraphError(f"the PyTorch code raised {type(error).__name__}: {error}") from error
    values = values_in(returned)
    if not values:
        raise GraphError("the PyTorch code returned no tensor")
    return values


def _outputs(translation: Translation, tracer: Tracer, returned: list[Value]) -> list[Tensor]:
    for call in tracer.calls:
        translation.add(call)
    return [translation.output(value) for value in returned]


def _argument_names(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> list[str]:
    """A name for each tensor among the arguments, from the parameter that receives it."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    except ValueError:  # a built-in
        names = []
    names += [f"input{position}" for position in range(len(names), len(arguments))]
    named = [*zip(names, arguments, strict=False), *keywords.items()]
    paths = [(name, *each) for name, tree in named for each in pytree.tree_leaves_with_path(tree)]
    return [name + pytree.keystr(path) for name, path, leaf in paths if isinstance(leaf, torch.Tensor)]
