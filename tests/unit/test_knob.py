import random

import numpy as np
import pytest

import forklab as fl
from forklab.knobs.builtin import BUILTIN

STEPPED = fl.Knob("demo.block", 5, minimum=2, maximum=11, step=3)
RATIO = fl.Knob("demo.ratio", 0.5, minimum=0, maximum=1)
LABEL = fl.Knob("demo.label", "", max_length=3)
LISTED = fl.Knob("demo.size", 100, values=(7, 100), minimum=0, maximum=10, step=2)


@pytest.mark.parametrize(
    ("knob", "good", "bad"),
    [
        (STEPPED, [2, 5, 11, np.int64(8)], [-1, 3, 6, 14, 5.0, "5", None, 2**70]),
        (RATIO, [0, 0.0, 1.0], [-1e-9, 1.000001, float("nan"), "0.5", 10**400]),
        (LABEL, ["", "abc"], ["abcd", 3]),
        (LISTED, [7, 100], [2, 4]),  # the list overrides the range and the step
        (fl.Knob("demo.mode", "long name", values=("long name", "b"), max_length=1), ["long name"], ["a"]),
    ],
)
def test_constraints_hold_at_their_edges(knob, good, bad):
    assert [knob.check(value) for value in good] == good
    assert {type(knob.check(value)) for value in good} == {knob.type}
    for value in bad:
        with pytest.raises(fl.KnobError, match=knob.name):
            knob.check(value)


def test_an_int_knob_takes_exactly_its_range(seed):
    draw = random.Random(seed)
    for _ in range(100):
        low, step = draw.randint(-50, 50), draw.randint(1, 7)
        legal = range(low, low + draw.randint(1, 150), step)
        knob = fl.Knob("a.b", low, minimum=low, maximum=legal.stop - 1, step=step)
        assert set(knob.offered()) <= set(legal) and len(list(knob.offered())) <= 17
        for value in (draw.randint(-60, 210) for _ in range(20)):
            if value in legal:
                assert knob.check(value) == value
            else:
                with pytest.raises(fl.KnobError):
                    knob.check(value)


def test_text_is_read_by_the_knobs_type():
    assert (STEPPED.parse("8"), RATIO.parse("1e-1"), LABEL.parse("8")) == (8, 0.1, "8")
    with pytest.raises(fl.KnobError, match="an int from 2 up to 11 in steps of 3, not 'eight'"):
        STEPPED.parse("eight")


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (("two words", 1), {}),
        (("a.b", None), {}),
        (("a.b", True), {}),
        (("a.b", 3), {"values": (1, 2)}),
        (("a.b", 1), {"values": (1, "2")}),
        (("a.b", 1), {"minimum": 2, "maximum": 0}),
        (("a.b", 1), {"step": 0}),
        (("a.b", 2), {"step": 2}),
        (("a.b", "x"), {"maximum": 3}),
    ],
)
def test_a_knob_that_makes_no_sense_is_refused(arguments, options):
    with pytest.raises(fl.KnobError):
        fl.Knob(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "written", "stored"),
    [("FUSE", "gate/norm", "norm/gate"), ("WORK", "t1x256", "t256"), ("REDUCE", "r1/g1k", "")],
)
def test_each_value_has_one_spelling(name, written, stored):
    assert BUILTIN[name].check(written) == stored


def test_values_that_are_not_a_list_are_named():
    with pytest.raises(fl.KnobError, match="must be a tuple"):
        fl.Knob("demo.size", 3, values=3)
