"""The next-token loss on CUDA, fused with the output projection.

Logits exist for one chunk of predictions at a time, and are converted to gradients during the forward pass. The
backward pass only scales those, so memory does not grow with tokens × vocabulary.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from finetune.backends.cuda.functions import Gradients, matmul_to_fp32
from finetune.backends.cuda.kernels.cross_entropy import VOCAB_ALIGNMENT, run_cross_entropy, subtract_row
from finetune.backends.cuda.kernels.reductions import scatter_add_rows, sort_ids, sum_rows
from finetune.backends.cuda.parameter_store import ParameterStore
from finetune.model.batch import NextTokenTargets
from finetune.model.embedding import TokenEmbedding

MAX_CHUNK_LOGITS = 2**28
MEAN_SAMPLE_SIZE = 512  # rows; any vector near the mean embedding removes the logits' offset
MAX_GRAD_LOGIT = 2.0**14  # the logits' gradients are normalized to this, so that small ones do not underflow in fp16


def _build_output_matrix(embedding: TokenEmbedding, dtype: torch.dtype) -> Tensor:
    """Return the text and control embeddings in `dtype`, padded with zero rows to an aligned size.

    They are centered first: logits share an offset of order 100, at which bf16 is too imprecise.
    """
    weight, control, mean_embedding = embedding.weight, embedding.control, embedding.mean_embedding
    vocab_size, total_vocab_size = len(weight), len(weight) + len(control)
    matrix = weight.new_empty(total_vocab_size + -total_vocab_size % VOCAB_ALIGNMENT, weight.shape[1], dtype=dtype)
    if mean_embedding is None:
        mean_embedding = weight[:: max(1, vocab_size // MEAN_SAMPLE_SIZE)].mean(0)
        subtract_row(weight, mean_embedding, matrix[:vocab_size])
    else:
        matrix[:vocab_size] = weight
    matrix[vocab_size:] = F.pad(control - mean_embedding, (0, 0, 0, len(matrix) - total_vocab_size))
    return matrix


def _write_scaled(x: Tensor, scale: Tensor, out: Tensor, accumulate: bool) -> None:
    if accumulate:
        out.addcmul_(x, scale)
    else:
        torch.mul(x, scale, out=out)


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        embedding: TokenEmbedding,
        targets: NextTokenTargets,
        include_control: bool,
        needs_gradients: bool,
        store: ParameterStore,
        *parameters: Tensor | None,  # the embedding's weight, control, bias and control_bias
    ) -> Tensor:
        matrix, bias = _build_output_matrix(embedding, store.dtype), embedding.concatenate_biases()
        if bias is not None:
            bias = F.pad(bias, (0, len(matrix) - len(bias)))
        text_vocab_size = len(embedding.weight)
        vocab_size = text_vocab_size + len(embedding.control) * include_control
        x = hidden_states.index_select(0, targets.source_indices).to(store.dtype)

        grad_weights = grad_x = grad_matrix = grad_bias = None
        # Rows that no parameter needs are skipped: LoRA trains the control embeddings alone.
        first_trainable_row = (
            0 if embedding.weight.requires_grad else text_vocab_size // VOCAB_ALIGNMENT * VOCAB_ALIGNMENT
        )
        if needs_gradients:
            ctx.grad_normalizer = (targets.weights.max() / MAX_GRAD_LOGIT).clamp(min=torch.finfo(torch.float32).tiny)
            grad_weights = targets.weights / ctx.grad_normalizer
            grad_x = torch.empty_like(x, dtype=torch.float32)
            if embedding.control.requires_grad:
                grad_matrix = torch.empty_like(matrix[first_trainable_row:], dtype=torch.float32)
                grad_bias = None if bias is None else torch.empty_like(bias[first_trainable_row:])

        chunk_losses, chunk_size = [], max(1, MAX_CHUNK_LOGITS // len(matrix))
        for start in range(0, len(x), chunk_size):
            rows = slice(start, start + chunk_size)
            logits = x[rows] @ matrix.T
            chunk_weights = None if grad_weights is None else grad_weights[rows]
            chunk_losses.append(run_cross_entropy(logits, bias, targets.target_ids[rows], chunk_weights, vocab_size))
            grad_logits = logits[:, first_trainable_row:]
            if grad_x is not None:
                matmul_to_fp32(logits, matrix, grad_x[rows], accumulate=False)
            if grad_matrix is not None:
                matmul_to_fp32(grad_logits.T, x[rows], grad_matrix, accumulate=start > 0)
            if grad_bias is not None:
                sum_rows(grad_logits, grad_bias, accumulate=start > 0)
            del logits, grad_logits  # before the next chunk is allocated

        ctx.store, ctx.parameters, ctx.token_count = store, parameters, len(hidden_states)
        ctx.control_start = text_vocab_size - first_trainable_row
        ctx.save_for_backward(targets.source_indices, grad_x, grad_matrix, grad_bias)
        return (torch.cat(chunk_losses) * targets.weights).sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Gradients:
        source_indices, grad_x, grad_matrix, grad_bias = ctx.saved_tensors
        scale = grad_outputs[0] * ctx.grad_normalizer
        weight, control, bias, control_bias = ctx.parameters
        text_rows, control_rows = slice(ctx.control_start), slice(ctx.control_start, ctx.control_start + len(control))
        gradient_sources = [
            (weight, grad_matrix, text_rows),
            (control, grad_matrix, control_rows),
            (bias, grad_bias, text_rows),
            (control_bias, grad_bias, control_rows),
        ]
        parameter_grads = [
            None if grad is None else ctx.store.write_gradient(parameter, _write_scaled, grad[rows], scale)
            for parameter, grad, rows in gradient_sources
        ]
        grad_hidden_states = grad_x.new_empty(ctx.token_count, grad_x.shape[1])
        scatter_add_rows(grad_x * scale, *sort_ids(source_indices), grad_hidden_states, accumulate=False)
        return grad_hidden_states, None, None, None, None, None, *parameter_grads
