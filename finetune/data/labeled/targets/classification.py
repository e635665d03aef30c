"""The target with one class per row."""

__lazy_modules__ = ["scipy.special"]  # reading a recipe and its data does not load SciPy

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy.special import softmax

from finetune.data.labeled.records import Record
from finetune.data.labeled.targets.base import ClassWeightSetting, ExampleLogits
from finetune.data.labeled.targets.named_labels import NamedLabelTarget
from finetune.errors import UserError, format_names


@dataclass(frozen=True)
class ClassificationTarget(NamedLabelTarget):
    """One class per row, encoded as its index in `names`.

    Attributes:
        positive: The class of `f1`, `precision`, `recall` and the ranking metrics, if there is one.
        majority: The index of the most frequent class in the training split.
    """

    positive: str | None
    majority: int
    kind: Literal["class"] = "class"
    has_ambiguous_integer_labels: ClassVar[bool] = True

    @property
    def description(self) -> str:
        return f"{self.output_count} classes"

    def encode(self, records: Sequence[Record]) -> list[int]:
        return [self.get_label_index(record.label, record.location) for record in records]

    def decode_batch(self, logits: ExampleLogits, records: Sequence[Record]) -> list[dict[str, Any]]:
        logit_matrix = np.asarray(logits, float)
        class_indices = self.predict_labels(logit_matrix).tolist()
        probability_rows = self.compute_probabilities(logit_matrix).tolist()
        return [
            {"prediction": self.names[class_index], "probabilities": dict(zip(self.names, probabilities, strict=True))}
            for class_index, probabilities in zip(class_indices, probability_rows, strict=True)
        ]

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(np.asarray(logits, float), axis=1)

    def predict_labels(self, logits: np.ndarray) -> np.ndarray:
        """Return each row's most probable class. A class with a threshold is predicted exactly when it reaches it."""
        if not self.thresholds:
            return logits.argmax(axis=1)
        scores = self.compute_probabilities(logits)
        for name, threshold in self.thresholds.items():
            index = self._label_indices[name]
            scores[:, index] = np.where(scores[:, index] >= threshold, np.inf, -np.inf)
        return scores.argmax(axis=1)

    def resolve_threshold_labels(self, label: str | None) -> list[int]:
        label = self.positive if label is None else label
        if label is None:
            raise UserError(f"The run has no data.positive, so name a class with --label: {format_names(self.names)}.")
        return [self.get_label_index(label, "--label")]

    def format_label(self, encoded_label: int) -> str:
        return self.names[encoded_label]

    def count_labels(self, records: Sequence[Record]) -> Counter[str]:
        return Counter(self.names[index] for index in self.encode(records))

    def compute_class_weights(self, setting: ClassWeightSetting, records: Sequence[Record]) -> list[float]:
        label_counts = self.count_labels(records)
        counts = [label_counts[name] for name in self.names]
        if isinstance(setting, Mapping):
            weights = self._resolve_explicit_weights(setting)
        else:
            weights = [len(records) / max(count, 1) for count in counts]
        mean_weight = sum(weight * count for weight, count in zip(weights, counts, strict=True)) / len(records)
        return [weight / mean_weight for weight in weights]  # a mean of 1 keeps the scale of train.lm_weight

    def create_glue_formatter(self) -> Callable[[str], str]:
        raw_labels = {name: raw_label for raw_label, name in self.renames.items()}
        return lambda name: raw_labels.get(name, name)

    def require_single_label(self) -> Self:
        return self

    def as_binary_classification(self) -> Self | None:
        return self if self.output_count == 2 else None

    def get_fewshot_strata(self, records: Sequence[Record]) -> Sequence[int]:
        """Return the stratum of each record for few-shot sampling: its class index."""
        return self.encode(records)

    def resolve_verbalizers(self, overrides: Mapping[str, str]) -> dict[str, str]:
        """Resolve the text that represents each class in a prompt.

        Args:
            overrides: `prompt.words`: label → text. Any other class uses its name, with spaces for underscores.

        Returns:
            Class name → text, in the order of `names`.

        Raises:
            UserError: If a label is unknown, or a text is blank or shared by two classes.
        """
        verbalizers = [name.replace("_", " ") for name in self.names]
        for label, verbalizer in overrides.items():
            verbalizers[self.get_label_index(label, "prompt.words")] = verbalizer
        if len(set(verbalizers)) < len(verbalizers) or not all(map(str.strip, verbalizers)):
            raise UserError(
                f"prompt.words must give each class a distinct, non-blank text, got {format_names(verbalizers)}."
            )
        return dict(zip(self.names, verbalizers, strict=True))
