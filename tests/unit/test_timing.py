"""The adaptive timer, on clocks that the tests make up."""

import itertools
import random
import statistics

import pytest

from forklab import MeasureError, Timing
from forklab.measure.timing import Run, alternate


def finished(per_call_ms, timing=None, **options):
    """A run whose calls each take `per_call_ms()`, and the sizes of all its batches."""
    batches = []

    def timer(calls):
        batches.append(calls)
        return calls * per_call_ms()

    run = Run(timer, timing or Timing(), **options)
    alternate([run])
    return run, batches


def test_a_steady_kernel_converges_at_the_floor_in_batches_of_a_millisecond():
    run, batches = finished(lambda: 0.3)
    assert (run.status, run.batch, len(run.samples)) == ("converged", 4, 417)
    assert run.samples[0] == pytest.approx(300)
    assert 50 <= 0.3 * sum(batches[1:-417]) < 52  # the warm-up, without the cold call


def test_the_cold_call_is_neither_charged_nor_used_for_the_estimate():
    costs = itertools.chain([1000], itertools.repeat(0.125))
    run, batches = finished(lambda: next(costs))
    assert run.batch == 8 and len(batches) - len(run.samples) > 50


def test_heavy_tails_end_as_stable_within_the_ceiling_and_as_noisy_without_the_fallback():
    def spiky(draw):
        return lambda: 0.01 * (draw.uniform(1, 1.2) + 20 * (draw.random() < 0.01))

    run, _ = finished(spiky(random.Random(1)))
    assert run.status == "stable" and run.spent < 2000 and len(run.samples) % 16 == 0
    run, _ = finished(spiky(random.Random(1)), Timing(stability_threshold=0))
    assert run.status == "noisy" and run.spent >= 2000


def test_convergence_needs_ten_samples_and_the_floor_beats_the_ceiling():
    assert len(finished(lambda: 100, Timing(min_iters=1))[0].samples) == 10
    run, _ = finished(lambda: 1000, Timing(min_iters=5))
    assert (run.status, len(run.samples)) == ("noisy", 5)


def test_no_threshold_runs_to_the_ceiling_and_an_iteration_ceiling_halves_the_batch():
    run, _ = finished(lambda: 0.001, Timing(measure_time=0, max_iters=100, noise_threshold=0))
    assert (run.status, run.batch, len(run.samples)) == ("-", 50, 2)


def test_a_fixed_count_is_one_sample():
    run, batches = finished(lambda: 2, Timing(iters=7, cold_iters=3))
    assert (batches, run.samples, run.status) == ([3, 7], [2000], "-")


def test_a_clock_that_stands_still_or_goes_back_gives_no_negative_time():
    run, _ = finished(lambda: -1, Timing(warmup_time=0, measure_time=0, max_iters=20))
    assert min(run.samples) > 0


def test_slow_candidates_are_dropped_after_a_few_samples():
    assert [len(finished(lambda ms=ms: ms, cutoff_us=100)[0].samples) for ms in (1, 0.11)] == [1, 3]
    assert finished(lambda: 0.09, cutoff_us=100)[0].status == "converged"


def test_first_and_last_agree_on_a_card_that_slows_under_load():
    elapsed = 0.0

    def timer(calls):
        nonlocal elapsed
        span = calls * 0.175 * (1 + elapsed / 5000)
        elapsed += span
        return span

    runs = [Run(timer, Timing()) for _ in range(3)]
    alternate(runs)
    first, _, last = (statistics.median(run.samples) for run in runs)
    assert first == pytest.approx(last, rel=0.005) and first > 190


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"warmup_time": -1}, "warmup_time"),
        ({"noise_threshold": float("nan")}, "noise_threshold"),
        ({"sample_time": "1"}, "sample_time"),
        ({"iters": 1.5}, "whole number"),
        ({"min_iters": 9, "max_iters": 8}, "above max_iters"),
        ({"measure_time": 3000}, "above max_measure_time"),
        ({"max_measure_time": 0}, "needs a ceiling"),
        ({"stability_window": 1}, "stability_window"),
        ({"stability_interval": 0}, "stability_interval"),
    ],
)
def test_bad_settings_are_rejected(settings, cause):
    with pytest.raises(MeasureError, match=cause):
        Timing(**settings)
