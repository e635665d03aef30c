import math
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.training.builder import build_training_loop
from finetune.transforms import Example

LM_FRACTION = 0.25


def build_objective(recipe_path, *overrides):
    return build_training_loop(prepare_finetuning_job(recipe_path, ["train.dropout=0", *overrides])).objective


def build_microbatch(objective, seed=0, padded_token_count=None):
    examples = list(objective.examples[:2])
    (microbatch,) = objective.build_microbatches(range(2), examples, 1000, seed, lambda _: padded_token_count)
    return microbatch


def compute_loss_and_gradient(objective, microbatch):
    """Return the loss, followed by the gradient of every parameter, as one vector."""
    loss, _ = objective.compute_loss(microbatch)
    gradients = torch.autograd.grad(loss, list(objective.get_trainable_parameters().values()))
    return torch.cat([loss.detach()[None], *(gradient.flatten() for gradient in gradients)]).double()


@pytest.mark.parametrize("task, padded_token_count", [("classification", None), ("multiple_choice", 128)])
def test_expected_loss_and_gradient_equal_the_exact_values(make_recipe, task, padded_token_count):
    """The loss is a sum over strata, and piecewise constant in each one's uniform draw, so the integral is exact."""
    objective = build_objective(make_recipe(task))
    microbatch = build_microbatch(objective, padded_token_count=padded_token_count)
    targets, expected = microbatch.lm_targets, compute_loss_and_gradient(objective, microbatch)
    cumulative_weights = targets.weights.double().cumsum(0)
    boundaries = cumulative_weights / cumulative_weights[-1] * math.ceil(LM_FRACTION * len(targets.weights)) % 1

    actual = torch.zeros_like(expected)
    for start, end in pairwise(sorted({0.0, 1.0, *boundaries.tolist()})):
        generator = SimpleNamespace(random=lambda count, draw=(start + end) / 2: np.full(count, draw))
        sampled_microbatch = replace(microbatch, lm_targets=targets.sample_predictions(LM_FRACTION, generator))
        estimate = compute_loss_and_gradient(objective, sampled_microbatch)
        assert (estimate - expected).abs().max() > 1e-2
        actual += (end - start) * estimate
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_sample_depends_only_on_the_step_seed_and_averages_to_the_exact_weights(make_recipe):
    objective = build_objective(make_recipe(), f"train.lm_fraction={LM_FRACTION}")
    assert_close(vars(build_microbatch(objective, 7).lm_targets), vars(build_microbatch(objective, 7).lm_targets))

    batch, seed_count = build_microbatch(objective).batch, 400
    exact_targets, mean_weights = NextTokenTargets.from_batch(batch), torch.zeros(len(batch.input_ids))
    for seed in range(seed_count):
        targets = build_microbatch(objective, seed).lm_targets
        assert len(targets.weights) == math.ceil(LM_FRACTION * len(exact_targets.weights))
        mean_weights.index_add_(0, targets.source_indices, targets.weights / seed_count)
    max_standard_error = targets.weights[0].item() / 2 / math.sqrt(seed_count)
    assert_close(mean_weights[exact_targets.source_indices], exact_targets.weights, atol=4 * max_standard_error, rtol=0)


@pytest.mark.parametrize("length", [1, 2, 30, 64])
def test_padded_sample_has_a_fixed_shape_and_skips_padding(length):
    batch = PackedBatch.from_examples([Example([], [[5] * length])], token_count=64)
    sample = NextTokenTargets.from_batch(batch).sample_predictions(LM_FRACTION, np.random.default_rng(0))
    assert [tensor.shape for tensor in vars(sample).values()] == [(16,)] * 3
    assert sample.weights.sum().item() == pytest.approx(float(length > 1))
    assert (sample.target_ids[sample.weights > 0] == 5).all()
