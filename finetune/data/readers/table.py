"""The table type that every reader returns, and the matching of column names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from finetune.errors import UserError, format_names

MAX_VALUE_CHARACTERS = 5_000_000  # bounds the memory of one value

Row = dict[str, Any]


@dataclass(frozen=True)
class ReadOptions:
    """Parsing options. Every field except `expected_columns` is the `data` key of the same name."""

    expected_columns: frozenset[str] = frozenset()  # normalized names, which locate the header
    encoding: str | None = None
    header: Sequence[str] | None = None
    sheet: str | None = None
    ragged: bool = False
    layout: str = "auto"
    quoting: str = "auto"


@dataclass(frozen=True)
class Table:
    """Column names, and rows that are read lazily and only once."""

    source_name: str
    header: list[str]
    rows: Iterator[tuple[str, Row]]  # (location, row) pairs
    has_header_row: bool = True  # false if the column names were assumed and not read from the source
    row_count: int | None = None  # if it is known before the rows are read
    layout: str = "table"  # the value of `data.layout` that describes the source
    original_names: Mapping[str, str] = field(default_factory=dict)  # header name → its spelling in the source

    @classmethod
    def from_rows(cls, source_name: str, header: Iterable[str], rows: Iterable[Any]) -> Self:
        """Build a table whose locations are row numbers, starting at 1."""

        def iter_rows_with_locations() -> Iterator[tuple[str, Row]]:
            for row_number, row in enumerate(rows, 1):
                location = f"{source_name}, row {row_number}"
                yield location, validate_row(row, location)

        return cls(source_name, list(header), iter_rows_with_locations())

    def add_constant_columns(self, values: Row) -> Self:
        """Return this table with `values` appended to every row."""
        if not values:
            return self
        rows = ((location, row | values) for location, row in self.rows)
        return replace(self, header=[*self.header, *values], rows=rows)


class UnreadableCell(str):
    """A spreadsheet error or an uncomputed formula. It raises an error only in a column that the recipe reads."""


class MultilineCell(str):
    """A quoted value with the file's own line endings. They are translated only in a column that the recipe reads."""


def validate_row(row: object, location: str) -> Row:
    """Return `row` as a dict, or raise `UserError` at `location` if it is not a mapping."""
    if not isinstance(row, dict | Mapping):
        raise UserError(f"{location}: a row must map column names to values, got a {type(row).__name__}.")
    return dict(row)


def collect_keys(rows: Iterable[Any]) -> list[str]:
    """Return the keys of all mappings in `rows`, in order of first occurrence."""
    merged_row: Row = {}
    for row in rows:
        if isinstance(row, dict | Mapping):
            merged_row.update(row)
    return list(merged_row)


def normalize_column_name(name: object) -> str:
    """Normalize a column name's case, whitespace and underscores."""
    return " ".join(str(name).replace("_", " ").split()).casefold()


def find_column(name: str, header: Sequence[str], source_name: str) -> str | None:
    """Return the column of `header` that equals `name`, exactly or else after normalization, or None.

    Raises:
        UserError: If several columns match after normalization.
    """
    if name in header:
        return name
    matches = [column for column in header if normalize_column_name(column) == normalize_column_name(name)]
    if len(matches) > 1:
        raise UserError(
            f"{source_name}: the columns {format_names(matches)} could each be '{name}'. Rename all but one."
        )
    return matches[0] if matches else None
