"""Specs and data files, and whole reports run on the CPU."""

import json
import re
import shutil

import pytest

import forklab as fl
from forklab import lab
from forklab.cli import main
from forklab.report import runner
from forklab.report.perturb import perturb
from forklab.report.spec import read_spec

SPEC = """\
title = "Größe"
target = "cpu"
workloads = ["softmax.f32.4x64"]
peers = ["numpy"]
rounds = 2
row = [{ workload = "rmsnorm.f32.4x64", name = "pinned", pins = { WORK = "t2" } }]

[timing]
iters = 2
rotating = 0
"""


def write(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a spec and its report."""
    folder = tmp_path_factory.mktemp("report")
    fl.report(write(folder / "spec.toml", SPEC), folder / "out")
    return folder


@pytest.fixture
def folder(finished, tmp_path, monkeypatch):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def measured(monkeypatch):
    """The plans that are measured from now on. They are measured in this process, which saves a worker."""
    plans, measure = [], runner._measure

    def spy(plan, settings, meter):
        plans.append(plan)
        return measure(plan, settings, fl.measure.Meter(isolated=False))

    monkeypatch.setattr(runner, "_measure", spy)
    return plans


def test_a_report_holds_what_is_needed_to_repeat_it(finished):
    report = fl.report.load(finished / "out.json")
    outcome = report.row("pinned").outcome
    assert report.row("pinned").load_graph().key == fl.workload("rmsnorm.f32.4x64").key
    assert outcome.kernels[0].knobs["WORK"] == "t2" and "def " in outcome.kernels[0].source
    assert {"device", "compiler", "forklab", "numpy"} <= outcome.environment.keys()
    for contender in (outcome.ours, *outcome.peers):
        assert [(len(each.samples), each.seed, each.timing.iters) for each in contender.rounds] == [
            (1, 0, 2)
        ] * 2
    assert "Größe" in (finished / "out.html").read_text(encoding="utf-8")
    assert len((finished / "out.csv").read_text().splitlines()) == 3


def test_an_interrupted_report_resumes(folder, measured):
    def interrupt(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fl.report("spec.toml", "new", progress=interrupt)
    first = fl.report.load("new.json").rows[0].outcome
    whole = fl.report("spec.toml", "new")
    assert [plan.graph.name for plan in measured] == ["softmax.f32.4x64", "rmsnorm.f32.4x64"]
    assert whole.rows[0].outcome == first and whole.rows[1].median_us


def test_resuming_measures_a_changed_kernel_again(folder, measured):
    data = fl.report.load("out.json")
    data.rows[0].outcome.kernels[0].source += "# as an older forklab wrote it"
    data.save(folder / "out.json")
    fl.report("spec.toml", "out")
    assert [plan.graph.name for plan in measured] == ["softmax.f32.4x64"]


def test_results_are_replaced_only_when_asked(folder, measured):
    before = (folder / "out.json").read_bytes()
    with pytest.raises(fl.ReportError, match=r"other settings \(rounds\)"):
        fl.report("spec.toml", "out", rounds=1)
    with pytest.raises(fl.ReportError, match="cannot replace"):
        fl.report.rerun("out.json", "out", restart=True)
    assert (folder / "out.json").read_bytes() == before
    assert fl.report("spec.toml", "out", rounds=1, restart=True).settings.rounds == 1


def test_two_runs_cannot_share_a_data_file(folder, measured):
    with pytest.raises(fl.ReportError, match="another run is writing"):
        fl.report("spec.toml", "new", progress=lambda line: fl.report("spec.toml", "new"))


def test_parts_merge_into_the_whole(folder, measured, capsys):
    for part in ("1/2", "2/2"):
        assert main(["report", "spec.toml", "--part", part]) == 0
        assert "rows timed: 1 of 2" in capsys.readouterr().out
    assert main(["report", "--merge", "spec-1of2.json", "spec-2of2.json", "-o", "whole"]) == 0
    assert "rows timed: 2 of 2" in capsys.readouterr().out
    assert len(measured) == 2


def test_a_rerun_needs_only_the_data_and_never_runs_its_source(folder, measured, monkeypatch):
    (folder / "spec.toml").unlink()
    data = fl.report.load("out.json")
    data.rows[1].outcome.kernels[0].source = "open('ran', 'w')"
    data.rows[1].outcome.environment["numpy"] = "0.1"
    data.save(folder / "out.json")
    monkeypatch.setenv("FORKLAB_KNOBS", "WORK=t4")
    monkeypatch.setenv("MKL_NUM_THREADS", "37")
    comparison = fl.report.rerun("out.json")
    assert any(each.startswith("MKL_NUM_THREADS") and each.endswith("37") for each in comparison.environment)
    assert [plan.pins for plan in measured] == [row.outcome.pins for row in data.rows]
    assert [row.notes for row in comparison.rows] == [[], ["source differs"]]
    assert any(each.startswith("numpy: 0.1 -> ") for each in comparison.environment)
    assert not (folder / "ran").exists()
    fl.report.rerun("out.json", only=["pinned"])
    assert len(measured) == 3 and (folder / "out-rerun2.html").exists()


def test_a_bad_row_costs_only_itself(folder, measured, capsys):
    write(folder / "bad.toml", SPEC.replace('WORK = "t2"', 'STAGE = "d4/smem-tma"'))
    assert main(["report", "bad.toml"]) == 1
    rows = fl.report.load("bad.json").rows
    assert rows[0].median_us and rows[1].median_us is None and "smem-tma" in rows[1].status


def test_plans_become_rows_with_their_knobs(folder, measured):
    plan = fl.compile(fl.workload("rmsnorm.f32.4x64"), "cpu", {"WORK": "t2"})
    names = [fl.report.add_to_spec("mine.toml", plan, 'a "b"\n\U0001f600') for _ in range(2)]
    rows = read_spec("mine.toml").rows
    assert [row.name for row in rows] == names and len(set(names)) == 2
    assert fl.compile(rows[1].load_graph(), "cpu", rows[1].pins).pins == plan.pins
    report = fl.report([plan, "softmax.f32.4x64"], "direct", peers=[], rounds=1, timing=fl.Timing(iters=1))
    assert report.rows[0].outcome.pins == plan.pins and report.rows[1].median_us


def test_a_spec_that_cannot_take_a_row_is_left_as_it_was(folder):
    before = sorted(folder.iterdir())
    with pytest.raises(fl.ReportError, match=r"write its rows as \[\[row\]\]"):
        fl.report.add_to_spec("spec.toml", fl.compile(fl.workload("softmax.f32.4x64"), "cpu"))
    assert (folder / "spec.toml").read_text(encoding="utf-8") == SPEC and sorted(folder.iterdir()) == before


def test_settings_from_python_are_read_as_a_specs_are(folder, measured):
    timing = {"iters": 2, "rotating": 0}
    fl.report("spec.toml", "out", peers=("numpy",), timing=timing, target=fl.target("cpu"))
    assert not measured
    cases = {
        "peers must be a list": {"peers": "numpy"},
        "rounds must be a whole number": {"rounds": 2.0},
        "did you mean rounds": {"round": 2},
    }
    for message, settings in cases.items():
        with pytest.raises(fl.ReportError, match=message):
            fl.report("spec.toml", "new", **settings)


def test_an_undecided_pin_leaves_the_data_file_readable(folder, measured):
    fl.report("spec.toml", "out", pins={"STAGE": None})
    assert fl.report.load("out.json").rows[0].pins == {}


def test_nothing_to_merge_or_to_rerun_is_said_plainly(folder):
    for parts in ([], "out.json"):
        with pytest.raises(fl.ReportError, match="list of data files"):
            fl.report.merge(parts, "whole")
    data = fl.report.load("out.json")
    data.rows[1].outcome = None
    data.save(folder / "out.json")
    with pytest.raises(fl.ReportError, match="out.json has run none"):
        fl.report.rerun("out.json", only=["pinned"])


def test_a_spec_reads_the_same_as_windows_saves_it(tmp_path):
    plain = read_spec(write(tmp_path / "a.toml", SPEC))
    assert read_spec(write(tmp_path / "a.toml", "\ufeff" + SPEC.replace("\n", "\r\n"))) == plain


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least one row"),
        ("workloads = [", "cannot read"),
        ('workload = ["gemm.8x8x8"]', "did you mean workloads"),
        ('workloads = "gemm.8x8x8"', "workloads must be a list"),
        ('workloads = ["gemm.8x8"]', "its form is"),
        ('workloads = ["gemm.8x8x8", "gemm.8x8x8"]', "two rows are named"),
        ("version = 2\nnew = 1", "version is 2"),
        ("rounds = 0", "rounds must be"),
        ("rounds = true", "rounds must be a whole number"),
        ("tune_seconds = inf", "tune_seconds must be a number"),
        ('peers = ["cublas"]', "unknown peer"),
        ("timing.measure_time = -1", "measure_time"),
        ("floor.sm90 = {matrix_tflops = 1, plain_tflops = 1, terabytes_per_second = 1}", "target 'sm90'"),
        ("[[row]]\nname = 'a'", "either a workload or a graph"),
        ("[[row]]\ngraph = 'absent.json'", "absent.json"),
        ("[[row]]\nworkload = 'gemm.8x8x8'\nversus = 'b'", "no row"),
        ("a = " + "[" * 5000, "cannot read"),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_spec_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(fl.ReportError, match=message):
        read_spec(write(tmp_path / "a.toml", text))


def test_a_damaged_data_file_is_refused_with_its_cause(folder):
    text = (folder / "out.json").read_text()
    data = json.loads(text)
    data["rows"][0]["outcome"]["ours"]["rounds"][1]["samples"] = ["fast"]
    cases = {
        text[:100]: "cannot read",
        json.dumps(data): r"rows\[1\].outcome.ours.rounds\[2\].samples\[1\] must be a number",
        json.dumps(data | {"version": 2}): "version is 2",
        "[]": "must be a table",
    }
    for content, message in cases.items():
        with pytest.raises(fl.ReportError, match=message):
            fl.report.load(write(folder / "damaged.json", content))


def test_the_shipped_specs_read():
    sizes = {path.stem: len(read_spec(path).rows) for path in lab.shipped_folder().glob("reports/*.toml")}
    assert sizes == {
        "suite": 32,
        "perturbed": 32,
        "models": 30,
        "unseen": 26,
        "qwen3": 2,
        "quantised": 10,
        "cpu": 12,
    }


def test_the_floor_is_by_the_specs_rates():
    report = read_spec(lab.shipped_folder() / "reports/suite.toml")
    floors = {
        "gemm.4096x4096x4096": 173.6,
        "gemm.1x14336x4096": 38.5,
        "gemm.f32.2048x2048x2048": 288.1,
        "conv_bias_relu.n32c96hw56k96r7d1g96": 17.5,
    }
    for name, expected in floors.items():
        assert runner._floor_us(fl.workload(name), fl.target("sm_90"), report) == pytest.approx(
            expected, abs=0.1
        )


@pytest.mark.parametrize("seed", range(3))
def test_a_perturbed_workload_is_new_and_of_the_same_kind(seed):
    for name in (*fl.suite(), "gemm.f8e4m3.64x64x64", "gemm.u4.4x512x512.g16"):
        other = perturb(name, seed)
        assert other != name and other == perturb(name, seed) != perturb(name, seed + 10)
        assert re.sub(r"\d+", "", other) == re.sub(r"\d+", "", name)
        before, after = fl.workload(name), fl.workload(other)
        assert 0.2 < after.bytes / before.bytes < 5
        for old, new in zip(before.inputs, after.inputs, strict=True):
            assert (old.dtype, [size == 1 for size in old.shape]) == (
                new.dtype,
                [size == 1 for size in new.shape],
            )
