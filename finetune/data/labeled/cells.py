"""Convert a row's values to the text or the choices of a role."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from finetune.data.readers.collection_literals import parse_collection
from finetune.data.readers.column_paths import PathMatches, append_key
from finetune.data.readers.table import MAX_VALUE_CHARACTERS, MultilineCell, Row, UnreadableCell
from finetune.errors import UserError, format_names

MAX_CHOICES = 256
_CHOICE_KEY_FIELDS = ("label", "key", "id")


def parse_text(value: object, column: str, location: str, strip: bool = True) -> str:
    """Return a scalar as a string, and a missing value as an empty string.

    Args:
        value: The cell's value. The `PathMatches` of a column path are joined with spaces.
        column: The column's name, for error messages.
        location: The row's location, for error messages.
        strip: Whether to remove surrounding whitespace.

    Raises:
        UserError: If the value is a collection, a spreadsheet error, too long, or invalid Unicode.
    """
    if type(value) is not str:
        value = _convert_to_string(value, column, location, strip)
    if len(value) > MAX_VALUE_CHARACTERS:
        raise UserError(f"{location}: '{column}' is too long (the limit is {MAX_VALUE_CHARACTERS:,} characters).")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeError as error:
            raise UserError(f"{location}: '{column}' is not valid Unicode ({error}).") from error
    return value.strip() if strip else value


def _convert_to_string(value: object, column: str, location: str, strip: bool) -> str:
    if isinstance(value, UnreadableCell):
        raise UserError(
            f"{location}: '{column}' contains {format_names([value])}, an error or a formula with no saved value. "
            "Correct it, or format the cell as text."
        )
    if isinstance(value, MultilineCell):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bytes):  # some Parquet writers store strings without their UTF-8 annotation
        return value.decode(errors="surrogateescape")  # `parse_text` rejects invalid bytes
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(float(value))
    if value is None:
        return ""
    if isinstance(value, PathMatches):
        return " ".join(filter(None, (parse_text(item, column, location, strip) for item in value)))
    if isinstance(value, Iterable) and not isinstance(value, str):
        raise UserError(
            f"{location}: '{column}' must contain one value, not a {type(value).__name__}. "
            f"Specify a path into it in data.columns, such as '{suggest_path(column, value)}'."
        )
    return str(value)


def suggest_path(column: str, value: object) -> str:
    """Return a column path to the longest string inside the nested `value`."""
    if isinstance(value, Mapping) and value:
        key = max(value, key=lambda key: len(str(value[key])))
        return suggest_path(append_key(column, str(key)), value[key])
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], list | tuple):
            return suggest_path(f"{column}[0]", value[0])
        return suggest_path(column if isinstance(value[0], Mapping) else f"{column}[*]", value[0])
    return column


def join_columns(row: Row, columns: Sequence[str], location: str, strip: bool = True) -> str:
    """Return the non-empty texts of `columns`, joined with spaces. Raise `UserError` if the row lacks one."""
    try:
        if len(columns) == 1:
            return parse_text(row[columns[0]], columns[0], location, strip)
        return " ".join(filter(None, [parse_text(row[name], name, location, strip) for name in columns]))
    except KeyError as error:
        raise UserError(f"{location}: this row has no '{error.args[0]}'.") from None


def parse_choices(row: Row, columns: Sequence[str], location: str, strip: bool = True) -> list[str]:
    """Return the choices in several columns, or in one column that `split_choices` can read.

    Raises:
        UserError: If there are fewer than two choices or too many, or one before the last is empty.
    """
    values = [row.get(name) for name in columns]
    if len(columns) == 1:
        _, values = split_choices(values[0])
        if not values:
            raise UserError(f'{location}: \'{columns[0]}\' must contain a JSON list of choices, as in ["yes", "no"].')
    if len(values) > MAX_CHOICES:
        raise UserError(f"{location}: {len(values):,} choices are too many (the limit is {MAX_CHOICES}).")
    choices = [parse_text(value, columns[0], location, strip) for value in values]
    while choices and not choices[-1]:
        choices.pop()
    if len(choices) < 2 or "" in choices:
        raise UserError(f"{location}: a row needs at least two choices, with no empty one before the last.")
    return choices


def split_choices(value: object) -> tuple[list[str], list[Any]]:
    """Return the keys, if any, and the choices in one cell. Both are empty if the cell has no choices.

    The cell is a list of strings, a list of objects with `text` (CommonsenseQA), an object of the parallel lists
    `text` and `label` (ARC), or an object from key to choice (MedQA).
    """
    collection = parse_collection(value)
    if isinstance(collection, Mapping):
        if "text" not in collection:
            return list(map(str, collection)), list(collection.values())
        return list(map(str, parse_collection(collection.get("label")) or ())), split_choices(collection["text"])[1]
    choices = collection or []
    if choices and all(isinstance(choice, Mapping) and "text" in choice for choice in choices):
        key_field = next((name for name in _CHOICE_KEY_FIELDS if name in choices[0]), None)
        keys = [str(choice.get(key_field)) for choice in choices] if key_field else []
        return keys, [choice["text"] for choice in choices]
    return [], choices


def resolve_answer_key(row: Row, columns: Sequence[str], answer: str) -> str:
    """Return the letter of the choice whose key is `answer`, or else `answer`.

    The keys are those in a cell of choices (ARC mixes A-E and 1-4), or the names of the choice columns (`choice2`).
    """
    if len(columns) == 1:
        keys, _ = split_choices(row.get(columns[0]))
    else:
        is_column_name = len(answer) > 2 and answer in columns and all(row.get(name) != answer for name in columns)
        keys = list(columns) if is_column_name else []
    return ascii_uppercase[keys.index(answer)] if answer in keys[: len(ascii_uppercase)] else answer
