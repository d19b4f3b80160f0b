"""What must hold on every device. A test module imports these, and gives them a `device` fixture."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from random_graphs import GraphMaker, as_float64, as_tuple, assert_close
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import forklab as fl
from forklab.backends.arrays import to_torch_tensor


def target_of(device):
    return "cpu" if device == "cpu" else None


def run(function, *arguments, **keywords):
    """The results of our kernels alone: from_torch refuses any operation that they do not cover."""
    tensors = tree_leaves((arguments, keywords))
    plan = fl.compile(fl.from_torch(function, *arguments, **keywords), target_of(tensors[0].device.type))
    return as_tuple(plan(*tensors))


# Models are imported where they are built, because every parallel test process imports this module.
def qwen3_layer():
    from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3DecoderLayer

    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3Config(**sizes, head_dim=64, attn_implementation="sdpa")
    angles = torch.rand(1, 37, 32).repeat(1, 1, 2) * 6
    return (
        Qwen3DecoderLayer(config, 0),
        torch.randn(1, 37, 128),
        {"position_embeddings": (angles.cos(), angles.sin())},
    )


def bert_layer():
    from transformers.models.bert.modeling_bert import BertConfig, BertLayer

    config = BertConfig(
        hidden_size=64, num_attention_heads=2, intermediate_size=96, attn_implementation="sdpa"
    )
    padding = torch.zeros(2, 1, 1, 19)
    padding[1, ..., 11:] = -math.inf
    return BertLayer(config), torch.randn(2, 19, 64), {"attention_mask": padding}


def resnet_bottleneck():
    from transformers.models.resnet.modeling_resnet import ResNetBottleNeckLayer

    block = ResNetBottleNeckLayer(32, 64, stride=2).to(memory_format=torch.channels_last)
    return block, torch.randn(2, 32, 13, 13).to(memory_format=torch.channels_last), {}


@pytest.mark.parametrize("build", [qwen3_layer, bert_layer, resnet_bottleneck])
def test_a_real_layer_errs_at_most_twice_as_much_as_pytorch(device, build):
    torch.manual_seed(0)
    module, x, keywords = build()
    for values in module.state_dict().values():
        if values.ndim == 1:  # norms start as the identity, which would hide a lost weight
            values.uniform_(0.5, 1.5)
    module = module.eval().to(device, torch.bfloat16).requires_grad_(False)
    x, keywords = tree_map_only(torch.Tensor, lambda each: each.to(device, torch.bfloat16), (x, keywords))
    exact = copy.deepcopy(module).double()(
        x.double(), **tree_map_only(torch.Tensor, torch.Tensor.double, keywords)
    )
    (ours,), (theirs,), (exact,) = (
        run(module, x, **keywords),
        tree_leaves(module(x, **keywords)),
        tree_leaves(exact),
    )
    assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
    assert_at_most_twice(ours, theirs, as_float64(exact))


def assert_at_most_twice(ours, theirs, exact):
    our_error, their_error = (np.linalg.norm(as_float64(each) - exact) for each in (ours, theirs))
    assert our_error <= 2 * their_error, f"our error is {our_error:.3g}, and PyTorch's {their_error:.3g}"


@pytest.mark.parametrize(
    "name",
    [
        "gemm.f32.33x65x2048",
        "gemm_bias_gelu.f16.33x65x512",
        "gemm.u4.3x64x256",
        "attention.f16.b1h4kv2q70k300d80",
        "conv_bias_relu.n1c16hw12k16r7d1g16",
        "softmax.f32.8x5003",
        "mvn.f32.n2c3hw67",
    ],
)
def test_a_default_plan_errs_at_most_twice_as_much_as_pytorch(device, name):
    graph = fl.workload(name)
    arrays = fl.random_inputs(graph)
    tensors = [to_torch_tensor(each).to(device) for each in arrays]
    ours = fl.compile(graph, target_of(device))(*tensors)
    assert_at_most_twice(ours, fl.to_torch(graph)(*tensors)[0], fl.reference(graph, arrays)[0])


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf, torch.sigmoid, F.gelu, F.silu])
def test_an_f32_function_errs_at_most_twice_as_much_as_pytorch(device, function):
    x = torch.linspace(-5, 5, 20011, device=device)
    assert_at_most_twice(run(function, x)[0], function(x), as_float64(function(x.double())))


def test_exp_keeps_its_precision_far_from_zero(device):
    x = torch.cat([torch.linspace(-80, 88, 997), torch.tensor([-math.inf, -200, 89, math.inf, math.nan])])
    torch.testing.assert_close(
        run(torch.exp, x.to(device))[0].cpu(), x.exp(), rtol=1e-6, atol=0, equal_nan=True
    )


def spoiled(*shape):
    """Its first rows hold NaN, infinity, minus infinity, and nothing but minus infinity."""
    values = torch.randn(shape)
    values[..., 0, 1], values[..., 1, 2], values[..., 2, 0], values[..., 3, :] = (
        math.nan,
        math.inf,
        -math.inf,
        -math.inf,
    )
    return values


def masked_rows(query, key, keep):
    """The first query sees no key, and the second only the last."""
    keep = keep > 0
    keep = keep & (torch.arange(5, device=keep.device) > 0)[:, None]
    keep = keep & (
        (torch.arange(5, device=keep.device) != 1)[:, None] | (torch.arange(131, device=keep.device) == 130)
    )
    additive = torch.zeros_like(keep, dtype=query.dtype).masked_fill(~keep, -math.inf)
    return [F.scaled_dot_product_attention(query, key, key, mask) for mask in (keep, additive)]


randn = torch.randn
# A function, what makes its operands, and the view of each operand that it is given.
AWKWARD = {
    "no rows": (lambda x, w: F.linear(x, w).softmax(-1), lambda: [randn(0, 5), randn(3, 5)], None),
    "an empty sum": (
        lambda x, w, b: (F.linear(x, w, b), x.mean(1)),
        lambda: [randn(2, 0), randn(3, 0), randn(3)],
        None,
    ),
    "size one": (lambda x, w: F.layer_norm(x @ w, (1,)) + x, lambda: [randn(1, 1), randn(1, 1)], None),
    "prime and transposed": (torch.matmul, lambda: [randn(53, 37), randn(29, 53)], lambda each: each.t()),
    "strided": (
        lambda x, w: F.conv2d(x, w, padding=1),
        lambda: [randn(2, 6, 9, 14), randn(5, 6, 3, 6)],
        lambda each: each[:, ::2, :, ::2],
    ),
    "misaligned": (
        lambda x, w: F.linear(F.rms_norm(x, (64,)), w),
        lambda: [randn(9, 65), randn(24, 65)],
        lambda each: each[:, 1:],
    ),
    "not finite, pointwise": (
        lambda x: (x.relu(), x.clamp(-1, 1), x.tanh(), x.sigmoid(), x.exp()),
        lambda: [spoiled(5, 9)],
        None,
    ),
    "not finite, by rows": (
        lambda x: (x.softmax(-1), x.amax(-1), F.rms_norm(x, (37,))),
        lambda: [spoiled(6, 37)],
        None,
    ),
    "not finite, in a product": (F.linear, lambda: [spoiled(6, 37), randn(5, 37)], None),
    "fully masked rows": (
        masked_rows,
        lambda: [randn(1, 2, 5, 32), randn(1, 2, 131, 32), torch.rand(5, 131) + 1],
        None,
    ),
    "a large mean": (lambda x: F.layer_norm(x.float() + 1000, (515,)), lambda: [randn(3, 515)], None),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_tensors_give_pytorchs_answer(device, case):
    function, make, view = AWKWARD[case]
    torch.manual_seed(0)
    dtype, tolerance = (torch.float32, 1e-3) if device == "cpu" else (torch.float16, 2e-2)
    tensors = [(view or torch.detach)(each.to(device, dtype)) for each in make()]
    expected = tree_leaves(function(*(each.cpu().float() for each in tensors)))
    for ours, theirs in zip(run(function, *tensors), expected, strict=True):
        torch.testing.assert_close(ours.cpu().float(), theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_random_graph(label, target, execute=lambda plan, *arrays: plan(*arrays), **options):
    graph = GraphMaker(label, **options).graph()
    plan = fl.forks(graph, target).random_leaf(label).compile()
    print(graph, plan, sep="\n")  # shown when the test fails
    arrays = fl.random_inputs(graph)
    assert_close(graph, execute(plan, *arrays), arrays)


@pytest.mark.parametrize("number", range(12))
def test_a_random_leaf_of_a_random_graph_is_right(device, seed, number):
    check_random_graph(1000 * seed + number, target_of(device))


def test_torch_compile_leaves_what_we_lack_to_pytorch_and_says_so(device, monkeypatch):
    plans, compile_plan = [], fl.compile
    monkeypatch.setattr(
        fl, "compile", lambda *given, **named: plans.append(compile_plan(*given, **named)) or plans[-1]
    )

    class Model(nn.Linear):
        def forward(self, ids, table):
            hidden = super().forward(F.embedding(ids, table)).relu()
            return hidden.t().cumsum(0).t() + hidden, ids

    model = Model(16, 8).to(device)
    compiled = torch.compile(model, backend="forklab")
    table = torch.randn(10, 16, device=device)
    for length in (5, 3):  # the second length makes the shapes dynamic
        ids = torch.randint(10, (length,), device=device)
        with pytest.warns(UserWarning, match="aten.embedding.*aten.cumsum"):
            results = compiled(ids, table)
        torch.testing.assert_close(results, model(ids, table))
    assert [each.graph.outputs[0].attrs["fn"] for each in plans] == ["add", "relu"] * 2
    with pytest.raises(fl.GraphError, match="no backward"):
        results[0].sum().backward()


def test_torch_compile_keeps_writes_to_inputs(device):
    total = torch.zeros(4, device=device)
    with pytest.warns(UserWarning, match="writes to an input"):
        torch.compile(lambda x: x.add_(1) * 2, backend="forklab")(total)
    assert total.tolist() == [1] * 4
