"""`Graph`: some outputs, and everything that they are computed from."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from forklab import dtypes
from forklab.display import Displayed
from forklab.errors import GraphError
from forklab.graph.node import Tensor, require_tensors

Value = TypeVar("Value")


class Graph(Displayed):
    """A function from `inputs` to `outputs`.

    Inputs are in the order of their declaration unless `inputs` gives one. `bound` holds arrays for
    inputs that a caller need not pass, such as a module's parameters.
    """

    def __init__(
        self,
        *outputs: Tensor,
        inputs: Sequence[Tensor] | None = None,
        bound: Mapping[Tensor, Any] | None = None,
        name: str = "",
    ) -> None:
        require_tensors("Graph", *outputs, *(inputs or ()))
        if not outputs:
            raise GraphError("a graph needs at least one output")
        if any(each.dtype == dtypes.u4 for each in outputs):
            raise GraphError("an output cannot be u4; convert it with .to()")
        needed = topological_order(outputs)
        used = sorted((each for each in needed if each.op == "input"), key=lambda each: each.serial)
        self.inputs = tuple(used if inputs is None else inputs)
        declared = set(self.inputs)
        if len(declared) != len(self.inputs) or any(each.op != "input" for each in declared):
            raise GraphError("a graph's inputs must be distinct tensors made by tensor()")
        self.bound = dict(bound or {})
        if missing := [each for each in (*used, *self.bound) if each not in declared]:
            raise GraphError(f"{missing[0]!r} is not among the graph's inputs")
        self.outputs = outputs
        self.nodes = (*self.inputs, *(each for each in needed if each.op != "input"))
        self.name = name

    @property
    def free_inputs(self) -> tuple[Tensor, ...]:
        """The inputs that a caller must pass."""
        return tuple(each for each in self.inputs if each not in self.bound)

    def arguments(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """One array for each input, given one for each input or one for each free input."""
        if len(arrays) == len(self.inputs):
            return arrays
        if len(arrays) != len(self.free_inputs):
            names = ", ".join(each.name for each in self.free_inputs)
            raise GraphError(f"the graph takes {len(self.free_inputs)} arrays ({names}), not {len(arrays)}")
        given = iter(arrays)
        return [self.bound[each] if each in self.bound else next(given) for each in self.inputs]

    def evaluate(
        self, values: Iterable[Value], compute: Callable[[Tensor, list[Value]], Value]
    ) -> list[Value]:
        """Carries one value for each input through `compute(node, operands)`, freeing the spent ones."""
        known = dict(zip(self.inputs, values, strict=True))
        last_user = {operand: each for each in self.nodes for operand in each.inputs}
        for each in self.nodes[len(self.inputs) :]:
            known[each] = compute(each, [known[operand] for operand in each.inputs])
            for operand in set(each.inputs).difference(self.outputs):
                if last_user[operand] is each:
                    del known[operand]
        return [known[each] for each in self.outputs]

    @cached_property
    def key(self) -> str:
        """A hash of what the graph computes and how its tensors are laid out. Names do not count."""
        number = {each: position for position, each in enumerate(self.nodes)}
        rows: list[object] = [[number[each] for each in self.outputs]]
        for each in self.nodes:
            operands = [number[operand] for operand in each.inputs]
            rows.append((each.op, operands, sorted(each.attrs.items()), each.type_text))
        return hashlib.sha256(repr(rows).encode()).hexdigest()[:32]

    @cached_property
    def flops(self) -> int:
        """Twice the multiply-adds of its products. A causal mask leaves out what it hides."""
        return 2 * sum(map(_multiply_adds, self.nodes))

    @cached_property
    def bytes(self) -> int:
        """The least traffic to memory: each input that it uses read once, and each output written once."""
        stored = [*(each for each in topological_order(self.outputs) if each.op == "input"), *self.outputs]
        return sum(each.dtype.bytes_for(min(each.size, each.span)) for each in stored)

    def __str__(self) -> str:
        labels: dict[Tensor, str] = {}
        lines = []
        taken: set[str] = set()
        for position, each in enumerate(self.nodes):
            if each.op == "constant":
                labels[each] = repr(each.attrs["value"])
                continue
            is_plain = each.name.replace(".", "_").isidentifier() and each.name not in taken
            labels[each] = each.name if is_plain else f"%{position}"
            taken.add(labels[each])
            arguments = [labels[operand] for operand in each.inputs]
            arguments += [f"{key}={value}" for key, value in each.attrs.items() if key != "fn"]
            call = f"{each.attrs.get('fn', each.op)}({', '.join(arguments)})"
            lines.append(f"{labels[each]}: {each.type_text} = {call}")
        return "\n".join([*lines, f"return {', '.join(labels[each] for each in self.outputs)}"])

    def __repr__(self) -> str:
        return str(self)


def topological_order(outputs: Sequence[Tensor]) -> list[Tensor]:
    """All that `outputs` need, each after its operands. It does not recurse, because models are deep."""
    done: dict[Tensor, None] = {}
    stack = [(each, False) for each in reversed(outputs)]
    while stack:
        current, is_expanded = stack.pop()
        if is_expanded:
            done[current] = None
        elif current not in done:
            stack.append((current, True))
            stack.extend((operand, False) for operand in reversed(current.inputs))
    return list(done)


def _multiply_adds(each: Tensor) -> int:
    if each.op in ("matmul", "linear"):
        return each.size * each.inputs[0].shape[-1]
    if each.op == "conv2d":
        return each.size * math.prod(each.inputs[1].shape[1:])
    if each.op == "attention":
        batch, heads, queries, size = each.inputs[0].shape
        keys = each.inputs[1].shape[2]
        diagonal = min(queries, keys)
        pairs = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys
        return batch * heads * (pairs if each.attrs["causal"] else queries * keys) * (size + each.shape[3])
    return 0
