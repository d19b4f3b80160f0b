"""The Explorer from Python: its session, and its panels as they answer what a browser would send."""

import gc
import html
import json
import re
import runpy
import shlex
import threading
import weakref
from dataclasses import replace

import numpy as np
import psutil
import pytest
from faulty_engine import BODY, Doubler, doubling
from ipywidgets.widgets import widget as widget_registry

import forklab as fl
from forklab.cli import main
from forklab.report import recordings
from forklab.report.displays import rough
from forklab.report.spec import read_spec
from forklab_widgets import Code, Explorer, ForkTree, Kernels, Leaves, Session, Sweeps
from forklab_widgets.experiments import dimensions
from forklab_widgets.explorer import TABS
from forklab_widgets.tree import MOST_ROWS

SHORT = fl.Timing(warmup_time=0, sample_time=0.2, measure_time=1, max_measure_time=2, min_iters=3)
GEMM = "gemm.f16.512x512x512"
ELSEWHERE = "gfx1201"  # a target with no device here and no recording


def text_of(panel):
    return html.unescape(re.sub(r"<[^>]*>", "", str(panel.content())))


@pytest.fixture
def engines():
    names = []
    yield lambda engine: names.append(fl.register(engine).name)
    for name in names:
        fl.unregister(name)


class Wide(Doubler):
    """Exactly `width ** depth` leaves, and a count of how many nodes were looked at."""

    name, checks = "wide", 0

    def __init__(self, width, depth):
        self.knobs = tuple(fl.Knob(f"wide.k{level}", 0, minimum=0) for level in range(depth))
        self.offered = range(width)

    def forks(self, region, target):
        return [knob.name for knob in self.knobs]

    def check(self, region, target, chosen):
        self.checks += 1


@pytest.mark.parametrize(("width", "depth"), [(10, 5), (317, 2)])
def test_a_hundred_thousand_leaves_open_with_little_work_and_a_bounded_message(engines, width, depth):
    engine = Wide(width, depth)
    engines(engine)
    tree = ForkTree(doubling(), "cpu", {"ENGINE": "wide"})
    assert len(tree.content()) < 30_000
    assert engine.checks < 500
    for row in tree.session.view.top.children():
        row.is_open = True
    tree.act("last")
    drawn = tree.content()
    assert drawn.count("treeitem") <= MOST_ROWS
    assert f'id="{tree.session.selection.row.name}"' in drawn
    tree.close()


def test_more_shows_the_next_page_of_a_wide_fork(engines):
    engines(Wide(100, 1))
    tree = ForkTree(doubling(), "gfx1201", {"ENGINE": "wide"})
    assert "60 more" in text_of(tree) and "wide.k0=40" not in text_of(tree)
    tree.act("click", next(row.name for row, _ in tree.session.view.top.visible() if row.kind == "more"))
    assert "20 more" in text_of(tree) and tree.session.node.label == "wide.k0=40"
    tree.close()


def test_the_tree_marks_structure_and_gives_the_reason_for_an_illegal_option():
    tree = ForkTree("rmsnorm_linear.32x512x256", "sm_89")
    assert "FUSE=norm structural" in text_of(tree)
    illegal = next(row for row, _ in tree.session.view.top.visible() if row.kind == "illegal")
    tree.act("click", illegal.name)
    assert illegal.members[0].reason in text_of(tree)
    tree.close()


def test_every_illegal_option_is_listed(engines):
    class Fussy(Wide):
        def check(self, region, target, chosen):
            if chosen.get("wide.k0", 0) > 0:
                raise fl.ScheduleError(f"{chosen['wide.k0']} is too many")

    engines(Fussy(50, 2))
    tree = ForkTree(doubling(), ELSEWHERE, {"ENGINE": "wide"})
    tree.session.view.top.children()[-1].is_open = True
    assert "49 illegal" in text_of(tree) and "49 is too many" in text_of(tree)
    tree.close()


