import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics as sklearn_metrics
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

from finetune import UserError
from finetune.metrics.builtin import (
    EvalPrediction,
    compute_baseline_metrics,
    format_metric,
    get_signed_score,
    resolve_metric,
)
from finetune.metrics.scorers import get_scorer
from tests.support.targets import CHOICE_TARGET, FOUR_CLASS_TARGET, FOUR_LABEL_TARGET, REGRESSION_TARGET

SEEDS = st.integers(0, 10_000)


def compute_metrics(target, labels, logits):
    return EvalPrediction.from_logits(target, labels, logits).compute_metrics()


@given(SEEDS, st.integers(1, 40))
def test_classification_metrics_match_sklearn(seed, row_count):
    generator = np.random.default_rng(seed)
    labels, logits = generator.integers(3, size=row_count), generator.normal(size=(row_count, 4))
    for actual, predictions in [
        (compute_metrics(FOUR_CLASS_TARGET, labels, logits), logits.argmax(1)),
        (compute_baseline_metrics(FOUR_CLASS_TARGET, labels), [1] * row_count),
    ]:
        with warnings.catch_warnings(action="ignore"):
            expected = {
                "accuracy": accuracy_score(labels, predictions),
                "f1": f1_score(labels, predictions, labels=[1], average="macro", zero_division=0),
                "f1_macro": f1_score(labels, predictions, average="macro", zero_division=0),
                "matthews": matthews_corrcoef(labels, predictions),
            }
        assert {name: actual[name] for name in expected} == pytest.approx(expected)


@given(SEEDS)
def test_multi_label_metrics_match_sklearn(seed):
    generator = np.random.default_rng(seed)
    labels, logits = generator.random((12, 4)) < 0.3, generator.normal(-1, size=(12, 4))
    actual = compute_metrics(FOUR_LABEL_TARGET, labels.astype(float), logits)
    assert actual["accuracy"] == accuracy_score(labels, logits > 0)
    for average in ("micro", "macro"):
        expected = f1_score(labels, logits > 0, average=average, zero_division=np.nan)
        assert actual[f"f1_{average}"] == pytest.approx(expected)


def test_label_without_rows_does_not_lower_multi_label_macro_f1():
    labels = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0]])
    assert compute_metrics(FOUR_LABEL_TARGET, labels, labels - 0.5)["f1_macro"] == 1


@given(SEEDS)
def test_regression_metrics_with_ties_match_scipy_and_sklearn(seed):
    labels, predictions = np.random.default_rng(seed).integers(6, size=(2, 30)).astype(float)
    expected = {
        "pearson": stats.pearsonr(labels, predictions).statistic,
        "spearman": stats.spearmanr(labels, predictions).statistic,
        "mae": sklearn_metrics.mean_absolute_error(2 * labels + 10, 2 * predictions + 10),
        "rmse": sklearn_metrics.root_mean_squared_error(2 * labels + 10, 2 * predictions + 10),
    }
    assert compute_metrics(REGRESSION_TARGET, labels, predictions[:, None]) == pytest.approx(expected)
    assert compute_baseline_metrics(REGRESSION_TARGET, labels) == pytest.approx(
        {"pearson": 0, "spearman": 0, "mae": 2 * labels.mean(), "rmse": 2 * np.sqrt(np.mean(labels**2))}
    )


def test_calibration_error_matches_formula():
    logits = np.log([[0.9, 0.1], [0.9, 0.1], [0.38, 0.62], [0.62, 0.38]])
    expected = 0.5 * abs(0.9 - 0.5) + 0.5 * abs(0.62 - 1)
    assert compute_metrics(CHOICE_TARGET, [0, 1, 1, 0], logits)["calibration_error"] == pytest.approx(expected)


def test_confidence_ignores_padded_choices():
    prediction = EvalPrediction.from_logits(CHOICE_TARGET, [0, 0], [[0.0, 0.0], [0.0, 0.0, 0.0, 0.0]])
    assert prediction.confidence == pytest.approx([0.5, 0.25])


@pytest.mark.parametrize(
    "target, expected",
    [
        (FOUR_CLASS_TARGET, "accuracy"),
        (FOUR_LABEL_TARGET, "f1_micro"),
        (CHOICE_TARGET, "accuracy"),
        (REGRESSION_TARGET, "pearson"),
    ],
)
def test_default_metric_depends_on_target(target, expected):
    assert resolve_metric(None, target) == expected


def test_unknown_metric_raises_with_suggestion():
    with pytest.raises(UserError, match=r"got 'spearmen'. Did you mean 'spearman'"):
        resolve_metric("spearmen", REGRESSION_TARGET)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["positive_class", "macro_average", "multi_label"])
def test_precision_recall_and_probability_metrics_with_ties_match_sklearn(kind, seed):
    generator = np.random.default_rng(seed)
    logits = generator.normal(size=(12, 4))[generator.integers(12, size=60)]
    if kind == "multi_label":
        target, labels = FOUR_LABEL_TARGET, generator.random((60, 4)) < 0.3
        indicators, predictions, probabilities = labels, logits > 0, special.expit(logits)
        log_loss = sklearn_metrics.log_loss(labels.ravel(), probabilities.ravel())
    else:
        target, labels = replace(FOUR_CLASS_TARGET, positive=None), generator.integers(4, size=60)
        one_hot, probabilities = np.eye(4, dtype=bool), special.softmax(logits, 1)
        indicators, predictions = one_hot[labels], one_hot[logits.argmax(1)]
        log_loss = sklearn_metrics.log_loss(labels, probabilities)
    average = "macro"
    if kind == "positive_class":
        target, average = FOUR_CLASS_TARGET, "binary"
        indicators, predictions, probabilities = indicators[:, 1], predictions[:, 1], probabilities[:, 1]
    expected = {
        "precision": sklearn_metrics.precision_score(indicators, predictions, average=average, zero_division=0),
        "recall": sklearn_metrics.recall_score(indicators, predictions, average=average),
        "roc_auc": sklearn_metrics.roc_auc_score(indicators, probabilities),
        "average_precision": sklearn_metrics.average_precision_score(indicators, probabilities),
        "log_loss": log_loss,
    }
    actual = compute_metrics(target, labels, logits)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    "target, labels, logits",
    [
        (FOUR_CLASS_TARGET, [0, 1, 2, 3], 2 * np.eye(4) - 1),
        (FOUR_LABEL_TARGET, np.eye(4), 2 * np.eye(4) - 1),
        (CHOICE_TARGET, [0, 1], [[1.0, 0.0], [0.0, 1.0, 0.0]]),
        (REGRESSION_TARGET, [-1.0, 0.0, 2.0], [[-1.0], [0.0], [2.0]]),
    ],
    ids=["class", "multi_label", "choice", "score"],
)
def test_every_selection_metric_prefers_correct_logits(target, labels, logits):
    correct_metrics = compute_metrics(target, labels, logits)
    incorrect_metrics = compute_metrics(target, labels, [np.negative(row) for row in logits])
    for name in get_scorer(target).metric_names:
        assert get_signed_score(correct_metrics[name], name) > get_signed_score(incorrect_metrics[name], name), name


def test_correlations_are_not_formatted_as_percentages():
    assert [format_metric(0.9021, name) for name in ("pearson", "spearman", "matthews")] == ["0.902"] * 3
    assert format_metric(0.9021, "precision") == "90.2%"
