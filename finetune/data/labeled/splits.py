"""Labeled splits, and the stratified holdout that is used when a recipe has no `data.validation`."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from finetune.data.labeled.label_cells import LabelNotation
from finetune.data.labeled.records import Record, RecordReader
from finetune.data.labeled.targets import Target
from finetune.data.readers.sources import RowSource
from finetune.errors import UserError
from finetune.recipe import DataConfig


@dataclass(frozen=True)
class Split:
    """The labeled records of one source."""

    records: list[Record]
    unlabeled_count: int = 0  # the number of rows skipped for having no label
    filtered_count: int = 0  # the number of rows that `data.filter` skipped
    label_notation: LabelNotation = field(default_factory=LabelNotation)

    @classmethod
    def from_source(cls, source: RowSource, reader: RecordReader) -> Self:
        """Read the labeled records of `source`. Raise `UserError` if there are none, or every text is empty."""
        table = reader.read_table(source, labeled=True)
        records, label_notation, filtered_count = reader.read_labeled(table)
        split = cls(records, 0, filtered_count, label_notation).drop_missing_labels([""], table.source_name)
        if all(record.is_empty for record in split.records):
            raise UserError(f"{table.source_name}: every text is empty. Check data.columns.")
        return split

    def drop_missing_labels(self, missing_label_values: Collection[str], source_name: str) -> Self:
        """Skip and count the records whose label is in `missing_label_values`. Raise `UserError` if none remain."""
        labeled_records = [record for record in self.records if record.label not in missing_label_values]
        if not labeled_records:
            raise UserError(f"{source_name} has no labeled rows.")
        return replace(
            self,
            records=labeled_records,
            unlabeled_count=self.unlabeled_count + len(self.records) - len(labeled_records),
        )

    @property
    def empty_count(self) -> int:
        """The number of records whose texts are all empty."""
        return sum(record.is_empty for record in self.records)

    @property
    def locations(self) -> list[str]:
        """The source location of each record."""
        return [record.location for record in self.records]

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of the records. Runs store it, so the hashed bytes must not change."""
        content = json.dumps([(record.inputs, record.label) for record in self.records], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()


def split_train_validation(split: Split, data: DataConfig, target: Target) -> tuple[Split, Split]:
    """Return the training and validation splits for `data.holdout` and `data.seed`, stratified by label."""
    return split_stratified(split, data.holdout, data.seed, target.get_strata(split.records))


def split_stratified(split: Split, holdout_size: float, seed: int, strata: Sequence[float]) -> tuple[Split, Split]:
    """Hold out a stratified sample. Records with the same texts stay in one split.

    Args:
        split: The records to divide.
        holdout_size: A fraction of the rows if below 1, and otherwise a number of rows.
        seed: The seed of the shuffle.
        strata: Each record's class index or score.

    Returns:
        The training split and the validation split.

    Raises:
        UserError: If either split would be empty.
    """
    indices_by_text: dict[tuple[str, ...], list[int]] = {}
    for index, record in enumerate(split.records):
        indices_by_text.setdefault(normalize_texts(record), []).append(index)
    groups = list(indices_by_text.values())
    random.Random(seed).shuffle(groups)
    groups.sort(key=lambda group: strata[group[0]])

    row_count = len(split.records)
    requested_count = max(1, round(holdout_size * row_count if holdout_size < 1 else holdout_size))
    holdout_indices: set[int] = set()
    remaining_counts = Counter(strata)
    visited_count = 0
    for group in groups:
        visited_count += len(group)
        stratum = strata[group[0]]
        is_last_of_class = isinstance(stratum, int) and remaining_counts[stratum] <= len(group)
        quota = visited_count * requested_count / row_count
        if len(holdout_indices) + len(group) / 2 <= quota and not is_last_of_class:
            holdout_indices.update(group)
            remaining_counts[stratum] -= len(group)
    if requested_count >= row_count or not 0 < len(holdout_indices) < row_count:
        raise UserError(
            f"Cannot hold out {requested_count} of {row_count} rows ({len(groups)} distinct) for validation. "
            "Add rows, change data.holdout, or set data.validation."
        )
    if isinstance(strata[0], float):
        holdout_indices.update(_find_group_with_other_score(groups, holdout_indices, strata))
    train_records = [record for index, record in enumerate(split.records) if index not in holdout_indices]
    return replace(split, records=train_records), Split([split.records[index] for index in sorted(holdout_indices)])


def _find_group_with_other_score(
    groups: list[list[int]], holdout_indices: set[int], scores: Sequence[float]
) -> list[int]:
    """Return a group to add to a holdout whose scores are all equal, since no correlation is defined on those."""
    holdout_scores = {scores[index] for index in holdout_indices}
    if len(holdout_indices) < 2 or len(holdout_scores) > 1:
        return []
    other_groups = [group for group in groups if scores[group[0]] not in holdout_scores]
    return other_groups[len(other_groups) // 2] if len(other_groups) > 1 else []  # training keeps at least one


def normalize_texts(record: Record, ordered: bool = False) -> tuple[str, ...]:
    """Return a key for duplicate detection: the texts with case, whitespace and, unless `ordered`, order normalized."""
    texts = (text for value in record.inputs.values() for text in (value if isinstance(value, list) else [value]))
    normalized_texts = [" ".join(text.casefold().split()) for text in texts]
    return tuple(normalized_texts if ordered else sorted(normalized_texts))
