"""Paired comparison of two models' predictions for the same rows."""

from typing import TypedDict

import numpy as np

from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.intervals import sample_pseudo_rows
from finetune.metrics.scorers import get_scorer

RESAMPLE_COUNT = 2000
TIE_TOLERANCE = 1e-12


class MetricComparison(TypedDict):
    """One metric of two models. `difference` is `second` minus `first`, and `interval` is its 95% interval."""

    first: float
    second: float
    difference: float
    interval: list[float]
    p_value: float


def compare_predictions(first: EvalPrediction, second: EvalPrediction) -> dict[str, MetricComparison]:
    """Compare every selection metric of two models.

    Args:
        first: One model's predictions.
        second: The other's, for the same rows and in the same encoding.

    Returns:
        Metric name → its comparison.
    """
    first_metrics, second_metrics = first.compute_metrics(), second.compute_metrics()
    first, second = first.normalize_predictions(), second.normalize_predictions()
    metric_names = get_scorer(first.target).metric_names
    intervals, p_values = compute_difference_intervals(first, second), compute_p_values(first, second)
    comparisons = {}
    for name, bounds, p_value in zip(metric_names, intervals.tolist(), p_values.tolist(), strict=True):
        difference = second_metrics[name] - first_metrics[name]
        comparisons[name] = MetricComparison(
            first=first_metrics[name],
            second=second_metrics[name],
            difference=difference,
            interval=[min(bounds[0], difference), max(bounds[1], difference)],
            p_value=p_value,
        )
    return comparisons


def compute_p_values(first: EvalPrediction, second: EvalPrediction) -> np.ndarray:
    """Return each metric's two-sided p-value from a permutation test, which swaps the two models in random rows.

    Ties count half (the mid-p value). Counting them fully makes the test of a discrete metric conservative.
    """
    generator = np.random.default_rng(0)
    row_count = len(first.labels)
    row_indices = np.arange(row_count)
    pooled_rows = first.concatenate(second)
    observed_differences = np.abs(_compute_differences(first, second))
    extreme_counts = np.full(len(observed_differences), 0.5)  # the observed assignment ties with itself
    for _ in range(RESAMPLE_COUNT):
        offsets = row_count * generator.integers(2, size=row_count)
        permuted_first = pooled_rows.select_rows(row_indices + offsets)
        permuted_second = pooled_rows.select_rows(row_indices + row_count - offsets)
        excess = np.abs(_compute_differences(permuted_first, permuted_second)) - observed_differences
        extreme_counts += np.where(np.abs(excess) <= TIE_TOLERANCE, 0.5, excess > 0)
    return np.where(observed_differences <= TIE_TOLERANCE, 1.0, extreme_counts / (RESAMPLE_COUNT + 1))


def compute_difference_intervals(first: EvalPrediction, second: EvalPrediction) -> np.ndarray:
    """Return each metric's paired percentile bootstrap interval, as [metric_count, 2].

    Each model has one pseudo-row on which only it is correct, so that a few rows that all favor one model do not
    give an interval that excludes 0.
    """
    generator = np.random.default_rng(0)
    differences = []
    for _ in range(RESAMPLE_COUNT):
        pseudo_rows = sample_pseudo_rows(first, generator)
        swapped_rows = pseudo_rows.select_rows(np.array([1, 0]))
        row_count = len(first.labels) + len(pseudo_rows.labels)
        indices = generator.integers(row_count, size=row_count)
        first_resample = first.concatenate(pseudo_rows).select_rows(indices)
        second_resample = second.concatenate(swapped_rows).select_rows(indices)
        differences.append(_compute_differences(first_resample, second_resample))
    return np.quantile(differences, [0.025, 0.975], axis=0).T


def _compute_differences(first: EvalPrediction, second: EvalPrediction) -> np.ndarray:
    first_metrics, second_metrics = first.compute_metrics(), second.compute_metrics()
    return np.array([second_metrics[name] - first_metrics[name] for name in get_scorer(first.target).metric_names])
