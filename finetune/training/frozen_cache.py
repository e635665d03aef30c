"""Computes the output of a decoder's frozen layers once for each input.

An entry is the output for one packed batch, and its key is a digest of everything that determines it. Rounding depends
on a batch's composition, so training examples are computed in groups that depend only on the split. A resumed run,
and a run that shares the store with other seeds, therefore read states bit-identical to an uninterrupted run's.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from finetune.backends.cpu.inference import optimize_for_inference
from finetune.backends.device import DeviceConfig
from finetune.console import ProgressReporter, log_info
from finetune.model.batch import PackedBatch
from finetune.model.decoder import Decoder
from finetune.model.quantization import QuantizedLinear
from finetune.training.activation_store import get_activation_store
from finetune.transforms import Example

GROUP_TOKEN_COUNT = 1024  # independent of `train.token_budget`, which may change on resuming
STATE_DTYPE = torch.float32  # the residual stream's, in every precision


class TreeLocation(NamedTuple):
    entry_key: bytes
    row_offset: int


class FrozenLayerCache:
    """Sets `PackedBatch.frozen_states` from a cache. A batch that is not cached is computed as usual.

    Args:
        decoder: A decoder on the CPU, with `frozen_layer_count` set.
        device_config: Its device and precision.
    """

    def __init__(self, decoder: Decoder, device_config: DeviceConfig) -> None:
        self.decoder, self.device_config = decoder, device_config
        self.store = get_activation_store(device_config.get_available_bytes())
        self.row_bytes = decoder.config.width * STATE_DTYPE.itemsize
        self.tree_locations: dict[bytes, TreeLocation] = {}  # by `_hash_trees` of one training tree

    def add_training_examples(self, examples: Sequence[Example]) -> None:
        """Compute and store the states of every window of `examples`, if they fit in the store."""
        row_count = sum(self._count_rows(tree) for example in examples for tree in example.windows)
        formatted_size = f"{row_count * self.row_bytes / 1e6:,.1f} MB"
        if not self.store.has_capacity(self.row_bytes * row_count):
            log_info(
                f"The frozen layers are recomputed in each epoch: their output ({formatted_size}) does not fit in "
                f"{self.store.directory}. Set FINETUNE_CACHE to a directory on a larger disk."
            )
            return
        decoder = optimize_for_inference(self.decoder, self.device_config)
        stored_row_count = 0
        with ProgressReporter(row_count) as progress, self.device_config.autocast():
            for trees in _iter_tree_groups(examples):
                key = self._compute_key(decoder, trees)
                row_offset = 0
                if key not in self.store:
                    self._compute_entry(key, decoder, PackedBatch.from_examples(trees))
                if key not in self.store:  # the store is full
                    return
                for tree in trees:
                    self.tree_locations.setdefault(_hash_trees([tree]), TreeLocation(key, row_offset))
                    row_offset += self._count_rows(tree)
                stored_row_count += row_offset
                description = (
                    f"caching the frozen layers' output: {stored_row_count / row_count:.0%} of {formatted_size}"
                )
                progress.update(stored_row_count, description)

    def attach_training_states(self, batch: PackedBatch) -> PackedBatch:
        """Return `batch` with its `frozen_states`, if `add_training_examples` has stored all of its trees."""
        trees = batch.layout.examples
        locations = [self.tree_locations.get(_hash_trees([tree])) for tree in trees]
        row_counts = [self._count_rows(tree) for tree in trees]
        states = self._allocate_states(sum(row_counts))
        for location, tree_states in zip(locations, states.split(row_counts), strict=True):
            if location is None or location.entry_key not in self.store:
                return batch
            self.store.read_entry(location.entry_key, location.row_offset * self.row_bytes, _view_bytes(tree_states))
        return replace(batch, frozen_states=states)

    def attach_evaluation_states(self, decoder: Decoder, batch: PackedBatch) -> PackedBatch:
        """Return `batch` with its `frozen_states`, which `decoder`, an inference copy, computes on the first call."""
        key = self._compute_key(decoder, batch.layout.examples)
        if key not in self.store:
            return replace(batch, frozen_states=self._compute_entry(key, decoder, batch))
        states = self._allocate_states(sum(map(self._count_rows, batch.layout.examples)))
        self.store.read_entry(key, 0, _view_bytes(states))
        return replace(batch, frozen_states=states)

    @torch.no_grad()
    def _compute_entry(self, key: bytes, decoder: Decoder, batch: PackedBatch) -> Tensor:
        states = decoder.compute_frozen_states(batch).to(STATE_DTYPE)
        self.store.write_entry(key, _view_bytes(states.contiguous()))
        return states

    def _count_rows(self, tree: Example) -> int:
        return len(tree.branches) if self.decoder.is_frozen else tree.size

    def _allocate_states(self, row_count: int) -> Tensor:
        return torch.empty(row_count, self.decoder.config.width, dtype=STATE_DTYPE)

    def _compute_key(self, decoder: Decoder, trees: Sequence[Example]) -> bytes:
        return self._model_digest + _hash_trees(trees) + type(decoder.backend).__name__.encode()

    @cached_property
    def _model_digest(self) -> bytes:
        """A digest of the config, the precision and the frozen tensors in memory, regardless of their source files."""
        decoder = self.decoder
        model_config = decoder.config, decoder.frozen_layer_count, self.device_config.precision
        digest = hashlib.sha256(repr(model_config).encode())
        for tensor in _iter_frozen_tensors(decoder):
            digest.update(_view_bytes(tensor.detach().contiguous()))
        return digest.digest()


def _iter_frozen_tensors(decoder: Decoder) -> Iterator[Tensor]:
    """Yield each tensor that `Decoder.compute_frozen_states` reads."""
    if decoder.positions is not None:
        yield decoder.positions
    modules: list[nn.Module] = [decoder.tokens, *decoder.blocks[: decoder.frozen_layer_count].modules()]
    if decoder.is_frozen and decoder.final_norm is not None:
        modules.append(decoder.final_norm)
    for module in modules:
        module = module.to_linear() if isinstance(module, QuantizedLinear) else module
        yield from module.parameters(recurse=False)
        yield from module.buffers(recurse=False)


def _iter_tree_groups(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """Group consecutive windows, holding one group in memory at a time."""
    trees: list[Example] = []
    token_count = 0
    for tree in (tree for example in examples for tree in example.windows):
        if trees and token_count + tree.size > GROUP_TOKEN_COUNT:
            yield trees
            trees, token_count = [], 0
        trees.append(tree)
        token_count += tree.size
    yield trees


def _hash_trees(trees: Sequence[Example]) -> bytes:
    return hashlib.sha256(repr([(tree.prefix, tree.branches) for tree in trees]).encode()).digest()


def _view_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
