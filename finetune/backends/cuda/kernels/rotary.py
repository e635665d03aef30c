"""Rotary position embedding on the packed queries, keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.backends.cuda.kernels.launch import launch_kernel
from finetune.model.rotary import RotaryEmbedding

TILE_SIZE = 1024  # elements per program


@triton.jit
def _rotary_kernel(
    x_ptr, out_ptr, cos_ptr, sin_ptr, direction,
    HEAD_COUNT: tl.constexpr, ROTATED_HEAD_COUNT: tl.constexpr, HEAD_DIM: tl.constexpr, PAIR_COUNT: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    head_offsets, is_head = (token * HEAD_COUNT + heads) * HEAD_DIM, heads < HEAD_COUNT
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    is_rotated, mask = heads < ROTATED_HEAD_COUNT, is_head & (pairs < PAIR_COUNT)
    cos = tl.where(is_rotated, tl.load(cos_ptr + token * PAIR_COUNT + pairs, pairs < PAIR_COUNT, 0.0), 1.0)
    sin = tl.where(is_rotated, tl.load(sin_ptr + token * PAIR_COUNT + pairs, pairs < PAIR_COUNT, 0.0) * direction, 0.0)
    offsets1 = head_offsets + (2 * pairs if INTERLEAVED else pairs)
    offsets2 = offsets1 + (1 if INTERLEAVED else PAIR_COUNT)
    x1, x2 = tl.load(x_ptr + offsets1, mask, 0.0).to(tl.float32), tl.load(x_ptr + offsets2, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + offsets1, (x1 * cos - x2 * sin).to(out_ptr.dtype.element_ty), mask)
    tl.store(out_ptr + offsets2, (x2 * cos + x1 * sin).to(out_ptr.dtype.element_ty), mask)
    if 2 * PAIR_COUNT < HEAD_DIM:
        features = 2 * PAIR_COUNT + tl.arange(0, BLOCK_DIM)[None, :]
        is_passthrough = is_head & (features < HEAD_DIM)
        x_passthrough = tl.load(x_ptr + head_offsets + features, is_passthrough)
        tl.store(out_ptr + head_offsets + features, x_passthrough, is_passthrough)


def run_rotary(qkv: Tensor, rotary: RotaryEmbedding, rotated_head_count: int, inverse: bool = False) -> Tensor:
    """Rotate the first `rotated_head_count` heads of the contiguous `qkv`. The `inverse` is also the backward pass."""
    token_count, head_count, head_dim = qkv.shape
    pair_count, block_dim = rotary.cos.shape[2], triton.next_power_of_2(head_dim)
    output, block_heads = torch.empty_like(qkv), max(1, TILE_SIZE // block_dim)
    launch_kernel(
        _rotary_kernel, (token_count, triton.cdiv(head_count, block_heads)),
        qkv, output, rotary.cos, rotary.sin, -1.0 if inverse else 1.0, head_count, rotated_head_count, head_dim,
        pair_count, rotary.interleaved, block_heads, triton.next_power_of_2(pair_count), block_dim, num_warps=2,
    )  # fmt: skip
    return output
