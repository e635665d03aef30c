"""Times prompting against lm-evaluation-harness, with the same rows, few-shot examples and precision.

    python -m venv harness && harness/bin/pip install "lm-eval[hf]"
    python scripts/benchmark_prompting.py DATA --peer harness/bin/python

DATA contains a --data-dir directory for each task, with HellaSwag's rows already preprocessed. Both tools are timed
from rows in memory to their metrics, with the model loaded. The harness uses its fastest batch size for each task.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from benchmarks.recipes import write_jsonl

from finetune.cli.allocator import keep_freed_memory
from finetune.console import silence_progress

TASKS = ["lambada", "hellaswag", "piqa", "winogrande", "arc_easy"]
HARNESS_SCRIPT = Path(__file__).parent / "benchmarks" / "baseline" / "lm_eval_script.py"
HARNESS_METRIC_NAMES = {"accuracy": "acc", "accuracy_normalised": "acc_norm", "perplexity": "perplexity"}


def get_scored_split(task: str) -> str:
    """Return the name of the split that `task` is scored on."""
    return "test" if task == "lambada" else "validation"


def read_rows(task: str, data_directory: Path) -> list[dict]:
    """Return the rows of the scored split, in a seeded random order."""
    from finetune.data.readers.files import read_file
    from finetune.data.readers.table import ReadOptions
    from finetune.recipe import load_recipe

    path = getattr(load_recipe(task, data_dir=data_directory).data, get_scored_split(task))
    rows = [row for _, row in read_file(path, ReadOptions()).rows]
    if task == "piqa":
        labels = (data_directory / "valid-labels.lst").read_text().split()
        rows = [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]
    random.Random(0).shuffle(rows)
    return rows


@silence_progress()
def measure_finetune(task: str, arguments: argparse.Namespace, work_directory: Path) -> tuple[dict, dict]:
    """Return finetune's result, and the files that give the harness the same rows and few-shot examples."""
    from finetune.api.prompting import PromptScorer
    from finetune.jobs.prompting import prepare_prompting_job
    from finetune.metrics.external import ExternalMetrics

    rows = read_rows(task, arguments.data / task)
    shots = rows[: arguments.shots]
    rows = rows[arguments.shots :][: arguments.rows]
    data_paths = {"rows_path": write_jsonl(work_directory / f"{task}.jsonl", rows), "shots_path": None}
    overrides = [
        f"model={arguments.model}",
        f"data.{get_scored_split(task)}={data_paths['rows_path']}",
        f"prompt.shots={len(shots)}",
    ]
    if shots:
        overrides.append(f"data.train={write_jsonl(work_directory / 'fewshot_pool.jsonl', shots)}")
    job = prepare_prompting_job(task, overrides, arguments.data / task)
    if shots:
        selected_shots = [shots[int(shot.location.split()[-1]) - 1] for shot in job.shots]
        data_paths["shots_path"] = write_jsonl(work_directory / f"{task}-shots.jsonl", selected_shots)
    scorer = PromptScorer(job)
    log_likelihoods = []

    def score_records(records):
        scores = scorer(records)
        log_likelihoods.extend([choice.log_probability for choice in row] for row in scores)
        return scores

    start_time = time.perf_counter()
    evaluation = job.method.evaluate_records(
        job.splits[get_scored_split(task)].records, score_records, ExternalMetrics({})
    )
    return {
        "seconds": time.perf_counter() - start_time,
        "metrics": evaluation.metrics,
        "log_likelihoods": log_likelihoods,
    }, data_paths


def measure_harness(task: str, data_paths: dict, arguments: argparse.Namespace) -> dict:
    """Return the harness's result at its fastest batch size."""
    from finetune.backends.device import DeviceConfig

    device_config = DeviceConfig.from_options()
    request = {"model": arguments.model, "device": device_config.device.type, "precision": device_config.precision}
    request |= {"tasks": {task: data_paths}, "batch_sizes": arguments.batch_sizes}
    command = [arguments.harness_python, HARNESS_SCRIPT, json.dumps(request, default=str)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    results = [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]
    return min(results, key=lambda result: result["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--peer",
        dest="harness_python",
        metavar="PYTHON",
        required=True,
        help="the Python interpreter of an environment with lm-eval",
    )
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument("--rows", type=int, help="the size of a random sample of each task; default: all rows")
    parser.add_argument(
        "--shots", type=int, default=0, help="the number of few-shot examples, taken from rows that are not scored"
    )
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16])
    arguments = parser.parse_args()

    keep_freed_memory()
    print("| task | rows | seconds | harness (batch size) | × | max log-likelihood difference | finetune / harness |")
    print("|---|---|---|---|---|---|---|")
    total_seconds = np.zeros(2)
    with tempfile.TemporaryDirectory() as work_directory:
        for task in arguments.tasks:
            result, data_paths = measure_finetune(task, arguments, Path(work_directory))
            harness_result = measure_harness(task, data_paths, arguments)
            max_difference = np.abs(
                np.concatenate(result["log_likelihoods"]) - np.concatenate(harness_result["log_likelihoods"])
            ).max()
            scores = "; ".join(
                f"{name} {result['metrics'][name]:.4f} / {harness_result['metrics'][key]:.4f}"
                for name, harness_name in HARNESS_METRIC_NAMES.items()
                if (key := f"{harness_name},none") in harness_result["metrics"]
            )
            row_count = len(result["log_likelihoods"])
            seconds = result["seconds"]
            harness_seconds = harness_result["seconds"]
            total_seconds += seconds, harness_seconds
            print(
                f"| {task} | {row_count} | {seconds:.1f} | {harness_seconds:.1f} ({harness_result['batch_size']}) "
                f"| {harness_seconds / seconds:.2f} | {max_difference:.1g} | {scores} |",
                flush=True,
            )
    print(
        f"| all | | {total_seconds[0]:.1f} | {total_seconds[1]:.1f} | {total_seconds[1] / total_seconds[0]:.2f} | | |"
    )


if __name__ == "__main__":
    main()
