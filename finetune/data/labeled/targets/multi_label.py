"""The target with any number of labels per row."""

__lazy_modules__ = ["scipy.special"]  # reading a recipe and its data does not load SciPy

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from finetune.data.labeled.records import Record
from finetune.data.labeled.targets.base import ClassWeightSetting, ExampleLogits
from finetune.data.labeled.targets.named_labels import NamedLabelTarget

EMPTY_SET_STRATUM = -1


@dataclass(frozen=True)
class MultiLabelTarget(NamedLabelTarget):
    """A set of labels per row, encoded as a multi-hot vector. Each label is an independent binary decision.

    Attributes:
        majority: The multi-hot vector of the most frequent label set in the training split.
    """

    majority: tuple[float, ...]
    kind: Literal["multi_label"] = "multi_label"

    @property
    def description(self) -> str:
        return f"any of {self.output_count} labels"

    def encode(self, records: Sequence[Record]) -> list[tuple[float, ...]]:
        vectors: dict[str, tuple[float, ...]] = {}  # rows with the same label set share one tuple
        for record in records:
            if record.label not in vectors:
                indices = {self.get_label_index(label, record.location) for label in json.loads(record.label)}
                vectors[record.label] = tuple(1.0 if index in indices else 0.0 for index in range(self.output_count))
        return [vectors[record.label] for record in records]

    def decode_batch(self, logits: ExampleLogits, records: Sequence[Record]) -> list[dict[str, Any]]:
        logit_matrix = np.asarray(logits, float)
        multi_hot_rows = self.predict_labels(logit_matrix).tolist()
        label_lists = [list(compress(self.names, multi_hot)) for multi_hot in multi_hot_rows]
        probability_rows = self.compute_probabilities(logit_matrix).tolist()
        return [
            {"prediction": labels, "probabilities": dict(zip(self.names, probabilities, strict=True))}
            for labels, probabilities in zip(label_lists, probability_rows, strict=True)
        ]

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(np.asarray(logits, float))

    def predict_labels(self, logits: np.ndarray) -> np.ndarray:
        """Return whether each row has each label: at its threshold, or by default above a probability of 0.5."""
        predictions = logits > 0
        indices = [self._label_indices[name] for name in self.thresholds]
        predictions[:, indices] = self.compute_probabilities(logits[:, indices]) >= list(self.thresholds.values())
        return predictions

    def resolve_threshold_labels(self, label: str | None) -> list[int]:
        return list(range(self.output_count)) if label is None else [self.get_label_index(label, "--label")]

    def decode_label(self, encoded_label: Any, record: Record) -> Any:
        return list(compress(self.output_names, encoded_label))

    def format_label(self, encoded_label: Sequence[float]) -> str:
        return ", ".join(compress(self.names, encoded_label)) or "(none)"

    def count_labels(self, records: Sequence[Record]) -> Counter[str]:
        label_counts: Counter[str] = Counter()
        for vector, row_count in Counter(self.encode(records)).items():
            label_counts.update(dict.fromkeys(compress(self.names, vector), row_count))
        return label_counts

    def get_strata(self, records: Sequence[Record]) -> list[int]:
        """Return the index of each record's least frequent label."""
        label_counts, vectors = self.count_labels(records), self.encode(records)
        indices_by_frequency = sorted(range(self.output_count), key=lambda index: label_counts[self.names[index]])
        strata = {
            vector: next((index for index in indices_by_frequency if vector[index]), EMPTY_SET_STRATUM)
            for vector in set(vectors)
        }
        return [strata[vector] for vector in vectors]

    def compute_class_weights(self, setting: ClassWeightSetting, records: Sequence[Record]) -> list[float]:
        if isinstance(setting, Mapping):
            return self._resolve_explicit_weights(setting)
        label_counts = self.count_labels(records)
        positive_counts = [label_counts[name] for name in self.names]
        return [max(len(records) - count, 1) / max(count, 1) for count in positive_counts]
