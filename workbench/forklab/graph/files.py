"""Graphs as JSON. Reading rebuilds each node through the checked constructors, and runs no code."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from forklab import dtypes
from forklab.errors import GraphError
from forklab.graph import anchors, layout
from forklab.graph.documents import malformed_as_error, parse_object, read_text
from forklab.graph.float64 import slices_of
from forklab.graph.functional import cat
from forklab.graph.graph import Graph
from forklab.graph.hipdnn import from_hipdnn
from forklab.graph.node import Tensor, constant, pointwise, tensor

FORMAT = "forklab.graph"
VERSION = 1


def to_json(graph: Graph) -> str:
    """One node a line. Arrays bound to inputs are not written: those inputs load as ordinary ones."""
    number = {each: position for position, each in enumerate(graph.nodes)}
    rows = []
    for each in graph.nodes:
        # JSON has no infinity or NaN, so they travel as text.
        attrs = {
            k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in each.attrs.items()
        }
        row: dict[str, Any] = {
            "op": each.op,
            "name": each.name,
            "inputs": [number[operand] for operand in each.inputs],
        }
        row |= {"attrs": attrs, "shape": each.shape, "dtype": each.dtype.name, "strides": each.strides}
        rows.append(json.dumps(row | {"alignment": each.alignment}))
    outputs = [number[each] for each in graph.outputs]
    head = json.dumps({"format": FORMAT, "version": VERSION, "name": graph.name, "outputs": outputs})
    return head.removesuffix("}") + ', "nodes": [\n' + ",\n".join(rows) + "\n]}\n"


def from_json(text: str | bytes) -> Graph:
    """Reads our format or hipDNN's."""
    document = parse_object(text)
    if "tensors" in document and "format" not in document:
        with malformed_as_error("the hipDNN graph"):
            return from_hipdnn(document)
    if document.get("format") != FORMAT:
        raise GraphError(f'not a graph: expected "format": "{FORMAT}", or hipDNN\'s "tensors" and "nodes"')
    if document.get("version") != VERSION:
        raise GraphError(f"the graph has version {document.get('version')!r}; this forklab reads {VERSION}")
    nodes: dict[int, Tensor] = {}
    with malformed_as_error("the graph"):
        for position, row in enumerate(document["nodes"]):
            with malformed_as_error(f"node {position}"):
                nodes[position] = _read_node(row, _pick(nodes, row.get("inputs", ())))
        inputs = [each for each in nodes.values() if each.op == "input"]
        outputs = _pick(nodes, document["outputs"])
        return Graph(*outputs, inputs=inputs, name=str(document.get("name", "")))


def save_graph(graph: Graph, path: str | os.PathLike[str]) -> None:
    try:
        Path(path).write_text(to_json(graph), encoding="utf-8")
    except OSError as error:
        raise GraphError(f"cannot write {path}: {error.strerror}") from None


def load_graph(path: str | os.PathLike[str]) -> Graph:
    """Reads a graph file, ours or hipDNN's, of at most 32 MiB."""
    with malformed_as_error(str(path)):
        return from_json(read_text(path))


def _pick(nodes: dict[int, Tensor], positions: list[int]) -> list[Tensor]:
    if unknown := [each for each in positions if each not in nodes]:
        raise GraphError(f"{unknown[0]!r} is not the position of an earlier node")
    return [nodes[each] for each in positions]


def _read_node(row: dict[str, Any], operands: list[Tensor]) -> Tensor:
    shape, dtype = layout.checked_shape(row["shape"]), dtypes.dtype(row["dtype"])
    name = str(row.get("name", ""))
    if row["op"] == "input":
        return tensor(name, shape, dtype, strides=row.get("strides"), alignment=row.get("alignment", 16))
    built = _build(Tensor(row["op"], tuple(operands), row.get("attrs", {}), shape, dtype, ()))
    if (built.op, built.inputs, built.shape, built.dtype) != (row["op"], tuple(operands), shape, dtype):
        raise GraphError(f"{row['op']} of these operands is {built!r}, not {dtype}{list(shape)}")
    strides = layout.integers(row.get("strides", built.strides), "strides")
    built.with_strides(strides)  # refuses strides that overlap
    if built.attrs.get("fn") != "cast" and not layout.is_dense(shape, strides):
        raise GraphError(f"{built.op} is stored without gaps; strides {strides} do not suit {shape}")
    return dataclasses.replace(built, strides=strides, name=name)


def _build(stated: Tensor) -> Tensor:
    """The node that the checked constructors make of an unchecked description."""
    attrs: Any = stated.attrs
    operands: Any = stated.inputs
    match stated.op:
        case "constant":
            value = attrs["value"]
            return constant(float(value) if isinstance(value, str) else value, stated.dtype)
        case "pointwise":
            return _pointwise(stated)
        case "reshape":
            return stated.inputs[0].reshape(stated.shape)
        case "expand":
            return stated.inputs[0].expand(stated.shape)
        case "permute":
            return stated.inputs[0].permute(attrs["dims"])
        case "slice":
            return stated.inputs[0][slices_of(stated)]
        case "concat":
            return cat(operands, attrs["axis"])
        case "matmul":
            return anchors.matmul(*operands, out_dtype=stated.dtype)
        case "linear":
            return anchors.linear(*operands, out_dtype=stated.dtype)
        case "conv2d":
            return anchors.conv2d(*operands, **attrs)
        case "attention":
            return anchors.scaled_dot_product_attention(
                *operands, is_causal=attrs["causal"], scale=attrs["scale"]
            )
        case "softmax":
            return anchors.softmax(operands[0], attrs["axes"])
        case "reduce":
            return anchors.reduce(attrs["fn"], operands[0], attrs["axes"], keepdim=True)
        case "norm":
            weight = operands[1] if attrs["has_weight"] else None
            bias = operands[-1] if attrs["has_bias"] else None
            return anchors.norm(attrs["kind"], operands[0], attrs["axes"], weight, bias, attrs["eps"])
    raise GraphError(f"unsupported operation {stated.op!r}")


def _pointwise(stated: Tensor) -> Tensor:
    """In `half * mask`, the mask was converted to f32 after the result's 16-bit type was chosen."""
    fn = stated.attrs["fn"]
    built = pointwise(fn, *stated.inputs, dtype=stated.dtype)
    unconverted = [
        each.inputs[0] if each.attrs.get("fn") == "cast" and each.dtype == dtypes.f32 else each
        for each in stated.inputs
    ]
    if (built.dtype, stated.dtype.bits) == (dtypes.f32, 16):
        return dataclasses.replace(built, dtype=pointwise(fn, *unconverted).dtype)
    return built
