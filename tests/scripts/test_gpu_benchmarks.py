"""The GPU benchmarks, at tiny sizes on a CPU."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from benchmarks.gpu import common, results, scheduler, suite

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize("name", [name for name in suite.WORKLOAD_GROUPS if name != "command"])
def test_workload_runs_with_finetune_and_uncompiled_baseline(name, tmp_path):
    benchmarks = suite.build_benchmarks(
        name, ["finetune", "uncompiled"], ["auto"], common.BenchmarkOptions("cpu", tmp_path)
    )
    token_counts = set()
    for benchmark in benchmarks:
        benchmark.warm_up()
        result = benchmark.run_measurement()
        assert min(result["pattern_seconds"].values() if name == "attention" else [result["seconds"]]) > 0
        token_counts.add(round(result.get("tokens_per_second", 0) * result.get("seconds", 0)))
    assert len(token_counts) == 1


def test_script_writes_results_and_profile_without_datasets_or_evaluate(tmp_path):
    for module in ("datasets", "evaluate"):  # a None entry in sys.modules makes the import fail, in subprocesses too
        with (tmp_path / "sitecustomize.py").open("a") as file:
            print(f"import sys; sys.modules[{module!r}] = None", file=file)
    python_path = os.pathsep.join([str(tmp_path), str(SCRIPTS_DIRECTORY.parent)])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": python_path}
    arguments = ["time", "rte", "command", "--output", tmp_path / "results.json", "--profile", tmp_path]
    subprocess.run([sys.executable, SCRIPTS_DIRECTORY / "check_gpu.py", *arguments], env=environment, check=True)

    content = json.loads((tmp_path / "results.json").read_bytes())
    seconds = [result["seconds"] for result in content["results"]]
    speedups = [speedup["speedup"] for speedup in content["speedups"]]
    assert speedups == pytest.approx([seconds[1] / seconds[0], seconds[3] / seconds[2]])
    assert "aten::" in (tmp_path / "kernels.txt").read_text()


def test_scheduler_continues_after_exception_crash_and_timeout():
    def build_benchmark(warm_up=dict, run_measurement=dict):
        return SimpleNamespace(warm_up=warm_up, run_measurement=run_measurement)

    benchmarks = {
        "exception": build_benchmark(warm_up=partial(int, "not a number")),
        "crash": build_benchmark(run_measurement=partial(os._exit, 3)),
        "timeout": build_benchmark(
            run_measurement=partial(subprocess.run, [sys.executable, "-c", "import time; time.sleep(600)"])
        ),
        "success": build_benchmark(run_measurement=partial(dict, seconds=1.5)),
    }
    benchmark_results = list(
        scheduler.run_benchmarks(list(benchmarks.values()), warmup_timeout=120, measurement_timeout=3)
    )
    assert [benchmark for benchmark, _ in benchmark_results] == list(benchmarks.values())
    assert ["error" in result for _, result in benchmark_results] == [True, True, True, False]
    assert benchmark_results[-1][1]["seconds"] == 1.5


def test_scheduler_kills_worker_after_warmup_timeout():
    benchmark = SimpleNamespace(warm_up=partial(subprocess.run, [sys.executable, "-c", "import time; time.sleep(600)"]))
    [(_, result)] = scheduler.run_benchmarks([benchmark], warmup_timeout=0.5, measurement_timeout=1)
    assert list(result) == ["error"]


def test_steady_state_time_is_median_after_warmup_epochs(monkeypatch):
    epoch_seconds = iter([9.0, 5.0, 1.0, 3.0, 1.2])
    monkeypatch.setattr(common, "measure_seconds", lambda function, device: next(epoch_seconds))
    assert common.measure_epochs(lambda: None, "cpu")["seconds"] == 1.2


def test_speedup_uses_fastest_baseline_of_same_workload_and_lists_failures():
    [speedup] = results.compute_speedups(
        [
            {"workload": "rte", "implementation": "finetune", "seconds": 2.0, "cold_seconds": 4.0},
            {"workload": "rte", "implementation": "uncompiled", "seconds": 9.0},
            {"workload": "rte", "implementation": "compiled", "seconds": 5.0},
            {"workload": "rte", "implementation": "cuda-graphs", "error": "timeout"},
            {"workload": "race", "implementation": "compiled", "seconds": 1.0},
        ]
    )
    assert (speedup["speedup"], speedup["cold_speedup"]) == (2.5, 1.25)
    assert (speedup["baseline"], speedup["failed_baselines"]) == ("compiled", ["cuda-graphs"])
