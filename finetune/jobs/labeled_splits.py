"""Reads a recipe's labeled splits, and resolves the data settings that depend on their contents."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from finetune.data.labeled.labels import infer_missing_label_values, infer_target
from finetune.data.labeled.records import RecordReader
from finetune.data.labeled.splits import Split, split_train_validation
from finetune.data.labeled.targets import Target
from finetune.errors import ErrorCollector, UserError
from finetune.recipe import DataConfig, InMemorySource
from finetune.recipe.schema import SPLITS
from finetune.transforms import Transform


class LabeledSplits(NamedTuple):
    """The result of `read_labeled_splits`."""

    splits: dict[str, Split]
    target: Target
    data: DataConfig  # a copy with the columns, the label notation and the target resolved


def read_labeled_splits(data: DataConfig, task: type[Transform], split_names: Sequence[str] = SPLITS) -> LabeledSplits:
    """Read the splits that `data` names. Without a validation split, one is held out of the training split.

    Args:
        data: The recipe's data section.
        task: The transform, which declares the roles.
        split_names: The splits to read. The first is required, and determines the roles and the target.

    Returns:
        The splits by name, their target, and the resolved data section.

    Raises:
        UserError: With a line for each split that is missing or invalid.
    """
    splits, data = _read_splits(data, task, split_names)
    target = infer_target(splits[split_names[0]].records, data, task.scores_choices)
    data = data.replace(**target.get_data_config_updates())
    if "train" in splits and "validation" not in splits:
        splits["train"], splits["validation"] = split_train_validation(splits["train"], data, target)
    return LabeledSplits(splits, target, data)


def _read_splits(
    data: DataConfig, task: type[Transform], split_names: Sequence[str]
) -> tuple[dict[str, Split], DataConfig]:
    errors = ErrorCollector()
    splits = {}
    reader = RecordReader(data, task)
    sources = {name: source for name in split_names if (source := getattr(data, name))}
    if split_names[0] not in sources:
        errors.add(f"data.{split_names[0]}: this key is required.")
    for name, source in sources.items():
        with errors.collect():
            if name != "train" and _get_source_identity(source) == _get_source_identity(data.train):
                raise UserError(f"data.{name} is the training data. Remove it, or set it to another source.")
            split = Split.from_source(source, reader)
            if name == split_names[0]:
                data = _resolve_read_settings(data, split)
                reader = RecordReader(data, task, roles_resolved=True)
                split = split.drop_missing_labels(reader.missing_label_values, str(source))
            splits[name] = split
    if any(isinstance(source, Path) and not source.exists() for source in sources.values()):
        errors.add("If the data is in another directory, pass that directory with --data-dir.")
    errors.raise_if_any()
    return splits, data


def _resolve_read_settings(data: DataConfig, split: Split) -> DataConfig:
    """Return a copy of `data` that reads other sources with the roles and the label notation of `split`."""
    data = data.replace(columns={role: [role] for role in split.records[0].inputs} | data.columns)
    if data.no_label is None:
        data = data.replace(no_label=infer_missing_label_values(split.records, data))
    return data.replace(label_format=split.label_notation.format, label_separators=split.label_notation.separators)


def _get_source_identity(source: object) -> object:
    return id(source.rows) if isinstance(source, InMemorySource) and source.rows is not None else source
