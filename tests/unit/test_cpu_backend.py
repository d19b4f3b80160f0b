"""The CPU backend on tile programs written out here, with NumPy as the judge."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from forklab import backends
from forklab.backends.cpu import cores
from forklab.dtypes import bf16, dtype, f8e4m3, f8e5m2, f16, i8, i32, u4, u8
from forklab.errors import TileError
from forklab.knobs.schedule import Stage
from forklab.targets import target
from forklab.tile import Array, Buffer, Constant, Kernel, Tiling, apply, cast, ceil_div, load

CPU = target("cpu")
five_cores = cache(lambda: cores.Cores(5))


def view(name, slot, array, role="input"):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Array(Buffer(name, role, slot, dtype(array.dtype), array.size), array.shape, strides)


def loaded(kernel):
    source = backends.lower(kernel.finish(), CPU)
    return backends.find_device(CPU).load(source, backends.build(source, CPU))


def run(kernel, *arrays):
    loaded(kernel).launch(tuple(array.ctypes.data for array in arrays), 0)


def mapped(x, formulas, types):
    """Each formula of x, stored as its type, all by one kernel."""
    results = [np.zeros(x.shape, each) for each in types]
    kernel = Kernel("mapped", 1)
    at = kernel.launch(ceil_div(x.size, 1000)) * 1000 + kernel.axis("i", 1000)
    for slot, (formula, result) in enumerate(zip(formulas, results, strict=True)):
        kernel.store(load(view(f"y{slot}", slot, result, "output"), at), formula(load(view("x", 0, x), at)))
    run(kernel, x, *results)
    return results


def matmul(a, b, c, shape, tiling, stage="", splits=1):
    kernel = Kernel("matmul", 1)
    m, n, k = (kernel.axis(name, size) for name, size in zip("mnk", shape, strict=True))
    across, steps = ceil_div(c.shape[1], n.size), ceil_div(a.shape[1], k.size)
    block = kernel.launch(ceil_div(c.shape[0], m.size) * across * splits)
    tile, split = block // splits, block % splits
    row, column = tile // across * m.size + m, tile % across * n.size + n
    total = kernel.accumulator("total", (m, n))
    for step in kernel.loop("step", split * steps // splits, (split + 1) * steps // splits):
        left, right = (
            load(view("a", 0, a), row, step * k.size + k),
            load(view("b", 1, b), column, step * k.size + k),
        )
        kernel.stage(kernel.ring("panels", Stage.parse(stage)), left, right)
        kernel.dot(total, left, right, k, tiling)
    (kernel.atomic_add if splits > 1 else kernel.store)(load(view("c", 0, c, "output"), row, column), total)
    return kernel


@pytest.fixture(params=["", "128"])
def any_width(request, monkeypatch):
    if request.param:
        monkeypatch.setenv("FORKLAB_CPU_VECTOR_BITS", request.param)


@pytest.mark.parametrize(
    ("shape", "tiling", "stage", "splits", "order"),
    [
        ((12, 32, 16), Tiling(None, 2, 2), "d1/pack", 1, "C"),
        ((12, 48, 20), Tiling(None, 3, 2, registers=3), "d1/pack", 2, "F"),
        ((4, 16, 8), Tiling(None, 2, 2), "", 1, "C"),
        ((2, 8, 36), Tiling(None, 1, 2, depth=8, registers=2), "", 3, "C"),
        ((2, 6, 32), Tiling(None, 1, 2, depth=4), "d1/pack", 1, "F"),
    ],
)
def test_a_ragged_dot_is_right_in_each_form(shape, tiling, stage, splits, order):
    random = np.random.default_rng(0)
    a = random.standard_normal((29, 75)).astype(np.float32, order=order)
    b = random.standard_normal((53, 75)).astype(np.float16, order=order)
    c = np.zeros((29, 53), np.float32)
    run(matmul(a, b, c, shape, tiling, stage, splits), a, b, c)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float).T, atol=2e-5)


def test_the_polynomials_are_accurate_and_keep_special_values(any_width):
    small = np.geomspace(1e-30, 1, 2000)
    x = np.concatenate([np.linspace(-125, 127.9, 9001), np.linspace(-5, 5, 9001), small, -small])
    x = np.append(x, [0, 128, 1e30, -1e30, np.inf, -np.inf, np.nan]).astype(np.float32)
    exact = {"exp2": np.exp2, "tanh": np.tanh, "erf": np.vectorize(math.erf), "sin": np.sin, "log2": np.log2}
    results = mapped(
        x, [lambda value, name=name: apply(name, value) for name in exact], [np.float32] * len(exact)
    )
    with np.errstate(all="ignore"):
        for function, result in zip(exact.values(), results, strict=True):
            np.testing.assert_allclose(result, function(x.astype(float)).astype(np.float32), rtol=3e-7)


@pytest.mark.parametrize("narrow", [f16, bf16, f8e4m3, f8e5m2])
def test_every_small_float_decodes_and_every_tie_rounds_to_even(narrow, any_width):
    kind = np.dtype(getattr(ml_dtypes, narrow.long_name, np.float16))
    codes = np.arange(2**narrow.bits).astype(f"u{kind.itemsize}").view(kind)
    with np.errstate(all="ignore"):
        values = codes.astype(np.float32)
        np.testing.assert_array_equal(mapped(codes, [lambda x: x], [np.float32])[0], values)
        ties = values[:-1] / 2 + values[1:] / 2
        x = np.concatenate(
            [values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), values * 1.01 + 1e5]
        )
        largest = float(ml_dtypes.finfo(kind).max) if narrow.bits == 8 else np.inf
        expected = np.clip(x, -largest, largest).astype(kind).astype(np.float32)
        np.testing.assert_array_equal(mapped(x, [lambda x: x], [kind])[0].astype(np.float32), expected)


def test_casts_to_integers_cut_toward_zero_and_saturate():
    x = np.array([-3e9, -200.5, -1.9, -0.5, np.nan, 2.9, 200.5, 300, 3e9], np.float32)
    results = mapped(x, [lambda x, kind=kind: cast(x, kind) for kind in (i8, u8, i32)], [np.int32] * 3)
    assert [each.tolist() for each in results] == [
        [-128, -128, -1, 0, 0, 2, 127, 127, 127],
        [0, 0, 0, 0, 0, 2, 200, 255, 255],
        [-(2**31), -200, -1, 0, 0, 2, 200, 300, 2**31 - 1],
    ]


def test_no_integer_division_traps():
    divisors = np.array([0, -1, 1, 3, -(2**31)], np.int32)
    formulas = [lambda x, top=top: apply("div", top, x) for top in (7, -(2**31))]
    assert [each.tolist() for each in mapped(divisors, formulas, [np.int32] * 2)] == [
        [0, -7, 7, 2, 0],
        [0, -(2**31), -(2**31), -715827882, 1],
    ]


@pytest.mark.parametrize("first", [0, 3])
def test_four_bit_elements_are_read_and_written_at_any_offset(first):
    nibbles = np.random.default_rng(0).integers(0, 16, 70, np.uint8)
    packed, copied, wide = (
        nibbles[::2] | nibbles[1::2] << 4,
        np.full(35, 0xFF, np.uint8),
        np.zeros(48, np.float32),
    )
    kernel = Kernel("nibbles", 1)
    i = kernel.axis("i", 48)
    x = load(Array(Buffer("x", "input", 0, u4, 70), (41,), (1,), first), i)
    kernel.store(load(Array(Buffer("y", "output", 0, u4, 70), (41,), (1,), 1), i), x)
    kernel.store(load(view("z", 1, wide, "output"), i), x)
    run(kernel, packed, copied, wide)
    wanted = nibbles[first : first + 41].tolist()
    assert wide.tolist() == wanted + [0] * 7
    assert np.stack([copied & 15, copied >> 4], 1).ravel().tolist() == [15, *wanted] + [15] * 28


@pytest.mark.parametrize("order", ["C", "F"])
def test_folds_keep_nan_and_ignore_the_lanes_past_their_axis(order):
    x = np.random.default_rng(0).uniform(-9, -1, (19, 45)).astype(np.float32, order=order)
    x[3, 7] = np.nan
    results = np.zeros((3, 19), np.float32)
    kernel = Kernel("folds", 1)
    row, column = kernel.axis("row", 19), kernel.axis("column", 45)
    for place, function in enumerate(["add", "max", "min"]):
        total = kernel.reduce("total", load(view("x", 0, x), row, column) - 1.0, column, function)
        kernel.store(load(view("y", 0, results, "output"), place, row), total)
    run(kernel, x, results)
    np.testing.assert_allclose(results, [(x - 1).sum(1), (x - 1).max(1), (x - 1).min(1)], rtol=1e-6)


def test_offsets_beyond_32_bits():
    x = np.zeros((5, 2**30 + 8), np.uint8)  # untouched pages take no memory
    x[:, -3:] = np.arange(15).reshape(5, 3)
    across, down = np.zeros((5, 3), np.float32), np.zeros(5, np.float32)
    kernel = Kernel("far", 1)
    row, column, last = kernel.axis("row", 8), kernel.axis("column", 4), x.shape[1] - 3
    block = kernel.launch(5)
    kernel.store(
        load(view("y", 0, across, "output"), block, column), load(view("x", 0, x), block, last + column)
    )
    kernel.store(load(view("z", 1, down, "output"), row), load(view("x", 0, x), row, last) * 2.0 + 1.0)
    run(kernel, x, across, down)
    assert (across.tolist(), down.tolist()) == (x[:, -3:].tolist(), [1, 7, 13, 19, 25])


def test_only_the_last_block_to_arrive_runs_and_it_sees_the_others():
    partial, counter, result = np.zeros(1, np.float32), np.zeros(1, np.int32), np.zeros(1, np.float32)
    kernel = Kernel("arrive", 1)
    ones = np.ones(5000, np.float32)
    total = load(view("partial", 0, partial, "zeroed"), 0)
    kernel.atomic_add(total, load(view("ones", 0, ones), kernel.launch(5000)))
    with kernel.last_to_arrive(load(view("tally", 0, counter, "zeroed"), 0), 1, 5000):
        kernel.atomic_add(load(view("result", 0, result, "output"), 0), total)
    run(kernel, ones, result, partial, counter)
    assert (result[0], counter[0]) == (5000, 0)


@pytest.mark.parametrize("blocks", [2, 7, 1001])
def test_each_block_runs_once_on_more_threads_than_cores(blocks, monkeypatch):
    monkeypatch.setattr(cores, "_cores", five_cores)
    counts, kernel = np.zeros(1002, np.float32), Kernel("count", 1)
    kernel.atomic_add(load(view("counts", 0, counts, "output"), kernel.launch(blocks)), Constant(1.0))
    counting = loaded(kernel)
    for _ in range(20):
        counting.launch((counts.ctypes.data,), 0)
    assert counts.tolist() == [20] * blocks + [0] * (1002 - blocks)


def test_several_python_threads_launch_at_once():
    def multiply(seed):
        a, b = np.random.default_rng(seed).standard_normal((2, 64, 64)).astype(np.float32)
        c = np.zeros((64, 64), np.float32)
        kernel = loaded(matmul(a, b, c, (8, 16, 16), Tiling(None, 2, 1), "d1/pack"))
        for _ in range(50):
            c[:] = 0
            kernel.launch((a.ctypes.data, b.ctypes.data, c.ctypes.data), 0)
            np.testing.assert_allclose(c, a @ b.T, atol=1e-4)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(multiply, range(4)))


@pytest.mark.parametrize("name", ["load", "for", "f32", "x = 1\nraise SystemExit #"])
def test_any_name_stays_a_name(name):
    x, y = np.arange(5, dtype=np.float32), np.zeros(5, np.float32)
    kernel = Kernel("range", 1)
    i = kernel.axis("pointer", 5)
    kernel.store(load(view(name, 0, y, "output"), i), load(view(name, 0, x), i) + 1.0)
    run(kernel, x, y)
    assert y.tolist() == [1, 2, 3, 4, 5]


def test_a_cluster_is_refused():
    kernel = Kernel("shared", 1)
    kernel.cluster("rank", 2)
    kernel.share("parts", kernel.accumulator("total", ()))
    with pytest.raises(TileError, match="no clusters"):
        backends.lower(kernel.finish(), CPU)
