"""What the tile language refuses, and what each knob does to the source of a GPU kernel."""

import re
from pathlib import Path

import pytest

import forklab as fl
from forklab import dtypes
from forklab.backends.gpu.layout import blocked
from forklab.errors import TileError
from forklab.tile import Array, Axis, Buffer, Kernel, Symbol, less, load
from forklab.tile.access import box, vector_width
from forklab.tile.index import index

PLAIN = "REDUCE=,RASTER=,CLUSTER=,STORE=,SWAP=,PREFETCH="
ON_WARPS = "WORK=w2x2,TILE=f2x4/k2,STAGE=d2/smem-async"
ON_GROUPS = "WORK=w4x1+p1,TILE=wgmma/f1x8/k4,STAGE=d4/smem-tma"


def matrix(rows, columns, pitch):
    return Array(Buffer("x", "input", 0, dtypes.f16, rows * pitch), (rows, columns), (pitch, 1))


def kernel_text(*pins):
    merged = dict(each.split("=") for text in (PLAIN, *pins) for each in text.split(","))
    source = fl.compile(fl.workload("gemm_bias_gelu.f16.2048x2048x512"), "sm_90", merged).ir("source")
    return source[source.index('extern "C"') :]


@pytest.mark.parametrize(
    ("base", "change", "sign"),
    [
        (ON_WARPS, "WORK=w4x2", "__launch_bounds__(256"),
        (ON_WARPS, "TILE=f4x4/k2", "float acc[64]"),
        (ON_WARPS, "REDUCE=r2", "float acc[64]"),
        (ON_WARPS, "REDUCE=coop", "acc_smem"),
        (ON_WARPS, "REDUCE=g2a", "atomicAdd"),
        (ON_WARPS, "REDUCE=g2k", "acc_scratch"),
        (ON_WARPS, "REDUCE=g2c", "send_in_bulk"),
        (ON_WARPS, "STAGE=d4/smem-async", "copy_wait(2)"),
        (ON_WARPS, "RASTER=gm4", "(block & 3)"),
        (ON_WARPS, "RASTER=persistent", "for (int round"),
        (ON_WARPS, "RASTER=streamk", "arrive("),
        (ON_WARPS, "STORE=smem", "store_matrices"),
        (ON_WARPS, "PREFETCH=epilogue", "warm_l2(&bias_in"),
        (ON_GROUPS, "WORK=w8x1+p4", "take_registers"),
        (ON_GROUPS, "CLUSTER=c2x1", "tensor_multicast_2d(&w_in_ring"),
        (ON_GROUPS, "CLUSTER=c1x2", "tensor_multicast_2d(&x_in_ring"),
        (ON_GROUPS, "STORE=tma", "tensor_store_2d"),
        (ON_GROUPS, "SWAP=ab", "a_tile = descriptor(&w_in_ring"),
    ],
)
def test_a_knob_changes_the_source_as_it_says(base, change, sign):
    assert sign not in kernel_text(base)
    assert sign in kernel_text(base, change)


def test_blocks_that_share_loads_cannot_split_the_sum_in_two_kernels():
    with pytest.raises(fl.PinError, match="only by atomics"):
        kernel_text(ON_GROUPS, "CLUSTER=c2x1,REDUCE=g2k")


def test_a_tile_whose_results_update_an_input_does_not_step_back():
    x, w, c = (
        fl.tensor(name, shape, "f16")
        for name, shape in zip("xwc", [(200, 64), (64, 64), (200, 64)], strict=True)
    )
    tiles = [
        fl.compile(fl.Graph(each), "sm_90", ON_GROUPS).ir("tile")
        for each in (fl.linear(x, w), fl.linear(x, w) + c)
    ]
    assert ["min(" in each for each in tiles] == [True, False]


@pytest.mark.parametrize(("columns", "pitch", "width"), [(64, 64, 8), (60, 64, 4), (64, 66, 2), (63, 63, 1)])
def test_vectors_are_as_wide_as_alignment_and_bounds_allow(columns, pitch, width):
    m, k = Axis("m", 16), Axis("k", 64)
    tile = load(matrix(100, columns, pitch), Symbol("row", 0, 6) * 16 + m, k)
    assert (vector_width(tile, k), vector_width(tile, m)) == (width, 1)
    assert (box(tile) is not None) == (pitch % 8 == 0)


@pytest.mark.parametrize(("rows", "columns", "threads"), [(16, 64, 128), (6, 80, 96), (1, 8, 32)])
def test_a_blocked_layout_holds_each_element_in_one_first_copy(rows, columns, threads):
    m, k = Axis("m", rows), Axis("k", columns)
    layout = blocked((m, k), 8, threads)
    firsts = [each for each in range(threads) if layout.copy_number(index(each)) == 0]
    places = [layout.coordinates(index(r), index(each)) for each in firsts for r in range(layout.size)]
    held = sorted((at.get(m, index(0)).constant, at[k].constant) for at in places)
    assert held == [(row, column) for row in range(rows) for column in range(columns)]


def test_the_language_names_its_misuses():
    kernel = Kernel("k", 32)
    m, k = kernel.axis("m", 4), kernel.axis("k", 8)
    with pytest.raises(TileError, match=r"over \[m, k\] cannot go where the axes are \[m\]"):
        kernel.hold("row", load(matrix(4, 8, 8), m, k), (m,))
    with pytest.raises(TileError, match="same for the whole tile"):
        kernel.when(less(m, 2))
    with pytest.raises(TileError, match="has 2 dimensions, not 1"):
        load(matrix(4, 8, 8), m)
    with pytest.raises(TileError, match="cannot name part of a kernel"):
        kernel.axis("a; b", 2)


def test_the_manuals_example_runs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "tile.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "mma.sync.aligned.m16n8k16" in capsys.readouterr().out
