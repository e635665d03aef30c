"""The CPU backend: pooled dropout masks, custom attention, and cached weights during a training step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from finetune.architecture.config import Activation
from finetune.backends.cpu.attention import ChunkedAttention
from finetune.backends.cpu.dropout import sample_keep_mask
from finetune.backends.cpu.linear import CachedLinear, CachedWeight, OneDNNLinear
from finetune.backends.cpu.mlp import GatedActivation
from finetune.backends.sdpa.backend import SDPABackend
from finetune.backends.sdpa.chunks import QueryChunk
from finetune.backends.sdpa.lm_loss import OutputWeight
from finetune.model.backend import ACTIVATIONS
from finetune.model.embedding import TokenEmbedding
from finetune.model.quantization import QuantizedLinear


@dataclass(frozen=True)
class WeightCache:
    linear_weights: dict[nn.Module, CachedWeight]
    output_weight: OutputWeight | None  # None if the step has no LM loss


class CPUBackend(SDPABackend):
    weight_cache: WeightCache | None = None  # set by `CPUStepRunner` while it computes gradients
    densified_weight: Tensor | None = None  # set by `enable_sparse_gradient`

    def enable_sparse_gradient(self, weight: Tensor) -> None:
        """Add the input embedding's gradient sparsely to that of a tied LM loss. `weight.grad` is still dense."""
        if weight.requires_grad and weight is not self.densified_weight:
            weight.register_post_accumulate_grad_hook(_densify_gradient)
            self.densified_weight = weight

    def __getstate__(self) -> dict[str, Any]:
        """Omit `densified_weight`, since a copy of it has no hook."""
        return {name: value for name, value in vars(self).items() if name != "densified_weight"}

    def apply_dropout(self, x: Tensor, dropout_p: float) -> Tensor:
        return (x * sample_keep_mask(x, dropout_p)).mul_(1 / (1 - dropout_p)) if dropout_p else x

    def embed_tokens(self, embedding: TokenEmbedding, input_ids: Tensor) -> Tensor:
        # A sparse gradient is added to an existing dense `.grad` without allocating a matrix of mostly zeros.
        # Outside `CPUStepRunner`, the caller may reset `.grad` to None before the backward pass.
        has_dense_grad = self.weight_cache is not None and embedding.weight.grad is not None
        return embedding(input_ids, sparse_grad=has_dense_grad or embedding.weight is self.densified_weight)

    def matmul(self, layer: nn.Linear, x: Tensor, bias: Tensor | None) -> Tensor:
        cached_weight = self.weight_cache.linear_weights.get(layer) if self.weight_cache else None
        if cached_weight is not None:
            return CachedLinear.apply(x.to(self.dtype), layer.weight, bias, cached_weight)
        is_fp32 = self.dtype == x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if is_fp32 and torch.is_grad_enabled() and not isinstance(layer, QuantizedLinear):
            return OneDNNLinear.apply(x, layer.weight, bias)
        return super().matmul(layer, x, bias)

    def compute_mlp_activations(
        self, x: Tensor, up: nn.Module, gate: nn.Module | None, activation: Activation
    ) -> Tensor:
        if gate is None or not torch.is_grad_enabled():
            return super().compute_mlp_activations(x, up, gate, activation)
        return GatedActivation.apply(self.apply_linear(gate, x), self.apply_linear(up, x), ACTIVATIONS[activation])

    def get_output_weight(self, embedding: TokenEmbedding) -> OutputWeight:
        if self.weight_cache and self.weight_cache.output_weight:
            return self.weight_cache.output_weight
        return super().get_output_weight(embedding)

    def compute_dense_attention(
        self, q: Tensor, k: Tensor, v: Tensor, chunks: Sequence[QueryChunk], scale: float, dropout_p: float
    ) -> Tensor:
        if self.should_use_sdpa(q, dropout_p):
            return super().compute_dense_attention(q, k, v, chunks, scale, dropout_p)
        return ChunkedAttention.apply(q, k, v, chunks, scale, dropout_p)


def _densify_gradient(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:  # the backward pass did not include the LM loss
        weight.grad = weight.grad.to_dense()
