"""The scorers of targets with one class or one choice per row."""

__lazy_modules__ = ["scipy.special"]  # validating train.metric does not load SciPy

from collections import Counter
from typing import Any

import numpy as np
from scipy.special import log_softmax

from finetune.data.labeled.targets import ClassificationTarget, MultipleChoiceTarget, SingleLabelTarget
from finetune.metrics.ranking import RANKING_METRICS
from finetune.metrics.scorers.base import DecodedLogits, LogLossTerms, Metrics, Scorer, split_into_chunks
from finetune.metrics.scorers.label_counts import LabelCounts

MAX_RANKED_CLASSES = 200  # ranking metrics keep a probability per row and class for every evaluation


class SingleLabelScorer[TargetType: SingleLabelTarget](Scorer[TargetType]):
    """Labels and predictions are indices, and each row's logits form one softmax."""

    supports_abstention = True

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy", "log_loss"]

    @property
    def baseline_prediction(self) -> int:
        return self.target.majority

    def decode_logits(self, labels: np.ndarray, logits: np.ndarray) -> DecodedLogits:
        predictions = logits.argmax(axis=1)
        chunks = split_into_chunks(logits)
        chunk_values = map(self._decode_chunk, np.array_split(labels, len(chunks)), chunks)
        confidence, losses, probabilities = map(np.concatenate, zip(*chunk_values, strict=True))
        ranked_probabilities = probabilities if self.ranked_indices else None
        return DecodedLogits(predictions, confidence, predictions == labels, losses, ranked_probabilities)

    def _decode_chunk(self, labels: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's top probability, log loss and probabilities of `ranked_indices`."""
        log_probabilities = log_softmax(logits.astype(float), axis=1)
        losses = -log_probabilities[np.arange(len(labels)), labels]
        return np.exp(log_probabilities.max(axis=1)), losses, np.exp(log_probabilities[:, self.ranked_indices])

    def compute_metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Metrics:
        return {"accuracy": float((labels == predictions).mean())}

    def compute_error_scores(self, labels: np.ndarray, logits: np.ndarray, decoded: DecodedLogits) -> np.ndarray:
        assert decoded.confidence is not None
        margins = logits[np.arange(len(labels)), decoded.predictions] - logits.max(axis=1)  # 0 without a threshold
        return (labels != decoded.predictions) * decoded.confidence * np.exp(margins)

    def sample_pseudo_rows(
        self, labels: np.ndarray, predictions: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        # Uniform over the classes that occur, so that the F1 of a rare class is smoothed as much as a frequent one's.
        classes = np.flatnonzero(np.bincount(np.concatenate([labels, predictions])))
        if len(classes) == 1:
            classes = np.append(classes, 0 if classes[0] else 1)
        label, other_label = generator.choice(classes, 2, replace=False)
        return np.array([label, label]), np.array([label, other_label])

    def compute_log_loss_terms(self, labels: np.ndarray, logits: np.ndarray) -> LogLossTerms:
        shifted_logits = logits - logits.max(axis=1, keepdims=True)
        label_logit = shifted_logits[np.arange(len(labels)), labels].mean(dtype=float)
        uniform_logit = shifted_logits.mean(axis=1, dtype=float, where=np.isfinite(shifted_logits)).mean()
        return LogLossTerms(shifted_logits, label_logit, uniform_logit, _sum_logsumexp)


class MultipleChoiceScorer(SingleLabelScorer[MultipleChoiceTarget]):
    """A choice index has no meaning across rows, so there are no per-label metrics."""


class ClassificationScorer(SingleLabelScorer[ClassificationTarget]):
    """Adds the per-class metrics and the confusion matrix."""

    @property
    def metric_names(self) -> list[str]:
        f1_names = ["f1_macro"] if self.target.positive is None else ["f1", "f1_macro"]
        ranking_names = RANKING_METRICS if self.ranked_indices else ()
        return ["accuracy", *f1_names, "matthews", "precision", "recall", *ranking_names, "log_loss"]

    @property
    def label_names(self) -> list[str]:
        return self.target.names

    @property
    def ranked_indices(self) -> list[int]:
        if self._positive_index is not None:
            return [self._positive_index]
        return super().ranked_indices if self.target.output_count <= MAX_RANKED_CLASSES else []

    @property
    def _positive_index(self) -> int | None:
        return None if self.target.positive is None else self.target.names.index(self.target.positive)

    def decode_logits(self, labels: np.ndarray, logits: np.ndarray) -> DecodedLogits:
        return super().decode_logits(labels, logits)._replace(predictions=self.target.predict_labels(logits))

    def compute_metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Metrics:
        metrics = super().compute_metrics(labels, predictions)
        counts = self._count_labels(labels, predictions)
        if self._positive_index is not None:
            metrics["f1"] = float(counts.compute_f1_scores()[self._positive_index])
        metrics |= {"f1_macro": counts.compute_macro_f1(), "matthews": counts.compute_matthews_correlation()}
        return metrics | counts.compute_precision_and_recall(self._positive_index)

    def compute_breakdown(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        pair_counts = Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
        label_counts = self._count_labels(labels, predictions)
        return {
            "labels": label_counts.compute_label_metrics(self.target.names, self.target.thresholds),
            "confusion": sorted((label, prediction, count) for (label, prediction), count in pair_counts.items()),
        }

    def get_fold_strata(self, labels: np.ndarray) -> np.ndarray:
        return labels  # otherwise a class that is rare in one fold is frequent in the others

    def _count_labels(self, labels: np.ndarray, predictions: np.ndarray) -> LabelCounts:
        def count_classes(indices: np.ndarray) -> np.ndarray:
            return np.bincount(indices, minlength=self.target.output_count).astype(float)

        correct_labels = labels[labels == predictions]
        return LabelCounts(count_classes(correct_labels), count_classes(labels), count_classes(predictions))


def _sum_logsumexp(shifted_logits: np.ndarray) -> float:
    """Sum the logsumexp of each row. Its maximum is already 0, so `exp` cannot overflow."""
    return np.log(np.exp(shifted_logits).sum(axis=1)).sum()
