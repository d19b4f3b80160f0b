"""Graph files: ours, hipDNN's, and a model's config.json."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from random_graphs import GraphMaker

import forklab as fl
from forklab.graph import documents, layout


def test_random_graphs_survive_json(seed):
    for number in range(200):
        graph = GraphMaker(f"{seed}/{number}").graph()
        assert fl.from_json(fl.to_json(graph)).key == graph.key, graph


@pytest.mark.parametrize("first", list(fl.dtypes.DTYPES))
@pytest.mark.parametrize("second", ["f16", "bf16", "f32"])
def test_mixed_dtypes_survive_json(first, second):
    x, y = fl.tensor("x", (2,), first), fl.tensor("y", (2,), second)
    graph = fl.Graph(x * y, x.to("f32") * y, fl.where(y > 0, y, x), y + fl.constant(1, first))
    assert fl.from_json(fl.to_json(graph)).key == graph.key


def test_json_may_come_as_bytes_and_nothing_else_is_taken_for_it():
    graph = fl.workload("softmax.3x5")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert fl.from_json(fl.to_json(graph).encode(encoding)).key == graph.key
    for wrong in (None, {}, b"\xff{"):
        with pytest.raises(fl.GraphError, match="not valid JSON"):
            fl.from_json(wrong)


def test_a_file_cannot_narrow_a_promoted_result():
    document = json.loads(fl.to_json(fl.Graph(fl.tensor("x", (2,), "f16") * fl.tensor("y", (2,), "f32"))))
    document["nodes"][2]["dtype"] = "f16"
    with pytest.raises(fl.GraphError, match=r"not f16\[2\]"):
        fl.from_json(json.dumps(document))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_keeps_names_and_infinities(tmp_path, encoding):
    x = fl.tensor('"); import os #\n<b>é', (3,))
    graph = fl.Graph(fl.where(x > 0, x, -np.inf), name="a name")
    path = tmp_path / "graph.json"
    fl.save_graph(graph, path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    loaded = fl.load_graph(path)
    assert (loaded.key, loaded.name, loaded.inputs[0].name) == (graph.key, "a name", x.name)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"op": "eval"}, "node 2: unsupported operation 'eval'"),
        ({"shape": [3, 3]}, r"not bf16\[3, 3\]"),
        ({"inputs": [0, 2]}, "node 2: 2 is not the position of an earlier node"),
        ({"inputs": [0]}, "node 2 is malformed"),
        ({"strides": [8, 1]}, "without gaps"),
        ({"op": "slice", "inputs": [0], "attrs": {"starts": [1, 0], "steps": [1, 1]}}, "slice of these"),
        ({"op": "pointwise", "attrs": {"fn": "system"}}, "no pointwise function 'system'"),
    ],
)
def test_a_wrong_node_is_refused(change, words):
    document = json.loads(fl.to_json(fl.workload("gemm.2x3x4")))
    document["nodes"][2] |= change
    with pytest.raises(fl.GraphError, match=words):
        fl.from_json(json.dumps(document))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b"\xff\x00\xfe", "malformed"),
        (b"[]", "object"),
        (b"{}", "not a graph"),
        (b'{"format": "forklab.graph", "version": 2}', "version 2"),
        (b"[" * 20000, "nested"),
        (b" " * 30000, "larger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_in_the_error(tmp_path, monkeypatch, content, words):
    monkeypatch.setattr(documents, "MAX_FILE_BYTES", 25000)
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(fl.GraphError, match=f"bad.json.*{words}"):
        fl.load_graph(tmp_path / "bad.json")


def hipdnn(tensors, *nodes):
    """`tensors` has, for each uid from 0, a shape or a (shape, other fields) pair."""
    rows = []
    for uid, entry in enumerate(tensors):
        shape, fields = entry if isinstance(entry, tuple) else (entry, {})
        rows.append({"uid": uid, "dims": shape, "strides": layout.dense_strides(shape), **fields})
    types = {"io_data_type": "double", "intermediate_type": "double"}  # a current key and an old one
    return fl.from_json(json.dumps({"tensors": rows, "nodes": nodes, **types}))


def node(kind, inputs, outputs, **fields):
    inputs, outputs = ({f"{key}_tensor_uid": uid for key, uid in each.items()} for each in (inputs, outputs))
    return {"type": f"{kind}Attributes", "inputs": inputs, "outputs": outputs, **fields}


def assert_computes(graph, function):
    arrays = fl.random_inputs(graph)
    expected = function(*map(torch.from_numpy, arrays))
    for ours, theirs in zip(fl.reference(graph, arrays), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)


def test_hipdnn_convolution_and_clipped_relu_in_any_order():
    nhwc = {"strides": [120, 1, 24, 6]}
    geometry = {"pre_padding": [1, 0], "post_padding": [1, 1], "stride": [1, 2], "dilation": [1, 1]}
    graph = hipdnn(
        [([2, 6, 5, 4], nhwc), [6, 2, 3, 3], [2, 4, 5, 9], ([2, 6, 5, 4], {"virtual": True})],
        node("Pointwise", {"in_0": 3, "in_1": None}, {"out_0": 0}, operation="relu_fwd", relu_upper_clip=0.5),
        node("ConvolutionFwd", {"x": 2, "w": 1}, {"y": 3}, parameters=geometry),
    )
    assert graph.outputs[0].strides == (120, 1, 24, 6)
    assert_computes(
        graph, lambda w, x: [F.conv2d(F.pad(x, (0, 1, 1, 1)), w, None, (1, 2), groups=2).clamp(0, 0.5)]
    )


def test_hipdnn_layer_norm_with_its_statistics():
    graph = hipdnn(
        [[2, 3, 4], [1, 3, 4], [1, 3, 4], ([1], {"value": 0.25}), [2, 3, 4], [2, 1, 1], [2, 1, 1]],
        node(
            "Layernorm", {"x": 0, "scale": 1, "bias": 2, "epsilon": 3}, {"y": 4, "mean": 5, "inv_variance": 6}
        ),
    )
    assert_computes(graph, lambda x, scale, bias: torch.native_layer_norm(x, (3, 4), scale[0], bias[0], 0.25))


def test_hipdnn_matmul_reduction_and_batch_norm():
    reduction = {"type": "ReductionAttributes", "mode": "norm2", "in_tensor_uid": 2, "out_tensor_uid": 3}
    product = node("Matmul", {"a": 0, "b": 1}, {"c": 2})
    graph = hipdnn([[3, 4], ([4, 5], {"strides": [1, 4]}), [3, 5], [1, 5]], product, reduction)
    assert_computes(graph, lambda a, b: [a @ b, (a @ b).norm(dim=0, keepdim=True)])
    operands = {"x": 0, "mean": 1, "inv_variance": 2, "scale": 3, "bias": 4}
    graph = hipdnn([[2, 3, 4], *[[1, 3, 1]] * 4, [2, 3, 4]], node("BatchnormInference", operands, {"y": 5}))
    assert_computes(graph, lambda x, mean, inverse, scale, bias: [scale * (x - mean) * inverse + bias])


def hipdnn_attention(extra=(), **attributes):
    operands = {"q": 0, "k": 1, "v": 2, **dict(extra)}
    tensors = [[1, 4, 3, 8], [1, 2, 5, 8], [1, 2, 5, 8], [1, 4, 3, 8], [1]]
    return hipdnn(tensors, node("Sdpa", operands, {"o": 3}, attributes=attributes))


def test_hipdnn_attention():
    graph = hipdnn_attention(right_bound=0, left_bound=-1, attn_scale_value=0.5)
    options = {"is_causal": True, "scale": 0.5, "enable_gqa": True}
    assert_computes(graph, lambda *operands: [F.scaled_dot_product_attention(*operands, **options)])


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (lambda: hipdnn_attention(alibi_mask=True), "alibi_mask"),
        (lambda: hipdnn_attention(left_bound=2), "left_bound"),
        (lambda: hipdnn_attention(causal_mask_bottom_right=True), "bottom-right"),
        (lambda: hipdnn_attention({"sink_token": 4}), "sink_token"),
        (lambda: hipdnn([[2], [2]], node("ConvolutionWrw", {"x": 0}, {"dw": 1})), "ConvolutionWrwAttributes"),
        (
            lambda: hipdnn([[2], [2]], node("Pointwise", {"in_0": 0}, {"out_0": 1}, operation="elu_bwd")),
            "elu_bwd",
        ),
        (
            lambda: hipdnn([[2], [3]], node("Pointwise", {"in_0": 0}, {"out_0": 1}, operation="abs")),
            r"has \(3,\)",
        ),
        (lambda: hipdnn([[2]], node("Pointwise", {"in_0": 0}, {"out_0": 0}, operation="abs")), "cycle"),
        (lambda: hipdnn([[2]], node("Pointwise", {"in_0": 7}, {"out_0": 0}, operation="abs")), "uid 7"),
    ],
)
def test_hipdnn_names_what_it_cannot_read(load, words):
    with pytest.raises(fl.GraphError, match=words):
        load()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "bert"}, "'bert'"),
        ({"num_hidden_layers": 1}, "no layer 1"),
        ({"hidden_act": "relu"}, "relu"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        ({"hidden_size": "wide"}, "hidden_size must be"),
        ({"num_key_value_heads": 3}, "heads"),
    ],
)
def test_a_config_that_we_cannot_build_is_refused(tmp_path, change, words):
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 4} | change))
    with pytest.raises(fl.GraphError, match=words):
        fl.from_model(tmp_path, layer=1)


def test_a_folder_without_a_config_is_refused(tmp_path):
    with pytest.raises(fl.GraphError, match="no config.json"):
        fl.from_model(tmp_path)
