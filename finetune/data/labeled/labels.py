"""Infer the target from the training labels. Ambiguous labels raise an error that names the recipe key to set."""

import json
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import get_args

from finetune.data.labeled.label_cells import (
    POSSIBLE_MISSING_VALUES,
    detect_separators,
    split_labels,
    validate_class_count,
)
from finetune.data.labeled.records import Record
from finetune.data.labeled.targets import (
    ClassificationTarget,
    MultiLabelTarget,
    MultipleChoiceTarget,
    RegressionTarget,
    Target,
    get_choice_indices,
    normalize_unicode,
    parse_number,
    parse_scores,
)
from finetune.errors import UserError, format_names, format_suggestion
from finetune.recipe import AnswerFormat, DataConfig

MIN_AMBIGUOUS_DASH_COUNT = 5


def infer_target(records: Sequence[Record], data: DataConfig, scores_choices: bool) -> Target:
    """Infer the target type and its parameters.

    Args:
        records: The labeled training records.
        data: The recipe's data section. Its explicit settings take precedence over inference.
        scores_choices: Whether the task is multiple choice.

    Raises:
        UserError: If the labels are constant, ambiguous or inconsistent with `data`.
    """
    if scores_choices:
        if data.target == "multi_label":
            raise UserError(
                "data.target: multiple choice has one correct answer in each row, so it cannot be multi_label."
            )
        answer_format = _infer_answer_format(records) if data.answers == "auto" else data.answers
        return MultipleChoiceTarget(answer_format, statistics.mode(get_choice_indices(records, answer_format)))
    raw_labels = {record.label for record in records}
    if len({data.label_names.get(label, label) for label in raw_labels}) < 2:
        raise UserError(
            f"Every training row has the label {format_names([records[0].label])}; expected at least two labels."
        )
    if data.target == "multi_label":
        return _infer_multi_label_target(records, data)
    if data.target == "auto" and data.label_format != "verbatim" and (separators := detect_separators(raw_labels)):
        record = next(record for record in records if sum(map(bool, split_labels(record.label, separators))) > 1)
        raise UserError(
            f"{record.location}: {format_names([record.label])} could be several labels, one class or a number. "
            "Set data.target to multi_label, class or score."
        )
    if data.target == "score" or (data.target == "auto" and not data.label_names and _are_scores(records)):
        scores = parse_scores(records)
        return RegressionTarget(statistics.fmean(scores), statistics.pstdev(scores) or 1.0)
    class_counts = _count_names(((record.label, record.location) for record in records), data)
    names = _sort_labels(class_counts)
    positive_label = data.positive or ("1" if names == ["0", "1"] else None)
    if positive_label is not None and positive_label not in names:
        raise UserError(f"data.positive: '{positive_label}' is not a label.{format_suggestion(positive_label, names)}")
    return ClassificationTarget(names, data.label_names, positive_label, names.index(class_counts.most_common(1)[0][0]))


def infer_missing_label_values(records: Sequence[Record], data: DataConfig) -> list[str]:
    """Return the default for `data.no_label`: SNLI's `-` and the Hub's `-1`, where they cannot be labels.

    Raises:
        UserError: If either value could be a class or a missing label.
    """
    if "choices" in records[0].inputs:
        return [
            value
            for value in POSSIBLE_MISSING_VALUES
            if not any(value in record.inputs["choices"] for record in records)
        ]
    label_counts = Counter(record.label for record in records)
    if data.target == "multi_label":
        label_counts = Counter(label for label_set in label_counts for label in json.loads(label_set))
    other_labels = label_counts.keys() - set(POSSIBLE_MISSING_VALUES)
    numbers = [parse_number(label) for label in other_labels]
    has_fractions = any(number and not number.is_integer() for number in numbers)

    missing_values = []
    has_sign_labels = any(set(label) <= {"+", "-"} for label in other_labels)
    if "-" not in label_counts or (len(label_counts) > 2 and not has_sign_labels and "-" not in data.label_names):
        mean_class_size = label_counts.total() / max(len(label_counts), 1)
        is_as_frequent_as_class = label_counts["-"] >= max(MIN_AMBIGUOUS_DASH_COUNT, mean_class_size / 2)
        if is_as_frequent_as_class and data.target != "score" and not has_fractions:
            raise _make_missing_label_error("-", records)
        missing_values.append("-")

    has_negative_numbers = any(number and number < 0 for number in numbers)
    if data.target == "score" or has_fractions or has_negative_numbers or "-1" in data.label_names:
        return missing_values
    if "-1" in label_counts and {"0", "1", "2"} <= other_labels:
        raise _make_missing_label_error("-1", records)
    if "-1" not in label_counts or (len(other_labels) > 1 and set(numbers) == {None}):
        missing_values.append("-1")
    return missing_values


