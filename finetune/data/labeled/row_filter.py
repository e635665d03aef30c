"""Apply `data.filter` to a table."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import methodcaller

from finetune.console import log_warning
from finetune.data.readers.column_paths import format_scalar, resolve_column
from finetune.data.readers.table import Row, Table
from finetune.errors import UserError, format_names, format_suggestion

MAX_REPORTED_VALUES = 10


class RowFilter:
    """Keeps the rows whose value in each column of `conditions` is one of that column's accepted values.

    Args:
        conditions: `data.filter`: column name or path → accepted values.
        table: The table to filter.
        requires_columns: Whether a column that `table` lacks is an error. Otherwise its condition is ignored.

    Raises:
        UserError: If a required column is missing.
    """

    def __init__(self, conditions: Mapping[str, Sequence[str]], table: Table, requires_columns: bool) -> None:
        self.skipped_count = 0
        self._table = table
        self._conditions: list[tuple[Callable[[Row], object], set[str]]] = []
        for name, accepted_values in conditions.items():
            column = resolve_column(name, table.header, table.source_name)
            if column is not None:
                get_value = methodcaller("get", column) if isinstance(column, str) else column.get_value
                self._conditions.append((get_value, set(accepted_values)))
            elif requires_columns and table.header:
                raise UserError(
                    f"{table.source_name} has no column '{name}' (data.filter).{format_suggestion(name, table.header)}"
                )

    def select_rows(self) -> Iterable[tuple[str, Row]]:
        """Return the matching rows, and warn with the count of the others. Raise `UserError` if none match."""
        return self._filter_rows() if self._conditions else self._table.rows

    def _filter_rows(self) -> Iterator[tuple[str, Row]]:
        row_count = 0
        rejected_values: dict[str, None] = {}
        for location, row in self._table.rows:
            row_count += 1
            for get_value, accepted_values in self._conditions:
                value = get_value(row)
                values = [format_scalar(item) for item in (value if isinstance(value, list) and value else [value])]
                if accepted_values.isdisjoint(values):
                    self.skipped_count += 1
                    if len(rejected_values) < MAX_REPORTED_VALUES:
                        rejected_values[values[0]] = None
                    break
            else:
                yield location, row
        source_name = self._table.source_name
        if self.skipped_count == row_count > 0:
            raise UserError(
                f"{source_name}: no row matches data.filter. The values include {format_names(rejected_values)}."
            )
        if self.skipped_count:
            log_warning(f"{source_name}: data.filter skips {self.skipped_count:,} of {row_count:,} rows.")