def test_an_open_branch_counts_as_many_leaves_as_its_rows():
    tree = ForkTree(GEMM, "sm_90")
    rows = [row for row, _ in tree.session.view.top.visible() if row.is_legal]
    for row in rows:
        row.count_leaves()
    for row in (each for each in rows if each.is_open):
        assert row.leaf_count == sum(each.leaf_count for each in row.children() if each.is_legal)
    assert rows[0].leaf_count != rows[0].estimate
    assert f"all leaves0 / ~{rough(rows[0].leaf_count)}" in text_of(tree)
    tree.close()


def test_a_tree_that_is_too_deep_for_recursion():
    y = fl.tensor("x", (16, 16), "f16")
    for layer in range(1, 120):
        y = fl.linear(y, fl.tensor(f"w{layer}", (16 + 8 * layer, y.shape[1]), "f16"))
    tree = ForkTree(Session(fl.Graph(y), ELSEWHERE))
    row = tree.session.view.top.reveal(tree.session.node.random_leaf().pins)
    assert row.depth > 500
    assert tree.session.select(row).measurement is None and f'id="{row.name}"' in tree.content()
    tree.close()


def test_the_keys_walk_to_a_leaf_and_pin_its_path():
    tree = ForkTree(GEMM, "sm_89")
    for _ in range(30):
        tree.act("open")
    leaf = tree.session.plan.pins
    assert tree.session.is_leaf
    tree.act("pin")
    assert tree.session.view.top.node.is_leaf and tree.session.plan.pins == leaf
    tree.act("undo")
    assert tree.session.pins == {}
    tree.close()


def test_pin_boxes_prune_the_tree_take_values_off_the_list_and_undo():
    explorer = Explorer(GEMM, "sm_89")
    boxes = explorer.pin_bar.boxes
    boxes["WORK"].value = "w3x1"
    boxes["RASTER"].value = "''"
    assert explorer.pins == {"WORK": "w3x1", "RASTER": ""}
    assert explorer.plan.knobs["WORK"] == "w3x1" and "WORK=w2x2" not in text_of(explorer.tree)

    boxes["STAGE"].value = "d4/smem-tma"
    assert "STAGE" not in explorer.pins
    assert explorer.status.is_error and "Nearest legal values" in explorer.status.text

    boxes["STAGE"].value = "k_linear:STAGE=d2/smem"
    assert boxes["k_linear:STAGE"].value == "d2/smem" and boxes["STAGE"].value == ""
    explorer.pin_bar.undo.click()
    explorer.pin_bar.undo.click()
    assert explorer.pins == {"WORK": "w3x1"} and boxes["RASTER"].value == ""
    explorer.close()


@pytest.mark.parametrize(
    ("pins", "count"),
    [
        ("", 3),
        ("STAGE=d2/smem", 1),  # it binds both kernels
        ("k_linear_1:STAGE=d2/smem", 2),
        ("STAGE=d1/smem,k_linear_1:STAGE=d2/smem,k_linear_2:STAGE=d3/smem-async", 1),  # named pins win
        ("k_linear_1:FUSE=norm/gate", 2),
        ("APPROXIMATE=on", 1),
        ("global.deterministic=1", 0),
    ],
)
def test_only_leaves_that_keep_the_pins_are_shown(pins, count):
    session = Session("swiglu_block.32x256x512", "sm_89")
    fused = "k_linear_1:FUSE=norm/gate,STAGE=d2/smem"
    leaves = [fused, f"{fused},k_linear_2:STAGE=d3/smem-async", "FUSE='',STAGE=d1/smem", "APPROXIMATE=on"]
    plans = [fl.compile(session.graph, "sm_89", each) for each in leaves]
    measured = [fl.Measurement("forklab", "stable", samples=(1.0,), pins=each.pins) for each in plans]
    session.results.show(session.graph, session.target, measured)
    assert len(session.pin(pins).measurements) == count


