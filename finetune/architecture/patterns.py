"""Sparse attention patterns.

A pattern is a tuple of one or two disjoint components. Each component has a `mask_mod(query_position, key_position)`
predicate, which applies in addition to the causal mask, and `iter_tiles`, which covers the unmasked pairs.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from finetune.errors import UserError, format_names

PATTERN_FORMS = ("dense", "band:N", "block:N", "strided:N", "band+strided:N", "block+strided:N", "fixed:N:C")
MIN_WINDOW_TILE_ROWS = 16
MAX_WINDOW_TILE_ROWS = 64  # a tile of r queries computes r + N keys for each, so smaller tiles mask fewer pairs

Tile = tuple[np.ndarray, np.ndarray]  # query positions, and a superset of the key positions that they attend to


@dataclass(frozen=True)
class SlidingWindowPattern:
    """Attends to the last `size` positions, including the query's own."""

    size: int

    def mask_mod(self, query_position: Any, key_position: Any) -> Any:
        return query_position - key_position < self.size

    def iter_tiles(self, start: int, end: int) -> Iterator[Tile]:
        row_count = min(max(self.size, MIN_WINDOW_TILE_ROWS), MAX_WINDOW_TILE_ROWS)
        for tile_start in range(start, end, row_count):
            tile_end = min(tile_start + row_count, end)
            key_start = max(tile_start - self.size + 1, 0)
            yield np.arange(tile_start, tile_end), np.arange(key_start, tile_end)


@dataclass(frozen=True)
class BlockPattern:
    """Attends to the query's block of `size` positions, and to the last `summary_size` of each earlier block."""

    size: int
    summary_size: int = 0

    def is_summary(self, position: Any) -> Any:
        return position % self.size >= self.size - self.summary_size

    def mask_mod(self, query_position: Any, key_position: Any) -> Any:
        return (query_position // self.size == key_position // self.size) | self.is_summary(key_position)

    def iter_tiles(self, start: int, end: int) -> Iterator[Tile]:
        for block_start in range(start - start % self.size, end, self.size):
            block_end = min(block_start + self.size, end)
            summary_positions = np.flatnonzero(self.is_summary(np.arange(block_start)))
            key_positions = np.concatenate([summary_positions, np.arange(block_start, block_end)])
            yield np.arange(max(block_start, start), block_end), key_positions


@dataclass(frozen=True)
class StridedPattern:
    """Attends to every `size`-th earlier position. `include_self` is false if another component has the diagonal."""

    size: int
    include_self: bool = True

    def mask_mod(self, query_position: Any, key_position: Any) -> Any:
        is_on_stride = (query_position - key_position) % self.size == 0
        return is_on_stride & ((query_position != key_position) | self.include_self)

    def iter_tiles(self, start: int, end: int) -> Iterator[Tile]:
        for first_query in range(start, min(start + self.size, end)):
            yield np.arange(first_query, end, self.size), np.arange(first_query % self.size, end, self.size)


PatternComponent = SlidingWindowPattern | BlockPattern | StridedPattern
AttentionPattern = tuple[PatternComponent, ...]  # empty for dense attention


@cache
def parse_pattern(text: str) -> AttentionPattern:
    """Parse one of `PATTERN_FORMS`. Raise `UserError` for any other `text`."""
    name, *arguments = text.split(":")
    sizes = [int(argument) if re.fullmatch(r"[1-9][0-9]{0,6}", argument) else None for argument in arguments]
    match name, sizes:
        case "dense", []:
            return ()
        case "band", [int(size)]:
            return (SlidingWindowPattern(size),)
        case "block", [int(size)]:
            return (BlockPattern(size),)
        case "strided", [int(size)]:
            return (StridedPattern(size),)
        case "band+strided", [int(size)]:
            return SlidingWindowPattern(size), StridedPattern(size, include_self=False)
        case "block+strided", [int(size)]:
            return BlockPattern(size), StridedPattern(size, include_self=False)
        case "fixed", [int(size), int(summary_size)] if summary_size <= size:
            return (BlockPattern(size, summary_size),)
    raise UserError(
        f"Invalid attention pattern '{text}'. Expected one of {format_names(PATTERN_FORMS)}, with 1 ≤ C ≤ N."
    )


def is_dense(pattern: AttentionPattern, seq_len: int) -> bool:
    """Return whether `pattern` equals causal attention on sequences of up to `seq_len` tokens."""
    return not pattern or (not isinstance(pattern[0], StridedPattern) and seq_len <= pattern[0].size)


def compute_mean_key_count(pattern: AttentionPattern, seq_len: int) -> float:
    """Return the mean number of keys per query in a sequence of `seq_len` tokens."""
    if not pattern:
        return (seq_len + 1) / 2
    pair_count = 0
    for component in pattern:
        for query_positions, key_positions in component.iter_tiles(0, seq_len):
            is_causal = key_positions <= query_positions[:, None]
            pair_count += int((is_causal & component.mask_mod(query_positions[:, None], key_positions)).sum())
    return pair_count / seq_len
