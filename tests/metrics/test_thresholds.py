import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binomtest
from simulate_decisions import simulate_threshold
from sklearn.metrics import f1_score, precision_recall_curve

from finetune.metrics.decision_rule import score_abstention
from finetune.metrics.thresholds import Requirement, select_threshold, tune_thresholds
from tests.support.targets import FOUR_CLASS_TARGET, FOUR_LABEL_TARGET


@given(st.integers(0, 10_000), st.sampled_from(["precision", "recall"]), st.floats(0.05, 1))
def test_threshold_is_the_best_feasible_point_of_sklearns_curve(seed, metric, minimum):
    generator = np.random.default_rng(seed)
    is_positive = np.arange(40) % 3 == 0
    probabilities = expit(generator.normal(is_positive).round(1))
    precisions, recalls, _ = precision_recall_curve(is_positive, probabilities)
    constrained_values, maximized_values = (precisions, recalls) if metric == "precision" else (recalls, precisions)
    feasible_values = maximized_values[:-1][constrained_values[:-1] >= minimum]

    threshold = select_threshold(is_positive, probabilities, Requirement(metric, minimum))
    assert (threshold is None) == (len(feasible_values) == 0)
    if threshold is not None:
        is_selected = probabilities >= threshold
        actual = {"precision": is_positive[is_selected].mean(), "recall": is_selected[is_positive].mean()}
        assert actual.pop(metric) >= minimum
        assert list(actual.values()) == pytest.approx([feasible_values.max()])


def test_tuned_thresholds_maximize_each_f1_and_skip_rare_labels():
    generator = np.random.default_rng(0)
    labels = generator.random((100, 4)) < [0.5, 0.3, 0.2, 0.03]
    logits = generator.normal(labels - 1.0)
    thresholds = tune_thresholds(FOUR_LABEL_TARGET, labels, logits)
    predictions = FOUR_LABEL_TARGET.with_thresholds(thresholds).predict_labels(logits)
    assert list(thresholds) == ["a", "b", "c"]
    assert (predictions[:, 3] == (logits[:, 3] > 0)).all()
    for index in range(3):
        precisions, recalls, _ = precision_recall_curve(labels[:, index], logits[:, index])
        expected = max(2 * precisions * recalls / np.maximum(precisions + recalls, 1e-12))
        assert f1_score(labels[:, index], predictions[:, index]) == pytest.approx(expected)


def test_class_is_predicted_exactly_when_it_reaches_its_threshold():
    logits = np.log([[0.6, 0.25, 0.1, 0.05], [0.1, 0.6, 0.25, 0.05], [0.05, 0.8, 0.05, 0.1]])
    assert FOUR_CLASS_TARGET.with_thresholds({"b": 0.2}).predict_labels(logits).tolist() == [1, 1, 1]
    assert FOUR_CLASS_TARGET.with_thresholds({"b": 0.7}).predict_labels(logits).tolist() == [0, 2, 1]


def test_interval_covers_the_precision_on_new_rows_despite_selection_bias():
    generator = np.random.default_rng(1)
    simulations = [simulate_threshold(generator, 500, separation=2) for _ in range(100)]
    results = [result for result in simulations if result]
    precisions = [(score.value, score.estimate, true_precision) for score, true_precision in results]
    value, estimate, true_precision = np.mean(precisions, axis=0)
    assert value > true_precision + 0.01
    assert abs(estimate - true_precision) < (value - true_precision) / 2
    is_covered = [score.interval[0] <= true_precision <= score.interval[1] for score, true_precision in results]
    assert np.mean(is_covered) >= 0.95


def test_abstention_intervals_match_scipys_exact_intervals():
    coverage, accuracy = score_abstention(np.arange(50) >= 13, np.arange(50) / 50, min_confidence=0.2)
    assert coverage.interval == pytest.approx(tuple(binomtest(40, 50).proportion_ci()))
    assert accuracy.interval == pytest.approx(tuple(binomtest(37, 40).proportion_ci()))
