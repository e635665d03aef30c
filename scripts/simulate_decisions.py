"""Measures the false positive rate of `finetune compare` and the interval coverage of `finetune threshold`.

The models are simulated: a row's logit is normally distributed around a value that depends on its label.
"""

import argparse

import numpy as np
from scipy.special import expit
from scipy.stats import norm

from finetune.data.labeled.targets import ClassificationTarget
from finetune.metrics import paired_tests
from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.decision_rule import RuleScore, fit_label_threshold
from finetune.metrics.paired_tests import compute_p_values
from finetune.metrics.scorers import get_scorer
from finetune.metrics.thresholds import Requirement

TARGET = ClassificationTarget(["no", "yes"], {}, positive="yes", majority=0)
POSITIVE_RATE = 0.3
REQUIREMENT = Requirement("precision", 0.95)


def simulate_null_p_values(generator: np.random.Generator, row_count: int) -> np.ndarray:
    """Return each metric's p-value for two equally good models whose errors are correlated."""
    labels = (generator.random(row_count) < POSITIVE_RATE).astype(int)
    shared_margins = generator.normal(3 * labels - 1.5)
    margins = generator.normal(shared_margins, size=(2, row_count))
    first, second = (EvalPrediction.from_logits(TARGET, labels, np.outer(values, [0, 1])) for values in margins)
    return compute_p_values(first, second)


def simulate_threshold(
    generator: np.random.Generator, row_count: int, separation: float
) -> tuple[RuleScore, float] | None:
    """Select a threshold for `REQUIREMENT`, and return its reported precision and its exact precision on new rows."""
    is_positive = generator.random(row_count) < POSITIVE_RATE
    probabilities = expit(generator.normal(separation * is_positive))
    result = fit_label_threshold("yes", is_positive, probabilities, np.arange(row_count), REQUIREMENT)
    if result is None:
        return None
    threshold, (precision_score, _) = result
    margin = np.log(threshold / (1 - threshold))
    true_positive_rate = POSITIVE_RATE * norm.sf(margin - separation)
    return precision_score, true_positive_rate / (true_positive_rate + (1 - POSITIVE_RATE) * norm.sf(margin))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulation", choices=["compare", "threshold"])
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--permutations", type=int, default=paired_tests.RESAMPLE_COUNT)
    arguments, generator = parser.parse_args(), np.random.default_rng(0)
    if arguments.simulation == "compare":
        paired_tests.RESAMPLE_COUNT = arguments.permutations
        p_values = np.array([simulate_null_p_values(generator, 300) for _ in range(arguments.trials)])
        for name, rate in zip(get_scorer(TARGET).metric_names, (p_values < 0.05).mean(axis=0), strict=True):
            print(f"{name}: p < 0.05 in {rate:.1%}")
        return
    for row_count, separation in [(200, 1.5), (200, 3), (2000, 1.5), (2000, 3)]:
        results = [simulate_threshold(generator, row_count, separation) for _ in range(arguments.trials)]
        values = np.array(
            [(score.value, score.estimate, exact, *score.interval) for score, exact in filter(None, results)]
        )
        value, estimate, exact, lower, upper = values.T
        print(
            f"{row_count} rows, separation {separation}: {len(values)} thresholds; value {value.mean():.1%}, "
            f"estimate {estimate.mean():.1%}, new rows {exact.mean():.1%}, "
            f"covered {np.mean((lower <= exact) & (exact <= upper)):.1%}, width {np.mean(upper - lower):.1%}"
        )


if __name__ == "__main__":
    main()
