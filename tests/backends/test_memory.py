import pytest
import torch
from torch.testing import assert_close

import finetune
from finetune import UserError
from finetune.backends.device import DeviceConfig
from finetune.backends.memory import check_memory, retry_on_oom
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.jobs.model_spec import ModelSpec
from finetune.model.trainable import TrainableConfig
from finetune.training.builder import build_training_loop
from finetune.transforms import Example


def inject_error(loop, max_tokens, error):
    """Make every forward pass after the first raise `error` if it has more than `max_tokens` tokens."""
    token_counts = []

    def check_token_count(module, inputs):
        token_counts.append(len(inputs[0].input_ids))
        if len(token_counts) > 1 and token_counts[-1] > max_tokens:
            raise error

    loop.objective.model.decoder.register_forward_pre_hook(check_token_count)
    return loop


def make_cpu_allocation_error():
    with pytest.raises(RuntimeError) as error_info:
        torch.empty(2**60, dtype=torch.uint8)
    return error_info.value


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), make_cpu_allocation_error()], ids=["gpu", "cpu"])
def test_out_of_memory_step_is_retried_with_equal_gradients(make_recipe, error, caplog):
    job = prepare_finetuning_job(
        make_recipe(), ["train.dropout=0", "train.max_steps=3", "train.token_budget=50", "train.batch_size=16"]
    )
    unlimited_loop, limited_loop = build_training_loop(job), inject_error(build_training_loop(job), 20, error)
    for actual, expected in zip(limited_loop, unlimited_loop, strict=True):
        assert (actual.task_loss, actual.grad_norm) == pytest.approx((expected.task_loss, expected.grad_norm), rel=1e-4)
        actual_gradients = [parameter.grad for parameter in limited_loop.parameters.values()]
        expected_gradients = [parameter.grad for parameter in unlimited_loop.parameters.values()]
        assert_close(actual_gradients, expected_gradients, atol=1e-5, rtol=1e-3)
    assert limited_loop.token_budget <= 20
    assert "Out of memory: retrying" in caplog.text


def test_oversized_example_raises_user_error_and_other_errors_propagate(make_recipe):
    job = prepare_finetuning_job(make_recipe())
    with pytest.raises(UserError, match="checkpoint_activations"):
        list(inject_error(build_training_loop(job), 1, torch.OutOfMemoryError()))
    with pytest.raises(RuntimeError, match="shapes"):
        list(inject_error(build_training_loop(job), 1, RuntimeError("wrong shapes")))


def test_oversized_model_is_rejected_before_loading(make_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(DeviceConfig, "get_available_bytes", lambda self: 10_000)
    monkeypatch.setattr("finetune.training.builder.build_decoder", None)
    with pytest.raises(UserError, match="Neither LoRA nor checkpointing"):
        finetune.train(make_recipe(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "gigabytes, suggestions",
    [
        (115, "train.checkpoint_activations=true, or lora"),
        (80, "lora={}, or --devices 2 "),
        (10, "lora.base_bits=4 .*, or --devices 1. "),
    ],
)
def test_memory_error_suggests_overrides_that_fit(monkeypatch, gigabytes, suggestions):
    monkeypatch.setattr(DeviceConfig, "get_available_bytes", lambda self: gigabytes * 1e9)
    config, device = ModelSpec("preset:gptj-6b").config, torch.device("cuda")
    with pytest.raises(UserError, match=f"Overrides that fit in memory: {suggestions}"):
        check_memory(
            config, DeviceConfig(device, "bf16"), TrainableConfig(), checkpoint_activations=False, token_count=2048
        )
    check_memory(
        config,
        DeviceConfig(device, "bf16", shard_count=16),
        TrainableConfig(),
        checkpoint_activations=True,
        token_count=2048,
    )


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 4294967296 bytes."),
        RuntimeError("bad allocation"),
        RuntimeError("MPS backend out of memory (MPS allocated: 8.1 GB, other allocations: 1 GB, max allowed: 9 GB)."),
        RuntimeError("Invalid buffer size: 14.00 GB"),
        RuntimeError("Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"),
        MemoryError(),
    ],
)
def test_windows_and_mps_out_of_memory_errors_halve_token_budget(error):
    def run_batch(token_budget):
        if token_budget > 4:
            raise error
        return "done"

    examples = [Example([1], [[2]])] * 8
    assert retry_on_oom(run_batch, 16, examples, DeviceConfig(torch.device("cpu"), "fp32")) == ("done", 4)


def test_memory_check_counts_every_branch(make_recipe, monkeypatch):
    job, token_counts = prepare_finetuning_job(make_recipe("multiple_choice")), []
    monkeypatch.setattr("finetune.training.builder.check_memory", lambda *arguments: token_counts.append(arguments[4]))
    build_training_loop(job)
    expected = max(len(example.prefix) + sum(map(len, example.branches)) for example in job.train_examples)
    assert token_counts == [expected]
    assert expected > max(job.train_examples.lengths)


@pytest.mark.parametrize("bits", [4, 8])
def test_describe_counts_quantized_base(bits):
    unquantized_report = finetune.describe("preset:gpt2")
    quantized_report = finetune.describe("preset:gpt2", [f"lora.base_bits={bits}"])
    matrix_weight_count = 12 * 12 * 768**2
    bytes_per_weight = bits / 8 + 4 / 64  # one fp32 scale for 64 weights
    saved_bytes = unquantized_report["memory_bytes"]["lora"]["bf16"] - quantized_report["memory_bytes"]["lora"]["bf16"]
    assert saved_bytes == matrix_weight_count * (2 - bytes_per_weight)
    assert quantized_report["lora_parameters"] == unquantized_report["lora_parameters"]
