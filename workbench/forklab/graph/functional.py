"""Operations named as in `torch.nn.functional`, composed from the few kinds of node."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Sequence

from forklab import dtypes
from forklab.dtypes import arithmetic_type
from forklab.errors import DTypeError, GraphError, ShapeError
from forklab.graph import layout
from forklab.graph.anchors import Axes, is_channels_last, linear, norm, reduce
from forklab.graph.node import Operand, Tensor, constant, node, pointwise, promoted_type, require_tensors

exp = functools.partial(pointwise, "exp")
log = functools.partial(pointwise, "log")
sqrt = functools.partial(pointwise, "sqrt")
rsqrt = functools.partial(pointwise, "rsqrt")
reciprocal = functools.partial(pointwise, "reciprocal")
tanh = functools.partial(pointwise, "tanh")
erf = functools.partial(pointwise, "erf")
sin = functools.partial(pointwise, "sin")
cos = functools.partial(pointwise, "cos")
floor = functools.partial(pointwise, "floor")
sigmoid = functools.partial(pointwise, "sigmoid")
relu = functools.partial(pointwise, "relu")
silu = functools.partial(pointwise, "silu")
maximum = functools.partial(pointwise, "maximum")
minimum = functools.partial(pointwise, "minimum")
eq = functools.partial(pointwise, "eq")
ne = functools.partial(pointwise, "ne")
where = functools.partial(pointwise, "where")

sum = functools.partial(reduce, "sum")
mean = functools.partial(reduce, "mean")
amax = functools.partial(reduce, "max")
amin = functools.partial(reduce, "min")


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise GraphError(f"gelu: approximate is 'none' or 'tanh', not {approximate!r}")
    return pointwise("gelu_tanh" if approximate == "tanh" else "gelu", input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return where(input > 0, input, input * negative_slope)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    raised = input if min is None else maximum(input, min)
    return raised if max is None else minimum(raised, max)


def full(shape: Sequence[int], value: float, dtype: object = "f32") -> Tensor:
    kind = dtypes.dtype(dtype)
    return constant(value, arithmetic_type(kind)).to(kind).expand(layout.checked_shape(shape))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require_tensors("cat", *tensors)
    if not tensors:
        raise ShapeError("cat needs at least one tensor")
    first = tensors[0]
    axis = layout.axis_index(dim, first.ndim)
    if len({(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in tensors}) > 1:
        raise ShapeError(
            f"cat: shapes {[each.shape for each in tensors]} may differ only in dimension {axis}"
        )
    dtype = first.dtype if len({each.dtype for each in tensors}) == 1 else promoted_type(tensors)
    parts = [each.to(dtype) for each in tensors if each.shape[axis]] or [first.to(dtype)]
    if len(parts) == 1:
        return parts[0]
    length = builtins.sum(part.shape[axis] for part in parts)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    like = layout.channels_last(shape) if all(map(is_channels_last, parts)) else None
    return node("concat", parts, shape, like=like, axis=axis)


def rms_norm(
    input: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, dim: Axes | None = None
) -> Tensor:
    """Normalises over `dim`: by default the dimensions that `weight` has, or else the last."""
    return norm("rms", input, _trailing_axes(dim, weight), weight, None, eps)


def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: Axes | None = None,
) -> Tensor:
    """Normalises over `dim`: by default the dimensions that `weight` has, or else the last."""
    return norm("layer", input, _trailing_axes(dim, bias if weight is None else weight), weight, bias, eps)


def mvn(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    across_channels: bool = False,
) -> Tensor:
    """Mean-variance normalisation of `input[n, c, ...]` over its pixels. Parameters are per channel."""
    require_tensors("mvn", input)
    if input.ndim < 3:
        raise ShapeError(f"mvn: expected (n, c, ...) with at least one more dimension, not {input.shape}")
    weight, bias = (None if each is None else per_channel(each, input) for each in (weight, bias))
    return norm("layer", input, range(1 if across_channels else 2, input.ndim), weight, bias, eps)


instance_norm = mvn


def per_channel(values: Tensor, image: Tensor) -> Tensor:
    """One value a channel, shaped to broadcast against `image[n, c, ...]`."""
    require_tensors("a channel's parameter", values)
    return values.reshape(image.shape[1], *[1] * (image.ndim - 2))


def rotary_embedding(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the pairs (i, i + size / 2) of the last dimension, as Llama and Qwen do."""
    require_tensors("rotary_embedding", input, cos, sin)
    if not input.ndim or input.shape[-1] % 2:
        raise ShapeError(f"rotary_embedding: the last size of {input.shape} must be even")
    half = input.shape[-1] // 2
    return input * cos + cat([-input[..., half:], input[..., :half]], -1) * sin


def dequantize(weight: Tensor, scales: Tensor, zero_points: Operand = 0) -> Tensor:
    """`(weight - zero_points) * scales`, in the dtype of `scales`.

    Where `scales` or `zero_points` has fewer elements than `weight` along a dimension, each serves a block:
    scales of shape (N, K / 128) give a weight (N, K) groups of 128.
    """
    require_tensors("dequantize", weight, scales)
    if not scales.dtype.is_float:
        raise DTypeError(f"dequantize: scales must be floats, not {scales.dtype}")
    values = weight.to(scales.dtype)
    if isinstance(zero_points, Tensor):
        values = values - _per_block(zero_points, weight).to(scales.dtype)
    elif zero_points:
        values = values - zero_points
    return values * _per_block(scales, weight)


def scaled_linear(
    input: Tensor,
    weight: Tensor,
    input_scale: Operand,
    weight_scale: Operand,
    bias: Tensor | None = None,
    *,
    out_dtype: object = "bf16",
) -> Tensor:
    """An int8 or fp8 `linear`, times scales that broadcast against its result: (), (M, 1) or (N,)."""
    product = linear(input, weight).to("f32")
    result = product * input_scale * weight_scale
    result = result if bias is None else result + bias
    if result.shape != product.shape:
        raise ShapeError(f"scaled_linear: the scales and the bias must broadcast to {product.shape}")
    return result.to(out_dtype)


def _trailing_axes(dim: Axes | None, parameter: Tensor | None) -> Axes:
    if dim is not None or parameter is None:
        return -1 if dim is None else dim
    require_tensors("a norm's weight", parameter)
    return range(-max(parameter.ndim, 1), 0)


def _per_block(values: Tensor, weight: Tensor) -> Tensor:
    """Repeats each value over its block of `weight`, by views."""
    sizes = (1,) * (weight.ndim - values.ndim) + values.shape
    pairs = list(zip(sizes, weight.shape, strict=False))
    if len(sizes) > weight.ndim or any(few != many and (not few or many % few) for few, many in pairs):
        raise ShapeError(f"dequantize: shape {values.shape} does not cut {weight.shape} into equal blocks")
    for axis, (few, many) in enumerate(pairs):
        if few not in (1, many):
            before, after = sizes[:axis], sizes[axis + 1 :]
            spread = values.reshape(*before, few, 1, *after).expand(*before, few, many // few, *after)
            sizes = (*before, many, *after)
            values = spread.reshape(sizes)
    return values
