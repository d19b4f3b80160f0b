import json
import types
import warnings

import pytest
from toy_engines import Tiles, attention, linear, model, norm_linear, plugins, toys  # noqa: F401

import forklab as fl
from forklab.engines import ranking
from forklab.engines.engine import name_id

pytestmark = pytest.mark.usefixtures("toys")

X, B = {"dim": [32, 64]}, {"dim": [64, 48]}


class Spare(Tiles):
    name = "spare"

    def caps(self, region, target):
        return 0.5

    def forks(self, region, target):
        return ["WORK", "TILE", "REDUCE", "STAGE"]

    def prefers(self, region, target):
        return True


@pytest.fixture(autouse=True)
def spare(toys):  # noqa: F811
    fl.register(Spare)


@pytest.fixture
def rules(tmp_path, monkeypatch):
    """Writes the rule file. A rule is for matmul and the spare engine unless it says otherwise."""
    path = tmp_path / "rules.json"
    monkeypatch.setenv("FORKLAB_HEUR_CONFIG_PATH", str(path))

    def write(*entries, **top):
        listed = [{"op": "matmul", "engine_name": "spare", "tensors": [X, B]} | each for each in entries]
        path.write_text(json.dumps({"engine_overrides": listed, **top}))
        return path

    return write


def policy(name, *suggestions):
    answer = [fl.Suggestion(each, "its reason") for each in suggestions] or "it has no opinion"
    return fl.register(type(name, (fl.Policy,), {"name": name, "rank": lambda *_: answer}))


def plan_of(graph=None, pins=None, **options):
    return fl.compile(graph or linear(), "sm_89", pins, **options)


def engine_of(*arguments, **options):
    return plan_of(*arguments, **options).kernels[-1].engine.name


def test_the_model_ranks_whole_leaves_but_never_structures(toys):  # noqa: F811
    plan = plan_of()
    assert str(plan.kernels[0]) == "k_linear: ENGINE=tiles,WORK=w2x2,TILE=f2x8,STAGE=d2/smem-async"
    (schedules,) = plan.schedules
    assert schedules.estimate(plan.knobs | {"REDUCE": "g2k"}) < schedules.estimate(plan.knobs)
    text = plan.explain()
    assert "StaticOrdering chose ENGINE=tiles" in text and "second: ENGINE=spare" in text
    assert "second: WORK=w4x2 (10.2 us modelled" in text and "Not for rows: it is a contraction" in text
    assert f"about {len(list(schedules.leaves())) - 1} other leaves" in text


def test_the_search_of_a_large_tree_finds_the_models_best(toys):  # noqa: F811
    toys[0].offered["WORK"] = [f"w{rows}x{columns}" for rows in (5, 4, 3, 2, 1) for columns in range(1, 7)]
    toys[0].offered["TILE"] = [f"f1x{columns}" for columns in range(1, 40)]
    plan = plan_of()
    assert (plan.knobs["WORK"][:2], plan.knobs["TILE"], plan.knobs["STAGE"]) == (
        "w1",
        "f1x39",
        "d2/smem-async",
    )
    assert len(ranking.modelled(plan.schedules[0])) < 30 * 39


def test_an_unmeasured_fusion_follows_the_engines_preference():
    assert [len(plan_of(norm_linear(rows)).kernels) for rows in (64, 65)] == [1, 2]
    assert len(plan_of(norm_linear(65), {"FUSE": "norm"}).kernels) == 1


def test_a_leaf_that_fails_to_build_is_passed_over_unless_it_is_pinned(toys, monkeypatch):  # noqa: F811
    build = toys[0].build

    def picky(region, target, chosen):
        if chosen["TILE"] == "f2x8":
            raise fl.ScheduleError("it spills")
        return build(region, target, chosen)

    monkeypatch.setattr(toys[0], "build", picky)
    assert plan_of().knobs["TILE"] != "f2x8" and "it spills" in plan_of().explain()
    with pytest.raises(fl.PinError, match="it spills"):
        plan_of(pins={"ENGINE": "tiles", "TILE": "f2x8"})


