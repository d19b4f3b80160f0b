"""Generated source is kept on disk, and never outlives the code that wrote it."""

import importlib
import os
import time

import pytest
from toy_engines import linear, plugins, toys  # noqa: F401

import forklab as fl
from forklab import backends, cache
from forklab.engines import code, ranking

GEMM = "gemm.f16.96x64x128"
PINS = "WORK=w4x1+p1,TILE=wgmma/f1x8/k4,STAGE=d2/smem-tma,STORE=tma"


def compiled_afresh(graph, target="sm_90", pins=PINS):
    """As a new process would."""
    code.build_code.cache_clear()
    return fl.compile(graph, target, pins)


@pytest.fixture
def lowered(fresh_home, monkeypatch):
    """The programs that were turned into source."""
    programs, lower = [], backends.lower
    monkeypatch.setattr(backends, "lower", lambda each, target: programs.append(each) or lower(each, target))
    return programs


@pytest.mark.parametrize(("target", "pins"), [("sm_90", PINS), ("gfx942", ""), ("cpu", "")])
def test_a_kernel_is_lowered_once_and_still_shows_every_level(target, pins, lowered):
    first, again = (compiled_afresh(fl.workload(GEMM), target, pins) for _ in range(2))
    assert len(lowered) == 1
    assert again.kernels[0].source == first.kernels[0].source
    assert all(again.ir(level) == first.ir(level) for level in ("tile", "scheduled"))


def test_it_is_lowered_again_if_damaged_or_the_code_changes(lowered, fresh_home, monkeypatch):
    text = compiled_afresh(fl.workload(GEMM)).ir("source")
    (path,) = (fresh_home / "sources").iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    assert compiled_afresh(fl.workload(GEMM)).ir("source") == text and len(lowered) == 2
    monkeypatch.setattr(code, "revision", lambda kind: "edited")
    assert compiled_afresh(fl.workload(GEMM)).ir("source") == text and len(lowered) == 3


def test_what_differs_only_in_a_constant_a_stride_or_a_knob_has_its_own_source(fresh_home):
    x, turned = fl.tensor("x", (64, 64), "f32"), fl.tensor("x", (64, 64), "f32", strides=(1, 64))
    cases = [(x * 2.0, "t16x16"), (x * 3.0, "t16x16"), (turned * 2.0, "t16x16"), (x * 2.0, "t8x16")]
    sources = [compiled_afresh(fl.Graph(y), pins={"WORK": work}).kernels[0].source for y, work in cases]
    assert len(list((fresh_home / "sources").iterdir())) == len(cases)
    assert len({sources[0], sources[1], sources[3]}) == 3


@pytest.mark.usefixtures("toys")
def test_a_plugin_is_always_asked(fresh_home):
    assert compiled_afresh(linear(), "sm_80", None).kernels
    assert not (fresh_home / "sources").exists()


def test_a_revision_follows_headers_and_is_not_shared_after_an_edit_under_a_running_process(
    tmp_path, monkeypatch
):
    (tmp_path / "revised").mkdir()
    module, header = tmp_path / "revised/__init__.py", tmp_path / "revised/prelude.h"
    module.write_text("class Thing: ...")
    header.write_text("one")
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("revised").Thing

    def revision(header_changed):
        os.utime(module, (1, 1))
        os.utime(header, (1, header_changed))
        cache.revision.cache_clear()
        cache._stamps.cache_clear()
        return cache.revision(kind)

    assert revision(1) == revision(1) != revision(2)
    now = time.time()
    assert revision(now) != revision(now)


def test_a_narrower_processor_gets_its_own_ranking_and_source(fresh_home, monkeypatch):
    for bits in ("256", "128"):
        monkeypatch.setenv("FORKLAB_CPU_VECTOR_BITS", bits)
        ranking._remembered.cache_clear()
        compiled_afresh(fl.workload("softmax.f32.5x72"), "cpu", "WORK=t1,TILE=f1x24")
    assert [len(list((fresh_home / each).iterdir())) for each in ("rankings", "sources")] == [2, 2]
