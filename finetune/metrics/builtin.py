"""The built-in metrics: their selection, their formatting, and their computation from logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from finetune.data.labeled.targets import EncodedLabels, Target
from finetune.errors import UserError, format_names, format_suggestion
from finetune.metrics.ranking import RANKING_METRICS, compute_ranking_metrics
from finetune.metrics.scorers import get_scorer
from finetune.metrics.scorers.base import DecodedLogits, Metrics

CALIBRATION_BIN_COUNT = 15
MAX_LOSS = 700  # exp overflows float64 above about 709

_PERCENTAGE_METRICS = {
    "accuracy",
    "accuracy_normalised",
    "calibration_error",
    "coverage",
    "f1",
    "f1_macro",
    "f1_micro",
    "precision",
    "recall",
}
_THREE_DECIMAL_METRICS = {"matthews", "pearson", "spearman", *RANKING_METRICS}
_MINIMIZED_METRICS = {"calibration_error", "log_loss", "mae", "perplexity", "rmse"}

Logits = Sequence[Sequence[float]] | np.ndarray


def resolve_metric(name: str | None, target: Target) -> str:
    """Resolve the metric that selects the best step.

    Args:
        name: The value of `train.metric`, or None for the default.
        target: The type of the labels.

    Returns:
        The name of a built-in metric.

    Raises:
        UserError: If `target` has no metric `name`.
    """
    metric_names = get_scorer(target).metric_names
    if name is None:
        return metric_names[0]
    if name in metric_names:
        return name
    if name == "f1":
        suggestion = " For 'f1', name the positive class in data.positive."
    else:
        suggestion = format_suggestion(name, metric_names) or " To report another metric, list it in train.metrics."
    raise UserError(
        f"train.metric must be one of {format_names(metric_names)} for this task, got '{name}'.{suggestion}"
    )


def compute_perplexity(loss: float) -> float:
    """Return exp(`loss`). Raise `UserError` if `loss` is NaN or at least `MAX_LOSS`."""
    if not loss < MAX_LOSS:
        raise UserError(f"The model's loss is {loss:.4g}: its training diverged. Try a lower train.lr.")
    return float(np.exp(loss))


def get_signed_score(value: float, name: str) -> float:
    """Return the `value` of the metric `name`, negated if lower is better."""
    return -value if name in _MINIMIZED_METRICS else value


def format_metric(value: float, name: str) -> str:
    """Format the `value` of the metric `name`: a proportion as a percentage, any other as a number."""
    if name in _PERCENTAGE_METRICS:
        return f"{value:.1%}"
    if name in _THREE_DECIMAL_METRICS:
        return f"{value:.3f}"
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def format_interval(bounds: Sequence[float], name: str) -> str:
    """Format the `bounds` of an interval of the metric `name`, as in "81.7% to 96.3%"."""
    return " to ".join(format_metric(bound, name) for bound in bounds)


def pad_logits(logits: Logits) -> np.ndarray:
    """Return [row_count, max_output_count], with −∞ for the choices that a row lacks. float32 stays float32."""
    if isinstance(logits, np.ndarray):
        return logits
    dtype = np.promote_types(np.asarray(logits[0]).dtype, np.float32)
    padded_logits = np.full((len(logits), max(map(len, logits))), -np.inf, dtype)
    for padded_row, row in zip(padded_logits, logits, strict=True):
        padded_row[: len(row)] = row
    return padded_logits


@dataclass(frozen=True)
class EvalPrediction:
    """The labels and the predictions of one split.

    Attributes:
        target: The type of the labels.
        labels: Per row, an index, a z-score or a boolean multi-hot vector.
        predictions: Per row, in the same form as `labels`.
        confidence: Per row, the probability of the most probable label. None if there are no probabilities.
        is_correct: Per row, whether it has that label. None if `confidence` is None.
        losses: Per row, the log loss or the absolute error. None if only the predicted labels are known.
        probabilities: Per row, the probability of each label in the scorer's `ranked_indices`, or None.
    """

    target: Target
    labels: np.ndarray
    predictions: np.ndarray
    confidence: np.ndarray | None = None
    is_correct: np.ndarray | None = None
    losses: np.ndarray | None = None
    probabilities: np.ndarray | None = None

    @classmethod
    def from_logits(cls, target: Target, labels: EncodedLabels | np.ndarray, logits: Logits) -> Self:
        """Decode the `logits` of the rows that have the encoded `labels`."""
        scorer = get_scorer(target)
        label_array = scorer.to_label_array(labels)
        return cls(target, label_array, *scorer.decode_logits(label_array, pad_logits(logits)))

    @classmethod
    def from_baseline(cls, target: Target, labels: EncodedLabels | np.ndarray) -> Self:
        """Predict the training split's most frequent label, or its mean score, for every row of `labels`."""
        scorer = get_scorer(target)
        label_array = scorer.to_label_array(labels)
        predictions = np.full_like(label_array, scorer.baseline_prediction)
        return cls(target, label_array, predictions, losses=scorer.compute_baseline_losses(label_array))

    def get_prediction_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields that depend on the model, by name."""
        arrays = {name: getattr(self, name) for name in DecodedLogits._fields}
        return {name: values for name, values in arrays.items() if values is not None}

    def select_rows(self, selector: np.ndarray) -> Self:
        """Return the rows in `selector`, which is a boolean mask or an array of row indices."""
        arrays = {name: values[selector] for name, values in self.get_prediction_arrays().items()}
        return type(self)(self.target, self.labels[selector], **arrays)

    def concatenate(self, other: Self) -> Self:
        """Return these rows followed by those of `other`, with only the arrays that both have."""
        names = ["labels", *(self.get_prediction_arrays().keys() & other.get_prediction_arrays().keys())]
        arrays = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names}
        return type(self)(self.target, **arrays)

    def compute_metrics(self) -> Metrics:
        """Return those of the target's metrics, and `calibration_error`, whose per-row arrays are present."""
        scorer = get_scorer(self.target)
        metrics = scorer.compute_metrics(self.labels, self.predictions)
        if self.probabilities is not None:
            indicators = scorer.to_indicators(self.labels, scorer.ranked_indices)
            metrics |= compute_ranking_metrics(indicators, self.probabilities)
        if self.losses is not None:
            metrics |= scorer.compute_loss_metrics(self.losses)
        if self.confidence is not None:
            confidence_sums, correct_counts = self._compute_calibration_sums()
            metrics["calibration_error"] = float(np.abs(confidence_sums - correct_counts).sum() / len(self.labels))
        return metrics

    def normalize_predictions(self) -> Self:
        """Return a copy whose rows can be pooled with another model's. Its metrics are the same."""
        return replace(self, predictions=get_scorer(self.target).normalize_predictions(self.predictions))

    def _compute_calibration_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum of the confidence and the correct count of each equal-width bin."""
        assert self.confidence is not None
        bin_indices = np.minimum(self.confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
        confidence_sums = np.bincount(bin_indices, self.confidence, CALIBRATION_BIN_COUNT)
        correct_counts = np.bincount(bin_indices, self.is_correct, CALIBRATION_BIN_COUNT)
        return confidence_sums, correct_counts


def compute_baseline_metrics(target: Target, labels: EncodedLabels) -> Metrics:
    """Return the metrics of the majority baseline on the encoded `labels`."""
    return EvalPrediction.from_baseline(target, labels).compute_metrics()
