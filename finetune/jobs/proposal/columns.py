"""Profile the columns of an unknown source."""

import json
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from finetune.data.labeled import text_columns
from finetune.data.labeled.label_cells import FLAG_VALUES
from finetune.data.labeled.targets import parse_number
from finetune.data.readers.collection_literals import parse_collection
from finetune.data.readers.column_paths import PathMatches, format_scalar
from finetune.data.readers.files import read_file
from finetune.data.readers.progress import track_rows
from finetune.data.readers.sources import add_label_column, explode_columns
from finetune.data.readers.split_names import get_split_name
from finetune.data.readers.table import ReadOptions, Row, Table, normalize_column_name
from finetune.errors import UserError, format_names, format_suggestion
from finetune.jobs.proposal.flattening import (
    ANNOTATION_LIST_NAMES,
    ASSISTANT_ROLES,
    CHOICE_LIST_NAMES,
    USER_ROLES,
    get_values,
    list_leaf_paths,
)

MAX_PROFILED_ROWS = 20_000
MAX_SAMPLE_VALUES = 2000
MIN_SENTENCE_WORDS = 5
LABEL_FILE_PATTERN = "{stem}-labels.lst"  # as PIQA, SocialIQA and aNLI name it

_TURN_CONTENT = re.compile(r"\[(?:role|from)=(\w+)\](\[-1\])?\.(content|value|text|parts)(\.text)?$")
_ANNOTATION = re.compile(rf"({'|'.join(ANNOTATION_LIST_NAMES)})(\[-?\d+\])?\.result\b")
_TOOL_METADATA = re.compile(r"(meta|metadata|spans|tokens|config)(\.|\[(?!\*))")
_MODEL_PREDICTION = re.compile(r"(predictions?|suggestions?|drafts)[.\[]")
_CLASS_ID_NAMES = ("class index", "class id", "label id", "label index", "category id", "answer idx")
_EXAMPLE_LIST_NAMES = ("patterns", "examples", "training phrases")  # in a row for each intent
_GENERIC_KEYS = ("value", "name", "display name")  # replaced by the parent key in `normalized_name`
_TEXT_LIST_WORDS = ("tokens", "words", "sentences", "paragraphs", *text_columns.TEXT_NAMES)


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """A column, or a path into one, with its values in the profiled rows."""

    name: str
    cells: list[str]  # one for each profiled row, with a collection as JSON
    is_path: bool = False

    @cached_property
    def value_counts(self) -> Counter[str]:
        """The counts of the non-empty cells."""
        return Counter(filter(None, self.cells))

    @cached_property
    def sample_values(self) -> list[str]:
        """An evenly spaced sample of the distinct values."""
        return list(self.value_counts)[:: len(self.value_counts) // MAX_SAMPLE_VALUES + 1]

    @cached_property
    def normalized_name(self) -> str:
        """The normalized name that is used to infer the column's role. For a path, that is its last specific key."""
        if not self.is_path:
            return " ".join(text_columns.split_words(self.name))
        if turn := _TURN_CONTENT.search(self.name):
            chat_role = turn[1]
            if chat_role in USER_ROLES:
                return "text"
            return "label" if chat_role in ASSISTANT_ROLES else chat_role
        if _ANNOTATION.match(self.name) and self.name.endswith((".value.choices", ".value.rating", ".value.number")):
            return "label"
        keys = [" ".join(text_columns.split_words(key)) for key in _remove_selectors(self.name).split(".")]
        return keys[-2] if len(keys) > 1 and keys[-1] in _GENERIC_KEYS else keys[-1]

    @cached_property
    def mean_length(self) -> float:
        """The mean number of characters in a cell."""
        return sum(map(len, self.cells)) / len(self.cells)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether every value is a number."""
        return all(parse_number(value) is not None for value in self.value_counts)

    @cached_property
    def is_collection(self) -> bool:
        """Whether every value is a list or an object."""
        return all(parse_collection(value) is not None for value in self.sample_values)

    @property
    def is_boolean(self) -> bool:
        """Whether every value is a key of `FLAG_VALUES`, such as yes or 0."""
        return all(value.casefold() in FLAG_VALUES for value in self.sample_values)

    @cached_property
    def is_metadata(self) -> bool:
        """Whether the column contains ids, times, links or a labeling tool's metadata."""
        is_tool_metadata = self.is_path and (
            _TOOL_METADATA.match(self.name) or self.name.startswith(ANNOTATION_LIST_NAMES)
        )
        if is_tool_metadata and self.normalized_name not in ("label", "labels"):
            return True
        if _MODEL_PREDICTION.match(self.name) or self.is_split_column:
            return True
        is_class_id = self.normalized_name in _CLASS_ID_NAMES
        has_identifier_name = text_columns.is_identifier_name(self.normalized_name) and not is_class_id
        return has_identifier_name or text_columns.are_dates_or_urls(self.sample_values)

    @property
    def is_split_column(self) -> bool:
        """Whether the values assign the rows to a training split and others."""
        splits = {get_split_name(value) for value in self.sample_values}
        return "train" in splits and None not in splits and self.name != "label"

    @cached_property
    def item_counts(self) -> list[int]:
        """The length of each cell's list, or 0 if it has none."""
        return [len(parse_collection(cell) or ()) for cell in self.cells]

    @cached_property
    def joined_text(self) -> "ColumnProfile":
        """The path that joins the items of a list of tokens or sentences, or else this column."""
        item_lists = [parse_collection(value) for value in self.sample_values]
        if not all(isinstance(items, list) and all(isinstance(item, str) for item in items) for items in item_lists):
            return self
        items = [item for items in item_lists for item in items or ()]
        has_sentences = sum(len(item.split()) for item in items) >= MIN_SENTENCE_WORDS * len(items) > 0
        if not has_sentences and set(self.normalized_name.split()[-1:]).isdisjoint(_TEXT_LIST_WORDS):
            return self
        cells = [" ".join(map(str, parse_collection(cell) or ())) for cell in self.cells]
        return ColumnProfile(f"{self.name}[*]", cells, is_path=True)

    @property
    def is_author_or_location(self) -> bool:
        """Whether the name denotes author or location metadata."""
        return text_columns.is_author_or_location_name(self.normalized_name)

    @cached_property
    def is_free_text(self) -> bool:
        """Whether the values are phrases with high cardinality."""
        has_high_cardinality = len(self.value_counts) > min(self.value_counts.total() / 5, 200) or self.mean_length > 40
        is_constant = len(self.value_counts) == 1 < self.value_counts.total()
        if is_constant or self.is_metadata or self.is_collection:
            return False
        return has_high_cardinality and text_columns.are_phrases(self.sample_values)

    @property
    def has_repeated_values(self) -> bool:
        """Whether a value occurs in at least two rows on average."""
        return 2 * len(self.value_counts) <= self.value_counts.total()

    @property
    def is_mostly_non_empty(self) -> bool:
        """Whether more than half of the cells have a value."""
        return 2 * self.value_counts.total() > len(self.cells)


@dataclass(frozen=True)
class SourceProfile:
    """The columns of a source, and the `data` keys that are needed to read it."""

    columns: list[ColumnProfile]  # those that have a value
    header: list[str]  # all top-level columns
    row_count: int
    has_header_row: bool
    layout: str
    data_keys: dict[str, Any]
    rows: list[Row]  # the profiled rows

    def get_column(self, name: str) -> ColumnProfile:
        """Return the column with a name, a path, or a number if the file has no header.

        Raises:
            UserError: If there is no such column.
        """
        for column in sorted(self.columns, key=lambda column: column.name != name):
            if normalize_column_name(column.name) in (normalize_column_name(name), f"column {name}"):
                return column
        column = build_column(name, self.rows, self.header)
        if column.value_counts:
            return column
        suggestion = format_suggestion(name, (column.name for column in self.columns))
        raise UserError(f"There is no column '{name}'.{suggestion} {self.describe_columns()}")

    def describe_columns(self) -> str:
        """Return a sentence that lists the columns."""
        return f"The columns are {format_names(column.name for column in self.columns)}."


def profile_source(path: Path, options: ReadOptions) -> SourceProfile:
    """Read `path`, and profile its first row and a seeded sample of the others.

    Raises:
        UserError: If it cannot be read or has no rows.
    """
    table, data_keys = _apply_known_layouts(read_file(path, options), path, options)
    rows: list[Row] = []
    generator = random.Random(0)
    row_count = 0
    for row_count, (_, row) in enumerate(track_rows(table.rows, f"reading {path}", table.row_count), 1):
        if row_count <= MAX_PROFILED_ROWS:
            rows.append(row)
        elif 0 < (index := generator.randrange(row_count)) < MAX_PROFILED_ROWS:  # reservoir sampling
            rows[index] = row
    if not rows:
        raise UserError(f"{path} has no rows.")
    names = [name for column in table.header for name in list_leaf_paths(column, rows)]
    columns = [column for name in names if (column := build_column(name, rows, table.header)).value_counts]
    return SourceProfile(columns, table.header, row_count, table.has_header_row, table.layout, data_keys, rows)


def build_column(name: str, rows: Sequence[Row], header: Sequence[str]) -> ColumnProfile:
    """Collect the cells of a column or a path from `rows`."""
    is_chat_turn = bool(_TURN_CONTENT.search(name))
    cells = [_format_cell(value, is_chat_turn) for value in get_values(name, rows, header)]
    return ColumnProfile(name, cells, is_path=name not in header)


def _remove_selectors(path: str) -> str:
    return re.sub(r'\[[^"\]]*\]', "", path)


def _format_cell(value: Any, joins_matches: bool) -> str:
    if isinstance(value, PathMatches) and (joins_matches or len(value) == 1):
        return " ".join(_format_cell(item, joins_matches) for item in value)
    if isinstance(value, list | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return format_scalar(value)


def _apply_known_layouts(table: Table, path: Path, options: ReadOptions) -> tuple[Table, dict[str, Any]]:
    """Apply `data.explode` to rows that contain several examples, and `data.label_file` if such a file exists."""
    first_rows = list(islice(table.rows, 1))
    table = replace(table, rows=chain(first_rows, table.rows))
    data_keys: dict[str, Any] = {}
    list_values = {
        name: value for _, row in first_rows for name, value in row.items() if isinstance(value, list) and value
    }
    for name, value in list_values.items():
        if normalize_column_name(name) in CHOICE_LIST_NAMES and isinstance(value[0], list):
            data_keys["explode"] = [other_name for other_name, items in list_values.items() if len(items) == len(value)]
            return explode_columns(table, data_keys["explode"]), data_keys
        if normalize_column_name(name) in _EXAMPLE_LIST_NAMES and isinstance(value[0], str):
            data_keys["explode"] = [name]
            return explode_columns(table, [name]), data_keys
    label_path = path.parent / LABEL_FILE_PATTERN.format(stem=path.stem)
    if label_path.is_file() and {"label", "answer"}.isdisjoint(map(normalize_column_name, table.header)):
        data_keys["label_file"] = LABEL_FILE_PATTERN
        table = add_label_column(table, "label", label_path, options.encoding)
    return table, data_keys
