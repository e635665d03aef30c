"""Selects the rows that every implementation of a workload uses, and writes recipes for them."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.cpu.workloads import GPT2, Workload
from benchmarks.recipes import write_jsonl
from finetune.jobs.finetuning import FinetuningJob, prepare_finetuning_job
from finetune.transforms import Tokenizer

VALIDATION_ROW_COUNT = 4
COPIED_SETTINGS = {"batch_size", "lr", "lm_weight", "dropout", "precision", "head"}
MIN_ARTICLE_TOKENS = 100
RESERVED_TOKEN_COUNT = 4  # for control tokens, and for decoded text that tokenizes differently


def prepare_full_job(workload: Workload, data_directory: Path) -> FinetuningJob:
    """Return the job of the workload's recipe, on its whole dataset."""
    name, *overrides = workload.recipe.split()
    if name == "race":  # its validation articles are enough, and load much faster
        overrides += ["data.makers.train=dev/high", "data.makers.validation=dev/middle", "data.test=null"]
    overrides.append(f"train.precision={workload.precision}")
    return prepare_finetuning_job(name, overrides, data_directory / workload.data_subdirectory)


def select_length_groups(job: FinetuningJob, row_count: int, group_size: int) -> list[int]:
    """Return the indices of groups of similar length, from evenly spaced quantiles of the training split.

    A baseline that groups this sample by length pads as little as it would on the whole split.
    """
    sorted_indices = sorted(range(len(job.train_examples)), key=job.train_examples.lengths.__getitem__)
    group_count = row_count // group_size
    last_start = len(sorted_indices) - group_size
    starts = [int((group_index + 0.5) / group_count * last_start) for group_index in range(group_count)]
    return [index for start in starts for index in sorted_indices[start : start + group_size]]


def select_evenly_spaced_rows(rows: list[dict], row_count: int) -> list[dict]:
    """Return `row_count` evenly spaced rows."""
    return rows[:: len(rows) // row_count][:row_count]


def get_train_rows(job: FinetuningJob, indices: Iterable[int]) -> list[dict]:
    """Return the labeled rows at `indices` of the training split."""
    records = job.splits["train"].split.records
    return [records[index].inputs | {"label": records[index].label} for index in indices]


def get_all_rows(job: FinetuningJob) -> list[dict]:
    """Return the labeled rows of every split in file order, which keeps an article's questions together."""
    return [record.inputs | {"label": record.label} for split in job.splits.values() for record in split.split.records]


def remove_label(row: dict) -> dict:
    """Return the inputs of a labeled row."""
    return {column: value for column, value in row.items() if column != "label"}


def build_long_rows(data_directory: Path, row_count: int, token_count: int) -> list[dict]:
    """Return unlabeled texts of just under `token_count` tokens, sliced from RACE's concatenated articles."""
    article_count = row_count * token_count // MIN_ARTICLE_TOKENS
    paths = sorted((data_directory / "race" / "dev" / "high").iterdir())[:article_count]
    tokenizer = Tokenizer.from_pretrained(GPT2)
    length = token_count - RESERVED_TOKEN_COUNT
    token_ids = tokenizer.encode(" ".join(json.loads(path.read_bytes())["article"] for path in paths))
    return [{"text": tokenizer.backend.decode(token_ids[index * length :][:length])} for index in range(row_count)]


def write_recipe(job: FinetuningJob, rows: list[dict], parent_directory: Path, **train_settings: object) -> Path:
    """Write a recipe with the job's model and settings on `rows`. Unlabeled rows make a pre-training recipe."""
    recipe = job.recipe
    output_directory = Path(tempfile.mkdtemp(dir=parent_directory))
    content = {
        "model": recipe.model,
        "lora": recipe.lora and recipe.lora.model_dump(),
        "data": {"train": "train.jsonl", "validation": "validation.jsonl"},
        "train": recipe.train.model_dump(include=COPIED_SETTINGS) | train_settings,
    }
    validation_rows = [{"text": "One more document."}]
    if "label" in rows[0]:
        content["task"] = recipe.task
        content["data"]["answers"] = recipe.data.answers
        validation_rows = rows[:VALIDATION_ROW_COUNT]
    write_jsonl(output_directory / "train.jsonl", rows)
    write_jsonl(output_directory / "validation.jsonl", validation_rows)
    recipe_path = output_directory / "recipe.yaml"
    recipe_path.write_text(json.dumps(content), encoding="utf-8")
    return recipe_path


def write_training_sample(workload: Workload, data_directory: Path, parent_directory: Path) -> Path:
    """Write the recipe of a `train` or `pretrain` workload, and return its path."""
    job = prepare_full_job(workload, data_directory)
    row_count = workload.row_count
    if workload.kind == "pretrain":
        rows = build_long_rows(data_directory, row_count, token_count=1024)
        return write_recipe(job, rows, parent_directory, batch_size=row_count)
    indices = select_length_groups(job, row_count, max(workload.baseline_batch_sizes))
    return write_recipe(job, get_train_rows(job, indices), parent_directory)