def _make_missing_label_error(value: str, records: Sequence[Record]) -> UserError:
    locations = [record.location for record in records if record.label == value or f'"{value}"' in record.label]
    return UserError(
        f"{locations[0]}: '{value}', in {len(locations):,} of {len(records):,} rows, could be a class or a missing "
        f"label. Set data.no_label=[] to make it a class, or data.no_label=['{value}'] to skip those rows."
    )


def _are_scores(records: Sequence[Record]) -> bool:
    """Return whether most labels are numbers and some are not integers."""
    numbers = [number for record in records if (number := parse_number(record.label)) is not None]
    fractional_records = [record for record in records if not (parse_number(record.label) or 0.0).is_integer()]
    if 2 * len(numbers) <= len(records) or not fractional_records:
        return False
    if 10 * len(fractional_records) < len(records):
        record = fractional_records[0]
        raise UserError(
            f"{record.location}: '{record.label}' is one of few labels that are not integers. "
            "Correct it, or set data.target to class or score."
        )
    return True


@cache
def _normalize_spelling(label: str) -> str:
    """Normalize case, whitespace and Unicode variants, and remove a trailing period or `.0`."""
    normalized_label = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"(?<=\d)\.0*$|(?<=\w)\.$", "", normalized_label)


def _infer_multi_label_target(records: Sequence[Record], data: DataConfig) -> MultiLabelTarget:
    first_records = {record.label: record for record in reversed(records)}
    labels = ((label, record.location) for record in first_records.values() for label in json.loads(record.label))
    names = _sort_labels(_count_names(labels, data))
    majority_record = first_records[statistics.mode(record.label for record in records)]
    return MultiLabelTarget(
        names, data.label_names, MultiLabelTarget(names, data.label_names, ()).encode([majority_record])[0]
    )


def _count_names(labels: Iterable[tuple[str, str]], data: DataConfig) -> Counter[str]:
    """Count class names from (raw label, location) pairs, rejecting names that differ only in spelling."""
    counts: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for label, location in labels:
        name = data.label_names.get(label, label)
        known_name = spellings.setdefault(_normalize_spelling(name), name)
        if known_name != name and normalize_unicode(known_name) == normalize_unicode(name):
            name = known_name
        counts[name] += 1
        validate_class_count(len(counts), location)
        if known_name != name and not {known_name, name} <= set(data.label_names.values()):
            raise UserError(
                f"{location}: the labels {format_names([known_name, name])} differ only in spelling. "
                f"Correct the file, or merge them with data.label_names, as in {{'{name}': '{known_name}'}}."
            )
    if data.label_names and counts.keys().isdisjoint(data.label_names.values()):
        raise UserError(f"data.label_names renames none of the labels, which are {format_names(_sort_labels(counts))}.")
    return counts


def _sort_labels(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (parse_number(name) or 0, name))


def _infer_answer_format(records: Sequence[Record]) -> AnswerFormat:
    """Return the only answer format that is valid for every record."""
    indices_by_format: dict[AnswerFormat, list[int]] = {}
    errors = []
    for answer_format in get_args(AnswerFormat):
        try:
            indices_by_format[answer_format] = get_choice_indices(records, answer_format)
        except UserError as error:
            errors.append(f"  {answer_format}: {error}")
    if not indices_by_format:
        raise UserError("\n".join(["No single data.answers format is valid for all rows.", *errors]))
    first_format, *other_formats = indices_by_format
    if any(indices_by_format[other] != indices_by_format[first_format] for other in other_formats):
        raise UserError(
            f"The answers are valid in several formats. Set data.answers to one of {format_names(indices_by_format)}."
        )
    return first_format
