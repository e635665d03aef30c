"""FlashAttention over per-token ranges, with dropout and grouped key-value heads.

A query attends to a key if each lies in the other's range: see `finetune.backends.cuda.attention_ranges`. A tile of
queries loops over the union of its key ranges, so the cost follows the unmasked pairs, and only the token count affects
the launch. Logsumexps are in base 2.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.backends.cuda.attention_ranges import AttentionRanges
from finetune.backends.cuda.kernels.launch import launch_kernel
from finetune.backends.cuda.kernels.random import DropoutState, compute_keep_mask, compute_row_keys

LOG2_E = tl.constexpr(math.log2(math.e))
MIN_DOT_DIM = 16


class LaunchConfig(NamedTuple):
    block_size: int
    num_warps: int
    num_stages: int


# By the bytes in one row of a tile. Each fits in the 99 kB of shared memory of compute capability 8.6.
FORWARD_CONFIGS = {128: LaunchConfig(64, 4, 2), 256: LaunchConfig(64, 4, 2), 512: LaunchConfig(32, 4, 2)}
BACKWARD_CONFIGS = {128: LaunchConfig(64, 4, 2), 256: LaunchConfig(32, 4, 2), 512: LaunchConfig(32, 8, 1)}
FALLBACK_CONFIG = LaunchConfig(16, 4, 1)


@triton.jit
def _load_ranges(ranges_ptr, slots, slot_count, IS_PERMUTED: tl.constexpr):
    """Return the token index, range start and range end of each slot. Slots past the end get an empty range."""
    is_valid = slots < slot_count
    tokens = tl.load(ranges_ptr + slots, is_valid, 0) if IS_PERMUTED else slots
    start = tl.load(ranges_ptr + slot_count + slots, is_valid, 2**30)
    end = tl.load(ranges_ptr + 2 * slot_count + slots, is_valid, 0)
    return tokens, start, end, is_valid


@triton.jit
def _locate_tile(tokens, is_valid, stride, head, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    features = tl.arange(0, BLOCK_DIM)[None, :]
    offsets = tokens[:, None].to(tl.int64) * stride + head * HEAD_DIM + features
    mask = is_valid[:, None] if HEAD_DIM == BLOCK_DIM else is_valid[:, None] & (features < HEAD_DIM)
    return offsets, mask


@triton.jit
def _load_tile(ptr, tokens, is_valid, stride, head, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    offsets, mask = _locate_tile(tokens, is_valid, stride, head, HEAD_DIM, BLOCK_DIM)
    return tl.load(ptr + offsets, mask, 0.0)


@triton.jit
def _store_tile(
    ptr, tile, tokens, is_valid, stride, head, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ACCUMULATE: tl.constexpr
):
    offsets, mask = _locate_tile(tokens, is_valid, stride, head, HEAD_DIM, BLOCK_DIM)
    if ACCUMULATE:
        tile += tl.load(ptr + offsets, mask, 0.0).to(tl.float32)
    tl.store(ptr + offsets, tile.to(ptr.dtype.element_ty), mask)


@triton.jit
def _compute_mask(rows, row_start, row_end, columns, column_start, column_end):
    in_row_range = (columns[None, :] >= row_start[:, None]) & (columns[None, :] < row_end[:, None])
    return in_row_range & (rows[:, None] >= column_start[None, :]) & (rows[:, None] < column_end[None, :])


@triton.jit(do_not_specialize=["query_count", "key_count", "dropout_offset"])
def _forward_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, logsumexp_ptr, query_ranges_ptr, key_ranges_ptr, seed_ptr,
    query_count, key_count, q_stride, k_stride, v_stride, out_stride, scale, dropout_offset, dropout_p,
    GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr,
    IS_PERMUTED: tl.constexpr, HAS_DROPOUT: tl.constexpr, ACCUMULATE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    query_slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    queries, key_start, key_end, is_query = _load_ranges(query_ranges_ptr, query_slots, query_count, IS_PERMUTED)
    q = _load_tile(q_ptr, queries, is_query, q_stride, head, HEAD_DIM, BLOCK_DIM)
    logsumexp_ptrs = logsumexp_ptr + head * query_count + queries
    if ACCUMULATE:  # continue the softmax of the previous launch
        row_max, row_sum = tl.load(logsumexp_ptrs, is_query, 0.0), tl.full([BLOCK], 1.0, tl.float32)
        output = _load_tile(out_ptr, queries, is_query, out_stride, head, HEAD_DIM, BLOCK_DIM).to(tl.float32)
        output *= 1 - dropout_p
    else:
        row_max, row_sum = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
        output = tl.zeros([BLOCK, BLOCK_DIM], tl.float32)
    if HAS_DROPOUT:
        row_keys = compute_row_keys(seed_ptr, dropout_offset, head, queries)

    for block_start in range(tl.min(key_start), tl.max(key_end), BLOCK):
        key_slots = block_start + tl.arange(0, BLOCK)
        keys, query_start, query_end, is_key = _load_ranges(key_ranges_ptr, key_slots, key_count, IS_PERMUTED)
        k = _load_tile(k_ptr, keys, is_key, k_stride, head // GROUP_SIZE, HEAD_DIM, BLOCK_DIM)
        v = _load_tile(v_ptr, keys, is_key, v_stride, head // GROUP_SIZE, HEAD_DIM, BLOCK_DIM)
        mask = _compute_mask(query_slots, key_start, key_end, key_slots, query_start, query_end)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * (scale * LOG2_E)
        scores = tl.where(mask, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probabilities, correction = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(probabilities, 1)
        if HAS_DROPOUT:
            probabilities = tl.where(compute_keep_mask(row_keys[:, None], keys[None, :], dropout_p), probabilities, 0.0)
        output = tl.dot(probabilities.to(v.dtype), v, output * correction[:, None], input_precision=PRECISION)

    row_sum = tl.maximum(row_sum, 1e-30)
    output *= (1 / (row_sum * (1 - dropout_p)))[:, None]
    _store_tile(out_ptr, output, queries, is_query, out_stride, head, HEAD_DIM, BLOCK_DIM, False)
    tl.store(logsumexp_ptrs, row_max + tl.log2(row_sum), is_query)


@triton.jit(do_not_specialize=["token_count"])
def _delta_kernel(
    out_ptr, grad_out_ptr, delta_ptr, token_count, out_stride,
    HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """delta = Σ output · grad_output, the softmax Jacobian's term that all keys of a query share."""
    head, tokens = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_valid = tokens < token_count
    output = _load_tile(out_ptr, tokens, is_valid, out_stride, head, HEAD_DIM, BLOCK_DIM).to(tl.float32)
    grad_output = _load_tile(grad_out_ptr, tokens, is_valid, out_stride, head, HEAD_DIM, BLOCK_DIM).to(tl.float32)
    tl.store(delta_ptr + head * token_count + tokens, tl.sum(output * grad_output, 1), is_valid)


