"""Graphs by name, as `family[.dtype].sizes`, and the suite on which speed is judged."""

from __future__ import annotations

import re
from collections.abc import Callable

import forklab.graph as fl
from forklab import dtypes
from forklab.dtypes import DType
from forklab.errors import GraphError
from forklab.graph import Graph, Tensor, layout
from forklab_kernels.models import QWEN3_0_6B, decoder_layer, gated_mlp

SUITE = (
    "gemm.4096x4096x4096",
    "gemm.4096x4864x32896",
    "gemm.1024x1024x1024",
    "gemm.512x512x512",
    "gemm.16x16x4096",
    "gemm.16x4096x4096",
    "gemm.1x14336x4096",
    "gemm.128x4096x14336",
    "gemm.2048x50257x768",
    "gemm.2047x2047x2047",
    "gemm.f32.2048x2048x2048",
    "gemm_bias_gelu.4096x3072x768",
    "rmsnorm_linear.1x4096x1024",
    "rmsnorm_linear.32x4096x1024",
    "rmsnorm_linear.512x4096x1024",
    "swiglu_block.1x1024x3072",
    "swiglu_block.32x1024x3072",
    "swiglu_block.512x1024x3072",
    "attention.b4h32kv32q4096k4096d128.causal",
    "attention.b8h12kv12q512k512d64",
    "attention.b1h16kv8q512k512d128.causal",
    "attention.b1h32kv8q1k8192d128",
    "attention.b16h32kv8q1k2048d128",
    "conv_bias_relu.n32c64hw56k64r3d1g1",
    "conv_bias_relu.n32c256hw56k64r1d1g1",
    "conv_bias_relu.n1c256hw14k256r3d1g1",
    "conv_bias_relu.n8c256hw64k256r3d6g1",
    "conv_bias_relu.n32c96hw56k96r7d1g96",
    "rmsnorm.16384x4096",
    "softmax.8x151936",
    "softmax.4096x32768",
    "mvn.n4c32hw256",
)


def gemm(dtype: DType, m: int, n: int, k: int, group: int | None = None) -> Tensor:
    """Quantised types bring their scales: per row and column for 8 bits, per group of weights for 4."""
    if dtype == dtypes.u4:
        group = 128 if group is None else group
        if not group or k % group:
            raise GraphError(f"groups of {group} do not divide K = {k}; end the name with .g and a divisor")
        x, weight = fl.tensor("x", (m, k), "bf16"), fl.tensor("w", (n, k), dtype)
        scales, zeros = (  # a group at a time, as GPTQ and AWQ checkpoints store them
            fl.tensor(name, (n, k // group), kind, strides=(1, n))
            for name, kind in (("scales", "bf16"), ("zeros", "u8"))
        )
        return fl.linear(x, fl.dequantize(weight, scales, zeros))
    if group is not None:
        raise GraphError("only u4 weights come in groups")
    x, weight = fl.tensor("x", (m, k), dtype), fl.tensor("w", (n, k), dtype)
    if dtype.bits == 8:
        return fl.scaled_linear(x, weight, fl.tensor("x_scale", (m, 1)), fl.tensor("w_scale", (n,)))
    return fl.linear(x, weight)


def gemm_bias_gelu(dtype: DType, m: int, n: int, k: int) -> Tensor:
    x, weight = fl.tensor("x", (m, k), dtype), fl.tensor("w", (n, k), dtype)
    return fl.gelu(fl.linear(x, weight, fl.tensor("bias", (n,), dtype)), approximate="tanh")


def rmsnorm(dtype: DType, rows: int, size: int) -> Tensor:
    return fl.rms_norm(fl.tensor("x", (rows, size), dtype), fl.tensor("g", (size,), dtype))


def rmsnorm_linear(dtype: DType, m: int, n: int, k: int) -> Tensor:
    return fl.linear(rmsnorm(dtype, m, k), fl.tensor("w", (n, k), dtype))


def swiglu_block(dtype: DType, rows: int, hidden: int, inner: int) -> Tensor:
    return gated_mlp(fl.tensor("x", (rows, hidden), dtype), inner)


def attention(
    dtype: DType, batch: int, heads: int, key_heads: int, queries: int, keys: int, size: int, causal: int = 0
) -> Tensor:
    query = fl.tensor("q", (batch, heads, queries, size), dtype)
    key, value = (fl.tensor(name, (batch, key_heads, keys, size), dtype) for name in "kv")
    return fl.scaled_dot_product_attention(query, key, value, is_causal=bool(causal))


def conv_bias_relu(
    dtype: DType, batch: int, channels: int, side: int, filters: int, taps: int, dilation: int, groups: int
) -> Tensor:
    shapes = {"x": (batch, channels, side, side), "w": (filters, channels // max(groups, 1), taps, taps)}
    x, weight = (
        fl.tensor(name, shape, dtype, strides=layout.channels_last(shape)) for name, shape in shapes.items()
    )
    bias = fl.tensor("bias", (filters,), dtype)
    return fl.relu(fl.conv2d(x, weight, bias, padding="same", dilation=dilation, groups=groups))


def softmax(dtype: DType, rows: int, size: int) -> Tensor:
    return fl.softmax(fl.tensor("x", (rows, size), dtype))


def mvn(dtype: DType, batch: int, channels: int, side: int) -> Tensor:
    return fl.mvn(fl.tensor("x", (batch, channels, side, side), dtype))


def qwen3_layer(dtype: DType, tokens: int, cache: int) -> tuple[Tensor, ...]:
    return decoder_layer(QWEN3_0_6B, tokens, cache, dtype)


# How each family spells its sizes: a capital stands for a number, and brackets hold what may be left out.
FORMS: dict[str, tuple[str, Callable[..., Tensor | tuple[Tensor, ...]]]] = {
    "gemm": ("MxNxK[.gG]", gemm),
    "gemm_bias_gelu": ("MxNxK", gemm_bias_gelu),
    "rmsnorm_linear": ("MxNxK", rmsnorm_linear),
    "swiglu_block": ("MxHxI", swiglu_block),
    "attention": ("bBhHkvVqQkKdD[.causal]", attention),
    "conv_bias_relu": ("nNcChwSkKrRdDgG", conv_bias_relu),
    "rmsnorm": ("MxN", rmsnorm),
    "softmax": ("MxN", softmax),
    "mvn": ("nNcChwS", mvn),
    "qwen3_layer": ("tTcC", qwen3_layer),
}


def workload(name: str) -> Graph:
    family, _, rest = str(name).partition(".")
    if family not in FORMS:
        forms = ", ".join(f"{each}.{form}" for each, (form, _) in FORMS.items())
        raise GraphError(f"unknown workload {name!r}; the forms are {forms}")
    form, build = FORMS[family]
    pattern = form.replace(".", r"\.").replace("[", "(?:").replace("]", ")?").replace("causal", "(causal)")
    match = re.fullmatch(r"(?:([a-z]\w*)\.)?" + re.sub("[A-Z]", "([0-9]{1,15})", pattern), rest)
    if not match:
        raise GraphError(f"cannot read the workload {name!r}; its form is {family}[.dtype].{form}")
    dtype, *fields = match.groups()
    sizes = [int(field) if field.isdigit() else True for field in fields if field is not None]
    outputs = build(dtypes.dtype(dtype or "bf16"), *sizes)
    return Graph(*(outputs if isinstance(outputs, tuple) else [outputs]), name=name)
