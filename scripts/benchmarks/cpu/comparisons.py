"""Times every implementation of a workload.

The implementations are finetune's `command` and `python` interfaces, and transformers as `default`, `tuned`, and
`tuned_malloc` (tuned, with glibc keeping freed memory).
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.baseline.model import get_compute_dtype
from benchmarks.cpu import baseline_runner, finetune_runner, samples
from benchmarks.cpu.finetune_runner import FINETUNE_COMMAND, TrainingProcess, run_command
from benchmarks.cpu.measurement import Timing, measure_interleaved, measure_matmul_rate
from benchmarks.cpu.workloads import Workload
from benchmarks.flops import count_epoch_flops, count_forward_flops
from benchmarks.measurement import run_in_subprocess
from benchmarks.recipes import prepare_job, write_jsonl
from finetune.backends.device import has_int8
from finetune.inference.streaming import STREAM_BATCH_SIZE
from finetune.jobs.finetuning import FinetuningJob
from finetune.transforms.prefix_sharing import group_by_prefix

MINIMAL_SCRIPT = Path(__file__).parents[1] / "baseline" / "minimal_script.py"
ROUND_COUNT = 2
STARTUP_ROUND_COUNT = 3
BATCH_SIZE_SEARCH_STRIDE = 12  # every 12th batch is enough to choose a batch size


@dataclass
class Comparison:
    """The results of one workload. A `scaling` workload's keys are input sizes, and its example is a whole input."""

    timings: dict[str, Timing] = field(default_factory=dict)  # by implementation
    flops_per_example: dict[str, float] = field(default_factory=dict)  # under the key `finetune`
    matmul_rate: float = 0.0


def compare_implementations(workload: Workload, data_directory: Path, work_directory: Path) -> Comparison:
    """Run `workload` on the datasets in `data_directory`, with temporary files in `work_directory`."""
    comparison_function = {
        "train": _compare_training,
        "pretrain": _compare_training,
        "predict": _compare_prediction,
        "predict-one": _compare_single_predictions,
        "start-train": _compare_startup,
        "start-predict": _compare_startup,
        "scaling": _measure_scaling,
    }[workload.kind]
    comparison = run_in_subprocess(comparison_function, workload, data_directory, work_directory)
    comparison.matmul_rate = run_in_subprocess(measure_matmul_rate, get_compute_dtype("cpu", workload.precision))
    return comparison


def _measure_tuned_malloc(
    measure_baseline: Callable[[int], Timing],
    measure_finetune: Callable[[int], Timing],
    earlier_finetune_timing: Timing,
) -> Timing:
    """Time a final round, since the malloc setting is irreversible. Correct for drift with finetune's throughput."""
    baseline_runner.disable_malloc_trimming()
    measure_baseline(0)  # grows the heap
    timings = measure_interleaved({"baseline": measure_baseline, "finetune": measure_finetune}, round_count=1)
    drift = timings["finetune"].examples_per_second / earlier_finetune_timing.examples_per_second
    return replace(timings["baseline"], examples_per_second=timings["baseline"].examples_per_second / drift)


def _compare_training(workload: Workload, data_directory: Path, work_directory: Path) -> Comparison:
    recipe_path = samples.write_training_sample(workload, data_directory, work_directory)
    timings = {}
    is_pretraining = workload.kind == "pretrain"
    if workload.precision != "fp32":  # in fp32 the default baseline is redundant with the tuned one
        timings["default"] = run_in_subprocess(baseline_runner.measure_default_training, recipe_path, is_pretraining)
    tuned_baseline = baseline_runner.TunedTraining(recipe_path, is_pretraining, workload.baseline_batch_sizes)
    command_process = TrainingProcess("command", workload.kind, recipe_path, timed_epoch_count=ROUND_COUNT + 1)
    python_process = TrainingProcess("python", workload.kind, recipe_path, timed_epoch_count=ROUND_COUNT)
    implementations = {
        "python": lambda _: python_process.measure_epoch(),
        "compiled": lambda _: tuned_baseline.measure_epoch(is_compiled=True),
        "command": lambda _: command_process.measure_epoch(),
        "uncompiled": lambda _: tuned_baseline.measure_epoch(is_compiled=False),
    }
    timings |= measure_interleaved(implementations, ROUND_COUNT)

    compiled_timing = timings.pop("compiled")
    uncompiled_timing = timings.pop("uncompiled")
    is_compiled = compiled_timing.examples_per_second > uncompiled_timing.examples_per_second
    compile_seconds = (
        tuned_baseline.first_compiled_epoch_seconds - tuned_baseline.example_count / compiled_timing.examples_per_second
    )
    compilation_summary = f"compiled in {compile_seconds:.0f} s" if is_compiled else "uncompiled"
    setup = f"micro-batch {tuned_baseline.microbatch_size}, {compilation_summary}"
    timings["tuned"] = replace(compiled_timing if is_compiled else uncompiled_timing, setup=setup)
    timings["python"] = replace(timings["python"], peak_gb=python_process.finish_run())
    timings["tuned_malloc"] = _measure_tuned_malloc(
        lambda _: tuned_baseline.measure_epoch(is_compiled), implementations["command"], timings["command"]
    )
    timings["command"] = replace(timings["command"], peak_gb=command_process.finish_run())
    epoch_flops = count_epoch_flops(prepare_job(recipe_path, is_pretraining=is_pretraining))
    return Comparison(timings, {"finetune": epoch_flops / tuned_baseline.example_count})


