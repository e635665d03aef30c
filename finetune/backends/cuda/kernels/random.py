"""Counter-based dropout masks.

A mask element is a hash of the seed, the dropout call's offset, and the element's row and column. The backward pass
therefore recomputes masks instead of storing them, and a CUDA graph gets new ones when the seed tensor changes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class DropoutState(NamedTuple):
    seed: Tensor  # int32 [1], on the device
    offset: int  # distinguishes the dropout calls of one forward pass
    p: float


@triton.jit
def _hash_uint32(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def compute_row_keys(seed_ptr, offset, head, rows):
    call_key = _hash_uint32(_hash_uint32(tl.load(seed_ptr).to(tl.uint32)) + tl.cast(offset, tl.uint32))
    return _hash_uint32(_hash_uint32(call_key + tl.cast(head, tl.uint32)) ^ rows.to(tl.uint32))


@triton.jit
def compute_keep_mask(row_keys, columns, dropout_p):
    threshold = tl.cast(dropout_p * 16777216.0, tl.uint32) << 8
    return _hash_uint32(row_keys + columns.to(tl.uint32)) >= threshold
