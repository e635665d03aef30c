"""Read CSV and TSV files. Every value stays a string, and no row is silently merged or dropped."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from finetune.console import log_warning
from finetune.data.readers.header_detection import (
    DELIMITERS,
    SAMPLE_RECORD_COUNT,
    Cells,
    HeaderCandidate,
    NumberedCells,
    find_header,
    get_width,
)
from finetune.data.readers.raw_table import MAX_IRREGULAR_RECORDS, ColumnDomains, RawTable, build_table, matches_header
from finetune.data.readers.table import MAX_VALUE_CHARACTERS, MultilineCell, ReadOptions, Table
from finetune.data.readers.text import TextFile
from finetune.errors import UserError

MAX_SAMPLE_LINES = 3000
MAX_SAMPLE_CHARACTERS = 5_000_000
MAX_SAMPLE_LINE_CHARACTERS = 100_000


class Dialect(NamedTuple):
    """The most likely delimiter, with the header and the first records that it produces."""

    delimiter: str
    header: HeaderCandidate
    sample: list[NumberedCells]


@dataclass
class _DelimitedParser:
    """Parses a file from its header onwards, and collects the records that an unescaped quote may have merged."""

    text_file: TextFile
    delimiter: str
    skipped_line_count: int
    is_quoted: bool = True
    skips_initial_space: bool = False
    keeps_line_endings: bool = False
    has_multiline_value: bool = field(default=False, init=False)
    multiline_records: dict[int, Cells] = field(default_factory=dict, init=False)

    def read_records(self) -> Iterator[NumberedCells]:
        lines = self.text_file.read_original_lines() if self.keeps_line_endings else self.text_file.read_lines()
        reader = csv.reader(
            islice(lines, self.skipped_line_count, None),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.skips_initial_space,
            strict=True,
        )
        line_number = first_line_number = self.skipped_line_count + 1
        column_count = 0
        try:
            for cells in reader:
                next_line_number = first_line_number + reader.line_num
                if next_line_number > line_number + 1:
                    self.has_multiline_value = True
                    if self.keeps_line_endings:
                        cells = [MultilineCell(cell) if "\r" in cell else cell for cell in cells]
                    elif column_count:
                        self._collect_multiline_record(line_number, cells)
                # In a file with one column, a quoted empty value is a row.
                if any(map(str.strip, cells)) or column_count == len(cells) == 1:
                    column_count = column_count or len(cells)
                    yield line_number, cells
                line_number = next_line_number
        except csv.Error as error:
            raise UserError(
                f"{self.text_file.source_name}, line {line_number}: {error}. "
                "Check for an unmatched double quote. If the file's quotes are all text, set data.quoting=none."
            ) from error

    def split_lines(self, cells: Cells) -> list[Cells]:
        """Return the cells that each line of a multiline record would have if its quotes were text."""
        return [line.split(self.delimiter) for line in self.delimiter.join(cells).split("\n") if line.strip()]

    def _collect_multiline_record(self, line_number: int, cells: Cells) -> None:
        if len(self.multiline_records) < MAX_IRREGULAR_RECORDS:
            lines = self.split_lines(cells)
            complete_line_count = sum(len(line) >= len(cells) for line in lines)
            if complete_line_count > 1 and 2 * complete_line_count > len(lines):
                self.multiline_records[line_number] = cells


def detect_dialect(text_file: TextFile, options: ReadOptions, default_delimiter: str) -> Dialect:
    """Parse the start of the file with each delimiter, and return the one that gives the most likely header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_VALUE_CHARACTERS))
    lines = _read_sample_lines(text_file)
    dialects = []
    for delimiter in dict.fromkeys(default_delimiter + DELIMITERS):
        sample = list(islice(_parse_leniently(lines, delimiter, options.quoting != "none"), SAMPLE_RECORD_COUNT))
        dialects.append(Dialect(delimiter, find_header([cells for _, cells in sample], options), sample))
    best_dialect = max(dialects, key=lambda dialect: dialect.header)
    return best_dialect if best_dialect.header.column_count > 1 else best_dialect._replace(delimiter=default_delimiter)


def read_delimited(text_file: TextFile, dialect: Dialect, options: ReadOptions) -> Table:
    """Read a delimited file.

    Args:
        text_file: The file.
        dialect: The result of `detect_dialect`.
        options: Supplies `quoting`, `header` and `ragged`.

    Raises:
        UserError: If a record is malformed or has the wrong length, or an unescaped quote merges rows.
    """
    delimiter, header, sample = dialect
    header_line_number = sample[header.record_index][0] if sample else 1
    parser = _DelimitedParser(text_file, delimiter, header_line_number - 1, is_quoted=False)
    if options.quoting != "none" and any('"' in block for block in text_file.read_blocks()):
        skips_initial_space = _has_space_before_quote(replace(parser, is_quoted=True))
        quoted_parser = replace(parser, is_quoted=True, skips_initial_space=skips_initial_space)
        if options.quoting == "csv" or delimiter != "\t" or _uses_csv_quoting(quoted_parser, parser):
            parser = quoted_parser

    hint = f"A value that contains {delimiter!r} or a line break must be in double quotes."
    if delimiter == "\t":
        hint += " If rows have extra values before their last, as in GLUE's SNLI, set data.ragged=true."
    raw_table = RawTable(text_file.source_name, "line", sample[: header.record_index], parser.read_records)
    table = build_table(raw_table, options, hint)
    if parser.multiline_records and options.quoting == "auto":
        _report_merged_lines(parser, raw_table, table)
    parser.keeps_line_endings = parser.has_multiline_value  # for the last pass, which `table.rows` has not started
    if parser.keeps_line_endings and table.has_header_row:
        _, names = next(parser.read_records())
        return replace(table, original_names=dict(zip(table.header, names, strict=False)))
    return table


