"""Temperature scaling (Guo et al., 2017)."""

__lazy_modules__ = ["scipy.optimize"]  # validating a prompt recipe does not load SciPy

import numpy as np
from scipy.optimize import minimize_scalar

from finetune.data.labeled.targets import EncodedLabels, Target
from finetune.metrics.builtin import Logits, pad_logits
from finetune.metrics.scorers import get_scorer
from finetune.metrics.scorers.base import split_into_chunks

MIN_TEMPERATURE = 0.05
MAX_TEMPERATURE = 100.0


def fit_temperature(target: Target, labels: EncodedLabels | np.ndarray, logits: Logits) -> float:
    """Find the divisor of the logits that minimizes the log loss.

    The labels are smoothed by one pseudo-row with a uniform label. Otherwise, on a split with no errors, the optimal
    temperature would be 0.

    Args:
        target: The type of the labels.
        labels: The encoded label of each row.
        logits: The logits of each row.

    Returns:
        A temperature in [`MIN_TEMPERATURE`, `MAX_TEMPERATURE`]. It is 1 for a regression target.
    """
    scorer = get_scorer(target)
    terms = scorer.compute_log_loss_terms(scorer.to_label_array(labels), pad_logits(logits))
    if terms is None:
        return 1.0
    row_count = len(labels)
    smoothing = 1 / (row_count + 1)
    smoothed_label_logit = (1 - smoothing) * terms.label_logit + smoothing * terms.uniform_logit
    chunks = split_into_chunks(terms.shifted_logits)

    def compute_log_loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        logsumexp_total = sum(terms.sum_logsumexp(np.divide(chunk, temperature, dtype=float)) for chunk in chunks)
        return logsumexp_total / row_count - smoothed_label_logit / temperature

    result = minimize_scalar(compute_log_loss, bounds=np.log([MIN_TEMPERATURE, MAX_TEMPERATURE]), method="bounded")
    return float(np.exp(result.x))
