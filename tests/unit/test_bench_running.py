import math
from dataclasses import replace

import numpy as np
import pytest
from column_major import Case

import forklab as fl
from forklab import backends
from forklab.backends.executor import Executor
from forklab.bench import columns, runner
from forklab.bench.data import Draw
from forklab.bench.rig import differences
from forklab.bench.solutions import solutions
from forklab.cli import main
from forklab.measure.buffers import Buffers

HEADER = (
    "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,ldd,stride_d,"
    "a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,scaleC,scaleD,amaxD,swizzle_a,swizzle_b,"
    "activation_type,bias_vector,bias_type,aux_type,rotating_buffer,flush,use_gpu_timer,"
    "hipblaslt-Gflops,hipblaslt-GB/s,us"
)
SMALL = "-m 24 -n 16 -k 32 -r f32_r --target cpu"
H100 = fl.target("sm_90")


def problem(text):
    (found,) = fl.bench.problems(text)
    return found


def plans(text, target=H100):
    return [each.plan for each in solutions(problem(text), target)]


@pytest.fixture
def bench(capsys):
    def run(text):
        status = main(["bench", *text.split()])
        printed = capsys.readouterr()
        lines = printed.out.splitlines()
        rows = [
            dict(zip(line.partition(":")[2].split(","), lines[at + 1].strip().split(","), strict=True))
            for at, line in enumerate(lines)
            if line.startswith("[")
        ]
        return status, rows, printed

    return run


def test_graphs_mean_what_column_major_numpy_computes(seed):
    for number in range(300):
        Case(1000 * seed + number).check(fl.reference)


def test_kernels_compute_it_too(seed):
    def on_cpu(graph, arrays):
        results = fl.compile(graph, "cpu")(*arrays)
        return results if isinstance(results, tuple) else [results]

    for number in range(0, 15, 2):
        Case(1000 * seed + number).check(on_cpu)


def test_the_sweep_can_fail():
    case = Case(2)
    case.flags["alpha"] *= 1.01
    with pytest.raises(AssertionError):
        case.check(fl.reference)


@pytest.mark.parametrize(
    ("flags", "us", "gflops", "gib_per_second"),
    [
        ("--precision f32_r", 10.4, "403.298", "17.6063"),
        ("-m 16 -n 16 -k 4096 --transA T -r bf16_r", 7.6, "275.941", "32.1865"),
        ("-m 16 -n 16 -k 4096 --transA T -r bf16_r", 8.4, "249.661", "29.1211"),
        ("-m 4096 -n 4864 -k 32896 -r bf16_r", 1209.14, "1.08405e+06", "484.741"),
    ],
)
def test_the_documented_rates_follow_from_their_times(flags, us, gflops, gib_per_second):
    rates = columns.rates(problem(flags), us)
    assert f"{rates['hipblaslt-Gflops']:g}" == gflops
    # The time was printed to six digits too, which can move the last one.
    assert rates["hipblaslt-GB/s"] == pytest.approx(float(gib_per_second), rel=5e-6)


def test_epilogues_and_complex_types_count_as_in_the_original():
    fused = problem(
        "-m 2 -n 3 -k 5 --batch_count 7 --beta 1 --use_e --bias_vector --scaleB 2 --activation_type gelu"
    )
    assert fused.flops == 7 * (2 * 30 + 9 * 6)
    assert fused.bytes == 7 * 2 * (10 + 15 + 3 * 6) + 2 * 2 + 4 * 3
    assert problem("-m 2 -n 3 -k 5 -r f32_c").flops == 8 * 30


def test_a_plain_problem_is_the_linear_that_it_names():
    plain = problem("-m 48 -n 16 -k 32 --transA T -r bf16_r")
    assert plain.in_pytorch == "D[16, 48] = B[16, 32; bfloat16] @ A[48, 32; bfloat16].mT"
    ours, theirs = (fl.compile(each, H100) for each in (plain.graph, fl.workload("gemm.16x48x32")))
    assert ours.kernels[0].region.key == theirs.kernels[0].region.key


def test_the_columns_are_the_originals(bench):
    status, (row,), printed = bench(f"{SMALL} -v --HMM --lda 3")
    assert status == 0 and printed.out.startswith(f"[0]:{HEADER},CPU-Gflops,CPU-us,norm_error,atol,rtol\n")
    assert "\n    N,N,0,1,24,16,32,1,24,768,0,32,512,24,384,24,384,f32_r," in printed.out
    assert 0 < float(row["norm_error"]) < 1e-6 and float(row["us"]) > 0
    assert "HMM" in printed.err and "lda is raised" in printed.err and "in PyTorch, D[16, 24]" in printed.err


