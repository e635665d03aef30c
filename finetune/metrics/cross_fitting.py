"""The expected score on new rows, corrected for selecting the step, the temperature and any thresholds.

Each fold of validation rows is scored with the settings that the other folds select.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from finetune.data.labeled.targets import EncodedLabels, Target
from finetune.metrics.builtin import EvalPrediction, Logits, Metrics, get_signed_score, pad_logits
from finetune.metrics.calibration import fit_temperature
from finetune.metrics.evaluation import EvaluationResult
from finetune.metrics.external import ExternalMetrics
from finetune.metrics.intervals import compute_intervals
from finetune.metrics.ranking import RANKING_METRICS
from finetune.metrics.scorers import get_scorer
from finetune.metrics.thresholds import tune_thresholds

FOLD_COUNT = 5
REPEAT_COUNT = 10  # random partitions into folds
MIN_ROWS_FOR_TWO_FOLDS = 1000  # half of these rows suffice to fit one temperature, at a quarter of the cost


def cross_fit_temperature(
    target: Target, labels: EncodedLabels, logits: Logits, group_ids: np.ndarray
) -> EvalPrediction:
    """Decode the logits of one evaluation, each row at a temperature that is fitted without its fold.

    Args:
        target: The type of the labels.
        labels: The encoded label of each validation row.
        logits: The logits of each row, before any temperature.
        group_ids: A zero-based integer per row. Rows with the same id stay in one fold.

    Returns:
        The predictions of all rows. With only one group, the temperature is 1.
    """
    label_array, logit_array = get_scorer(target).to_label_array(labels), pad_logits(logits)
    if not group_ids.any():
        return EvalPrediction.from_logits(target, label_array, logit_array)
    fold_count = FOLD_COUNT if len(logit_array) < MIN_ROWS_FOR_TWO_FOLDS else 2
    fold_ids = assign_folds(get_scorer(target).get_fold_strata(label_array), group_ids, fold_count, seed=0)
    temperatures = np.ones((len(logit_array), 1), logit_array.dtype)
    for fold_id in np.unique(fold_ids):
        is_held_out = fold_ids == fold_id
        temperatures[is_held_out] = fit_temperature(target, label_array[~is_held_out], logit_array[~is_held_out])
    return EvalPrediction.from_logits(target, label_array, logit_array / temperatures)


def cross_fit_thresholds(prediction: EvalPrediction, logits: np.ndarray, group_ids: np.ndarray) -> EvalPrediction:
    """Replace the predicted labels of a multi-label `prediction` by those at thresholds tuned without each row's fold.

    Args:
        prediction: The result of `cross_fit_temperature`.
        logits: The logits of each row.
        group_ids: A zero-based integer per row. Rows with the same id stay in one fold.

    Returns:
        A copy with the cross-fitted `predictions`.
    """
    target, labels = prediction.target, prediction.labels
    predictions = prediction.predictions.copy()
    fold_ids = assign_folds(get_scorer(target).get_fold_strata(labels), group_ids, FOLD_COUNT, seed=0)
    for fold_id in np.unique(fold_ids):
        is_held_out = fold_ids == fold_id
        fold_target = target.with_thresholds(tune_thresholds(target, labels[~is_held_out], logits[~is_held_out]))
        fold_prediction = EvalPrediction.from_logits(fold_target, labels[is_held_out], logits[is_held_out])
        predictions[is_held_out] = fold_prediction.predictions
    return replace(prediction, predictions=predictions)


def estimate_metrics(
    candidates: Sequence[EvalPrediction],
    metric_name: str,
    group_ids: np.ndarray,
    is_unseen: np.ndarray,
    external_metrics: ExternalMetrics,
) -> EvaluationResult | None:
    """Estimate the metrics on new rows of the candidate that has the best validation `metric_name`.

    Args:
        candidates: The result of `cross_fit_temperature` for each evaluation, in step order. Ties go to the later step.
        metric_name: The metric that selects the step.
        group_ids: A zero-based integer per row. Rows with the same id stay in one fold.
        is_unseen: For each row, whether it is absent from the training split. Only such rows are scored, but all
            rows are used for selection.
        external_metrics: Metrics to estimate in addition to the built-in ones.

    Returns:
        The metrics, intervals and baseline, or None if there is only one group or no unseen row.

    Raises:
        UserError: If an external metric fails.
    """
    if not group_ids.any() or not is_unseen.any():
        return None
    target, labels = candidates[0].target, candidates[0].labels
    repeat_count = REPEAT_COUNT if len(candidates) > 1 else 1
    indices_by_repeat = [_select_candidates(candidates, metric_name, group_ids, seed) for seed in range(repeat_count)]

    def pool_unseen_rows(sources: Sequence[EvalPrediction]) -> list[EvalPrediction]:
        return [
            _pool_predictions(sources, candidate_indices).select_rows(is_unseen)
            for candidate_indices in indices_by_repeat
        ]

    raw_predictions = pool_unseen_rows(candidates)
    normalized_predictions = pool_unseen_rows([candidate.normalize_predictions() for candidate in candidates])
    builtin_values = _average_metrics([prediction.compute_metrics() for prediction in normalized_predictions])
    external_values = _average_metrics([external_metrics.compute_metrics(prediction) for prediction in raw_predictions])
    baseline = EvalPrediction.from_baseline(target, labels[is_unseen])
    return EvaluationResult(
        rows=int(is_unseen.sum()),
        metrics=builtin_values | external_values,
        intervals=compute_intervals(normalized_predictions),
        baseline=baseline.compute_metrics() | external_metrics.compute_metrics(baseline),
    )


def assign_folds(strata: np.ndarray, group_ids: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold. Unlike scikit-learn's splitters, this accepts fewer groups or class rows than folds."""
    _, first_row_indices = np.unique(group_ids, return_index=True)
    group_strata = strata[first_row_indices]
    shuffled_groups = np.random.default_rng(seed).permutation(len(first_row_indices))
    stratified_groups = shuffled_groups[np.argsort(group_strata[shuffled_groups], kind="stable")]
    group_fold_ids = np.argsort(stratified_groups) % fold_count
    return group_fold_ids[group_ids]


