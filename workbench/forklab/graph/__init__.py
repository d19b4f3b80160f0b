"""Tensor graphs: how to build, read, write and evaluate them."""

from forklab.graph.anchors import conv2d, linear, matmul, scaled_dot_product_attention, softmax
from forklab.graph.catalog import from_model, suite, workload
from forklab.graph.data import pack_u4, random_inputs
from forklab.graph.files import from_json, load_graph, save_graph, to_json
from forklab.graph.float64 import reference, to_numpy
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
from forklab.graph.pytorch import from_code, from_torch, fused_call, to_torch, torch_reference

__all__ = [
    "ANCHORS", "POINTWISE", "VIEWS", "Graph", "Tensor", "amax", "amin", "cat", "clamp", "constant", "conv2d",
    "cos", "dequantize", "eq", "erf", "exp", "floor", "from_code", "from_json", "from_model", "from_torch",
    "full", "fused_call", "gelu", "instance_norm", "layer_norm", "leaky_relu", "linear", "load_graph", "log",
    "matmul", "maximum", "mean", "minimum", "mvn", "ne", "pack_u4", "pointwise", "random_inputs",
    "reciprocal", "reference", "relu", "rms_norm", "rotary_embedding", "rsqrt", "save_graph",
    "scaled_dot_product_attention", "scaled_linear", "sigmoid", "silu", "sin", "softmax", "sqrt", "suite",
    "sum", "tanh", "tensor", "to_json", "to_numpy", "to_torch", "torch_reference", "where", "workload",
]  # fmt: skip
