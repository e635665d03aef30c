import os

import pytest
import torch

from finetune import UserError
from finetune.architecture.config import DecoderConfig
from finetune.backends.buckets import get_token_bucket
from finetune.backends.device import DeviceConfig
from finetune.backends.selection import CUDA_BACKEND_VARIABLE, build_backend, should_use_triton
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.training.builder import build_training_loop


@pytest.mark.parametrize(
    "backend_name, precision, head_dim, expected",
    [
        ("triton", "bf16", 256, True),
        ("", "bf16", 64, False),
        ("triton", "fp32", 64, False),
        ("triton", "fp16", 512, False),
    ],
)
def test_triton_is_used_if_requested_and_supported(monkeypatch, backend_name, precision, head_dim, expected):
    monkeypatch.setenv(CUDA_BACKEND_VARIABLE, backend_name)
    monkeypatch.setattr(DeviceConfig, "can_compile", True)
    config = DecoderConfig(vocab_size=1, context=1, width=head_dim, layers=1, heads=1)
    assert should_use_triton(DeviceConfig(torch.device("cuda"), precision), config) == expected


def test_compile_true_is_rejected_on_cpu(make_recipe):
    with pytest.raises(UserError, match="requires a CUDA GPU"):
        build_training_loop(prepare_finetuning_job(make_recipe(), ["train.compile=true"]))


def test_token_buckets_are_few_and_add_little_padding():
    token_counts = torch.arange(2000, 16000)
    buckets = torch.tensor([get_token_bucket(count) for count in token_counts.tolist()])
    assert (buckets >= token_counts).all()
    assert (buckets / token_counts).mean() < 1.025
    assert len(buckets.unique()) == 49


def test_cpu_backend_limits_the_kernel_cache_unless_capacity_is_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {"LRU_CACHE_CAPACITY": "500"})
    config = DecoderConfig(vocab_size=1, context=1, width=8, layers=1, heads=1)
    build_backend(DeviceConfig(torch.device("cpu"), "fp32"), config)
    assert os.environ == {"LRU_CACHE_CAPACITY": "500", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64"}
