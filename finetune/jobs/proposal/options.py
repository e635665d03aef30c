"""The user's input to a proposal: explicit options, and answers to questions about ambiguous data."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from finetune.errors import UserError

Prompter = Callable[[str, Sequence[str]], int]  # (question, options) → the index of the selected option


@dataclass(frozen=True)
class ProposalOptions:
    """The options of `finetune init`. Unset options are inferred."""

    task: str | None = None
    label_columns: Sequence[str] = ()
    text_columns: Sequence[str] = ()
    choice_columns: Sequence[str] = ()
    has_header: bool | None = None
    encoding: str | None = None
    sheet: str | None = None
    layout: str | None = None
    model: str | None = None
    prompter: Prompter | None = None

    def ask_user[T](self, question: str, alternatives: Mapping[str, T]) -> T:
        """Return the only alternative, or the one that the user selects.

        Args:
            question: A description of the ambiguity.
            alternatives: The command-line flags that select each alternative → its value.

        Raises:
            UserError: If there are several alternatives and no `prompter`. The message lists their flags.
        """
        flags = list(alternatives)
        if len(flags) == 1:
            return alternatives[flags[0]]
        if self.prompter is None:
            raise UserError("\n  ".join([f"{question} Run the command again with one of:", *flags]))
        return alternatives[flags[self.prompter(question, flags)]]


def format_flags(flag: str, values: Sequence[str]) -> str:
    """Return `flag` repeated with each of `values`, quoted for a shell."""
    return " ".join(f"{flag} {shlex.quote(value)}" for value in values)
