"""A graph as PyTorch code: the baseline that we are timed against, and the reference for large graphs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from forklab import dtypes
from forklab.dtypes import DType, arithmetic_type
from forklab.graph.data import require_array_shape
from forklab.graph.float64 import slices_of, value_range
from forklab.graph.functional import scaled_linear
from forklab.graph.graph import Graph
from forklab.graph.node import Tensor
from forklab.graph.pytorch import TorchFunction

_SCORES_AT_ONCE = 2**27  # of float64 attention: 1 GiB
_OPERATORS = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne")
}
_OPERATORS["div"] = operator.truediv
# The other pointwise functions are torch's of the same name.
_POINTWISE: dict[str, Callable[..., Any]] = _OPERATORS | {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def torch_dtype(dtype: DType) -> Any:
    """The dtype of a PyTorch tensor that holds `dtype`. For u4 that is uint8, two to a byte."""
    return torch.uint8 if dtype == dtypes.u4 else getattr(torch, dtype.long_name)


def to_torch(graph: Graph) -> TorchFunction:
    """Generates the code once, so that neither eager calls nor torch.compile pay for walking the graph."""
    code = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(code)
    arguments = [torch.fx.Proxy(code.placeholder(f"input{n}"), tracer) for n in range(len(graph.inputs))]
    results = _Translator(arguments, exact=False).run(graph)
    code.output(tuple(tracer.create_arg(each) for each in results))
    forward: TorchFunction = torch.fx.GraphModule({}, code).forward
    return forward


def torch_reference(graph: Graph, tensors: Sequence[Any]) -> list[Any]:
    arguments = graph.arguments(tensors)
    for declared, given in zip(graph.inputs, arguments, strict=True):
        require_array_shape(declared, given.shape)
    with torch.no_grad():
        return [each.double() for each in _Translator(arguments, exact=True).run(graph)]


def fused_call(graph: Graph) -> TorchFunction | None:
    return _activated_call(graph) or _scaled_call(graph)


def _scaled_call(graph: Graph) -> TorchFunction | None:
    """Recognises an fp8 linear of inputs, with a scale for each row and for each column."""
    if [each.dtype for each in graph.inputs] != [dtypes.f8e4m3, dtypes.f8e4m3, dtypes.f32, dtypes.f32]:
        return None
    x, weight, x_scale, weight_scale = graph.inputs
    shapes = [x.shape[1:], x_scale.shape, weight_scale.shape]
    if weight.ndim != 2 or shapes != [weight.shape[1:], (*x.shape[:1], 1), weight.shape[:1]]:
        return None
    is_tiled = all(side % 16 == 0 for side in weight.shape)
    if not is_tiled or Graph(scaled_linear(x, weight, x_scale, weight_scale)).key != graph.key:
        return None

    def scaled_product(x: Any, weight: Any, rows: Any, columns: Any) -> tuple[Any, ...]:
        return (torch._scaled_mm(x, weight.t(), rows, columns.unsqueeze(0), out_dtype=torch.bfloat16),)

    return scaled_product


def _activated_call(graph: Graph) -> TorchFunction | None:
    """Recognises a linear or a convolution of inputs, with a bias and an activation."""
    last, *others = graph.outputs
    fn = last.attrs.get("fn")
    if others or fn not in ("relu", "gelu_tanh"):
        return None
    anchor = last.inputs[0]
    if len(anchor.inputs) != 3 or any(
        each.op != "input" or each.dtype != last.dtype for each in anchor.inputs
    ):
        return None
    pick = operator.itemgetter(*map(graph.inputs.index, anchor.inputs))

    def linear_activation(*tensors: Any) -> tuple[Any, ...]:
        x, weight, bias = pick(tensors)
        return (torch._addmm_activation(bias, x, weight.t(), use_gelu=fn == "gelu_tanh"),)

    def convolution_relu(*tensors: Any) -> tuple[Any, ...]:
        x, weight, bias = pick(tensors)
        stride, padding, dilation, groups = (
            anchor.attrs[key] for key in ("stride", "padding", "dilation", "groups")
        )
        return (torch.cudnn_convolution_relu(x, weight, bias, stride, padding[::2], dilation, groups),)

    if anchor.op == "linear" and anchor.ndim == 2:
        return linear_activation
    if (
        anchor.op == "conv2d"
        and fn == "relu"
        and anchor.attrs["padding"][::2] == anchor.attrs["padding"][1::2]
    ):
        return convolution_relu
    return None


class _Translator:
    """Applies each node to tensors or to their proxies. With `exact`, every number is a float64."""

    def __init__(self, arguments: Sequence[Any], exact: bool) -> None:
        self.arguments = arguments
        self.exact = exact

    def run(self, graph: Graph) -> list[Any]:
        results = graph.evaluate(map(self._input, graph.inputs, self.arguments), self._compute)
        return list(map(self._tensor, graph.outputs, results))

    def _held_as(self, dtype: DType) -> Any:
        return torch.float64 if self.exact and dtype != dtypes.boolean else torch_dtype(dtype)

    def _input(self, node: Tensor, value: Any) -> Any:
        if node.dtype == dtypes.u4:
            value = torch.stack([value & 15, value >> 4], -1).reshape(node.shape)
        return value.to(self._held_as(node.dtype)) if self.exact else value

    def _tensor(self, node: Tensor, value: Any) -> Any:
        """Constants stay Python numbers until an operation needs a tensor."""
        if node.op != "constant":
            return value
        make = self.arguments[0].new_full if self.arguments else torch.full
        return make((), value, dtype=self._held_as(node.dtype))

    def _as(self, dtype: DType, node: Tensor, value: Any) -> Any:
        tensor = self._tensor(node, value)
        return (
            tensor if self._held_as(dtype) == self._held_as(node.dtype) else tensor.to(self._held_as(dtype))
        )

    def _compute(self, node: Tensor, values: list[Any]) -> Any:
        attrs = node.attrs
        if node.op == "constant":
            return attrs["value"]
        if node.op == "pointwise":
            return self._pointwise(node, values)
        operands = list(map(self._tensor, node.inputs, values))
        x = operands[0]
        match node.op:
            case "reshape":
                return x.reshape(node.shape)
            case "permute":
                return x.permute(attrs["dims"])
            case "slice":
                return x[slices_of(node)]
            case "expand":
                return x.expand(node.shape)
            case "concat":
                return torch.cat(operands, attrs["axis"])
            case "softmax" if len(attrs["axes"]) == 1:
                return torch.softmax(x, attrs["axes"][0])
            case "softmax":
                ends = tuple(range(-len(attrs["axes"]), 0))
                moved = x.movedim(attrs["axes"], ends)
                return moved.flatten(ends[0]).softmax(-1).reshape_as(moved).movedim(ends, attrs["axes"])
            case "reduce":
                fn = {"max": "amax", "min": "amin"}.get(attrs["fn"], attrs["fn"])
                return getattr(torch, fn)(x, attrs["axes"], keepdim=True)
            case "matmul" | "linear":
                return self._product(node, operands)
        return getattr(self, f"_{node.op}")(node, operands)

    def _pointwise(self, node: Tensor, values: list[Any]) -> Any:
        fn = node.attrs["fn"]
        if fn == "cast":
            return self._cast(node, self._tensor(node.inputs[0], values[0]))
        first = 1 if fn == "where" else 0  # a condition takes no part in promotion
        computed = [each for each in node.inputs[first:] if each.op != "constant"]
        kinds = {each.dtype for each in computed}
        common = node.dtype
        if node.dtype == dtypes.boolean:
            common = node.inputs[-1].dtype if not computed else computed[0].dtype
            common = arithmetic_type(common) if len(kinds) > 1 or common.bits <= 8 else common
        takes_number = bool(computed) and fn in (*_OPERATORS, "maximum", "minimum")
        operands = [
            value if takes_number and each.op == "constant" else self._as(common, each, value)
            for each, value in zip(node.inputs[first:], values[first:], strict=True)
        ]
        if fn == "where":
            return torch.where(self._tensor(node.inputs[0], values[0]), *operands)
        if fn in ("maximum", "minimum") and len(computed) == 1:
            x, bound = operands if node.inputs[1].op == "constant" else reversed(operands)
            return x.clamp(min=bound) if fn == "maximum" else x.clamp(max=bound)
        return (_POINTWISE.get(fn) or getattr(torch, fn))(*operands)

    def _cast(self, node: Tensor, x: Any) -> Any:
        source, dtype = node.inputs[0].dtype, node.dtype
        if dtype == dtypes.boolean:
            return x.to(torch.bool)
        if not dtype.is_float and source.is_float:
            x = x.to(torch.float64 if self.exact or dtype.bits > 8 or source.bits > 32 else torch.float32)
            x = x.nan_to_num().clamp(*value_range(dtype))
        elif dtype.bits == 8 and source != dtype:
            x = (x if self.exact else x.float()).clamp(*value_range(dtype))
        x = x.to(torch_dtype(dtype))
        return x.double() if self.exact else x

    def _product(self, node: Tensor, operands: list[Any]) -> Any:
        left = node.inputs[0]
        multiply = F.linear if node.op == "linear" else torch.matmul
        if self.exact or all(each.dtype == node.dtype for each in node.inputs):
            return multiply(*operands)
        x, weight, *bias = operands
        is_plain = left.ndim == node.inputs[1].ndim == 2 and node.size and left.size
        is_tiled = is_plain and left.shape[1] % 16 == node.shape[1] % 16 == 0  # as the 8-bit calls need
        if is_tiled and left.dtype == dtypes.i8 and left.shape[0] > 16 and node.op == "linear":
            result = torch._int_mm(x.contiguous(), weight.contiguous().t())
        elif is_tiled and left.dtype == dtypes.f8e4m3 and node.op == "linear":
            one = x.new_ones((), dtype=torch.float32)
            result = torch._scaled_mm(
                x.contiguous(), weight.contiguous().t(), one, one, out_dtype=torch.float32
            )
        else:
            wide = torch.float64 if left.dtype in (dtypes.i8, dtypes.i32, dtypes.f64) else torch.float32
            result = multiply(x.to(wide), weight.to(wide))
        return (result + bias[0] if bias else result).to(torch_dtype(node.dtype))

    def _norm(self, node: Tensor, operands: list[Any]) -> Any:
        attrs, (x, *affine) = node.attrs, operands
        axes, eps, is_rms = attrs["axes"], attrs["eps"], attrs["kind"] == "rms"
        weight, bias = affine[0] if attrs["has_weight"] else None, affine[-1] if attrs["has_bias"] else None
        normalized = node.shape[axes[0] :]
        shapes = {each.shape for each in node.inputs[1:]}
        has_call = len(normalized) == len(axes) and all(each.dtype == node.dtype for each in node.inputs)
        if has_call and node.size and not self.exact:
            is_planes = axes == (2, 3) and math.prod(normalized) > 1 and shapes <= {(node.shape[1], 1, 1)}
            if is_planes and not is_rms:
                weight, bias = (each if each is None else each.flatten() for each in (weight, bias))
                return F.instance_norm(x, weight=weight, bias=bias, eps=eps)
            if shapes <= {normalized} and not is_rms:
                return F.layer_norm(x, normalized, weight, bias, eps)
            if shapes <= {normalized} and bias is None:
                return F.rms_norm(x, normalized, weight, eps)
        x = x.to(self._held_as(arithmetic_type(node.dtype)))
        x = x if is_rms else x - x.mean(axes, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(axes, keepdim=True) + eps)
        x = x if weight is None else x * weight
        return (x if bias is None else x + bias).to(self._held_as(node.dtype))

    def _attention(self, node: Tensor, operands: list[Any]) -> Any:
        query, key, value, *masks = operands
        batch, heads, queries, _ = node.shape
        _, key_heads, keys, _ = node.inputs[1].shape
        causal, is_additive = node.attrs["causal"], bool(masks) and node.inputs[3].dtype.is_float
        mask = self._as(node.dtype, node.inputs[3], masks[0]) if is_additive else masks[0] if masks else None
        scale = node.attrs["scale"]
        if scale <= 0:  # PyTorch's fused causal kernel scales its mask too, which gives NaN
            query, scale = query * (-1 if scale else 0), -scale or 1.0
        attend = functools.partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=heads != key_heads)
        # The fused calls take one kind of mask. float64 has no fused call, so its scores are made in parts.
        rows = max(1, _SCORES_AT_ONCE // max(1, batch * heads * keys) if self.exact else queries)
        if rows >= queries and not (causal and masks):
            return attend(query, key, value, attn_mask=mask, is_causal=causal)
        parts = []
        for start in range(0, max(queries, 1), rows):
            part = slice(start, start + rows)
            allowed = None if mask is None else mask.expand(-1, -1, queries, -1)[:, :, part]
            if causal:
                past = query.new_ones((min(rows, queries - start), keys), dtype=torch.bool).tril(start)
                hidden = -math.inf if is_additive else False
                allowed = past if allowed is None else torch.where(past, allowed, hidden)
            parts.append(attend(query[:, :, part], key, value, attn_mask=allowed))
        return torch.cat(parts, 2) if len(parts) > 1 else parts[0]

    def _conv2d(self, node: Tensor, operands: list[Any]) -> Any:
        x, weight, *bias = (self._as(node.dtype, *pair) for pair in zip(node.inputs, operands, strict=True))
        attrs = node.attrs
        top, bottom, left, right = attrs["padding"]
        if (top, left) != (bottom, right):
            x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
        geometry = (attrs["stride"], (top, left), attrs["dilation"], attrs["groups"])
        return F.conv2d(x, weight, bias[0] if bias else None, *geometry)
