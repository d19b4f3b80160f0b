"""Real layers, awkward tensors, random graphs and the suite, on the CPU."""

import re

import pytest
import torch
from acceptance import *  # noqa: F403
from random_graphs import assert_close

import forklab as fl


@pytest.fixture
def device():
    return "cpu"


def shrunk(name):
    """Sizes above 16 become 24, which merges the workloads that differ only in size."""
    family, _, sizes = name.partition(".")
    sizes = re.sub(r"(?<![f\d])\d+", lambda size: size[0] if int(size[0]) <= 16 else "24", sizes)
    return f"{family}.{sizes}"


@pytest.mark.parametrize("name", dict.fromkeys(map(shrunk, fl.suite())))
def test_the_suite_is_right_at_small_sizes(name):
    graph = fl.workload(name)
    arrays = fl.random_inputs(graph)
    assert_close(graph, fl.compile(graph, "cpu")(*arrays), arrays, units=4 if "f32" in name else 2)


def test_weights_that_start_in_the_middle_of_an_element_are_taken():
    weight = torch.frombuffer(bytearray(4 * 35 + 2), dtype=torch.float32, offset=2).view(5, 7)
    weight.copy_(torch.randn(5, 7))
    x = torch.randn(3, 7)
    assert weight.data_ptr() % 4 == 2
    torch.testing.assert_close(fl.compile(fl.from_torch(lambda x: x @ weight.T, x), "cpu")(x), x @ weight.T)
