import numpy as np
import pytest
from scipy import special, stats

from finetune.data.labeled.targets import ClassificationTarget, MultiLabelTarget, MultipleChoiceTarget, RegressionTarget
from finetune.metrics import cross_fitting
from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.calibration import fit_temperature
from finetune.metrics.cross_fitting import cross_fit_temperature, cross_fit_thresholds, estimate_metrics
from finetune.metrics.external import ExternalMetrics
from finetune.metrics.thresholds import tune_thresholds

BINARY_TARGET = ClassificationTarget(["no", "yes"], {}, positive=None, majority=0)


def estimate_default_metrics(candidates, metric_name="accuracy", group_ids=None, is_unseen=None):
    row_count = len(candidates[0].labels)
    group_ids = np.arange(row_count) if group_ids is None else group_ids
    is_unseen = np.ones(row_count, bool) if is_unseen is None else is_unseen
    return estimate_metrics(candidates, metric_name, group_ids, is_unseen, ExternalMetrics({}))


@pytest.mark.parametrize(
    "target, metric_name, sample_values, chance_score, duplicate_count",
    [
        (BINARY_TARGET, "accuracy", lambda generator: generator.integers(2, size=40), 0.5, 1),
        (BINARY_TARGET, "accuracy", lambda generator: generator.integers(2, size=40), 0.5, 4),
        (MultipleChoiceTarget("from_0", 0), "accuracy", lambda generator: generator.integers(4, size=40), 0.25, 1),
        (
            MultiLabelTarget(["a", "b"], {}, (0.0, 1.0)),
            "f1_micro",
            lambda generator: generator.random((40, 2)) < 0.5,
            0.5,
            1,
        ),
        (RegressionTarget(0, 1), "pearson", lambda generator: generator.normal(size=80), 0, 1),
    ],
    ids=["class", "duplicate_rows", "choice", "multi_label", "score"],
)
def test_estimate_of_random_predictions_is_at_chance_level(
    monkeypatch, target, metric_name, sample_values, chance_score, duplicate_count
):
    monkeypatch.setattr(cross_fitting, "REPEAT_COUNT", 2)
    generator = np.random.default_rng(0)
    estimates, best_scores = [], []
    for _ in range(60):
        labels, *predictions = (sample_values(generator).repeat(duplicate_count, 0) for _ in range(9))
        candidates = [EvalPrediction(target, labels, values) for values in predictions]
        group_ids = np.arange(len(labels)) // duplicate_count
        estimates.append(estimate_default_metrics(candidates, metric_name, group_ids).metrics[metric_name])
        best_scores.append(max(candidate.compute_metrics()[metric_name] for candidate in candidates))
    assert np.mean(best_scores) > chance_score + 0.06
    assert np.mean(estimates) == pytest.approx(chance_score, abs=0.03)


def test_estimate_equals_the_score_of_a_dominant_candidate():
    labels = np.arange(100) % 2
    best_prediction = EvalPrediction(BINARY_TARGET, labels, np.where(np.arange(100) < 90, labels, 1 - labels))
    constant_prediction = EvalPrediction(BINARY_TARGET, labels, np.zeros(100, int))
    result = estimate_default_metrics([constant_prediction, best_prediction, constant_prediction])
    assert result.metrics == pytest.approx(best_prediction.compute_metrics())


def test_correlation_is_independent_of_each_steps_offset_and_scale():
    generator = np.random.default_rng(0)
    labels = generator.normal(size=200)
    predictions = labels + generator.normal(size=200)
    candidates = [
        EvalPrediction(RegressionTarget(0, 1), labels, values) for values in (predictions, 0.01 * predictions + 3)
    ]
    expected = stats.pearsonr(labels, predictions).statistic
    assert estimate_default_metrics(candidates, "pearson").metrics["pearson"] == pytest.approx(expected)


def test_only_unseen_rows_are_scored():
    labels = np.arange(10) % 2
    prediction = EvalPrediction(BINARY_TARGET, labels, np.where(np.arange(10) < 7, labels, 1 - labels))
    result = estimate_default_metrics([prediction], is_unseen=np.arange(10) >= 6)
    assert (result.rows, result.metrics["accuracy"]) == (4, 0.25)
    assert estimate_default_metrics([prediction], is_unseen=np.zeros(10, bool)) is None
    assert estimate_default_metrics([prediction], group_ids=np.zeros(10, int)) is None


def test_each_confidence_uses_a_temperature_fitted_on_the_other_rows():
    logits, labels = np.random.default_rng(0).normal(size=(5, 2)), np.array([0, 1, 1, 0, 1])
    temperatures = [
        fit_temperature(BINARY_TARGET, np.delete(labels, row_index), np.delete(logits, row_index, 0))
        for row_index in range(5)
    ]
    expected = special.softmax(logits / np.array(temperatures)[:, None], 1).max(1)
    assert cross_fit_temperature(BINARY_TARGET, labels, logits, np.arange(5)).confidence == pytest.approx(expected)


def test_regression_errors_are_estimated_in_the_unit_of_the_labels():
    labels = np.random.default_rng(0).normal(size=50)
    candidates = [EvalPrediction.from_logits(RegressionTarget(0, 2), labels, labels[:, None] + bias) for bias in (1, 3)]
    metrics = estimate_default_metrics(candidates, "mae").metrics
    assert (metrics["mae"], metrics["rmse"]) == pytest.approx((2, 2))


def test_score_with_cross_fitted_thresholds_matches_test_score():
    target, generator = MultiLabelTarget(list("abcdefgh"), {}, (0.0,) * 8), np.random.default_rng(0)
    scores = []
    for _ in range(30):
        labels = generator.random((2150, 8)) < 0.15
        logits = generator.normal(labels - 2.0)
        tuned_target = target.with_thresholds(tune_thresholds(target, labels[:150], logits[:150]))
        untuned_prediction = EvalPrediction.from_logits(target, labels[:150], logits[:150])
        predictions = [
            EvalPrediction.from_logits(tuned_target, labels[:150], logits[:150]),
            cross_fit_thresholds(untuned_prediction, logits[:150], np.arange(150)),
            EvalPrediction.from_logits(tuned_target, labels[150:], logits[150:]),
        ]
        scores.append([prediction.compute_metrics()["f1_macro"] for prediction in predictions])
    validation_score, estimate, test_score = np.mean(scores, axis=0)
    assert validation_score > test_score + 0.04
    assert estimate == pytest.approx(test_score, abs=0.02)
