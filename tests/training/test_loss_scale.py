from itertools import islice

import pytest
import torch

from finetune.backends.device import DeviceConfig
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.training.builder import build_training_loop
from finetune.training.checkpointing import CheckpointManager


def build_loop(recipe_path, precision):
    return build_training_loop(
        prepare_finetuning_job(recipe_path, [f"train.precision={precision}", "train.max_steps=4", "train.dropout=0"])
    )


def test_overflowing_step_is_retried_and_matches_fp32(make_recipe, monkeypatch):
    monkeypatch.setattr("finetune.training.loop.MAX_LOSS_SCALE", 2.0**30)
    loop = build_loop(make_recipe(), "fp16")
    for step, expected in zip(loop, build_loop(make_recipe(), "fp32"), strict=True):
        assert (step.lm_loss, step.grad_norm) == pytest.approx((expected.lm_loss, expected.grad_norm), rel=0.02)
    assert 1 < loop.loss_scale < 2**30


def test_loss_scale_doubles_after_growth_interval(make_recipe, monkeypatch):
    monkeypatch.setattr("finetune.training.loop.LOSS_SCALE_GROWTH_INTERVAL", 2)
    loop = build_loop(make_recipe(), "fp16")
    loop.loss_scale = 4
    assert [loop.loss_scale for _ in loop] == [4, 8, 8, 16]


@pytest.mark.parametrize("precision, expected_scale", [("fp16", 64), ("fp32", 1)])
def test_checkpoint_restores_loss_scale_only_in_fp16(make_recipe, tmp_path, precision, expected_scale):
    loop, resumed_loop = build_loop(make_recipe(), "fp16"), build_loop(make_recipe(), precision)
    loop.loss_scale = 64
    list(islice(loop, 1))
    CheckpointManager(tmp_path, loop, loop.distributed).save([])
    CheckpointManager(tmp_path, resumed_loop, resumed_loop.distributed).restore()
    assert (resumed_loop.global_step, resumed_loop.loss_scale) == (1, expected_scale)


@pytest.mark.parametrize("has_bf16, precision", [(True, "bf16"), (False, "fp16")])
def test_auto_precision_is_fp16_on_gpu_without_bf16(monkeypatch, has_bf16, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert DeviceConfig.from_options().precision == precision
