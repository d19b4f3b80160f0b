"""`torch.compile(model, backend="forklab")`: supported calls become plans; PyTorch does the rest."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

import forklab
from forklab.errors import GraphError
from forklab.graph import VIEWS, Graph, Tensor, pointwise
from forklab.graph.torch_import import Translation
from forklab.graph.torch_trace import Call, Tracer, Value, tensors_in, values_in


class LeftToPyTorchWarning(UserWarning):
    """Part of a compiled model runs in PyTorch's kernels, not in ours."""


def backend(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Shapes and strides are part of a plan, so each new set of them is compiled when first seen."""
    variants: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def call(*arguments: Any) -> Any:
        key = tuple(
            (each.shape, each.stride()) if isinstance(each, torch.Tensor) else each for each in arguments
        )
        if key not in variants:
            variants[key] = _compile(module, arguments)
        return variants[key](*arguments)

    return call


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    reads: Sequence[Value]
    writes: Sequence[Value]


@dataclass
class _Stretch:
    """Consecutive calls that we can run, then the one that we cannot."""

    translation: Translation = field(default_factory=Translation)
    ours: list[Call] = field(default_factory=list)
    theirs: Call | None = None


def _compile(module: torch.fx.GraphModule, arguments: Sequence[Any]) -> Callable[..., Any]:
    tracer = Tracer()
    try:
        returned = tracer.run(module, arguments, {})
    except (GraphError, NotImplementedError) as error:  # the second is for higher-order operators
        warnings.warn(f"forklab left a whole graph to PyTorch: {error}", LeftToPyTorchWarning, stacklevel=2)
        return module
    devices = [each.device for each in tensors_in(arguments) if each.is_cuda]
    device = devices[0] if devices else torch.device("cpu")
    steps = _steps(_stretches(tracer.calls, device), values_in(returned), device)
    kept = set(values_in(returned))
    last_reader = {value: step for step in steps for value in step.reads if value not in kept}

    def run(*tensors: Any) -> tuple[Any, ...]:
        known = dict(zip(tracer.inputs, tensors, strict=True))
        for step in steps:
            results = step.function(*(known.get(value, value.example) for value in step.reads))
            known.update(zip(step.writes, tensors_in(results), strict=True))
            for value in step.reads:
                if last_reader.get(value) is step:
                    known.pop(value, None)
        return tuple(
            known[value] if value in known else value.example.clone() for value in values_in(returned)
        )

    def call(*arguments: Any) -> Any:
        results = iter(_ForwardOnly.apply(run, *tensors_in(arguments)))  # type: ignore[no-untyped-call]
        return pytree.tree_map_only(Value, lambda _: next(results), returned)

    return call


def _stretches(calls: Sequence[Call], device: torch.device) -> list[_Stretch]:
    stretches, reasons = [_Stretch()], []
    for call in calls:
        try:
            stored = [each.example for each in (*call.operands, *call.results) if not each.is_constant]
            if any(each.device != device for each in stored):
                raise GraphError(f"{call.op}, which is not on {device}")
            stretches[-1].translation.add(call)
            stretches[-1].ours.append(call)
        except GraphError as error:
            reasons.append(str(error).removeprefix("unsupported operation ").partition(";")[0])
            stretches[-1].theirs = call
            stretches.append(_Stretch())
    if reasons:
        listed = "; ".join(dict.fromkeys(reasons))
        warnings.warn(f"forklab left these to PyTorch: {listed}", LeftToPyTorchWarning, stacklevel=2)
    return stretches


def _steps(stretches: list[_Stretch], returned: list[Value], device: torch.device) -> list[_Step]:
    """Walks backwards, so that a plan stores only what something after it reads."""
    steps: list[_Step] = []
    needed = set(returned)
    for stretch in reversed(stretches):
        if stretch.theirs:
            steps.append(_pytorch_step(stretch.theirs))
            needed.update(stretch.theirs.operands)
        # A view that only later steps read costs nothing in PyTorch, and would cost us a copy.
        computed = []
        for call in reversed(stretch.ours):
            if call.op.is_view and needed.intersection(call.results):
                steps.append(_pytorch_step(call))
                needed.update(call.operands)
            elif not call.op.is_view:
                computed += call.results
        if outputs := [value for value in reversed(computed) if value in needed]:
            steps.append(_plan_step(stretch.translation, outputs, device))
            needed.update(steps[-1].reads)
    return steps[::-1]


def _pytorch_step(call: Call) -> _Step:
    # Our results have no gaps, so a view that suited PyTorch's strides might need a copy.
    op = torch.reshape if call.op is torch.ops.aten.view.default else call.op

    def function(*tensors: Any) -> Any:
        arguments, keywords = call.arguments_from(dict(zip(call.operands, tensors, strict=True)).__getitem__)
        return op(*arguments, **keywords)

    return _Step(function, call.operands, call.results)


def _plan_step(translation: Translation, outputs: list[Value], device: torch.device) -> _Step:
    # The cast makes a clone a real copy; a plan would return a view of its input.
    nodes = [
        pointwise("cast", each, dtype=each.dtype) if _is_view_of_input(each) else each
        for each in map(translation.output, outputs)
    ]
    inputs = Graph(*nodes).inputs
    bound = {each: translation.captured[each] for each in inputs if each in translation.captured}
    graph = Graph(*nodes, bound=bound)
    if not graph.free_inputs:  # with no tensor to follow, a plan could not tell where its results belong
        return _Step(
            lambda: [each.to(device) for each in forklab.to_torch(graph)(*bound.values())], (), outputs
        )
    plan = forklab.compile(graph, target="cpu" if device.type == "cpu" else None)
    return _Step(plan, [translation.inputs[each] for each in graph.free_inputs], outputs)


def _is_view_of_input(node: Tensor) -> bool:
    return _is_view_of_input(node.inputs[0]) if node.op in VIEWS else node.op == "input"


class _ForwardOnly(torch.autograd.Function):
    """Makes `backward` an error. Without it, gradients would silently stop at our kernels."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *tensors: Any) -> Any:
        return run(*(each.detach() for each in tensors))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise GraphError('the "forklab" backend is for inference: it has no backward pass')
