"""The built-in operators. Each is its parameters and a function from them to a graph's result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace as Values

import forklab.graph as fl
from forklab.errors import GraphError, ShapeError
from forklab.graph import Tensor, layout
from forklab.knobs import Knob
from forklab.operators.registry import Operator

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": fl.relu,
    "gelu": fl.gelu,
    "gelu_tanh": partial(fl.gelu, approximate="tanh"),
    "silu": fl.silu,
    "sigmoid": fl.sigmoid,
    "tanh": fl.tanh,
}


def _size(name: str, default: int, description: str = "", minimum: int = 1) -> Knob:
    return Knob(name, default, description, minimum=minimum)


def _flag(name: str, description: str) -> Knob:
    return Knob(name, 0, description, values=(0, 1))


def _choice(name: str, description: str, *values: str) -> Knob:
    return Knob(name, values[0], f"{description}: {', '.join(values)}", values=values)


def _with_defaults(parameters: tuple[Knob, ...], **defaults: int) -> tuple[Knob, ...]:
    return tuple(replace(each, default=defaults.get(each.name, each.default)) for each in parameters)


_DTYPE = _choice("dtype", "the elements", "f16", "bf16", "f32")
_EPILOGUE = (
    _flag("bias", "add one value a channel or column"),
    _choice("activation", "applied last", *_ACTIVATIONS),
)
_IMAGE = (
    _size("batch", 1),
    _size("channels", 64),
    _size("height", 56),
    _size("width", 56),
    _choice("layout", "the order in memory", "nhwc", "nchw"),
    _DTYPE,
)
_PRODUCT = (
    _size("m", 1024, "rows of the result"),
    _size("n", 1024, "its columns"),
    _size("k", 1024, "the sum"),
)


def _bias(values: Values, length: int) -> Tensor | None:
    return fl.tensor("bias", (length,), values.dtype) if values.bias else None


def _image(name: str, shape: tuple[int, ...], values: Values) -> Tensor:
    strides = layout.channels_last(shape) if values.layout == "nhwc" else None
    return fl.tensor(name, shape, values.dtype, strides=strides)


_ATTENTION = (
    _size("batch", 1),
    _size("heads", 8, "query heads"),
    _size("query_length", 512),
    _size("key_length", 512),
    _size("head_size", 64),
    _flag("causal", "query i sees keys up to i"),
    Knob("scale", 0.0, "of the scores; 0 is 1 / sqrt(head_size)"),
    _DTYPE,
    *(
        _size(f"{name}_{axis}_stride", 0, "in elements; 0 is as in a dense [batch, head, row, :]", minimum=0)
        for name in "qkv"
        for axis in ("batch", "head", "row")
    ),
)


def _attention(values: Values) -> Tensor:
    def operand(name: str, heads: int, length: int) -> Tensor:
        row = getattr(values, f"{name}_row_stride") or values.head_size
        head = getattr(values, f"{name}_head_stride") or length * row
        batch = getattr(values, f"{name}_batch_stride") or max(heads * head, length * row)
        shape = (values.batch, heads, length, values.head_size)
        return fl.tensor(name, shape, values.dtype, strides=(batch, head, row, 1))

    query = operand("q", values.heads, values.query_length)
    key, value = (
        operand(name, getattr(values, "key_heads", values.heads), values.key_length) for name in "kv"
    )
    return fl.scaled_dot_product_attention(
        query, key, value, is_causal=bool(values.causal), scale=values.scale or None
    )


_WINDOW = (
    *(_size(f"filter_{side}", 3) for side in ("height", "width")),
    *(_size(f"{name}_{axis}", 1) for name in ("stride", "dilation") for axis in "yx"),
    *(_size(f"pad_{side}", 1, minimum=0) for side in ("top", "bottom", "left", "right")),
)
_CONV = (*_IMAGE, _size("filters", 64, "output channels"), _size("groups", 1), *_WINDOW, *_EPILOGUE)
_CONV_CASES = ("1x1", "MxN", "dilated", "depthwise")


def _convolution(values: Values) -> Tensor:
    filters, groups = (getattr(values, name, values.channels) for name in ("filters", "groups"))
    if values.channels % groups:
        raise ShapeError(f"{groups} groups do not divide {values.channels} channels")
    result = fl.conv2d(
        _image("x", (values.batch, values.channels, values.height, values.width), values),
        _image("w", (filters, values.channels // groups, values.filter_height, values.filter_width), values),
        _bias(values, filters),
        stride=(values.stride_y, values.stride_x),
        padding=(values.pad_top, values.pad_bottom, values.pad_left, values.pad_right),
        dilation=(values.dilation_y, values.dilation_x),
        groups=groups,
    )
    return _ACTIVATIONS[values.activation](result)


_GEMM = (
    *_PRODUCT,
    _size("batch", 1),
    _flag("transpose_a", "a is stored as [k, m]"),
    _flag("transpose_b", "b is stored as [n, k]"),
    Knob("alpha", 1.0, "the product's factor"),
    Knob("beta", 0.0, "the factor of c, an input unless this is 0"),
    _DTYPE,
    *_EPILOGUE,
)


def _gemm(values: Values) -> Tensor:
    def matrix(name: str, rows: int, columns: int, transposed: int = 0) -> Tensor:
        batch = (values.batch,) if values.batch > 1 else ()
        stored = fl.tensor(
            name, (*batch, columns, rows) if transposed else (*batch, rows, columns), values.dtype
        )
        return stored.transpose(-1, -2) if transposed else stored

    a = matrix("a", values.m, values.k, values.transpose_a)
    result = fl.matmul(a, matrix("b", values.k, values.n, values.transpose_b))
    if values.alpha != 1:
        result = result * values.alpha
    if values.beta:
        result = result + matrix("c", values.m, values.n) * values.beta
    if (bias := _bias(values, values.n)) is not None:
        result = result + bias
    return _ACTIVATIONS[values.activation](result)


_MVN = (
    *_IMAGE,
    _flag("across_channels", "normalise over channels too, not only height and width"),
    Knob("epsilon", 1e-5, "added to the variance", minimum=0),
    _flag("scale", "multiply by one value a channel"),
    *_EPILOGUE,
)


def _mvn(values: Values) -> Tensor:
    image = _image("x", (values.batch, values.channels, values.height, values.width), values)
    scale = fl.tensor("scale", (values.channels,), values.dtype) if values.scale else None
    bias = _bias(values, values.channels)
    result = fl.mvn(image, scale, bias, values.epsilon, across_channels=bool(values.across_channels))
    return _ACTIVATIONS[values.activation](result)


_QGEMM = (
    *_PRODUCT,
    _choice("weight_dtype", "w[n, k]", "u4", "u8", "i8", "f8e4m3", "f8e5m2"),
    _choice("scales", "one scale of w for each", "block", "channel", "tensor"),
    _size("block_size", 128, "steps of k that share a scale"),
    _flag("zero_points", "subtract one value a scale from w first"),
    _flag("quantized_input", "x has w's dtype too, and a scale for each row"),
    _DTYPE,
    *_EPILOGUE,
)


def _qgemm(values: Values) -> Tensor:
    m, n, k = values.m, values.n, values.k
    if values.scales == "block" and k % values.block_size:
        raise ShapeError(f"blocks of {values.block_size} do not divide k = {k}")
    shape = {"block": (n, k // values.block_size), "channel": (n, 1), "tensor": (1, 1)}[values.scales]
    x = fl.tensor("x", (m, k), values.weight_dtype if values.quantized_input else values.dtype)
    weight = fl.tensor("w", (n, k), values.weight_dtype)
    if not values.quantized_input:
        scales = fl.tensor("scales", shape, values.dtype)
        zero_dtype = "u8" if values.weight_dtype == "u4" else values.weight_dtype
        zeros = fl.tensor("zeros", shape, zero_dtype) if values.zero_points else 0
        result = fl.linear(x, fl.dequantize(weight, scales, zeros), _bias(values, n))
    elif values.scales == "block" or values.zero_points or x.dtype.kind == "uint":
        raise GraphError(
            "a quantized input is i8 or fp8, with scales by channel or tensor and no zero points"
        )
    else:
        factors = fl.tensor("x_scales", (m, 1)), fl.tensor("scales", shape[:1])
        result = fl.scaled_linear(x, weight, *factors, _bias(values, n), out_dtype=values.dtype)
    return _ACTIVATIONS[values.activation](result)


_DILATED = _with_defaults(_CONV, dilation_y=2, dilation_x=2, pad_top=2, pad_bottom=2, pad_left=2, pad_right=2)

OPERATORS = (
    Operator("MHA", _ATTENTION, _attention),
    Operator("GQA", (_size("key_heads", 2, "key and value heads"), *_ATTENTION), _attention),
    Operator("CONV", _CONV, _convolution, _CONV_CASES),
    Operator("CONV_DILATED", _DILATED, _convolution, _CONV_CASES),
    Operator("CONV_DEPTHWISE", (*_IMAGE, *_WINDOW, *_EPILOGUE), _convolution, _CONV_CASES),
    Operator("GEMM", _GEMM, _gemm),
    Operator("MVN", _MVN, _mvn),
    Operator("QGEMM", _QGEMM, _qgemm),
)
