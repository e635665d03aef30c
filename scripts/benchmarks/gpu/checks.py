"""Correctness checks of training and inference on a device, with small random models.

Each check returns a summary of the errors that it measured, or raises `AssertionError`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from benchmarks import synthetic
from finetune.architecture.patterns import PATTERN_FORMS
from finetune.backends.step_runner import EagerStepRunner, StepInputs
from finetune.model.backend import Backend
from finetune.model.batch import PackedBatch
from finetune.model.kv_cache import KVCache
from finetune.model.lora import split_adapter
from finetune.recipe.schema import LANGUAGE_MODELING
from finetune.training.builder import build_training_loop
from finetune.training.checkpointing import CheckpointManager
from finetune.training.loop import TrainingLoop
from finetune.transforms import TASKS, Example

GRADIENT_TOLERANCE = 0.05  # relative to each tensor's gradient norm; bf16 keeps two to three digits
LOSS_TOLERANCE = 0.02
NONDETERMINISM_TOLERANCE = 5e-4  # torch's attention kernels use atomics in the backward pass
ROW_COUNT = 6
STEP_COUNT = 4


@dataclass(frozen=True)
class CheckCase:
    family: str = "gpt2"
    # With random weights, the gradients of an example's choices almost cancel, which leaves mostly rounding error in
    # any tensor that the LM loss does not reach. Multiple choice is therefore checked only with tied embeddings.
    task: str = "similarity"
    overrides: tuple[str, ...] = ()
    length_quantiles: tuple[int, ...] = synthetic.RTE_LENGTHS

    def build_loop(self, work_directory: Path, device: str, *overrides: str) -> TrainingLoop:
        config = synthetic.build_small_config(self.family)
        model_directory = synthetic.save_model(config, work_directory / self.family, "cpu")
        # A standardized head starts at zero, and would send no gradient to the decoder.
        settings = [f"train.device={device}", "train.head=plain", f"train.max_steps={STEP_COUNT}"]
        if self.task == LANGUAGE_MODELING:
            settings.append("data.max_length=200")
        settings += [*self.overrides, *overrides]
        return build_training_loop(
            synthetic.build_job(model_directory, self.task, ROW_COUNT, self.length_quantiles, settings)
        )


SPARSE_PATTERNS = [form.replace("N", "16").replace("C", "3") for form in PATTERN_FORMS[1:]]
CASES = {
    **{family: CheckCase(family) for family in synthetic.SMALL_FAMILIES},
    **{task: CheckCase(task=task) for task in (*TASKS, LANGUAGE_MODELING) if task != CheckCase.task},
    **{
        pattern: CheckCase("gpt2", "multiple_choice", (f"architecture.attention={pattern}",))
        for pattern in SPARSE_PATTERNS
    },
    "short-prefixes": CheckCase(task="multiple_choice", length_quantiles=(6,) * len(synthetic.QUANTILES)),
    "no-lm-loss": CheckCase(overrides=("train.lm_weight=0",)),
    "microbatches": CheckCase(overrides=("train.token_budget=400",)),
    "windows": CheckCase(task="classification", overrides=("data.max_length=64", "data.truncation=windows")),
    **{f"compiled-{name}": CheckCase(name, overrides=("train.compile=true",)) for name in synthetic.SMALL_FAMILIES},
    "fp16": CheckCase(overrides=("train.precision=fp16",)),
    "fp32": CheckCase(overrides=("train.precision=fp32",)),
    "checkpointed": CheckCase(overrides=("train.checkpoint_activations=true",)),
    "frozen": CheckCase(overrides=("train.freeze=1",)),
    "lora": CheckCase("gptj", overrides=("lora.rank=8",)),
    **{f"{bits}-bit": CheckCase("gptj", overrides=(f"lora.base_bits={bits}",)) for bits in (4, 8)},
}


def _compute_gradients(loop: TrainingLoop) -> tuple[tuple[float, ...], dict[str, torch.Tensor]]:
    """Return the first step's losses and unscaled gradients. The learning rate is 0, so no weight changes."""
    batch = next(loop.iter_batches())
    runner = loop.step_runner
    loop.objective.model.train()
    runner.reset(0)
    loss_scale = min(loop.loss_scale, 1024.0)
    microbatches = loop.objective.add_model_outputs(loop.get_microbatches(batch, loop.token_budget))
    for is_warmed_up in (False, True, True):  # on CUDA: eager, captured, replayed
        with _forbid_synchronization(is_warmed_up and runner.device.type == "cuda"):
            runner.start_step(microbatches, StepInputs(1, 0.0, loss_scale))
        gradients = {name: parameter.grad / loss_scale for name, parameter in loop.parameters.items()}
        result = runner.finish_step(StepInputs(1, 0.0, loss_scale))
    return result, gradients


@contextmanager
def _forbid_synchronization(enabled: bool) -> Iterator[None]:
    if enabled:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if enabled:
            torch.cuda.set_sync_debug_mode("default")


