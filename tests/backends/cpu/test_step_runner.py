from itertools import islice

import pytest
import torch
from torch.testing import assert_close

from finetune.backends.sdpa import lm_loss
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.training.builder import build_training_loop
from tests.support import tiny
from tests.support.gradients import compute_gradients, compute_runner_gradients


def compute_runner_and_autograd_results(loop):
    """Return the step runner's and autograd's losses and gradients, after two steps have changed the weights."""
    list(islice(loop, 2))
    actual = compute_runner_gradients(loop, range(9), 60)
    losses, gradients = compute_gradients(loop.objective, range(9), 60)
    return actual, (losses, {name: gradients[name] for name in loop.parameters})


@pytest.mark.parametrize("overrides", [[], ["train.lm_weight=0"], ["lora={}"], ["train.checkpoint_activations=true"]])
@pytest.mark.parametrize("family", tiny.CORE_CONFIGS)
def test_cached_weights_match_autograd_gradients(make_recipe, monkeypatch, family, overrides):
    monkeypatch.setattr(lm_loss, "CPU_CHUNK_SIZE", 100)
    loop = build_training_loop(
        prepare_finetuning_job(make_recipe("multiple_choice", family), ["train.dropout=0.1", *overrides])
    )
    assert_close(*compute_runner_and_autograd_results(loop), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.CORE_CONFIGS)
def test_cached_bf16_weights_match_autocast_gradients(make_recipe, family):
    loop = build_training_loop(
        prepare_finetuning_job(make_recipe("entailment", family), ["train.precision=bf16", "train.lr=0.03"])
    )
    actual, expected = (
        torch.cat([grad.flatten() for grad in grads.values()]) for _, grads in compute_runner_and_autograd_results(loop)
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_step_without_microbatches_zeroes_the_gradients(make_recipe):
    loop = build_training_loop(prepare_finetuning_job(make_recipe()))
    next(iter(loop))
    assert loop.parameters["decoder.blocks.0.mlp.up.weight"].grad.any()
    _, gradients = compute_runner_gradients(loop, [])
    assert not any(gradient.any() for gradient in gradients.values())
