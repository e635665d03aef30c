"""Prepares a fine-tuning job: validates the recipe, and reads and tokenizes its data without loading weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from finetune.console import format_omissions
from finetune.data.labeled.splits import Split, normalize_texts
from finetune.data.labeled.targets import EncodedLabels, Target
from finetune.errors import ErrorCollector
from finetune.jobs.base import TrainingJob, resolve_model_spec
from finetune.jobs.labeled_splits import read_labeled_splits
from finetune.jobs.language_check import warn_about_fragmentation
from finetune.metrics.builtin import compute_baseline_metrics, resolve_metric
from finetune.recipe import Overrides, RecipeLike, read_recipe
from finetune.recipe.schema import LANGUAGE_MODELING, SPLITS
from finetune.runs.folder import Manifest
from finetune.transforms import TASKS, Transform
from finetune.transforms.serialization import SerializedExamples


@dataclass(frozen=True)
class TokenizedSplit:
    """A split with its tokenized examples and encoded labels, in row order."""

    split: Split
    examples: SerializedExamples
    targets: EncodedLabels

    @classmethod
    def from_split(cls, split: Split, transform: Transform, target: Target) -> Self:
        """Encode the texts of `split` with `transform`, and its labels with `target`.

        Raises:
            UserError: If a label is not valid for `target`.
        """
        targets = target.encode(split.records)
        examples = transform.encode_all(record.inputs for record in split.records)
        return cls(split, SerializedExamples.from_examples(examples), targets)

    def get_group_ids(self) -> np.ndarray:
        """Return an integer per row, counting from 0, that is equal for rows with the same normalized texts."""
        group_ids: dict[tuple[str, ...], int] = {}
        return np.array(
            [group_ids.setdefault(normalize_texts(record), len(group_ids)) for record in self.split.records]
        )

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of the token ids and the labels. Runs store it, so the hashed bytes must not change."""
        digest = hashlib.sha256(self.examples.compute_fingerprint().encode())
        for target in self.targets:
            digest.update(f"{target};".encode())
        return digest.hexdigest()

    @property
    def omission_summary(self) -> str:
        """A description of the truncated, unlabeled and empty rows, or an empty string if there are none."""
        return format_omissions(
            len(self.examples), self.examples.truncated_count, self.split.unlabeled_count, self.split.empty_count
        )


@dataclass(frozen=True)
class FinetuningJob(TrainingJob):
    """A job that trains a decoder and a task head on labeled examples."""

    kind = "finetuning"

    transform: Transform
    target: Target
    splits: dict[str, TokenizedSplit]
    class_weights: list[float] | None

    @property
    def train_examples(self) -> SerializedExamples:
        return self.splits["train"].examples

    @property
    def max_tree_size(self) -> int:
        return self.train_examples.max_tree_size

    @property
    def has_lm_loss(self) -> bool:
        return self.recipe.train.lm_weight > 0

    def build_manifest(self) -> Manifest:
        fingerprints = {name: split.compute_fingerprint() for name, split in self.splits.items()}
        manifest = self._build_unfinished_manifest(self.target, fingerprints)
        if type(self.transform) is not TASKS[self.recipe.task]:
            manifest.custom_transform = type(self.transform).__name__
        manifest.validation_sha256 = self.splits["validation"].split.compute_fingerprint()
        manifest.baselines = {
            name: compute_baseline_metrics(self.target, split.targets)
            for name, split in self.splits.items()
            if name != "train"
        }
        return manifest

    def find_unseen_rows(self, split_name: str) -> np.ndarray:
        """Return a boolean per row of `split_name`: true if no row of an earlier split has the same normalized texts.

        The order is train, validation, test: validation rows select the model, so they also count as seen.
        """
        texts = [normalize_texts(record) for record in self.splits[split_name].split.records]
        unseen_texts = set(texts)
        for earlier_name in SPLITS[: SPLITS.index(split_name)]:
            unseen_texts.difference_update(map(normalize_texts, self.splits[earlier_name].split.records))
        return np.array([text in unseen_texts for text in texts])


def prepare_finetuning_job(
    recipe: RecipeLike,
    overrides: Overrides = (),
    data_dir: str | Path | None = None,
    transform: type[Transform] | None = None,
) -> FinetuningJob:
    """Load a recipe, and read and tokenize its labeled data.

    Args:
        recipe: A path, a built-in recipe's name, a dict or a `Recipe`. It is not modified.
        overrides: `key=value` changes to the recipe.
        data_dir: The directory of the dataset's original files.
        transform: A transform class to use instead of the task's.

    Returns:
        The job. Its recipe is a copy with every default that depends on the model or the data resolved.

    Raises:
        UserError: With a line for each error in the recipe, the model and the data.
    """
    errors = ErrorCollector()
    recipe = read_recipe(recipe, overrides, data_dir, errors)
    if recipe.task == LANGUAGE_MODELING:
        errors.add(f"task: {LANGUAGE_MODELING} has no labels. Use finetune pretrain, or finetune prompt.")
        errors.raise_if_any()
    transform_class = transform or TASKS[recipe.task]
    with errors.collect():
        model_spec = resolve_model_spec(recipe, errors)
        task_transform = transform_class(model_spec.tokenizer, recipe.data.max_length, recipe.data.truncation)
    with errors.collect():
        splits, target, data = read_labeled_splits(recipe.data, transform_class)
        metric = resolve_metric(recipe.train.metric, target)
        if recipe.train.tune_thresholds and target.kind != "multi_label":
            errors.add(
                f"train.tune_thresholds needs a multi-label target, got '{target.kind}'. "
                "Remove the key; finetune threshold sets the threshold of one class."
            )
        class_weights = None
        if recipe.train.class_weights is not None:
            class_weights = target.compute_class_weights(recipe.train.class_weights, splits["train"].records)
    errors.raise_if_any()

    dropout = model_spec.dropout if recipe.train.dropout is None else recipe.train.dropout
    frozen_dropout = bool(recipe.train.frozen_dropout) if recipe.train.freeze else recipe.train.frozen_dropout
    resolved_recipe = recipe.replace(
        revision=model_spec.revision,
        data=data.replace(max_length=task_transform.max_length),
        train=recipe.train.replace(metric=metric, dropout=dropout, frozen_dropout=frozen_dropout),
    )
    warn_about_fragmentation(splits["train"].records, model_spec.tokenizer, recipe.model)
    tokenized_splits = {
        name: TokenizedSplit.from_split(splits[name], task_transform, target) for name in SPLITS if name in splits
    }
    for name, split in tokenized_splits.items():
        is_holdout = getattr(data, name) is None
        if not is_holdout:
            target.validate_split(name, split.split.records)
    return FinetuningJob(resolved_recipe, model_spec, task_transform, target, tokenized_splits, class_weights)
