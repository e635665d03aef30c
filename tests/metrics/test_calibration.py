import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from finetune.metrics.calibration import fit_temperature
from tests.support.targets import CHOICE_TARGET, FOUR_CLASS_TARGET, FOUR_LABEL_TARGET, REGRESSION_TARGET


@pytest.mark.parametrize("expected", [0.5, 3.0])
def test_fit_temperature_recovers_logit_scale(expected):
    generator = np.random.default_rng(0)
    logits = generator.normal(scale=1.5, size=(8000, 4))
    class_labels = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    multi_hot_labels = (generator.random(logits.shape) < special.expit(logits)).astype(float)
    scaled_logits = logits * expected
    assert fit_temperature(FOUR_CLASS_TARGET, class_labels, scaled_logits) == pytest.approx(expected, rel=0.05)
    assert fit_temperature(FOUR_LABEL_TARGET, multi_hot_labels, scaled_logits) == pytest.approx(expected, rel=0.05)


@given(st.integers(0, 10_000), st.booleans())
def test_temperature_minimizes_smoothed_log_loss(seed, is_multi_label):
    generator = np.random.default_rng(seed)
    logits = generator.normal(scale=2, size=(30, 4))
    noisy_logits = logits + generator.normal(scale=2, size=logits.shape)
    labels = noisy_logits > 0 if is_multi_label else noisy_logits.argmax(1)

    def compute_loss(temperature):
        scaled_logits = logits / temperature
        if is_multi_label:
            smoothed_labels = (30 * labels + 0.5) / 31
            return (np.logaddexp(0, scaled_logits) - smoothed_labels * scaled_logits).mean()
        smoothed_labels = (30 * np.eye(4)[labels] + 0.25) / 31
        return -(smoothed_labels * special.log_softmax(scaled_logits, 1)).sum(1).mean()

    actual = fit_temperature(FOUR_LABEL_TARGET if is_multi_label else FOUR_CLASS_TARGET, labels, logits)
    assert compute_loss(actual) <= min(map(compute_loss, np.geomspace(0.05, 99, 60))) + 1e-8


def test_confidence_stays_below_one_on_split_without_errors():
    temperature = fit_temperature(CHOICE_TARGET, [0] * 9, [[1, 0]] * 8 + [[1, 0, -1e-9]])
    assert 0.9 < special.expit(1 / temperature) < 0.96


def test_regression_temperature_is_one():
    assert fit_temperature(REGRESSION_TARGET, [0.5, -0.5], [[3.0], [-3.0]]) == 1
