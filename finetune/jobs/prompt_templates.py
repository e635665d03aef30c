"""Formats a row as the candidate continuations whose likelihoods are compared."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from finetune.data.labeled.records import Record
from finetune.data.labeled.targets import SingleLabelTarget
from finetune.errors import UserError, format_names, format_suggestion
from finetune.recipe import PromptConfig
from finetune.transforms.requests import Candidate

_FIELD_PATTERN = re.compile(r"\{(\w+)\}")
_ANSWER_FIELD = "{answer}"
_DEFAULT_TEMPLATES: dict[tuple[str, ...], str] = {  # by a row's roles, excluding `choices`
    ("text",): "Text: {text}\nLabel: {answer}",
    ("premise", "hypothesis"): "Premise: {premise}\nHypothesis: {hypothesis}\nLabel: {answer}",
    ("text_a", "text_b"): "First text: {text_a}\nSecond text: {text_b}\nLabel: {answer}",
    ("context", "question"): "{context}\nQuestion: {question}\nAnswer: {answer}",
    ("context",): "{context} {answer}",
    ("question",): "Question: {question}\nAnswer: {answer}",
}


@dataclass(frozen=True)
class PromptTemplate:
    """A template split at its answer field. The answer and the text after it are scored."""

    context_template: str
    suffix_template: str
    words: list[str] | None  # the answer text of each class; None if a row's choices are its answers
    blank: str | None  # the marker in a row's text that the answer replaces; only the text after it is scored

    @classmethod
    def from_config(cls, prompt_config: PromptConfig, roles: Sequence[str]) -> Self:
        """Parse a template.

        Args:
            prompt_config: The result of `resolve_prompt_config`.
            roles: The roles that the rows have.

        Returns:
            The template. Without an answer field or `prompt.blank`, the answer is appended.

        Raises:
            UserError: If the template has an unknown field, no text field, or several answer fields.
        """
        template = prompt_config.template or ""
        text_roles = _get_text_roles(roles)
        valid_fields = text_roles if prompt_config.blank else (*text_roles, "answer")
        fields = _FIELD_PATTERN.findall(template)
        for field in fields:
            if field not in valid_fields:
                suggestion = format_suggestion(field, valid_fields)
                raise UserError(f"prompt.template: {{{field}}} is not one of {format_names(valid_fields)}.{suggestion}")
        if fields.count("answer") > 1 or set(fields).isdisjoint(text_roles):
            raise UserError(
                f"prompt.template must contain one or more of {format_names(text_roles)} in braces, "
                f"and {_ANSWER_FIELD} once."
            )
        if _ANSWER_FIELD not in template and not prompt_config.blank:
            template = f"{template} {_ANSWER_FIELD}"
        context_template, _, suffix_template = template.partition(_ANSWER_FIELD)
        return cls(context_template, suffix_template, list(prompt_config.words.values()) or None, prompt_config.blank)

    @property
    def template_prefix(self) -> str:
        """The text before the first field, which all contexts share."""
        return _FIELD_PATTERN.split(self.context_template)[0]

    def get_answers(self, record: Record) -> list[str]:
        """Return the possible answer texts of `record`, in label order."""
        return self.words or list(record.inputs["choices"])

    def build_candidates(self, record: Record) -> list[Candidate]:
        """Return a candidate per answer. Raise `UserError` if `record` lacks the blank marker, or text after it."""
        context = _fill_fields(self.context_template, record)
        suffix = _fill_fields(self.suffix_template, record)
        if self.blank is None:
            return [Candidate(context, answer + suffix) for answer in self.get_answers(record)]
        context, _, suffix = context.partition(self.blank)
        if not suffix.strip():
            raise UserError(f"{record.location}: this row has no '{self.blank}' with text after it (prompt.blank).")
        return [Candidate(context + answer, f" {suffix.strip()}") for answer in self.get_answers(record)]


def resolve_prompt_config(prompt_config: PromptConfig, target: SingleLabelTarget, roles: Sequence[str]) -> PromptConfig:
    """Resolve the default template and the answer text of each class.

    Args:
        prompt_config: The recipe's prompt section.
        target: The task's target.
        roles: The roles that the rows have.

    Returns:
        A copy of `prompt_config` with `template` set, and with an entry in `words` for each class, in label order.

    Raises:
        UserError: If `prompt.words` has an unknown label or duplicate values, or the task has no classes.
    """
    template = prompt_config.template
    text_roles = _get_text_roles(roles)
    if template is None:
        template = (
            " ".join(f"{{{role}}}" for role in text_roles) if prompt_config.blank else _DEFAULT_TEMPLATES[text_roles]
        )
    return prompt_config.replace(template=template, words=target.resolve_verbalizers(prompt_config.words))


def _get_text_roles(roles: Sequence[str]) -> tuple[str, ...]:
    return tuple(role for role in roles if role != "choices")


def _fill_fields(template: str, record: Record) -> str:
    return _FIELD_PATTERN.sub(lambda match: record.inputs[match[1]], template)


def split_last_word(text: str) -> Candidate:
    """Return `text` with its last space and the word after it as the continuation, as in LAMBADA."""
    context, space, word = text.rpartition(" ")
    return Candidate(context, space + word)
