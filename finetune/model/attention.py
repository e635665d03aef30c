"""Masked self-attention over a packed batch: the reference that every backend must equal."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from finetune.architecture.patterns import AttentionPattern
from finetune.model.batch import PackedBatch


@dataclass(frozen=True)
class AttentionSpec:
    """The constants of one attention layer."""

    head_count: int
    kv_head_count: int
    scale: float
    pattern: AttentionPattern = ()
    layer_index: int = 0

    def split_qkv(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split [token_count, head_count + 2 * kv_head_count, head_dim] into views of queries, keys and values."""
        q, k, v = qkv.split([self.head_count, self.kv_head_count, self.kv_head_count], 1)
        return q, k, v

    def unpack_qkv(self, qkv: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Split `qkv`, pass keys and values through the KV cache, and repeat grouped heads to `head_count`."""
        q, k, v = self.split_qkv(qkv)
        if batch.kv_cache:
            k, v = batch.kv_cache.update(self.layer_index, k, v)
        group_size = self.head_count // self.kv_head_count
        if group_size > 1:
            k, v = k.repeat_interleave(group_size, 1), v.repeat_interleave(group_size, 1)
        return q, k, v


def build_pattern_mask(pattern: AttentionPattern, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Return the boolean [queries, keys] mask of a sparse `pattern`, without the causal mask."""
    masks = [component.mask_mod(query_positions[:, None], key_positions) for component in pattern]
    return torch.stack(masks).any(0)


def compute_reference_attention(qkv: Tensor, spec: AttentionSpec, batch: PackedBatch, dropout_p: float) -> Tensor:
    """Return softmax(QKᵀ · scale)V, of shape [token_count, head_count, head_dim], from all pairs of tokens."""
    q, k, v = spec.unpack_qkv(qkv, batch)
    past_length = batch.layout.past_length
    mask = F.pad(batch.build_attention_mask(), (past_length, 0), value=True)
    if spec.pattern:
        key_positions = torch.cat([torch.arange(past_length, device=batch.device), batch.position_ids])
        mask &= build_pattern_mask(spec.pattern, batch.position_ids, key_positions)
    scores = torch.einsum("qhd,khd->hqk", q, k) * spec.scale
    probabilities = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", F.dropout(probabilities, dropout_p), v)
