"""Rejects a model that exceeds the device's memory, and retries with smaller micro-batches when out of memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from finetune.architecture.config import DecoderConfig
from finetune.backends.device import DeviceConfig
from finetune.console import log_warning
from finetune.errors import UserError
from finetune.model.costs import (
    estimate_activation_bytes,
    estimate_logit_bytes,
    estimate_state_bytes,
    get_max_saved_logit_bytes,
)
from finetune.model.quantization import quantize_linear_layers
from finetune.model.trainable import TrainableConfig
from finetune.model.weights import build_meta_decoder
from finetune.transforms import Example

LORA_MEMORY_FRACTION = 0.1  # an upper bound on the state of default-rank adapters, relative to the frozen weights
CHECKPOINTING_OVERRIDE = "train.checkpoint_activations=true"
# Allocation failures that torch raises as a plain RuntimeError, in lower case.
_OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",  # CPU on Linux and macOS
    "not enough memory",  # CPU on Windows
    "std::bad_alloc",
    "bad allocation",  # MSVC's std::bad_alloc
    "out of memory",  # MPS allocator, CUDA runtime
    "invalid buffer size",  # MPS, above Metal's limit for one buffer
    "insufficient memory",  # MPS command buffer
    "cublas_status_alloc_failed",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on any device and operating system."""
    message = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        fragment in message for fragment in _OUT_OF_MEMORY_MESSAGES
    )


def check_memory(
    config: DecoderConfig,
    device_config: DeviceConfig,
    trainable_config: TrainableConfig,
    checkpoint_activations: bool,
    token_count: int,
    lm_loss: bool = False,
) -> None:
    """Estimate from tensor shapes whether training fits in the device's memory.

    Args:
        config: The decoder's config.
        device_config: The device and precision.
        trainable_config: The parameters to train.
        checkpoint_activations: Whether activation checkpointing is enabled.
        token_count: The size of the largest example, including all its branches.
        lm_loss: Whether the LM loss is computed.

    Raises:
        UserError: If it does not fit. The message lists overrides that reduce the memory enough.
    """
    available_bytes = device_config.get_available_bytes()
    logit_bytes = token_count * estimate_logit_bytes(config, device_config.is_half) if lm_loss else 0
    logit_bytes = min(logit_bytes, get_max_saved_logit_bytes(device_config.device.type))
    activation_bytes = logit_bytes + token_count * estimate_activation_bytes(config, device_config.is_half)
    single_layer_bytes = estimate_activation_bytes(replace(config, layers=1), device_config.is_half)
    checkpointed_bytes = logit_bytes + token_count * (single_layer_bytes + 4 * config.layers * config.width)
    state_bytes = _estimate_decoder_state_bytes(config, device_config, trainable_config, trainable_config.bits)
    local_state_bytes = state_bytes / device_config.shard_count
    required_bytes = local_state_bytes + (checkpointed_bytes if checkpoint_activations else activation_bytes)
    if required_bytes <= available_bytes:
        return

    frozen_config = TrainableConfig(freeze="all")
    frozen_bytes = _estimate_decoder_state_bytes(config, device_config, frozen_config, bits=None)
    quantized_bytes = _estimate_decoder_state_bytes(config, device_config, frozen_config, bits=4)
    adapter_bytes = LORA_MEMORY_FRACTION * frozen_bytes
    max_state_bytes = available_bytes - checkpointed_bytes
    suggestions = []
    if local_state_bytes <= max_state_bytes:
        suggestions.append(CHECKPOINTING_OVERRIDE)
    if trainable_config.lora is None and frozen_bytes + adapter_bytes <= max_state_bytes:
        needs_checkpointing = frozen_bytes + adapter_bytes + activation_bytes > available_bytes
        suggestions.append(f"lora={{}} {CHECKPOINTING_OVERRIDE}" if needs_checkpointing else "lora={}")
    if not suggestions and trainable_config.bits != 4 and quantized_bytes + adapter_bytes <= max_state_bytes:
        suggestions.append(f"lora.base_bits=4 {CHECKPOINTING_OVERRIDE}")
    if device_config.device.type == "cuda" and trainable_config == TrainableConfig() and max_state_bytes > 0:
        device_count = max(2, math.ceil(state_bytes / max_state_bytes))
        suggestions.append(f"--devices {device_count} train.parallel=fsdp {CHECKPOINTING_OVERRIDE}")
    hint = "Neither LoRA nor checkpointing would fit."
    if suggestions:
        hint = f"Overrides that fit in memory: {', or '.join(suggestions)}."
    raise UserError(
        f"Training requires {required_bytes / 1e9:,.1f} GB, but {available_bytes / 1e9:,.1f} GB are available on "
        f"{device_config.device}. {hint} `finetune describe MODEL` estimates the memory of another model."
    )


def _estimate_decoder_state_bytes(
    config: DecoderConfig, device_config: DeviceConfig, trainable_config: TrainableConfig, bits: int | None
) -> int:
    decoder = build_meta_decoder(config)
    trainable_config.freeze_parameters(decoder)
    quantize_linear_layers(decoder, bits, device_config.dtype)
    return estimate_state_bytes(decoder, device_config.is_half)


def retry_on_oom[T](
    compute: Callable[[int], T], token_budget: int, examples: Sequence[Example], device_config: DeviceConfig
) -> tuple[T, int]:
    """Call `compute(token_budget)`, halving the budget after each out-of-memory error.

    Args:
        compute: Processes `examples` in micro-batches of at most the given token count.
        token_budget: The initial budget.
        examples: The examples, whose largest window is the minimum budget.
        device_config: The device.

    Returns:
        The result of `compute`, and the budget with which it succeeded.

    Raises:
        UserError: If a single example does not fit, or the weights are sharded, which prevents a retry.
    """
    while True:
        try:
            return compute(token_budget), token_budget
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # The retry runs outside the handler, since the traceback references the failed attempt's tensors.
        max_window_size = max(window.size for example in examples for window in example.windows)
        token_budget = min(token_budget, sum(example.size for example in examples))
        if token_budget <= max_window_size:
            raise UserError(
                f"Out of memory on one example of {max_window_size:,} tokens. Set {CHECKPOINTING_OVERRIDE}, "
                "or lower data.max_length."
            )
        if device_config.shard_count > 1:  # the other ranks are blocked in a collective of this pass
            raise UserError(f"Out of memory. Run again with --resume train.token_budget={token_budget // 2}.")
        token_budget = max(token_budget // 2, max_window_size)
        log_warning(f"Out of memory: retrying with a token budget of {token_budget:,}.")
