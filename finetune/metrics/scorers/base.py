"""The interface of a scorer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from finetune.data.labeled.targets import EncodedLabels, Target

CHUNK_ELEMENT_COUNT = 2**18  # logits converted to float64 at a time

Metrics = dict[str, float]


class DecodedLogits(NamedTuple):
    """The fields of `EvalPrediction` that depend on the model."""

    predictions: np.ndarray
    confidence: np.ndarray | None = None
    is_correct: np.ndarray | None = None
    losses: np.ndarray | None = None
    probabilities: np.ndarray | None = None


class LogLossTerms(NamedTuple):
    """The log loss at temperature T is `sum_logsumexp(shifted_logits / T) / row_count - label_logit / T`."""

    shifted_logits: np.ndarray  # [row_count, output_count], minus the largest logit of each decision
    label_logit: float  # the mean shifted logit of the correct labels
    uniform_logit: float  # the same mean for uniformly distributed labels
    sum_logsumexp: Callable[[np.ndarray], float]  # over any subset of the rows


class Scorer[TargetType: Target](ABC):
    """Decodes the logits and computes the metrics of one target.

    `logits` has the shape [row_count, output_count]. `labels` and `predictions` contain an index, a z-score or a
    boolean multi-hot vector per row.
    """

    label_dtype: ClassVar[type | None] = None  # None is the dtype of the encoded labels
    is_continuous: ClassVar[bool] = False
    supports_abstention: ClassVar[bool] = False
    min_error_loss: ClassVar[float] = math.log(2)  # the minimum loss of an incorrect decision

    def __init__(self, target: TargetType) -> None:
        self.target = target

    @property
    @abstractmethod
    def metric_names(self) -> list[str]:
        """The valid values of `train.metric`. The first is the default."""

    @property
    @abstractmethod
    def baseline_prediction(self) -> float | tuple[float, ...]:
        """The constant prediction of a model that ignores its input."""

    @property
    def label_names(self) -> list[str]:
        """The names of the labels, if they are the same for every row."""
        return []

    @property
    def ranked_indices(self) -> list[int]:
        """The indices in `label_names` of the labels that ROC AUC and average precision are averaged over."""
        return list(range(len(self.label_names)))

    @abstractmethod
    def decode_logits(self, labels: np.ndarray, logits: np.ndarray) -> DecodedLogits:
        """Return each row's prediction, with the other per-row values that the target's metrics need."""

    @abstractmethod
    def compute_metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Metrics:
        """Return the metrics in `metric_names` that depend only on the predicted labels."""

    @abstractmethod
    def compute_error_scores(self, labels: np.ndarray, logits: np.ndarray, decoded: DecodedLogits) -> np.ndarray:
        """Return, per row, the confidence in an incorrect prediction or the absolute error. A correct row has 0."""

    @abstractmethod
    def sample_pseudo_rows(
        self, labels: np.ndarray, predictions: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and the predictions of two rows for the bootstrap: a correct one, then an incorrect one."""

    @abstractmethod
    def compute_log_loss_terms(self, labels: np.ndarray, logits: np.ndarray) -> LogLossTerms | None:
        """Return the terms that temperature scaling minimizes, or None if the outputs are not probabilities."""

    def compute_breakdown(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """Return those of the `EvaluationResult` fields `labels`, `confusion` and `points` that the target has."""
        return {}

    def compute_loss_metrics(self, losses: np.ndarray) -> Metrics:
        """Return the metrics that summarize the `losses` of `decode_logits`."""
        return {"log_loss": float(losses.mean())}

    def compute_baseline_losses(self, labels: np.ndarray) -> np.ndarray | None:
        """Return the loss of `baseline_prediction` on each row, or None if the loss needs probabilities."""
        return None

    def to_indicators(self, labels: np.ndarray, label_indices: Sequence[int]) -> np.ndarray:
        """Return whether each row has each label in `label_indices`: [row_count, index_count]."""
        return labels[:, None] == np.asarray(label_indices)

    def convert_values(self, values: np.ndarray, source_target: TargetType) -> np.ndarray:
        """Convert labels or predictions from the encoding of `source_target`, which has the same `label_names`."""
        return values

    def to_label_array(self, labels: EncodedLabels | np.ndarray) -> np.ndarray:
        """Convert the result of `target.encode` to the array that the other methods take."""
        return np.asarray(labels, self.label_dtype)

    def to_external_values(self, values: np.ndarray) -> list[Any]:
        """Convert labels or predictions to the values that a metric of the `evaluate` library takes."""
        return values.astype(int).tolist()

    def get_fold_strata(self, labels: np.ndarray) -> np.ndarray:
        """Return one integer per row, by which cross-fitting stratifies its folds."""
        return np.zeros(len(labels), int)

    def normalize_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Return one step's `predictions` in a form that can be pooled with another step's, with equal metrics."""
        return predictions


def split_into_chunks(logits: np.ndarray) -> list[np.ndarray]:
    """Split `logits` by rows into views of about `CHUNK_ELEMENT_COUNT` elements, to bound temporary memory."""
    chunk_count = min(logits.size // CHUNK_ELEMENT_COUNT + 1, len(logits))
    return np.array_split(logits, chunk_count)
