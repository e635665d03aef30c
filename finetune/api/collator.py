"""Packs the rows of a dataset into the inputs of `finetune.Model`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.errors import UserError, format_names
from finetune.model.batch import PackedBatch
from finetune.transforms import Example, Transform
from finetune.transforms.base import TOKEN_TREES_COLUMN

LABEL_COLUMNS = ("label", "labels")


@dataclass(frozen=True)
class CollatedBatch:
    """A batch in which each window of an example is a separate token tree."""

    batch: PackedBatch
    window_counts: Tensor | None  # [example_count]; None if every example has one window

    def __len__(self) -> int:
        return self.batch.example_count if self.window_counts is None else len(self.window_counts)

    def to(self, *args: Any, **kwargs: Any) -> "CollatedBatch":
        """Return the batch unchanged, so that a loop may move all its inputs. `Model` copies it to its own device."""
        return self


@dataclass(frozen=True)
class Collator:
    """A `collate_fn` that concatenates token trees without padding.

    Args:
        transform: The model's transform. It encodes any rows that `encode_batch` has not encoded.
    """

    transform: Transform

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Pack one batch on the host.

        Args:
            rows: Rows with the column `token_trees` or with the transform's roles, and optionally `label` or `labels`.

        Returns:
            The keyword arguments of `Model.forward`.

        Raises:
            UserError: If a row lacks a column, or the labels are not numeric.
        """
        if TOKEN_TREES_COLUMN in rows[0]:
            encoded_rows = [row[TOKEN_TREES_COLUMN] for row in rows]
        else:
            columns = {name: [row[name] for row in rows] for name in rows[0]}
            encoded_rows = self.transform.encode_batch(columns)[TOKEN_TREES_COLUMN]
        trees = [_decode_tree(segments) for windows in encoded_rows for segments in windows]
        window_counts = torch.tensor(list(map(len, encoded_rows))) if len(trees) > len(rows) else None
        inputs: dict[str, Any] = {TOKEN_TREES_COLUMN: CollatedBatch(PackedBatch.from_examples(trees), window_counts)}
        if label_column := next((name for name in LABEL_COLUMNS if name in rows[0]), None):
            inputs["labels"] = _stack_labels([row[label_column] for row in rows], label_column)
        return inputs


def _decode_tree(segments: Sequence[Any]) -> Example:
    """A dataset in the torch or NumPy format returns each segment as an array."""
    prefix, *branches = (segment if isinstance(segment, list) else segment.tolist() for segment in segments)
    return Example(prefix, branches)


def _stack_labels(labels: list[Any], column_name: str) -> Tensor:
    try:
        return torch.from_numpy(np.array(labels))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The column '{column_name}' must have class indices, scores or multi-hot vectors of equal length, got "
            f"{format_names(labels, 3)}. Dataset.class_encode_column converts class names to indices."
        ) from error
