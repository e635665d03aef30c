import copy
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

from finetune import UserError
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.recipe import TrainConfig
from finetune.training.builder import build_training_loop
from finetune.training.optimizer import get_learning_rate
from tests.support.gradients import compute_gradients


@pytest.mark.parametrize(
    "schedule, hf_schedule", [("linear", "linear"), ("cosine", "cosine"), ("constant", "constant_with_warmup")]
)
def test_schedule_equals_transformers_without_the_zero_lr_step(schedule, hf_schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    lr_lambda = transformers.get_scheduler(hf_schedule, optimizer, 4, 20).lr_lambdas[0]
    actual = [get_learning_rate(step, 20, TrainConfig(lr=0.5, warmup=0.2, schedule=schedule)) for step in range(1, 21)]
    assert actual == pytest.approx([0.5 * lr_lambda(step) for step in [*range(1, 5), *range(4, 20)]])


def test_steps_equal_torch_gradient_clipping_and_adamw(make_recipe):
    train_overrides = (
        "max_steps=3 dropout=0 warmup=0 schedule=constant clip=0.1 weight_decay=0.5 lr=0.001 head_lr=0.003"
    )
    loop = build_training_loop(
        prepare_finetuning_job(make_recipe(), [f"train.{override}" for override in train_overrides.split()])
    )
    model = copy.deepcopy(loop.objective.model)
    parameter_groups = [
        {"params": [parameter], "weight_decay": 0.5 * (parameter.ndim == 2)} for parameter in model.parameters()
    ]
    parameter_groups[-1]["lr"] = 0.003
    optimizer = torch.optim.AdamW(parameter_groups, lr=0.001, foreach=False)
    for step, batch in zip(loop, list(loop.iter_batches()), strict=True):
        compute_gradients(replace(loop.objective, model=model), batch.indices, 1000)
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) == pytest.approx(step.grad_norm, rel=1e-4)
        optimizer.step()
    assert_close(model.state_dict(), loop.objective.model.state_dict(), atol=5e-5, rtol=0)


def test_each_epoch_is_a_different_permutation_of_the_examples(make_recipe):
    loop = build_training_loop(prepare_finetuning_job(make_recipe(), ["train.epochs=2", "train.batch_size=25"]))
    batches = list(loop.iter_batches())
    first_epoch = [index for batch in batches if batch.epoch == 1 for index in batch.indices]
    second_epoch = [index for batch in batches if batch.epoch == 2 for index in batch.indices]
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(96))
    assert first_epoch != second_epoch
    assert loop.total_steps == 8


def test_seed_determines_losses(make_recipe):
    def compute_losses(seed):
        job = prepare_finetuning_job(make_recipe(), ["train.max_steps=3", f"train.seed={seed}"])
        return [step.task_loss for step in build_training_loop(job)]

    assert compute_losses(1) == compute_losses(1) != compute_losses(2)


def test_non_finite_loss_raises_before_the_optimizer_step(make_recipe):
    loop = build_training_loop(prepare_finetuning_job(make_recipe()))
    model = loop.objective.model
    model.head.weight.data[0] = torch.inf
    with pytest.raises(UserError, match=r"step 1.*not finite"):
        list(loop)
    assert model.decoder.tokens.weight.isfinite().all()
