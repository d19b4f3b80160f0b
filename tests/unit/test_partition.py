import random

import numpy as np
import pytest
from toy_engines import model, norm_linear

import forklab as fl
from forklab.engines.partition import CONTRACTIONS, Partitioner
from forklab.graph import VIEWS


def cut(graph, pick=lambda site: next(iter(site.pieces))):
    return Partitioner(graph).cut(pick)


def summary(graph, **options):
    return [(piece.name, piece.fuse) for piece in cut(graph, **options)]


def t(name, *shape):
    return fl.tensor(name, shape, "f64")


def test_a_norm_is_fused_or_split():
    assert summary(norm_linear()) == [("k_linear", "norm")]
    norm, linear = cut(norm_linear(), lambda site: "")
    assert (norm.name, linear.name) == ("k_norm", "k_linear")
    assert linear.region.produced == {0} and linear.reads[0] is norm.writes[0]


def test_a_gated_block_is_two_kernels_and_its_layers_share_regions():
    pieces = cut(model(3))
    assert [piece.fuse for piece in pieces] == ["norm/gate", ""] * 3
    assert pieces[2].region is pieces[4].region and pieces[3].region is pieces[5].region
    assert len({piece.name for piece in pieces}) == 6


def test_a_pointwise_prologue_is_a_fork_and_a_view_is_not():
    x, w = t("x", 4, 8), t("w", 8, 8)
    assert cut(fl.Graph(fl.linear(x, w.T)))[0].fuse_values == ("",)
    graph = fl.Graph(fl.linear(fl.relu(x), w))
    assert summary(graph) == [("k_linear", "map")]
    assert summary(graph, pick=lambda site: "") == [("k_pointwise", ""), ("k_linear", "")]


def test_a_norm_that_the_epilogue_reads_too_is_not_fused():
    hidden = fl.rms_norm(t("x", 4, 8), t("g", 8))
    assert summary(fl.Graph(fl.linear(hidden, t("w", 8, 8)) + hidden)) == [("k_norm", ""), ("k_linear", "")]


def test_an_epilogue_has_several_outputs_and_uses_a_smaller_sibling():
    x = t("x", 4, 8)
    y = fl.linear(x, t("w", 8, 8))
    pieces = cut(fl.Graph(y * fl.amax(x, 1, keepdim=True), fl.relu(y)))
    assert [(piece.name, len(piece.writes)) for piece in pieces] == [("k_reduce", 1), ("k_linear", 2)]


def test_reshaping_a_result_costs_no_kernel_but_slicing_it_does():
    y = fl.linear(t("x", 4, 8), t("w", 6, 8))
    assert len(cut(fl.Graph(y.reshape(2, 12), y.T))) == 1
    assert len(cut(fl.Graph(y[:, :3]))) == 2
    assert len(cut(fl.Graph(y.T.reshape(24)))) == 2
    assert cut(fl.Graph(fl.linear(t("x", 0, 8), t("w", 6, 8)))) == ()


def test_names_do_not_reach_regions():
    (piece,) = cut(fl.Graph(fl.linear(t("*/ evil", 4, 8), t("x", 6, 8))))
    assert [each.name for each in piece.region.graph.inputs] == ["x", "w"]


def test_a_long_formula_is_cut():
    x = t("x", 4, 8)
    for _ in range(3000):
        x = fl.cat([-x[:, 4:], x[:, :4]], 1)
    assert max(len(piece.region.graph.nodes) for piece in cut(fl.Graph(x))) < 100


def random_graph(draw):
    pool = [t("a", 4, 4), t("b", 4, 4)]

    def pick():
        return draw.choice(pool[-4:] if draw.random() < 0.7 else pool)

    def gated(x):
        return fl.silu(fl.linear(x, t("gate", 4, 4))) * fl.linear(x, pick())

    steps = [
        lambda x: fl.linear(x, pick()),
        lambda x: fl.linear(fl.rms_norm(x, t("g", 4)), t("w", 4, 4), pick()[0]),
        lambda x: fl.matmul(x, pick()),
        gated,
        lambda x: gated(fl.rms_norm(x, t("g", 4))),
        lambda x: fl.rms_norm(x, t("g", 4)),
        lambda x: fl.softmax(x, draw.choice([0, 1])),
        lambda x: pick() - fl.mean(x, 1, keepdim=True),
        lambda x: x + pick(),
        lambda x: x * fl.tanh(pick()),
        lambda x: x * pick() + fl.cat([-x[:, 2:], x[:, :2]], 1),
        lambda x: x.T,
        lambda x: x.reshape(2, 8).T.reshape(4, 4),
        lambda x: fl.cat([x[2:], pick()[:2]], 0),
    ]
    for _ in range(draw.randint(1, 12)):
        pool.append(draw.choice(steps)(pick()))
    return fl.Graph(pool[-1], *draw.sample(pool, draw.randint(0, 2)))


@pytest.mark.parametrize("longest", [200, 4])
def test_any_cut_of_a_random_graph_computes_the_graph(seed, monkeypatch, longest):
    monkeypatch.setattr("forklab.engines.partition.LARGEST_EXPRESSION", longest)
    draw = random.Random(seed)
    for _ in range(200):
        graph = random_graph(draw)
        arrays = fl.random_inputs(graph, seed)
        partitioner = Partitioner(graph)
        stored = dict(zip(graph.inputs, arrays, strict=True))
        for piece in partitioner.cut(lambda site: draw.choice(list(site.pieces))):
            region = piece.region
            assert len(region.anchors) <= 1 + ("norm" in piece.fuse) + ("gate" in piece.fuse)
            assert {each.shape for each in piece.writes} == {(region.anchors or piece.writes)[-1].shape}
            assert stored.keys().isdisjoint(piece.writes)
            if "map" not in piece.fuse:
                for operand in (each for a in region.anchors if a.op in CONTRACTIONS for each in a.inputs):
                    while operand.op in VIEWS:
                        operand = operand.inputs[0]
                    assert operand.op in ("input", "norm")
            results = fl.reference(region.graph, [stored[each] for each in piece.reads])
            stored.update(zip(piece.writes, results, strict=True))
        outputs = zip(graph.outputs, partitioner.results, fl.reference(graph, arrays), strict=True)
        for output, holder, expected in outputs:
            in_memory = [
                np.transpose(array, np.argsort(each.strides)[::-1]).ravel()
                for array, each in ((stored[holder], holder), (expected, output))
            ]
            np.testing.assert_allclose(*in_memory, rtol=1e-9, atol=1e-9)
