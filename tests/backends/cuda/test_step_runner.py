"""Complete training steps on the Triton backend, in Triton's interpreter and with fake graphs, against the CPU backend.

`scripts/check_gpu.py check` covers real CUDA graphs.
"""

from itertools import islice

import pytest
import torch
from torch.testing import assert_close

from finetune import UserError
from finetune.backends.cuda.step_runner import CUDAGraphStepRunner
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.jobs.pretraining import prepare_pretraining_job
from finetune.training.builder import build_training_loop
from finetune.training.checkpointing import CheckpointManager
from tests.support.triton_device import HAS_GPU, use_triton_backend

pytestmark = pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
BASE_OVERRIDES = ["train.max_steps=2", "train.batch_size=2", "train.head=plain", "train.dropout=0", "train.warmup=0"]


@pytest.fixture(autouse=True)
def small_head_sample(monkeypatch):
    monkeypatch.setattr("finetune.training.builder.HEAD_SAMPLE_EXAMPLE_COUNT", 2)


def build_triton_loop(job):
    with use_triton_backend():
        loop = build_training_loop(job)
    assert isinstance(loop.step_runner, CUDAGraphStepRunner)
    return loop


def run_steps(loop, step_count=None):
    with use_triton_backend():
        return [(metrics.task_loss, metrics.lm_loss, metrics.grad_norm) for metrics in islice(loop, step_count)]


def assert_training_matches_cpu(job):
    loop, reference_loop = build_triton_loop(job), build_training_loop(job)
    assert_close(run_steps(loop), run_steps(reference_loop), rtol=2e-4, atol=1e-5)
    state, expected_state = loop.state_dict(), reference_loop.state_dict()
    for name, parameter in reference_loop.parameters.items():
        assert_close(state[f"{name}:exp_avg"], expected_state[f"{name}:exp_avg"], rtol=1e-3, atol=2e-6)
        has_gradient = expected_state[f"{name}:exp_avg_sq"] > 1e-12  # Adam amplifies the rounding errors of the others
        assert_close(state[name][has_gradient], parameter[has_gradient], rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "family, task, overrides",
    [
        ("gpt1", "similarity", ["train.clip=0"]),
        ("gpt2", "multiple_choice", ["train.token_budget=20", "train.weight_decay=0.5", "train.head_lr=0.02"]),
        ("gpt_neo", "classification", ["data.truncation=windows", "data.max_length=7", "train.lm_weight=0"]),
        ("gptj", "entailment", ["lora.rank=2"]),
        ("gptj", "classification", ["lora.base_bits=8", "train.freeze=1"]),
        ("pythia", "entailment", []),
        ("llama", "classification", ["train.checkpoint_activations=true"]),
        ("opt", "classification", ["train.lm_weight=0"]),
        ("qwen3", "classification", []),
        ("gemma3", "classification", ["train.checkpoint_activations=true"]),
        ("gpt2", "classification", ["train.freeze=all", "train.lm_weight=0"]),
    ],
)
def test_finetuning_steps_match_cpu_backend(make_recipe, family, task, overrides):
    assert_training_matches_cpu(prepare_finetuning_job(make_recipe(task, family), [*BASE_OVERRIDES, *overrides]))


def test_sampled_lm_loss_matches_cpu_backend_on_the_same_sample(make_recipe):
    job = prepare_finetuning_job(make_recipe("multiple_choice"), [*BASE_OVERRIDES, "train.lm_fraction=0.5"])
    loop, reference_loop = build_triton_loop(job), build_training_loop(job)
    reference_loop.step_runner.get_padded_token_count = loop.step_runner.get_padded_token_count
    assert_close(run_steps(loop), run_steps(reference_loop), rtol=2e-4, atol=1e-5)


def test_pretraining_steps_match_cpu_backend(make_pretraining_recipe):
    settings = [setting for setting in BASE_OVERRIDES if setting != "train.head=plain"]
    assert_training_matches_cpu(
        prepare_pretraining_job(make_pretraining_recipe("gpt2_untied"), [*settings, "data.max_length=20"])
    )


@pytest.mark.parametrize(
    "family, overrides",
    [("pythia", ["train.token_budget=10"]), ("gptj", ["lora.rank=2"]), ("gemma3", ["train.lm_weight=0"])],
)
def test_fp16_steps_match_fp32_after_retrying_an_overflow(make_recipe, family, overrides):
    recipe_path, settings = make_recipe(family=family), [*BASE_OVERRIDES, "train.lr=0.001", *overrides]
    loop = build_triton_loop(prepare_finetuning_job(recipe_path, [*settings, "train.precision=fp16"]))
    reference_loop = build_training_loop(prepare_finetuning_job(recipe_path, settings))
    loop.objective.model.head.weight.data.copy_(reference_loop.objective.model.head.weight)
    for name, parameter in reference_loop.parameters.items():  # peft initializes an adapter in its base layer's dtype
        loop.parameters[name].data.copy_(parameter)
    loop.loss_scale = initial_scale = 2.0**23
    assert_close(run_steps(loop), run_steps(reference_loop), rtol=0.02, atol=0.005)
    assert 1 < loop.loss_scale < initial_scale


def test_resumed_eager_and_checkpointed_runs_are_bit_identical_with_dropout(make_recipe, tmp_path):
    def build_loop(*overrides):
        return build_triton_loop(
            prepare_finetuning_job(
                make_recipe(), [*BASE_OVERRIDES, "train.dropout=0.2", "train.max_steps=3", *overrides]
            )
        )

    replayed_loop, resumed_loop = build_loop(), build_loop()
    losses = run_steps(replayed_loop, 2)
    CheckpointManager(tmp_path, replayed_loop, replayed_loop.distributed).save([])
    CheckpointManager(tmp_path, resumed_loop, resumed_loop.distributed).restore()
    losses += run_steps(replayed_loop)
    assert len(replayed_loop.step_runner.graphs) == 1  # steps 2 and 3 share it
    eager_loop = build_loop("train.compile=false", "train.checkpoint_activations=true")
    assert (run_steps(resumed_loop), run_steps(eager_loop)) == (losses[2:], losses)
    for loop in (resumed_loop, eager_loop):
        assert_close(loop.state_dict(), replayed_loop.state_dict(), rtol=0, atol=0)


def test_non_finite_step_changes_no_state(make_recipe):
    loop = build_triton_loop(prepare_finetuning_job(make_recipe(), BASE_OVERRIDES))
    loop.objective.model.head.weight.data[0] = torch.inf
    expected_state = {name: tensor.clone() for name, tensor in loop.state_dict().items()}
    with pytest.raises(UserError, match=r"step 1.*not finite"):
        run_steps(loop)
    assert_close(loop.state_dict(), expected_state, rtol=0, atol=0)


def test_step_is_retried_in_smaller_microbatches_after_out_of_memory(make_recipe, monkeypatch):
    job = prepare_finetuning_job(make_recipe(), [*BASE_OVERRIDES, "train.max_steps=1"])
    loop = build_triton_loop(job)
    backend = loop.objective.model.decoder.backend
    embed_tokens, errors = backend.embed_tokens, [torch.OutOfMemoryError("out of memory")]

    def raise_error(grad):
        raise errors.pop()

    def fail_at_end_of_backward(*args):
        embeddings = embed_tokens(*args)
        if errors:
            embeddings.register_hook(raise_error)
        return embeddings

    monkeypatch.setattr(backend, "embed_tokens", fail_at_end_of_backward)
    assert_close(run_steps(loop), run_steps(build_training_loop(job)), rtol=2e-4, atol=1e-5)
    assert loop.token_budget < loop.initial_token_budget
