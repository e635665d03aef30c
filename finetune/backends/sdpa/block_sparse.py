"""Gathers a sparse pattern's tiles over a whole batch, and stacks tiles of similar size for one batched matmul."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.architecture.patterns import PatternComponent
from finetune.model.batch import PackedBatch
from finetune.model.transfer import copy_to_device
from finetune.transforms import Example

MASK_VALUE = -1e30  # finite, so that a query without keys in one component gets weight 0 there, not NaN
SIZE_BUCKET_RATIO = 1.3  # tiles whose sizes are within this factor are padded to one shape
MAX_CPU_STACK_PAIRS = 2**17  # per head, so that a stack's scores fit in the CPU cache
PADDING_INDEX = -1


@dataclass(frozen=True)
class BlockSparseLayout:
    masks: list[Tensor]  # one additive mask per stack, [tile_count, 1, query_count, key_count]
    query_indices: Tensor  # the token index of each query of each tile, for all stacks in order
    key_indices: Tensor
    inverse_indices: Tensor  # [token_count], each token's index in `query_indices`


def get_block_sparse_layout(batch: PackedBatch, component: PatternComponent) -> BlockSparseLayout:
    key = BlockSparseLayout, component
    if key not in batch.attention_metadata:
        batch.attention_metadata[key] = _build_layout(batch, component)
    return batch.attention_metadata[key]


def _build_layout(batch: PackedBatch, component: PatternComponent) -> BlockSparseLayout:
    tiles_by_size = defaultdict(list)
    for token_indices, start in iter_sequences(batch.layout.examples):
        for tile in component.iter_tiles(start, len(token_indices)):
            size_bucket = tuple(int(math.log(len(positions), SIZE_BUCKET_RATIO)) for positions in tile)
            tiles_by_size[size_bucket].append([token_indices[positions] for positions in tile])

    position_ids, device = batch.layout.position_ids.astype(np.int32), batch.device
    masks: list[Tensor] = []
    query_stacks, key_stacks = [], []
    for tiles in tiles_by_size.values():
        queries, keys = (_stack_padded(indices) for indices in zip(*tiles, strict=True))
        query_positions, key_positions = position_ids[queries][:, :, None], position_ids[keys][:, None]
        mask = component.mask_mod(query_positions, key_positions) & (key_positions <= query_positions)
        mask &= (keys != PADDING_INDEX)[:, None]
        mask[:, :, 0] |= queries == PADDING_INDEX  # fused kernels may return NaN for a fully masked row
        max_tile_count = max(1, MAX_CPU_STACK_PAIRS // mask[0].size) if device.type == "cpu" else len(mask)
        masks += torch.where(copy_to_device(mask, device)[:, None], 0.0, MASK_VALUE).split(max_tile_count)
        query_stacks.append(queries.ravel())
        key_stacks.append(keys.ravel())

    query_indices, key_indices = np.concatenate(query_stacks), np.concatenate(key_stacks)
    inverse_indices = query_indices.argsort()[-len(position_ids) :]  # padding sorts first
    index_arrays = query_indices.clip(0), key_indices.clip(0), inverse_indices
    return BlockSparseLayout(masks, *(copy_to_device(indices, device) for indices in index_arrays))


def iter_sequences(examples: Sequence[Example]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield each sequence's token indices, and its first position that no earlier sequence shares."""
    offset = 0
    for example in examples:
        prefix_indices = np.arange(offset, offset + len(example.prefix))
        offset += len(prefix_indices)
        for branch_index, branch in enumerate(example.branches):
            token_indices = np.concatenate([prefix_indices, np.arange(offset, offset + len(branch))])
            yield token_indices, len(prefix_indices) if branch_index else 0
            offset += len(branch)


def _stack_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    stacked_arrays = np.full((len(arrays), max(map(len, arrays))), PADDING_INDEX)
    for row, array in zip(stacked_arrays, arrays, strict=True):
        row[: len(array)] = array
    return stacked_arrays
