"""The operations that kernels are built around, with their shape and dtype rules."""

from __future__ import annotations

import math
from collections.abc import Sequence

from forklab import dtypes
from forklab.dtypes import DType, arithmetic_type
from forklab.errors import DTypeError, GraphError, ShapeError
from forklab.graph import layout
from forklab.graph.layout import Shape
from forklab.graph.node import Tensor, node, require_tensors

Axes = int | Sequence[int]


def matmul(input: Tensor, other: Tensor, *, out_dtype: object = None) -> Tensor:
    """`input[..., M, K] @ other[..., K, N]`, with broadcast batches and PyTorch's rules for vectors."""
    dtype = _product_type("matmul", input, other, out_dtype)
    if not input.ndim or not other.ndim or input.shape[-1] != other.shape[max(other.ndim - 2, 0)]:
        raise ShapeError(
            f"matmul: cannot multiply {input.shape} by {other.shape}; the inner sizes must agree"
        )
    if other.ndim == 1:
        return matmul(input, other[:, None], out_dtype=out_dtype)[..., 0]
    if input.ndim == 1:
        return matmul(input[None], other, out_dtype=out_dtype)[..., 0, :]
    batch = layout.broadcast_shapes("matmul's batches", input.shape[:-2], other.shape[:-2])
    return node("matmul", [input, other], (*batch, input.shape[-2], other.shape[-1]), dtype)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: object = None) -> Tensor:
    """`input[..., K] @ weight[N, K].T + bias[N]`. int8 operands give i32, and fp8 operands f32."""
    dtype = _product_type("linear", input, weight, out_dtype)
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: input (..., K) and weight (N, K) cannot be {input.shape} and {weight.shape}"
        )
    if input.ndim == 1:
        return linear(input[None], weight, bias, out_dtype=out_dtype)[0]
    inputs = [input, weight, *_bias("linear", bias, weight.shape[0], dtype)]
    return node("linear", inputs, (*input.shape[:-1], weight.shape[0]), dtype)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Axes | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves `input[n, c, h, w]` with `weight[k, c / groups, r, s]`, whatever their strides.

    `padding` is a number, (height, width), (top, bottom, left, right), "same" or "valid".
    """
    _require_floats("conv2d", input, weight)
    if input.ndim != 4 or weight.ndim != 4 or 0 in weight.shape[2:]:
        raise ShapeError(
            f"conv2d: expected (n, c, h, w) and (k, c, r, s), not {input.shape} and {weight.shape}"
        )
    (groups,) = layout.integers([groups], "groups")
    if groups < 1 or input.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ShapeError(f"conv2d: weight {weight.shape} in {groups} groups does not fit input {input.shape}")
    strides, dilations = _positive_pair(stride, "stride"), _positive_pair(dilation, "dilation")
    reach = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], dilations, strict=True)]
    pads = _padding(padding, reach, strides)
    room = [input.shape[2 + axis] + pads[2 * axis] + pads[2 * axis + 1] - reach[axis] for axis in (0, 1)]
    if min(room) < 1:
        raise ShapeError(
            f"conv2d: the filter {weight.shape[2:]} reaches past the padded input {input.shape[2:]}"
        )
    shape = (input.shape[0], weight.shape[0], -(-room[0] // strides[0]), -(-room[1] // strides[1]))
    like = layout.channels_last(shape) if is_channels_last(input) or is_channels_last(weight) else None
    inputs = [input, weight, *_bias("conv2d", bias, weight.shape[0], input.dtype)]
    return node(
        "conv2d", inputs, shape, like=like, stride=strides, padding=pads, dilation=dilations, groups=groups
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Tensor:
    """Attention over `[batch, heads, length, size]`. A row whose keys are all masked gives zeros.

    A bool mask keeps where it is true, and a float mask is added. The causal mask starts at the top left.
    """
    _require_floats("attention", query, key, value)
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if not 2 <= query.ndim == key.ndim == value.ndim <= 4:
        raise ShapeError(f"attention: {shapes} must all be (batch, heads, length, size)")
    if query.ndim < 4:
        lifted = (query[None], key[None], value[None], attn_mask)
        result = scaled_dot_product_attention(
            *lifted, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return result[0]
    batch, heads, length, size = query.shape
    if key.shape[:3] != value.shape[:3] or (key.shape[0], key.shape[3]) != (batch, size):
        raise ShapeError(f"attention: {shapes} do not fit together")
    if heads != key.shape[1] and not (enable_gqa and key.shape[1] and heads % key.shape[1] == 0):
        raise ShapeError(f"attention: {heads} query heads cannot share {key.shape[1]} key heads")
    inputs = [query, key, value]
    if attn_mask is not None:
        require_tensors("attention", attn_mask)
        if arithmetic_type(attn_mask.dtype) not in (dtypes.boolean, arithmetic_type(query.dtype)):
            raise DTypeError(f"attention: the mask must be bool or {query.dtype}, not {attn_mask.dtype}")
        layout.require_broadcast("attention's mask", attn_mask.shape, (batch, heads, length, key.shape[2]))
        inputs.append(attn_mask.reshape((1,) * (4 - attn_mask.ndim) + attn_mask.shape))
    scale = 1 / math.sqrt(max(size, 1)) if scale is None else _finite(scale, "attention's scale")
    like = query.strides if query.strides[3] == 1 else None
    shape = (batch, heads, length, value.shape[3])
    return node("attention", inputs, shape, like=like, causal=bool(is_causal), scale=scale)


def norm(
    kind: str, input: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Normalises over `axes`: "rms" by the root mean square, "layer" by the mean and the variance."""
    _require_floats(f"{kind} norm", input)
    if kind not in ("rms", "layer"):
        raise GraphError(f"a norm is 'rms' or 'layer', not {kind!r}")
    affine = [each for each in (weight, bias) if each is not None]
    for each in affine:
        _require_type(f"{kind} norm's weight or bias", each, input.dtype)
        layout.require_broadcast(f"{kind} norm's weight or bias", each.shape, input.shape)
    return node(
        "norm",
        [input, *affine],
        input.shape,
        kind=kind,
        axes=_reduced_axes("norm", input, axes),
        eps=_finite(eps, "eps"),
        has_weight=weight is not None,
        has_bias=bias is not None,
    )