def test_adaptive_columns_and_errors(bench):
    budget = "--adaptive --adaptive_warmup_time 1 --adaptive_measure_time 5"
    _, (row,), _ = bench(f"{SMALL} {budget} --adaptive_max_measure_time 5 --adaptive_noise_threshold 0")
    assert list(row)[-9:] == [
        "us",
        "batch",
        "samples",
        "hot_iters",
        "mean_us",
        "min_us",
        "cv",
        "rel_iqr",
        "status",
    ]
    assert row["status"] == "-" and int(row["hot_iters"]) == int(row["batch"]) * int(row["samples"])
    status, rows, printed = bench(f"{SMALL} {budget} --adaptive_max_measure_time 0")
    assert (status, rows) == (1, []) and "needs a ceiling" in printed.err


def test_a_wrong_result_has_errors_and_no_time(bench, monkeypatch):
    def doubled(solutions_of_problem):
        wrong = fl.compile(problem(f"{SMALL} --alpha 2").graph, "cpu").executor
        executor = Executor(solutions_of_problem[0].graph, wrong.target, wrong.steps, wrong.results)
        return [runner.Entry("wrong", executor)]

    monkeypatch.setattr(runner, "entries_of", doubled)
    status, (row,), printed = bench(f"{SMALL} -v")
    assert status == 1 and "wrong" in printed.err
    assert (row["us"], row["hipblaslt-Gflops"], row["atol"]) == ("", "", "failed")
    assert float(row["norm_error"]) == pytest.approx(1)
    assert bench(f"{SMALL} --initialization zero")[0] == 1


def test_sums_that_cancel_are_not_called_wrong(bench):
    status, _, printed = bench("-m 64 -n 64 -k 4260 -r f32_r --target cpu --initialization trig_float -v")
    assert status == 0, printed.err


@pytest.mark.parametrize(
    "flags", ["--ldc 27 --batch_count 2", "--use_e --activation_type relu", "-r f32_c --betai 2"]
)
def test_d_may_overwrite_c(flags, bench):
    status, rows, printed = bench(f"{SMALL} --beta -1 --c_equal_d --rotating 1 -v -i 5000 {flags}")
    assert (status, len(rows)) == (0, 1), printed.err


def test_a_file_goes_on_past_what_is_refused(bench, tmp_path):
    lines = [
        "-r f4_r",
        "-m 4000000 -n 4000000 -k 8",
        "--any_stride --batch_count 2 --stride_d 3",
        SMALL,
        SMALL,
    ]
    (tmp_path / "log").write_text("".join(f"hipblaslt-bench {each}\n" for each in lines))
    status, (row,), printed = bench(f"--log {tmp_path / 'log'} --target cpu --log_function_name")
    assert (status, row["call_count"], next(iter(row))) == (1, "2", "function")
    assert "line 2: refused: too large for memory" in printed.err and "overwrite each other" in printed.err
    frame = fl.bench.run(tmp_path / "log", "--target cpu")
    assert list(frame.status) == ["-", "refused", "refused", "refused"] and frame.us.notna().sum() == 1


def test_several_solutions_have_a_winner_whose_knobs_can_be_pinned(bench):
    _, rows, printed = bench(f"{SMALL} --requested_solution 2 --print_kernel_info")
    assert len(rows) == 3 and float(rows[2]["us"]) == min(float(each["us"]) for each in rows[:2])
    first, second, _ = (line.split()[-1] for line in printed.out.splitlines() if "Solution name" in line)
    assert first != second and second in bench(f"{SMALL} --print_kernel_info --pins {second}")[2].out


def test_only_a_walk_of_the_tree_says_where_it_stopped(bench):
    flags = f"{SMALL} --requested_solution -1 --max_solutions 1"
    assert "stopped at" in bench(flags)[2].err
    assert "stopped at" not in bench(f"{flags} --algo_method index")[2].err


