"""Dropout masks for the CPU, where sampling a mask takes far longer than applying it."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

MIN_POOL_SIZE = 2**22


def sample_keep_mask(x: Tensor, dropout_p: float) -> Tensor:
    """Return a 0/1 mask shaped like `x`: a view, at a random offset, of a shared pool of Bernoulli samples."""
    pool = _build_pool(max(MIN_POOL_SIZE, 2 << x.numel().bit_length()), dropout_p, x.dtype)
    offset = int(torch.randint(len(pool) // 2, ()))
    return pool.narrow(0, offset, x.numel()).view(x.shape)


@lru_cache(maxsize=8)
def _build_pool(size: int, dropout_p: float, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).random(size, np.float32) >= dropout_p).to(dtype)
