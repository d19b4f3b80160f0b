"""Records the ATen calls that PyTorch code makes, without computing them, as a list with no mutation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch.overrides import BaseTorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from forklab.errors import GraphError
from forklab.graph.torch_rules import rule_for

aten = torch.ops.aten


@dataclass(eq=False)
class Value:
    """One state of one tensor. A captured tensor, which no recorded call made, is its own example."""

    example: Any
    is_captured: bool = False
    is_constant: bool = False  # captured, and computed from no input or parameter
    is_used: bool = False


@dataclass(frozen=True)
class Call:
    op: Any
    arguments: tuple[Any, dict[str, Any]]  # positional and keyword, with a Value for each tensor
    results: list[Value]

    @property
    def operands(self) -> list[Value]:
        return values_in(self.arguments)

    def arguments_from(self, look_up: Callable[[Value], Any]) -> Any:
        return pytree.tree_map_only(Value, look_up, self.arguments)


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Value)]


def tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Tracer(TorchDispatchMode):
    """In inference mode, calls such as `linear` arrive here whole, before PyTorch takes them apart."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.inputs: list[Value] = []
        self._fake = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        # PyTorch's tensors hash by identity, so they serve as keys.
        self._values: dict[Any, Value] = {}
        self._constants: set[Any] = set()
        self._aliases: dict[Any, set[Any]] = {}  # the tensors that share each one's memory
        self._borrowed: set[Any] = set()  # the caller's, which must not change
        self._stale: set[Any] = set()

    def run(self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Fills `inputs` and `calls`, and gives what `function` returns, with a Value for each tensor."""
        with torch.inference_mode():
            arguments, keywords = pytree.tree_map_only(torch.Tensor, self._stand_in, (arguments, keywords))
            # Any function mode turns off the fused fast paths of nn.MultiheadAttention. Fake tensors log a
            # traceback for each shape error, which reaches the user anyway.
            with self, BaseTorchFunctionMode(), mock.patch.object(fake_tensor.log, "disabled", True):
                result = function(*arguments, **keywords)
        result = pytree.tree_map_only(torch.Tensor, self._value, result)
        self._drop_dead_calls(values_in(result))
        return result

    def runs_for_real(self, op: Any, tensors: list[Any]) -> bool:
        """Tables such as masks and positions are computed once, now."""
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        return op is aten.lift_fresh.default or (not is_random and self._constants.issuperset(tensors))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        if op.namespace == "prim":  # a question about a tensor, such as its device
            return op(*args, **kwargs)
        if self.runs_for_real(op, tensors):
            return self._compute(op, args, kwargs, tensors)
        if op._schema.is_mutable:
            return self._overwrite(op, args, kwargs)
        if not rule_for(op) and (result := self._decompose(op, args, kwargs)) is not NotImplemented:
            return result
        arguments = pytree.tree_map_only(torch.Tensor, self._value, (args, kwargs))
        try:
            with self._fake:
                result = op(*args, **kwargs)
        except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
            raise GraphError(f"unsupported operation {op}: it needs the values in a tensor") from None
        results = tensors_in(result)
        self._values.update((each, Value(each)) for each in results)
        self.calls.append(Call(op, arguments, [self._values[each] for each in results]))
        self._note_views(op, tensors, results)
        return result

    def _drop_dead_calls(self, returned: list[Value]) -> None:
        for value in returned:
            value.is_used = True
        for call in reversed(self.calls):
            for value in call.operands if any(each.is_used for each in call.results) else ():
                value.is_used = True
        self.calls = [call for call in self.calls if any(each.is_used for each in call.results)]

    def _stand_in(self, real: Any) -> Any:
        fake = self._fake.from_tensor(real.detach())
        self._values[fake] = Value(real)
        self.inputs.append(self._values[fake])
        self._borrowed.add(fake)
        return fake

    def _value(self, tensor: Any) -> Value:
        if tensor in self._stale:
            raise GraphError("unsupported operation: a tensor is read after one of its views was written")
        if tensor not in self._values:
            self._values[tensor] = Value(tensor, is_captured=True, is_constant=tensor in self._constants)
        return self._values[tensor]

    def _note_views(self, op: Any, tensors: list[Any], results: list[Any]) -> None:
        if op.is_view:
            family = self._aliases.setdefault(tensors[0], {tensors[0]})
            family.update(results)
            self._aliases.update(dict.fromkeys(results, family))

    def _compute(self, op: Any, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        for written in tensors if op._schema.is_mutable else ():
            for alias in self._aliases.get(written, {written}) & self._values.keys():
                self._values.pop(alias).example = alias.clone()  # earlier uses keep what it held
        result = op(*args, **kwargs)
        self._constants.update(tensors_in(result))
        self._note_views(op, tensors, tensors_in(result))
        return result

    def _overwrite(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Records `x.add_(y)` as `x = x.add(y)`."""
        name, target = op.overloadpacket.__name__, args[0]
        pure = getattr(getattr(aten, name.removesuffix("_"), None), op._overloadname, None)
        if (
            not name.endswith("_")
            or pure is None
            or pure._schema.is_mutable
            or torch.Tag.inplace_view in op.tags
        ):
            raise GraphError(f"unsupported operation {op}: it writes in place")
        family = self._aliases.get(target, {target})
        if any(
            each in self._borrowed or not (fake_tensor.is_fake(each) or each in self._constants)
            for each in family
        ):
            raise GraphError(f"unsupported operation {op}: it writes to an input or a parameter")
        with self:
            result = pure(*args, **kwargs).to(target.dtype)
        self._values[target] = self._value(result)
        self._stale.update(family - {target})
        self._constants -= family
        self._aliases[target] = {target}
        return target

    def _decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Takes a call apart, if that leaves only calls that have rules. Otherwise it stays whole."""
        start = len(self.calls)
        with self:
            result = op.decompose(*args, **kwargs)
            if result is NotImplemented and op in decomposition_table:
                result = decomposition_table[op](*args, **kwargs)
        if all(rule_for(call.op) for call in self.calls[start:]):
            return result
        del self.calls[start:]
        return NotImplemented
