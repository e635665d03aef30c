"""Fine-tuning as a scikit-learn classifier."""

import tempfile
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, check_random_state, column_or_1d

from finetune.api.training import train
from finetune.errors import UserError, format_names
from finetune.recipe import Overrides
from finetune.transforms import TASKS

SUPPORTED_TASKS = ("classification", "entailment", "similarity")


class Classifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that fine-tunes a pretrained decoder on texts or text pairs.

    Args:
        model: A Hub id, a model directory or a run directory.
        task: `classification` for one text per row; `entailment` or `similarity` for a pair.
        epochs: The number of training epochs.
        batch_size: The number of examples per optimizer step.
        lr: The peak learning rate, or None for the recipe's default.
        lm_weight: The weight of the auxiliary language modeling loss.
        holdout: The fraction of rows that `fit` holds out for checkpoint selection and calibration.
        random_state: The training seed. None or a `RandomState` draws a seed at each `fit`.
        overrides: `key=value` overrides for any other recipe key.
        verbose: Whether to show training progress.

    Attributes:
        classes_: The sorted distinct labels passed to `fit`.
        run_: The trained `Run`. Its directory is deleted when `fit` returns.
    """

    def __init__(
        self,
        model: str = "openai-community/gpt2",
        task: str = "classification",
        *,
        epochs: int = 3,
        batch_size: int = 32,
        lr: float | None = None,
        lm_weight: float = 0.0,
        holdout: float = 0.1,
        random_state: int | np.random.RandomState | None = 0,
        overrides: Overrides = (),
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.task = task
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.lm_weight = lm_weight
        self.holdout = holdout
        self.random_state = random_state
        self.overrides = overrides
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Fine-tune the model.

        Args:
            X: Texts of shape [row_count], or text pairs of shape [row_count, 2].
            y: Class labels of shape [row_count].

        Returns:
            This estimator.

        Raises:
            UserError: If a parameter is invalid, or the shape of `X` does not match `task`.
            ValueError: If `y` does not contain one class label per row.
        """
        rows = self._build_rows(X)
        labels = column_or_1d(y)
        check_consistent_length(rows, labels)
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        labeled_rows = [row | {"label": index} for row, index in zip(rows, class_indices.tolist(), strict=True)]
        train_config = {
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "lm_weight": self.lm_weight,
            "seed": self._resolve_seed(),
        }
        if self.lr is not None:
            train_config["lr"] = self.lr
        recipe = {
            "model": self.model,
            "task": self.task,
            "data": {"train": labeled_rows, "holdout": self.holdout, "target": "class"},
            "train": train_config,
        }
        with tempfile.TemporaryDirectory() as run_directory:
            self.run_ = train(recipe, self.overrides, out=run_directory, quiet=not self.verbose)
        self.run_.recipe.data.train.rows = None  # type: ignore[union-attr]  # keep texts out of a pickle
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict calibrated class probabilities.

        Args:
            X: Texts or text pairs, as in `fit`.

        Returns:
            Probabilities of shape [row_count, class_count], with columns in the order of `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
            UserError: If the shape of `X` does not match `task`.
        """
        check_is_fitted(self)
        label_names = [str(index) for index in range(len(self.classes_))]
        predictions = self.run_.stream(self._build_rows(X))
        probabilities = [[row["probabilities"][name] for name in label_names] for row in predictions]
        return np.array(probabilities).reshape(-1, len(label_names))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: Texts or text pairs, as in `fit`.

        Returns:
            Elements of `classes_`, of shape [row_count].

        Raises:
            NotFittedError: If `fit` has not been called.
            UserError: If the shape of `X` does not match `task`.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _resolve_seed(self) -> int:
        """Return `random_state` if it is an integer, and otherwise draw a seed from it, as scikit-learn does."""
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(np.iinfo(np.int32).max))

    def _build_rows(self, X: Any) -> list[dict[str, Any]]:
        if self.task not in SUPPORTED_TASKS:
            raise UserError(f"task must be one of {format_names(SUPPORTED_TASKS)}, got '{self.task}'.")
        roles = TASKS[self.task].roles
        texts = np.asarray(X, dtype=object)
        if texts.ndim == 0 or texts.size != len(texts) * len(roles):
            raise UserError(
                f"X must have one row per example and the columns {format_names(roles)}, got shape {texts.shape}."
            )
        return [dict(zip(roles, row, strict=True)) for row in texts.reshape(-1, len(roles))]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        return tags
