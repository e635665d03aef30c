"""Selects GPU benchmarks, runs them group by group, and records their results."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu import attention, command, prediction, training
from benchmarks.gpu.common import BaseBenchmark, BenchmarkOptions
from benchmarks.gpu.results import compute_speedups, format_result, format_speedup
from benchmarks.gpu.scheduler import run_benchmarks
from benchmarks.gpu.workloads import BASELINES, COMPILED, CUDA_GRAPHS, FINETUNE, TRAINING_WORKLOADS, UNCOMPILED

IMPLEMENTATIONS = (FINETUNE, *BASELINES)
WORKLOAD_GROUPS = {  # workload → group
    **{name: workload.group for name, workload in TRAINING_WORKLOADS.items()},
    **dict.fromkeys(["predict", "command", "attention"], "other"),
}
GROUP_ORDER = ("small", "other", "pretrain", "large")
MAX_COMPILE_THREAD_COUNT = 8


def build_benchmarks(
    name: str, implementations: Sequence[str], compile_modes: Sequence[str], options: BenchmarkOptions
) -> list[BaseBenchmark]:
    """Return the benchmarks of workload `name`: finetune in each of `compile_modes`, and the selected baselines."""
    has_finetune = FINETUNE in implementations
    has_uncompiled = UNCOMPILED in implementations
    modes = {f"{FINETUNE} compile={mode}": mode for mode in compile_modes if has_finetune}
    if name == "attention":
        return [attention.AttentionBenchmark(name, FINETUNE, options)] if has_finetune else []
    if name == "predict":
        benchmarks = [prediction.FinetunePrediction(name, FINETUNE, options)] if has_finetune else []
        return benchmarks + ([prediction.BaselinePrediction(name, UNCOMPILED, options)] if has_uncompiled else [])
    if name == "command":
        benchmarks = [command.FinetuneCommand(name, label, options, mode) for label, mode in modes.items()]
        return benchmarks + ([command.BaselineCommand(name, UNCOMPILED, options)] if has_uncompiled else [])
    benchmarks = [training.FinetuneTraining(name, label, options, mode) for label, mode in modes.items()]
    baselines = [baseline for baseline in TRAINING_WORKLOADS[name].baselines if baseline in implementations]
    return benchmarks + [training.BaselineTraining(name, baseline, options) for baseline in baselines]


def group_benchmarks(benchmarks: Sequence[BaseBenchmark]) -> list[list[BaseBenchmark]]:
    """Return the groups that warm up in parallel, each in measurement order, with the cores divided among them."""
    groups = defaultdict(list)
    for benchmark in benchmarks:
        groups[WORKLOAD_GROUPS[benchmark.workload_name]].append(benchmark)
    for group in groups.values():
        group.sort(key=lambda benchmark: benchmark.implementation != CUDA_GRAPHS)  # their pools use the most memory
        compiling_count = sum(
            benchmark.implementation in (COMPILED, CUDA_GRAPHS, f"{FINETUNE} compile=true") for benchmark in group
        )
        thread_count = min(MAX_COMPILE_THREAD_COUNT, math.ceil((os.cpu_count() or 1) / max(1, compiling_count)))
        for benchmark in group:
            benchmark.options = replace(benchmark.options, compile_thread_count=thread_count)
    return [groups[name] for name in GROUP_ORDER if name in groups]


def run_suite(
    benchmarks: Sequence[BaseBenchmark],
    environment: dict[str, str],
    output_path: Path | None,
    warmup_timeout: float,
    measurement_timeout: float,
) -> list[dict]:
    """Run `benchmarks`, print each result as it arrives, and print the speedups after each group.

    Args:
        benchmarks: From `build_benchmarks`.
        environment: The device and library versions, to be stored with the results.
        output_path: A JSON file with `environment`, `results` and `speedups`, rewritten after each result.
        warmup_timeout: Seconds for the parallel warm-up of each group.
        measurement_timeout: Seconds for each measurement.

    Returns:
        One result for each benchmark. A failed benchmark's result has the key `error`.
    """
    results = []
    for group in group_benchmarks(benchmarks):
        for benchmark, measurements in run_benchmarks(group, warmup_timeout, measurement_timeout):
            result = {"workload": benchmark.workload_name, "implementation": benchmark.implementation} | measurements
            results.append(result)
            print(format_result(result), flush=True)
            if output_path:
                content = {"environment": environment, "results": results, "speedups": compute_speedups(results)}
                output_path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        for speedup in compute_speedups(results[-len(group) :]):
            print(format_speedup(speedup), flush=True)
    return results
