"""The operator API: contexts, parameters, caps and the choice of engines. Nothing here is compiled."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import forklab as fl
from forklab import operators
from forklab.operators import Context
from forklab_kernels.attention.engine import AttentionEngine

NAMES = ["MHA", "GQA", "CONV", "CONV_DILATED", "CONV_DEPTHWISE", "GEMM", "MVN", "QGEMM"]


def operation(name, **values):
    return Context("gfx942", name)[0].set(values)


def test_operators_are_enumerated_and_their_defaults_are_supported():
    assert [each.name for each in operators.operators()] == NAMES
    chosen = [caps.chosen.name for caps in Context("gfx1100", *NAMES).caps()]
    assert chosen == [
        "attention",
        "attention",
        "conv_mxn",
        "conv_dilated",
        "conv_depthwise",
        "matmul",
        "rowwise",
        "matmul",
    ]


@pytest.mark.parametrize("chip", ["gfx1100", "MLSS_GFX1100", "GFX1100", "1100", fl.target("gfx1100")])
def test_a_chip_has_several_spellings(chip):
    assert Context(chip, "MLSS_MHA")["mha"].target.name == "gfx1100"


def test_the_chip_is_found_or_the_error_says_to_name_one(monkeypatch):
    monkeypatch.setattr("forklab.backends.default_target", lambda: fl.target("sm_90"))
    assert Context("auto", "MHA").target.name == "sm_90"
    monkeypatch.setattr("forklab.backends.default_target", lambda: fl.target("cpu"))
    with pytest.raises(fl.DeviceError, match="name a chip"):
        Context("MLSS_GFXAUTOFIND", "MHA")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Context("gfx803", "MHA"), "unknown target 'gfx803'"),
        (lambda: Context("gfx942"), "at least one operator"),
        (lambda: Context("gfx942", "CONVV"), "did you mean CONV"),
        (lambda: Context("gfx942", "CONV", "CONV")["CONV"], "names 2 of"),
        (lambda: Context("gfx942", "CONV")[1], "names 0 of"),
        (lambda: operation("MHA", head_sise=8), "did you mean head_size"),
        (lambda: operation("MHA", heads=0), "heads must be an int from 1"),
        (lambda: operation("MHA", heads="8"), "heads takes an int"),
        (lambda: operation("MHA").set("heads"), "a dict or keywords"),
        (lambda: operation("MHA").set({operation("CONV").attributes.BATCH: 2}), "not a parameter of MHA"),
        (lambda: operation("MHA").apply(3), "int is not a registered type"),
        (lambda: operation("MHA").plan("ENGINE=matmul"), "matmul declines"),
        (lambda: operation("MHA").plan(["STAGE=d1/smem"]), "pins must be a dict or text"),
        (lambda: operation("GQA", key_heads=3).binaries(), "heads"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(fl.ForklabError, match=message):
        mistake()


def test_parameters_are_set_by_name_or_enum_all_or_none_and_print():
    first, second = Context("sm_90", "MHA", "MHA")
    first[first.attributes.HEADS] = 12
    first.set(causal=True)
    with pytest.raises(fl.OperatorError):
        first.set(batch=5, dtype="f4")
    assert (first["heads"], first["causal"], first["batch"], second["heads"]) == (12, 1, 1, 8)
    assert ["heads", "12", "8", "query", "heads"] in [line.split() for line in str(first).splitlines()]


def test_a_custom_type_is_registered_applied_and_removed():
    @dataclass
    class Square:
        side: int

    gemm = operation("GEMM")
    operators.register_type(Square, lambda square: {"m": square.side, gemm.attributes.N: square.side})
    assert Square in operators.custom_types()
    assert gemm.apply(Square(48)).graph().outputs[0].shape == (48, 48)
    operators.unregister_type(Square)
    with pytest.raises(fl.OperatorError, match="not a registered type"):
        gemm.apply(Square(48))


def test_caps_give_every_verdict_and_do_not_raise():
    caps = operation("CONV", filter_height=1, filter_width=1).caps()
    assert (caps.chosen.case, caps.chosen.score) == ("1x1", 1)
    assert list(dict.fromkeys(each.case for each in caps.engines)) == [
        "1x1",
        "MxN",
        "dilated",
        "depthwise",
        "",
    ]
    assert all(each.reason and each.score is None for each in caps.engines[1:])
    assert "this is a 1x1 convolution" in str(caps)
    refused = operation("CONV", groups=5).caps()
    assert not refused and "5 groups do not divide 64" in refused.reason


def test_engines_are_chosen_by_score_or_by_order_and_a_dead_end_is_passed_over():
    class Eager(AttentionEngine):
        name = "eager"

        def caps(self, region, target):
            return 2.0

        def check(self, region, target, chosen):
            if target.lanes == 32:
                raise fl.ScheduleError("it needs 64 lanes")
            super().check(region, target, chosen)

    fl.register(Eager)
    operators.register_operator(replace(operators.operator("MHA"), name="ORDERED", engines=("attention",)))
    try:
        assert operation("MHA").plan().kernels[0].engine.name == "eager"
        assert operation("ORDERED").plan().kernels[0].engine.name == "attention"
        assert operation("ORDERED").plan({"ENGINE": "eager"}).kernels[0].engine.name == "eager"
        caps = Context("gfx1100", "MHA")[0].caps()
        assert caps.chosen.name == "attention" and "it needs 64 lanes" in str(caps)
    finally:
        fl.unregister("eager")
        operators.unregister_operator("ORDERED")


ATTENTION = {"batch": 2, "heads": 4, "query_length": 5, "key_length": 7, "head_size": 8}
IMAGE = {"batch": 2, "channels": 6, "height": 9, "width": 7}
PRODUCT = {"m": 3, "n": 5, "k": 16}


@pytest.mark.parametrize(
    ("name", "values", "meaning"),
    [
        (
            "GQA",
            ATTENTION | {"causal": 1, "scale": 0.5, "q_head_stride": 8, "q_row_stride": 32},
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.5, enable_gqa=True),
        ),
        (
            "CONV",
            IMAGE
            | {"groups": 2, "stride_y": 2, "pad_left": 3, "pad_top": 0, "bias": 1, "activation": "relu"},
            lambda x, w, bias: F.conv2d(F.pad(x, (3, 1, 0, 1)), w, bias, (2, 1), groups=2).relu(),
        ),
        ("CONV_DILATED", IMAGE | {"layout": "nchw"}, lambda x, w: F.conv2d(x, w, padding=2, dilation=2)),
        ("CONV_DEPTHWISE", IMAGE, lambda x, w: F.conv2d(x, w, padding=1, groups=6)),
        (
            "GEMM",
            PRODUCT | {"batch": 2, "transpose_a": 1, "alpha": 2, "beta": -1, "bias": 1, "activation": "silu"},
            lambda a, b, c, bias: F.silu(2 * a.mT @ b - c + bias),
        ),
        (
            "MVN",
            IMAGE | {"across_channels": 1, "scale": 1, "bias": 1},
            lambda x, *rest: F.group_norm(x, 1, *rest),
        ),
        (
            "QGEMM",
            PRODUCT | {"weight_dtype": "i8", "block_size": 8, "zero_points": 1},
            lambda x, w, scales, zeros: (
                x @ ((w - zeros.repeat_interleave(8, 1)) * scales.repeat_interleave(8, 1)).T
            ),
        ),
        (
            "QGEMM",
            PRODUCT | {"weight_dtype": "i8", "scales": "channel", "quantized_input": 1},
            lambda x, w, x_scales, scales: x @ w.T * x_scales * scales,
        ),
    ],
)
def test_the_parameters_mean_what_they_say(name, values, meaning):
    graph = operation(name, dtype="f32", **values).graph()
    arrays = fl.random_inputs(graph)
    expected = meaning(*(torch.from_numpy(each.astype(np.float64)) for each in arrays))
    np.testing.assert_allclose(fl.reference(graph, arrays)[0], expected, rtol=1e-5, atol=1e-9)
