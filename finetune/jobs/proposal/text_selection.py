"""Assign text columns to the roles of a task, and infer the task from them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from finetune.data.labeled.text_columns import TEXT_NAMES, are_phrases
from finetune.data.readers.table import normalize_column_name
from finetune.jobs.proposal.columns import ColumnProfile
from finetune.jobs.proposal.options import ProposalOptions, format_flags

ENTAILMENT_LABELS = {"entailment", "not entailment", "entails", "contradiction", "supports", "refutes"}
TITLE_NAMES = ("title", "subject", "headline", "summary")
QUESTION_NAMES = ("question", "questions", "stem", "question stem", "question text", "query", "claim")
PASSAGE_NAMES = (
    *("passage", "context", "contexts", "paragraph", "article", "document", "evidence", "story", "abstract", "text"),
)
REPLY_NAMES = ("answer", "response", "sentence", "reply", "candidate")
EXPLANATION_WORDS = ("explanation", "exp", "rationale", "solution", "reason", "reasoning", "justification")
DOMINANT_LENGTH_RATIO = 3  # a column this many times longer than all others is the main text
MAX_ALTERNATIVES = 6

_PAIR_MARKER = re.compile(r"[12]|\b([ab]|left|right|first|second)\b")
_PAIR_STEM = re.compile(r".*(sent|question|text|string|phrase).*")


class TextRoles(NamedTuple):
    """A task, and the columns of each of its text roles."""

    task: str
    columns: dict[str, list[ColumnProfile]]


def list_text_candidates(columns: Sequence[ColumnProfile]) -> list[ColumnProfile]:
    """Return the free-text columns, without names and addresses if there are others, or else any string columns."""
    columns = [column.joined_text for column in columns]
    first_column_by_cells = {tuple(column.cells): column for column in reversed(columns)}
    columns = list(reversed(first_column_by_cells.values()))
    free_texts = [column for column in columns if column.is_free_text]
    string_columns = [
        column for column in columns if not (column.is_numeric or column.is_metadata or column.is_collection)
    ]
    named_strings = [
        column for column in string_columns if column.normalized_name in (*TEXT_NAMES, *QUESTION_NAMES, *PASSAGE_NAMES)
    ]
    main_texts = [
        column
        for column in columns
        if (column in free_texts and not column.is_author_or_location)
        or (column in named_strings and len(column.value_counts) > 1)
    ]
    high_cardinality_strings = [
        column for column in string_columns if not column.has_repeated_values or are_phrases(column.sample_values)
    ]
    return main_texts or free_texts or high_cardinality_strings


def assign_question_roles(texts: Sequence[ColumnProfile], are_explicit: bool) -> dict[str, list[ColumnProfile]]:
    """Return the `context` and `question` columns of a multiple-choice task.

    Unless `are_explicit`, explanations are omitted, since they reveal the answer, as are parts of another column.
    """
    if not are_explicit:
        texts = [column for column in texts if set(column.normalized_name.split()).isdisjoint(EXPLANATION_WORDS)]
        # A column that repeats the question, such as `formatted_question`, may list the choices too.
        texts = [
            column
            for column in texts
            if _is_question(column)
            or not any(_is_question(other) and _is_substring_of(other, column) for other in texts)
        ]
        texts = [column for column in texts if not any(_is_substring_of(column, other) for other in texts)]
    questions = list(filter(_is_question, texts))
    roles = {"context": [column for column in texts if column not in questions], "question": questions}
    return {role: columns for role, columns in roles.items() if columns}


def assign_text_roles(
    texts: Sequence[ColumnProfile], label: ColumnProfile, options: ProposalOptions
) -> TextRoles | None:
    """Return the roles for classification or a pair task, or None if `texts` has too few columns for the task.

    Args:
        texts: The columns that the user named, or else the candidates.
        label: The label column, whose values may indicate entailment.
        options: Supplies the task, if given, and asks the user about ambiguous columns.

    Raises:
        UserError: If the columns are ambiguous and `options.prompter` is None.
    """
    task = options.task
    if not texts or (task in ("entailment", "similarity") and len(texts) < 2):
        return None
    has_entailment_labels = not ENTAILMENT_LABELS.isdisjoint(map(normalize_column_name, label.sample_values))
    pair = None if task == "classification" or len(texts) < 2 else _find_pair(texts, has_entailment_labels)
    if options.text_columns or len(texts) == 1:
        return _build_roles(task or (pair.task if pair else "classification"), texts[:-1], texts[-1:])
    if pair:
        first_columns, second_columns = pair.columns.values()
        paired_length = max(column.mean_length for column in (*first_columns, *second_columns))
        other_main_texts = [
            column
            for column in texts
            if column not in (*first_columns, *second_columns) and _is_main_text(column, paired_length)
        ]
        has_text_names = pair.task == "entailment" or _PAIR_STEM.fullmatch(first_columns[0].normalized_name)
        if task or has_text_names or not other_main_texts:
            return _build_roles(task or pair.task, first_columns, second_columns)
        if any(column.normalized_name in TEXT_NAMES for column in other_main_texts):
            texts = other_main_texts
        else:
            return _ask_for_texts(other_main_texts, [*first_columns, *second_columns], options)
    if task in ("entailment", "similarity"):
        return _build_roles(task, texts[:1], texts[1:]) if len(texts) == 2 else None
    if main_text := _find_main_text(texts):
        titles = [column for column in texts if _is_title(column) and column is not main_text]
        return _build_roles("classification", titles, [main_text])
    return _ask_for_texts(texts, texts if len(texts) == 2 and not task else [], options)


def _build_roles(
    task: str, first_columns: Sequence[ColumnProfile], second_columns: Sequence[ColumnProfile]
) -> TextRoles:
    if task == "classification":
        return TextRoles(task, {"text": [*first_columns, *second_columns]})
    first_role, second_role = ("premise", "hypothesis") if task == "entailment" else ("text_a", "text_b")
    return TextRoles(task, {first_role: list(first_columns), second_role: list(second_columns)})


def _find_pair(texts: Sequence[ColumnProfile], has_entailment_labels: bool) -> TextRoles | None:
    def find_by_name(names: Sequence[str]) -> list[ColumnProfile]:
        return [column for column in texts if column.normalized_name in names][:1]

    question, passage, reply = map(find_by_name, (QUESTION_NAMES, PASSAGE_NAMES, REPLY_NAMES))
    premise = find_by_name(["premise"]) or passage
    hypothesis = find_by_name(["hypothesis"])
    if premise and hypothesis:
        return _build_roles("entailment", premise, hypothesis)
    columns_by_stem: dict[str, list[ColumnProfile]] = {}
    for column in texts:
        if not column.normalized_name.startswith("column ") and _PAIR_MARKER.search(column.normalized_name):
            columns_by_stem.setdefault(_PAIR_MARKER.sub("#", column.normalized_name), []).append(column)
    pairs = [group for group in columns_by_stem.values() if len(group) == 2]
    if pairs:
        first_column, second_column = max(
            pairs, key=lambda pair: (bool(_PAIR_STEM.fullmatch(pair[0].normalized_name)), pair[0].mean_length)
        )
        return _build_roles("entailment" if has_entailment_labels else "similarity", [first_column], [second_column])

    titles = find_by_name(["title"]) if passage else []
    if reply and not question:
        question = find_by_name(["prompt"])
    if question and reply:
        return _build_roles("entailment", [*titles, *passage, *question], reply)
    if question and passage:
        return _build_roles("entailment", [*titles, *passage], question)
    if has_entailment_labels and len(texts) == 2:
        return _build_roles("entailment", texts[:1], texts[1:])
    return None


def _find_main_text(texts: Sequence[ColumnProfile]) -> ColumnProfile | None:
    """Return the column that is the text by its name or its length, or None if that is ambiguous."""
    non_title_columns = [column for column in texts if not _is_title(column)] or texts
    if exact_matches := [column for column in non_title_columns if column.normalized_name == "text"]:
        return exact_matches[0] if len(exact_matches) == 1 else None
    longest_column, *other_columns = sorted(non_title_columns, key=lambda column: -column.mean_length)
    named_columns = [
        column
        for column in non_title_columns
        if not set(column.normalized_name.split()).isdisjoint((*TEXT_NAMES, *QUESTION_NAMES))
    ]
    if len(named_columns) == 1:
        return (
            named_columns[0]
            if DOMINANT_LENGTH_RATIO * named_columns[0].mean_length > longest_column.mean_length
            else None
        )
    is_dominant = all(
        longest_column.mean_length >= DOMINANT_LENGTH_RATIO * column.mean_length for column in other_columns
    )
    return longest_column if is_dominant and (longest_column in named_columns or not named_columns) else None


def _ask_for_texts(
    texts: Sequence[ColumnProfile], pair: Sequence[ColumnProfile], options: ProposalOptions
) -> TextRoles:
    longest_texts = sorted(texts, key=lambda column: -column.mean_length)[:MAX_ALTERNATIVES]
    role_candidates = [_build_roles("classification", [], [column]) for column in longest_texts]
    if len(texts) > 1:
        role_candidates.append(
            _build_roles("classification", [], [column for column in texts if column in longest_texts])
        )
    if pair:
        role_candidates += [_build_roles(task, pair[:1], pair[1:]) for task in ("entailment", "similarity")]
    alternatives = {}
    for text_roles in role_candidates:
        names = [column.name for columns in text_roles.columns.values() for column in columns]
        alternatives[f"--task {text_roles.task} {format_flags('--text', names)}"] = text_roles
    return options.ask_user("Several columns could contain the text. Classification joins its columns.", alternatives)


def _is_question(column: ColumnProfile) -> bool:
    return column.normalized_name in QUESTION_NAMES


def _is_title(column: ColumnProfile) -> bool:
    return not set(column.normalized_name.split()[-1:]).isdisjoint(TITLE_NAMES)


def _is_main_text(column: ColumnProfile, paired_length: float) -> bool:
    return column.normalized_name in TEXT_NAMES or column.mean_length > paired_length


def _is_substring_of(column: ColumnProfile, other: ColumnProfile) -> bool:
    if column.mean_length >= other.mean_length:
        return False
    contained_count = sum(cell in other_cell for cell, other_cell in zip(column.cells, other.cells, strict=True))
    return contained_count >= 0.95 * len(column.cells) and column.is_mostly_non_empty
