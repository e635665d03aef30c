"""The token tree that represents an example of any task, and the base class of the transforms that build it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

from finetune.errors import UserError, format_names
from finetune.transforms.tokenizer import Tokenizer
from finetune.transforms.truncation import Truncation, compute_max_tokens, truncate_texts

MIN_LENGTH = 5  # three control tokens, and one token of each of two texts
ENCODE_BATCH_SIZE = 1024  # rows
TOKEN_TREES_COLUMN = "token_trees"  # also a parameter of `Model.forward`, so that transformers' Trainer keeps it


@dataclass(frozen=True, slots=True)
class Example:
    """A token tree. The decoder computes the prefix once, and each branch is pooled at its last token.

    Args:
        prefix: The token ids that all sequences start with.
        branches: The remaining token ids of each sequence.
        truncated: Whether any token of the input was dropped.
        extra_windows: The windows after the first, for a long text. The logits of all windows are averaged.

    Raises:
        UserError: If `branches` or one of its items is empty, or the windows differ in their branch counts.
    """

    prefix: list[int]
    branches: list[list[int]]
    truncated: bool = False
    extra_windows: tuple["Example", ...] = ()

    def __post_init__(self) -> None:
        if not self.branches or not all(self.branches):
            raise UserError("Example.branches must have at least one branch, and each branch at least one token.")
        for window in self.extra_windows:
            if len(window.branches) != len(self.branches):
                raise UserError(
                    "All windows of an Example must have the same number of branches, "
                    f"got {len(self.branches)} and {len(window.branches)}."
                )

    @classmethod
    def over(cls, windows: Sequence["Example"], truncated: bool = False) -> "Example":
        """Combine the windows of one long input.

        Args:
            windows: One tree for each window.
            truncated: Whether any token of the input is in no window.

        Returns:
            The first window, with the others in `extra_windows`.

        Raises:
            UserError: If the windows differ in their branch counts.
        """
        first_window, *other_windows = windows
        return cls(first_window.prefix, first_window.branches, truncated, tuple(other_windows))

    @property
    def windows(self) -> list["Example"]:
        """Each window as a separate tree."""
        return [Example(self.prefix, self.branches), *self.extra_windows] if self.extra_windows else [self]

    @property
    def sequences(self) -> list[list[int]]:
        """The prefix concatenated with each branch, for each window."""
        return [window.prefix + branch for window in (self, *self.extra_windows) for branch in window.branches]

    @property
    def max_sequence_length(self) -> int:
        """The length of the longest sequence."""
        return max(len(window.prefix) + max(map(len, window.branches)) for window in (self, *self.extra_windows))

    @property
    def size(self) -> int:
        """The number of tokens that the decoder computes."""
        token_count = len(self.prefix)
        for branch in self.branches:  # three times faster than `sum` on so few items
            token_count += len(branch)
        for window in self.extra_windows:
            token_count += window.size
        return token_count


class Transform(ABC):
    """Converts one row's texts to an `Example`. For a custom task, set `roles` and implement `__call__`.

    Args:
        tokenizer: The model's tokenizer.
        max_length: The maximum length of a sequence, with its control tokens. By default, the model's context length.
        truncation: Which tokens of a longer input are kept.

    Raises:
        UserError: If `max_length` is out of range or `truncation` is unknown.
    """

    roles: ClassVar[tuple[str, ...]]  # the keyword arguments of `__call__`
    optional_roles: ClassVar[tuple[str, ...]] = ()
    scores_choices: ClassVar[bool] = False  # one score per branch; otherwise the branches' hidden states are summed

    def __init__(self, tokenizer: Tokenizer, max_length: int | None = None, truncation: Truncation = "head") -> None:
        self.tokenizer = tokenizer
        self.max_length = tokenizer.context if max_length is None else max_length
        self.truncation = truncation
        self.start, self.delimiter, self.extract = tokenizer.control_ids
        if not MIN_LENGTH <= self.max_length <= tokenizer.context:
            raise UserError(
                f"max_length must be from {MIN_LENGTH} to {tokenizer.context} tokens for this model, got {max_length}."
            )
        if truncation not in get_args(Truncation):
            raise UserError(f"truncation must be one of {format_names(get_args(Truncation))}, got '{truncation}'.")

    @classmethod
    def from_pretrained(cls, model: str | Path, max_length: int | None = None, truncation: Truncation = "head") -> Self:
        """Create the transform for a pretrained model, without loading its weights.

        Args:
            model: A Hub id or a model directory.
            max_length: The maximum length of a sequence. By default, the model's context length.
            truncation: Which tokens of a longer input are kept.

        Returns:
            The transform.

        Raises:
            UserError: If the tokenizer cannot be loaded, or `max_length` or `truncation` is invalid.
        """
        return cls(Tokenizer.from_pretrained(model), max_length, truncation)

    @abstractmethod
    def __call__(self, *args: Any, **texts: Any) -> Example:
        """Return the example for one row, given one argument for each of `roles`."""

    def fit(self, *texts: str, controls: int) -> tuple[list[list[int]], bool]:
        """Tokenize `texts`, and truncate them to fit in one sequence.

        Args:
            *texts: The texts of the sequence.
            controls: The number of control tokens in the sequence.

        Returns:
            The token ids of each text, and whether any token was dropped.

        Raises:
            UserError: If a text is not a string.
        """
        windows, truncated = self.fit_windows(*texts, controls=controls)
        return windows[0], truncated or len(windows) > 1

    def fit_windows(self, *texts: str, controls: int) -> tuple[list[list[list[int]]], bool]:
        """Tokenize `texts`, and split them into windows that each fit in one sequence.

        Args:
            *texts: The texts of the sequence.
            controls: The number of control tokens in the sequence.

        Returns:
            For each window the token ids of each text, and whether any token is in no window. There is one window
            unless `truncation` is "windows".

        Raises:
            UserError: If a text is not a string.
        """
        token_lists = list(map(self.tokenizer.encode, texts))
        lengths = list(map(len, token_lists))
        token_budget = self.max_length - controls
        if sum(lengths) <= token_budget:
            return [token_lists], False
        return truncate_texts(token_lists, compute_max_tokens(lengths, token_budget), self.truncation)

    def encode_all(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Example]:
        """Transform rows lazily, and tokenize their texts in batches on all CPU cores.

        Args:
            rows: For each row, the keyword arguments of `__call__`.

        Returns:
            The example of each row, in order.

        Raises:
            UserError: While iterating, if a row is invalid.
        """
        return chain.from_iterable(map(self._encode_rows, batched(rows, ENCODE_BATCH_SIZE)))

    def encode_batch(
        self, batch: Mapping[str, Sequence[Any]], columns: Mapping[str, str] | None = None
    ) -> dict[str, list[Any]]:
        """Transform a batch of columns, as `datasets.Dataset.map(..., batched=True)` passes it.

        Args:
            batch: Column name → the value of each row.
            columns: Role → its column name, if that differs from the role's name.

        Returns:
            The columns `token_trees`, with each row's windows as [prefix, *branches], and `truncated`.

        Raises:
            UserError: If a role is unknown or has no column, or a row is invalid.
        """
        columns = columns or {}
        if unknown_roles := columns.keys() - set(self.roles):
            raise UserError(
                f"columns has the unknown roles {format_names(unknown_roles)}. Use {format_names(self.roles)}."
            )
        values_by_role = {}
        for role in self.roles:
            column_name = columns.get(role, role)
            if column_name in batch:
                values_by_role[role] = batch[column_name]
            elif role in columns or role not in self.optional_roles:
                raise UserError(
                    f"The batch has no column '{column_name}', only {format_names(batch)}. Name the column of the "
                    f"role: dataset.map(..., fn_kwargs={{'columns': {{'{role}': COLUMN}}}})."
                )
        if any(isinstance(values, str) for values in values_by_role.values()):
            raise UserError("encode_batch takes a list of values for each column. Pass batched=True to dataset.map.")
        values_by_row = zip(*values_by_role.values(), strict=True)
        rows = (dict(zip(values_by_role, values, strict=True)) for values in values_by_row)
        examples = list(self.encode_all(rows))
        return {
            TOKEN_TREES_COLUMN: [[[tree.prefix, *tree.branches] for tree in example.windows] for example in examples],
            "truncated": [example.truncated for example in examples],
        }

    def _encode_rows(self, rows: Sequence[Mapping[str, Any]]) -> Iterable[Example]:
        texts = [value for row in rows for value in row.values() if isinstance(value, str)]
        cached_transform = copy.copy(self)
        cached_transform.tokenizer = self.tokenizer.with_encoding_cache(texts)
        return (cached_transform(**row) for row in rows)


def get_common_prefix_length(*sequences: Sequence[int]) -> int:
    """Return the number of leading tokens that are equal in all `sequences`."""
    for position, token_ids in enumerate(zip(*sequences, strict=False)):
        if len(set(token_ids)) > 1:
            return position
    return min(map(len, sequences))
