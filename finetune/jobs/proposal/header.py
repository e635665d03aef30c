"""Decide whether the first record of a file is a header or a row."""

import re
from dataclasses import replace
from pathlib import Path

from finetune.console import log_warning
from finetune.data.labeled.targets import parse_number
from finetune.data.labeled.text_columns import TEXT_NAMES
from finetune.data.readers.collection_literals import parse_collection
from finetune.data.readers.header_detection import is_column_name
from finetune.data.readers.table import ReadOptions, normalize_column_name
from finetune.jobs.proposal.columns import ColumnProfile, SourceProfile, profile_source
from finetune.jobs.proposal.label_selection import LABEL_NAMES
from finetune.jobs.proposal.options import ProposalOptions

_KNOWN_NAMES = (*TEXT_NAMES, *LABEL_NAMES, "id", "index", "title", "question", "premise", "hypothesis")


def profile_with_header(path: Path, options: ProposalOptions) -> SourceProfile:
    """Profile `path`. If it has no header, its columns are named `column 1`, `column 2` and so on.

    Raises:
        UserError: If it cannot be read, or the first record is ambiguous and `options.prompter` is None.
    """
    explicit_names = [*options.text_columns, *options.label_columns, *options.choice_columns]
    positional_names = [
        name for name in explicit_names if normalize_column_name(name).removeprefix("column ").isdigit()
    ]
    expected_columns = frozenset(normalize_column_name(name) for name in explicit_names if name not in positional_names)
    read_options = ReadOptions(expected_columns, options.encoding, sheet=options.sheet, layout=options.layout or "auto")
    profile = profile_source(path, read_options)
    if profile.layout != "table":
        return profile
    has_header = options.has_header
    if has_header is None:
        has_explicit_name = not expected_columns.isdisjoint(map(normalize_column_name, profile.header))
        has_header = has_explicit_name or _detect_header(profile, path, options)
    if has_header:
        return profile
    numbered_header = [f"column {number}" for number in range(1, len(profile.header) + 1)]
    headerless_profile = profile_source(path, replace(read_options, header=numbered_header))
    return profile if headerless_profile.has_header_row else headerless_profile  # JSON and Parquet always have names


def _detect_header(profile: SourceProfile, path: Path, options: ProposalOptions) -> bool:
    if any(parse_collection(name) for name in profile.header):
        return False
    columns = [column for column in profile.columns if not column.name.startswith("column ")]
    has_pandas_names = profile.header == [str(index) for index in range(len(profile.header))]
    if not columns or has_pandas_names or any(column.is_path for column in columns):
        return True
    longest_column = max(columns, key=lambda column: column.mean_length)
    other_columns = [column for column in columns if column is not longest_column]
    is_name_free_text = not is_column_name(longest_column.name)
    has_known_name = any(
        column.normalized_name in _KNOWN_NAMES and not _is_name_among_values(column) for column in columns
    )
    if has_known_name and not is_name_free_text:
        return True
    if any(column.is_numeric and not _is_name_among_values(column) for column in other_columns):
        return True
    if not any(map(_is_name_among_values, other_columns)):
        if is_name_free_text:
            log_warning(f"The first line of {path} is read as its header. If it is a row, add --no-header.")
        return True
    are_names_among_values = all(
        _is_name_among_values(column) for column in other_columns if column.has_repeated_values
    )
    has_text_name = not set(longest_column.normalized_name.split()).isdisjoint(TEXT_NAMES)
    has_several_words = " " in longest_column.name.strip()
    if is_name_free_text or (are_names_among_values and has_several_words and not has_text_name):
        return False
    if not are_names_among_values:
        return True
    question = f"The first line of {path} could be a header or a row."
    return options.ask_user(question, {"--header": True, "--no-header": False})


def _is_name_among_values(column: ColumnProfile) -> bool:
    name = re.sub(r" \(\d+\)$", "", column.name).strip()  # the reader numbers duplicate names
    return name in column.value_counts or (column.is_numeric and parse_number(name) is not None)
