"""Tokenized documents as pre-training examples. No example contains tokens of two documents."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from finetune.data.corpus.token_store import TokenStore
from finetune.errors import UserError
from finetune.transforms import Example
from finetune.transforms.serialization import LazyExamples

MAX_HOLDOUT_TOKENS = 500_000  # a fixed fraction of a large corpus would take hours to evaluate


@dataclass(frozen=True, eq=False)
class Corpus(LazyExamples):
    """Sequences over a `TokenStore`.

    A long document is split into sequences that overlap by one token, so that each token is predicted once.
    """

    store: TokenStore
    document_indices: np.ndarray  # [sequence_count]
    offsets: np.ndarray  # [sequence_count], the start of each sequence within its document
    lengths: np.ndarray  # [sequence_count]
    excluded_document_count: int = 0  # the number of documents excluded because another split contains them

    @classmethod
    def from_token_store(cls, store: TokenStore, max_length: int) -> Self:
        """Split every document of `store` into sequences of at most `max_length` tokens."""
        document_lengths = np.diff(store.documents["end"], prepend=0)
        stride = max_length - 1
        sequence_counts = (document_lengths - 2) // stride + 1
        document_indices = np.arange(len(document_lengths)).repeat(sequence_counts)
        first_sequence_indices = sequence_counts.cumsum() - sequence_counts
        offsets = (np.arange(len(document_indices)) - first_sequence_indices[document_indices]) * stride
        lengths = np.minimum(document_lengths[document_indices] - offsets, max_length)
        return cls(store, document_indices, offsets, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def get_example(self, index: int) -> Example:
        """Return the sequence at `index` as an example with one branch."""
        document_index = self.document_indices[index]
        document_start = self.store.documents["end"][document_index - 1] if document_index else 0
        start = document_start + self.offsets[index]
        return Example([], [self.store.tokens[start : start + self.lengths[index]].tolist()])

    @property
    def token_count(self) -> int:
        """The number of predicted tokens, which excludes the first of each sequence."""
        return int(self.lengths.sum()) - len(self)

    @property
    def document_count(self) -> int:
        """The number of documents that have a sequence in this corpus."""
        return int(np.count_nonzero(np.diff(self.document_indices))) + 1

    @property
    def document_digests(self) -> np.ndarray:
        """The digest of each sequence's document, of shape [sequence_count]."""
        return self.store.documents["digest"][self.document_indices]

    def exclude_documents(self, other: "Corpus") -> Self:
        """Return this corpus without the documents that `other` contains."""
        is_shared = np.isin(self.document_digests, other.document_digests)
        excluded_count = self.excluded_document_count + int(np.count_nonzero(self.offsets[is_shared] == 0))
        return replace(self._select_examples(np.flatnonzero(~is_shared)), excluded_document_count=excluded_count)

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of the sequences. Runs store it, so the hashed bytes must not change."""
        digest = hashlib.sha256()
        for values in (self.document_digests, self.offsets, self.lengths):
            digest.update(values.astype("<u8").data)
        return digest.hexdigest()

    def split_train_validation(self, holdout_size: float, seed: int) -> tuple[Self, Self]:
        """Hold out whole documents, or the end of a document that is too long. Duplicates stay in one split.

        Args:
            holdout_size: A fraction of the tokens if below 1, and otherwise a number of sequences.
            seed: The seed of the document order.

        Returns:
            The training corpus and the validation corpus.

        Raises:
            UserError: If no sequence would remain for training.
        """
        # Multiplying by an odd number permutes the digests and keeps equal digests equal.
        sort_keys = self.document_digests * (np.random.PCG64(seed).random_raw(1) | 1)
        sorted_indices = np.lexsort((-self.offsets, sort_keys))
        sort_keys = sort_keys[sorted_indices]
        offsets = self.offsets[sorted_indices]
        if holdout_size < 1:
            requested_tokens = min(holdout_size * self.token_count, MAX_HOLDOUT_TOKENS)
            cumulative_tokens = (self.lengths[sorted_indices] - 1).cumsum()
            requested_count = int(np.searchsorted(cumulative_tokens, requested_tokens)) + 1
        else:
            requested_count = round(holdout_size)
        last_index = min(requested_count, len(self)) - 1
        holdout_count = int(np.searchsorted(sort_keys, sort_keys[last_index], "right"))
        if holdout_count > min(2 * requested_count, len(self) - 1):
            is_last_sequence = (sort_keys == sort_keys[last_index]) & (offsets == offsets[last_index])
            holdout_count = int(np.flatnonzero(is_last_sequence)[-1]) + 1
        if holdout_count == len(self):
            raise UserError(
                f"Cannot hold out validation text from {len(self):,} sequences of {self.token_count:,} tokens. "
                "Add text, lower data.max_length or data.holdout, or set data.validation."
            )
        train_corpus = replace(
            self._select_examples(sorted_indices[holdout_count:]), excluded_document_count=self.excluded_document_count
        )
        return train_corpus, self._select_examples(sorted_indices[:holdout_count])

    def _select_examples(self, indices: np.ndarray) -> Self:
        indices = np.sort(indices)
        return type(self)(self.store, self.document_indices[indices], self.offsets[indices], self.lengths[indices])
