"""Map a table's columns to the roles that a transform takes."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from finetune.data.labeled import cells, hellaswag
from finetune.data.labeled.column_mapping import ColumnMapping, has_column, resolve_paths
from finetune.data.labeled.label_cells import LabelColumn, LabelNotation
from finetune.data.labeled.row_filter import RowFilter
from finetune.data.readers.progress import track_rows
from finetune.data.readers.sources import RowSource, add_label_column, explode_columns, read_table
from finetune.data.readers.table import ReadOptions, Row, Table
from finetune.errors import UserError, format_names
from finetune.recipe import DataConfig
from finetune.transforms import Transform

REVIEW_COLUMN = "answer"  # where Prodigy records whether the annotator accepted a row's label
REJECTED_VALUES = ("reject", "ignore")


@dataclass(frozen=True, slots=True)
class Record:
    """One example before tokenization."""

    inputs: dict[str, Any]  # role → text, or the list of choices
    label: str  # empty if the row has none, and a JSON list for a multi-label target
    location: str

    @property
    def is_empty(self) -> bool:
        """Whether all texts are empty."""
        return not any(self.inputs.values())


class LabeledRecords(NamedTuple):
    """The result of `RecordReader.read_labeled`."""

    records: list[Record]
    label_notation: LabelNotation
    filtered_count: int  # the rows that `data.filter` skipped


class RecordReader:
    """Reads any source with a recipe's column mapping.

    Args:
        data: The recipe's data section.
        task: The transform, which declares the roles.
        roles_resolved: Whether `data` was resolved on the training split. Optional roles that it omits are not read.
        allow_aliases: Whether a role's own name, or its column in `data.makers`, is accepted too.

    Raises:
        UserError: If `data.columns` has an unknown role.
    """

    def __init__(
        self, data: DataConfig, task: type[Transform], roles_resolved: bool = False, allow_aliases: bool = False
    ) -> None:
        self.data = data
        self.task = task
        self._is_resolved = roles_resolved
        self._allow_aliases = allow_aliases
        self.missing_label_values = {  # in the form of `Record.label`
            json.dumps([value], ensure_ascii=False) if data.target == "multi_label" else value
            for value in data.no_label or ()
        }
        self._mapping = ColumnMapping(data, task, roles_resolved, allow_aliases)
        self.roles = self._mapping.input_roles

    def read_table(self, source: RowSource, labeled: bool) -> Table:
        """Open `source`, and apply `data.tidy`, `data.explode` and, if labels are needed, `data.label_file`.

        Raises:
            UserError: If the source cannot be read.
        """
        data = self.data
        options = ReadOptions(
            expected_columns=self._mapping.get_expected_columns(labeled),
            encoding=data.encoding,
            header=data.header,
            sheet=data.sheet,
            ragged=data.ragged,
            layout=data.layout,
            quoting=data.quoting,
        )
        is_file = isinstance(source, str | Path) or hasattr(source, "readinto")
        if self._allow_aliases and is_file and not labeled and self.task.roles == ("text",):
            table = self._read_prediction_file(source, options)
        else:
            table = read_table(source, options)
        if data.tidy and "endings" in table.header:
            table = hellaswag.preprocess_table(table)
        if data.explode and set(data.explode) <= set(table.header):
            table = explode_columns(table, data.explode)
        label_name = self._mapping.list_names("label")[0]
        lacks_labels = labeled and not has_column(table, label_name)
        if data.label_file and lacks_labels and isinstance(source, str | Path):
            path = Path(source).parent / data.label_file.replace("{stem}", Path(source).stem)
            table = add_label_column(table, label_name, path, data.encoding)
        return table

    def resolve_columns(self, table: Table, labeled: bool) -> dict[str, list[str]]:
        """Return role → its column names or paths in `table`. Raise `UserError` if one is missing."""
        return self._mapping.resolve_columns(table, labeled)

    def iter_records(self, table: Table, labeled: bool) -> Iterator[Record]:
        """Yield the records that match `data.filter`. Without labels they are streamed."""
        if labeled:
            return iter(self.read_labeled(table).records)
        rows = RowFilter(self.data.filter, table, requires_columns=not self._is_resolved).select_rows()
        return (record for _, record in self.iter_rows_and_records(replace(table, rows=iter(rows))))

    def iter_rows_and_records(self, table: Table) -> Iterator[tuple[Row, Record]]:
        """Stream every row, unfiltered and unchanged, with its record. Labels are not read."""
        columns = self.resolve_columns(table, labeled=False) if table.header else {}
        for location, row, _, inputs in self._parse_inputs(table.rows, table, columns):
            yield row, Record(inputs, "", location)

    def read_labeled(self, table: Table) -> LabeledRecords:
        """Read all records that match `data.filter`, including those without a label.

        Raises:
            UserError: If a column is missing, or a text or label is invalid.
        """
        columns = self.resolve_columns(table, labeled=True) if table.header else {}
        row_filter = RowFilter(self.data.filter, table, requires_columns=not self._is_resolved)
        rows = track_rows(row_filter.select_rows(), f"reading {table.source_name}", table.row_count)
        used_names = {*self.data.filter, *chain.from_iterable(columns.values())}
        if REVIEW_COLUMN in table.header and REVIEW_COLUMN not in used_names and not self._is_resolved:
            rows = _check_for_rejected_rows(rows)
        label_column = LabelColumn(self.data, self.task.scores_choices, self._is_resolved)
        choice_columns = columns.get("choices", [])
        all_inputs, label_cells, locations = [], [], []
        for location, _, values, inputs in self._parse_inputs(rows, table, columns):
            cell = label_column.read_cell(values, columns["label"], location)
            if choice_columns:
                cell = label_column.add_cell(cells.resolve_answer_key(values, choice_columns, cell), location)
            all_inputs.append(inputs)
            label_cells.append(cell)
            locations.append(location)
        labels_by_cell, notation = label_column.parse()
        records = list(map(Record, all_inputs, map(labels_by_cell.__getitem__, label_cells), locations))
        return LabeledRecords(records, notation, row_filter.skipped_count)

    def _read_prediction_file(self, source: RowSource, options: ReadOptions) -> Table:
        """Read a file to classify. If it has none of the expected columns, accept its only text column."""
        try:
            return self._mapping.accept_only_text_column(read_table(source, options))
        except UserError:
            if options.header and isinstance(source, str | Path):
                with suppress(UserError):  # the training file had no header, but this file may have its own
                    table = self._mapping.accept_only_text_column(read_table(source, replace(options, header=None)))
                    self.resolve_columns(table, labeled=False)
                    return table
            raise

    def _parse_inputs(
        self, rows: Iterable[tuple[str, Row]], table: Table, columns: dict[str, list[str]]
    ) -> Iterator[tuple[str, Row, Row, dict[str, Any]]]:
        """Yield each row's location, the row, the row with the values of column paths added, and the inputs."""
        parsers = [
            (role, cells.parse_choices if role == "choices" else cells.join_columns, names)
            for role, names in columns.items()
            if role != "label"
        ]
        paths = resolve_paths(list(chain.from_iterable(columns.values())), table)
        unmatched_paths = set(paths)
        # A run trained on `question.stem` also accepts rows whose `question` is the text itself.
        fallback_roles = {
            names[0]: role
            for role, names in columns.items()
            if self._allow_aliases and len(names) == 1 and names[0] in paths
        }
        strip = self.data.strip
        location = None
        for location, row in rows:
            if not parsers:
                raise UserError(f"{location} has no columns.")
            values = row
            if paths:
                values = row | {name: path.get_value(row) for name, path in paths.items()}
                for name, role in fallback_roles.items():
                    if values[name] is None and isinstance(row.get(role), str | list):
                        values[name] = row[role]
                unmatched_paths = {name for name in unmatched_paths if values[name] is None}
            yield location, row, values, {role: parse(values, names, location, strip) for role, parse, names in parsers}
        if unmatched_paths and location:
            raise UserError(
                f"{table.source_name}: no row has a value at {format_names(sorted(unmatched_paths))} (data.columns)."
            )


def _check_for_rejected_rows(rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    for location, row in rows:
        if row.get(REVIEW_COLUMN) in REJECTED_VALUES:
            raise UserError(
                f"{location}: '{REVIEW_COLUMN}' is '{row[REVIEW_COLUMN]}', so this row's label may be wrong. "
                f"Set data.filter.{REVIEW_COLUMN}=accept to skip such rows, "
                f"or data.filter.{REVIEW_COLUMN}=[accept,reject,ignore] to keep them."
            )
        yield location, row
