import re
from pathlib import Path

import pytest

import forklab as fl

GUIDE = Path(__file__).parents[2] / "docs" / "engines.md"


@pytest.mark.parametrize(("cell", "engine"), [(0, "row_softmax"), (2, "my_relu")])
def test_the_guides_engines_are_verified_and_timed(cell, engine):
    exec(
        re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)[cell],
        {"__name__": "__main__"},
    )
    try:
        x = fl.tensor("x", (257, 1000), "f32")
        graph = fl.Graph(fl.softmax(x, 1) if engine == "row_softmax" else fl.relu(x))
        root = fl.forks(graph, pins={"ENGINE": engine})
        for seed in range(3):
            result = fl.measure(root.random_leaf(seed).compile(), fl.Timing(iters=5))
            assert result.samples, result
    finally:
        fl.unregister(engine)


def test_deterministic_plans_rerun_bit_for_bit():
    graph = fl.workload("gemm.16x48x4096")
    arrays = fl.random_inputs(graph)
    root = fl.forks(graph, pins={"global.deterministic": 1})
    for seed in range(4):
        plan = root.random_leaf(seed).compile()
        assert len({plan(*arrays).tobytes() for _ in range(50)}) == 1, plan
