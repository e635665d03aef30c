"""Dense attention with a custom backward pass, for the cases that SDPA handles slowly on a CPU.

q, k, v and the output have shape [head_count, token_count, head_dim].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.backends.cpu.dropout import sample_keep_mask
from finetune.backends.sdpa.chunks import QueryChunk

MAX_SAVED_KEYS = 1024  # probabilities over more keys are recomputed, so that memory is linear in the sequence length


def _compute_probabilities(q: Tensor, k: Tensor, chunk: QueryChunk, scale: float) -> Tensor:
    scores = torch.baddbmm(chunk.mask.to(q.dtype), q[:, chunk.queries], k[:, chunk.keys].mT, alpha=scale)
    return scores.softmax(-1)


class ChunkedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, chunks: Sequence[QueryChunk], scale: float, dropout_p: float
    ) -> Tensor:
        output, chunk_tensors = torch.empty_like(q), []
        for chunk in chunks:
            probabilities = _compute_probabilities(q, k, chunk, scale)
            keep_mask = sample_keep_mask(probabilities, dropout_p) if dropout_p else None
            masked_probabilities = probabilities if keep_mask is None else probabilities * keep_mask
            output[:, chunk.queries] = masked_probabilities @ v[:, chunk.keys]
            should_save = any(ctx.needs_input_grad) and probabilities.shape[2] <= MAX_SAVED_KEYS
            chunk_tensors += [probabilities if should_save else None, keep_mask]
        ctx.chunks, ctx.scale, ctx.dropout_p = chunks, scale, dropout_p
        ctx.save_for_backward(q, k, v, *chunk_tensors)
        return output.mul_(1 / (1 - dropout_p)) if dropout_p else output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *chunk_tensors = ctx.saved_tensors
        grad_output = grad_outputs[0] * (1 / (1 - ctx.dropout_p))
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for chunk, probabilities, keep_mask in zip(ctx.chunks, chunk_tensors[::2], chunk_tensors[1::2], strict=True):
            if probabilities is None:
                probabilities = _compute_probabilities(q, k, chunk, ctx.scale)
            grad_chunk = grad_output[:, chunk.queries].contiguous()
            masked_probabilities = probabilities if keep_mask is None else probabilities * keep_mask
            grad_v[:, chunk.keys].add_(masked_probabilities.mT @ grad_chunk)
            grad_probabilities = grad_chunk @ v[:, chunk.keys].mT
            if keep_mask is not None:
                grad_probabilities *= keep_mask
            grad_scores = torch.ops.aten._softmax_backward_data(grad_probabilities, probabilities, -1, q.dtype)
            grad_q[:, chunk.queries] = grad_scores @ k[:, chunk.keys]
            grad_k[:, chunk.keys].add_(grad_scores.mT @ q[:, chunk.queries], alpha=ctx.scale)
        return grad_q.mul_(ctx.scale), grad_k, grad_v, None, None, None
