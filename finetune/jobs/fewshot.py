"""Samples few-shot demonstrations from the training rows, excluding the texts of evaluation rows."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

from finetune.data.labeled.records import Record
from finetune.data.labeled.splits import normalize_texts


def exclude_evaluation_rows(
    train_records: Sequence[Record], evaluation_records: Iterable[Record], seed: int
) -> list[Record]:
    """Return the distinct `train_records` whose texts are not in `evaluation_records`, shuffled with `seed`."""
    evaluation_texts = set(map(normalize_texts, evaluation_records))
    records_by_texts = {normalize_texts(record): record for record in train_records}
    records = [record for texts, record in records_by_texts.items() if texts not in evaluation_texts]
    random.Random(seed).shuffle(records)
    return records


def sample_balanced_rows(
    records: Sequence[Record], labels: Sequence[object], row_count: int, seed: int
) -> list[Record]:
    """Select records round-robin by label, since a model is biased toward the most frequent label in its prompt.

    Args:
        records: The candidates, in order of preference.
        labels: The label of each record.
        row_count: The number of records to select.
        seed: The seed of the final shuffle.

    Returns:
        The selected records, shuffled.
    """
    label_counts: Counter[object] = Counter()
    ranks_within_label = []
    for label in labels:
        label_counts[label] += 1
        ranks_within_label.append(label_counts[label])
    indices = sorted(range(len(records)), key=ranks_within_label.__getitem__)
    selected_records = [records[index] for index in indices[:row_count]]
    random.Random(seed).shuffle(selected_records)
    return selected_records
