"""The rule that converts probabilities to predictions, with its scores. Its field names are stored keys."""

__lazy_modules__ = ["scipy.special"]  # opening a run does not load SciPy

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import betaincinv

from finetune.metrics.builtin import format_interval, format_metric
from finetune.metrics.cross_fitting import FOLD_COUNT, REPEAT_COUNT, assign_folds
from finetune.metrics.thresholds import Requirement, select_threshold

Probability = Annotated[float, Field(ge=0, le=1)]


class RuleScore(BaseModel):
    """One proportion that a rule achieves.

    Attributes:
        label: The label of a `precision` or `recall`; None for the `coverage` and `accuracy` under abstention.
        metric: The name of the proportion.
        value: Its value on the rows that selected the rule.
        estimate: Its expected value on new rows.
        interval: The 95% confidence interval of its value on new rows.
    """

    label: str | None
    metric: str
    value: float
    estimate: float
    interval: tuple[float, float]

    @classmethod
    def from_outcomes(cls, label: str | None, metric: str, outcomes: np.ndarray, repeats: Sequence[np.ndarray]) -> Self:
        """Summarize the boolean `outcomes` on the rows that selected the rule, and the cross-fitted `repeats`.

        `outcomes` is biased upward, and `repeats` downward. The estimate is the mean of both proportions, and the
        interval includes the Clopper-Pearson intervals of both.
        """
        mean_successes = float(np.mean([repeat.sum() for repeat in repeats]))
        mean_count = float(np.mean([len(repeat) for repeat in repeats]))
        bounds = [
            *_compute_exact_interval(int(outcomes.sum()), len(outcomes)),
            *_compute_exact_interval(round(mean_successes), round(mean_count)),
        ]
        value = outcomes.mean() if len(outcomes) else 0.0
        estimate = (value + (mean_successes / mean_count if mean_count else 0.0)) / 2
        return cls(label=label, metric=metric, value=value, estimate=estimate, interval=(min(bounds), max(bounds)))


class DecisionRule(BaseModel):
    """The content of decision.json.

    Attributes:
        thresholds: Label name → the minimum probability at which it is predicted.
        min_confidence: The minimum top probability at which a row gets a prediction, or None to never abstain.
        rows: The number of rows on which the rule was selected and scored.
        scores: The scores of the rule.
    """

    thresholds: dict[str, Probability] = {}
    min_confidence: Probability | None = None
    rows: int = 0
    scores: list[RuleScore] = []

    def apply_abstention(self, prediction: dict[str, Any]) -> dict[str, Any]:
        """Return one result of `decode_batch`, with a `prediction` of None if it is below `min_confidence`."""
        if self.min_confidence is None:
            return prediction
        probabilities = prediction["probabilities"]
        confidence = max(probabilities.values() if isinstance(probabilities, dict) else probabilities)
        return prediction if confidence >= self.min_confidence else prediction | {"prediction": None}

    def format_lines(self) -> list[str]:
        """Describe each threshold, followed by an indented line for each of its scores."""
        headings: dict[str | None, str] = {
            name: f"Predict {name!r} at a probability of {threshold:.4g} or more."
            for name, threshold in self.thresholds.items()
        }
        if self.min_confidence is not None:
            headings[None] = f"Abstain below a confidence of {self.min_confidence:.4g}."
        lines = []
        for label, heading in headings.items():
            lines += [heading, *(self._format_score(score) for score in self.scores if score.label == label)]
        return lines

    def _format_score(self, score: RuleScore) -> str:
        value, estimate = format_metric(score.value, score.metric), format_metric(score.estimate, score.metric)
        return (
            f"  {score.metric} {estimate} (95% interval {format_interval(score.interval, score.metric)}) "
            f"expected on new rows; {value} on these {self.rows:,} rows"
        )


def fit_label_threshold(
    label: str, is_positive: np.ndarray, probabilities: np.ndarray, group_ids: np.ndarray, requirement: Requirement
) -> tuple[float, list[RuleScore]] | None:
    """Select one label's threshold, and estimate its precision and recall on new rows.

    The threshold is selected to meet `requirement` on these rows, so its scores on them are optimistic. The estimate
    also scores each fold at the threshold that the other folds select.

    Args:
        label: The name of the label.
        is_positive: Whether each row has the label.
        probabilities: The label's probability in each row.
        group_ids: A zero-based integer per row. Rows with the same id stay in one fold.
        requirement: The constraint on the threshold.

    Returns:
        The threshold, with its precision and recall. None if no threshold meets `requirement`.
    """
    threshold = select_threshold(is_positive, probabilities, requirement)
    if threshold is None:
        return None
    is_selected = probabilities >= threshold
    precision_repeats, recall_repeats = [], []
    for seed in range(REPEAT_COUNT):
        fold_ids = assign_folds(is_positive, group_ids, FOLD_COUNT, seed)
        cross_fitted_decisions = _cross_fit_decisions(is_positive, probabilities, fold_ids, requirement)
        precision_repeats.append(is_positive[cross_fitted_decisions])
        recall_repeats.append(cross_fitted_decisions[is_positive])
    return threshold, [
        RuleScore.from_outcomes(label, "precision", is_positive[is_selected], precision_repeats),
        RuleScore.from_outcomes(label, "recall", is_selected[is_positive], recall_repeats),
    ]


def score_abstention(is_correct: np.ndarray, confidence: np.ndarray, min_confidence: float) -> list[RuleScore]:
    """Return the fraction of the rows whose `confidence` reaches `min_confidence`, and the accuracy on those."""
    is_covered = confidence >= min_confidence
    outcomes = {"coverage": is_covered, "accuracy": is_correct[is_covered]}
    return [RuleScore.from_outcomes(None, metric, values, [values]) for metric, values in outcomes.items()]


def _cross_fit_decisions(
    is_positive: np.ndarray, probabilities: np.ndarray, fold_ids: np.ndarray, requirement: Requirement
) -> np.ndarray:
    """Return whether each row reaches the threshold of the other folds. It is false if they have no threshold."""
    is_selected = np.zeros(len(is_positive), bool)
    for fold_id in np.unique(fold_ids):
        is_held_out = fold_ids == fold_id
        if is_held_out.all():
            continue
        threshold = select_threshold(is_positive[~is_held_out], probabilities[~is_held_out], requirement)
        if threshold is not None:
            is_selected[is_held_out] = probabilities[is_held_out] >= threshold
    return is_selected


def _compute_exact_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    failure_count = trial_count - success_count
    lower = betaincinv(success_count, failure_count + 1, 0.025) if success_count else 0.0
    upper = betaincinv(success_count + 1, failure_count, 0.975) if failure_count else 1.0
    return lower, upper
