"""Tokenizes log-likelihood requests, and builds the tree that computes each shared token once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from finetune.transforms.base import Example, get_common_prefix_length
from finetune.transforms.tokenizer import Tokenizer


class Candidate(NamedTuple):
    """One possible answer to a row. Its score is the likelihood of `continuation` given `context`."""

    context: str
    continuation: str


class Likelihood(NamedTuple):
    """The score of one continuation."""

    log_probability: float
    token_count: int
    is_greedy: bool  # whether greedy decoding would produce the continuation


@dataclass(frozen=True, slots=True)
class TokenizedRequest:
    """The token ids of each candidate of one row."""

    contexts: list[list[int]]
    continuations: list[list[int]]
    truncated: bool = False

    def has_prefix(self, prefix_ids: list[int]) -> bool:
        """Return whether every context starts with `prefix_ids` and has at least one more token."""
        prefix_length = len(prefix_ids)
        return all(len(context) > prefix_length and context[:prefix_length] == prefix_ids for context in self.contexts)

    def build_tree(self, past_length: int = 0) -> tuple[Example, list[list[int]]]:
        """Build the decoder's input. A continuation's last token is only predicted, so it is not in the tree.

        Args:
            past_length: The number of leading tokens to omit, because they are in the KV cache.

        Returns:
            The tree, and for each continuation the indices of the tree's tokens that predict its tokens.
        """
        sequences = [
            (context[past_length:] + continuation)[:-1]
            for context, continuation in zip(self.contexts, self.continuations, strict=True)
        ]
        prefix = sequences[0][: get_common_prefix_length(*sequences)]
        tree_size = len(prefix)
        branch_starts = {}
        source_indices = []
        for sequence, continuation in zip(sequences, self.continuations, strict=True):
            branch = tuple(sequence[len(prefix) :])
            if branch not in branch_starts:
                branch_starts[branch] = tree_size
                tree_size += len(branch)
            branch_start = branch_starts[branch]
            token_indices = [*range(len(prefix)), *range(branch_start, branch_start + len(branch))]
            source_indices.append(token_indices[-len(continuation) :])
        branches = [list(branch) for branch in branch_starts if branch]
        tree = Example(prefix, branches) if branches else Example([], [prefix])
        return tree, source_indices


class _CandidateTexts(NamedTuple):
    prefixed_context: str  # with the few-shot prefix
    context: str  # without trailing whitespace
    full_text: str  # the context and the continuation
    continuation: str  # with the context's trailing whitespace


@dataclass(frozen=True)
class RequestEncoder:
    """Tokenizes candidates, and splits their tokens between context and continuation as lm-evaluation-harness does."""

    tokenizer: Tokenizer
    fewshot_prefix: str  # precedes every context
    prompt_prefix_ids: list[int]  # precedes `fewshot_prefix`
    empty_token_id: int  # replaces an empty context or continuation
    max_length: int

    def get_shared_prefix_ids(self, template_prefix: str) -> list[int]:
        """Return the token ids that start every request whose context starts with `template_prefix`.

        The last token is omitted, since the tokenizer may merge it with the text that follows.
        """
        return self.prompt_prefix_ids + self.tokenizer.encode(self.fewshot_prefix + template_prefix)[:-1]

    def encode(self, rows: Sequence[Sequence[Candidate]]) -> Iterator[TokenizedRequest]:
        """Tokenize candidates.

        Args:
            rows: The candidates of each row.

        Yields:
            One request for each row, truncated to `max_length`.
        """
        texts_by_row = [list(map(self._build_texts, candidates)) for candidates in rows]
        tokenizer = self.tokenizer.with_encoding_cache(
            text
            for row_texts in texts_by_row
            for texts in row_texts
            for text in (texts.prefixed_context, texts.context, texts.full_text)
        )
        for row_texts in texts_by_row:
            contexts, continuations = [], []
            for texts in row_texts:
                context_ids = self.prompt_prefix_ids + tokenizer.encode(texts.prefixed_context)
                contexts.append(context_ids or [self.empty_token_id])
                continuations.append(_encode_continuation(tokenizer, texts) or [self.empty_token_id])
            yield self._truncate_request(contexts, continuations)

    def _build_texts(self, candidate: Candidate) -> _CandidateTexts:
        context = candidate.context.rstrip()
        full_text = candidate.context + candidate.continuation
        return _CandidateTexts(self.fewshot_prefix + context, context, full_text, full_text[len(context) :])

    def _truncate_request(self, contexts: list[list[int]], continuations: list[list[int]]) -> TokenizedRequest:
        """Drop the same number of leading tokens from every context, so that they still share a prefix."""
        max_input_length = max(
            len(context) + len(continuation) - 1 for context, continuation in zip(contexts, continuations, strict=True)
        )
        excess_length = max_input_length - self.max_length
        if excess_length <= 0:
            return TokenizedRequest(contexts, continuations)
        return TokenizedRequest(
            [context[min(excess_length, len(context) - 1) :] for context in contexts],
            [continuation[: self.max_length] for continuation in continuations],
            truncated=True,
        )


def _encode_continuation(tokenizer: Tokenizer, texts: _CandidateTexts) -> list[int]:
    context_ids = tokenizer.encode(texts.context)
    full_ids = tokenizer.encode(texts.full_text)
    if full_ids[: len(context_ids)] == context_ids:
        return full_ids[len(context_ids) :]
    return tokenizer.encode(texts.continuation)  # one token of the full text spans the boundary
