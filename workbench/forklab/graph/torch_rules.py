"""How each ATen call becomes nodes. A call with no rule here is first taken apart into ones that have."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from forklab import dtypes
from forklab.dtypes import arithmetic_type
from forklab.errors import GraphError
from forklab.graph import anchors
from forklab.graph import functional as F
from forklab.graph.node import Operand, Tensor, pointwise


class Arguments(dict[str, Any]):
    """A call's arguments by their names in ATen, and an example of its `result`. Absent ones are None."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)


Rule = Callable[[Arguments], Any]


def rule_for(op: Any) -> Rule | None:
    name = op.overloadpacket.__name__
    return _RULES.get(f"{name}.{op._overloadname}", _RULES.get(name)) if op.namespace == "aten" else None


def _refuse_if(condition: object, what: str) -> None:
    if condition:
        raise GraphError(f"{what} is not supported")


def _times(value: Any, factor: float | None) -> Any:
    return value if factor in (None, 1) else value * factor


def _apply(fn: str, a: Arguments) -> Tensor:
    return pointwise(fn, a.self) if "other" not in a else pointwise(fn, a.self, _times(a.other, a.alpha))


def _compare(fn: str, a: Arguments) -> Tensor:
    """Unlike arithmetic, a comparison rounds its scalar to the tensor's type."""
    is_rounded = not isinstance(a.other, Tensor) and a.self.dtype.is_float
    return pointwise(fn, a.self, F.full((), a.other, a.self.dtype) if is_rounded else a.other)


def _logical(fn: str, a: Arguments) -> Tensor:
    return pointwise(fn, *(each.to("bool") for each in (a.self, a.other) if each is not None))


def _convert(x: Tensor, a: Arguments) -> Tensor:
    _refuse_if(a.device is not None and a.device != a.source_device, "a copy between devices")
    dtype = dtypes.dtype(a.result.dtype)
    is_narrowed = {x.dtype.kind, dtype.kind} <= {"int", "uint"} and dtype.bits == 8 and x.dtype != dtype
    _refuse_if(is_narrowed, "a conversion that wraps around")
    source = _before(x.inputs[0], "cast") if x.op == "norm" and len(x.inputs) == 1 else None
    if source is not None and source.dtype == dtype and (dtype.bits, x.dtype) == (16, dtypes.f32):
        # A norm of 16-bit values works in f32 anyway.
        return anchors.norm(x.attrs["kind"], source, x.attrs["axes"], None, None, x.attrs["eps"])
    return x.to(dtype)


def _before(value: Operand | None, fn: str) -> Tensor | None:
    """The first operand of `value`, if `fn` made it."""
    return value.inputs[0] if isinstance(value, Tensor) and value.attrs.get("fn") == fn else None


def _multiply(a: Arguments) -> Tensor:
    """Models spell RMSNorm out as `weight * (x * rsqrt(mean(x * x) + eps))`. As one node, it fuses."""
    for x, other in ((a.self, a.other), (a.other, a.self)):
        if not isinstance(x, Tensor) or not isinstance(other, Tensor):
            break
        shifted = _before(other, "rsqrt")
        mean = _before(shifted, "add")
        square = _before(mean, "mean")
        is_square = square is not None and _before(square, "mul") is x and square.inputs[1] is x
        if is_square and shifted is not None and mean is not None and shifted.inputs[1].op == "constant":
            return anchors.norm("rms", x, mean.attrs["axes"], None, None, shifted.inputs[1].attrs["value"])
        is_bare_norm = x.op == "norm" and len(x.inputs) == 1 and x.dtype == other.dtype
        if is_bare_norm and other.shape == x.shape[x.attrs["axes"][0] :]:
            return anchors.norm(x.attrs["kind"], x.inputs[0], x.attrs["axes"], other, None, x.attrs["eps"])
    return pointwise("mul", a.self, a.other)


def _divide(a: Arguments) -> Tensor:
    _refuse_if(a.rounding_mode, "a rounding mode")
    return pointwise("div", a.self, a.other)


def _power(a: Arguments) -> Tensor:
    x, exponent = a.self, a.exponent
    if isinstance(exponent, Tensor) or exponent not in (2, 3, 0.5, -0.5, -1):
        return pointwise("pow", x, exponent)
    if exponent in (2, 3):
        return pointwise("mul", x, x if exponent == 2 else x * x)
    return pointwise({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], x)


