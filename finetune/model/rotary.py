"""Rotary position embedding (Su et al., 2021)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from finetune.architecture.config import DecoderConfig, RotaryType


@dataclass(frozen=True)
class RotaryEmbedding:
    """Rotates pairs of a head's leading features by an angle proportional to the token's position."""

    cos: Tensor  # [token_count, 1, pair_count]
    sin: Tensor
    interleaved: bool  # a pair is two adjacent features; otherwise one from each half

    @classmethod
    def from_positions(cls, position_ids: Tensor, config: DecoderConfig, rotary_type: RotaryType = "global") -> Self:
        exponents = torch.arange(0, config.rotary_width, 2, device=position_ids.device) / config.rotary_width
        if rotary_type == "local":
            frequencies, amplitude = 1 / config.rotary_local_base**exponents, 1.0
        else:
            frequencies = _scale_frequencies(1 / config.rotary_base**exponents, config)
            amplitude = config.rotary_amplitude
        angles = position_ids[:, None, None] * frequencies
        return cls(angles.cos() * amplitude, angles.sin() * amplitude, config.rotary_layout == "interleaved")

    def rotate_heads(self, x: Tensor) -> Tensor:
        """Rotate `x`, of shape [token_count, head_count, head_dim]."""
        rotary_dim = 2 * self.cos.shape[2]
        x_rotated, x_passthrough = x.split([rotary_dim, x.shape[-1] - rotary_dim], -1)
        pair_shape, pair_dim = ((-1, 2), -1) if self.interleaved else ((2, -1), -2)
        x1, x2 = x_rotated.unflatten(-1, pair_shape).unbind(pair_dim)
        pairs = torch.stack([x1 * self.cos - x2 * self.sin, x2 * self.cos + x1 * self.sin], pair_dim)
        x_rotated = pairs.flatten(-2).to(x.dtype)
        return torch.cat([x_rotated, x_passthrough], -1) if x_passthrough.numel() else x_rotated


def build_rotary_embeddings(position_ids: Tensor, config: DecoderConfig) -> dict[RotaryType, RotaryEmbedding]:
    """Return the embedding of each rotary type that the layers of `config` use."""
    rotary_types = dict.fromkeys(map(config.get_rotary_type, range(config.layers)))
    return {name: RotaryEmbedding.from_positions(position_ids, config, name) for name in rotary_types if name != "none"}


def _scale_frequencies(frequencies: Tensor, config: DecoderConfig) -> Tensor:
    """Extend the context: divide low frequencies by `rotary_factor`, keep high ones, and interpolate in between."""
    low_threshold, high_threshold = config.rotary_thresholds
    rotations_per_frequency = config.rotary_original_context / (2 * math.pi)
    match config.rotary_scaling:
        case "none":
            return frequencies
        case "linear":
            return frequencies / config.rotary_factor
        case "llama3":  # linear in the frequency
            scaled_fraction = 1 - _compute_ramp(frequencies * rotations_per_frequency, low_threshold, high_threshold)
        case "yarn":  # linear in the pair's index (Peng et al., 2023)
            start, end = (
                len(frequencies) * math.log(rotations_per_frequency / threshold, config.rotary_base)
                for threshold in (high_threshold, low_threshold)
            )
            pair_indices = torch.arange(len(frequencies), device=frequencies.device)
            start, end = max(math.floor(start), 0), min(math.ceil(end), config.rotary_width - 1)
            scaled_fraction = _compute_ramp(pair_indices, start, end)
    return torch.lerp(frequencies, frequencies / config.rotary_factor, scaled_fraction)


def _compute_ramp(x: Tensor, start: float, end: float) -> Tensor:
    """Return 0 up to `start`, 1 from `end`, and a linear function of `x` in between."""
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)
