"""Selects decision thresholds on labeled rows."""

from typing import Literal, NamedTuple

import numpy as np

from finetune.data.labeled.targets import EncodedLabels, Target
from finetune.metrics.curves import ThresholdCounts

MIN_TUNING_POSITIVES = 10  # a label with fewer positive rows keeps the default threshold


class Requirement(NamedTuple):
    """The minimum acceptable value of a label's precision or recall."""

    metric: Literal["precision", "recall"]
    minimum: float


def select_threshold(is_positive: np.ndarray, probabilities: np.ndarray, requirement: Requirement) -> float | None:
    """Select the threshold that meets `requirement` with the highest recall, or for a recall the highest precision.

    Args:
        is_positive: Whether each row has the label.
        probabilities: The label's probability in each row.
        requirement: The constraint.

    Returns:
        The threshold, or None if none meets `requirement`.
    """
    counts = ThresholdCounts.from_scores(is_positive, probabilities)
    if requirement.metric == "precision":
        constrained_values, maximized_values = counts.precisions, counts.recalls
    else:
        constrained_values, maximized_values = counts.recalls, counts.precisions
    feasible_indices = np.flatnonzero(constrained_values >= requirement.minimum)
    if not len(feasible_indices):
        return None
    best_index = np.lexsort((constrained_values[feasible_indices], maximized_values[feasible_indices]))[-1]
    return _compute_midpoint(counts.scores, feasible_indices[best_index])


def tune_thresholds(target: Target, labels: EncodedLabels | np.ndarray, logits: np.ndarray) -> dict[str, float]:
    """Select the threshold that maximizes each label's F1.

    Args:
        target: A multi-label target.
        labels: The multi-hot vector of each row.
        logits: The logits, to whose probabilities the thresholds apply: [row_count, label_count].

    Returns:
        Label name → threshold, for the labels that have at least `MIN_TUNING_POSITIVES` positive rows.
    """
    thresholds = {}
    indicators, probabilities = np.asarray(labels, bool), target.compute_probabilities(logits)
    for name, is_positive, scores in zip(target.output_names, indicators.T, probabilities.T, strict=True):
        if (positive_count := is_positive.sum()) >= MIN_TUNING_POSITIVES:
            counts = ThresholdCounts.from_scores(is_positive, scores)
            f1_scores = 2 * counts.true_positives / (counts.selected_counts + positive_count)
            thresholds[name] = _compute_midpoint(counts.scores, int(f1_scores.argmax()))
    return thresholds


def _compute_midpoint(descending_scores: np.ndarray, index: int) -> float:
    """Return a threshold halfway to the next lower score, so that rounding in another batch changes no decision."""
    lower_score = descending_scores[index + 1] if index + 1 < len(descending_scores) else 0.0
    midpoint = (descending_scores[index] + lower_score) / 2
    return float(midpoint if midpoint > lower_score else descending_scores[index])
