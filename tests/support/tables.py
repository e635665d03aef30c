"""Write small data files, and read them as training does."""

import csv
import json

import openpyxl

from finetune.data.labeled.records import RecordReader
from finetune.data.labeled.splits import Split
from finetune.jobs.labeled_splits import read_labeled_splits
from finetune.recipe import DataConfig, load_recipe
from finetune.transforms import TASKS, Classification

CLASS_NAMES = ["billing", "delivery", "repair"]
_ADJECTIVES = ["late", "broken", "wrong", "missing", "double"]


def make_sentence(index):
    return f"My order {index} is {_ADJECTIVES[index % 5]}, sadly"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_csv(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_json_lines(path, rows):
    return write_file(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def convert_to_tuples(records):
    return [(*record.inputs.values(), record.label) for record in records]


def read_records(source, task=Classification, with_labels=True, **data_keys):
    """Return every record of `source`, including those without a label."""
    reader = RecordReader(DataConfig(**data_keys), task)
    return list(reader.iter_records(reader.read_table(source, with_labels), with_labels))


def read_examples(source, task=Classification, **data_keys):
    """Return (*inputs, label) for each labeled record of `source`."""
    return convert_to_tuples(Split.from_source(source, RecordReader(DataConfig(**data_keys), task)).records)


def read_recipe_examples(recipe, overrides=()):
    """Return the sorted examples of all of a recipe's splits, and its target."""
    loaded_recipe = load_recipe(recipe, overrides)
    splits, target, _ = read_labeled_splits(loaded_recipe.data, TASKS[loaded_recipe.task])
    return sorted(example for split in splits.values() for example in convert_to_tuples(split.records)), target