def test_tuning_flags_become_knobs():
    size = "-m 2048 -n 2048 -k 2048"
    assert [each.knobs["REDUCE"][:2] for each in plans(f"{size} --splitk 1 --splitk 5")] == ["", "g5"]
    assert plans(f"{size} --wgm 3 --streamk_tile_scheduling ON")[0].knobs["RASTER"] == "streamk/gm3"
    assert plans(f"{size} --splitk 16 --workspace 20000000")[0].workspace_bytes <= 20000000
    assert plans(f"{size} -r f32_r --compute_type x")[0].gates == ("TF32",)
    (limited,) = plans(f"{size} --sm_count_target 7 --pins RASTER=persistent,WORK=w8x1+p4")
    assert limited.kernels[0].source.launch.blocks <= 7 * limited.kernels[0].program.blocks_per_unit
    assert len({str(each) for each in plans("--algo_method all --max_solutions 4")}) == 4
    with pytest.raises(fl.PinError):
        plans("-k 16 --splitk 200")
    with pytest.raises(fl.BenchError, match="pinned"):
        plans("--wgm 2 --pins RASTER=gm4")


def test_clock_columns_hold_readings_or_nothing(monkeypatch):
    monkeypatch.setenv("FORKLAB_BENCH_PERF", "1")
    large, chip = (
        problem("-m 4096 -n 4864 -k 32896 -r bf16_r --pins WORK=w2x2,TILE=f2x4/k2,SWAP="),
        fl.target("gfx950"),
    )
    (solution,) = solutions(large, chip)
    unread = fl.Measurement("", "-", samples=(1209.14,))
    row = columns.row_of(large, solution, unread, chip)
    assert row["efficiency"] is row["lowest_avg_freq"] is row["median_MCLK"] is None
    assert (row["tiles_per_cu"], row["cu_gran"]) == (32 * 76 / 256, 0.95)
    read = replace(unread, clocks=((947, 2000), (1205, 2000), (1205, 2000)))
    row = columns.row_of(large, solution, read, chip)
    assert (row["lowest_avg_freq"], row["lowest_median_freq"], row["avg_MCLK"]) == (1119, 1205, 2000)
    assert row["efficiency"] == pytest.approx(92.3889, abs=0.05)  # the original's own example
    monkeypatch.setenv("FORKLAB_BENCH_FREQ_ALL", "1")
    row = columns.row_of(large, solution, read, chip)
    assert (row["avg_freq0"], row["avg_freq1"], row["median_freq7"]) == (1119, None, None)


def test_errors_in_the_originals_terms():
    expected = np.array([[3.0, 4.0], [6.0, 8.0]])
    norm, needed = differences(expected + np.array([[0.05, 0], [0, 0.2]]), expected, batch_axis=0)
    assert norm == pytest.approx(0.01 + 0.02) and needed[-1] == pytest.approx(0.1 / 8)
    assert differences(np.array([np.nan]), np.ones(1))[0] == math.inf


@pytest.mark.parametrize("with_torch", [False, True])
def test_initialisations(with_torch):
    def drawn(method, kind="f32_r"):
        found = problem(f"-m 40 -n 50 -k 60 --ldb 63 -r {kind} --initialization {method}")
        draws = [Draw(found.options, each, (1, at)) for at, each in enumerate(found.graph.inputs)]
        if not with_torch:
            return [each.on_host().T.astype(float) for each in draws]
        buffers = Buffers(found.graph, backends.find_device(fl.target("cpu")), [])
        for draw, address in zip(draws, buffers.addresses(0), strict=False):
            draw.on_device(buffers, address)
        return [each.T.astype(float) for each in buffers.arrays(0)[:2]]

    a, b = drawn("trig_float")  # A is transposed here, and B is as it is stored
    assert (a[2, 3], b[2, 3]) == pytest.approx((math.sin(3 + 2 * 40), math.cos(2 + 3 * 63)))
    for kind, values in (("f32_r", range(1, 11)), ("bf16_r", range(-2, 3)), ("i8_r", range(1, 4))):
        a, b = drawn("rand_int", kind)
        assert set(a.ravel()) == set((b * (-1) ** np.indices(b.shape).sum(0)).ravel()) == set(values)
    assert [set(each.ravel()) for each in drawn("special", "f16_r")] == [{65280}, {6.07967376708984375e-05}]
    assert not drawn("zero")[0].any()
    for method, mean, deviation in (("hpl", 0, 12**-0.5), ("uniform_01", 0.5, 12**-0.5), ("norm_dist", 0, 1)):
        a, _ = drawn(method, "f8_r")
        assert (a.mean(), a.std()) == pytest.approx((mean, deviation), abs=0.07)
