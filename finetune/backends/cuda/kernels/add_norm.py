"""Dropout, residual addition and LayerNorm or RMSNorm in one pass. Any of the three may be absent."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.backends.cuda.kernels.launch import launch_kernel
from finetune.backends.cuda.kernels.random import DropoutState, compute_keep_mask, compute_row_keys

FORWARD_TILE_SIZE = 2048  # elements per program
BACKWARD_TILE_SIZE = 4096
MAX_BACKWARD_PROGRAMS = 1024  # each writes one partial sum of the parameters' gradients


class NormParameters(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None for RMSNorm
    eps: float


@triton.jit
def _standardize_rows(x, mask, eps, WIDTH: tl.constexpr, IS_LAYER_NORM: tl.constexpr):
    """Return the standardized rows, and the reciprocal of their standard deviation."""
    if IS_LAYER_NORM:
        x = tl.where(mask, x - (tl.sum(x, 1) / WIDTH)[:, None], 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    return x * rstd, rstd


@triton.jit
def _apply_dropout(x, rows, columns, seed_ptr, dropout_offset, dropout_p):
    row_keys = compute_row_keys(seed_ptr, dropout_offset, 0, rows)
    return tl.where(compute_keep_mask(row_keys[:, None], columns[None, :], dropout_p), x * (1 / (1 - dropout_p)), 0.0)


@triton.jit(do_not_specialize=["row_count", "dropout_offset"])
def _forward_kernel(
    residual_ptr, update_ptr, weight_ptr, bias_ptr, sum_ptr, normalized_ptr, seed_ptr,
    row_count, eps, dropout_offset, dropout_p,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, HAS_DROPOUT: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_WIDTH)
    offsets = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
    mask = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    x = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    if update_ptr is not None:
        x = tl.load(update_ptr + offsets, mask, 0.0).to(tl.float32)
        if HAS_DROPOUT:
            x = _apply_dropout(x, rows, columns, seed_ptr, dropout_offset, dropout_p)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, mask, 0.0)
    if sum_ptr is not None:
        tl.store(sum_ptr + offsets, x, mask)
    if weight_ptr is not None:
        normalized, _ = _standardize_rows(x, mask, eps, WIDTH, bias_ptr is not None)
        normalized *= tl.load(weight_ptr + columns, columns < WIDTH, 0.0)[None, :]
        if bias_ptr is not None:
            normalized += tl.load(bias_ptr + columns, columns < WIDTH, 0.0)[None, :]
        tl.store(normalized_ptr + offsets, normalized.to(normalized_ptr.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["row_count", "dropout_offset"])
def _backward_kernel(
    sum_ptr, weight_ptr, grad_sum_ptr, grad_normalized_ptr, grad_residual_ptr, grad_update_ptr, partial_sums_ptr,
    seed_ptr, row_count, eps, dropout_offset, dropout_p,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, HAS_DROPOUT: tl.constexpr,
    IS_LAYER_NORM: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK_WIDTH)
    grad_weight, grad_bias = tl.zeros([BLOCK_WIDTH], tl.float32), tl.zeros([BLOCK_WIDTH], tl.float32)
    for row_start in range(tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS):
        rows = row_start + tl.arange(0, BLOCK_ROWS)
        offsets = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
        mask = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
        grad_x = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
        if grad_sum_ptr is not None:
            grad_x = tl.load(grad_sum_ptr + offsets, mask, 0.0)
        if grad_normalized_ptr is not None:
            grad_normalized = tl.load(grad_normalized_ptr + offsets, mask, 0.0).to(tl.float32)
            standardized, rstd = _standardize_rows(
                tl.load(sum_ptr + offsets, mask, 0.0), mask, eps, WIDTH, IS_LAYER_NORM
            )
            grad_weight += tl.sum(grad_normalized * standardized, 0)
            grad_bias += tl.sum(grad_normalized, 0)
            grad_standardized = grad_normalized * tl.load(weight_ptr + columns, columns < WIDTH, 0.0)[None, :]
            correction = standardized * (tl.sum(grad_standardized * standardized, 1) / WIDTH)[:, None]
            if IS_LAYER_NORM:
                correction += (tl.sum(grad_standardized, 1) / WIDTH)[:, None]
            grad_x += (grad_standardized - correction) * rstd
        if grad_residual_ptr is not None:
            tl.store(grad_residual_ptr + offsets, grad_x, mask)
        if grad_update_ptr is not None:
            if HAS_DROPOUT:
                grad_x = _apply_dropout(grad_x, rows, columns, seed_ptr, dropout_offset, dropout_p)
            tl.store(grad_update_ptr + offsets, grad_x.to(grad_update_ptr.dtype.element_ty), mask)
    if partial_sums_ptr is not None:
        partial_sums_ptrs = partial_sums_ptr + tl.program_id(0) * 2 * WIDTH + columns
        tl.store(partial_sums_ptrs, grad_weight, columns < WIDTH)
        if IS_LAYER_NORM:
            tl.store(partial_sums_ptrs + WIDTH, grad_bias, columns < WIDTH)


def _get_launch_options(x: Tensor, norm: NormParameters | None, dropout: DropoutState, tile_size: int) -> dict:
    row_count, width = x.shape
    block_width = triton.next_power_of_2(width)
    return {
        "seed_ptr": dropout.seed,
        "row_count": row_count,
        "eps": norm.eps if norm else 0.0,
        "dropout_offset": dropout.offset,
        "dropout_p": float(dropout.p),
        "WIDTH": width,
        "BLOCK_WIDTH": block_width,
        "BLOCK_ROWS": max(1, tile_size // block_width),
        "HAS_DROPOUT": dropout.p > 0,
        "num_warps": min(16, max(tile_size, block_width) // 512),
    }


def run_add_norm_forward(
    residual: Tensor | None,
    update: Tensor | None,
    dropout: DropoutState,
    norm: NormParameters | None,
    normalized_dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """Return the fp32 `residual + dropout(update)`, and its norm if there is one. Inputs are contiguous."""
    x = residual if update is None else torch.empty_like(update, dtype=torch.float32)
    assert x is not None
    normalized = torch.empty_like(x, dtype=normalized_dtype) if norm else None
    weight, bias = (norm.weight, norm.bias) if norm else (None, None)
    options = _get_launch_options(x, norm, dropout, FORWARD_TILE_SIZE)
    grid = (triton.cdiv(len(x), options["BLOCK_ROWS"]),)
    launch_kernel(
        _forward_kernel, grid, residual, update, weight, bias, None if update is None else x, normalized, **options
    )
    return x, normalized


def run_add_norm_backward(
    x: Tensor | None,
    grad_x: Tensor | None,
    grad_normalized: Tensor | None,
    dropout: DropoutState,
    norm: NormParameters | None,
    grad_residual: Tensor | None,
    grad_update: Tensor | None,
) -> Tensor | None:
    """Fill `grad_residual` and `grad_update`, where given, from the gradients of the forward pass's two outputs.

    If the norm is trainable, return partial sums of its weight's and bias's gradients, [program_count, 2, width].
    """
    template = grad_x if grad_normalized is None else grad_normalized
    assert template is not None
    options = _get_launch_options(template, norm, dropout, BACKWARD_TILE_SIZE)
    program_count = min(MAX_BACKWARD_PROGRAMS, triton.cdiv(len(template), options["BLOCK_ROWS"]))
    partial_sums = None
    if norm and norm.weight.requires_grad:
        partial_sums = template.new_empty(program_count, 2, template.shape[1], dtype=torch.float32)
    launch_kernel(
        _backward_kernel, (program_count,),
        x, norm.weight if norm else None, grad_x, grad_normalized, grad_residual, grad_update, partial_sums,
        IS_LAYER_NORM=norm is not None and norm.bias is not None, **options,
    )  # fmt: skip
    return partial_sums
