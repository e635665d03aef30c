"""Read JSON and JSON Lines."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Self

from finetune.console import log_warning
from finetune.data.readers.progress import track_rows
from finetune.data.readers.raw_table import RawTable, build_table
from finetune.data.readers.table import ReadOptions, Row, Table, collect_keys, normalize_column_name, validate_row
from finetune.data.readers.text import TextFile
from finetune.errors import UserError, format_names


class JsonNumber(float):
    """A float whose JSON literal differs from its `repr`, as the code 1.10 does. `str` returns the literal."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number

    def __str__(self) -> str:
        return self.literal


def serialize_json(value: object) -> str:
    """Serialize `value` as `json.dumps` does, except that a `JsonNumber` keeps its literal."""
    if isinstance(value, JsonNumber):
        return value.literal
    if isinstance(value, dict):
        members = (f"{serialize_json(str(key))}: {serialize_json(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(serialize_json, value)) + "]"
    return _encode_json(value)


def _parse_float(literal: str) -> float:
    number = float(literal)
    return number if repr(number) == literal else JsonNumber(literal)


def _build_object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        duplicate_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key '{duplicate_key}' appears twice")
    return row


_decode_json = json.JSONDecoder(object_pairs_hook=_build_object, parse_float=_parse_float).decode
_decode_json_without_literals = json.JSONDecoder(object_pairs_hook=_build_object).decode
_encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def read_json_lines(text_file: TextFile) -> Table:
    """Validate every line and collect the keys in one pass, and return a table that reads the lines again.

    Raises:
        UserError: If a line is not a JSON object, or has a duplicate key.
    """
    source_name = text_file.source_name
    merged_row: Row = {}
    row_count = 0
    for line_number, line in enumerate(track_rows(text_file.read_lines(), f"checking {source_name}"), 1):
        if not line.strip():
            continue
        try:
            row = _decode_json_without_literals(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{source_name}, line {line_number}: not one JSON object ({reason}).") from error
        merged_row.update(row if type(row) is dict else validate_row(row, f"{source_name}, line {line_number}"))
        row_count += 1

    def read_rows() -> Iterator[tuple[str, Row]]:
        for line_number, line in enumerate(text_file.read_lines(), 1):
            if line.strip():
                yield f"{source_name}, line {line_number}", _decode_json(line)

    return Table(source_name, list(merged_row), read_rows(), row_count=row_count)


def read_json(text_file: TextFile, options: ReadOptions) -> Table:
    """Read a list of objects or arrays, alone or under a key; one of pandas' orients; a single row; or JSON Lines.

    Raises:
        UserError: If the file is not valid JSON, does not fit in memory, or has several lists of rows.
    """
    source_name = text_file.source_name
    try:
        content = _decode_json(text_file.read_text())
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or not error.doc.strip():
            return read_json_lines(text_file)
        raise UserError(f"{source_name}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except UserError:
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source_name} is not valid JSON ({error}).") from error
    except MemoryError as error:
        raise UserError(f"{source_name} does not fit in memory. Save it as JSON Lines, which is streamed.") from error
    rows = _extract_rows(content, source_name, options) if isinstance(content, dict) else content
    if not isinstance(rows, list):
        raise UserError(f"{source_name} must contain a list of rows.")
    if rows and all(isinstance(row, list) for row in rows):
        return _read_arrays(rows, source_name, options)
    return Table.from_rows(source_name, collect_keys(rows), rows)


def _read_arrays(rows: list[list[Any]], source_name: str, options: ReadOptions) -> Table:
    """Read rows that are arrays, such as spaCy's (text, annotations) pairs, as the records of a CSV file are read."""

    def format_cell(value: object) -> str:
        if value is None:
            return ""
        return value if isinstance(value, str) else serialize_json(value)

    records = [(row_number, list(map(format_cell, row))) for row_number, row in enumerate(rows, 1) if row]
    return build_table(RawTable(source_name, "row", [], lambda: iter(records)), options)


def _list_row_list_keys(content: Row) -> list[str]:
    return [key for key, value in content.items() if isinstance(value, list) and collect_keys(value[:1])]


def _select_row_list(rows_by_key: Mapping[str, list[Any]], source_name: str, options: ReadOptions) -> list[Any]:
    """Return the list with the most expected columns, or else the longest. Lists with equal keys are ambiguous."""
    columns_by_key = {key: set(map(normalize_column_name, collect_keys(rows))) for key, rows in rows_by_key.items()}
    best_key = max(
        rows_by_key, key=lambda key: (len(columns_by_key[key] & options.expected_columns), len(rows_by_key[key]))
    )
    required_columns = columns_by_key[best_key] & options.expected_columns or columns_by_key[best_key]
    other_keys = [key for key in rows_by_key if key != best_key]
    for key in other_keys:
        if required_columns <= columns_by_key[key]:
            raise UserError(f"{source_name} has rows under both '{best_key}' and '{key}'. Save each as a file.")
    if other_keys:
        log_warning(f"{source_name}: the rows under '{best_key}' are read, and {format_names(other_keys)} skipped.")
    return rows_by_key[best_key]


def _extract_rows(content: Row, source_name: str, options: ReadOptions) -> list[Any]:
    row_list_keys = _list_row_list_keys(content)
    other_keys = map(normalize_column_name, content.keys() - row_list_keys)
    has_expected_column = not options.expected_columns.isdisjoint(other_keys)
    if row_list_keys and not has_expected_column:  # otherwise the lists are nested values of a single row
        return _select_row_list({key: content[key] for key in row_list_keys}, source_name, options)

    values = list(content.values())
    is_wrapper = len(values) == 1 and isinstance(values[0], dict) and not has_expected_column
    if is_wrapper and not any(map(str.isdigit, [*content, *values[0]])) and _list_row_list_keys(values[0]):
        return _extract_rows(values[0], source_name, options)
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        has_numeric_index = all(map(str.isdigit, values[0]))
        has_id_keys = len(values) > len(values[0]) and not (has_numeric_index or has_expected_column)
        if has_id_keys or all(map(str.isdigit, content)):  # pandas' orient="index"
            return values
        return [{name: column[index] for name, column in content.items()} for index in values[0]]
    if values and all(isinstance(value, list) for value in values):
        if _is_split_orient(content):
            return [dict(zip(map(str, content["columns"]), row, strict=True)) for row in content["data"]]
        if all(len(column) == len(values[0]) for column in values):
            return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    return [content]


def _is_split_orient(content: Row) -> bool:
    if content.keys() - {"index"} != {"columns", "data"}:
        return False
    return all(isinstance(row, list) and len(row) == len(content["columns"]) for row in content["data"])
