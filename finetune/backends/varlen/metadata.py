"""Expresses a packed batch and an attention pattern as inputs of a variable-length kernel, which takes no mask.

The kernel attends within segments, each a list of queries and a list of keys. With `is_causal`, a segment's last query
attends to every key, and each earlier query to one fewer. Tensor sizes are rounded up, so that few shapes occur.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.architecture.patterns import (
    AttentionPattern,
    PatternComponent,
    SlidingWindowPattern,
    StridedPattern,
    Tile,
)
from finetune.backends.buckets import round_up_to_bucket
from finetune.backends.sdpa.block_sparse import iter_sequences
from finetune.model.transfer import copy_to_device
from finetune.transforms import Example

MIN_MAX_SEQLEN = 512
BUCKETS_PER_POWER_OF_TWO = 4


@dataclass(frozen=True)
class VarlenMetadata:
    """Each token is a query in exactly one segment."""

    cu_seqlens: Tensor  # [2, segment_count + 1], for the queries and for the keys
    max_seqlen: int
    is_causal: bool = True
    window_size: int | None = None
    query_order: Tensor | None = None  # [2, token_count], a permutation and its inverse; None for the identity
    key_indices: Tensor | None = None  # the token index of each key; None if the keys are the queries


def build_varlen_metadata(
    pattern: AttentionPattern, examples: Sequence[Example], device: torch.device
) -> list[VarlenMetadata]:
    """Return the metadata of one or two kernel calls that together cover each unmasked pair once."""
    if pattern:
        return [_build_gathered_metadata(component, examples, device) for component in pattern]
    repeated_prefix_tokens = sum(len(example.prefix) * (len(example.branches) - 1) for example in examples)
    if repeated_prefix_tokens == 0:
        lengths = [len(example.prefix) + len(branch) for example in examples for branch in example.branches]
        return [VarlenMetadata(*_build_cu_seqlens(lengths, lengths, device))]
    if repeated_prefix_tokens < sum(example.size for example in examples):
        return [_build_gathered_metadata(None, examples, device)]
    return _build_shared_prefix_metadata(examples, device)


def _build_shared_prefix_metadata(examples: Sequence[Example], device: torch.device) -> list[VarlenMetadata]:
    """Copy no prefix: each prefix or branch attends to itself, and then all branches to their example's prefix."""
    lengths = [len(segment) for example in examples for segment in (example.prefix, *example.branches)]
    query_lengths, key_lengths = [], []
    for example in examples:
        prefix_length, branches_length = len(example.prefix), example.size - len(example.prefix)
        query_lengths += [prefix_length, branches_length, 0]
        key_lengths += [0, prefix_length, branches_length]
    return [
        VarlenMetadata(*_build_cu_seqlens(lengths, lengths, device)),
        VarlenMetadata(*_build_cu_seqlens(query_lengths, key_lengths, device), is_causal=False),
    ]


def _build_gathered_metadata(
    component: PatternComponent | None, examples: Sequence[Example], device: torch.device
) -> VarlenMetadata:
    query_segments, key_segments = [], []
    for token_indices, start in iter_sequences(examples):
        for query_positions, key_positions in _get_segments(component, start, len(token_indices)):
            query_segments.append(token_indices[query_positions])
            key_segments.append(token_indices[key_positions])
    queries, keys = np.concatenate(query_segments), np.concatenate(key_segments)
    query_lengths, key_lengths = list(map(len, query_segments)), list(map(len, key_segments))

    key_indices = query_order = None
    if not np.array_equal(queries, keys):
        pad_length = round_up_to_bucket(len(keys) + 1, BUCKETS_PER_POWER_OF_TWO) - len(keys)
        # Padding keys go into segments without queries; outside any segment their gradient would be uninitialized.
        for pad_start in range(0, pad_length, MIN_MAX_SEQLEN):
            query_lengths.append(0)
            key_lengths.append(min(MIN_MAX_SEQLEN, pad_length - pad_start))
        key_indices = copy_to_device(np.pad(keys, (0, pad_length)), device)
    if isinstance(component, StridedPattern):
        query_order = copy_to_device(np.stack([queries, queries.argsort()]), device)
    return VarlenMetadata(
        *_build_cu_seqlens(query_lengths, key_lengths, device),
        window_size=component.size if isinstance(component, SlidingWindowPattern) else None,
        query_order=query_order,
        key_indices=key_indices,
    )


def _get_segments(component: PatternComponent | None, start: int, end: int) -> list[Tile]:
    if component is None or isinstance(component, SlidingWindowPattern):
        key_start = max(start - component.size + 1, 0) if component else 0
        return [(np.arange(start, end), np.arange(key_start, end))]
    excludes_self = isinstance(component, StridedPattern) and not component.include_self
    return [(queries, keys[:-1] if excludes_self else keys) for queries, keys in component.iter_tiles(start, end)]


def _build_cu_seqlens(query_lengths: list[int], key_lengths: list[int], device: torch.device) -> tuple[Tensor, int]:
    segment_count = len(query_lengths)
    lengths = np.zeros((2, round_up_to_bucket(segment_count + 1, BUCKETS_PER_POWER_OF_TWO) + 1), np.int32)
    lengths[:, 1 : segment_count + 1] = query_lengths, key_lengths
    max_seqlen = max(MIN_MAX_SEQLEN, round_up_to_bucket(int(lengths.max()), 1))
    return copy_to_device(lengths.cumsum(1, np.int32), device), max_seqlen
