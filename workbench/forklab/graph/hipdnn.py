"""Reads hipDNN's graph JSON: a table of tensors by uid, and nodes that name them."""

from __future__ import annotations

import graphlib
from collections.abc import Callable
from typing import Any

from forklab import dtypes
from forklab.dtypes import DType, arithmetic_type
from forklab.errors import DTypeError, GraphError, ShapeError
from forklab.graph import anchors, layout
from forklab.graph import functional as F
from forklab.graph.documents import malformed_as_error
from forklab.graph.graph import Graph
from forklab.graph.node import Tensor, pointwise, tensor

_DTYPES = {"float": "f32", "half": "f16", "bfloat16": "bf16", "double": "f64", "int32": "i32", "int8": "i8"}
_DTYPES |= {"uint8": "u8", "fp8_e4m3": "f8e4m3", "fp8_e5m2": "f8e5m2", "boolean": "bool"}
_SAME_NAME = "abs add sub mul div erf exp floor log neg reciprocal rsqrt sin sqrt"
_POINTWISE = {name: name for name in _SAME_NAME.split()}
_POINTWISE |= {f"cmp_{name}": name for name in ("eq", "ge", "gt", "le", "lt")} | {"cmp_neq": "ne"}
_POINTWISE |= {f"logical_{name}": name for name in ("and", "or", "not")}
_POINTWISE |= {f"{name}_fwd": name for name in ("gelu", "sigmoid", "tanh")}
_POINTWISE |= {"gelu_approx_tanh_fwd": "gelu_tanh", "max_op": "maximum", "min_op": "minimum"}
_OUTPUT_FIELDS = {"out_tensor_uid"}  # reductions have no "outputs" object


def from_hipdnn(document: dict[str, Any]) -> Graph:
    """Inputs and outputs are the tensors that are not virtual, in the order of the file's table."""
    table = {row["uid"]: row for row in document["tensors"]}
    if len(table) != len(document["tensors"]):
        raise GraphError("two tensors have the same uid")
    values: dict[int, Tensor] = {}
    nodes = [_Node(row, document, table, values) for row in document["nodes"]]
    writers = {uid: node for node in nodes for uid in node.writes.values()}
    if len(writers) != sum(len(node.writes) for node in nodes):
        raise GraphError("two nodes write the same tensor")
    needs = {node: [writers[uid] for uid in node.reads.values() if uid in writers] for node in nodes}
    try:
        ordered = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        raise GraphError("the nodes form a cycle") from None
    for node in ordered:
        with malformed_as_error(f"node {node.fields.get('name') or nodes.index(node)!r}"):
            node.build()
    inputs = [
        values[uid] for uid in table if uid in values and values[uid].op == "input" and uid not in writers
    ]
    outputs = [values[uid] for uid, row in table.items() if uid in writers and not row.get("virtual")]
    return Graph(*outputs, inputs=inputs, name=str(document.get("name") or ""))


