import numpy as np
import pytest
from scipy import stats

from finetune.metrics import paired_tests
from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.paired_tests import compare_predictions, compute_p_values
from tests.support.targets import CHOICE_TARGET, REGRESSION_TARGET


def make_prediction(is_correct):
    return EvalPrediction.from_logits(CHOICE_TARGET, np.ones(len(is_correct), int), np.eye(2)[np.int64(is_correct)])


def test_accuracy_matches_mcnemars_mid_p_and_the_normal_interval():
    is_first_correct, is_second_correct = np.repeat([[1, 1], [0, 0], [0, 1], [1, 0]], [300, 50, 31, 19], axis=0).T
    actual = compare_predictions(make_prediction(is_first_correct), make_prediction(is_second_correct))["accuracy"]
    assert actual["difference"] == pytest.approx(12 / 400)
    expected_p_value = 2 * stats.binom.cdf(19, 50, 0.5) - stats.binom.pmf(19, 50, 0.5)
    assert actual["p_value"] == pytest.approx(expected_p_value, abs=0.015)
    expected_interval = stats.norm.interval(0.95, 12 / 400, stats.sem(is_second_correct - is_first_correct))
    assert actual["interval"] == pytest.approx(expected_interval, abs=0.004)


def test_false_positive_rate_under_the_null_is_five_percent(monkeypatch):
    monkeypatch.setattr(paired_tests, "RESAMPLE_COUNT", 59)
    generator = np.random.default_rng(0)
    p_values = [compute_p_values(*map(make_prediction, generator.random((2, 200)) < 0.8))[0] for _ in range(500)]
    assert 0.03 <= np.mean(np.array(p_values) < 0.05) <= 0.07


def test_rescaled_scores_differ_in_error_but_not_in_correlation(monkeypatch):
    monkeypatch.setattr(paired_tests, "RESAMPLE_COUNT", 200)
    labels, noise = np.random.default_rng(0).normal(size=(2, 80))
    logits = (labels + noise / 2)[:, None]
    prediction = EvalPrediction.from_logits(REGRESSION_TARGET, labels, logits)
    rescaled_prediction = EvalPrediction.from_logits(REGRESSION_TARGET, labels, 4 * logits)
    actual = compare_predictions(prediction, rescaled_prediction)
    assert actual["pearson"]["p_value"] == 1
    assert actual["mae"]["p_value"] < 0.01
    assert actual["mae"]["interval"][0] > 0
