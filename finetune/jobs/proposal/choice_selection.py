"""Find the columns that contain the choices of multiple-choice questions."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from finetune.data.labeled.cells import split_choices
from finetune.data.labeled.label_cells import find_one_hot_index
from finetune.data.readers.collection_literals import parse_collection
from finetune.jobs.proposal.columns import ColumnProfile
from finetune.jobs.proposal.flattening import CHOICE_LIST_NAMES
from finetune.jobs.proposal.options import ProposalOptions, format_flags

CORRECT_ANSWER_NAMES = ("correct answer", "answer")

_NUMBERED_NAME = re.compile(r"(?P<stem>.*?) ?(?P<number>\d+|[a-j])")
_CHOICE_STEM = re.compile(
    r"|op|(.* )?(opt|ans|sol|hyp)|.*(choice|option|answer|ending|solution|quiz|candidate|alternative)"
)
_DISTRACTOR_NAME = re.compile(r"(distractor|(incorrect|wrong)( answer)?) ?\d+")


def find_named_choices(columns: Sequence[ColumnProfile]) -> list[ColumnProfile]:
    """Return a list column such as `options`, numbered columns such as `choice0`, or an answer with its distractors."""
    for column in columns:
        if column.normalized_name in CHOICE_LIST_NAMES and _contains_choice_lists(column):
            return [column]
    distractors = [column for column in columns if _DISTRACTOR_NAME.fullmatch(column.normalized_name)]
    answers = [column for column in columns if column.normalized_name in CORRECT_ANSWER_NAMES]
    if distractors and answers:
        return [*distractors, answers[0]]
    groups = group_numbered_columns(columns)
    for stem, group in groups.items():
        has_non_numeric_names = stem or not group[0].normalized_name.isdigit()
        if (
            _CHOICE_STEM.fullmatch(stem)
            and has_non_numeric_names
            and not all(_is_binary_column(column) for column in group)
        ):
            return group
    return []


def infer_choices_from_answers(
    columns: Sequence[ColumnProfile], label: ColumnProfile, options: ProposalOptions
) -> list[ColumnProfile]:
    """Return the columns that the values of `label` refer to, by letter, index or text, or an empty list.

    Args:
        columns: The input columns, in the file's order.
        label: The label column.
        options: Used to ask the user when integer labels could be classes or indices.

    Raises:
        UserError: If the labels could be either and `options.prompter` is None.
    """
    for column in columns:
        if _contains_choice_lists(column) and (
            _contains_answers([column], label) or _are_choice_indices(column, label)
        ):
            return [column]
    columns = [column for column in columns if not (column.is_metadata or column.is_collection)]
    matching_columns = [column for column in columns if _count_matches(column, label) > len(label.cells) / 20]
    if 1 < len(matching_columns) < len(columns) and _contains_answers(matching_columns, label):
        return matching_columns

    choice_count = len(label.value_counts)
    are_letters = count_answer_letters(label) == choice_count
    if not (are_letters or _are_indices(label)):
        return []
    groups = group_numbered_columns(columns)
    candidates = groups.pop("column", [])[1:][-choice_count:]  # without a header, the choices follow the question
    candidates = next((group for group in groups.values() if len(group) == choice_count), candidates)
    if len(candidates) != choice_count or len(columns) == choice_count:
        return []
    if are_letters or options.task == "multiple_choice":
        return candidates
    text_columns = [column for column in columns if column.is_free_text]
    if not any(column in text_columns for column in candidates) or all(column in candidates for column in text_columns):
        return []
    alternatives: dict[str, list[ColumnProfile]] = {
        format_flags("--choice", [column.name for column in candidates]): candidates
    }
    alternatives["--task similarity" if choice_count == 2 else "--task classification"] = []
    return options.ask_user(f"The values of '{label.name}' could be classes, or the indices of choices.", alternatives)


def count_answer_letters(column: ColumnProfile) -> int:
    """Return n if the column's values are the first n letters of the alphabet, and otherwise 0."""
    letters = {value.upper() for value in column.value_counts}
    return len(letters) if letters == set(ascii_uppercase[: len(letters)]) else 0


def _are_indices(column: ColumnProfile) -> bool:
    value_count = len(column.value_counts)
    return any(set(column.value_counts) == set(map(str, range(start, start + value_count))) for start in (0, 1))


def _are_choice_indices(choices: ColumnProfile, label: ColumnProfile) -> bool:
    """Return whether the labels are letters, indices or one-hot vectors for as many choices as the longest list has."""
    choice_lists = [split_choices(value)[1] for value in choices.sample_values]
    texts = [choice for choice_list in choice_lists for choice in choice_list]
    if not all(isinstance(text, str) for text in texts) or 2 * len(set(texts)) < len(choice_lists):
        return False
    choice_count = max(map(len, choice_lists))
    if count_answer_letters(label) or _are_indices(label):
        return len(label.value_counts) == choice_count
    vectors = [parse_collection(value) or [] for value in label.sample_values]
    return max(map(len, vectors)) == choice_count and None not in map(find_one_hot_index, vectors)


def group_numbered_columns(columns: Sequence[ColumnProfile]) -> dict[str, list[ColumnProfile]]:
    """Group the columns whose names differ only in a final number or letter, each group in that order."""
    groups: dict[str, list[tuple[str, ColumnProfile]]] = {}
    for column in columns:
        if match := _NUMBERED_NAME.fullmatch(column.normalized_name):
            groups.setdefault(match["stem"], []).append((match["number"].zfill(4), column))
    return {
        stem: [column for _, column in sorted(group, key=lambda item: item[0])]
        for stem, group in groups.items()
        if len(group) > 1
    }


def _is_binary_column(column: ColumnProfile) -> bool:
    return column.value_counts.keys() <= {"0", "1"}


def _contains_choice_lists(column: ColumnProfile) -> bool:
    """Return whether each cell lists choices. A constant list, such as Prodigy's `options`, contains classes."""
    return len(column.value_counts) > 1 and all(len(split_choices(value)[1]) > 1 for value in column.sample_values)


def _count_matches(column: ColumnProfile, label: ColumnProfile) -> int:
    return sum(bool(answer) and answer == cell for answer, cell in zip(label.cells, column.cells, strict=True))


def _contains_answers(columns: Sequence[ColumnProfile], label: ColumnProfile) -> bool:
    """Return whether every row's label is the text of one of its choices."""
    for answer, *cells in zip(label.cells, *(column.cells for column in columns), strict=True):
        choices = cells if len(cells) > 1 else split_choices(cells[0])[1]
        if answer and answer not in choices:
            return False
    return True