def test_a_pin_from_the_environment_shows_in_its_box(monkeypatch):
    monkeypatch.setenv("FORKLAB_STAGE", "d2/smem")
    explorer = Explorer(GEMM, "sm_89")
    assert explorer.pin_bar.boxes["STAGE"].placeholder == "d2/smem from FORKLAB_STAGE"
    explorer.close()


def test_switching_says_when_it_must_drop_the_pins():
    explorer = Explorer(GEMM, "sm_90", "STAGE=d4/smem-tma")
    explorer.toolbar.target.value = "sm_89"
    assert (explorer.target.name, explorer.pins) == ("sm_89", {}) and "cleared" in explorer.status.text
    explorer.toolbar.workload.value = "gemm.nonsense"
    assert explorer.graph.name == GEMM and explorer.status.is_error
    explorer.undo()
    assert (explorer.toolbar.target.value, explorer.pins) == ("sm_90", {"STAGE": "d4/smem-tma"})
    explorer.pins = ""
    explorer.target = "sm_80"
    assert explorer.toolbar.target.value == "sm_80"
    explorer.close()


@pytest.mark.parametrize("arguments", [(3,), ("gemm",), (GEMM, "sm_1"), (GEMM, "sm_89", ["WORK"])])
def test_bad_arguments_are_named_errors(arguments):
    with pytest.raises(fl.ForklabError):
        Explorer(*arguments)


def test_bad_arguments_of_a_session_are_named_errors():
    with pytest.raises(fl.MeasureError, match="must be a Timing"):
        Session(GEMM, "cpu", timing=3)
    session = Session("gemm.f32.8x8x8", "cpu", peers="numpy")
    assert session.results.peers_to_time(session.graph, session.target) == ["numpy"]
    with pytest.raises(fl.MeasureError, match="above 0"):
        session.measure(-1)
    with pytest.raises(fl.MeasureError, match="from 1 to 200"):
        session.sweep("M", np.arange(300))
    with pytest.raises(fl.PinError, match="is a baseline"):
        session.select(fl.Measurement("numpy", "stable", is_peer=True))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gemm.float16.8x64x32", {"M": "8", "N": "64", "K": "32"}),
        ("gemm.u4.8x64x128.g32", {"M": "8", "N": "64", "K": "128", "G": "32"}),
        ("qwen3_layer.t4c8", {"T": "4", "C": "8"}),
    ],
)
def test_a_sweep_finds_the_sizes_in_a_name(name, sizes):
    assert {letter: match[0] for letter, match in dimensions(fl.workload(name)).items()} == sizes


@pytest.mark.parametrize("subject", [GEMM, "rmsnorm_linear.8x64x64", "a graph with no workload name"])
def test_each_copied_text_gives_the_same_plan(subject, tmp_path, monkeypatch, capsys):
    if " " in subject:
        subject = fl.Graph(fl.softmax(fl.tensor("it's $x", (8, 64), "f32")), name="'; rm -rf")
    session = Session(subject, "sm_89")
    session.select(next(list(session.node.partitions())[-1].leaves()).pins)
    texts, wanted = session.snippets(), session.plan

    (tmp_path / "copied.py").write_text(texts["python"])
    assert runpy.run_path(tmp_path / "copied.py")["plan"].pins == wanted.pins
    _, _, *arguments, _ = shlex.split(texts["command"])
    assert main(["compile", *arguments, "--ir", "source"]) == 0
    assert wanted.ir("source") in capsys.readouterr().out
    assert texts["profiler"].startswith("ncu ") and texts["profiler"].endswith("--in-process")
    monkeypatch.setenv(*shlex.split(texts["environment"])[1].split("=", 1))
    assert fl.compile(session.graph, "sm_89").pins == wanted.pins


def test_the_code_falls_back_to_tile_ir_where_there_is_no_scheduled_level():
    code = Code("gemm.f32.64x64x64", "sm_89")
    code.act("level", "scheduled")
    code.session.switch(target="cpu")
    assert 'aria-pressed="true">Tile IR' in code.content()
    code.close()


