"""Packed batches: token trees concatenated without padding between them."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from finetune.model.kv_cache import KVCache
from finetune.model.transfer import copy_to_device
from finetune.transforms import Example

CPU = torch.device("cpu")
DUMMY_EXAMPLE = Example([], [[0, 0]])  # for a sharded process that must join a forward pass and has no input


class TreeLayout:
    """The structure of a batch, as NumPy arrays on the host.

    An example is stored as consecutive segments: its prefix (branch id 0, possibly empty), then each branch. Each
    padding token after the last example is a tree of its own. Token arrays have shape [token_count].
    """

    def __init__(self, examples: Sequence[Example], past_length: int = 0, token_count: int | None = None) -> None:
        self.examples, self.past_length = examples, past_length
        segments = [segment for example in examples for segment in (example.prefix, *example.branches)]
        segment_counts = np.array([len(example.branches) + 1 for example in examples])
        prefix_segments = segment_counts.cumsum() - segment_counts

        self.segment_lengths = np.array([len(segment) for segment in segments])
        self.segment_ends = self.segment_lengths.cumsum()
        self.segment_starts = self.segment_ends - self.segment_lengths
        self.segment_example_ids = np.arange(len(examples)).repeat(segment_counts)
        self.segment_branch_ids = np.arange(len(segments)) - prefix_segments.repeat(segment_counts)
        self.is_branch = self.segment_branch_ids > 0
        self.segment_tree_starts = self.segment_starts[prefix_segments].repeat(segment_counts)
        self.segment_tree_ends = self.segment_ends[prefix_segments + segment_counts - 1].repeat(segment_counts)
        # The number of tokens of the same example that precede the segment in its sequence.
        self.segment_depths = self.segment_lengths[prefix_segments].repeat(segment_counts) * self.is_branch

        real_token_count = int(self.segment_ends[-1])
        self.token_count, self.is_padded = token_count or real_token_count, token_count is not None
        self.padding_indices = np.arange(real_token_count, self.token_count)
        self.input_ids = np.zeros(self.token_count, np.int64)
        self.input_ids[:real_token_count] = np.fromiter(chain.from_iterable(segments), np.int64, real_token_count)
        position_offsets = self.expand_to_tokens(self.segment_depths - self.segment_starts, -self.padding_indices)
        self.position_ids = past_length + np.arange(self.token_count) + position_offsets
        self.max_seq_len = int(self.position_ids.max()) + 1

    def expand_to_tokens(self, segment_values: np.ndarray, padding_values: np.ndarray | int) -> np.ndarray:
        """Repeat each segment's value for each of its tokens, and append `padding_values`."""
        padding = np.broadcast_to(padding_values, self.padding_indices.shape)
        return np.concatenate([segment_values.repeat(self.segment_lengths), padding])


@dataclass(frozen=True)
class PackedBatch:
    """The decoder's input. With a `kv_cache`, every example continues the cached prefix."""

    input_ids: Tensor  # [token_count]
    position_ids: Tensor  # [token_count]
    example_ids: Tensor  # [token_count]
    branch_ids: Tensor  # [token_count], 0 in a prefix
    last_token_indices: Tensor  # [branch_count]
    example_count: int
    max_branch_count: int
    layout: TreeLayout
    kv_cache: KVCache | None = None
    attention_metadata: dict[Hashable, Any] = field(default_factory=dict)  # memoized by the backend, for all layers
    frozen_states: Tensor | None = None  # the result of `Decoder.compute_frozen_states`, if it is cached

    @classmethod
    def from_examples(
        cls,
        examples: Sequence[Example],
        device: torch.device = CPU,
        kv_cache: KVCache | None = None,
        token_count: int | None = None,
    ) -> Self:
        """Pack `examples`. If `token_count` is given, pad the end of the batch to that many tokens."""
        layout = TreeLayout(examples, kv_cache.past_length if kv_cache else 0, token_count)
        token_arrays = [
            layout.input_ids,
            layout.position_ids,
            layout.expand_to_tokens(layout.segment_example_ids, len(examples) + layout.padding_indices),
            layout.expand_to_tokens(layout.segment_branch_ids, 1),
        ]
        input_ids, position_ids, example_ids, branch_ids = copy_to_device(np.stack(token_arrays), device)
        return cls(
            input_ids=input_ids,
            position_ids=position_ids,
            example_ids=example_ids,
            branch_ids=branch_ids,
            last_token_indices=copy_to_device(layout.segment_ends[layout.is_branch] - 1, device),
            example_count=len(examples),
            max_branch_count=int(layout.segment_branch_ids.max()),
            layout=layout,
            kv_cache=kv_cache,
        )

    @property
    def device(self) -> torch.device:
        return self.input_ids.device

    def build_attention_mask(self, queries: slice = slice(None), keys: slice = slice(None)) -> Tensor:
        """Return a boolean [queries, keys] mask: true for earlier tokens of the query's branch or example's prefix."""
        key_branch_ids = self.branch_ids[keys]
        is_same_example = self.example_ids[queries, None] == self.example_ids[keys]
        is_same_sequence = (self.branch_ids[queries, None] == key_branch_ids) | (key_branch_ids == 0)
        return (is_same_example & is_same_sequence).tril((queries.start or 0) - (keys.start or 0))


