"""Follows docs/engines.md, and the two lessons on engines, as a new user would."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import forklab as fl
from forklab.engines import registry

GUIDE = Path(__file__).parents[2] / "docs" / "engines.md"
SOFTMAX, USE, RELU = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def notebook():
    cells = {"__name__": "__main__"}
    exec(SOFTMAX + RELU, cells)
    yield cells
    for name in ("row_softmax", "my_relu"):
        registry.unregister(name)


@pytest.mark.usefixtures("fresh_home")
def test_the_engine_is_ranked_pinned_verified_and_tuned(notebook, tmp_path, monkeypatch):
    assert SOFTMAX.count("\n") < 60 and RELU.count("\n") < 60
    exec(USE.replace("fl.measure(plan)", "fl.measure(plan, fl.Timing(iters=2))"), notebook)
    graph = notebook["graph"]
    assert {each.name for each in fl.rank_engines(graph)["k_softmax"]} == {"rowwise", "row_softmax"}
    assert all(each.samples for each in notebook["measurements"])
    (x,) = fl.random_inputs(graph)
    np.testing.assert_allclose(notebook["mine"](x), fl.reference(graph, [x])[0], rtol=1e-4)

    rows = []
    pins = {"ENGINE": "row_softmax", "row_softmax.threads": 64}
    study = fl.tune(graph, pins=pins, seconds=3, progress=False, on_result=rows.append)
    assert rows and all(each.samples for each in rows), rows
    fl.save_rules(tmp_path / "rules.json", study)
    monkeypatch.setenv("FORKLAB_HEUR_CONFIG_PATH", str(tmp_path / "rules.json"))
    assert fl.compile(graph, policies=["Config"]).pins == study.best.pins


def test_a_wrong_engine_gets_no_time(notebook):
    exec(SOFTMAX.replace("powers / total", "powers"), notebook)
    graph = fl.Graph(fl.softmax(fl.tensor("x", (8, 100), "f32"), 1))
    result = fl.measure(fl.compile(graph, pins={"ENGINE": "row_softmax"}))
    assert result.status == "wrong" and not result.samples


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.needs("clang-22"))])
@pytest.mark.usefixtures("notebook")
def test_both_engines_compile_for_gpus(target):
    x = fl.tensor("x", (33, 1000), "f32")
    for output, engine in ((fl.softmax(x, 1), "row_softmax"), (fl.relu(x), "my_relu")):
        assert fl.compile(fl.Graph(output), target, {"ENGINE": engine}).kernels[0].binary.registers


def take_lesson(number, blank, answer):
    """Runs every cell, then the exercise again with its answer."""
    (path,) = (GUIDE.parents[1] / "notebooks").glob(f"{number}-*.ipynb")
    cells = [
        "".join(each["source"])
        for each in json.loads(path.read_bytes())["cells"]
        if each["cell_type"] == "code"
    ]
    names = {"__name__": "__main__"}
    for cell in [*cells, cells[-1].replace(blank, answer)]:
        exec(cell.replace("Explorer(graph", "explorer = Explorer(graph"), names)
    return names


def test_the_lesson_on_choosing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORKLAB_HEUR_CONFIG_PATH", "")
    with pytest.warns(fl.ForklabWarning, match="smem-tma"):
        names = take_lesson(7, '"not written yet"', '[fl.Suggestion({"STAGE": "d2/smem-async"})]')
    assert names["outcome"] == "plan"
    assert re.findall(r"Not yet|Right", capsys.readouterr().out) == ["Not yet", "Right"]


@pytest.mark.usefixtures("notebook")
def test_the_lesson_on_writing_an_engine(capsys):
    take_lesson(8, "fill=1.0", "fill=0.0")["explorer"].close()
    fl.unregister("squares")
    verdicts = re.findall(r"forklab: (\w+)", capsys.readouterr().out)
    assert verdicts == ["verified", "wrong", "verified", "verified"]
