import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from finetune.data.labeled.targets import ClassificationTarget, MultiLabelTarget, MultipleChoiceTarget, RegressionTarget
from finetune.metrics import intervals
from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.intervals import compute_intervals

BINARY_TARGET = ClassificationTarget(["no", "yes"], {}, positive="yes", majority=0)
MULTI_LABEL_TARGET = MultiLabelTarget(["a", "b"], {}, (0.0, 1.0))


@pytest.fixture
def full_resample_count(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLE_COUNT", 1000)


def test_accuracy_interval_matches_the_binomial_interval(full_resample_count):
    actual = compute_intervals([EvalPrediction.from_logits(BINARY_TARGET, [0] * 320 + [1] * 80, [[1, 0]] * 400)])
    assert actual["accuracy"] == pytest.approx(np.array(stats.binom.interval(0.95, 400, 0.8)) / 400, abs=0.006)


@pytest.mark.parametrize(
    "target, labels",
    [
        (BINARY_TARGET, [0, 1] * 6),
        (MultipleChoiceTarget("from_0", 0), [0] * 12),
        (MULTI_LABEL_TARGET, [[True, False], [True, True]] * 6),
        (RegressionTarget(0, 1), np.linspace(-1, 1, 12)),
    ],
    ids=["class", "choice", "multi_label", "score"],
)
def test_small_split_without_errors_has_wide_interval(full_resample_count, target, labels):
    actual = compute_intervals([EvalPrediction(target, np.array(labels), np.array(labels))])
    for lower, upper in actual.values():
        assert lower < 0.95
        assert upper == pytest.approx(1)
    if "accuracy" in actual:
        assert actual["accuracy"][0] == pytest.approx(stats.binomtest(12, 12).proportion_ci(method="wilson").low)


def test_small_split_with_only_errors_has_wide_interval(full_resample_count):
    labels = np.array([0, 1] * 6)
    for lower, upper in compute_intervals([EvalPrediction(BINARY_TARGET, labels, 1 - labels)]).values():
        assert upper - lower > 0.1


@given(st.integers(0, 10_000), st.integers(1, 20))
def test_interval_contains_the_metric(seed, row_count):
    generator = np.random.default_rng(seed)
    for target, values in [
        (BINARY_TARGET, generator.integers(2, size=(2, row_count))),
        (MULTI_LABEL_TARGET, generator.random((2, row_count, 2)) < 0.2),
        (RegressionTarget(0, 1), generator.normal(size=(2, row_count))),
    ]:
        prediction = EvalPrediction(target, *values)
        for name, (lower, upper) in compute_intervals([prediction]).items():
            assert lower <= prediction.compute_metrics()[name] <= upper


def test_probability_metrics_without_errors_have_wide_intervals(full_resample_count):
    labels = np.array([0, 1] * 6)
    actual = compute_intervals([EvalPrediction.from_logits(BINARY_TARGET, labels, 20 * np.eye(2)[labels])])
    assert max(actual["roc_auc"][0], actual["average_precision"][0]) < 0.9
    assert actual["log_loss"][1] > 0.1
