"""Tensor graphs: how to build, read, write and evaluate them."""

from forklab.graph.anchors import conv2d, linear, matmul, scaled_dot_product_attention, softmax
from forklab.graph.functional import (
    amax,
    amin,
    cat,
    clamp,
    cos,
    dequantize,
    eq,
    erf,
    exp,
    floor,
    full,
    gelu,
    instance_norm,
    layer_norm,
    leaky_relu,
    log,
    maximum,
    mean,
    minimum,
    mvn,
    ne,
    reciprocal,
    relu,
    rms_norm,
    rotary_embedding,
    rsqrt,
    scaled_linear,
    sigmoid,
    silu,
    sin,
    sqrt,
    sum,
    tanh,
    where,
)
from forklab.graph.graph import Graph
from forklab.graph.node import ANCHORS, POINTWISE, VIEWS, Tensor, constant, pointwise, tensor

__all__ = [
    "ANCHORS", "Graph", "POINTWISE", "Tensor", "VIEWS", "amax", "amin", "cat", "clamp", "constant", "conv2d",
    "cos", "dequantize", "eq", "erf", "exp", "floor", "full", "gelu", "instance_norm", "layer_norm",
    "leaky_relu", "linear", "log", "matmul", "maximum", "mean", "minimum", "mvn", "ne", "pointwise",
    "reciprocal", "relu", "rms_norm", "rotary_embedding", "rsqrt", "scaled_dot_product_attention",
    "scaled_linear", "sigmoid", "silu", "sin", "softmax", "sqrt", "sum", "tanh", "tensor", "where",
]  # fmt: skip
