"""The scorer of a regression target."""

__lazy_modules__ = ["scipy.stats"]  # validating train.metric does not load SciPy

from typing import Any

import numpy as np
from scipy.stats import rankdata

from finetune.data.labeled.targets import RegressionTarget
from finetune.metrics.scorers.base import DecodedLogits, Metrics, Scorer

MAX_SCATTER_POINTS = 1000


class RegressionScorer(Scorer[RegressionTarget]):
    """Labels and predictions are z-scores. Losses are absolute errors, in the unit of the data."""

    is_continuous = True
    min_error_loss = 0.0

    @property
    def metric_names(self) -> list[str]:
        return ["pearson", "spearman", "mae", "rmse"]

    @property
    def baseline_prediction(self) -> float:
        return 0.0  # the training mean

    def decode_logits(self, labels: np.ndarray, logits: np.ndarray) -> DecodedLogits:
        predictions = logits[:, 0].astype(float)
        return DecodedLogits(predictions, losses=np.abs(labels - predictions) * self.target.deviation)

    def compute_baseline_losses(self, labels: np.ndarray) -> np.ndarray:
        return np.abs(labels - self.baseline_prediction) * self.target.deviation

    def compute_loss_metrics(self, losses: np.ndarray) -> Metrics:
        return {"mae": float(losses.mean()), "rmse": float(np.sqrt(np.square(losses).mean()))}

    def compute_metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Metrics:
        return {
            "pearson": _compute_correlation(labels, predictions),
            "spearman": _compute_correlation(rankdata(labels), rankdata(predictions)),
        }

    def compute_error_scores(self, labels: np.ndarray, logits: np.ndarray, decoded: DecodedLogits) -> np.ndarray:
        return np.abs(labels - decoded.predictions)

    def sample_pseudo_rows(
        self, labels: np.ndarray, predictions: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a label and a prediction of equal rank, then an independent pair."""
        rank, label_index, prediction_index = generator.integers(len(labels), size=3)
        pseudo_labels = np.array([np.partition(labels, rank)[rank], labels[label_index]])
        pseudo_predictions = np.array([np.partition(predictions, rank)[rank], predictions[prediction_index]])
        return pseudo_labels, pseudo_predictions

    def compute_log_loss_terms(self, labels: np.ndarray, logits: np.ndarray) -> None:
        return None

    def compute_breakdown(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        stride = len(labels) // MAX_SCATTER_POINTS + 1
        z_score_pairs = np.stack([labels, predictions], axis=1)[::stride]
        return {"points": self.target.unstandardize(z_score_pairs).tolist()}

    def convert_values(self, values: np.ndarray, source_target: RegressionTarget) -> np.ndarray:
        if source_target == self.target:
            return values
        return (source_target.unstandardize(values) - self.target.mean) / self.target.deviation

    def to_external_values(self, values: np.ndarray) -> list[float]:
        return self.target.unstandardize(values).tolist()

    def normalize_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Standardize: a correlation is invariant to one step's offset and scale, but not to a mixture of them."""
        centered_predictions = predictions - predictions.mean()
        return centered_predictions / (centered_predictions.std() or 1)


def _compute_correlation(labels: np.ndarray, predictions: np.ndarray) -> float:
    """Return the Pearson correlation, or 0 if either array is constant."""
    if not np.ptp(labels) or not np.ptp(predictions):
        return 0.0
    return float(np.corrcoef(labels, predictions)[0, 1])
