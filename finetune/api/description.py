"""Reports a model's parameter counts, FLOPs and training memory without loading its weights."""

import os
from dataclasses import asdict
from typing import Any

import torch

from finetune.architecture.config import DecoderConfig
from finetune.jobs.model_spec import ModelSpec
from finetune.model import costs
from finetune.model.decoder import Decoder
from finetune.model.quantization import quantize_linear_layers
from finetune.model.trainable import TrainableConfig
from finetune.model.weights import build_meta_decoder, validate_override_shapes
from finetune.recipe import Overrides, load_recipe
from finetune.recipe.schema import LoraConfig

MEMORY_ESTIMATE_TOKENS = 512
TRAINING_FLOPS_MULTIPLIER = 3  # the backward pass costs twice the forward pass


def describe(model: str | os.PathLike[str], overrides: Overrides = ()) -> dict[str, Any]:
    """Compute a model's size and training costs from its config.

    Args:
        model: A Hub id, a model directory or a preset such as `preset:gpt3-175b`.
        overrides: `key=value` recipe overrides, such as `architecture.layers=2`.

    Returns:
        The decoder config (`switches`), `parameters` and `flops_per_token` by component, `lora_parameters`, and
        `memory_bytes` for full and LoRA training on a micro-batch of `memory_tokens` tokens.

    Raises:
        UserError: If the model is not found or not supported, or an override is invalid.
    """
    model = os.fspath(model)
    recipe = load_recipe({"model": model, "task": "classification", "data": {"train": "unused"}}, overrides)
    model_spec = ModelSpec.from_recipe(recipe)
    if not model_spec.preset:
        validate_override_shapes(model_spec)
    config = model_spec.config
    full_decoder = build_meta_decoder(config)
    lora_decoder = _build_lora_decoder(config, recipe.lora or LoraConfig(alpha=1))

    parameter_counts = costs.count_parameters_by_component(full_decoder)
    flops_by_component = costs.compute_forward_flops(full_decoder, config.context)
    forward_flops = sum(flops_by_component.values())
    total_flops = {"forward": forward_flops, "training": TRAINING_FLOPS_MULTIPLIER * forward_flops}
    token_count = min(MEMORY_ESTIMATE_TOKENS, config.context)
    return {
        "model": model,
        "pretrained": not model_spec.preset,
        "switches": asdict(config),
        "parameters": parameter_counts | {"total": sum(parameter_counts.values())},
        "lora_parameters": sum(parameter.numel() for parameter in lora_decoder.parameters() if parameter.requires_grad),
        "flops_per_token": flops_by_component | total_flops,
        "memory_tokens": token_count,
        "memory_bytes": {
            "full": _estimate_training_bytes(full_decoder, token_count),
            "lora": _estimate_training_bytes(lora_decoder, token_count),
        },
    }


def _build_lora_decoder(config: DecoderConfig, lora_config: LoraConfig) -> Decoder:
    """Build a decoder on the meta device with a frozen, optionally quantized base and LoRA adapters."""
    decoder = build_meta_decoder(config)
    trainable_config = TrainableConfig(lora_config)
    trainable_config.freeze_parameters(decoder)
    quantize_linear_layers(decoder, trainable_config.bits, torch.bfloat16)  # the compute dtype does not affect the size
    trainable_config.add_adapters(decoder)
    return decoder


def _estimate_training_bytes(decoder: Decoder, token_count: int) -> dict[str, int]:
    """Return, for each precision, the bytes of the training state and of the activations of `token_count` tokens."""
    bytes_by_precision = {}
    for precision, is_half_precision in (("bf16", True), ("fp32", False)):
        state_bytes = costs.estimate_state_bytes(decoder, is_half_precision)
        activation_bytes = token_count * costs.estimate_activation_bytes(decoder.config, is_half_precision, True)
        bytes_by_precision[precision] = round(state_bytes + activation_bytes)
    return bytes_by_precision
