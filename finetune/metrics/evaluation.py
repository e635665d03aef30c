"""The evaluation of one split, as a run stores it. It contains no input text, and its field names are stored keys."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from finetune.data.labeled.targets import EncodedLabels, Target
from finetune.metrics.builtin import EvalPrediction, Logits, Metrics, pad_logits
from finetune.metrics.curves import Curve, compute_coverage_curve, compute_precision_recall_curve
from finetune.metrics.external import ExternalMetrics
from finetune.metrics.intervals import compute_intervals
from finetune.metrics.scorers import get_scorer
from finetune.metrics.scorers.base import DecodedLogits

MAX_PREDICTION_ERRORS = 25
MAX_RELIABILITY_BINS = 10
MIN_RELIABILITY_BIN_ROWS = 15


class LabelMetrics(BaseModel):
    """The metrics of one label. `rows` is its support, and `threshold` is None if it has the default."""

    name: str
    rows: int
    precision: float
    recall: float
    f1: float
    threshold: float | None = None


class CalibrationBin(BaseModel):
    """The row count, mean confidence and accuracy of one bin of the reliability diagram."""

    rows: int
    confidence: float
    accuracy: float


class PredictionError(BaseModel):
    """One mispredicted row.

    Attributes:
        row: Its index in the split.
        where: Its location in the data source.
        gold: The display text of its label.
        predicted: The display text of the prediction.
        confidence: The probability of the incorrect prediction, or None for a regression target.
    """

    row: int
    where: str
    gold: str
    predicted: str
    confidence: float | None


class EvaluationResult(BaseModel):
    """The metrics and the error analysis of one split.

    Attributes:
        rows: The number of rows.
        metrics: Metric name → value.
        intervals: Metric name → the bounds of its 95% confidence interval.
        baseline: Metric name → the value of the majority baseline.
        linear_baseline: Metric name → the value of the TF-IDF baseline.
        linear_baseline_rows: The number of rows that the TF-IDF baseline was trained on.
        truncated: The number of rows whose prompt was truncated on the left.
        overlap_rows: The number of rows whose texts also occur in an earlier split: train, then validation.
        labels: The metrics of each named label.
        confusion: The nonzero cells of the confusion matrix, as (true class, predicted class, row count).
        bands: The calibration bins, which have equal row counts. Release 0.3.0 stored bins of equal width.
        precision_recall: Points (recall, precision) of the label `curve_label`.
        curve_label: The positive class or the rarer of two classes, or None for the micro average of all labels.
        coverage: Points (fraction of the rows, accuracy) of the rows above each confidence.
        points: For a regression target, a sample of (true score, predicted score).
        mistakes: The most confident incorrect predictions or the largest errors, in descending order.
    """

    rows: int
    metrics: Metrics
    intervals: dict[str, tuple[float, float]] = {}
    baseline: Metrics = {}
    linear_baseline: Metrics = {}
    linear_baseline_rows: int = 0
    truncated: int = 0
    overlap_rows: int = 0
    labels: list[LabelMetrics] = []
    confusion: list[tuple[int, int, int]] = []
    bands: list[CalibrationBin] = []
    precision_recall: Curve = []
    curve_label: str | None = None
    coverage: Curve = []
    points: list[tuple[float, float]] = []
    mistakes: list[PredictionError] = []

    @classmethod
    def from_logits(
        cls,
        target: Target,
        labels: EncodedLabels,
        logits: Logits,
        locations: Sequence[str],
        external_metrics: ExternalMetrics,
    ) -> Self:
        """Evaluate a model's logits on one split.

        Args:
            target: The type of the labels.
            labels: The encoded label of each row.
            logits: The logits of each row.
            locations: The location of each row in its data source.
            external_metrics: Metrics to compute in addition to the built-in ones.

        Returns:
            The result, with `truncated` and `overlap_rows` left for the caller to set.

        Raises:
            UserError: If an external metric fails.
        """
        logits = pad_logits(logits)
        prediction = EvalPrediction.from_logits(target, labels, logits)
        baseline = EvalPrediction.from_baseline(target, labels)
        return cls(
            rows=len(labels),
            metrics=prediction.compute_metrics() | external_metrics.compute_metrics(prediction),
            intervals=compute_intervals([prediction]),
            baseline=baseline.compute_metrics() | external_metrics.compute_metrics(baseline),
            bands=_build_calibration_bins(prediction),
            mistakes=_find_top_errors(prediction, logits, locations),
            **_compute_curves(prediction),
            **get_scorer(target).compute_breakdown(prediction.labels, prediction.predictions),
        )


def _build_calibration_bins(prediction: EvalPrediction) -> list[CalibrationBin]:
    confidence, is_correct = prediction.confidence, prediction.is_correct
    if confidence is None or is_correct is None:
        return []
    bin_count = min(max(len(confidence) // MIN_RELIABILITY_BIN_ROWS, 1), MAX_RELIABILITY_BINS)
    shuffled_indices = np.random.default_rng(0).permutation(len(confidence))  # a file may be sorted by label
    sorted_indices = shuffled_indices[np.argsort(confidence[shuffled_indices], kind="stable")]
    return [
        CalibrationBin(rows=len(indices), confidence=confidence[indices].mean(), accuracy=is_correct[indices].mean())
        for indices in np.array_split(sorted_indices, bin_count)
    ]


def _compute_curves(prediction: EvalPrediction) -> dict[str, Any]:
    """Return those of the fields `coverage`, `precision_recall` and `curve_label` that the target has."""
    curves: dict[str, Any] = {}
    if prediction.confidence is not None and prediction.is_correct is not None:
        curves["coverage"] = compute_coverage_curve(prediction.is_correct, prediction.confidence)
    if prediction.probabilities is not None:
        scorer = get_scorer(prediction.target)
        indicators = scorer.to_indicators(prediction.labels, scorer.ranked_indices)
        probabilities = prediction.probabilities
        if len(scorer.ranked_indices) == 1 or prediction.target.as_binary_classification():
            column_index = int(indicators.sum(axis=0).argmin())
            indicators, probabilities = indicators[:, column_index], probabilities[:, column_index]
            curves["curve_label"] = scorer.label_names[scorer.ranked_indices[column_index]]
        curves["precision_recall"] = compute_precision_recall_curve(indicators.ravel(), probabilities.ravel())
    return curves


def _find_top_errors(prediction: EvalPrediction, logits: np.ndarray, locations: Sequence[str]) -> list[PredictionError]:
    target, decoded_logits = prediction.target, DecodedLogits(**prediction.get_prediction_arrays())
    error_scores = get_scorer(target).compute_error_scores(prediction.labels, logits, decoded_logits)
    row_indices = np.argsort(-error_scores, kind="stable")[:MAX_PREDICTION_ERRORS].tolist()
    return [
        PredictionError(
            row=row_index,
            where=locations[row_index],
            gold=target.format_label(prediction.labels[row_index]),
            predicted=target.format_label(prediction.predictions[row_index]),
            confidence=None if prediction.confidence is None else error_scores[row_index],
        )
        for row_index in row_indices
        if error_scores[row_index]
    ]
