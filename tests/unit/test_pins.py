import pickle

import pytest
from toy_engines import attention, linear, model, norm_linear, plugins, toys  # noqa: F401

import forklab as fl
from forklab.knobs.pins import format_pins, parse_pins

pytestmark = pytest.mark.usefixtures("toys")


def knobs(graph, pins=None, **options):
    return fl.compile(graph, "sm_89", pins, **options).knobs


def refusal(graph, pins):
    with pytest.raises(fl.PinError):
        fl.forks(graph, "sm_89", pins)
    with pytest.raises(fl.PinError) as caught:
        fl.compile(graph, "sm_89", pins)
    return caught.value


def test_the_text_of_pins_round_trips():
    pins = {"k_linear:TILE@dd": "f2x8", "RASTER": "", "a.b": "x, y", "a.c": "it's"}
    assert parse_pins(format_pins(pins)) == pins
    assert parse_pins(" WORK = w2x2 ,\r\nRASTER=,\n") == {"WORK": "w2x2", "RASTER": ""}


@pytest.mark.parametrize("text", ["WORK", "=w2x2", "WORK='w2x2", "WORK=w2x2,WORK=w4x2"])
def test_malformed_text_is_refused(text):
    with pytest.raises(fl.PinError, match="WORK|=w2x2"):
        parse_pins(text)


def test_a_legal_pin_off_the_list_is_honoured_in_its_one_spelling():
    found = knobs(linear(), "WORK=w1x3,TILE=mma/f3x5/k1,STAGE=d5/smem")
    assert (found["WORK"], found["TILE"], found["STAGE"]) == ("w1x3", "f3x5", "d5/smem")
    assert {leaf.knobs["WORK"] for leaf in fl.forks(linear(), "sm_89", {"WORK": "w1x3"}).leaves()} == {"w1x3"}


def test_the_argument_beats_a_knobs_variable_which_beats_the_list(monkeypatch):
    monkeypatch.setenv("FORKLAB_KNOBS", "k_linear:WORK=w1x1,TILE=f1x1,k_linear:STAGE=d1/smem")
    monkeypatch.setenv("FORKLAB_WORK", "w1x2")
    monkeypatch.setenv("FORKLAB_STAGE", "d2/smem")
    found = knobs(linear(), {"STAGE": "d3/smem"})
    assert (found["WORK"], found["TILE"], found["STAGE"]) == ("w1x2", "f1x1", "d3/smem")
    assert knobs(linear(), environment=False)["WORK"] == "w2x2"


def test_variables_reach_steps_and_empty_values_and_are_named_in_errors(monkeypatch):
    monkeypatch.setenv("FORKLAB_TILE_PJ", "f1x2")
    monkeypatch.setenv("FORKLAB_FUSE", "")
    assert knobs(attention())["TILE@pj"] == "f1x2"
    monkeypatch.delenv("FORKLAB_TILE_PJ")
    assert len(fl.compile(norm_linear(), "sm_89").kernels) == 2
    monkeypatch.setenv("FORKLAB_WORK", "2x2")
    assert "FORKLAB_WORK" in str(refusal(linear(), None))


def test_a_misspelt_variable_is_pointed_out(monkeypatch):
    monkeypatch.setenv("FORKLAB_STAEG", "d1/smem")
    monkeypatch.setenv("FORKLAB_LOG_FILE", "")
    with pytest.warns(fl.ForklabWarning, match="did you mean FORKLAB_STAGE") as caught:
        knobs(linear())
    assert len(caught) == 1


def test_an_illegal_pin_gives_its_rule_and_legal_neighbours():
    error = refusal(linear(), {"WORK": "w2x2", "TILE": "f2x8", "STAGE": "d8/smem-async"})
    assert (error.key, error.rule) == ("STAGE", "the stages do not fit in shared memory")
    assert error.nearest[0] == "d7/smem-async" and "d7/smem-async" in str(error)
    for value in error.nearest:
        assert knobs(linear(), {"WORK": "w2x2", "TILE": "f2x8", "STAGE": value})["STAGE"] == value
    assert pickle.loads(pickle.dumps(error)).nearest == error.nearest