def _read_sample_lines(text_file: TextFile) -> list[str]:
    lines = []
    character_count = 0
    for line in islice(text_file.read_lines(), MAX_SAMPLE_LINES):
        lines.append(line[:MAX_SAMPLE_LINE_CHARACTERS])
        character_count += len(lines[-1])
        if character_count > MAX_SAMPLE_CHARACTERS:
            break
    return lines


def _parse_leniently(lines: Sequence[str], delimiter: str, is_quoted: bool) -> Iterator[NumberedCells]:
    """Yield records. A line whose quote is not validly closed, as in a title, is a record of its own."""
    index = 0
    while index < len(lines):
        reader = csv.reader(
            lines[index:],
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        try:
            cells = next(reader)
            line_count = reader.line_num
        except csv.Error:
            cells = lines[index].rstrip("\n").split(delimiter)
            line_count = 1
        yield index + 1, cells
        index += line_count


def _has_space_before_quote(parser: _DelimitedParser) -> bool:
    """Return whether a field looks like `, "text"`. Such a file needs `skipinitialspace` to parse its quotes."""
    boundary = f"[{re.escape(parser.delimiter)}\n]"
    pattern = re.compile(f'{boundary} +"(?!"(?!{boundary}|"))')  # not an escaped quote inside a value
    if not any(' "' in block and pattern.search(f"\n{block}") for block in parser.text_file.read_blocks()):
        return False
    try:  # the match may also be the end of a quoted value
        cells = (cell for _, record in parser.read_records() for cell in record)
        return any(cell.startswith(" ") and cell.lstrip(" ").startswith('"') for cell in cells)
    except UserError:
        return True


def _uses_csv_quoting(quoted_parser: _DelimitedParser, unquoted_parser: _DelimitedParser) -> bool:
    """Return whether a TSV file's quotes enclose values, as in a spreadsheet export, or are literal, as in GLUE."""
    try:
        record_count = sum(1 for _ in quoted_parser.read_records())
    except UserError:
        return False
    header: Cells = []
    line_count = 0
    for _, cells in unquoted_parser.read_records():
        header = header or cells
        line_count += 1
        if len(header) == 1 or not matches_header(cells, header):
            return True
    return record_count == line_count  # every line is a complete row, so quotes that would join lines are text


def _report_merged_lines(parser: _DelimitedParser, raw_table: RawTable, table: Table) -> None:
    """Raise `UserError` if lines in a quoted value match the columns' values. Warn if only their lengths match."""
    multiline_records = dict(parser.multiline_records)
    body_records = islice(parser.read_records(), table.has_header_row, None)
    domains = ColumnDomains(
        (cells for line_number, cells in body_records if line_number not in multiline_records), len(table.header)
    )
    ambiguous_line_numbers = []
    for line_number, cells in multiline_records.items():
        lines = parser.split_lines(cells)
        row_like_count = sum(_is_row_like(line, cells, domains, len(table.header)) for line in lines)
        if row_like_count > 1 and 2 * row_like_count > len(lines):
            raise UserError(
                f"{raw_table.format_location(line_number)}: a double quote joins {len(lines)} lines into one value, "
                "but they look like separate rows. Remove the stray quote, or set data.quoting to none "
                "(quotes are text) or to csv (the lines are one value)."
            )
        if all(len(line) == len(cells) for line in lines) and (len(lines) > 2 or not domains.is_informative):
            ambiguous_line_numbers.append(line_number)
    if ambiguous_line_numbers:
        log_warning(
            f"{raw_table.format_location(ambiguous_line_numbers[0])}: quotes join several lines into one value, "
            f"here and in {len(ambiguous_line_numbers) - 1:,} other rows. "
            "If each line is a row, set data.quoting=none."
        )


def _is_row_like(line: Cells, record: Cells, domains: ColumnDomains, column_count: int) -> bool:
    """Return whether `line` has a known value in a column before or after the record's multiline value."""
    extra_cell_count = len(line) - len(record)  # the delimiters in the line's own text
    if extra_cell_count < 0:
        return False
    multiline_index = next(index for index, cell in enumerate(record) if "\n" in cell)
    return any(
        domains.contains(index, line[index if index < multiline_index else index + extra_cell_count])
        for index in range(min(get_width(record), column_count))
        if index != multiline_index
    )
