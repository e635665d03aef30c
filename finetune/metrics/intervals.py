"""95% confidence intervals of the built-in metrics."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.scorers import get_scorer

RESAMPLE_COUNT = 1000
MAX_RESAMPLED_RANKINGS = 2  # labels; each one's probabilities are sorted in every resample
NORMAL_QUANTILE = 1.959964  # the 0.975 quantile of the standard normal distribution


def compute_intervals(prediction_sets: Sequence[EvalPrediction]) -> dict[str, tuple[float, float]]:
    """Compute the percentile bootstrap interval of each metric.

    Each resample draws from the rows plus one correct and one incorrect pseudo-row (after Agresti and Caffo, 2000), so
    that a split with no errors does not give an interval of zero width. The interval of `accuracy` is widened to
    include the Wilson interval. `calibration_error` has none, because resampling biases it upward. A ranking
    metric has none if it averages over more than `MAX_RESAMPLED_RANKINGS` labels.

    Args:
        prediction_sets: One or more sets of predictions for the same rows. The resamples cycle through them.

    Returns:
        Metric name → lower and upper bound. They include the metric's mean over `prediction_sets`.
    """
    generator = np.random.default_rng(0)
    resampled_metrics = [
        _resample_rows(prediction_sets[index % len(prediction_sets)], generator).compute_metrics()
        for index in range(RESAMPLE_COUNT)
    ]
    point_metrics = [prediction.compute_metrics() for prediction in prediction_sets]
    intervals = {}
    for name in resampled_metrics[0]:
        mean = float(np.mean([metrics[name] for metrics in point_metrics]))
        bounds = [mean, *np.quantile([metrics[name] for metrics in resampled_metrics], [0.025, 0.975])]
        if name == "accuracy":
            bounds += _compute_wilson_interval(mean, len(prediction_sets[0].labels))
        intervals[name] = float(min(bounds)), float(max(bounds))
    return intervals


def _compute_wilson_interval(proportion: float, row_count: int) -> tuple[float, float]:
    """Return the Wilson score interval. SciPy's takes integer counts, but `proportion` may be a mean over repeats."""
    weight = NORMAL_QUANTILE**2 / row_count
    center = (proportion + weight / 2) / (1 + weight)
    half_width = np.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return max(center - half_width, 0.0), min(center + half_width, 1.0)


def sample_pseudo_rows(prediction: EvalPrediction, generator: np.random.Generator) -> EvalPrediction:
    """Return a correct row and an incorrect one, with the arrays of `prediction` that the bootstrap needs."""
    scorer = get_scorer(prediction.target)
    labels, predictions = scorer.sample_pseudo_rows(prediction.labels, prediction.predictions, generator)
    losses = probabilities = None
    if prediction.losses is not None:
        losses = np.array([prediction.losses.min(), max(prediction.losses.max(), scorer.min_error_loss)])
    if prediction.probabilities is not None:
        probabilities = scorer.to_indicators(predictions, scorer.ranked_indices)
    return EvalPrediction(prediction.target, labels, predictions, losses=losses, probabilities=probabilities)


def _resample_rows(prediction: EvalPrediction, generator: np.random.Generator) -> EvalPrediction:
    if prediction.probabilities is not None and prediction.probabilities.shape[1] > MAX_RESAMPLED_RANKINGS:
        prediction = replace(prediction, probabilities=None)
    rows = prediction.concatenate(sample_pseudo_rows(prediction, generator))
    return rows.select_rows(generator.integers(len(rows.labels), size=len(rows.labels)))
