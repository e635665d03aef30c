"""Expresses a packed batch and an attention pattern as per-token ranges, the attention kernel's only mask.

Trees are stored depth-first, so a token's descendants are the contiguous range that follows it, and its ancestors
within an interval of positions lie in one range of earlier tokens. A query attends to a key if each is in the other's
range. Strided and summary keys become contiguous once the tokens are sorted by a group id; ranges index the *slots*
of that order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from finetune.architecture.patterns import AttentionPattern, BlockPattern, SlidingWindowPattern, StridedPattern
from finetune.model.batch import PackedBatch, TreeLayout
from finetune.model.transfer import copy_to_device

EMPTY_RANGE = (2**30, 0)  # does not widen the union of a tile's ranges


@dataclass(frozen=True)
class AttentionRanges:
    """Both tensors are int32 [3, slot_count]: each slot's token index, and the start and end of its range."""

    queries: Tensor
    keys: Tensor
    is_permuted: bool  # false if slots equal token indices
    reads_kv_cache: bool = False  # the keys are the cached tokens, not the batch's


class KeyInterval(NamedTuple):
    """A query attends to the keys of its group whose position is in [start, end). Each array is indexed by position."""

    start: np.ndarray
    end: np.ndarray
    query_groups: np.ndarray
    key_groups: np.ndarray
    has_groups: bool = True


def get_attention_ranges(batch: PackedBatch, pattern: AttentionPattern) -> list[AttentionRanges]:
    """Return ranges that together cover each unmasked pair once. Their shapes depend on the token count alone."""
    memo_key = AttentionRanges, pattern
    if memo_key not in batch.attention_metadata:
        intervals = list(_iter_key_intervals(pattern, batch.layout.max_seq_len))
        all_ranges = [_build_batch_ranges(batch, interval) for interval in intervals]
        if batch.layout.past_length:
            all_ranges += [_build_cache_ranges(batch, interval) for interval in intervals]
        batch.attention_metadata[memo_key] = all_ranges
    return batch.attention_metadata[memo_key]


def _iter_key_intervals(pattern: AttentionPattern, seq_len: int) -> Iterator[KeyInterval]:
    positions, zeros = np.arange(seq_len), np.zeros(seq_len, np.int64)
    if not pattern:
        yield KeyInterval(zeros, positions + 1, zeros, zeros, has_groups=False)
    for component in pattern:
        match component:
            case SlidingWindowPattern(size):
                yield KeyInterval(positions + 1 - size, positions + 1, zeros, zeros, has_groups=False)
            case StridedPattern(size, include_self):
                yield KeyInterval(zeros, positions + include_self, positions % size, positions % size)
            case BlockPattern(size, summary_size):
                block_starts = positions // size * size
                yield KeyInterval(block_starts, positions + 1, zeros, zeros, has_groups=False)
                if summary_size:
                    yield KeyInterval(zeros, block_starts, zeros, np.where(component.is_summary(positions), 0, 1))


def _find_ancestors(layout: TreeLayout, positions: np.ndarray) -> np.ndarray:
    """Return the index of each token's ancestor at the given position, clamped to its own example."""
    depths = np.maximum(positions - layout.past_length, 0)
    segment_depths = layout.expand_to_tokens(layout.segment_depths, 0)
    segment_starts = layout.expand_to_tokens(layout.segment_starts, layout.padding_indices)
    tree_starts = layout.expand_to_tokens(layout.segment_tree_starts, layout.padding_indices)
    return np.where(depths >= segment_depths, segment_starts - segment_depths, tree_starts) + depths


class _SlotOrder:
    """Tokens sorted by group id, and then by index."""

    def __init__(self, groups: np.ndarray, is_sorted: bool) -> None:
        self.is_sorted, self.group_stride = is_sorted, len(groups) + 1
        self.token_indices = np.arange(len(groups)) if is_sorted else groups.argsort(kind="stable")
        self.sort_keys = groups[self.token_indices] * self.group_stride + self.token_indices

    def find_slots(self, groups: np.ndarray, token_indices: np.ndarray) -> np.ndarray:
        """Return the first slot of each group whose token index is at least the given one."""
        if self.is_sorted:
            return token_indices
        return self.sort_keys.searchsorted(groups * self.group_stride + token_indices)

    def build_table(self, starts: np.ndarray, ends: np.ndarray, batch: PackedBatch) -> Tensor:
        """Return the int32 table of `AttentionRanges`, from each token's range."""
        ranges = np.where(starts < ends, [starts, ends], np.array(EMPTY_RANGE)[:, None])
        table = np.ascontiguousarray(np.vstack([self.token_indices, ranges[:, self.token_indices]]), np.int32)
        return copy_to_device(table, batch.device)


def _build_batch_ranges(batch: PackedBatch, interval: KeyInterval) -> AttentionRanges:
    layout, positions = batch.layout, batch.layout.position_ids
    token_indices = np.arange(layout.token_count)
    key_starts = _find_ancestors(layout, interval.start[positions])
    key_ends = _find_ancestors(layout, interval.end[positions] - 1) + (interval.end[positions] > layout.past_length)

    subtree_ends = np.where(layout.is_branch, layout.segment_ends, layout.segment_tree_ends)
    query_ends = layout.expand_to_tokens(subtree_ends, layout.padding_indices + 1)
    # Narrow each key's range to the last query that attends to it, so that the backward pass skips later queries.
    earliest_later_key = np.minimum.accumulate(key_starts[::-1])[::-1]
    query_ends = np.minimum(query_ends, earliest_later_key.searchsorted(token_indices, side="right"))

    query_groups, key_groups = interval.query_groups[positions], interval.key_groups[positions]
    query_order, key_order = (_SlotOrder(groups, not interval.has_groups) for groups in (query_groups, key_groups))
    key_starts, key_ends = (key_order.find_slots(query_groups, bound) for bound in (key_starts, key_ends))
    query_starts, query_ends = (query_order.find_slots(key_groups, bound) for bound in (token_indices, query_ends))
    query_table = query_order.build_table(key_starts, key_ends, batch)
    key_table = key_order.build_table(query_starts, query_ends, batch)
    return AttentionRanges(query_table, key_table, interval.has_groups)


def _build_cache_ranges(batch: PackedBatch, interval: KeyInterval) -> AttentionRanges:
    """A cached token's index is its position, and it is an ancestor of every token in the batch."""
    positions, past_length = batch.layout.position_ids, batch.layout.past_length
    query_groups = interval.query_groups[positions]
    query_order = _SlotOrder(query_groups, not interval.has_groups)
    key_order = _SlotOrder(interval.key_groups[:past_length], not interval.has_groups)
    key_starts = key_order.find_slots(query_groups, interval.start[positions].clip(0, past_length))
    key_ends = key_order.find_slots(query_groups, interval.end[positions].clip(0, past_length))
    query_table = query_order.build_table(key_starts, key_ends, batch)
    key_table = key_order.build_table(np.zeros(past_length), np.full(past_length, len(positions)), batch)
    return AttentionRanges(query_table, key_table, interval.has_groups, reads_kv_cache=True)