def test_a_diff_shows_the_changed_knob_and_lines():
    code = Code(GEMM, "sm_89", "WORK=w2x2,TILE=f2x8,STAGE=d2/smem-async,REDUCE=")
    code.act("diff")
    code.session.pin(STAGE="d3/smem-async")
    removed, added = ("".join(re.findall(f"<{kind} .*?</{kind}>", code.content())) for kind in ("del", "ins"))
    assert "STAGE=d2/smem-async" in removed and "stage" in removed
    assert "STAGE=d3/smem-async" in added and "d2" not in added
    code.close()


@pytest.mark.parametrize(
    "name",
    [
        "attention.b1h2kv2q64k64d64.causal",
        "conv_bias_relu.n1c16hw8k16r3d1g16",
        "swiglu_block.4x64x128",
        "softmax.4x1000",
    ],
)
def test_every_tab_draws_each_family(name):
    explorer = Explorer(name, "sm_89")
    for tab in TABS:
        explorer.tabs.value = tab
        explorer.settle()
        assert explorer.panel.html and "fl-bad" not in explorer.panel.html, tab
    explorer.close()


def test_names_stay_text():
    name = "<img src=x onerror=alert(1)> $a_$"
    graph = fl.Graph(fl.relu(fl.tensor(name, (64,), "f32")), name=name)
    explorer = Explorer(graph, ELSEWHERE)
    pages = [graph._repr_html_(), explorer.plan._repr_html_(), explorer.node._repr_html_()]
    for tab in TABS:
        explorer.tabs.value = tab
        pages.append(explorer._repr_mimebundle_()["text/html"])
    assert not any("<img src=x" in page for page in pages)
    assert html.escape(name) in pages[0] and html.escape(name) in pages[-1]
    explorer.close()


def test_with_no_device_a_leaf_is_recorded_or_says_that_it_is_not(tmp_path, monkeypatch):
    graph = fl.workload(GEMM)
    plan = fl.compile(graph, ELSEWHERE, "WORK=w2x2")
    measured = fl.Measurement("", "stable", samples=(7.0, 8.0, 9.0), batch=1, pins=plan.pins, device="A Card")
    recorder = recordings.Recordings()
    recorder.add(graph, plan.target, [("", plan, measured)])
    recorder.save(tmp_path / "recorded")
    loaded = recordings.Recordings.load(tmp_path / "recorded")
    monkeypatch.setattr(recordings, "shipped", lambda: loaded)

    explorer = Explorer(graph, ELSEWHERE)
    assert "8.00 µs" in text_of(explorer.tree) and "Recorded on A Card" in text_of(explorer.panel)
    assert "has changed" not in text_of(explorer.panel)
    loaded.takes[0] = replace(loaded.takes[0], source="other")
    assert "has changed" in text_of(explorer.panel)
    explorer.select("WORK=w4x1")
    assert explorer.measurement is None and "not recorded" in text_of(explorer.panel)
    with pytest.raises(fl.DeviceError):
        explorer.measure()
    with pytest.raises(fl.MeasureError):
        explorer.select(plan).save_golden()
    explorer.close()


