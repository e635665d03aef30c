"""Attention over query chunks or block-sparse tiles, and a chunked LM loss.

Unless stated otherwise, q, k, v and outputs have shape [token_count, head_count, head_dim].
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.architecture.patterns import is_dense
from finetune.backends.sdpa.block_sparse import BlockSparseLayout, get_block_sparse_layout
from finetune.backends.sdpa.chunks import QueryChunk, get_query_chunks
from finetune.backends.sdpa.lm_loss import OutputWeight, compute_chunked_lm_loss
from finetune.model.attention import AttentionSpec, build_pattern_mask
from finetune.model.backend import Backend
from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.model.embedding import TokenEmbedding


class SDPABackend(Backend):
    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype  # of the matmuls

    def compute_attention(self, qkv: Tensor, spec: AttentionSpec, batch: PackedBatch, dropout_p: float) -> Tensor:
        q, k, v = spec.unpack_qkv(qkv, batch)
        if batch.layout.past_length:
            return self._compute_cached_attention(q, k, v, spec, batch)
        if is_dense(spec.pattern, batch.layout.max_seq_len):
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
            return self.compute_dense_attention(q, k, v, get_query_chunks(batch), spec.scale, dropout_p).transpose(0, 1)

        layouts = [get_block_sparse_layout(batch, component) for component in spec.pattern]
        if len(layouts) == 1:
            return self._compute_sparse_attention(q, k, v, layouts[0], spec.scale, dropout_p)[0]
        # One softmax over both components: each output is weighted by its fraction of the total exp(logsumexp).
        (local_output, local_logsumexp), (strided_output, strided_logsumexp) = (
            self._compute_sparse_attention(q, k, v, layout, spec.scale, dropout_p, return_logsumexp=True)
            for layout in layouts
        )
        strided_weight = (strided_logsumexp - local_logsumexp).sigmoid()
        return torch.lerp(local_output, strided_output, strided_weight.to(local_output.dtype))

    def compute_lm_loss(
        self, hidden_states: Tensor, embedding: TokenEmbedding, targets: NextTokenTargets, include_control: bool = True
    ) -> Tensor:
        output_weight = self.get_output_weight(embedding)
        return compute_chunked_lm_loss(hidden_states, embedding, output_weight, targets, include_control)

    def get_output_weight(self, embedding: TokenEmbedding) -> OutputWeight:
        return OutputWeight(embedding.weight, self.dtype)

    def should_use_sdpa(self, q: Tensor, dropout_p: float) -> bool:
        """Only CUDA's fused kernel has dropout. The CPU's is faster than plain matmuls in fp32, and slower in bf16."""
        return q.is_cuda or (dropout_p == 0 and not (q.is_cpu and q.dtype == torch.bfloat16))

    def compute_dense_attention(
        self, q: Tensor, k: Tensor, v: Tensor, chunks: Sequence[QueryChunk], scale: float, dropout_p: float
    ) -> Tensor:
        """q, k, v and the output have shape [head_count, token_count, head_dim]."""
        if all(chunk.keys == chunk.queries for chunk in chunks):  # split, as a slice's gradient is the full size
            sizes = [len(chunk.mask) for chunk in chunks]
            inputs = list(zip(q.split(sizes, 1), k.split(sizes, 1), v.split(sizes, 1), strict=True))
        else:
            inputs = [(q[:, chunk.queries], k[:, chunk.keys], v[:, chunk.keys]) for chunk in chunks]
        outputs = [
            self._compute_masked_attention(q[None], k[None], v[None], chunk.mask, scale, dropout_p)[0]
            for (q, k, v), chunk in zip(inputs, chunks, strict=True)
        ]
        return torch.cat(outputs, 2)[0]

    def _compute_cached_attention(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, batch: PackedBatch
    ) -> Tensor:
        """`k` and `v` start with the cached tokens."""
        past_length, chunks, outputs = batch.layout.past_length, get_query_chunks(batch), []
        for chunk in chunks:
            mask = F.pad(chunk.mask, (past_length, 0))
            if not is_dense(spec.pattern, batch.layout.max_seq_len):
                key_positions = torch.cat([torch.arange(past_length, device=q.device), batch.position_ids[chunk.keys]])
                pattern_mask = build_pattern_mask(spec.pattern, batch.position_ids[chunk.queries], key_positions)
                mask = mask.masked_fill(~pattern_mask, -torch.inf)
            chunk_k, chunk_v = k, v
            if len(chunks) > 1:
                chunk_k, chunk_v = (torch.cat([x[:past_length], x[past_length:][chunk.keys]]) for x in (k, v))
            chunk_q, chunk_k, chunk_v = (x.transpose(0, 1)[None] for x in (q[chunk.queries], chunk_k, chunk_v))
            output = self._compute_masked_attention(chunk_q, chunk_k, chunk_v, mask, spec.scale, 0.0)[0]
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def _compute_sparse_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: BlockSparseLayout,
        scale: float,
        dropout_p: float,
        return_logsumexp: bool = False,
    ) -> list[Tensor]:
        def gather_stacks(x: Tensor, token_indices: Tensor, mask_dim: int) -> list[Tensor]:
            stacks = x.index_select(0, token_indices).split([len(mask) * mask.shape[mask_dim] for mask in layout.masks])
            pairs = zip(stacks, layout.masks, strict=True)
            return [stack.unflatten(0, (len(mask), -1)).transpose(1, 2) for stack, mask in pairs]

        q_stacks = gather_stacks(q, layout.query_indices, 2)
        k_stacks, v_stacks = gather_stacks(k, layout.key_indices, 3), gather_stacks(v, layout.key_indices, 3)
        stack_results = [
            self._compute_masked_attention(q, k, v, mask, scale, dropout_p, return_logsumexp)
            for q, k, v, mask in zip(q_stacks, k_stacks, v_stacks, layout.masks, strict=True)
        ]
        return [
            torch.cat([stack.transpose(1, 2).flatten(0, 1) for stack in stacks]).index_select(0, layout.inverse_indices)
            for stacks in zip(*stack_results, strict=True)
        ]

    def _compute_masked_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor,
        scale: float,
        dropout_p: float,
        return_logsumexp: bool = False,
    ) -> list[Tensor]:
        """Return the output, [tile_count, head_count, query_count, head_dim], and optionally its logsumexp."""
        if q.dtype == torch.float16:  # a finite mask value must stay finite
            mask = mask.clamp(min=torch.finfo(q.dtype).min / 2)
        mask = mask.to(q.dtype)
        if not return_logsumexp and self.should_use_sdpa(q, dropout_p):
            # cuDNN is excluded because it builds a new plan for each sequence length.
            with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if q.is_cuda else nullcontext():
                return [F.scaled_dot_product_attention(q, k, v, mask, dropout_p, scale=scale)]
        scores = torch.add(mask, q @ k.mT, alpha=scale)
        output = self.apply_dropout(scores.softmax(-1), dropout_p) @ v
        return [output, scores.float().logsumexp(-1, keepdim=True)] if return_logsumexp else [output]
