"""Writes the data files of benchmark recipes, and prepares their jobs."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from finetune.jobs.finetuning import FinetuningJob, prepare_finetuning_job
from finetune.jobs.pretraining import PretrainingJob, prepare_pretraining_job


def write_jsonl(path: Path, rows: Iterable[dict]) -> Path:
    """Write `rows` to `path` as JSON Lines, and return `path`."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def prepare_job(
    recipe_path: Path, overrides: Sequence[str] = (), *, is_pretraining: bool
) -> FinetuningJob | PretrainingJob:
    """Return the pre-training or fine-tuning job of a recipe, with its data tokenized."""
    if is_pretraining:
        return prepare_pretraining_job(recipe_path, overrides)
    return prepare_finetuning_job(recipe_path, overrides)


def get_lm_weight(job: FinetuningJob | PretrainingJob) -> float:
    """Return the coefficient of the LM loss in the objective of `job`."""
    return job.recipe.train.lm_weight if isinstance(job, FinetuningJob) else 1.0