def softmax(input: Tensor, dim: Axes = -1) -> Tensor:
    _require_floats("softmax", input)
    return node("softmax", [input], input.shape, axes=_reduced_axes("softmax", input, dim))


def reduce(fn: str, input: Tensor, dim: Axes | None = None, keepdim: bool = False) -> Tensor:
    """The "sum", "mean", "max" or "min" over some dimensions, or over all."""
    _require_floats(fn, input)
    if fn not in ("sum", "mean", "max", "min"):
        raise GraphError(f"a reduction is sum, mean, max or min, not {fn!r}")
    if not input.ndim:
        return input
    axes = _reduced_axes(fn, input, dim)
    if fn in ("max", "min") and any(input.shape[axis] == 0 for axis in axes):
        raise ShapeError(f"{fn} over an empty dimension of {input.shape} has no value")
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(input.shape))
    kept = node("reduce", [input], shape, fn=fn, axes=axes)
    return kept if keepdim else kept.reshape([size for axis, size in enumerate(shape) if axis not in axes])


def is_channels_last(image: Tensor) -> bool:
    """Whether there are several channels, and they lie closer together than the pixels do."""
    if image.ndim != 4 or image.shape[1] < 2:
        return False
    pixel_strides = [image.strides[axis] for axis in (2, 3) if image.shape[axis] > 1]
    return 0 < image.strides[1] < min(pixel_strides, default=0)


def _product_type(what: str, left: Tensor, right: Tensor, asked: object) -> DType:
    require_tensors(what, left, right)
    if left.dtype != right.dtype:
        raise DTypeError(f"{what}: the operands are {left.dtype} and {right.dtype}; convert one with .to()")
    if not left.dtype.is_float and left.dtype.kind != "int":
        raise DTypeError(f"{what} multiplies floats, i8 or i32, not {left.dtype}")
    summed = arithmetic_type(left.dtype)
    if asked is None:
        return summed if left.dtype.bits == 8 else left.dtype
    result = dtypes.dtype(asked)
    if arithmetic_type(result) != summed or result.bits <= 8:
        raise DTypeError(f"{what} sums {left.dtype} in {summed}; convert its result to {result} with .to()")
    return result


def _require_floats(what: str, *operands: Tensor) -> None:
    require_tensors(what, *operands)
    kinds = [each.dtype for each in operands]
    if len(set(kinds)) > 1 or not kinds[0].is_float or kinds[0].bits == 8:
        raise DTypeError(f"{what} needs one of f16, bf16, f32 and f64, not {' and '.join(map(str, kinds))}")


def _require_type(what: str, operand: Tensor, result: DType) -> None:
    require_tensors(what, operand)
    if arithmetic_type(operand.dtype) != arithmetic_type(result):
        raise DTypeError(f"{what} is {operand.dtype}, but the result is {result}")


def _bias(what: str, bias: Tensor | None, length: int, result: DType) -> list[Tensor]:
    if bias is None:
        return []
    _require_type(f"{what}'s bias", bias, result)
    if bias.shape != (length,):
        raise ShapeError(f"{what}: the bias must have shape ({length},), not {bias.shape}")
    return [bias]


def _reduced_axes(what: str, input: Tensor, dims: Axes | None) -> Shape:
    if not (axes := layout.sorted_axes(dims, input.ndim)):
        raise ShapeError(f"{what} needs at least one dimension")
    return axes


def _finite(value: float, what: str) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise GraphError(f"{what} must be a finite number, not {value!r}")
    return float(value)


def _positive_pair(value: Axes, what: str) -> Shape:
    pair = layout.integers(value, what)
    if len(pair) not in (1, 2) or min(pair) < 1:
        raise ShapeError(f"conv2d: {what} must be one or two positive integers, not {value}")
    return (pair[0], pair[-1])


def _padding(padding: Axes | str, reach: Sequence[int], strides: Shape) -> Shape:
    if padding == "same":
        if strides != (1, 1):
            raise ShapeError("conv2d: padding 'same' needs a stride of 1")
        return (reach[0] // 2, reach[0] - reach[0] // 2, reach[1] // 2, reach[1] - reach[1] // 2)
    pads = layout.integers(0 if padding == "valid" else padding, "padding")
    if len(pads) not in (1, 2, 4) or min(pads) < 0:
        raise ShapeError(f"conv2d: padding must be one, two or four sizes, not {padding}")
    return pads if len(pads) == 4 else (pads[0], pads[0], pads[-1], pads[-1])