@dataclass(frozen=True)
class NextTokenTargets:
    """The predictions that the language-model loss scores. Each tensor has shape [prediction_count]."""

    source_indices: Tensor  # the token whose hidden state makes the prediction
    target_ids: Tensor
    weights: Tensor

    @classmethod
    def from_batch(cls, batch: PackedBatch, average_per_sequence: bool = True) -> Self:
        """With `average_per_sequence`, the weighted sum of the token losses is the sum of the sequences' mean losses.

        A prediction in a shared prefix is made once, so it sums the weights of all of the example's branches.
        A padded batch gets one prediction per token, with weight 0 where there is nothing to predict, so that the
        shapes depend on the token count alone.
        """
        layout, is_branch = batch.layout, batch.layout.is_branch
        prediction_counts = np.maximum(layout.segment_depths + layout.segment_lengths - 1, 1)
        segment_weights = np.where(is_branch, 1 / prediction_counts if average_per_sequence else 1.0, 0.0)
        segment_weights[~is_branch] = np.bincount(layout.segment_example_ids, segment_weights)
        has_source = layout.position_ids > layout.past_length
        weights = (layout.expand_to_tokens(segment_weights, 0) * has_source).astype(np.float32)

        token_indices = np.arange(layout.token_count)
        source_indices = token_indices - 1
        last_prefix_indices = layout.segment_tree_starts + layout.segment_depths - 1
        source_indices[layout.segment_starts[is_branch]] = last_prefix_indices[is_branch]
        source_indices = np.where(has_source, source_indices, token_indices)

        selection = slice(None) if layout.is_padded else has_source
        arrays = source_indices, layout.input_ids, weights
        return cls(*(copy_to_device(array[selection], batch.device) for array in arrays))

    def sample_predictions(self, fraction: float, generator: np.random.Generator) -> Self:
        """Return ⌈fraction × prediction_count⌉ predictions, whose weighted loss is an unbiased estimate of the total.

        The cumulative weight is divided into equal strata. One prediction is drawn from each with a probability
        proportional to its weight, and gets the stratum's weight. So the sample covers all sequences evenly and
        skips padding, and its size depends on `prediction_count` alone. The tensors must be on the host.
        """
        sample_count = math.ceil(fraction * len(self.weights))
        if sample_count == len(self.weights):
            return self
        cumulative_weights = self.weights.numpy().cumsum(dtype=np.float64)
        stratum_weight = cumulative_weights[-1] / sample_count
        sample_points = (np.arange(sample_count) + generator.random(sample_count)) * stratum_weight
        indices = torch.from_numpy(np.searchsorted(cumulative_weights[:-1], sample_points, side="right"))
        weights = self.weights.new_full((sample_count,), stratum_weight)
        return type(self)(self.source_indices[indices], self.target_ids[indices], weights)


def split_by_token_budget(examples: Sequence[Example], token_budget: int) -> list[list[int]]:
    """Split the indices of `examples` into few consecutive groups of similar size, of at most `token_budget` tokens.

    An example that exceeds `token_budget` gets a group of its own.
    """
    sizes = [example.size for example in examples]
    group_count = sum(1 for _ in iter_groups(sizes, token_budget))
    balanced_budget = sum(sizes) // max(group_count, 1) + max(sizes, default=0)
    return [list(group) for group in iter_groups(sizes, min(token_budget, balanced_budget))]


def iter_groups(sizes: Sequence[int], max_total: int) -> Iterator[range]:
    """Greedily group consecutive indices while the sum of their `sizes` is at most `max_total`."""
    start = group_total = 0
    for index, size in enumerate(sizes):
        if group_total and group_total + size > max_total:
            yield range(start, index)
            start, group_total = index, 0
        group_total += size
    if group_total:
        yield range(start, len(sizes))