def test_a_click_measures_and_the_result_outlives_the_session(fresh_home, tmp_path):
    explorer = Explorer("rmsnorm_linear.f32.8x32x32", "cpu", "FUSE=''", peers=["numpy"], timing=SHORT)
    leaf = explorer.view.top.reveal(explorer.plan.pins)
    explorer.tree.content()
    explorer.tree.act("click", leaf.name)
    explorer.settle()
    measured = explorer.measurement
    assert measured.samples and [each.name for each in explorer.baselines] == ["numpy"]
    assert "the speed of numpy" in explorer.panel.html and "Samples over time" in explorer.panel.html

    kernels = Kernels(explorer)
    assert sum(map(int, re.findall(r"(\d+)%", text_of(kernels)))) == pytest.approx(100, abs=1)
    assert json.loads(explorer.save_golden(tmp_path / "golden.json").read_text())
    explorer.add_to_report(tmp_path / "report.toml")
    assert read_spec(tmp_path / "report.toml").rows[0].pins == measured.pins

    sweeps = Sweeps(explorer)
    sweeps.act("along", "M")
    sweeps.act("sweep", "8, many")
    explorer.wait()
    assert [bool(each.samples) for each in explorer.swept.ours] == [True, False]
    assert explorer.swept.baselines[0].name == "numpy" and "failed" in text_of(sweeps)
    explorer.sweep("N", [24, 40]).wait()
    assert 'value="24, 40" data-key="steps:N"' in sweeps.draw()

    kernels.act("open", "k_norm")
    assert [each.op for each in explorer.graph.outputs] == ["norm"] and explorer.measurement.samples
    for each in (kernels, sweeps, explorer):
        each.close()

    later = Session("rmsnorm_linear.f32.8x32x32", "cpu")
    assert later.measurement.pins == measured.pins and not later.results.is_stale(later.plan)
    assert later.pin(FUSE="norm").measurements == []


def test_stop_ends_a_hung_sweep_and_keeps_what_was_measured(engines, fresh_home):
    engines(Doubler("plain", "half", "hang"))
    explorer = Explorer(doubling(), "cpu", {"ENGINE": "doubler"}, peers=[], timing=SHORT)
    hanging = threading.Event()
    explorer.session.observe(lambda change: "hang" in change["new"].text and hanging.set(), "status")
    explorer.sweep(BODY.name, ["half", "plain", "hang", "plain"])
    assert hanging.wait(120)
    with pytest.raises(fl.MeasureError, match="still running"):
        explorer.wait(1)
    with pytest.raises(fl.MeasureError, match="a job is running"):
        explorer.measure()
    explorer.toolbar.stop.act("stop")
    explorer.wait(20)  # sooner than the meter would give up by itself

    assert "Stopped" in explorer.status.text and len(explorer.swept.ours) == 2
    assert [each.ok for each in explorer.measurements] == [True, False]
    table = Leaves(explorer)
    assert text_of(table).index("plain") < text_of(table).index("half") and "wrong" in text_of(table)
    table.act("sort", f"{explorer.plan.kernels[0].piece.name}:{BODY.name}")
    assert text_of(table).index("plain") > text_of(table).index("half")
    table.close()
    explorer.close()


def test_closing_frees_the_widgets_the_figures_and_the_worker(engines, fresh_home):
    def figures():
        return sum(type(each).__name__ == "Chart" for each in gc.get_objects())

    engines(Doubler("plain"))
    gc.collect()
    widgets, charts, children = set(widget_registry._instances), figures(), set(psutil.Process().children())
    explorer = Explorer(doubling(), "cpu", {"ENGINE": "doubler"}, peers=[], timing=SHORT)
    explorer.measure()
    for tab in TABS:
        explorer.tabs.value = tab
        explorer.settle()
    assert set(psutil.Process().children()) > children
    references = [weakref.ref(each) for each in (explorer, explorer.session, explorer.tree, explorer.panel)]
    explorer.close()
    del explorer
    for thread in threading.enumerate():
        if thread.name.startswith("forklab "):
            thread.join(30)
    gc.collect()
    assert [each() for each in references] == [None] * 4
    assert set(widget_registry._instances) == widgets and figures() <= charts
    assert set(psutil.Process().children()) <= children


def test_measuring_a_branch_and_tuning_fill_the_tree(fresh_home):
    session = Session("gemm.f32.24x32x16", "cpu", peers=[], timing=SHORT)
    session.tune(0.5).wait()
    assert session.status.text.startswith("Tuned") and session.measurements
    branch, total = session.view.top.children()[1], len(session.measurements)
    below = len(branch.among(session.measurements))
    session.select(branch).measure(2).wait()
    assert (len(branch.among(session.measurements)), len(session.measurements)) == (below + 2, total + 2)
    session.close()
