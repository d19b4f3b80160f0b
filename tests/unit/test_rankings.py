"""The cost model's order of a built-in kernel's leaves: how it is found, and how it is remembered."""

import pytest
from toy_engines import linear, plugins, toys  # noqa: F401

import forklab as fl
from forklab.engines import ranking
from forklab.knobs.schedule import Raster
from forklab.tile import Grid
from forklab_kernels.matmul import neighbours


def ranked_afresh(graph, target="sm_80", pins=None):
    """As a new process would."""
    ranking._remembered.cache_clear()
    return ranking.modelled(next(fl.forks(graph, target, pins).partitions()).schedules[0])


def test_a_ranking_is_searched_for_once_and_again_if_damaged_or_the_code_changes(fresh_home, monkeypatch):
    graph, searches, search = fl.workload("softmax.9x700"), [], ranking._search
    monkeypatch.setattr(ranking, "_search", lambda alike: searches.append(alike) or search(alike))
    first = ranked_afresh(graph)
    assert ranked_afresh(graph) == first and len(searches) == 1
    (path,) = (fresh_home / "rankings").iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    assert ranked_afresh(graph) == first and len(searches) == 2
    monkeypatch.setattr(ranking, "revision", lambda kind: "edited")
    assert ranked_afresh(graph) == first and len(searches) == 3


def test_the_shape_the_target_and_the_pins_each_have_their_own_ranking(fresh_home):
    graph = fl.workload("softmax.9x700")
    found = [
        ranked_afresh(graph),
        ranked_afresh(fl.workload("softmax.9x7000")),
        ranked_afresh(graph, "sm_90"),
        ranked_afresh(graph, pins={"WORK": "t64"}),
    ]
    assert len(set(map(repr, found))) == len(found)


@pytest.mark.usefixtures("toys")
def test_an_engine_from_a_notebook_is_always_asked(fresh_home):
    assert ranked_afresh(linear())
    assert not (fresh_home / "rankings").exists()


def test_the_search_finds_the_best_of_a_tree_that_it_does_not_see_whole():
    graph, pins = fl.workload("gemm.771x1280x5120"), {"REDUCE": "", "STORE": "smem", "CLUSTER": ""}
    (schedules,) = next(fl.forks(graph, "sm_90", pins).partitions()).schedules
    every, found = [schedules.estimate(each) for each in schedules.leaves()], ranking.modelled(schedules)
    assert len(found) < len(every) / 2
    assert found[0][0] < 1.01 * min(every)


@pytest.mark.parametrize(("order", "rows", "columns"), [("", 1, 16), ("gm4", 4, 4), ("gn2", 8, 2)])
def test_neighbours_load_about_the_rows_and_columns_that_their_order_covers(order, rows, columns):
    shares = neighbours.in_order(Grid(1, 64, 64, 1), Raster.parse(order), 16)
    assert rows <= 16 * shares["m"] <= rows + 1 and columns <= 16 * shares["n"] <= columns + 1


def test_a_single_wave_of_long_sums_gets_a_compact_order():
    pins = "WORK=w4x1+p1,TILE=wgmma/f1x16/k4,SWAP='',REDUCE=''"
    (kernel,) = fl.compile(fl.workload("gemm.768x1408x8192"), "sm_90", pins).kernels
    assert kernel.source.launch.blocks <= 132 and Raster.parse(kernel.knobs["RASTER"]).group > 1
