"""The lessons run, their exercises tell right from wrong, and nothing unrecorded gets a time."""

import lzma
import re
import statistics
from dataclasses import replace

import nbclient
import nbformat
import pytest
from nbconvert import HTMLExporter

import forklab as fl
from forklab.lab import shipped_folder
from forklab.report import recordings
from forklab_notebooks import course
from forklab_notebooks.course import only
from forklab_notebooks.exercises import EXERCISES

LESSONS = sorted(shipped_folder().glob("[0-6]-*.ipynb"))
ELSEWHERE = "gfx1201"  # a target with no device here

# A right answer, then wrong ones.
ANSWERS = {
    "split norm": ("FUSE=''", "FUSE=norm", "NONSENSE=1", 3),
    "block tile": (only("WORK=w1x4,TILE=f4x8"), only("WORK=w2x2,TILE=f2x8"), only("WORK=t8x16,TILE=f8x16")),
    "reuse": (64, 32, "many"),
    "deepest ring": (7, 6, 8),
    "second wave": (1025, 1024, 1026),
    "fused bytes": (2 * 1024 * 1024, 1024 * 1024),
    "one launch": ("REDUCE=g8c", "REDUCE=g8k", "REDUCE=g8a", "REDUCE=''", {}),
    "robust": (statistics.median, statistics.mean, min, lambda samples: 100),
    "warm settings": (
        fl.Timing(iters=1000, rotating=0),
        fl.Timing(iters=10, rotating=0),
        fl.Timing(iters=1000),
    ),
    "score bytes": (16 * 2048 * 2048 * 2, 8 * 2048 * 2048 * 2),
    "fill the chip": ("REDUCE=g16k", "REDUCE=g4k"),
}


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_runs_and_its_export_shows_everything_offline(lesson, tmp_path):
    book = nbformat.read(lesson, 4)
    source = "".join(cell.source for cell in book.cells)
    assert "**Predict.**" in source and set(re.findall(r'course\.check\("(.*?)"', source)) & set(EXERCISES)
    assert all((lesson.parent / link).exists() for link in re.findall(r"\]\((.*?\.ipynb)\)", source))
    nbclient.execute(book, cwd=tmp_path)

    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert not [each.text for each in outputs if each.get("name") == "stderr" and "Traceback" in each.text]
    plain = "".join(each.get("data", {}).get("text/plain", "") for each in outputs)
    assert ": illegal" not in plain and ": not recorded" not in plain
    page = re.sub(r"<script.*?</script>", "", HTMLExporter().from_notebook_node(book)[0], flags=re.DOTALL)
    assert page.count('role="tree"') == len(re.findall(r"\bExplorer\(", source))


@pytest.mark.parametrize("name", ANSWERS)
def test_an_exercise_passes_only_a_right_answer(name):
    right, *wrong = ANSWERS[name]
    assert course.check(name, right).passed, course.check(name, right)
    assert [course.check(name, each).passed for each in (None, *wrong)] == [None] + [False] * len(wrong)


def test_a_pin_may_name_its_kernel():
    assert course.check("one launch", "k_linear:REDUCE=g8c").passed


def test_an_illegal_leaf_has_no_opcodes():
    assert "Illegal. " in repr(course.opcodes("gemm.64x64x64", {"bad": "STAGE=nonsense"}, ["LDG"]))


def test_the_report_exercise(tmp_path):
    graph = fl.workload("gemm.f32.16x16x16")
    plans = [fl.compile(graph, "cpu", only(f"WORK=t4x1,TILE=f{rows}x16")) for rows in (1, 2)]
    report = fl.report(plans, tmp_path / "two", peers=[], milliseconds=1, rounds=1)
    assert course.check("two leaves", report).passed
    assert course.check("two leaves", report.narrowed(report.rows[:1])).passed is False
    assert {*ANSWERS, "two leaves"} == set(EXERCISES)


def test_predictions():
    cases = [(2, 2.5), (1, 2.5), ("a", "a"), ("a", 2.5), (None, 2.5), (2, None)]
    assert [course.judge(*case).passed for case in cases] == [True, False, True, False, None, None]


def test_a_race_replays_only_what_was_recorded(tmp_path, monkeypatch):
    graph = fl.workload("gemm.f16.64x64x64")
    plan = fl.compile(graph, ELSEWHERE, "WORK=w2x2")
    measured = fl.Measurement(
        "", "stable", samples=(8.0,), pins=plan.pins, device="A Card", timing=course.TIMING
    )
    recorder = recordings.Recordings()
    before_pdl = {key: value for key, value in plan.pins.items() if not key.endswith(":PDL")}
    recorder.add(graph, plan.target, [("WORK=w2x2", plan, replace(measured, pins=before_pdl))])
    recorder.save(tmp_path / "recorded")
    monkeypatch.setattr(recordings, "shipped", lambda: recordings.Recordings.load(tmp_path / "recorded"))

    leaves = {
        "asked": "WORK=w2x2",
        "spelled out": plan.pins,
        "other": "WORK=w4x1",
        "STAGE=d2/smem-tma": "STAGE=d2/smem-tma",
    }
    race = course.race(graph.name, leaves, target=ELSEWHERE)
    assert [each.status for each in race.results.values()] == [
        "stable",
        "stable",
        "not recorded",
        "illegal",
        "not recorded",
    ]
    assert "Recorded on A Card" in race._repr_html_() and race.speedup("asked", over="other") is None
    assert course.race(graph.name, leaves, target=ELSEWHERE, timing=fl.Timing()).fastest is None


@pytest.mark.parametrize("content", [b"", b"not xz", lzma.compress(b"[]"), lzma.compress(b'{"version": 2}')])
def test_a_damaged_recording_is_a_named_error(content, tmp_path):
    (tmp_path / "recorded").write_bytes(content)
    with pytest.raises(fl.ReportError, match="cannot read the recordings"):
        recordings.Recordings.load(tmp_path / "recorded")
