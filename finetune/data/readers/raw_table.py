"""Build a table from the records of a delimited file or a worksheet, validating every record against the header."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from finetune.console import log_warning
from finetune.data.readers.header_detection import (
    SAMPLE_RECORD_COUNT,
    Cells,
    NumberedCells,
    count_non_empty_cells,
    get_width,
)
from finetune.data.readers.progress import track_rows
from finetune.data.readers.table import ReadOptions, Row, Table, normalize_column_name
from finetune.errors import UserError, format_names

MAX_CATEGORY_COUNT = 1000
MAX_IRREGULAR_RECORDS = 1000  # the number of irregular records that are compared with their columns' values

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


@dataclass(frozen=True)
class RawTable:
    """The parsed records of a file."""

    source_name: str
    record_unit: str  # the unit of record numbers in messages: "line" or "row"
    title_records: Sequence[NumberedCells]  # the records above the header
    read_records: Callable[[], Iterator[NumberedCells]]  # yields the header and the non-blank records below it

    def format_location(self, record_number: int) -> str:
        """Return the location of a record for a message."""
        return f"{self.source_name}, {self.record_unit} {record_number}"


class ColumnDomains:
    """The values of categorical and numeric columns, used to detect values that were shifted to another column."""

    def __init__(self, rows: Iterable[Cells], column_count: int) -> None:
        counters: list[Counter[str]] = [Counter() for _ in range(column_count)]
        for cells in rows:
            for counter, cell in zip(counters, cells, strict=False):
                if len(counter) <= MAX_CATEGORY_COUNT and (value := cell.strip()):
                    counter[value] += 1
        self._counters = counters
        self._is_numeric = [bool(counter) and all(map(_NUMBER.fullmatch, counter)) for counter in counters]
        self._is_categorical = [len(counter) < min(counter.total(), MAX_CATEGORY_COUNT) for counter in counters]

    @property
    def is_informative(self) -> bool:
        """Whether any column is categorical or numeric."""
        return any(self._is_categorical) or any(self._is_numeric)

    def contains(self, column_index: int, cell: str) -> bool:
        """Return whether the column is numeric and `cell` is a number, or is categorical and has this value."""
        if self._is_numeric[column_index]:
            return bool(_NUMBER.fullmatch(cell.strip()))
        return self._is_categorical[column_index] and cell.strip() in self._counters[column_index]


def build_table(raw_table: RawTable, options: ReadOptions, hint: str = "") -> Table:
    """Validate all records in one pass, and return a table that reads them again.

    Args:
        raw_table: The records.
        options: Supplies `header`, `ragged` and the expected column names.
        hint: Appended to the error for a record of the wrong length.

    Raises:
        UserError: If a record does not match the header, or the header is repeated or has duplicate names.
    """
    first_record = next(raw_table.read_records(), None)
    if first_record is None:
        return Table(raw_table.source_name, [], iter(()))
    header_number, names = first_record
    required_names = options.expected_columns.intersection(map(normalize_column_name, options.header or ()))
    has_header = not options.header or bool(required_names and required_names <= set(map(normalize_column_name, names)))
    if options.header and not has_header:
        names = list(options.header)
        if required_names:
            hint += (
                " That header is data.header, "
                f"since the first {raw_table.record_unit} lacks {format_names(sorted(required_names))}."
            )
    for name, count in Counter(map(normalize_column_name, names)).items():
        if count > 1 and name in options.expected_columns:
            raise UserError(f"{raw_table.source_name}: the header has two columns named '{name}'. Rename one.")

    def read_body() -> Iterator[NumberedCells]:
        records = islice(raw_table.read_records(), has_header, None)
        if not options.ragged:
            return records
        return ((record_number, _drop_extra_cells(cells, len(names))) for record_number, cells in records)

    row_count, column_count = _validate_body(raw_table, names, read_body, hint)
    if any(get_width(cells) for _, cells in raw_table.title_records):
        _validate_titles(raw_table, names, [cells for _, cells in islice(read_body(), SAMPLE_RECORD_COUNT)], options)
        log_warning(
            f"{raw_table.source_name}: the header is {raw_table.record_unit} {header_number}; "
            "the text above it is skipped as a title."
        )
    header = _make_unique_names(names[:column_count])

    def read_rows() -> Iterator[tuple[str, Row]]:
        prefix = f"{raw_table.source_name}, {raw_table.record_unit} "
        for record_number, cells in read_body():
            yield f"{prefix}{record_number}", dict(zip(header, cells))  # noqa: B905 (a keyword makes zip much slower)

    original_names = dict(zip(header, names, strict=False))
    return Table(raw_table.source_name, header, read_rows(), has_header, row_count, original_names=original_names)


def matches_header(cells: Cells, header: Sequence[str]) -> bool:
    """Return whether `cells` covers the named columns, and any cells beyond the header's length are empty."""
    named_count = get_width(header)
    return len(cells) >= named_count and (len(cells) <= len(header) or get_width(cells) <= named_count)


