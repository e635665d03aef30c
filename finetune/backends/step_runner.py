"""The interface through which the training loop runs an optimizer step, and its plain PyTorch implementation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from finetune.backends.distributed import DistributedContext
from finetune.backends.parallel import build_gradient_reducer
from finetune.model.batch import PackedBatch
from finetune.model.decoder import Decoder
from finetune.model.sharding import get_full_tensor
from finetune.model.transfer import copy_to_device, map_tensors

MOMENT_NAMES = ("exp_avg", "exp_avg_sq")
ADAM_BETAS = (0.9, 0.999)
ADAM_EPS = 1e-8
CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward and backward pass, on the host.

    An objective's subclass adds its targets. Every value that its loss reads must be a tensor, because a CUDA graph
    would capture a Python number as a constant.
    """

    batch: PackedBatch
    seed: int  # of the dropout masks


@dataclass(frozen=True)
class ParameterGroup:
    parameters: list[nn.Parameter]
    weight_decay: float
    lr_scale: float = 1.0


@dataclass(frozen=True)
class TrainingSetup:
    """The step runner's configuration, which is constant during a run."""

    decoder: Decoder
    # Maps a micro-batch on the device to its loss, and to its detached [task loss, LM loss].
    compute_loss: Callable[[Any], tuple[Tensor, Tensor]]
    has_lm_loss: bool
    parameter_groups: list[ParameterGroup]
    max_grad_norm: float  # 0 disables clipping
    distributed: DistributedContext
    compile_setting: bool | Literal["auto"]
    total_tokens: float  # an estimate, over all steps


class StepInputs(NamedTuple):
    step: int  # from 1
    lr: float
    loss_scale: float


class StepResult(NamedTuple):
    """This process's partial losses, and the global gradient norm before clipping."""

    task_loss: float
    lm_loss: float
    grad_norm: float


class StepRunner(ABC):
    """Runs AdamW steps: `start_step`, then `finish_step`. A step with a non-finite gradient changes no state."""

    def __init__(self, setup: TrainingSetup) -> None:
        self.setup = setup
        self.parameters = [parameter for group in setup.parameter_groups for parameter in group.parameters]
        self.device = self.parameters[0].device

    def get_padded_token_count(self, token_count: int) -> int | None:
        """Return the size to which a micro-batch of `token_count` tokens must be padded, if any."""
        return None

    def prepare_microbatch(self, microbatch: MicroBatch) -> None:  # noqa: B027 (optional)
        """Do the host work for `microbatch` while the device runs the previous step."""

    @abstractmethod
    def get_moments(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        """Return the tensors that store the Adam moments of `parameter`, by `MOMENT_NAMES`."""

    @abstractmethod
    def reset(self, global_step: int) -> None:
        """Continue after `global_step`, from parameters and moments that may have been overwritten."""

    @abstractmethod
    def start_step(self, microbatches: Sequence[MicroBatch], inputs: StepInputs) -> None:
        """Queue the forward and backward passes. After an out-of-memory error it may be called again."""

    @abstractmethod
    def finish_step(self, inputs: StepInputs) -> StepResult:
        """Queue the update, and return as soon as the gradient norm is known, while the device still runs it."""


class EagerStepRunner(StepRunner):
    """Autograd and torch's fused AdamW."""

    def __init__(self, setup: TrainingSetup) -> None:
        super().__init__(setup)
        groups = [
            {"params": group.parameters, "weight_decay": group.weight_decay, "lr_scale": group.lr_scale}
            for group in setup.parameter_groups
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=ADAM_BETAS, eps=ADAM_EPS, fused=True)
        for parameter in self.parameters:  # allocated now, so that a checkpoint has tensors to load into
            parameter.grad = torch.zeros_like(parameter)
            moments = {name: torch.zeros_like(parameter) for name in MOMENT_NAMES}
            self.optimizer.state[parameter] = {"step": torch.zeros((), device=self.device), **moments}
        is_replicated = setup.distributed.world_size > 1 and not setup.distributed.is_sharded
        self.all_reduce_gradients = build_gradient_reducer(self.parameters) if is_replicated else None

    def get_moments(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        return {name: self.optimizer.state[parameter][name] for name in MOMENT_NAMES}

    def reset(self, global_step: int) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(global_step)

    @staticmethod
    def zero_gradients(parameters: Sequence[Tensor]) -> None:
        if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
            torch._foreach_zero_(gradients)

    @contextmanager
    def accumulate_gradients(self) -> Iterator[None]:
        """On exit, each `.grad` is the sum over the backward passes inside the context."""
        self.zero_gradients(self.parameters)
        yield

    def start_step(self, microbatches: Sequence[MicroBatch], inputs: StepInputs) -> None:
        grad_scale = inputs.loss_scale * self.setup.distributed.world_size  # DDP and FSDP average the gradients
        self.losses = torch.zeros(2, device=self.device)
        with self.accumulate_gradients():
            for microbatch in microbatches:
                self.setup.decoder.backend.seed_dropout(microbatch.seed, self.device)
                microbatch = map_tensors(partial(copy_to_device, device=self.device), microbatch)
                loss, losses = self.setup.compute_loss(microbatch)
                (loss * grad_scale).backward()
                self.losses += losses

    def finish_step(self, inputs: StepInputs) -> StepResult:
        if self.all_reduce_gradients:
            self.all_reduce_gradients()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        grad_norm = get_full_tensor(torch.nn.utils.get_total_norm(gradients)) / inputs.loss_scale
        results = torch.cat([self.losses, grad_norm[None]])
        results = results.to("cpu", non_blocking=results.is_cuda)
        results_ready = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

        clip_divisor = ((grad_norm + CLIP_EPS) / (self.setup.max_grad_norm or math.inf)).clamp(min=1)
        grad_divisor = (clip_divisor * inputs.loss_scale).float()
        for group in self.optimizer.param_groups:
            group["lr"] = inputs.lr * group["lr_scale"]
        # GradScaler's protocol: the fused kernel unscales the gradients, and skips the step if `found_inf` is set.
        vars(self.optimizer).update(grad_scale=grad_divisor, found_inf=(~grad_divisor.isfinite()).float())
        self.optimizer.step()

        if results_ready:
            results_ready.synchronize()
        return StepResult(*results.tolist())