@pytest.mark.parametrize(
    ("graph", "pins", "words"),
    [
        (linear, {"STAGE": "d2/smem-tma"}, "sm_89 has no smem-tma. Nearest legal values: d2/smem-async"),
        (linear, {"WORK": "w8x8"}, "at most 1024 threads"),
        (linear, {"WORK": "t256"}, "needs warps"),
        (linear, {"WORK": "2x2"}, "not a WORK value"),
        (linear, {"WORK": 4}, "takes a string"),
        (linear, {"STGAE": "d1/smem"}, "did you mean STAGE"),
        (linear, {"RASTER": "gm8"}, "tiles has no RASTER"),
        (linear, {"k_linear:RASTER": "gm8"}, "tiles has no RASTER"),
        (linear, {"k_liner:WORK": "w2x2"}, "no such kernel; did you mean k_linear"),
        (linear, {"TILE@dd": "f2x4"}, "names no step in tiles; write TILE"),
        (linear, {"WORK@dd": "w2x2"}, "names no step"),
        (attention, {"TILE": "f2x4"}, "ambiguous in tiles; write TILE@dd or TILE@pj"),
        (linear, {"FUSE": "norm"}, "no such fusion"),
        (norm_linear, {"k_linear:FUSE": "gate"}, "no such fusion"),
        (norm_linear, {"FUSE": "norm", "k_norm:WORK": "t128"}, "no such kernel"),
        (linear, {"ENGINE": "rows"}, "rows declines: it is a contraction. Nearest legal values: tiles"),
        (linear, {"ENGINE": "tile"}, "did you mean tiles"),
        (linear, {"WINOGRAD16": "on"}, "has no WINOGRAD16"),
        (linear, {"k_linear:global.deterministic": 1}, "whole plan"),
        (linear, ["WORK=w2x2"], "must be a dict or text"),
    ],
)
def test_a_pin_never_falls_back(graph, pins, words):
    assert words in str(refusal(graph(), pins))


def test_a_bare_pin_binds_the_kernels_that_take_its_kind():
    plan = fl.compile(norm_linear(), "sm_89", "FUSE=,WORK=w4x2,REDUCE=coop/r8,k_linear:REDUCE=g2k")
    assert plan.bindings["WORK=w4x2"] == ["k_linear"] and plan.bindings["REDUCE=coop/r8"] == ["k_norm"]
    assert "WORK=w4x2 binds k_linear" in plan.explain()
    assert (plan.knobs["k_norm:WORK"], plan.knobs["k_linear:REDUCE"]) == ("t128", "g2k")
    assert "on k_linear" in str(refusal(norm_linear(), "FUSE=,WORK=w8x8"))


def test_a_pin_can_need_a_kernel_that_the_usual_fusion_would_remove():
    assert knobs(norm_linear(), {"k_norm:WORK": "t64"})["k_linear:FUSE"] == ""
    assert [each.value for each in fl.forks(norm_linear(), "sm_89", {"ENGINE": "rows"}).children] == [""]


def test_a_qualified_pin_parts_one_kernel_from_its_equals():
    found = knobs(model(4), {"k_linear_8:WORK": "w1x1", "k_linear_7:FUSE": "gate"})
    assert (found["k_linear_8:WORK"], found["k_linear_11:WORK"]) == ("w1x1", "w2x2")
    assert (found["k_linear_7:FUSE"], found["k_linear_10:FUSE"]) == ("gate", "norm/gate")


def test_a_gate_is_shut_until_it_is_pinned_and_then_flagged():
    assert {leaf.knobs["TF32"] for leaf in fl.forks(linear(), "sm_89").leaves()} == {""}
    plan = fl.compile(norm_linear(), "sm_89", {"FUSE": "", "TF32": "on"})
    assert [each.knobs["TF32"] for each in plan.kernels] == ["", "on"]
    assert plan.gates == ("TF32",) and "TF32" in repr(plan).splitlines()[0]


def test_deterministic_rules_out_atomics():
    leaves = fl.forks(linear(), "sm_89", "global.deterministic=1").leaves()
    assert {leaf.knobs["REDUCE"] for leaf in leaves} == {"", "g2k"}
    assert "rules out atomics" in str(refusal(linear(), {"global.deterministic": 1, "REDUCE": "g2a"}))


def test_the_workspace_limit_prunes_splits_and_partitions():
    def splits(graph, limit):
        leaves = fl.forks(graph, "sm_89", {"global.workspace_size_limit": limit}).leaves()
        return {(leaf.pins["k_linear:FUSE"], leaf.pins["k_linear:REDUCE"]) for leaf in leaves}

    sums, between = 2 * 32 * 48 * 4, 32 * 64 * 2
    assert splits(norm_linear(), between - 1) == {("norm", "")}
    assert splits(norm_linear(), sums // 2) == {("norm", ""), ("norm", "g2a"), ("", "")}
    assert ("", "g2k") not in splits(norm_linear(), sums) and ("norm", "g2k") in splits(norm_linear(), sums)
    pins = {"FUSE": "", "REDUCE": "g2k", "global.workspace_size_limit": sums + between}
    assert fl.compile(norm_linear(), "sm_89", pins).workspace_bytes == sums + between
    assert "bytes of scratch" in str(refusal(norm_linear(), pins | {"global.workspace_size_limit": sums}))
