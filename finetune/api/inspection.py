"""Summarizes a recipe's data as the model receives it."""

import statistics
from itertools import combinations
from pathlib import Path
from typing import Any

from finetune.data.labeled.records import Record
from finetune.data.labeled.splits import normalize_texts
from finetune.data.labeled.targets import Target
from finetune.errors import ErrorCollector
from finetune.jobs.finetuning import TokenizedSplit, prepare_finetuning_job
from finetune.jobs.pretraining import PretrainingJob, prepare_pretraining_job
from finetune.recipe import Overrides, RecipeLike, list_overrides, read_recipe
from finetune.recipe.schema import LANGUAGE_MODELING
from finetune.transforms import Transform

MAX_REPORTED_CONFLICTS = 5


def inspect(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    rows: int = 3,
    data_dir: str | Path | None = None,
    transform: type[Transform] | None = None,
) -> dict[str, Any]:
    """Read and tokenize a recipe's data without loading weights.

    Args:
        recipe: A recipe file, a built-in recipe's name, or a mapping.
        overrides: Changes to the recipe, each as `key=value`.
        rows: The number of training rows to return with their tokens.
        data_dir: A directory with the dataset's original files.
        transform: A custom transform class that replaces the task's.

    Returns:
        The report that `finetune inspect --json` prints: each split's size, labels and lengths, the overlap between
        splits, and the first training rows.

    Raises:
        UserError: If the recipe or its data is invalid.
    """
    overrides = list_overrides(overrides)
    if read_recipe(recipe, overrides, data_dir, ErrorCollector(), LANGUAGE_MODELING).task == LANGUAGE_MODELING:
        return _inspect_corpus(prepare_pretraining_job(recipe, overrides, data_dir), rows)
    job = prepare_finetuning_job(recipe, overrides, data_dir, transform)
    train_split = job.splits["train"]
    sequences = [example.sequences for example in train_split.examples[:rows]]
    return {
        "model": job.recipe.model,
        "task": job.recipe.task,
        "target": job.target.kind,
        "whole_number_labels": job.target.has_ambiguous_integer_labels
        and all(map(_has_integer_label, train_split.split.records)),
        "max_length": job.transform.max_length,
        "splits": {name: _summarize_split(split, job.target, job.recipe.task) for name, split in job.splits.items()},
        "overlap": _count_overlap(job.splits),
        "rows": [{**record.inputs, "label": record.label} for record in train_split.split.records[:rows]],
        "token_ids": sequences,
        "tokens": [[job.transform.tokenizer.convert_ids_to_tokens(ids) for ids in example] for example in sequences],
    }


def _count_overlap(splits: dict[str, TokenizedSplit]) -> dict[str, int]:
    """Count, for each pair of splits, the rows of the second whose texts also occur in the first."""
    texts = {name: [normalize_texts(record) for record in split.split.records] for name, split in splits.items()}
    overlap = {}
    for first_name, second_name in combinations(texts, 2):
        first_texts = set(texts[first_name])
        overlap[f"{first_name} and {second_name}"] = sum(text in first_texts for text in texts[second_name])
    return overlap


def _inspect_corpus(job: PretrainingJob, row_count: int) -> dict[str, Any]:
    tokenizer = job.model_spec.tokenizer
    sequences = [example.sequences for example in job.train_examples[:row_count]]
    return {
        "model": job.recipe.model,
        "task": LANGUAGE_MODELING,
        "target": "next token",
        "max_length": job.recipe.data.max_length,
        "splits": {
            name: {
                "examples": len(corpus),
                "labels": {},
                "documents": corpus.document_count,
                "withheld": corpus.excluded_document_count,
                "tokens": corpus.token_count,
            }
            for name, corpus in job.splits.items()
        },
        "rows": [{"text": tokenizer.backend.decode(ids)} for (ids,) in sequences],
        "token_ids": sequences,
        "tokens": [[tokenizer.convert_ids_to_tokens(ids)] for (ids,) in sequences],
    }


def _has_integer_label(record: Record) -> bool:
    return record.label.removeprefix("-").isdigit()


def _summarize_split(tokenized_split: TokenizedSplit, target: Target, task: str) -> dict[str, Any]:
    examples, records = tokenized_split.examples, tokenized_split.split.records
    encoded_labels = tokenized_split.targets

    first_indices: dict[tuple[str, ...], int] = {}
    conflicts = []
    for index, record in enumerate(records):
        first_index = first_indices.setdefault(normalize_texts(record, ordered=task != "similarity"), index)
        if encoded_labels[first_index] != encoded_labels[index]:
            conflicts.append([records[first_index].location, record.location])
    return {
        "examples": len(examples),
        "labels": dict(target.count_labels(records).most_common()),
        "unlabelled": tokenized_split.split.unlabeled_count,
        "filtered": tokenized_split.split.filtered_count,
        "empty": tokenized_split.split.empty_count,
        "truncated": examples.truncated_count,
        "windowed": examples.windowed_count,
        "duplicates": len(records) - len(first_indices),
        "conflicts": len(conflicts),
        "first_conflicts": conflicts[:MAX_REPORTED_CONFLICTS],
        "tokens": examples.token_count,
        "median_length": statistics.median_low(examples.lengths),
        "max_length": max(examples.lengths),
    }
