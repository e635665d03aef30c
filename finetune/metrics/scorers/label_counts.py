"""Per-label counts, and the metrics that are derived from them.

The formulas are implemented in NumPy because a bootstrap interval evaluates them 1,000 times. Tests compare them
with scikit-learn's.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class LabelCounts(NamedTuple):
    """Row counts per label, as float arrays of shape [label_count]. A ratio whose denominator is 0 is 0."""

    true_positives: np.ndarray
    support: np.ndarray  # rows that have the label
    predicted_positives: np.ndarray

    def compute_precisions(self) -> np.ndarray:
        """Return the precision of each label."""
        return self.true_positives / np.maximum(self.predicted_positives, 1)

    def compute_recalls(self) -> np.ndarray:
        """Return the recall of each label."""
        return self.true_positives / np.maximum(self.support, 1)

    def compute_f1_scores(self) -> np.ndarray:
        """Return the F1 of each label."""
        return 2 * self.true_positives / np.maximum(self.support + self.predicted_positives, 1)

    def compute_micro_f1(self) -> float:
        """Return the F1 of the counts summed over the labels."""
        return float(2 * self.true_positives.sum() / max(self.support.sum() + self.predicted_positives.sum(), 1))

    def compute_macro_f1(self) -> float:
        """Return the macro average of the F1."""
        return self.compute_macro_average(self.compute_f1_scores())

    def compute_macro_average(self, values: np.ndarray) -> float:
        """Return the mean of `values` over the labels that occur or are predicted. It is undefined for any other."""
        defined_count = np.count_nonzero(self.support + self.predicted_positives)
        return float(values.sum() / max(defined_count, 1))

    def compute_precision_and_recall(self, label_index: int | None = None) -> dict[str, float]:
        """Return the `precision` and the `recall` of one label, or by default their macro averages."""
        return {
            name: self.compute_macro_average(values) if label_index is None else float(values[label_index])
            for name, values in [("precision", self.compute_precisions()), ("recall", self.compute_recalls())]
        }

    def compute_matthews_correlation(self) -> float:
        """Return the multiclass Matthews correlation coefficient. Each row must have exactly one label."""
        row_count = self.support.sum()
        covariance = self.true_positives.sum() * row_count - self.support @ self.predicted_positives
        prediction_variance = row_count**2 - self.predicted_positives @ self.predicted_positives
        label_variance = row_count**2 - self.support @ self.support
        denominator = np.sqrt(prediction_variance * label_variance)
        return float(covariance / denominator) if denominator else 0.0

    def compute_label_metrics(self, names: Sequence[str], thresholds: Mapping[str, float]) -> list[dict[str, Any]]:
        """Return the fields of a `LabelMetrics` for each label in `names`."""
        precisions, recalls = self.compute_precisions(), self.compute_recalls()
        columns = zip(names, self.support, precisions, recalls, self.compute_f1_scores(), strict=True)
        return [
            {
                "name": name,
                "rows": support,
                "precision": precision,
                "recall": recall,
                "f1": f1,
                "threshold": thresholds.get(name),
            }
            for name, support, precision, recall, f1 in columns
        ]
