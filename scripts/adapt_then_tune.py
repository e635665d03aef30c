"""Measures the gain from pre-training on a task's unlabeled text: BANKING77, with five labeled rows per class."""

import argparse
import csv
import random
from collections import defaultdict
from pathlib import Path

import finetune
from finetune.cli.allocator import keep_freed_memory

LABELED_ROWS_PER_CLASS, VALIDATION_ROWS_PER_CLASS = 5, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory of train.csv and test.csv")
    parser.add_argument("output_directory", type=Path, help="the parent directory of the three runs")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    arguments = parser.parse_args()

    with (arguments.data_directory / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    rows_by_class = defaultdict(list)
    for row in rows:
        rows_by_class[row["category"]].append(row)
    validation_rows = [row for class_rows in rows_by_class.values() for row in class_rows[:VALIDATION_ROWS_PER_CLASS]]
    unlabeled_rows = [row for class_rows in rows_by_class.values() for row in class_rows[VALIDATION_ROWS_PER_CLASS:]]
    labeled_rows = [
        row
        for class_rows in rows_by_class.values()
        for row in class_rows[VALIDATION_ROWS_PER_CLASS:][:LABELED_ROWS_PER_CLASS]
    ]

    keep_freed_memory()
    pretraining_recipe = {
        "model": arguments.model,
        "data": {"train": unlabeled_rows, "validation": validation_rows},
        "train": {"lr": 2e-4},
    }
    adapted_run = finetune.pretrain(pretraining_recipe, out=arguments.output_directory / "adapted", resume=True)
    data_settings = {
        "train": labeled_rows,
        "validation": validation_rows,
        "test": arguments.data_directory / "test.csv",
        "columns": {"label": "category"},
    }
    train_settings = {"epochs": 6, "batch_size": 16, "lr": 2e-4, "lm_weight": 0}
    for name, model in {"base-finetuned": arguments.model, "adapted-finetuned": str(adapted_run.folder)}.items():
        recipe = {"model": model, "task": "classification", "data": data_settings, "train": train_settings}
        metrics = finetune.train(recipe, out=arguments.output_directory / name, resume=True).metrics
        print(name, *(f"{split} {values['accuracy']:.1%}" for split, values in metrics.items()))


if __name__ == "__main__":
    main()
