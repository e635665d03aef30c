"""Stores many examples compactly. As Python lists they would take 40 bytes per token."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, overload

from finetune.transforms.base import Example

# `default` converts NumPy integers, which a custom transform may return.
_encode_json = json.JSONEncoder(separators=(",", ":"), default=int).encode


class LazyExamples(Sequence[Example]):
    """A sequence that builds each example on access."""

    @abstractmethod
    def get_example(self, index: int) -> Example:
        """Return the example at `index`, or raise `IndexError`."""

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return list(map(self.get_example, range(len(self))[index]))
        return self.get_example(index)


@dataclass
class SerializedExamples(LazyExamples):
    """Examples as JSON strings, with their statistics."""

    json_strings: list[str] = field(default_factory=list, repr=False)
    lengths: list[int] = field(default_factory=list, repr=False)  # of each example's longest sequence
    token_count: int = 0
    max_tree_size: int = 0  # the token count of the largest window, with all of its branches
    truncated_count: int = 0
    windowed_count: int = 0  # the examples that have more than one window

    @classmethod
    def from_examples(cls, examples: Iterable[Example]) -> Self:
        """Serialize `examples`, holding one at a time in memory."""
        serialized_examples = cls()
        for example in examples:
            windows = example.windows
            trees = [(window.prefix, window.branches) for window in windows]
            serialized_examples.json_strings.append(_encode_json([example.truncated, *trees]))
            serialized_examples.lengths.append(example.max_sequence_length)
            serialized_examples.token_count += example.size
            serialized_examples.max_tree_size = max(
                serialized_examples.max_tree_size, *(window.size for window in windows)
            )
            serialized_examples.truncated_count += example.truncated
            serialized_examples.windowed_count += bool(example.extra_windows)
        return serialized_examples

    def __len__(self) -> int:
        return len(self.json_strings)

    def get_example(self, index: int) -> Example:
        truncated, *trees = json.loads(self.json_strings[index])
        return Example.over([Example(prefix, branches) for prefix, branches in trees], truncated)

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 of all examples. Runs store it, so the serialized bytes must not change."""
        digest = hashlib.sha256()
        for json_string in self.json_strings:
            digest.update(json_string.encode())
        return digest.hexdigest()
