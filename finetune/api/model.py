"""The fine-tuning model and its loss as an `nn.Module`, for a custom training loop."""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from finetune.api.collator import CollatedBatch
from finetune.architecture.precisions import Precision
from finetune.backends.build import build_decoder
from finetune.backends.cpu.backend import CPUBackend
from finetune.backends.device import DeviceConfig
from finetune.backends.selection import get_backend_class
from finetune.errors import UserError
from finetune.inference.model_loading import load_run_initializer
from finetune.jobs.model_spec import ModelSpec
from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.model.decoder import Decoder
from finetune.model.heads import TaskModel
from finetune.model.transfer import copy_to_device, map_tensors
from finetune.training.finetuning_objective import TASK_LOSSES, combine_losses, compute_model_outputs
from finetune.transforms import Example, Transform

MIN_STANDARDIZER_SAMPLE_SIZE = 16  # sequences


class ModelOutput(dict[str, Tensor]):
    """The result of `Model.forward`. Its keys are `loss` and `logits` only, as transformers' `Trainer` expects."""

    task_loss: Tensor | None = None  # L2
    lm_loss: Tensor | None = None  # L1; None if `lm_weight` is 0

    @property
    def loss(self) -> Tensor | None:
        """L2 + λ·L1, or None without labels."""
        return self.get("loss")

    @property
    def logits(self) -> Tensor:
        """[example_count, num_labels], or [example_count, max_choice_count] with −∞ for a missing choice."""
        return self["logits"]


