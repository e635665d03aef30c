"""ROC AUC and average precision.

The formulas are implemented in NumPy because a bootstrap interval evaluates them 1,000 times. Tests compare them
with scikit-learn's.
"""

import numpy as np

RANKING_METRICS = ("roc_auc", "average_precision")


def compute_ranking_metrics(indicators: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Compute the one-vs-rest ROC AUC and average precision, averaged over the labels.

    Args:
        indicators: Whether each row has each label: [row_count, label_count].
        probabilities: The predicted probabilities, of the same shape.

    Returns:
        The means over the labels that have both positive and negative rows. If none has, the chance values.
    """
    label_values = [
        _compute_label_values(is_positive, scores)
        for is_positive, scores in zip(indicators.T, probabilities.T, strict=True)
        if is_positive.any() and not is_positive.all()
    ]
    means = np.mean(label_values, axis=0) if label_values else (0.5, indicators.mean())
    return dict(zip(RANKING_METRICS, map(float, means), strict=True))


def _compute_label_values(is_positive: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Return the ROC AUC, as the Mann-Whitney U statistic, and the mean precision at each positive row's score."""
    sorted_scores, positive_scores = np.sort(scores), np.sort(scores[is_positive])
    row_count, positive_count = len(scores), len(positive_scores)
    lower_counts = np.searchsorted(sorted_scores, positive_scores, "left")
    mean_ranks = (lower_counts + 1 + np.searchsorted(sorted_scores, positive_scores, "right")) / 2
    u_statistic = mean_ranks.sum() - positive_count * (positive_count + 1) / 2
    true_positives = positive_count - np.searchsorted(positive_scores, positive_scores, "left")
    precisions = true_positives / (row_count - lower_counts)
    return u_statistic / (positive_count * (row_count - positive_count)), precisions.mean()
