"""The CPU benchmark's arithmetic, and its runners on a tiny model."""

import sys

import pytest
from benchmarks.cpu import baseline_runner, comparisons, measurement, results
from benchmarks.cpu.measurement import Timing

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_interleaved_throughput_is_that_of_summed_times():
    timings = [Timing(1.0, peak_gb=3.0), Timing(3.0, peak_gb=2.0)]
    combined_timing = measurement.measure_interleaved({"tuned": timings.__getitem__}, round_count=2)["tuned"]
    assert (combined_timing.examples_per_second, combined_timing.peak_gb) == pytest.approx((2 / (1 + 1 / 3), 3.0))


def test_speedups_divide_by_each_baseline():
    throughputs = {"command": 12, "python": 10, "tuned": 4, "tuned_malloc": 6, "default": 1}
    comparison = {
        "timings": {name: {"examples_per_second": throughput} for name, throughput in throughputs.items()},
        "flops_per_example": {"finetune": 5},
        "matmul_rate": 100,
    }
    assert list(results.compute_speedups(comparison).values()) == pytest.approx([3, 2.5, 2, 12, 5, 0.6])


def test_malloc_round_is_corrected_for_drift(monkeypatch):
    monkeypatch.setattr(baseline_runner, "disable_malloc_trimming", lambda: None)
    timing = comparisons._measure_tuned_malloc(lambda _: Timing(6, 1), lambda _: Timing(20, 1), Timing(10, 1))
    assert timing.examples_per_second == pytest.approx(3)


@requires_linux
def test_sampled_batches_are_extrapolated_by_token_count(trained_run, monkeypatch):
    monkeypatch.setattr(measurement, "measure_seconds", lambda function: len(function()))  # one second for each batch
    rows = [{"text": " ".join(["cat"] * word_count)} for word_count in (9, 1, 5, 3)]
    runner = baseline_runner.PredictionRunner(trained_run().folder, rows, "fp32", is_tuned=True)
    lengths = sorted(runner.baseline.transform(**row).size for row in rows)
    timing = runner.measure_batches(batch_size=2, stride=2, offset=1)
    assert timing.examples_per_second == pytest.approx(4 * sum(lengths[2:]) / sum(lengths))