def _drop_extra_cells(cells: Cells, column_count: int) -> Cells:
    return [*cells[: column_count - 1], cells[-1]] if len(cells) > column_count else cells


def _make_unique_names(names: Cells) -> list[str]:
    unique_names: dict[str, None] = {}
    for column_number, name in enumerate(names, 1):
        name = name if name.strip() else f"column {column_number}"
        unique_names[f"{name} ({column_number})" if name in unique_names else name] = None
    return list(unique_names)


def _validate_body(
    raw_table: RawTable, names: Cells, read_body: Callable[[], Iterator[NumberedCells]], hint: str
) -> tuple[int, int]:
    """Return the number of rows, and the number of columns that have a name or a value."""
    named_count = column_count = get_width(names)
    row_count = overflow_count = 0
    overflowing_records = []
    for record_number, cells in track_rows(read_body(), f"checking {raw_table.source_name}"):
        row_count += 1
        if cells == names and len(cells) > 1:
            raise UserError(
                f"{raw_table.format_location(record_number)}: the header is repeated. "
                f"Remove this {raw_table.record_unit}."
            )
        if len(cells) == named_count:
            continue
        if not matches_header(cells, names):
            raise UserError(
                f"{raw_table.format_location(record_number)}: "
                f"{len(cells)} values under a header of {named_count} columns. {hint}"
            )
        column_count = max(column_count, get_width(cells))
        if cells[named_count].strip():
            overflow_count += 1
            if overflow_count <= MAX_IRREGULAR_RECORDS:
                overflowing_records.append((record_number, cells))
    if overflowing_records and named_count:
        regular_rows = (cells for _, cells in read_body() if get_width(cells) <= named_count)
        _reject_shifted_records(raw_table, names[:named_count], overflowing_records, regular_rows)
        joined_columns = ", ".join(_make_unique_names(names[:column_count])[named_count - 1 :])
        log_warning(
            f"{raw_table.source_name}: {overflow_count:,} of {row_count:,} rows overflow into unnamed columns after "
            f"'{names[named_count - 1]}', first at {raw_table.record_unit} {overflowing_records[0][0]}. "
            f"To read those values as part of the text, set its role in data.columns to [{joined_columns}]."
        )
    return row_count, column_count


def _reject_shifted_records(
    raw_table: RawTable, names: Cells, overflowing_records: Sequence[NumberedCells], regular_rows: Iterable[Cells]
) -> None:
    """Raise `UserError` if an unquoted delimiter has shifted the last column's value into an unnamed column."""
    domains = ColumnDomains(regular_rows, len(names))
    last_index = len(names) - 1
    for record_number, cells in overflowing_records:
        last_value = cells[get_width(cells) - 1]
        if (
            last_index
            and domains.contains(last_index, last_value)
            and not domains.contains(last_index, cells[last_index])
        ):
            raise UserError(
                f"{raw_table.format_location(record_number)}: the values are shifted, so '{names[-1]}' is "
                f"{format_names([cells[last_index]])} and {format_names([last_value])} is in an unnamed column. "
                "Join the text that was split across cells, or name that column."
            )


def _validate_titles(raw_table: RawTable, names: Cells, rows: Sequence[Cells], options: ReadOptions) -> None:
    """Raise `UserError` if a record above the header shares a value with `rows`, and is therefore a data row."""
    indices = [index for index, name in enumerate(names) if normalize_column_name(name) in options.expected_columns]
    values = {(index, cells[index]) for cells in rows for index in indices if cells[index].strip()}
    for record_number, cells in raw_table.title_records:
        if count_non_empty_cells(cells) > 1 and values.intersection(enumerate(cells)):
            raise UserError(
                f"{raw_table.format_location(record_number)} looks like a row, but is above the header. "
                "Move the header up."
            )