class Model(nn.Module):
    """A decoder with a task head, and the loss L2 + λ·L1. Create one with `from_pretrained`."""

    def __init__(self, task_model: TaskModel, lm_weight: float, precision: Precision) -> None:
        super().__init__()
        self.task_model = task_model
        self.lm_weight = lm_weight
        self.precision = precision
        self._is_standardizer_fitted = False
        self._device_config: DeviceConfig | None = None

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        transform: Transform,
        num_labels: int | None = None,
        lm_weight: float = 0.5,
        *,
        dropout: float | None = None,
        device: str = "auto",
        precision: Precision = "auto",
    ) -> Self:
        """Load a decoder, and add a zero-initialized head.

        Args:
            model: A Hub id, a model directory or a run.
            transform: The transform that encodes the inputs.
            num_labels: The number of classes or labels, 1 for regression, or None for multiple choice.
            lm_weight: λ, the weight of the language-model loss.
            dropout: The dropout probability. By default, that of the model's config.
            device: `auto`, `cpu`, `cuda` or `mps`.
            precision: The matmul precision. `auto` is bf16 where the device supports it, and otherwise fp32.

        Returns:
            The model, in training mode.

        Raises:
            UserError: If the model cannot be loaded, or an argument is invalid for it or for `transform`.
        """
        if not transform.scores_choices and (num_labels is None or num_labels < 1):
            raise UserError(f"num_labels must be the number of classes, or 1 for regression, got {num_labels}.")
        if not 0 <= lm_weight < math.inf:
            raise UserError(f"lm_weight must be finite and at least 0, got {lm_weight}.")
        if dropout is not None and not 0 <= dropout < 1:
            raise UserError(f"dropout must be in [0, 1), got {dropout}.")
        model_spec = ModelSpec(os.fspath(model))
        config = model_spec.config
        if transform.tokenizer.vocab_size != config.vocab_size or transform.max_length > config.context:
            raise UserError(
                f"transform has vocab_size {transform.tokenizer.vocab_size} and max_length {transform.max_length}, but "
                f"'{model_spec.name}' has {config.vocab_size} and {config.context}. Create both from the same model."
            )
        decoder = build_decoder(
            model_spec,
            _resolve_device_config(device, precision),
            dropout_p=model_spec.dropout if dropout is None else dropout,
            init_weights=load_run_initializer(model_spec),
        )
        if decoder.untied_output and not lm_weight:  # DDP rejects a trainable parameter that gets no gradient
            decoder.untied_output.requires_grad_(False)
        task_model = TaskModel(decoder, None if transform.scores_choices else num_labels)
        nn.init.zeros_(task_model.head.weight)
        return cls(task_model, lm_weight, precision)

    @property
    def decoder(self) -> Decoder:
        """The pretrained decoder."""
        return self.task_model.decoder

    @property
    def head(self) -> nn.Linear:
        """The task head."""
        return self.task_model.head

    def forward(self, token_trees: CollatedBatch, labels: Tensor | None = None) -> ModelOutput:
        """Compute the logits of a batch from `Collator`, and its losses if it has labels.

        The first call that computes gradients also fits the standardization of the head's inputs.

        Args:
            token_trees: The packed examples, on any device.
            labels: For each example a class or choice index, a score, or a multi-hot vector.

        Returns:
            `logits`, `loss`, `task_loss` and `lm_loss`. The losses are means over the batch.

        Raises:
            UserError: If the shape or the dtype of `labels` does not match `num_labels`.
        """
        device_config = self._update_device_config()
        to_device = partial(copy_to_device, device=device_config.device)
        if labels is not None and torch.is_grad_enabled() and not self._is_standardizer_fitted:
            self._fit_standardizer(token_trees.batch, device_config)
        batch = map_tensors(to_device, token_trees.batch)
        lm_targets = NextTokenTargets.from_batch(batch) if self.lm_weight and labels is not None else None
        if lm_targets and not self.decoder.untied_output and isinstance(self.decoder.backend, CPUBackend):
            self.decoder.backend.enable_sparse_gradient(self.decoder.tokens.weight)
        logits, lm_loss_sum = compute_model_outputs(self.task_model, batch, lm_targets, device_config)
        if token_trees.window_counts is not None:
            logits = torch.stack([windows.mean(0) for windows in logits.split(token_trees.window_counts.tolist())])
        if labels is None:
            return ModelOutput(logits=logits)

        target_kind = self._infer_target_kind(labels)
        labels = to_device(labels.long() if target_kind in ("class", "choice") else labels.float())
        task_loss_sum = TASK_LOSSES[target_kind](logits, labels, None)
        loss_divisors = len(labels), len(batch.last_token_indices)
        loss, task_loss, lm_loss = combine_losses(task_loss_sum, lm_loss_sum, loss_divisors, self.lm_weight)
        output = ModelOutput(loss=loss, logits=logits)
        output.task_loss = task_loss
        output.lm_loss = lm_loss if self.lm_weight else None
        return output

    def get_extra_state(self) -> Tensor:
        """Add to `state_dict` whether the standardization is fitted, so that a restored model keeps it."""
        return torch.tensor(self._is_standardizer_fitted)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the result of `get_extra_state`."""
        self._is_standardizer_fitted = bool(state)

    def _infer_target_kind(self, labels: Tensor) -> str:
        output_count, is_multiple_choice = self.head.out_features, self.task_model.is_multiple_choice
        if output_count > 1 and labels.shape[1:] == (output_count,):
            return "multi_label"
        if not is_multiple_choice and labels.ndim == output_count == 1:
            return "score"
        if labels.ndim == 1 and not labels.is_floating_point():
            return "choice" if is_multiple_choice else "class"
        raise UserError(
            "labels must have, for each example, an integer index, a multi-hot vector of length num_labels, or with "
            f"num_labels=1 a score. Got {labels.dtype} of shape {list(labels.shape)}, for num_labels={output_count}."
        )

    def _update_device_config(self) -> DeviceConfig:
        """Select the precision and the backend for the parameters' device, which `Module.to` may have changed."""
        device = self.head.weight.device
        if self._device_config is None or self._device_config.device != device:
            self._device_config = replace(_resolve_device_config(device.type, self.precision), device=device)
            self.decoder.backend = get_backend_class(self._device_config)(self._device_config.dtype)
        return self._device_config

    @torch.no_grad()
    def _fit_standardizer(self, batch: PackedBatch, device_config: DeviceConfig) -> None:
        """A small batch cannot estimate variances, so it is extended with truncated copies of its sequences."""
        sequences = [sequence for tree in batch.layout.examples for sequence in tree.sequences]
        copy_count = math.ceil(MIN_STANDARDIZER_SAMPLE_SIZE / len(sequences))
        sample = [
            Example(sequence[: (len(sequence) - 1) * copy_number // copy_count], [sequence[-1:]])
            for sequence in sequences
            for copy_number in range(1, copy_count + 1)
        ]
        was_training = self.decoder.training
        with device_config.autocast():
            sample_batch = PackedBatch.from_examples(sample, device_config.device)
            pooled_states = self.decoder.eval()(sample_batch, sample_batch.last_token_indices)
        self.decoder.train(was_training)
        self.task_model.standardiser.fit(pooled_states)
        self._is_standardizer_fitted = True


def _resolve_device_config(device: str, precision: Precision) -> DeviceConfig:
    """`auto` never selects fp16, which needs loss scaling in the caller's loop."""
    device_config = DeviceConfig.from_options(device, precision)
    if precision == "auto" and device_config.precision == "fp16":
        return replace(device_config, precision="fp32")
    return device_config
