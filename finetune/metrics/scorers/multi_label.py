"""The scorer of a multi-label target."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from finetune.data.labeled.targets import MultiLabelTarget
from finetune.metrics.ranking import RANKING_METRICS
from finetune.metrics.scorers.base import DecodedLogits, LogLossTerms, Metrics, Scorer
from finetune.metrics.scorers.label_counts import LabelCounts


class MultiLabelScorer(Scorer[MultiLabelTarget]):
    """Labels and predictions are boolean [row_count, label_count] arrays, and each logit has its own sigmoid."""

    label_dtype = bool

    @property
    def metric_names(self) -> list[str]:
        return ["f1_micro", "f1_macro", "accuracy", "precision", "recall", *RANKING_METRICS, "log_loss"]

    @property
    def label_names(self) -> list[str]:
        return self.target.names

    @property
    def baseline_prediction(self) -> tuple[float, ...]:
        return self.target.majority

    def decode_logits(self, labels: np.ndarray, logits: np.ndarray) -> DecodedLogits:
        probabilities = self.target.compute_probabilities(logits)
        losses = np.logaddexp(0, np.where(labels, -logits, logits)).mean(axis=1, dtype=float)
        has_top_label = labels[np.arange(len(labels)), logits.argmax(axis=1)]
        return DecodedLogits(
            self.target.predict_labels(logits), probabilities.max(axis=1), has_top_label, losses, probabilities
        )

    def compute_metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Metrics:
        counts = _count_labels(labels, predictions)
        return {
            "f1_micro": counts.compute_micro_f1(),
            "f1_macro": counts.compute_macro_f1(),
            "accuracy": float((labels == predictions).all(axis=1).mean()),
            **counts.compute_precision_and_recall(),
        }

    def to_indicators(self, labels: np.ndarray, label_indices: Sequence[int]) -> np.ndarray:
        return labels[:, label_indices]

    def compute_error_scores(self, labels: np.ndarray, logits: np.ndarray, decoded: DecodedLogits) -> np.ndarray:
        probabilities = self.target.compute_probabilities(logits)
        decision_confidence = np.where(decoded.predictions, probabilities, 1 - probabilities)
        return ((labels != decoded.predictions) * decision_confidence).max(axis=1)

    def sample_pseudo_rows(
        self, labels: np.ndarray, predictions: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        # Uniform over the labels that occur, so that the F1 of a rare label is smoothed as much as a frequent one's.
        label_indices = np.flatnonzero(labels.any(axis=0) | predictions.any(axis=0))
        shuffled_indices = generator.permutation(label_indices if len(label_indices) else [0])
        one_hot = np.arange(labels.shape[1]) == shuffled_indices[0]
        error_prediction = np.isin(np.arange(labels.shape[1]), shuffled_indices[1:2])  # another label, if there is one
        return np.stack([one_hot, one_hot]), np.stack([one_hot, error_prediction])

    def compute_log_loss_terms(self, labels: np.ndarray, logits: np.ndarray) -> LogLossTerms:
        # Each label is a decision between the logits 0 and x. After the shift, one is 0 and the other is -|x|.
        shifted_logits = -np.abs(logits)
        is_incorrect = (logits > 0) != labels
        label_logit = shifted_logits.sum(dtype=float, where=is_incorrect) / shifted_logits.size
        uniform_logit = shifted_logits.mean(dtype=float) / 2
        return LogLossTerms(shifted_logits, label_logit, uniform_logit, _sum_logsumexp)

    def compute_breakdown(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        label_counts = _count_labels(labels, predictions)
        return {"labels": label_counts.compute_label_metrics(self.target.names, self.target.thresholds)}


def _count_labels(labels: np.ndarray, predictions: np.ndarray) -> LabelCounts:
    return LabelCounts(
        true_positives=(labels & predictions).sum(axis=0, dtype=float),
        support=labels.sum(axis=0, dtype=float),
        predicted_positives=predictions.sum(axis=0, dtype=float),
    )


def _sum_logsumexp(shifted_logits: np.ndarray) -> float:
    """Sum over the rows the mean over the labels of logsumexp(0, x), where x <= 0."""
    return np.log1p(np.exp(shifted_logits)).mean(axis=1).sum()
