"""Cross-entropy that overwrites the logits with their gradient, and the output matrix that produces the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.backends.cuda.kernels.launch import launch_kernel

VOCAB_ALIGNMENT = 128  # cuBLAS's fastest kernels need aligned sizes, and GPT-2 has 50,257 tokens
MAX_BLOCK_SIZE = 8192
ELEMENTWISE_BLOCK_SIZE = 2048


@triton.jit
def _load_logits(row_ptr, bias_ptr, columns, padded_size, vocab_size):
    logits = tl.load(row_ptr + columns, columns < padded_size, 0.0).to(tl.float32)
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + columns, columns < padded_size, 0.0)
    return tl.where(columns < vocab_size, logits, float("-inf"))


@triton.jit
def _cross_entropy_kernel(
    logits_ptr, bias_ptr, targets_ptr, grad_weights_ptr, losses_ptr, padded_size, vocab_size, BLOCK: tl.constexpr
):
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * padded_size
    row_max, row_sum = -1e30, 0.0
    for block_start in range(0, padded_size, BLOCK):
        logits = _load_logits(row_ptr, bias_ptr, block_start + tl.arange(0, BLOCK), padded_size, vocab_size)
        new_max = tl.maximum(row_max, tl.max(logits))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(logits - new_max))
        row_max = new_max
    logsumexp, target = row_max + tl.log(row_sum), tl.load(targets_ptr + row).to(tl.int32)
    tl.store(losses_ptr + row, logsumexp - _load_logits(row_ptr, bias_ptr, target, padded_size, vocab_size))

    if grad_weights_ptr is not None:
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        grad_weight = tl.load(grad_weights_ptr + row)
        for block_start in range(0, padded_size, BLOCK):
            columns = block_start + tl.arange(0, BLOCK)
            probabilities = tl.exp(_load_logits(row_ptr, bias_ptr, columns, padded_size, vocab_size) - logsumexp)
            grad_logits = grad_weight * tl.where(columns == target, probabilities - 1, probabilities)
            tl.store(row_ptr + columns, grad_logits.to(logits_ptr.dtype.element_ty), columns < padded_size)


def run_cross_entropy(
    logits: Tensor, bias: Tensor | None, target_ids: Tensor, grad_weights: Tensor | None, vocab_size: int
) -> Tensor:
    """Return each row's loss on `logits + bias`, whose columns from `vocab_size` on are padding.

    With `grad_weights`, overwrite each row of `logits` with its gradient times that row's weight.
    """
    row_count, padded_size = logits.shape
    losses = logits.new_empty(row_count, dtype=torch.float32)
    block_size = min(MAX_BLOCK_SIZE, triton.next_power_of_2(padded_size))
    launch_kernel(
        _cross_entropy_kernel,
        (row_count,),
        logits,
        bias,
        target_ids,
        grad_weights,
        losses,
        padded_size,
        vocab_size,
        block_size,
        num_warps=16,
    )
    return losses


@triton.jit
def _subtract_row_kernel(x_ptr, row_ptr, out_ptr, size, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    centered = tl.load(x_ptr + offsets, offsets < size, 0.0) - tl.load(row_ptr + offsets % WIDTH)
    tl.store(out_ptr + offsets, centered.to(out_ptr.dtype.element_ty), offsets < size)


def subtract_row(x: Tensor, row: Tensor, out: Tensor) -> None:
    """Write `x - row` to `out` in its dtype. `torch.sub` would not vectorize the cast."""
    grid = (triton.cdiv(x.numel(), ELEMENTWISE_BLOCK_SIZE),)
    launch_kernel(_subtract_row_kernel, grid, x, row, out, x.numel(), len(row), ELEMENTWISE_BLOCK_SIZE)
