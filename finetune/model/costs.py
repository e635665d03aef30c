"""A decoder's parameter counts, FLOPs and memory, computed from tensor shapes."""

from collections import Counter
from typing import cast

from torch import nn

from finetune.architecture.config import DecoderConfig
from finetune.architecture.patterns import compute_mean_key_count
from finetune.model.decoder import Block, Decoder, Norm
from finetune.model.embedding import get_control_parameters
from finetune.model.quantization import QuantizedLinear

MAX_SAVED_LOGIT_BYTES = 2**29  # 512 tokens of a vocabulary of 2¹⁸, in fp32
MAX_SAVED_CUDA_LOGIT_BYTES = 2**33


def get_max_saved_logit_bytes(device_type: str) -> int:
    """Return the most memory that the LM loss saves for its backward pass, which recomputes the remaining logits."""
    return MAX_SAVED_CUDA_LOGIT_BYTES if device_type == "cuda" else MAX_SAVED_LOGIT_BYTES


def count_parameters_by_component(decoder: Decoder) -> dict[str, int]:
    """Return component name → parameter count. Control tokens are excluded, so totals match published sizes."""
    components: list[tuple[str, nn.Module | None]] = [("embeddings", decoder.tokens)]
    for block in cast(list[Block], decoder.blocks):
        components += [
            ("attention", block.attention),
            ("norms", block.attention_norm),
            ("mlp", block.mlp),
            ("norms", block.mlp_norm),
        ]
    components += [("norms", decoder.final_norm), ("output", decoder.untied_output)]

    control_parameters = get_control_parameters(decoder)
    norms = [module for module in decoder.modules() if isinstance(module, Norm)]
    norm_parameters = {parameter for norm in norms for parameter in norm.parameters()}  # some are inside a sublayer
    counts = Counter({} if decoder.positions is None else {"positions": decoder.positions.numel()})
    for component_name, module in components:
        if module is not None:
            for parameter in module.parameters():
                if parameter not in control_parameters:
                    counts["norms" if parameter in norm_parameters else component_name] += parameter.numel()
    return dict(counts)


def compute_forward_flops(decoder: Decoder, seq_len: int) -> dict[str, int]:
    """Count the FLOPs per token of a forward pass. A training step of all weights takes three times as many.

    Args:
        decoder: The decoder, which may be on the meta device.
        seq_len: The length of each sequence.

    Returns:
        The FLOPs of the linear layers ("matrices"), of "attention" and of the LM "output".
    """
    config = decoder.config
    weight_count = sum(module.weight.numel() for module in decoder.modules() if isinstance(module, nn.Linear))
    layer_counts = Counter(config.get_attention_pattern(layer_index) for layer_index in range(config.layers))
    key_count = sum(count * compute_mean_key_count(pattern, seq_len) for pattern, count in layer_counts.items())
    return {
        "matrices": 2 * weight_count,
        "attention": round(4 * config.qkv_widths[0] * key_count),
        "output": 2 * config.vocab_size * config.width,
    }


def estimate_state_bytes(model: nn.Module, is_half: bool) -> int:
    """Estimate the memory of the weights, gradients and optimizer state.

    Args:
        model: The model, with `requires_grad` set as in training.
        is_half: Whether matmuls run in a 16-bit dtype.

    Returns:
        The byte count. A trainable weight has a value, a gradient and two moments in fp32, plus any 16-bit copy.
    """
    trainable_bytes, frozen_bytes = (18, 2) if is_half else (16, 4)
    quantized_bytes = {
        layer.weight: layer.bytes_per_weight for layer in model.modules() if isinstance(layer, QuantizedLinear)
    }
    total_bytes = 0.0
    for parameter in model.parameters():
        bytes_per_weight = trainable_bytes if parameter.requires_grad else quantized_bytes.get(parameter, frozen_bytes)
        total_bytes += parameter.numel() * bytes_per_weight
    return round(total_bytes)


def estimate_activation_bytes(config: DecoderConfig, is_half: bool, lm_loss: bool = False) -> float:
    """Estimate the memory that autograd saves for the backward pass.

    Args:
        config: The decoder's config.
        is_half: Whether matmuls run in a 16-bit dtype.
        lm_loss: Whether to include the logits of the LM loss.

    Returns:
        The byte count per token.
    """
    values_per_layer = 16 * config.width + (4 if config.gated_mlp else 2) * config.mlp_width
    if config.qk_norm:
        values_per_layer += 3 * sum(config.qkv_widths[:2])
    if config.sandwich_norm:
        values_per_layer += 6 * config.width
    block_bytes = config.layers * values_per_layer * (2.5 if is_half else 4)
    return block_bytes + (estimate_logit_bytes(config, is_half) if lm_loss else 0)


def estimate_logit_bytes(config: DecoderConfig, is_half: bool) -> int:
    """Return the memory of one token's logits in the matmul dtype."""
    return config.vocab_size * (2 if is_half else 4)