@triton.jit(do_not_specialize=["token_count", "dropout_offset"])
def _backward_kernel(
    qkv_ptr, grad_qkv_ptr, grad_out_ptr, logsumexp_ptr, delta_ptr, query_ranges_ptr, key_ranges_ptr, seed_ptr,
    token_count, scale, dropout_offset, dropout_p,
    HEAD_COUNT: tl.constexpr, KV_HEAD_COUNT: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK: tl.constexpr, IS_PERMUTED: tl.constexpr, HAS_DROPOUT: tl.constexpr, ACCUMULATE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Along grid axis 1, the first KV_HEAD_COUNT programs compute grad_k and grad_v, and the others grad_q."""
    GROUP_SIZE: tl.constexpr = HEAD_COUNT // KV_HEAD_COUNT
    STRIDE: tl.constexpr = (HEAD_COUNT + 2 * KV_HEAD_COUNT) * HEAD_DIM
    OUT_STRIDE: tl.constexpr = HEAD_COUNT * HEAD_DIM
    program_slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keep_scale = 1 / (1 - dropout_p)

    if tl.program_id(1) < KV_HEAD_COUNT:
        k_head = HEAD_COUNT + tl.program_id(1)
        v_head = k_head + KV_HEAD_COUNT
        keys, query_start, query_end, is_key = _load_ranges(key_ranges_ptr, program_slots, token_count, IS_PERMUTED)
        k = _load_tile(qkv_ptr, keys, is_key, STRIDE, k_head, HEAD_DIM, BLOCK_DIM)
        v = _load_tile(qkv_ptr, keys, is_key, STRIDE, v_head, HEAD_DIM, BLOCK_DIM)
        grad_k, grad_v = tl.zeros([BLOCK, BLOCK_DIM], tl.float32), tl.zeros([BLOCK, BLOCK_DIM], tl.float32)
        first_slot = tl.min(query_start)
        block_count = tl.cdiv(tl.maximum(tl.max(query_end) - first_slot, 0), BLOCK)
        for iteration in range(block_count * GROUP_SIZE):
            head = tl.program_id(1) * GROUP_SIZE + iteration % GROUP_SIZE
            slots = first_slot + iteration // GROUP_SIZE * BLOCK + tl.arange(0, BLOCK)
            queries, key_start, key_end, is_query = _load_ranges(query_ranges_ptr, slots, token_count, IS_PERMUTED)
            q = _load_tile(qkv_ptr, queries, is_query, STRIDE, head, HEAD_DIM, BLOCK_DIM)
            grad_output = _load_tile(grad_out_ptr, queries, is_query, OUT_STRIDE, head, HEAD_DIM, BLOCK_DIM)
            logsumexp = tl.load(logsumexp_ptr + head * token_count + queries, is_query, 0.0)
            delta = tl.load(delta_ptr + head * token_count + queries, is_query, 0.0)
            mask = _compute_mask(program_slots, query_start, query_end, slots, key_start, key_end)  # [keys, queries]
            scores = tl.dot(k, tl.trans(q), input_precision=PRECISION) * (scale * LOG2_E)
            probabilities = tl.where(mask, tl.exp2(scores - logsumexp[None, :]), 0.0)
            masked_probabilities = probabilities
            grad_probabilities = tl.dot(v, tl.trans(grad_output), input_precision=PRECISION)
            if HAS_DROPOUT:
                row_keys = compute_row_keys(seed_ptr, dropout_offset, head, queries)
                keep_mask = compute_keep_mask(row_keys[None, :], keys[:, None], dropout_p)
                masked_probabilities = tl.where(keep_mask, probabilities, 0.0)
                grad_probabilities = tl.where(keep_mask, grad_probabilities * keep_scale, 0.0)
            grad_scores = probabilities * (grad_probabilities - delta[None, :])
            grad_v = tl.dot(masked_probabilities.to(v.dtype), grad_output, grad_v, input_precision=PRECISION)
            grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision=PRECISION)
        _store_tile(grad_qkv_ptr, grad_k * scale, keys, is_key, STRIDE, k_head, HEAD_DIM, BLOCK_DIM, ACCUMULATE)
        _store_tile(grad_qkv_ptr, grad_v * keep_scale, keys, is_key, STRIDE, v_head, HEAD_DIM, BLOCK_DIM, ACCUMULATE)
    else:
        head = tl.program_id(1) - KV_HEAD_COUNT
        k_head = HEAD_COUNT + head // GROUP_SIZE
        v_head = k_head + KV_HEAD_COUNT
        queries, key_start, key_end, is_query = _load_ranges(query_ranges_ptr, program_slots, token_count, IS_PERMUTED)
        q = _load_tile(qkv_ptr, queries, is_query, STRIDE, head, HEAD_DIM, BLOCK_DIM)
        grad_output = _load_tile(grad_out_ptr, queries, is_query, OUT_STRIDE, head, HEAD_DIM, BLOCK_DIM)
        logsumexp = tl.load(logsumexp_ptr + head * token_count + queries, is_query, 0.0)
        delta = tl.load(delta_ptr + head * token_count + queries, is_query, 0.0)
        if HAS_DROPOUT:
            row_keys = compute_row_keys(seed_ptr, dropout_offset, head, queries)
        grad_q = tl.zeros([BLOCK, BLOCK_DIM], tl.float32)
        for block_start in range(tl.min(key_start), tl.max(key_end), BLOCK):
            slots = block_start + tl.arange(0, BLOCK)
            keys, query_start, query_end, is_key = _load_ranges(key_ranges_ptr, slots, token_count, IS_PERMUTED)
            k = _load_tile(qkv_ptr, keys, is_key, STRIDE, k_head, HEAD_DIM, BLOCK_DIM)
            v = _load_tile(qkv_ptr, keys, is_key, STRIDE, v_head, HEAD_DIM, BLOCK_DIM)
            mask = _compute_mask(program_slots, key_start, key_end, slots, query_start, query_end)  # [queries, keys]
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * (scale * LOG2_E)
            probabilities = tl.where(mask, tl.exp2(scores - logsumexp[:, None]), 0.0)
            grad_probabilities = tl.dot(grad_output, tl.trans(v), input_precision=PRECISION)
            if HAS_DROPOUT:
                keep_mask = compute_keep_mask(row_keys[:, None], keys[None, :], dropout_p)
                grad_probabilities = tl.where(keep_mask, grad_probabilities * keep_scale, 0.0)
            grad_scores = probabilities * (grad_probabilities - delta[:, None])
            grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)
        _store_tile(grad_qkv_ptr, grad_q * scale, queries, is_query, STRIDE, head, HEAD_DIM, BLOCK_DIM, ACCUMULATE)


def _get_launch_options(q: Tensor, configs: dict[int, LaunchConfig], dropout: DropoutState) -> dict:
    head_dim = q.shape[2]
    block_dim = max(MIN_DOT_DIM, triton.next_power_of_2(head_dim))
    config = configs.get(max(block_dim * q.element_size(), min(configs)), FALLBACK_CONFIG)
    # fp32 operands are split into two bf16 terms, which keeps 16 bits of mantissa on the tensor cores.
    splits_operands = q.dtype == torch.float32 and not triton.knobs.runtime.interpret
    return {
        "seed_ptr": dropout.seed,
        "dropout_offset": dropout.offset,
        "dropout_p": float(dropout.p),
        "HAS_DROPOUT": dropout.p > 0,
        "HEAD_DIM": head_dim,
        "BLOCK_DIM": block_dim,
        "BLOCK": config.block_size,
        "PRECISION": "bf16x3" if splits_operands else "tf32",
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }


def run_attention_forward(
    q: Tensor, key_sets: list[tuple[Tensor, Tensor, AttentionRanges]], scale: float, dropout: DropoutState
) -> tuple[Tensor, Tensor]:
    """Compute one softmax over all `key_sets`, each a tuple of keys, values and ranges.

    Return the output, shaped like `q` [token_count, head_count, head_dim], and the logsumexp [head_count, token_count].
    """
    token_count, head_count, _ = q.shape
    output, logsumexp = q.new_empty(q.shape), q.new_empty(head_count, token_count, dtype=torch.float32)
    options = _get_launch_options(q, FORWARD_CONFIGS, dropout)
    for index, (k, v, ranges) in enumerate(key_sets):
        launch_kernel(
            _forward_kernel, (triton.cdiv(token_count, options["BLOCK"]), head_count),
            q, k, v, output, logsumexp, ranges.queries, ranges.keys, query_count=token_count, key_count=len(k),
            q_stride=q.stride(0), k_stride=k.stride(0), v_stride=v.stride(0), out_stride=output.stride(0), scale=scale,
            GROUP_SIZE=head_count // k.shape[1], IS_PERMUTED=ranges.is_permuted, ACCUMULATE=index > 0, **options,
        )  # fmt: skip
    return output, logsumexp


def run_attention_backward(
    grad_output: Tensor,
    qkv: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    all_ranges: list[AttentionRanges],
    scale: float,
    dropout: DropoutState,
) -> Tensor:
    """Return the gradient of the contiguous `qkv`, [token_count, head_count + 2 * kv_head_count, head_dim]."""
    token_count, head_count, head_dim = output.shape
    kv_head_count = (qkv.shape[1] - head_count) // 2
    grad_qkv, delta = torch.empty_like(qkv), torch.empty_like(logsumexp)
    options = _get_launch_options(qkv, BACKWARD_CONFIGS, dropout)
    block_count = triton.cdiv(token_count, options["BLOCK"])
    launch_kernel(
        _delta_kernel,
        (block_count, head_count),
        output,
        grad_output,
        delta,
        token_count,
        output.stride(0),
        head_dim,
        options["BLOCK_DIM"],
        options["BLOCK"],
    )
    for index, ranges in enumerate(all_ranges):
        launch_kernel(
            _backward_kernel, (block_count, kv_head_count + head_count),
            qkv, grad_qkv, grad_output, logsumexp, delta, ranges.queries, ranges.keys, token_count=token_count,
            scale=scale, HEAD_COUNT=head_count, KV_HEAD_COUNT=kv_head_count, IS_PERMUTED=ranges.is_permuted,
            ACCUMULATE=index > 0, **options,
        )  # fmt: skip
    return grad_qkv
