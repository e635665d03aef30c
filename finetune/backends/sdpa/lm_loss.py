"""The next-token loss, computed over chunks of the vocabulary.

Each chunk has its own softmax, which is all that the backward pass saves: one value per logit, in the matmul dtype.
The chunks beyond a fixed number of bytes are recomputed instead, so memory does not grow with tokens × vocabulary.
With a frozen output embedding, the forward pass computes the hidden states' gradient, and saves no text token's logit.
"""

from typing import Any

import torch
from torch import Tensor

from finetune.backends.matmul import accumulate_matmul, matmul_transposed
from finetune.model.batch import NextTokenTargets
from finetune.model.costs import get_max_saved_logit_bytes
from finetune.model.embedding import TokenEmbedding

CPU_CHUNK_SIZE = 2880  # a chunk's logits stay in the CPU cache; a power of two would cause conflict misses
GPU_ALIGNMENT = 64  # the fastest GPU matmuls need aligned sizes, and GPT-2 has 50,257 tokens
MAX_GPU_CHUNK_SIZE = 2**16  # GPT-2's vocabulary is one chunk


class OutputWeight:
    """The output embedding in the matmul dtype. With `accumulate_in_place`, gradients go directly to `weight.grad`.

    Logits share an offset of order 100, at which bf16 is too imprecise. Subtracting the mean row before the
    cast removes the offset, and changes neither the softmax nor its gradients.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype, accumulate_in_place: bool = False) -> None:
        self.weight, self.accumulate_in_place = weight, accumulate_in_place
        self.compute_weight = weight.detach() if dtype == weight.dtype else torch.empty_like(weight, dtype=dtype)
        self.mean_embedding: Tensor | None = None
        vocab_size = len(weight)
        aligned_size = vocab_size // GPU_ALIGNMENT * GPU_ALIGNMENT or vocab_size
        chunk_size = CPU_CHUNK_SIZE if weight.is_cpu else min(aligned_size, MAX_GPU_CHUNK_SIZE)
        self.chunks = [slice(start, min(start + chunk_size, vocab_size)) for start in range(0, vocab_size, chunk_size)]
        self.refresh_compute_weight()

    @torch.no_grad()
    def refresh_compute_weight(self) -> None:
        if self.compute_weight.dtype != self.weight.dtype:
            self.mean_embedding = self.weight.mean(0)
            for token_ids in self.chunks:
                self.compute_weight[token_ids] = self.weight[token_ids] - self.mean_embedding

    def get_chunks(self, control: Tensor | None) -> list[tuple[slice, Tensor]]:
        """Return each chunk's token ids and embeddings. The `control` embeddings are the last chunk."""
        chunks = [(token_ids, self.compute_weight[token_ids]) for token_ids in self.chunks]
        vocab_size = len(self.compute_weight)
        if control is not None:
            chunks.append((slice(vocab_size, vocab_size + len(control)), control.to(self.compute_weight.dtype)))
        return chunks


def compute_chunked_lm_loss(
    hidden_states: Tensor,
    embedding: TokenEmbedding,
    output_weight: OutputWeight,
    targets: NextTokenTargets,
    include_control: bool,
) -> Tensor:
    """Implement `Backend.compute_lm_loss`."""
    mean_embeddings = [mean for mean in (embedding.mean_embedding, output_weight.mean_embedding) if mean is not None]
    control = embedding.control - sum(mean_embeddings) if include_control else None
    source_states = hidden_states.index_select(0, targets.source_indices)
    with torch.autocast(hidden_states.device.type, enabled=False):
        differentiable_inputs = source_states, embedding.weight, control, embedding.concatenate_biases()
        max_saved_bytes = get_max_saved_logit_bytes(hidden_states.device.type) if torch.is_grad_enabled() else None
        losses = _ChunkedCrossEntropy.apply(*differentiable_inputs, targets.target_ids, output_weight, max_saved_bytes)
        return targets.weights @ losses


def _locate_targets(target_ids: Tensor, token_ids: slice) -> tuple[Tensor, Tensor]:
    """Return whether each target is in the chunk `token_ids`, and its column there. Both are [prediction_count, 1]."""
    columns = target_ids[:, None] - token_ids.start
    clamped_columns = columns.clamp(0, token_ids.stop - token_ids.start - 1)
    return clamped_columns == columns, clamped_columns


def _compute_chunk_logits(x: Tensor, chunk_weight: Tensor, bias: Tensor | None, token_ids: slice) -> Tensor:
    return matmul_transposed(x, chunk_weight, None if bias is None else bias[token_ids].to(x.dtype))