def _select_candidates(
    candidates: Sequence[EvalPrediction], metric_name: str, group_ids: np.ndarray, seed: int
) -> np.ndarray:
    """Return, for each row, the index of the candidate that scores best on the other folds."""
    if metric_name not in RANKING_METRICS:  # computing them would dominate the run time
        candidates = [replace(candidate, probabilities=None) for candidate in candidates]
    strata = get_scorer(candidates[0].target).get_fold_strata(candidates[0].labels)
    fold_ids = assign_folds(strata, group_ids, FOLD_COUNT, seed)
    candidate_indices = np.zeros(len(fold_ids), int)
    for fold_id in np.unique(fold_ids):
        is_held_out = fold_ids == fold_id
        scores = (candidate.select_rows(~is_held_out).compute_metrics()[metric_name] for candidate in candidates)
        signed_scores = [get_signed_score(score, metric_name) for score in scores]
        candidate_indices[is_held_out] = max(range(len(candidates)), key=lambda index: (signed_scores[index], index))
    return candidate_indices


def _pool_predictions(candidates: Sequence[EvalPrediction], candidate_indices: np.ndarray) -> EvalPrediction:
    """Take each row's prediction from the candidate at its item of `candidate_indices`."""
    arrays = {name: values.copy() for name, values in candidates[0].get_prediction_arrays().items()}
    for index, candidate in enumerate(candidates):
        is_selected = candidate_indices == index
        for name, values in candidate.get_prediction_arrays().items():
            arrays[name][is_selected] = values[is_selected]
    return EvalPrediction(candidates[0].target, candidates[0].labels, **arrays)


def _average_metrics(repeat_metrics: Sequence[Metrics]) -> Metrics:
    return {name: fmean(metrics[name] for metrics in repeat_metrics) for name in repeat_metrics[0]}
