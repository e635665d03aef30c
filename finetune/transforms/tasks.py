"""The four input transformations of the GPT-1 paper (section 3.3 and figure 1)."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from finetune.errors import UserError
from finetune.transforms.base import Example, Transform
from finetune.transforms.truncation import compute_max_tokens, truncate_texts, truncate_tokens


class Classification(Transform):
    """Builds the sequence: start, text, extract."""

    roles = ("text",)

    def __call__(self, text: str) -> Example:
        """Return the example for `text`. Raise `UserError` if it is not a string."""
        return self._build_example(self.tokenizer.encode(text))

    def _encode_rows(self, rows: Sequence[Mapping[str, Any]]) -> Iterable[Example]:
        """Bypass `__call__`, whose per-row overhead is significant for short texts on a GPU."""
        if type(self).__call__ is not Classification.__call__:
            return super()._encode_rows(rows)
        return map(self._build_example, self.tokenizer.encode_batch([row["text"] for row in rows]))

    def _build_example(self, text_ids: list[int]) -> Example:
        token_budget = self.max_length - 2
        if len(text_ids) <= token_budget:
            return Example([self.start], [[*text_ids, self.extract]])
        windows, truncated = truncate_texts([text_ids], token_budget, self.truncation)
        return Example.over([self._build_example(window_ids) for (window_ids,) in windows], truncated)


class Entailment(Transform):
    """Builds the sequence: start, premise, delimiter, hypothesis, extract."""

    roles = ("premise", "hypothesis")

    def __call__(self, premise: str, hypothesis: str) -> Example:
        """Return the example for `premise` and `hypothesis`. Raise `UserError` if one is not a string."""
        windows, truncated = self.fit_windows(premise, hypothesis, controls=3)
        trees = [
            Example([self.start], [[*premise_ids, self.delimiter, *hypothesis_ids, self.extract]])
            for premise_ids, hypothesis_ids in windows
        ]
        return Example.over(trees, truncated)


class Similarity(Transform):
    """Builds two sequences: start, text_a, delimiter, text_b, extract; and the same with the texts swapped."""

    roles = ("text_a", "text_b")

    def __call__(self, text_a: str, text_b: str) -> Example:
        """Return the example for `text_a` and `text_b`. Raise `UserError` if one is not a string."""
        windows, truncated = self.fit_windows(text_a, text_b, controls=3)
        trees = []
        for a_ids, b_ids in windows:
            branch = [*a_ids, self.delimiter, *b_ids, self.extract]
            swapped_branch = [*b_ids, self.delimiter, *a_ids, self.extract]
            trees.append(Example([self.start], [branch, swapped_branch]))
        return Example.over(trees, truncated)


class MultipleChoice(Transform):
    """Builds one sequence per choice: start, context and question, delimiter, choice, extract."""

    roles = ("context", "question", "choices")
    optional_roles = ("context", "question")
    scores_choices = True

    def __call__(self, context: str = "", question: str = "", choices: Sequence[str] = ()) -> Example:
        """Build the example for one question.

        Args:
            context: The passage, which is truncated before the question and the choices are.
            question: The question, which is joined to `context` with a space.
            choices: The possible answers.

        Returns:
            An example with one branch per choice.

        Raises:
            UserError: If there are fewer than two choices, or a text is not a string.
        """
        if isinstance(choices, str) or len(choices) < 2:
            raise UserError(f"choices must be a list of at least two choices, got {choices!r}.")
        encode = self.tokenizer.encode
        context_ids = encode(context)
        question_ids = encode(f" {question}" if context and question else question)
        choice_token_lists = [encode(choice) for choice in choices]

        # The question and the longest choice have priority, and the context gets the rest of the budget.
        token_budget = self.max_length - 3
        max_choice_length = max(map(len, choice_token_lists))
        max_tokens = compute_max_tokens([len(question_ids), max_choice_length], token_budget)
        context_budget = token_budget - min(len(question_ids), max_tokens) - min(max_choice_length, max_tokens)
        windows, is_context_truncated = truncate_texts([context_ids], context_budget, self.truncation)
        truncated = is_context_truncated or len(question_ids) + max_choice_length > token_budget

        question_ids = truncate_tokens(question_ids, max_tokens, self.truncation)
        branches = [
            [*truncate_tokens(choice_ids, max_tokens, self.truncation), self.extract]
            for choice_ids in choice_token_lists
        ]
        trees = [
            Example([self.start, *window_ids, *question_ids, self.delimiter], branches) for (window_ids,) in windows
        ]
        return Example.over(trees, truncated)


TASKS: dict[str, type[Transform]] = {
    "classification": Classification,
    "entailment": Entailment,
    "similarity": Similarity,
    "multiple_choice": MultipleChoice,
}