def test_the_variable_beats_the_argument_and_takes_names_or_ids(monkeypatch):
    policy("Silent")
    policy("First", {"ENGINE": "spare"})
    policy("Second", {"ENGINE": "tiles", "WORK": "w4x2"})
    assert engine_of() == "spare" and "Silent declined: it has no opinion" in plan_of().explain()
    assert engine_of(policies=["Second", "First"]) == "tiles"
    monkeypatch.setenv("FORKLAB_HEUR_POLICY_ORDER", f" Silent ,, {name_id('First')} ,Second")
    assert engine_of(policies=["Second"]) == "spare"
    assert engine_of(policies=["Second"], environment=False) == "tiles"
    monkeypatch.setenv("FORKLAB_HEUR_POLICY_ORDER", "Frist,SelectionHeuristic::StaticOrdering")
    with pytest.warns(fl.ForklabWarning, match="did you mean First"):
        assert plan_of().knobs["TILE"] == "f2x4"  # the first offer, with no cost model in the order


def test_it_is_an_error_when_every_policy_declines():
    with pytest.raises(fl.PolicyError, match="Config declined: FORKLAB_HEUR_CONFIG_PATH is not set"):
        plan_of(policies=["Config"])


def test_a_policy_cannot_override_a_pin_break_a_rule_or_open_a_gate():
    policy("Bold", {"WORK": "w4x2"}, {"TF32": "on"}, {"STAGE": "d2/smem-tma"}, {"TILE": "f3x3"})
    plan = plan_of(pins={"WORK": "w2x2"})
    assert (plan.knobs["WORK"], plan.knobs["TF32"], plan.knobs["TILE"]) == ("w2x2", "", "f3x3")
    for reason in ("WORK is already 'w2x2'", "only a pin can set TF32", "has no smem-tma"):
        assert reason in plan.explain()


def test_a_policy_that_raises_is_reported_and_skipped():
    fl.register(type("Bad", (fl.Policy,), {"name": "Bad", "rank": lambda *_: 1 / 0}))
    with pytest.warns(fl.ForklabWarning, match="Bad failed with ZeroDivisionError"):
        assert engine_of() == "tiles"


def test_the_fallback_order_decides_which_engines_are_eligible(monkeypatch):
    def ranked():
        return [each.name for each in fl.rank_engines(linear(), "sm_89")["k_linear"]]

    assert ranked() == ["tiles", "spare"]
    monkeypatch.setenv("FORKLAB_HEUR_FALLBACK_ENGINE_ORDER", " absent, rows,,spare ")
    assert engine_of() == "spare" and ranked() == ["spare"]
    monkeypatch.setenv("FORKLAB_HEUR_FALLBACK_ENGINE_ORDER", "absent")
    assert "StaticOrdering declined: no engine listed" in plan_of().explain() and engine_of() == "tiles"


@pytest.mark.parametrize(
    ("change", "matches"),
    [
        ({}, True),
        ({"tensors": [{"dim": [-1, 64]}, {"dim": [-1, -1], "stride": [1, -1]}]}, True),
        ({"engine_name": str(name_id("spare")), "target": "sm_89"}, True),
        ({"tensors": [X, B | {"stride": [48, 1]}]}, False),
        ({"tensors": [{"dim": [-1, -1, -1]}, B]}, False),
        ({"tensors": [{"dim": [31, 64]}, B]}, False),
        ({"tensors": [X]}, False),
        ({"op": "conv_fprop"}, False),
        ({"target": "sm_90"}, False),
    ],
)
def test_what_a_rule_matches(rules, change, matches):
    rules(change)
    assert engine_of() == ("spare" if matches else "tiles")
    assert ("no rule of" in plan_of().explain()) != matches


def test_an_unknown_op_is_pointed_out_and_the_other_rules_still_count(rules):
    rules({"op": "Matmul", "engine_name": "tiles"}, {})
    with pytest.warns(fl.ForklabWarning, match="did you mean matmul"):
        assert engine_of() == "spare"


def test_the_first_match_wins_and_the_file_is_read_at_each_selection(rules):
    rules({"op": "sdpa_fwd", "engine_name": "tiles"}, {}, {"engine_name": "tiles"})
    assert engine_of() == "spare" and "rule 2 of" in plan_of().explain()
    assert [each.name for each in fl.rank_engines(linear(), "sm_89")["k_linear"]] == ["spare", "tiles"]
    rules({"engine_name": "tiles"}, {})
    assert engine_of() == "tiles"