class _ExpectedEmbedding:
    """The probability-weighted mean of the text tokens' embeddings, accumulated over chunks with an online softmax.

    The loss's gradient with respect to a hidden state is this mean, minus the target token's embedding.
    """

    def __init__(self, hidden_states: Tensor) -> None:
        self.mean = torch.zeros_like(hidden_states)
        self.logsumexp = hidden_states.new_full((len(hidden_states),), -torch.inf)

    def add_chunk(self, softmax: Tensor, chunk_logsumexp: Tensor, chunk_weight: Tensor) -> None:
        self.logsumexp = torch.logaddexp(self.logsumexp, chunk_logsumexp)
        chunk_probability = (chunk_logsumexp - self.logsumexp).exp()
        self.mean.lerp_(matmul_transposed(softmax, chunk_weight.T).to(self.mean.dtype), chunk_probability[:, None])

    def compute_gradient(self, text_probability: Tensor, weight: Tensor, target_ids: Tensor) -> Tensor:
        """Return the text tokens' term of the gradient. `text_probability` is 1 minus that of the control tokens."""
        is_text_target, row_indices = _locate_targets(target_ids, slice(0, len(weight)))
        return self.mean.mul_(text_probability[:, None]).sub_(weight[row_indices[:, 0]] * is_text_target)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor,
        control: Tensor | None,
        bias: Tensor | None,
        target_ids: Tensor,
        output_weight: OutputWeight,
        max_saved_bytes: int | None,  # None if there is no backward pass
    ) -> Tensor:
        x = hidden_states.to(output_weight.compute_weight.dtype)
        target_logits = hidden_states.new_zeros(len(hidden_states), 1)
        needs_grad_states, needs_grad_weight, _, needs_grad_bias, *_ = ctx.needs_input_grad
        is_fused = max_saved_bytes is not None and needs_grad_states and not (needs_grad_weight or needs_grad_bias)
        expected_embedding = _ExpectedEmbedding(hidden_states) if is_fused else None
        chunk_logsumexps, softmaxes = [], []
        for token_ids, chunk_weight in output_weight.get_chunks(control):
            logits = _compute_chunk_logits(x, chunk_weight, bias, token_ids)
            is_in_chunk, columns = _locate_targets(target_ids, token_ids)
            target_logits += logits.gather(1, columns) * is_in_chunk
            softmax = logits.softmax(1)
            # logsumexp = logit − log(probability), at the largest logit, whose probability cannot underflow.
            max_probabilities = softmax.amax(1).to(hidden_states.dtype)
            chunk_logsumexps.append(logits.amax(1).to(hidden_states.dtype) - max_probabilities.log())
            if expected_embedding and token_ids.start < len(weight):
                expected_embedding.add_chunk(softmax, chunk_logsumexps[-1], chunk_weight)
            is_saved = not is_fused and len(x) * token_ids.stop * x.itemsize <= (max_saved_bytes or 0)
            softmaxes.append(softmax if is_saved else None)
        logsumexps = torch.stack(chunk_logsumexps)  # [chunk_count, prediction_count]
        chunk_probabilities, text_grad_states = logsumexps.softmax(0), None
        if expected_embedding:
            text_probability = chunk_probabilities[: len(output_weight.chunks)].sum(0)
            text_grad_states = expected_embedding.compute_gradient(
                text_probability, output_weight.compute_weight, target_ids
            )
        ctx.output_weight = output_weight
        inputs = hidden_states, weight, control, bias, target_ids
        ctx.save_for_backward(*inputs, text_grad_states, chunk_probabilities, *softmaxes)
        return logsumexps.logsumexp(0) - target_logits[:, 0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        hidden_states, weight, control, bias, target_ids, *intermediates = ctx.saved_tensors
        text_grad_states, chunk_probabilities, *softmaxes = intermediates
        output_weight: OutputWeight = ctx.output_weight
        inputs = hidden_states, None if output_weight.accumulate_in_place else weight, control, bias
        grads = [
            torch.zeros_like(x) if x is not None and needs_grad else None
            for x, needs_grad in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        grad_states, grad_weight, grad_control, grad_bias = grads
        if output_weight.accumulate_in_place:
            grad_weight = weight.grad

        grad_losses, dtype = grad_outputs[0][:, None], output_weight.compute_weight.dtype
        x, scaled_states = hidden_states.to(dtype), (hidden_states * grad_losses).to(dtype)
        chunks = list(zip(output_weight.get_chunks(control), chunk_probabilities, softmaxes, strict=True))
        if grad_states is not None and text_grad_states is not None:  # only the control tokens' chunk remains
            grad_states += text_grad_states
            chunks = chunks[len(output_weight.chunks) :]
        for (token_ids, chunk_weight), chunk_probability, softmax in chunks:
            if softmax is None:
                softmax = _compute_chunk_logits(x, chunk_weight, bias, token_ids).softmax(1)
            grad_logits = softmax * chunk_probability[:, None].to(dtype)  # the full softmax, minus one-hot below
            is_in_chunk, columns = _locate_targets(target_ids, token_ids)
            grad_logits.scatter_add_(1, columns, -is_in_chunk.to(dtype))
            if grad_states is not None:
                accumulate_matmul(grad_states, grad_logits, chunk_weight)
            if token_ids.start == len(weight):
                grad_chunk = grad_control
            else:
                grad_chunk = None if grad_weight is None else grad_weight[token_ids]
            if grad_chunk is not None:
                accumulate_matmul(grad_chunk, grad_logits.T, scaled_states)
            if grad_bias is not None:
                grad_bias[token_ids] = matmul_transposed(grad_losses.T.to(dtype), grad_logits.T)[0]
        if grad_states is not None:
            grad_states *= grad_losses
        return *grads, None, None, None
