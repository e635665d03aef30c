"""The variable-length FlashAttention backend, and its compiled variant."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.architecture.config import Activation
from finetune.backends.sdpa.backend import SDPABackend
from finetune.backends.sdpa.lm_loss import GPU_ALIGNMENT, MAX_GPU_CHUNK_SIZE
from finetune.backends.varlen.attention import VarlenAttention, supports_flash_attention
from finetune.backends.varlen.block_graphs import BlockGraphRunner
from finetune.backends.varlen.metadata import VarlenMetadata, build_varlen_metadata
from finetune.model.attention import AttentionSpec
from finetune.model.backend import Backend
from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.model.costs import get_max_saved_logit_bytes
from finetune.model.embedding import TokenEmbedding
from finetune.model.rotary import RotaryEmbedding


class VarlenBackend(SDPABackend):
    """Falls back to SDPA where the kernel is unavailable, and after a KV cache."""

    graph_runner: BlockGraphRunner | None = None

    def compute_attention(self, qkv: Tensor, spec: AttentionSpec, batch: PackedBatch, dropout_p: float) -> Tensor:
        if batch.layout.past_length or not supports_flash_attention(qkv.device, qkv.dtype, qkv.shape[2], dropout_p):
            return super().compute_attention(qkv, spec, batch, dropout_p)
        memo_key = VarlenMetadata, spec.pattern
        if memo_key not in batch.attention_metadata:
            examples = batch.layout.examples
            batch.attention_metadata[memo_key] = build_varlen_metadata(spec.pattern, examples, batch.device)
        metadata_list = batch.attention_metadata[memo_key]
        return VarlenAttention.apply(*spec.unpack_qkv(qkv, batch), metadata_list, spec.scale, dropout_p)

    def run_blocks(
        self, forward: Callable[..., Tensor], embeddings: Tensor, batch: PackedBatch, output_indices: Tensor | None
    ) -> Tensor:
        runner = self.graph_runner
        if runner is None or not runner.decoder.training or len(embeddings) > runner.max_tokens:
            return forward(embeddings, batch, output_indices)
        hidden_states = runner.run_blocks(embeddings, batch)
        return hidden_states if output_indices is None else hidden_states[output_indices]


class CompiledVarlenBackend(VarlenBackend):
    """Compiles the operations around attention in training. The token count is their only dynamic size."""

    def __init__(self, dtype: torch.dtype, is_training: Callable[[], bool], compiler: Any = "inductor") -> None:
        super().__init__(dtype)
        self.is_training, self.reference_backend = is_training, Backend()
        self.compile_function = cache(partial(torch.compile, backend=compiler))

    def _call_operation(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self.is_training():  # avoids a second compilation for evaluation
            return function(*args)
        for arg in args:
            for value in vars(arg).values() if isinstance(arg, RotaryEmbedding | NextTokenTargets) else [arg]:
                if isinstance(value, Tensor):
                    torch._dynamo.maybe_mark_dynamic(value, 0)
        return self.compile_function(function)(*args)

    def add_residual(self, residual: Tensor | None, update: Tensor, dropout_p: float) -> Tensor:
        return self._call_operation(Backend.add_residual, self.reference_backend, residual, update, dropout_p)

    def add_and_normalize(
        self,
        residual: Tensor | None,
        update: Tensor | None,
        dropout_p: float,
        norm: nn.Module,
        keep_fp32: bool = False,
    ) -> tuple[Tensor, Tensor]:
        dtype = torch.float32 if keep_fp32 else self.dtype
        if not self.is_training():
            return super().add_and_normalize(residual, update, dropout_p, norm)
        return self._call_operation(
            _add_normalize_and_cast, self.reference_backend, residual, update, dropout_p, norm, dtype
        )

    def compute_mlp_activations(
        self, x: Tensor, up: nn.Module, gate: nn.Module | None, activation: Activation
    ) -> Tensor:
        return self._call_operation(Backend.compute_mlp_activations, self.reference_backend, x, up, gate, activation)

    def apply_norm(self, norm: nn.Module, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._call_operation(Backend.apply_norm, self.reference_backend, norm, x, dtype)

    def apply_rotary(self, qkv: Tensor, rotary: RotaryEmbedding, spec: AttentionSpec) -> Tensor:
        layer_independent_spec = AttentionSpec(spec.head_count, spec.kv_head_count, spec.scale)
        return self._call_operation(Backend.apply_rotary, self.reference_backend, qkv, rotary, layer_independent_spec)

    def compute_lm_loss(
        self, hidden_states: Tensor, embedding: TokenEmbedding, targets: NextTokenTargets, include_control: bool = True
    ) -> Tensor:
        # The compiled loss materializes all logits, so it is used only where they are one saved chunk.
        vocab_size, max_bytes = len(embedding.weight), get_max_saved_logit_bytes(hidden_states.device.type)
        logit_bytes = len(targets.target_ids) * vocab_size * self.dtype.itemsize
        is_one_chunk = vocab_size <= MAX_GPU_CHUNK_SIZE and logit_bytes <= max_bytes
        if not (is_one_chunk and self.is_training() and torch.is_grad_enabled()):
            return super().compute_lm_loss(hidden_states, embedding, targets, include_control)
        return self._call_operation(_compute_aligned_lm_loss, hidden_states, embedding, targets, include_control)


def _add_normalize_and_cast(
    backend: Backend, residual: Tensor, update: Tensor, dropout_p: float, norm: nn.Module, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    x, normalized = backend.add_and_normalize(residual, update, dropout_p, norm)
    return x, normalized.to(dtype)


def _compute_aligned_lm_loss(
    hidden_states: Tensor, embedding: TokenEmbedding, targets: NextTokenTargets, include_control: bool
) -> Tensor:
    """The reference formula on centered embeddings, padded to an aligned size with tokens of probability 0."""
    weight: Tensor = embedding.weight
    mean_embedding = embedding.mean_embedding
    if mean_embedding is None:
        mean_embedding = weight.detach().mean(0)
        weight = weight - mean_embedding
    if include_control:
        weight = torch.cat([weight, embedding.control - mean_embedding])
    bias, pad_length = embedding.concatenate_biases(), -len(weight) % GPU_ALIGNMENT
    bias = hidden_states.new_zeros(len(weight)) if bias is None else bias[: len(weight)]
    logits = F.linear(hidden_states.index_select(0, targets.source_indices), F.pad(weight, (0, 0, 0, pad_length)))
    logits = logits.float() + F.pad(bias, (0, pad_length), value=-torch.inf)
    return (targets.weights * F.cross_entropy(logits, targets.target_ids, reduction="none")).sum()
