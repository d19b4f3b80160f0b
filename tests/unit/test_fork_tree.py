import itertools
import random

import pytest
from toy_engines import attention, linear, model, norm_linear, plugins, toys  # noqa: F401

import forklab as fl
from forklab.knobs.builtin import KERNEL_KNOBS

pytestmark = pytest.mark.usefixtures("toys")


def descend(node, *values):
    for value in values:
        node = next(each for each in node.options if each.value == value)
    return node


def test_the_tree_holds_exactly_the_legal_leaves_and_builds_nothing(toys):  # noqa: F811
    leaves = [leaf.knobs for leaf in fl.forks(linear(), "sm_89").leaves()]
    everything = itertools.product(*toys[0].offered.values())
    legal = [each for each in everything if int(each[0][1]) * int(each[1][1]) * int(each[3][1]) <= 31]
    assert [(each["WORK"], each["TILE"], each["REDUCE"], each["STAGE"]) for each in leaves] == legal
    assert not toys[0].built


def test_none_means_undecided_and_a_leaf_answers_every_knob():
    root = fl.forks(linear(), "sm_89")
    assert root.knobs["WORK"] is None and not root.is_leaf
    branch = descend(root, "tiles", "w2x2")
    assert (branch.knobs["WORK"], branch.knobs["TILE"], branch.knobs["RASTER"]) == ("w2x2", None, "")
    leaf = next(branch.leaves())
    assert list(leaf.knobs) == [knob.name for knob in KERNEL_KNOBS] and None not in leaf.knobs.values()
    assert leaf.is_leaf and leaf.children == [] and leaf.next_key is None


def test_illegal_options_and_dead_ends_keep_their_reasons():
    root = fl.forks(linear(), "sm_89")
    assert [(each.value, each.reason) for each in root.options] == [
        ("tiles", None),
        ("rows", "rows declines: it is a contraction"),
    ]
    dead_end = descend(root, "tiles", "w4x2", "f8x8")  # it fails only once a STAGE is chosen
    assert dead_end.reason == "the stages do not fit in shared memory"
    assert dead_end not in dead_end.parent.children and list(dead_end.leaves()) == []


def test_structural_forks_are_marked_and_change_the_kernels():
    root = fl.forks(norm_linear(), "sm_89")
    assert [(each.label, each.structural) for each in root.children] == [
        ("FUSE=norm", True),
        ("FUSE=''", True),
    ]
    assert [len(each.compile().kernels) for each in root.partitions()] == [1, 2]
    splits = descend(root, "norm", "tiles", "w2x2", "f2x4").children
    assert [each.structural for each in splits] == [False, True, True] and not splits[0].parent.structural
    assert [each.name for each in splits[1].compile().kernels] == ["k_linear__partial", "k_linear"]


def test_attention_names_its_two_steps():
    knobs = next(fl.forks(attention(), "sm_89").leaves()).knobs
    assert "TILE" not in knobs and knobs["TILE@dd"] == knobs["TILE@pj"] == "f2x4"


@pytest.mark.parametrize("graph", [linear(), norm_linear(), attention(), model(2)], ids=str.split("a b c d"))
def test_a_leafs_knobs_and_pins_each_rebuild_it(graph, seed):
    root, draw = fl.forks(graph, "sm_89"), random.Random(seed)
    for _ in range(8):
        leaf = root.random_leaf(draw)
        plan = leaf.compile()
        assert plan.knobs == leaf.knobs and plan.pins == leaf.pins
        assert fl.compile(graph, "sm_89", leaf.knobs).pins == leaf.pins
        for kernel, schedules in ((k, s) for s in plan.schedules for k in plan.kernels if k.name in s.names):
            alone = fl.compile(schedules.region.graph, "sm_89", kernel.knobs)
            assert {each.region.graph.key for each in alone.kernels} == {kernel.region.graph.key}


def test_random_leaves_follow_their_seed():
    root = fl.forks(norm_linear(), "sm_89")
    assert root.random_leaf(3).pins == root.random_leaf(3).pins
    assert len({str(root.random_leaf(each).pins) for each in range(30)}) > 15


def test_neighbours_differ_in_one_fork_and_repair_what_that_breaks():
    (schedules,) = fl.forks(linear(), "sm_89").schedules
    leaf = next(schedules.leaves({"WORK": "w2x2", "TILE": "f2x8", "STAGE": "d2/smem-async"}))
    changes = [{k: v for k, v in each.items() if v != leaf[k]} for each in schedules.neighbours(leaf)]
    assert {"TILE": "f8x8", "STAGE": "d1/smem"} in changes
    assert sorted(map(len, changes)) == [1, 1, 1, 1, 1, 2]
    off_list = leaf | {"WORK": "w1x1"}
    assert off_list | {"REDUCE": "g2k"} in list(schedules.neighbours(off_list))


def test_a_deep_model_has_the_forks_of_one_layer_and_builds_each_region_once(toys):  # noqa: F811
    graph = model(30)
    plan = fl.compile(graph, "sm_89")
    assert len(plan.kernels) == 60
    # The first layer reads the graph's input, and the others what an earlier kernel wrote.
    assert len(plan.schedules) == len(toys[0].built) == len({each.code for each in plan.kernels}) == 4
    assert fl.compile(graph, "sm_89", plan.pins).pins == plan.pins and len(toys[0].built) == 4
    assert plan.ir("source").count("the same as") == 56
    assert fl.forks(graph, "sm_89").estimated_leaves() > 100_000


def test_each_distinct_binary_is_compiled_once(monkeypatch):
    compiled = []
    monkeypatch.setattr("forklab.backends.build", lambda source, target: compiled.append(source) or object())
    plan = fl.compile(model(5), "sm_89")
    assert not compiled
    assert plan.build().kernels[2].binary is plan.kernels[4].binary and len(compiled) == 4


def test_a_kernel_that_no_engine_takes_lists_every_reason():
    fl.unregister("tiles")
    with pytest.raises(fl.EngineError, match=r"k_linear.*no engine takes it \(rows: it is a contraction\)"):
        fl.compile(linear(), "sm_89")


def test_bad_arguments_are_named():
    with pytest.raises(fl.GraphError, match="expected a Graph"):
        fl.compile(linear().outputs[0], "sm_89")
    with pytest.raises(fl.ForklabError, match="the levels are"):
        fl.compile(linear(), "sm_89").ir("ptx")