def _build_loop_with_reference(case: CheckCase, work_directory: Path, device: str) -> tuple[TrainingLoop, TrainingLoop]:
    """Return a loop, and one with the same weights on the reference backend in fp32."""
    loop = case.build_loop(work_directory, device, "train.dropout=0")
    reference_loop = case.build_loop(
        work_directory, device, "train.dropout=0", "train.precision=fp32", "train.compile=false"
    )
    reference_loop.objective.model.decoder.backend = Backend()
    reference_loop.step_runner = EagerStepRunner(reference_loop.step_runner.setup)
    with torch.no_grad():
        for module in reference_loop.objective.model.modules():
            if hasattr(module, "base_layer"):  # lora_b starts at zero, and would send no gradient to lora_a
                split_adapter(module)[1].lora_b.normal_(std=0.02)
        for name, parameter in reference_loop.parameters.items():
            loop.parameters[name].copy_(parameter)
    if case.task == "similarity":  # errors of both signs could cancel in the extract token's gradient
        loop.objective.labels = reference_loop.objective.labels = loop.objective.labels + 3
    return loop, reference_loop


def check_gradients(loop: TrainingLoop, reference_loop: TrainingLoop) -> str:
    (task_loss, lm_loss, _), gradients = _compute_gradients(loop)
    (expected_task_loss, expected_lm_loss, grad_norm), expected_gradients = _compute_gradients(reference_loop)
    loss_error = max(abs(task_loss - expected_task_loss) / max(1, expected_task_loss), abs(lm_loss - expected_lm_loss))
    min_norm = 1e-3 * grad_norm  # a smaller gradient is mostly rounding error
    errors = {
        name: float((gradients[name] - expected).norm() / expected.norm().clamp(min=min_norm))
        for name, expected in expected_gradients.items()
    }
    max_error_name = max(errors, key=errors.__getitem__)
    summary = f"loss error {loss_error:.4f}, gradient error {errors[max_error_name]:.4f} ({max_error_name})"
    assert loss_error < LOSS_TOLERANCE and all(error < GRADIENT_TOLERANCE for error in errors.values()), summary
    return summary


@torch.no_grad()
def check_kv_cache(loop: TrainingLoop, reference_loop: TrainingLoop) -> str:
    """Trees that continue a cached prefix must get the hidden states of the reference on whole sequences."""
    decoder = loop.objective.model.decoder.eval()
    device_config = loop.objective.device_config
    prefix = list(range(20, 95))
    kv_cache = KVCache()
    trees = [Example(list(range(size, 2 * size)), [[5, 6, size], [7] * size]) for size in range(1, 15)]
    with device_config.autocast():
        for tokens in (prefix[:70], prefix[70:71], prefix[71:]):
            decoder(PackedBatch.from_examples([Example([], [tokens])], device_config.device, kv_cache))
        kv_cache.is_frozen = True
        batch = PackedBatch.from_examples(trees, device_config.device, kv_cache)
        actual = decoder(batch, batch.last_token_indices)
    batch = PackedBatch.from_examples([Example(prefix + tree.prefix, tree.branches) for tree in trees], batch.device)
    expected = reference_loop.objective.model.decoder.eval()(batch, batch.last_token_indices)
    error = float((actual - expected).norm() / expected.norm())
    assert error < LOSS_TOLERANCE, f"cached inference error {error:.4f}"
    return f"cached inference error {error:.4f}"


def check_resume(case: CheckCase, work_directory: Path, device: str) -> str:
    """With dropout, a resumed run and a run without CUDA graphs must both end in the uninterrupted run's state."""
    uninterrupted_loop, resumed_loop = (case.build_loop(work_directory, device, "train.dropout=0.1") for _ in range(2))
    eager_loop = case.build_loop(work_directory, device, "train.dropout=0.1", "train.compile=false")
    losses = [metrics.lm_loss or metrics.task_loss for metrics in islice(uninterrupted_loop, STEP_COUNT // 2)]
    CheckpointManager(work_directory, uninterrupted_loop, uninterrupted_loop.distributed).save([])
    CheckpointManager(work_directory, resumed_loop, resumed_loop.distributed).restore()
    losses += [metrics.lm_loss or metrics.task_loss for metrics in uninterrupted_loop]
    if device == "cuda" and isinstance(uninterrupted_loop.step_runner, EagerStepRunner):
        resumed_losses = [metrics.lm_loss or metrics.task_loss for metrics in resumed_loop]
        torch.testing.assert_close(resumed_losses, losses[STEP_COUNT // 2 :], atol=NONDETERMINISM_TOLERANCE, rtol=0)
        return f"resumed losses within {NONDETERMINISM_TOLERANCE}"
    for name, loop in {"resumed": resumed_loop, "eager": eager_loop}.items():
        loop_losses = [metrics.lm_loss or metrics.task_loss for metrics in loop]
        actual = (loop_losses, loop.state_dict())
        expected = (losses[-len(loop_losses) :], uninterrupted_loop.state_dict())
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, msg=f"{name} run: {{}}".format)
    return "resumed and eager runs are bit-identical"


def run_check(name: str, work_directory: Path, device: str) -> str:
    loop, reference_loop = _build_loop_with_reference(CASES[name], work_directory, device)
    summaries = [check_gradients(loop, reference_loop), check_kv_cache(loop, reference_loop)]
    return "; ".join([*summaries, check_resume(CASES[name], work_directory, device)])
