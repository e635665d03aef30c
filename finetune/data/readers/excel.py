"""Read Excel workbooks. A cell becomes the string that it would be in a CSV export."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count, islice, repeat
from operator import is_not
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from finetune.console import log_warning
from finetune.data.readers.compression import validate_expansion
from finetune.data.readers.header_detection import SAMPLE_RECORD_COUNT, NumberedCells, find_header
from finetune.data.readers.progress import track_rows
from finetune.data.readers.raw_table import RawTable, build_table
from finetune.data.readers.table import ReadOptions, Table, UnreadableCell
from finetune.errors import UserError, format_names, format_suggestion

MAX_ROW_COUNT = 2**20  # Excel's own limit
MAX_EMPTY_COLUMN_GAP = 32  # a longer run of empty columns is shortened to this
MAX_EMPTY_CELL_COUNT = 5_000_000  # applies to a sheet in which less than 1% of the cells are non-empty


@dataclass(frozen=True)
class _Sheet:
    """A worksheet in sparse form: only non-empty cells are stored."""

    cells_by_row: dict[int, dict[int, str]]  # row number → column index → text

    @cached_property
    def column_indices(self) -> list[int]:
        indices: list[int] = []
        for index in sorted(set().union(*self.cells_by_row.values())):
            gap_start = indices[-1] + 1 if indices else 0
            indices += range(max(gap_start, index - MAX_EMPTY_COLUMN_GAP), index + 1)
        return indices

    def read_records(self, start_index: int = 0) -> Iterator[NumberedCells]:
        for row_number, cells in islice(self.cells_by_row.items(), start_index, None):
            yield row_number, list(map(cells.get, self.column_indices, repeat("")))

    def read_sample(self) -> list[NumberedCells]:
        """Return the first records, with one blank record for each run of blank rows."""
        sample: list[NumberedCells] = []
        for row_number, cells in islice(self.read_records(), SAMPLE_RECORD_COUNT):
            if sample and row_number > sample[-1][0] + 1:
                sample.append((row_number - 1, []))
            sample.append((row_number, cells))
        return sample


def read_workbook(path: Path, source_name: str, options: ReadOptions) -> Table:
    """Read `options.sheet`, or else the only visible sheet that has the expected columns.

    Raises:
        UserError: If the file is corrupt or exceeds a limit, or the sheet is missing or ambiguous.
    """
    sheets = _read_sheets(path, source_name, options.sheet)
    if not sheets:
        return Table(source_name, [], iter(()))
    samples = {name: sheet.read_sample() for name, sheet in sheets.items()}
    headers = {name: find_header([cells for _, cells in sample], options) for name, sample in samples.items()}
    scores = {name: (header.match_count, header.column_count > 1) for name, header in headers.items()}
    best_names = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best_names) > 1:
        raise UserError(
            f"{source_name}: the rows could be in {format_names(best_names)}. Specify one sheet in data.sheet, "
            "or with --sheet."
        )
    name = best_names[0]
    sheet = sheets[name]
    non_empty_count = sum(map(len, sheet.cells_by_row.values()))
    if len(sheet.cells_by_row) * len(sheet.column_indices) > max(MAX_EMPTY_CELL_COUNT, 100 * non_empty_count):
        raise UserError(
            f"{source_name}: the sheet '{name}' has sparse values in {len(sheet.column_indices):,} columns. "
            "Delete the cells outside the table."
        )
    title_records = [record for record in samples[name][: headers[name].record_index] if record[1]]
    return build_table(
        RawTable(source_name, "row", title_records, lambda: sheet.read_records(len(title_records))), options
    )


def _read_sheets(path: Path, source_name: str, sheet_name: str | None) -> dict[str, _Sheet]:
    """Return the selected sheets that are not empty."""
    sheets = {}
    try:
        with zipfile.ZipFile(path) as archive:
            expanded_size = sum(member.file_size for member in archive.infolist())
        validate_expansion(expanded_size, path.stat().st_size, source_name, "Save the sheet as CSV.")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles
            value_workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            formula_workbook = openpyxl.load_workbook(file, read_only=True, data_only=False)
            for worksheet in _select_sheets(value_workbook.worksheets, source_name, sheet_name):
                if cells_by_row := _read_cells(worksheet, formula_workbook[worksheet.title], source_name):
                    sheets[worksheet.title] = _Sheet(cells_by_row)
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"{source_name} does not fit in memory. Save the sheet as CSV.") from error
    except Exception as error:  # the zip and XML parsers' errors have no common base class
        raise UserError(f"{source_name} is corrupt, is encrypted, or is not an xlsx workbook ({error}).") from error
    return sheets


def _select_sheets(worksheets: list[Any], source_name: str, sheet_name: str | None) -> list[Any]:
    sheet_names = [worksheet.title for worksheet in worksheets]
    if sheet_name is None:
        return [worksheet for worksheet in worksheets if worksheet.sheet_state == "visible"]
    if sheet_name in sheet_names:
        return [worksheets[sheet_names.index(sheet_name)]]
    if len(worksheets) > 1:
        raise UserError(
            f"{source_name} has no sheet '{sheet_name}'.{format_suggestion(sheet_name, sheet_names)} Its sheets are "
            f"{format_names(sheet_names)}."
        )
    # This is not an error, since data.sheet applies to all splits.
    log_warning(f"{source_name} has no sheet '{sheet_name}', so its only sheet is read.")
    return worksheets


def _read_cells(value_sheet: Any, formula_sheet: Any, source_name: str) -> dict[int, dict[int, str]]:
    value_sheet.reset_dimensions()  # some programs declare too small a range, which would hide rows
    formula_sheet.reset_dimensions()
    rows = zip(value_sheet.iter_rows(), formula_sheet.iter_rows(values_only=True), strict=True)
    cells_by_row = {}
    for row_number, (cells, formulas) in enumerate(track_rows(rows, f"loading {source_name}"), 1):
        if row_number > MAX_ROW_COUNT:
            raise UserError(f"{source_name} is corrupt: a sheet has more than {MAX_ROW_COUNT:,} rows.")
        if not formulas:
            continue
        non_empty_indices = compress(count(), map(is_not, formulas, repeat(None)))
        texts = {index: _format_cell(cells[index], formulas[index]) for index in non_empty_indices}
        if any(map(str.strip, texts.values())):
            cells_by_row[row_number] = texts
    return cells_by_row


def _format_cell(cell: Any, formula: object) -> str:
    value = cell.value
    if value is None:
        return UnreadableCell(formula) if cell.data_type == "n" else ""
    if isinstance(value, str):
        return UnreadableCell(value) if cell.data_type == "e" else str(unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, int | float) and value == int(value):
        is_zero_padded = re.fullmatch("0+", cell.number_format)
        return str(int(value)).zfill(len(cell.number_format) if is_zero_padded else 0)
    return str(value)