class _Node:
    """One node of the file. Its methods are the node types; each returns its results by field name."""

    def __init__(
        self, row: dict[str, Any], document: dict[str, Any], table: dict[int, Any], values: dict[int, Tensor]
    ) -> None:
        self.document, self.table, self.values = document, table, values
        fields = dict(row)
        for group in ("inputs", "outputs", "parameters", "attributes"):
            fields |= row.get(group) or {}
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.reads: dict[str, int] = {}
        self.writes: dict[str, int] = {}
        for key, uid in self.fields.items():
            if key.endswith("_tensor_uid") and key != "axis_tensor_uid":  # that one is an axis
                is_output = key in (row.get("outputs") or _OUTPUT_FIELDS)
                (self.writes if is_output else self.reads)[key.removesuffix("_tensor_uid")] = uid

    def build(self) -> None:
        kind = self.fields["type"]
        if kind not in _NODE_TYPES:
            raise GraphError(
                f"unsupported operation {kind!r}; the supported ones are {', '.join(_NODE_TYPES)}"
            )
        if unknown := [uid for uid in (*self.reads.values(), *self.writes.values()) if uid not in self.table]:
            raise GraphError(f"no tensor has the uid {unknown[0]!r}")
        results = _NODE_TYPES[kind](self)
        if unsupported := [*self.reads, *(field for field in self.writes if field not in results)]:
            raise GraphError(f"unsupported {kind} tensor {unsupported[0]!r}")
        for field, uid in self.writes.items():
            row, result = self.table[uid], results[field]
            shape = layout.checked_shape(row.get("dims") or result.shape)
            if [size for size in shape if size != 1] != [size for size in result.shape if size != 1]:
                raise ShapeError(f"its result has shape {result.shape}, but tensor {uid} has {shape}")
            result = result.to(self._dtype(row)).reshape(shape)
            self.values[uid] = result if row.get("virtual") else result.with_strides(row["strides"])

    def _dtype(self, row: dict[str, Any]) -> DType:
        name = row.get("data_type", "unset")
        if name == "unset":
            role = "intermediate" if row.get("virtual") else "io"
            name = self.document.get(f"{role}_data_type") or self.document[f"{role}_type"]
        if name not in _DTYPES:
            raise DTypeError(f"unsupported data type {name!r}")
        return dtypes.dtype(_DTYPES[name])

    def _take(self, field: str) -> Tensor:
        """Reading a field strikes it off, so that one which no rule reads cannot be ignored."""
        uid = self.reads.pop(field)
        row = self.table[uid]
        if uid not in self.values:
            if row.get("value") is not None:
                self.values[uid] = F.full(row["dims"], row["value"], self._dtype(row))
            elif row.get("virtual"):
                raise GraphError(f"no node writes the virtual tensor {uid}")
            else:
                name = row.get("name") or f"tensor{uid}"
                self.values[uid] = tensor(name, row["dims"], self._dtype(row), strides=row["strides"])
        return self.values[uid]

    def _optional(self, field: str) -> Tensor | None:
        return self._take(field) if field in self.reads else None

    def _number(self, field: str) -> float:
        value = self.table[self.reads.pop(field)].get("value")
        if value is None:
            raise GraphError(f"the {field} tensor needs a value in the file")
        return float(value)

    def matmul(self) -> dict[str, Tensor]:
        a, b = self._take("a"), self._take("b")
        wanted = self._dtype(self.table[self.writes["c"]])
        is_direct = wanted.bits > 8 and arithmetic_type(wanted) == arithmetic_type(a.dtype)
        return {"c": anchors.matmul(a, b, out_dtype=wanted if is_direct else None)}

    def convolution(self) -> dict[str, Tensor]:
        fields = self.fields
        if fields.get("conv_mode", "CROSS_CORRELATION") != "CROSS_CORRELATION":
            raise GraphError(f"unsupported conv_mode {fields['conv_mode']!r}")
        x, weight = self._take("x"), self._take("w")
        if x.ndim != 4:
            raise GraphError(f"only 2-D convolution is supported, not an input of shape {x.shape}")
        padding = [
            size for pair in zip(fields["pre_padding"], fields["post_padding"], strict=True) for size in pair
        ]
        groups = x.shape[1] // weight.shape[1]
        return {"y": anchors.conv2d(x, weight, None, fields["stride"], padding, fields["dilation"], groups)}

    def pointwise(self) -> dict[str, Tensor]:
        operation = self.fields["operation"]
        operands = [self._take(field) for field in ("in_0", "in_1", "in_2") if field in self.reads]
        x = operands[0]
        if operation in _POINTWISE:
            return {"out_0": pointwise(_POINTWISE[operation], *operands)}
        if operation == "identity":
            return {"out_0": pointwise("cast", x, dtype=x.dtype)}
        if operation == "swish_fwd":
            beta = self.fields.get("swish_beta", 1)
            return {"out_0": F.silu(x) if beta == 1 else x * F.sigmoid(x * beta)}
        if operation == "relu_fwd":
            lower, slope = self.fields.get("relu_lower_clip", 0), self.fields.get("relu_lower_clip_slope", 0)
            if slope:
                raised = F.where(x > lower, x, (x - lower) * slope + lower)
            else:
                raised = F.maximum(x, lower) if lower else F.relu(x)
            return {"out_0": F.clamp(raised, max=self.fields.get("relu_upper_clip"))}
        raise GraphError(f"unsupported pointwise operation {operation!r}")

    def reduction(self) -> dict[str, Tensor]:
        x, mode = self._take("in"), self.fields["mode"]
        kept = self.table[self.writes["out"]]["dims"]
        axes = [axis for axis, (old, new) in enumerate(zip(x.shape, kept, strict=True)) if old != new]
        plain = {"add": "sum", "avg": "mean", "min": "min", "max": "max"}
        if mode in plain:
            return {"out": anchors.reduce(plain[mode], x, axes)}
        if mode in ("amax", "norm1"):
            return {"out": anchors.reduce("max" if mode == "amax" else "sum", abs(x), axes)}
        if mode == "norm2":
            return {"out": F.sqrt(F.sum(x.to(arithmetic_type(x.dtype)) ** 2, axes))}
        raise GraphError(f"unsupported reduction {mode!r}")

    def normalisation(self) -> dict[str, Tensor]:
        x, scale, eps = self._take("x"), self._take("scale"), self._number("epsilon")
        # Without a count, the scale's trailing dimensions, after its leading ones, are those normalised.
        spanned = next((scale.ndim - axis for axis, size in enumerate(scale.shape) if size != 1), 1)
        axes = range(-(self.fields.get("normalized_dim_count") or spanned), 0)
        kind = "rms" if self.fields["type"] == "RMSNormAttributes" else "layer"
        wide = x.to(arithmetic_type(x.dtype))
        mean = F.mean(wide, axes, keepdim=True)
        inverse = F.rsqrt(F.mean((wide if kind == "rms" else wide - mean) ** 2, axes, keepdim=True) + eps)
        y = anchors.norm(kind, x, axes, scale, self._optional("bias"), eps)
        return {"y": y, "mean": mean, "inv_variance": inverse, "inv_rms": inverse}

    def batch_norm(self) -> dict[str, Tensor]:
        x, mean, inverse, scale, bias = map(self._take, ("x", "mean", "inv_variance", "scale", "bias"))
        return {"y": (x - mean) * inverse * scale + bias}

    def attention(self) -> dict[str, Tensor]:
        fields = self.fields
        query, key, value = map(self._take, "qkv")
        refused = [name for name in ("alibi_mask", "padding_mask", "dropout_probability") if fields.get(name)]
        if refused or fields.get("left_bound", -1) >= 0 or fields.get("right_bound", -1) > 0:
            raise GraphError(f"unsupported attention option {(refused or ['left_bound or right_bound'])[0]}")
        is_banded, ends_right = fields.get("right_bound") == 0, fields.get("causal_mask_bottom_right")
        is_causal = bool(fields.get("causal_mask") or ends_right or is_banded)
        if ends_right or (is_banded and fields.get("diagonal_alignment") == "BOTTOM_RIGHT"):
            if query.shape[2] not in (1, key.shape[2]):
                raise GraphError(
                    "unsupported attention option: a bottom-right causal mask of unequal lengths"
                )
            is_causal = query.shape[2] > 1
        scale = self._number("scale") if "scale" in self.reads else fields.get("attn_scale_value")
        mask = self._optional("attn_mask")
        o = anchors.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
        return {"o": o}


_NODE_TYPES: dict[str, Callable[[_Node], dict[str, Tensor]]] = {
    "MatmulAttributes": _Node.matmul,
    "ConvolutionFwdAttributes": _Node.convolution,
    "PointwiseAttributes": _Node.pointwise,
    "ReductionAttributes": _Node.reduction,
    "LayernormAttributes": _Node.normalisation,
    "RMSNormAttributes": _Node.normalisation,
    "BatchnormInferenceAttributes": _Node.batch_norm,
    "SdpaAttributes": _Node.attention,
}
