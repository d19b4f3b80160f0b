import pytest
from column_major import Case

import forklab as fl


@pytest.mark.parametrize("number", range(15))
def test_results_match_column_major_numpy(number):
    def on_gpu(graph, arrays):
        results = fl.compile(graph)(*arrays)
        return results if isinstance(results, tuple) else [results]

    Case(number).check(on_gpu)


@pytest.mark.parametrize(
    "flags",
    [
        "--beta 2 --c_equal_d --ldc 1032 --rotating 64 --flush --use_gpu_timer -i 100",
        "--batch_count 3 --initialization rand_int -r bf16_r --bias_vector --amaxD --activation_type gelu",
        "--splitk 3 --wgm 4 --initialization norm_dist",
        "--streamk_tile_scheduling on --sm_count_target 50",
    ],
)
def test_problems_run_verified_with_clock_readings(flags, monkeypatch):
    monkeypatch.setenv("FORKLAB_BENCH_PERF", "1")
    (row,) = fl.bench.run(f"-m 1000 -n 2048 -k 4096 -v {flags}").to_dict("records")
    assert row["status"] == "-", row["reason"]
    assert row["norm_error"] < 0.01 and row["lowest_avg_freq"] > 0 and row["efficiency"] > 0