def _log1p(a: Arguments) -> Tensor:
    """Kahan's form: the quotient undoes the rounding of 1 + x."""
    x = a.self.to(arithmetic_type(dtypes.dtype(a.result.dtype)))
    total = x + 1
    return F.where(F.eq(total, 1) | F.eq(x, math.inf), x, F.log(total) * (x / (total - 1)))


def _along(a: Arguments, index: int | slice) -> Any:
    return a.self[(slice(None),) * (a.dim % a.self.ndim) + (index,)]


def _pad(a: Arguments) -> Tensor:
    _refuse_if(min(a.pad, default=0) < 0, "negative padding")
    x: Tensor = a.self
    for axis, before, after in zip(reversed(range(x.ndim)), a.pad[::2], a.pad[1::2], strict=False):
        edges = [
            F.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), a.value, x.dtype)
            for size in (before, after)
        ]
        x = F.cat([edges[0], x, edges[1]], axis)
    return x


def _reduce(fn: str, a: Arguments) -> Tensor:
    return anchors.reduce(fn, a.self.to(a.result.dtype), None if a.dim == [] else a.dim, bool(a.keepdim))


def _variance(a: Arguments) -> Tensor:
    x, dims = a.self.to(arithmetic_type(a.self.dtype)), a.dim or None
    total = F.sum((x - F.mean(x, dims, keepdim=True)) ** 2, dims, a.keepdim)
    return total / max(0, x.size // max(total.size, 1) - (1 if a.correction is None else a.correction))


def _add_product(a: Arguments) -> Tensor:
    product: Tensor = _times(anchors.matmul(a.get("mat1", a.batch1), a.get("mat2", a.batch2)), a.alpha)
    return product + _times(a.self, a.beta) if a.beta else product


def _scaled_product(a: Arguments) -> Tensor:
    _refuse_if(a.scale_result is not None, "scale_result")
    return F.scaled_linear(a.self, a.mat2.T, a.scale_a, a.scale_b, a.bias, out_dtype=a.result.dtype)


def _convolution(a: Arguments) -> Tensor:
    _refuse_if(a.transposed or a.weight.ndim > 4, "transposed or 3-D convolution")
    x, weight, stride, padding, dilation = a.input, a.weight, a.stride, a.padding, a.dilation
    if weight.ndim == 3:  # 1-D, as an image of one row
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    batched = x if x.ndim == 4 else x[None]
    result = anchors.conv2d(batched, weight, a.bias, stride, padding, dilation, a.groups)
    return result.reshape(a.result.shape)


def _attention(a: Arguments) -> Tensor:
    _refuse_if(a.dropout_p, "dropout")
    return anchors.scaled_dot_product_attention(
        a.query, a.key, a.value, a.attn_mask, is_causal=a.is_causal, scale=a.scale
    )


def _trailing_norm(kind: str, a: Arguments) -> Tensor:
    eps = arithmetic_type(a.input.dtype).eps if a.eps is None else a.eps
    return anchors.norm(kind, a.input, range(-len(a.normalized_shape), 0), a.weight, a.bias, eps)


def _channel_affine(x: Tensor, a: Arguments) -> Tensor:
    scaled = x if a.weight is None else x * F.per_channel(a.weight, x)
    return scaled if a.bias is None else scaled + F.per_channel(a.bias, x)


def _batch_norm(a: Arguments) -> Tensor:
    _refuse_if(a.training, "training mode (call .eval())")
    wide = arithmetic_type(a.input.dtype)
    mean, variance = (F.per_channel(each, a.input).to(wide) for each in (a.running_mean, a.running_var))
    return _channel_affine((a.input - mean) * F.rsqrt(variance + a.eps), a)


def _instance_norm(a: Arguments) -> Tensor:
    if not a.use_input_stats:
        return _batch_norm(a)
    _refuse_if(a.running_mean is not None, "updating running statistics")
    return F.mvn(a.input, a.weight, a.bias, a.eps)


def _group_norm(a: Arguments) -> Tensor:
    shape = a.input.shape
    groups = a.input.reshape(shape[0], a.num_groups, math.prod(shape[1:]) // a.num_groups)
    return _channel_affine(F.layer_norm(groups, eps=a.eps).reshape(shape), a)


_SAME_NAME = (
    "add sub neg abs maximum minimum exp log sqrt rsqrt reciprocal tanh erf sin cos floor sigmoid relu silu"
)

# By "name.overload", or by "name" for all of its overloads. None sends one overload to be taken apart.
_RULES: dict[str, Rule | None] = {
    **{fn: functools.partial(_apply, fn) for fn in _SAME_NAME.split()},
    **{fn: functools.partial(_compare, fn) for fn in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{f"bitwise_{fn}": functools.partial(_apply, fn) for fn in ("and", "or", "not")},
    **{f"logical_{fn}": functools.partial(_logical, fn) for fn in ("and", "or", "not")},
    **dict.fromkeys(["alias", "clone", "detach"], lambda a: a.self),
    **dict.fromkeys(
        ["view", "reshape", "_unsafe_view", "squeeze", "unsqueeze"], lambda a: a.self.reshape(a.result.shape)
    ),
    **dict.fromkeys(["mm.default", "bmm.default", "_int_mm"], lambda a: anchors.matmul(a.self, a.mat2)),
    **dict.fromkeys(["addmm.default", "baddbmm.default"], _add_product),
    **dict.fromkeys(["conv2d", "convolution"], _convolution),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], lambda a: F.clamp(a.self, a.min, a.max)),
    **dict.fromkeys(["zeros_like", "new_zeros"], lambda a: F.full(a.result.shape, 0, a.result.dtype)),
    **dict.fromkeys(["ones_like", "new_ones"], lambda a: F.full(a.result.shape, 1, a.result.dtype)),
    **dict.fromkeys(
        ["full_like", "new_full"], lambda a: F.full(a.result.shape, a.fill_value, a.result.dtype)
    ),
    **{fn: functools.partial(_reduce, fn) for fn in ("sum", "mean")},
    **dict.fromkeys(["amax", "max.default"], functools.partial(_reduce, "max")),
    **dict.fromkeys(["amin", "min.default"], functools.partial(_reduce, "min")),
    "view.dtype": None,
    "mul": _multiply,
    "div": _divide,
    "pow": _power,
    "rsub": lambda a: pointwise("sub", a.other, _times(a.self, a.alpha)),
    "ceil": lambda a: -F.floor(-a.self),
    "isnan": lambda a: F.ne(a.self, a.self),
    "sign": lambda a: (a.self > 0) - (a.self < 0),
    "exp2": lambda a: pointwise("pow", 2.0, a.self),
    "expm1": lambda a: F.tanh(a.self / 2) * (F.exp(a.self) + 1),  # unlike exp(x) - 1, accurate near zero
    "log1p": _log1p,
    "max.dim": lambda a: (_reduce("max", a), None),
    "min.dim": lambda a: (_reduce("min", a), None),
    "gelu": lambda a: F.gelu(a.self, a.approximate),
    "leaky_relu": lambda a: F.leaky_relu(a.self, a.negative_slope),
    "hardtanh": lambda a: F.clamp(a.self, a.min_val, a.max_val),
    "where.self": lambda a: F.where(a.condition, a.self, a.other),
    "masked_fill": lambda a: F.where(a.mask, a.value, a.self),
    "_to_copy": lambda a: _convert(a.self, a),
    "copy": lambda a: _convert(a.src, a).expand(a.result.shape),
    "expand": lambda a: a.self.expand(a.result.shape),
    "permute": lambda a: a.self.permute(a.dims),
    "transpose.int": lambda a: a.self.transpose(a.dim0, a.dim1) if a.self.ndim else a.self,
    "t": lambda a: a.self.T if a.self.ndim == 2 else a.self,
    "slice.Tensor": lambda a: _along(a, slice(a.start, a.end, a.step)),
    "select.int": lambda a: _along(a, a.index),
    "split.Tensor": lambda a: a.self.split(a.split_size, a.dim),
    "split_with_sizes": lambda a: a.self.split(a.split_sizes, a.dim),
    "unbind.int": lambda a: [_along(a, index) for index in range(a.self.shape[a.dim])],
    "cat": lambda a: F.cat([each for each in a.tensors if each.shape != (0,)] or a.tensors, a.dim),
    "constant_pad_nd": _pad,
    "var.correction": _variance,
    "_softmax": lambda a: anchors.softmax(a.self.to(a.result.dtype), a.dim),
    "linear": lambda a: anchors.linear(a.input, a.weight, a.bias),
    "matmul": lambda a: anchors.matmul(a.self, a.other),
    "_scaled_mm": _scaled_product,
    "scaled_dot_product_attention": _attention,
    "rms_norm": functools.partial(_trailing_norm, "rms"),
    "layer_norm": functools.partial(_trailing_norm, "layer"),
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
}
