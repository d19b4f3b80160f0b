"""Graphs to and from PyTorch. No kernel runs here: graphs are evaluated by the float64 reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from random_graphs import GraphMaker, as_float64, assert_close
from torch import nn
from torch.utils._pytree import tree_leaves

import forklab as fl
from forklab.backends.arrays import to_torch_tensor
from forklab.graph import torch_export


def random_cases(seed, count, **options):
    for number in range(count):
        graph = GraphMaker(f"{seed}/{number}", **options).graph()
        arrays = fl.random_inputs(graph, number)
        yield graph, arrays, [to_torch_tensor(each) for each in arrays]


def test_the_two_float64_references_agree(seed, monkeypatch):
    monkeypatch.setattr(torch_export, "_SCORES_AT_ONCE", 500)
    for graph, arrays, tensors in random_cases(seed, 150, dtype_names=["f64"]):
        assert_close(graph, tuple(fl.torch_reference(graph, tensors)), arrays, units=256)


def test_the_baselines_compute_the_graph(seed):
    for graph, arrays, tensors in random_cases(seed, 150):
        results = fl.to_torch(graph)(*tensors)
        assert [fl.dtypes.dtype(each.dtype) for each in results] == [each.dtype for each in graph.outputs]
        assert_close(graph, results, arrays, units=64)
        if not any(each.attrs.get("fn") in ("erf", "gelu") for each in graph.nodes):
            assert_close(graph, fl.to_numpy(graph)(*arrays), arrays, units=64)


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("gemm_bias_gelu.4x8x8", ["linear", "gelu"]),
        ("swiglu_block.1x8x8", ["rms_norm", "linear", "silu", "linear", "mul", "linear", "add"]),
        ("attention.b1h4kv2q3k3d8.causal", ["scaled_dot_product_attention"]),
        ("conv_bias_relu.n1c4hw5k4r3d1g1", ["conv2d", "relu"]),
        ("softmax.2x8", ["softmax"]),
        ("mvn.n1c2hw3", ["instance_norm"]),
    ],
)
def test_the_baseline_is_what_a_person_would_write(name, calls):
    nodes = fl.to_torch(fl.workload(name)).__self__.graph.nodes
    assert [node.target.__name__ for node in nodes if node.op == "call_function"] == calls


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_causal_attention_takes_any_scale(scale):
    q, k, v = (fl.tensor(name, (1, 2, 5, 8), "f64") for name in "qkv")
    graph = fl.Graph(fl.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale))
    arrays = fl.random_inputs(graph)
    assert_close(graph, tuple(fl.torch_reference(graph, list(map(torch.from_numpy, arrays)))), arrays)


def test_the_fused_call_computes_the_graph():
    graph = fl.workload("gemm.f32.4x8x8")
    assert fl.fused_call(graph) is None
    graph = fl.Graph(fl.relu(fl.linear(*graph.inputs, fl.tensor("bias", (8,)))))
    arrays = fl.random_inputs(graph)
    assert_close(graph, fl.fused_call(graph)(*map(torch.from_numpy, arrays)), arrays)


def test_a_scaled_fp8_product_has_a_fused_call():
    graph = fl.workload("gemm.f8e4m3.5x48x64")
    arrays = fl.random_inputs(graph)
    assert_close(graph, fl.fused_call(graph)(*map(to_torch_tensor, arrays)), arrays)
    assert fl.fused_call(fl.Graph(-graph.outputs[0])) is None
    assert fl.fused_call(fl.workload("gemm.f8e4m3.5x47x64")) is None


def assert_traces(function, *arguments):
    """Traced on one set of values, the graph gives PyTorch's result on another."""
    graph = fl.from_torch(function, *(torch.zeros_like(each) for each in arguments))
    with torch.no_grad():
        expected = tree_leaves(function(*arguments))
    for output, ours, theirs in zip(graph.outputs, fl.reference(graph, arguments), expected, strict=True):
        np.testing.assert_allclose(ours, as_float64(theirs), rtol=1e-5, atol=1e-5, strict=True)
        assert output.dtype == fl.dtypes.dtype(theirs.dtype)
    return graph


def in_place(x):
    table = torch.ones(8)
    result = x * table
    table += 1
    result += table
    return F.relu(result, inplace=True)


