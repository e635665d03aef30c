"""Splits a packed batch into chunks of queries, so that dense attention skips most pairs from different examples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from finetune.model.batch import PackedBatch, TreeLayout, iter_groups

# A larger chunk needs fewer calls, and computes more masked pairs. On a CPU, chunks ignore example boundaries and key
# ranges are aligned, because oneDNN compiles and caches a kernel for each distinct shape.
CHUNK_SIZE = 96  # per 1,024 tokens of the longest sequence
KEY_ALIGNMENT = 32
CUDA_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class QueryChunk:
    """Consecutive queries that share one attention call, and a range that contains all their keys."""

    queries: slice
    keys: slice
    mask: Tensor  # [queries, keys], additive


def get_query_chunks(batch: PackedBatch) -> list[QueryChunk]:
    if QueryChunk not in batch.attention_metadata:
        iter_ranges = iter_example_ranges if batch.device.type == "cuda" else iter_fixed_size_ranges
        batch.attention_metadata[QueryChunk] = [
            QueryChunk(queries, keys, torch.where(batch.build_attention_mask(queries, keys), 0.0, -torch.inf))
            for queries, keys in iter_ranges(batch.layout)
        ]
    return batch.attention_metadata[QueryChunk]


def iter_fixed_size_ranges(layout: TreeLayout) -> Iterator[tuple[slice, slice]]:
    chunk_size = CHUNK_SIZE * math.ceil(layout.max_seq_len / 1024)
    tree_starts = layout.expand_to_tokens(layout.segment_tree_starts, layout.padding_indices)
    for start in range(0, layout.token_count, chunk_size):
        end = min(start + chunk_size, layout.token_count)
        key_start = int(tree_starts[start]) // KEY_ALIGNMENT * KEY_ALIGNMENT
        yield slice(start, end), slice(key_start, end)


def iter_example_ranges(layout: TreeLayout) -> Iterator[tuple[slice, slice]]:
    """Yield groups of whole examples, whose queries and keys are the same tokens."""
    sizes, start = [example.size for example in layout.examples], 0
    for group in iter_groups(sizes, CUDA_CHUNK_SIZE):
        end = start + sum(sizes[index] for index in group)
        yield slice(start, end), slice(start, end)
        start = end
