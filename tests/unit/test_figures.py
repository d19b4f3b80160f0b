"""The figures, the model of a kernel's bounds, and the picture's account of who computes what."""

import base64
import re

import numpy as np
import pytest

import forklab as fl
from forklab.backends.code import Binary, Launch
from forklab.report import displays, figures
from forklab.report.bounds import Bound, Occupancy
from forklab.report.markup import MOST_LINES, difference, listing
from forklab.report.placement import ownership, visits
from forklab_notebooks.course import only

H100 = fl.target("sm_90")


def timed(samples, name="forklab", is_peer=False, **knobs):
    pins = {f"k:{key}": value for key, value in knobs.items()}
    return fl.Measurement(name, "converged", samples=tuple(samples), batch=1, pins=pins, is_peer=is_peer)


def words(chart):
    return re.findall(r"<text[^>]*>([^<]*)</text>", chart.svg())


def program(name, pins, target="sm_90"):
    return fl.compile(fl.workload(name), target, only(pins)).kernels[0].program


def test_distributions_name_a_failure_and_give_it_no_time():
    wrong = fl.Measurement(
        "forklab", "wrong", "3 elements are wrong", pins={"k:STAGE": "d3/smem", "k:WORK": "t1"}
    )
    rows = [timed([9, 10, 11, 10, 500], STAGE="d2/smem", WORK="t1"), timed([2000], "$a_$ <b>", True), wrong]
    shown = words(figures.distributions(rows))
    assert {
        "d2/smem",
        "10.0 µs",
        "$a_$ &lt;b&gt; (baseline)",
        "2.00 ms",
        "d3/smem",
        "wrong",
        wrong.reason,
    } <= set(shown)


@pytest.mark.parametrize("rows", [[], [timed([5.0])], [timed([5.0] * 9)], [fl.Measurement("x", "failed")]])
def test_figures_draw_with_next_to_no_data(rows):
    charts = [figures.distributions(rows), figures.knob_effects(rows), *map(figures.history, rows)]
    charts += [figures.roofline(fl.workload(name), H100, rows) for name in ("gemm.8x8x8", "softmax.0x8")]
    charts += [
        figures.lines(range(len(rows)), {"ours": [each.median_us for each in rows]}),
        figures.ratios({}),
    ]
    for chart in charts:
        assert base64.b64decode(re.search('base64,([^"]*)', chart.html())[1]).rstrip().endswith(b"</svg>")


def test_the_knob_that_matters_most_comes_first():
    rows = [
        timed([10 * work + stage], STAGE=f"d{stage}", WORK=f"t{work}") for stage in (1, 2) for work in (1, 5)
    ]
    assert figures.knob_effects(rows).description.endswith("k:WORK, k:STAGE")


@pytest.mark.parametrize(
    ("value", "text"), [(2.345, "2.35 µs"), (99.96, "100 µs"), (999.7, "1.00 ms"), (2.5e6, "2.50 s")]
)
def test_durations(value, text):
    assert figures.duration(value) == text


@pytest.mark.parametrize(
    ("name", "limit"),
    [("gemm.4096x4096x4096", "arithmetic"), ("gemm.1x14336x4096", "memory"), ("gemm.16x16x16", "launch")],
)
def test_the_sentence_names_the_bound_and_the_distance_from_it(name, limit):
    graph = fl.workload(name)
    floor = Bound.of(graph, H100).floor_us
    text = displays.verdict(graph, H100, timed([2 * floor]), [timed([3 * floor], "eager", True)])
    assert f"Bound by {limit}" in text and "2.00x the floor" in text and "1.50x the speed of eager" in text


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "blocks", "limit"),
    [(256, 24, 0, 8, "threads"), (128, 129, 0, 3, "registers"), (128, 32, 114 * 1024, 1, "shared memory")],
)
def test_occupancy(threads, registers, shared, blocks, limit):
    found = Occupancy.of(Launch(1, threads, shared), Binary(b"", registers), H100)
    assert (found.blocks, found.limit) == (blocks, limit)


def test_a_fragment_has_the_lanes_of_the_ptx_manual():
    held = ownership(program("gemm.256x256x64", "WORK=w2x2,TILE=f2x4,STAGE=d1/smem"), H100)
    rows, columns = np.indices((16, 8))
    assert np.array_equal(held.threads[:16, :8], rows % 8 * 4 + columns // 2)
    assert np.array_equal(held.threads[::32, ::32] // 32, [[0, 1], [2, 3]])
    assert set(np.bincount(held.threads.ravel())) == {held.elements_each}


def test_the_launch_order_follows_raster():
    def order(raster):
        found = visits(program("gemm.1024x1024x64", f"WORK=w2x2,TILE=f1x4,RASTER={raster}"))
        return [(each.row, each.column) for each in found]

    assert order("")[:3] == [(0, 0), (0, 1), (0, 2)]
    assert order("gm2")[:3] == [(0, 0), (1, 0), (0, 1)]
    assert order("persistent/gm2") == order("gm2")
    assert sorted(set(order("streamk"))) == order("") and len(order("")) == 32 * 16


@pytest.mark.parametrize("more", ["", ",PINGPONG=on"])
def test_persistent_blocks_visit_every_tile_once_when_the_last_round_is_not_full(more):
    pins = f"WORK=w8x1+p4,TILE=wgmma/f1x16/k4,STAGE=d6/smem-tma,RASTER=persistent{more}"
    found = visits(program("gemm.2944x2944x256", pins))
    tiles = [(row, column) for row in range(46 if more else 23) for column in range(23)]
    assert sorted((each.row, each.column) for each in found) == tiles
    assert max(each.block for each in found) < 132


def test_listings_keep_their_text_and_have_a_limit():
    for language in ("tile", "asm", "cuda", "python"):
        text = "\n  LDG.E R1, [R2+0x10] ; /* <b> */\n\nx = 1 < 2"
        assert listing(text, language).striptags() == " ".join(text.split())
    assert "5 more lines" in listing("x\n" * (MOST_LINES + 5), "tile")
    assert "the same" in difference("/*0010*/ NOP", "/*0020*/ NOP", "asm")


def test_objects_show_themselves():
    graph = fl.workload("rmsnorm_linear.8x64x64")
    plan, measured = fl.compile(graph, "sm_89", "FUSE=norm"), timed([3.0, 4.0, 5.0])
    study = fl.tune.Study(plan, measured, (measured,), (measured,), 0, 0, 1.0, 1.0)
    assert "in products" in graph._repr_html_()
    assert "structural" in fl.forks(graph, "sm_89")._repr_html_()
    assert "k_linear" in plan._repr_html_() and plan.knobs["WORK"] in plan._repr_html_()
    assert "4.00 µs" in measured._repr_html_() and "<img" in measured._repr_html_()
    assert "1 candidates" in study._repr_html_() and "the floor" in study._repr_html_()
