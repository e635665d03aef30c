"""The key-value cache."""

import torch
from torch import Tensor


class KVCache:
    """Keys and values of a prefix that every example of a later batch continues.

    Until `is_frozen` is set, each batch must be a single sequence, and is appended to the prefix.
    """

    def __init__(self) -> None:
        self.is_frozen = False
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # each [past_length, kv_head_count, head_dim]

    @property
    def past_length(self) -> int:
        return len(self.layers[0][0]) if self.layers else 0

    def update(self, layer_index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cached keys and values followed by `k` and `v`, and store them unless the cache is frozen."""
        if layer_index in self.layers:
            past_k, past_v = self.layers[layer_index]
            k, v = torch.cat([past_k, k]), torch.cat([past_v, v])
        if not self.is_frozen:
            self.layers[layer_index] = k, v
        return k, v