def test_version_two_names_its_tensors_and_covers_the_other_operations(rules):
    def named(**dims):
        return [{"tensor_id": f"{name}_tensor_uid", "dim": dim} for name, dim in dims.items()]

    x, image = fl.tensor("x", (4, 8)), fl.tensor("image", (1, 3, 8, 8))
    heads = [1, 2, 16, 32]
    cases = [
        (linear().outputs[0], "matmul", named(b=[64, 48], a=[32, 64]), {}),
        (
            fl.conv2d(image, fl.tensor("w", (5, 3, 3, 3))),
            "conv_fprop",
            named(x=[-1, 3, -1, -1], w=[5, 3, 3, 3]),
            {},
        ),
        (
            fl.rms_norm(x, fl.tensor("g", (8,))),
            "rmsnorm",
            named(x=[4, 8], scale=[8], epsilon=[1]),
            {"norm_fwd_phase": 1},
        ),
        (fl.mvn(image), "layernorm", named(x=[1, 3, 8, 8]), {}),
        (fl.sum(x, 1, keepdim=True), "reduction", named(**{"in": [4, 8]}), {"reduction_mode": 1}),
        (x + fl.tensor("y", (8,)), "pointwise", named(in_0=[4, 8], in_1=[8]), {"pointwise_mode": 2}),
    ]
    for output, op, tensors, criteria in cases:
        rules({"op": op, "tensors": tensors, "criteria": criteria}, version=2)
        assert engine_of(fl.Graph(output), policies=["Config"], pins={"TILE": "f1x1"}) == "spare"
    assert engine_of(fl.Graph(x * fl.tensor("y", (8,)))) == "rows"
    tensors = named(q=heads, k=heads, v=heads)
    rules(
        {"op": "sdpa_fwd", "engine_name": "tiles", "tensors": tensors, "knobs": {"TILE@pj": "f1x1"}},
        version=2,
    )
    assert plan_of(attention()).knobs["TILE@pj"] == "f1x1"


def test_a_rule_sets_knobs_and_the_model_picks_the_rest(rules):
    rules({"knobs": {"FUSE": "", "WORK": "w1x4"}})
    knobs = plan_of(norm_linear()).knobs
    assert (knobs["k_linear:FUSE"], knobs["k_linear:WORK"], knobs["k_linear:TILE"]) == ("", "w1x4", "f2x8")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"engine_name": "MIOPEN_ENGINE"}, "there is no engine 'MIOPEN_ENGINE'"),
        ({"engine_name": "rows"}, "rows declines"),
        ({"knobs": {"WROK": "w2x2"}}, "did you mean WORK"),
        ({"knobs": {"WORK": "w8x8"}}, "at most 1024 threads"),
        ({"knobs": {"FUSE": ["norm"]}}, "rule 1 is malformed"),
        ({"tensors": [{"dim": ["32", 64]}, B]}, "whole numbers"),
        ({"tensors": [{}]}, "rule 1: 'dim' is missing"),
        ({"engine_name": None}, "engine_name must be a str"),
    ],
)
def test_a_rule_that_cannot_apply_says_why_in_a_warning_and_in_explain(rules, change, reason):
    rules(change)
    with pytest.warns(fl.ForklabWarning, match=reason):
        plan = plan_of()
    assert reason in plan.explain() and plan.knobs["ENGINE"] == "tiles"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "cannot be read"),
        (b"{", "not valid JSON"),
        (b"\xff\xff\xff", "malformed"),
        (b"[" * 100_000, "nested too deeply"),
        (b"{}", "'engine_overrides' is missing"),
        (b'{"version": 3, "engine_overrides": []}', "reads 1 and 2"),
        (b'{"version": 2, "engine_overrides": [{"tensors": [{"dim": []}]}]}', "'tensor_id' is missing"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_unreadable_rule_file_declines(rules, content, reason):
    path = rules()
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.warns(fl.ForklabWarning, match=reason):
        assert reason in plan_of().explain()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_rule_file_saved_on_windows_reads_the_same(rules, encoding):
    path = rules({})
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert engine_of() == "spare"


@pytest.mark.parametrize("graph", [norm_linear(), attention(), model(1)], ids=["norm", "attention", "block"])
def test_a_saved_study_reproduces_its_plan(rules, graph, seed):
    root = fl.forks(graph, "sm_89", {"ENGINE": "tiles"})
    for turn in range(10):
        plan = root.random_leaf(seed + turn).compile()
        fl.save_rules(rules(), types.SimpleNamespace(best=plan))
        with warnings.catch_warnings(action="error"):
            again = plan_of(graph)
        # Rules know a kernel by what it computes, so equal ones get one schedule.
        assert {(each.region.graph.key, str(each.knobs)) for each in again.kernels} <= {
            (each.region.graph.key, str(each.knobs)) for each in plan.kernels
        }
        assert [each.piece.fuse for each in again.kernels if "__" not in each.name] == [
            each.fuse for each in plan.partition.pieces
        ]
