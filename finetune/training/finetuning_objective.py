"""The fine-tuning loss L2 + λ·L1: equations 4 and 5 of the GPT-1 paper."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from finetune.backends.device import DeviceConfig
from finetune.backends.distributed import DistributedContext
from finetune.backends.step_runner import MicroBatch
from finetune.model.batch import DUMMY_EXAMPLE, NextTokenTargets, PackedBatch
from finetune.model.decoder import Decoder
from finetune.model.heads import TaskModel
from finetune.model.transfer import copy_to_device, map_tensors
from finetune.training.frozen_cache import FrozenLayerCache
from finetune.training.microbatches import ExampleGroup
from finetune.training.objective import Objective
from finetune.transforms import Example

TaskLoss = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # logits, labels and class weights → the summed loss


def _sum_cross_entropy(logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
    return F.cross_entropy(logits, labels, class_weights, reduction="sum")


def _sum_binary_cross_entropy(logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, labels, pos_weight=class_weights, reduction="sum")


def _sum_squared_error(logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
    return F.mse_loss(logits[:, 0], labels, reduction="sum")


TASK_LOSSES: dict[str, TaskLoss] = {  # by the target's `kind`
    "class": _sum_cross_entropy,
    "choice": _sum_cross_entropy,
    "multi_label": _sum_binary_cross_entropy,
    "score": _sum_squared_error,
}


def compute_model_outputs(
    model: TaskModel, batch: PackedBatch, lm_targets: NextTokenTargets | None, device_config: DeviceConfig
) -> tuple[Tensor, Tensor]:
    """Return the logits, and the sum of the sequences' mean LM losses, which is 0 without `lm_targets`."""
    with device_config.autocast():
        if lm_targets is None:
            logits = model(batch)
            return logits, logits.new_zeros(())
        return model.forward_with_lm_loss(batch, lm_targets)


def combine_losses(
    task_loss_sum: Tensor, lm_loss_sum: Tensor, loss_divisors: Tensor | tuple[int, int], lm_weight: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return L2 + λ·L1, L2 and L1. `loss_divisors` are the step's example count and sequence count."""
    example_count, sequence_count = loss_divisors
    task_loss, lm_loss = task_loss_sum / example_count, lm_loss_sum / sequence_count
    return task_loss + lm_weight * lm_loss, task_loss, lm_loss


@dataclass(frozen=True)
class FinetuningMicroBatch(MicroBatch):
    example_indices: tuple[int, ...]  # within the step
    labels: Tensor
    lm_targets: NextTokenTargets | None
    loss_divisors: Tensor  # the step's example count and sequence count; infinite in a dummy micro-batch
    window_count: Tensor | None  # if the trees are some windows of one example: its total number of windows
    mean_window_logits: Tensor | None = None


@dataclass
class FinetuningObjective(Objective):
    model: TaskModel
    examples: Sequence[Example]
    labels: Tensor
    task_loss: TaskLoss
    lm_weight: float
    device_config: DeviceConfig
    class_weights: Tensor | None = None
    distributed: DistributedContext = field(default_factory=DistributedContext)
    lm_fraction: float = 1.0  # the fraction of positions on which L1 is estimated
    frozen_cache: FrozenLayerCache | None = None
    has_task_loss = True

    def add_targets(
        self, inputs: MicroBatch, group: ExampleGroup, indices: Sequence[int], examples: Sequence[Example]
    ) -> FinetuningMicroBatch:
        if group.example_indices:
            labels = self.labels[[indices[index] for index in group.example_indices]]
            sequence_count = sum(len(window.branches) for example in examples for window in example.windows)
            loss_divisors = [float(len(examples)), float(sequence_count)]
        else:
            labels = torch.zeros_like(self.labels[:1])
            loss_divisors = [math.inf, math.inf]
        return FinetuningMicroBatch(
            inputs.batch,
            inputs.seed,
            example_indices=tuple(group.example_indices),
            labels=labels,
            lm_targets=self._sample_lm_targets(inputs) if self.lm_weight else None,
            loss_divisors=torch.tensor(loss_divisors),
            window_count=torch.tensor(float(group.window_count)) if group.window_count > 1 else None,
        )

    def _sample_lm_targets(self, inputs: MicroBatch) -> NextTokenTargets:
        targets = NextTokenTargets.from_batch(inputs.batch)
        return targets.sample_predictions(self.lm_fraction, np.random.default_rng(inputs.seed))

    @torch.no_grad()
    def add_model_outputs(self, microbatches: list[FinetuningMicroBatch]) -> list[FinetuningMicroBatch]:
        """Add the cached states, and each long example's mean logits, so that its windows can run separately."""
        if cache := self.frozen_cache:
            microbatches = [
                replace(microbatch, batch=cache.attach_training_states(microbatch.batch)) for microbatch in microbatches
            ]
        device = self.device_config.device
        mean_logits: dict[tuple[int, ...], Tensor] = {}
        windowed_microbatches = [microbatch for microbatch in microbatches if microbatch.window_count is not None]
        # A collective, so it must precede the forward passes, whose number differs between processes.
        padding_count = self.distributed.count_padding_microbatches(len(windowed_microbatches))
        for microbatch in windowed_microbatches:
            self.model.decoder.backend.seed_dropout(microbatch.seed, device)
            logits, _ = self._compute_outputs(map_tensors(partial(copy_to_device, device=device), microbatch))
            assert microbatch.window_count is not None
            partial_mean = logits.sum(0, keepdim=True).cpu() / microbatch.window_count
            mean_logits[microbatch.example_indices] = partial_mean + mean_logits.get(microbatch.example_indices, 0)
        for _ in range(padding_count):
            with self.device_config.autocast():
                self.model(PackedBatch.from_examples([DUMMY_EXAMPLE], device))
        return [
            replace(microbatch, mean_window_logits=mean_logits.get(microbatch.example_indices))
            for microbatch in microbatches
        ]

    def compute_loss(self, microbatch: FinetuningMicroBatch) -> tuple[Tensor, Tensor]:
        logits, lm_loss_sum = self._compute_outputs(microbatch)
        window_fraction = None
        if microbatch.mean_window_logits is not None and microbatch.window_count is not None:
            # The value is the mean over all windows; the gradient is that of these windows' contribution to it.
            window_fraction = len(logits) / microbatch.window_count
            zero_with_gradient = (logits - logits.detach()).sum(0, keepdim=True)
            logits = microbatch.mean_window_logits + zero_with_gradient / microbatch.window_count
        task_loss_sum = self.task_loss(logits, microbatch.labels, self.class_weights)
        loss, task_loss, lm_loss = combine_losses(task_loss_sum, lm_loss_sum, microbatch.loss_divisors, self.lm_weight)
        reported_task_loss = task_loss if window_fraction is None else task_loss * window_fraction
        return loss, torch.stack([reported_task_loss, lm_loss]).detach()

    def _compute_outputs(self, microbatch: FinetuningMicroBatch) -> tuple[Tensor, Tensor]:
        return compute_model_outputs(self.model, microbatch.batch, microbatch.lm_targets, self.device_config)


@torch.no_grad()
def compute_mean_lm_loss(decoder: Decoder, batch: PackedBatch, device_config: DeviceConfig) -> float:
    """Return L1 without dropout."""
    with device_config.autocast():
        hidden_states = decoder.eval()(batch)
        targets = NextTokenTargets.from_batch(batch)
        loss_sum = decoder.backend.compute_lm_loss(hidden_states, decoder.output_embedding, targets)
    return loss_sum.item() / len(batch.last_token_indices)