@pytest.mark.parametrize(
    "function",
    [
        in_place,
        F.softplus,
        F.elu,
        F.glu,
        F.normalize,
        torch.tril,
        lambda x: (x.sign(), x.ceil(), x.isnan(), x.exp2(), (3 * x).int(), x.abs() ** 0.5, x**3, 2 - x),
        lambda x: (x.std(1), x.var(correction=0), x.max(0).values, x.min(), x.sum((0, 1), keepdim=True)),
        lambda x: torch.stack(x.unbind(0)).T.flatten()[1::3],
        lambda x: torch.einsum("ab,cb->ac", x, x).log_softmax(0),
        lambda x: torch.addmm(x[0, :3], x, x.t(), beta=0.5, alpha=2),
        lambda x: F.pad(x, (1, 2, 0, 1), value=3).masked_fill(torch.arange(11) > 8, -torch.inf),
        lambda x: torch.add(x * torch.arange(8), torch.tensor(2), alpha=3).where((x > 0) & ~(x > 1), 0.0),
        lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.5) * x[0],
        nn.Conv1d(3, 2, 3, padding=1),
        nn.Sequential(nn.Unflatten(1, (4, 2)), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True)),
        nn.TransformerEncoderLayer(8, 2, 16).eval(),
    ],
)
def test_from_torch(function):
    assert_traces(function, torch.randn(3, 8, generator=torch.Generator().manual_seed(0)))


def test_inputs_keep_their_order_and_parameters_are_bound():
    class Model(nn.Linear):
        def forward(self, unused, first, second):
            return super().forward(second.t()) - first

    model = Model(4, 2)
    graph = assert_traces(model, torch.ones(1), torch.randn(2), torch.randn(3, 4).t())
    assert [each.name for each in graph.inputs] == ["unused", "first", "second", "weight", "bias"]
    assert graph.inputs[2].strides == (1, 4)
    assert graph.bound[graph.inputs[3]].data_ptr() == model.weight.data_ptr()


def write_through_a_view(x):
    result = x * 2
    result[0] += 1
    return result


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.cumsum(0), "aten.cumsum"),
        (lambda x: x.max(0).indices, "aten.max.dim: its indices"),
        (lambda x: x if x.sum() > 0 else -x, "needs the values"),
        (lambda x: x + torch.randn(3), "aten.randn"),
        (lambda x: x.add_(1), "writes to an input"),
        (lambda x: x.to(torch.int8) + 1, "arithmetic in i8"),
        (write_through_a_view, "views was written"),
        (nn.BatchNorm1d(3, track_running_stats=False), "training"),
        (lambda x: x @ x[:2], "RuntimeError"),
        (lambda x: 1, "no tensor"),
    ],
)
def test_from_torch_names_what_it_cannot_do(function, words):
    x = torch.ones(3, 3)
    with pytest.raises(fl.GraphError, match=words):
        fl.from_torch(function, x)
    assert x.eq(1).all()


def test_from_code():
    graph = fl.from_code("F.linear(torch.randn(2, 4, dtype=torch.bfloat16), torch.randn(3, 4).bfloat16())")
    assert graph.key == fl.workload("gemm.2x3x4").key
    graph = fl.from_code("x = torch.randn(2, 4)\nnn.RMSNorm(4, eps=1e-6)(x)")
    assert (graph.key, graph.inputs[0].name) == (fl.workload("rmsnorm.f32.2x4").key, "x")
    with pytest.raises(fl.GraphError, match="end in an expression"):
        fl.from_code("x = 1")


@pytest.mark.filterwarnings("ignore:`past_key_values`")
@pytest.mark.parametrize(("family", "tokens", "cache"), [("Qwen3", 5, 0), ("Qwen3", 1, 4), ("Llama", 3, 4)])
def test_a_layer_built_from_a_config_is_the_models_own(tmp_path, family, tokens, cache):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, head_dim=16, num_hidden_layers=1, vocab_size=8)
    config.save_pretrained(tmp_path)
    graph = fl.from_model(tmp_path / "config.json", tokens=tokens, cache=cache, dtype="f32")
    arrays = fl.random_inputs(graph)
    given = {each.name: torch.from_numpy(array) for each, array in zip(graph.inputs, arrays, strict=True)}
    weights = {f"mlp.{name}_proj": given[f"w_{name}"] for name in ("gate", "up", "down")}
    for name, weight in zip("qkvo", [*given["w_qkv"].split([64, 32, 32]), given["w_out"]], strict=True):
        weights[f"self_attn.{name}_proj"] = weight
    weights |= {f"self_attn.{name}": given[name] for name in ("q_norm", "k_norm") if name in given}
    weights |= {"input_layernorm": given["attention_norm"], "post_attention_layernorm": given["mlp_norm"]}
    (layer,) = transformers.AutoModel.from_config(config).eval().layers
    layer.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    past = transformers.DynamicCache()
    if cache:
        past.update(given["key_cache"], given["value_cache"], 0)
    hidden = layer(
        given["x"][None],
        attention_mask=given["mask"][None, None] if "mask" in given else None,
        position_embeddings=(given["cos"][None], given["sin"][None]),
        past_key_values=past,
    )
    added = (each[:, :, cache:] for each in (past.layers[0].keys, past.layers[0].values))
    assert_close(graph, (hidden[0], *added), arrays, units=64)
