"""Trains one recipe with several seeds, and aggregates the metrics."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from finetune.api.training import lock_on_main_process, prepare_job, resolve_run_directory, run_job
from finetune.backends.process_environment import is_main_process
from finetune.errors import UserError
from finetune.recipe import Overrides, RecipeLike
from finetune.recipe.schema import MAX_SEED
from finetune.reporting.page import write_run_report
from finetune.runs.atomic_io import write_json
from finetune.runs.folder import MANIFEST_FILE, METRICS_FILE, SEED_PREFIX, StoredRun, list_seed_directories
from finetune.runs.locking import is_empty_directory, make_exists_error
from finetune.training.activation_store import share_activation_store
from finetune.transforms import Transform

SEED_STATISTICS_FILE = "spread.json"

type SeedStatistics = dict[str, dict[str, dict[str, float]]]  # indexed by split, metric and statistic


def train_seeds(
    recipe: RecipeLike,
    n: int,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    transform: type[Transform] | None = None,
    quiet: bool = False,
    resume: bool = False,
    pretraining: bool = False,
) -> SeedStatistics:
    """Train `n` seeds, starting at `train.seed`, each into `out/seed-N`. The data is read and tokenized once.

    Args:
        recipe: A path, a built-in recipe's name or a dict.
        n: The number of seeds, at least 2.
        overrides: Recipe overrides: one `key=value` string, a list of them or a dict.
        out: The output directory; by default in `runs/`.
        data_dir: The directory of the dataset's original files.
        transform: A transform class to use in place of the task's.
        quiet: Whether to hide progress.
        resume: Whether to finish the seeds that `out` already contains.
        pretraining: Whether to train language models, as `pretrain` does.

    Returns:
        The `mean`, `deviation`, `min` and `max` across seeds, by split and metric. Empty except in the main process.

    Raises:
        UserError: If `n`, the recipe or its data is invalid, or `out` is not empty and cannot be resumed.
    """
    if n < 2:
        raise UserError(f"n must be at least 2 to compute a standard deviation, got {n}.")
    output_directory = resolve_run_directory(recipe, out, pretraining)
    if is_main_process() and not is_empty_directory(output_directory):
        _validate_seed_directories(output_directory, resume)
    resumed_directory = next(iter(list_seed_directories(output_directory)), None) if resume else None
    # The job depends on data.seed, not train.seed.
    job = prepare_job(recipe, overrides, data_dir, transform, pretraining, resumed_directory)
    first_seed = job.recipe.train.seed
    if first_seed + n - 1 > MAX_SEED:
        raise UserError(f"train.seed={first_seed} with {n} seeds exceeds the largest seed, {MAX_SEED}.")

    run_directories = {seed: output_directory / f"{SEED_PREFIX}{seed}" for seed in range(first_seed, first_seed + n)}
    with share_activation_store():
        for seed, run_directory in run_directories.items():
            train_config = job.recipe.train.model_copy(update={"seed": seed})
            seed_recipe = job.recipe.model_copy(update={"train": train_config})
            with lock_on_main_process(run_directory, resume):
                run_job(replace(job, recipe=seed_recipe), run_directory, quiet)
    if not is_main_process():
        return {}

    runs = [StoredRun.open(run_directory) for run_directory in run_directories.values()]
    seed_statistics = _aggregate_metrics(runs)
    mean_metrics = {
        split: {metric: summary["mean"] for metric, summary in summaries.items()}
        for split, summaries in seed_statistics.items()
    }
    write_json(output_directory / METRICS_FILE, mean_metrics)
    write_json(output_directory / SEED_STATISTICS_FILE, seed_statistics)
    write_run_report(output_directory, runs)
    return seed_statistics


def _validate_seed_directories(output_directory: Path, resume: bool) -> None:
    """Raise `UserError` unless `resume` is set and every `seed-N` subdirectory is empty or a run.

    Otherwise another program's `metrics.json` in `output_directory` could be overwritten.
    """
    seed_directories = list_seed_directories(output_directory)
    are_all_runs = all(is_empty_directory(path) or (path / MANIFEST_FILE).is_file() for path in seed_directories)
    if not (seed_directories and are_all_runs):
        raise make_exists_error(output_directory)
    if not resume:
        raise make_exists_error(output_directory, "Add --resume to finish its seeds, or choose")


def _aggregate_metrics(runs: Sequence[StoredRun]) -> SeedStatistics:
    metrics_by_run = [run.metrics for run in runs]
    seed_statistics = {}
    for split, metric_names in metrics_by_run[0].items():
        if all(split in metrics for metrics in metrics_by_run):  # a resumed seed may have no `estimate`
            seed_statistics[split] = {
                name: _compute_statistics([metrics[split][name] for metrics in metrics_by_run]) for name in metric_names
            }
    return seed_statistics


def _compute_statistics(values: Sequence[float]) -> dict[str, float]:
    return {
        "mean": statistics.fmean(values),
        "deviation": statistics.stdev(values),
        "min": min(values),
        "max": max(values),
    }
