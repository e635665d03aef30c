"""The precision-recall and accuracy-coverage curves."""

from typing import NamedTuple, Self

import numpy as np

MAX_CURVE_POINTS = 100

Curve = list[tuple[float, float]]


class ThresholdCounts(NamedTuple):
    """The rows whose score is at least each distinct score. The arrays are in descending order of `scores`."""

    scores: np.ndarray
    selected_counts: np.ndarray
    true_positives: np.ndarray

    @classmethod
    def from_scores(cls, is_positive: np.ndarray, scores: np.ndarray) -> Self:
        """Count the rows, given a boolean and a score for each."""
        negated_scores, row_counts = np.unique(-scores, return_counts=True)
        true_positives = np.searchsorted(np.sort(-scores[is_positive]), negated_scores, "right")
        return cls(-negated_scores, row_counts.cumsum(), true_positives)

    @property
    def precisions(self) -> np.ndarray:
        """The fraction of the selected rows that are positive."""
        return self.true_positives / self.selected_counts

    @property
    def recalls(self) -> np.ndarray:
        """The fraction of the positive rows that are selected, or 0 if there are none."""
        return self.true_positives / max(self.true_positives[-1], 1)


def compute_precision_recall_curve(is_positive: np.ndarray, scores: np.ndarray) -> Curve:
    """Return (recall, precision) at the highest threshold that reaches each of up to `MAX_CURVE_POINTS` recalls."""
    if not is_positive.any():
        return []
    counts = ThresholdCounts.from_scores(is_positive, scores)
    return _sample_curve(counts.recalls, counts.precisions)


def compute_coverage_curve(is_correct: np.ndarray, confidence: np.ndarray) -> Curve:
    """Return (coverage, accuracy): the fraction of the rows that reach a confidence, and the accuracy on them."""
    counts = ThresholdCounts.from_scores(is_correct, confidence)
    return _sample_curve(counts.selected_counts / len(confidence), counts.precisions)


def _sample_curve(x_values: np.ndarray, y_values: np.ndarray) -> Curve:
    """Return the first point at or after each of the evenly spaced positions in (0, 1]."""
    positions = np.arange(1, MAX_CURVE_POINTS + 1) / MAX_CURVE_POINTS
    indices = np.unique(np.searchsorted(x_values, positions))
    return list(zip(x_values[indices].tolist(), y_values[indices].tolist(), strict=True))