def _count_prediction_flops(job: FinetuningJob, rows: list[dict]) -> float:
    """Return the FLOPs of predicting `rows`, with common prefixes computed once in each streamed chunk."""
    trees = []
    for examples in batched(job.transform.encode_all(map(samples.remove_label, rows)), STREAM_BATCH_SIZE):
        sequences = [sequence for example in examples for sequence in example.sequences]
        trees += group_by_prefix(sequences, sys.maxsize)[0]
    return sum(count_forward_flops(job.model_spec.config, trees, has_lm_loss=False))


def _train_one_step(job: FinetuningJob, work_directory: Path) -> Path:
    """Return a run directory to predict with. A classifier gets enough rows to include most labels."""
    row_count = 300 if job.target.output_count else 4
    rows = samples.get_train_rows(job, range(0, len(job.train_examples), len(job.train_examples) // row_count))
    recipe_path = samples.write_recipe(job, rows, work_directory, max_steps=1, batch_size=2, lm_weight=0)
    run_command([*FINETUNE_COMMAND, "train", recipe_path, "--out", work_directory / "run"])
    return work_directory / "run"


def _compare_prediction(workload: Workload, data_directory: Path, work_directory: Path) -> Comparison:
    """Per round, finetune predicts one chunk of the rows, and the baseline an equal fraction of its sorted batches."""
    job = samples.prepare_full_job(workload, data_directory)
    row_count = workload.row_count
    precision = workload.precision
    run_directory = _train_one_step(job, work_directory)
    rows = samples.get_all_rows(job)
    rows = samples.select_evenly_spaced_rows(rows, row_count) if job.target.output_count else rows[:row_count]
    round_count = max(ROUND_COUNT, row_count // STREAM_BATCH_SIZE)
    chunks = [list(chunk) for chunk in batched(rows, len(rows) // round_count)]
    tuned_baseline = baseline_runner.PredictionRunner(run_directory, rows, precision, is_tuned=True)

    def measure_batch_size(size: int) -> float:
        return tuned_baseline.measure_batches(
            size, BATCH_SIZE_SEARCH_STRIDE, BATCH_SIZE_SEARCH_STRIDE // 2
        ).examples_per_second

    batch_size = max(workload.baseline_batch_sizes, key=measure_batch_size)
    measure_command = partial(finetune_runner.measure_command_prediction, run_directory)
    implementations = {
        "python": lambda index: finetune_runner.measure_python_prediction(run_directory, [chunks[index]], precision),
        "tuned": partial(tuned_baseline.measure_batches, batch_size, round_count),
        "command": lambda index: measure_command(chunks[index], precision),
    }
    if precision != "fp32" and has_int8(torch.device("cpu")):
        implementations["int8"] = lambda index: measure_command(chunks[index], "int8")
    timings = measure_interleaved(implementations, round_count)
    measure_half_round = partial(tuned_baseline.measure_batches, batch_size, 2 * round_count)
    timings["tuned_malloc"] = _measure_tuned_malloc(measure_half_round, implementations["command"], timings["command"])
    if precision != "fp32":
        timings["default"] = run_in_subprocess(
            baseline_runner.measure_default_prediction, run_directory, rows, workload.baseline_batch_sizes[0]
        )
    return Comparison(
        timings, {"finetune": fmean(_count_prediction_flops(job, chunk) / len(chunk) for chunk in chunks)}
    )


def _compare_single_predictions(workload: Workload, data_directory: Path, work_directory: Path) -> Comparison:
    job = samples.prepare_full_job(workload, data_directory)
    precision = workload.precision
    run_directory = _train_one_step(job, work_directory)
    rows = samples.select_evenly_spaced_rows(samples.get_all_rows(job), workload.row_count)
    row_batches = [[row] for row in rows]
    tuned_baseline = baseline_runner.PredictionRunner(run_directory, rows, precision, is_tuned=True)
    implementations = {
        "python": lambda _: finetune_runner.measure_python_prediction(run_directory, row_batches, precision),
        "tuned": lambda _: tuned_baseline.measure_single_texts(),
    }
    timings = measure_interleaved(implementations, ROUND_COUNT)
    timings["tuned_malloc"] = _measure_tuned_malloc(
        implementations["tuned"], implementations["python"], timings["python"]
    )
    timings["default"] = run_in_subprocess(baseline_runner.measure_default_prediction, run_directory, rows, None)
    return Comparison(timings, {"finetune": fmean(_count_prediction_flops(job, batch) for batch in row_batches)})


def _compare_startup(workload: Workload, data_directory: Path, work_directory: Path) -> Comparison:
    """Time each process from its start to its first step or prediction. The minimum over the rounds is reported."""
    job = samples.prepare_full_job(workload, data_directory)
    subcommand = workload.kind.removeprefix("start-")
    rows = samples.get_all_rows(job)
    is_training = subcommand == "train"
    output_path = work_directory / "output.jsonl"
    input_path = write_jsonl(work_directory / "rows.jsonl", rows if is_training else rows[:1])
    source = samples.write_recipe(job, rows, work_directory) if is_training else _train_one_step(job, work_directory)
    baseline_command = [sys.executable, MINIMAL_SCRIPT, subcommand, job.recipe.model, input_path, output_path]
    usages = {"tuned": [], "command": []}
    for index in range(STARTUP_ROUND_COUNT):
        usages["tuned"].append(run_command(baseline_command, output_path))
        run_directory = work_directory / f"run-{index}"
        arguments = ["--out", run_directory] if is_training else [input_path, "--out", output_path]
        first_output_path = run_directory / "log.jsonl" if is_training else output_path
        usages["command"].append(run_command([*FINETUNE_COMMAND, subcommand, source, *arguments], first_output_path))
    fastest_usages = {name: min(round_usages) for name, round_usages in usages.items()}
    return Comparison({name: Timing(1 / usage.seconds, usage.peak_gb) for name, usage in fastest_usages.items()})


def _measure_scaling(workload: Workload, data_directory: Path, work_directory: Path) -> Comparison:
    """Time the command alone, on pairs of a small and a large input."""
    job = samples.prepare_full_job(workload, data_directory)
    comparison = Comparison()
    run_directory = _train_one_step(job, work_directory)
    all_rows = samples.get_all_rows(job)

    def record_input(title: str, timing: Timing, flops: float, row_count: int) -> None:
        comparison.timings[title] = Timing(timing.examples_per_second / row_count, timing.peak_gb)
        comparison.flops_per_example[title] = flops

    def measure_training(title: str, subcommand: str, rows: list[dict], **train_settings: object) -> None:
        recipe_path = samples.write_recipe(job, rows, work_directory, **train_settings)
        process = TrainingProcess("command", subcommand, recipe_path, timed_epoch_count=1)
        timing = replace(process.measure_epoch(), peak_gb=process.finish_run())
        flops = count_epoch_flops(prepare_job(recipe_path, is_pretraining=subcommand == "pretrain"))
        record_input(title, timing, flops, len(rows))

    def measure_prediction(title: str, rows: list[dict]) -> None:
        timing = finetune_runner.measure_command_prediction(run_directory, rows, "auto")
        record_input(title, timing, _count_prediction_flops(job, rows), len(rows))

    for row_count in (32, 320):
        measure_training(
            f"training on {row_count} texts", "train", samples.select_evenly_spaced_rows(all_rows, row_count)
        )
    for token_count in (256, 1024):
        long_rows = samples.build_long_rows(data_directory, 2, token_count)
        measure_training(f"pre-training on 2 texts of {token_count:,} tokens", "pretrain", long_rows, batch_size=2)
    for row_count in (400, 4000):
        measure_prediction(f"predicting {row_count:,} texts", samples.select_evenly_spaced_rows(all_rows, row_count))
    for token_count in (256, 1024):
        long_rows = samples.build_long_rows(data_directory, 32, token_count)
        measure_prediction(f"predicting 32 texts of {token_count:,} tokens", long_rows)
    return comparison
