"""The training loop, for fine-tuning and pre-training."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from finetune.backends.memory import retry_on_oom
from finetune.backends.selection import build_step_runner
from finetune.backends.step_runner import MicroBatch, StepInputs, StepResult, TrainingSetup
from finetune.errors import UserError
from finetune.recipe import TrainConfig
from finetune.training.objective import MAX_DROPOUT_SEED, Objective
from finetune.training.optimizer import build_parameter_groups, get_learning_rate
from finetune.transforms import Example

MAX_LOSS_SCALE = 2.0**16  # in fp16, where small gradients would underflow
LOSS_SCALE_GROWTH_INTERVAL = 1000


@dataclass(frozen=True)
class StepMetrics:
    """One optimizer step, as log.jsonl records it."""

    step: int
    epoch: int
    task_loss: float | None  # None in pre-training
    lm_loss: float | None  # None if lm_weight is 0
    lr: float
    grad_norm: float
    examples: int
    tokens: int
    seconds: float


@dataclass
class StepBatch:
    """The examples of one optimizer step."""

    step: int
    epoch: int
    indices: list[int]
    examples: list[Example]
    microbatches: dict[int, list[MicroBatch]] = field(default_factory=dict)  # memoized by token budget


class TrainingLoop:
    """Iterate to train. Between steps the caller may log, evaluate and save.

    A step's examples and dropout masks depend only on the seed and the step number, so `state_dict` and `global_step`
    suffice to resume.
    """

    def __init__(self, objective: Objective, train_config: TrainConfig, token_budget: int) -> None:
        self.objective = objective
        self.train_config = train_config
        self.distributed = objective.distributed
        self.initial_token_budget = self.token_budget = token_budget
        self.parameters = objective.get_trainable_parameters()
        self.steps_per_epoch = math.ceil(len(objective.examples) / train_config.batch_size)
        self.total_steps = train_config.max_steps or train_config.epochs * self.steps_per_epoch
        setup = TrainingSetup(
            decoder=objective.model.decoder,
            compute_loss=objective.compute_loss,
            has_lm_loss=objective.lm_weight > 0,
            parameter_groups=build_parameter_groups(objective, train_config),
            max_grad_norm=train_config.clip,
            distributed=self.distributed,
            compile_setting=train_config.compile,
            total_tokens=objective.estimate_epoch_tokens() * self.total_steps / self.steps_per_epoch,
        )
        self.step_runner = build_step_runner(setup, objective.device_config)
        self.global_step = 0
        self.max_loss_scale = self.loss_scale = MAX_LOSS_SCALE if objective.device_config.precision == "fp16" else 1.0

    def __iter__(self) -> Iterator[StepMetrics]:
        self.step_runner.reset(self.global_step)
        batches = self.iter_batches()
        batch = next(batches, None)
        while batch:
            next_batch = next(batches, None)
            metrics = self.run_step(batch, next_batch)
            self.global_step, batch = batch.step, next_batch
            yield metrics

    def fill_frozen_cache(self) -> None:
        """Compute the frozen layers for all training examples now, unless the run ends within its first epoch."""
        if self.objective.frozen_cache and self.total_steps >= self.steps_per_epoch:
            self.objective.frozen_cache.add_training_examples(self.objective.examples)

    def state_dict(self) -> dict[str, Tensor]:
        """Return references to the trainable parameters, their optimizer moments and the head's buffers."""
        model = self.objective.model
        decoder_buffers = set(model.decoder.buffers())
        state = {name: buffer for name, buffer in model.named_buffers() if buffer not in decoder_buffers}
        for name, parameter in self.parameters.items():
            state[name] = parameter
            state |= {f"{name}:{key}": moment for key, moment in self.step_runner.get_moments(parameter).items()}
        return state

    def iter_batches(self) -> Iterator[StepBatch]:
        """Yield the batch of each remaining step."""
        examples, batch_size = self.objective.examples, self.train_config.batch_size
        permutation = None
        for step_index in range(self.global_step, self.total_steps):
            epoch_index, batch_index = divmod(step_index, self.steps_per_epoch)
            if permutation is None or batch_index == 0:
                rng = np.random.default_rng([self.train_config.seed, epoch_index + 1])
                permutation = rng.permutation(len(examples))
            indices = permutation[batch_index * batch_size : (batch_index + 1) * batch_size].tolist()
            yield StepBatch(step_index + 1, epoch_index + 1, indices, [examples[index] for index in indices])

    def run_step(self, batch: StepBatch, next_batch: StepBatch | None) -> StepMetrics:
        start_time = time.perf_counter()
        model = self.objective.model
        lr = get_learning_rate(batch.step, self.total_steps, self.train_config)
        if not (model.training and model.decoder.training):
            model.train()
        if batch.step % LOSS_SCALE_GROWTH_INTERVAL == 0:
            self.loss_scale = min(2 * self.loss_scale, self.max_loss_scale)
        result = self._try_step(batch, lr, next_batch)
        while not math.isfinite(result.grad_norm) and self.loss_scale > 1:  # overflow: retry instead of skipping
            self.loss_scale /= 2
            result = self._try_step(batch, lr, next_batch)
        if not math.isfinite(sum(result)):
            raise UserError(
                f"Training stopped at step {batch.step}: the loss or its gradient is not finite (task loss "
                f"{result.task_loss:.4g}, LM loss {result.lm_loss:.4g}, gradient norm {result.grad_norm:.4g}). "
                f"Try a train.lr below {self.train_config.lr:g}."
            )
        return StepMetrics(
            step=batch.step,
            epoch=batch.epoch,
            task_loss=result.task_loss if self.objective.has_task_loss else None,
            lm_loss=result.lm_loss if self.objective.lm_weight else None,
            lr=lr,
            grad_norm=result.grad_norm,
            examples=len(batch.examples),
            tokens=sum(example.size for example in batch.examples),
            seconds=time.perf_counter() - start_time,
        )

    def _try_step(self, batch: StepBatch, lr: float, next_batch: StepBatch | None) -> StepResult:
        """Update the weights if the gradient is finite. Return the losses summed over all processes."""
        inputs = StepInputs(batch.step, lr, self.loss_scale)

        def start_step(token_budget: int) -> None:
            microbatches = self.objective.add_model_outputs(self.get_microbatches(batch, token_budget))
            self.step_runner.start_step(microbatches, inputs)

        device_config = self.objective.device_config
        _, self.token_budget = retry_on_oom(start_step, self.token_budget, batch.examples, device_config)
        if next_batch:  # pack it while the device computes
            self.get_microbatches(next_batch, self.token_budget)
        result = self.step_runner.finish_step(inputs)
        task_losses, lm_losses, _ = zip(*self.distributed.all_gather(result), strict=True)
        return StepResult(sum(task_losses), sum(lm_losses), result.grad_norm)

    def get_microbatches(self, batch: StepBatch, token_budget: int) -> list[MicroBatch]:
        if token_budget not in batch.microbatches:
            rng = np.random.default_rng([self.train_config.seed, batch.step, self.distributed.rank])
            seed = int(rng.integers(MAX_DROPOUT_SEED))
            microbatches = self.objective.build_microbatches(
                batch.indices, batch.examples, token_budget, seed, self.step_runner.get_padded_token_count
            )
            for microbatch in microbatches:
                self.step_runner.prepare_microbatch(microbatch)
            batch.microbatches[token_budget] = microbatches
        return batch.microbatches[token_budget]
