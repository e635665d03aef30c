"""Find the header among the first parsed records of a delimited file or a worksheet."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from finetune.data.readers.table import ReadOptions, normalize_column_name

DELIMITERS = ",\t;|"
MAX_HEADER_SEARCH_RECORDS = 30
SAMPLE_RECORD_COUNT = 100
MAX_COLUMN_NAME_WORDS = 3

Cells = list[str]
NumberedCells = tuple[int, Cells]  # a record's first line or row number, and its cells

_SENTENCE_END = re.compile(r"[.!?…。！？]$")  # noqa: RUF001


class HeaderCandidate(NamedTuple):
    """A record that may be the header. Candidates compare by likelihood."""

    match_count: int = 0  # the number of expected column names that it contains
    regularity: float = 0  # the fraction of sampled records with the most common length, or 1 if a name matches
    spans_columns: bool = False  # whether it is as wide as those records, which a title is not
    negative_index: int = 0  # negated so that ties select the earlier candidate
    column_count: int = 0

    @property
    def record_index(self) -> int:
        """The record's index in the sample."""
        return -self.negative_index


def find_header(sample: Sequence[Cells], options: ReadOptions) -> HeaderCandidate:
    """Return the most likely header.

    Args:
        sample: The first records of the file, including blank ones.
        options: Supplies the expected column names. With `options.header`, only the first record is a candidate.
    """
    lengths = Counter(len(cells) for cells in sample if get_width(cells))
    if not lengths:
        return HeaderCandidate()
    modal_length = max(lengths, key=lambda length: (lengths[length], length))
    regularity = lengths[modal_length] / lengths.total() if modal_length > 1 else 0
    max_non_empty_count = max(count_non_empty_cells(cells) for cells in sample if len(cells) == modal_length)

    candidates = []
    for index, cells in enumerate(sample[:MAX_HEADER_SEARCH_RECORDS]):
        if not get_width(cells):
            continue
        if match_count := len(options.expected_columns.intersection(map(normalize_column_name, cells))):
            candidates.append(HeaderCandidate(match_count, 1, True, -index, len(cells)))
            continue
        following_records = sample[index + 1 :]
        precedes_blank_record = len(following_records) > 2 and not get_width(following_records[0])
        is_title = precedes_blank_record and _could_be_header(following_records[1], following_records[2:])
        is_title = is_title or _is_group_header(cells, following_records)
        is_mostly_non_empty = 2 * count_non_empty_cells(cells) > min(max_non_empty_count, 3)
        is_wide_enough = len(cells) >= max_non_empty_count or _is_header_of_overlong_rows(cells, following_records)
        spans_columns = is_wide_enough and is_mostly_non_empty and not is_title
        candidates.append(HeaderCandidate(0, regularity, spans_columns, -index, len(cells)))
    return max(candidates[:1] if options.header else candidates, default=HeaderCandidate())


def _is_group_header(cells: Cells, following_records: Sequence[Cells]) -> bool:
    """Return whether `cells` names groups of columns, as merged cells above a complete header do."""
    if len(following_records) < 3 or count_non_empty_cells(cells) + 2 > count_non_empty_cells(following_records[0]):
        return False
    are_words = all(re.search(r"[^\W\d]", cell) for cell in following_records[0])
    return are_words and _could_be_header(following_records[0], following_records[1:])


def _is_header_of_overlong_rows(cells: Cells, following_records: Sequence[Cells]) -> bool:
    """Return whether `cells` are column names directly above rows that unquoted delimiters have made longer."""
    if len(cells) < 2 or not following_records or not _could_be_header(cells, following_records):
        return False
    next_record = following_records[0]
    return len(next_record) > len(cells) and not _could_be_header(next_record, following_records[1:], max_words=8)


def _could_be_header(cells: Cells, rows: Sequence[Cells], max_words: int = MAX_COLUMN_NAME_WORDS) -> bool:
    """Return whether every cell is a short name that does not recur in its column."""
    values = {(index, cell) for row in rows for index, cell in enumerate(row) if cell.strip()}
    are_short = all(len(cell.split()) <= max_words for cell in cells)
    return bool(get_width(cells)) and are_short and values.isdisjoint(enumerate(cells))


def is_column_name(text: str) -> bool:
    """Return whether `text` has the form of a column name: a few words, without final punctuation."""
    return len(text.split()) <= MAX_COLUMN_NAME_WORDS and not _SENTENCE_END.search(text.strip())


def split_column_names(line: str) -> set[str]:
    """Return the normalized names that `line` would have as a header with any of `DELIMITERS`."""
    return {normalize_column_name(field.strip('"\n')) for field in re.split(f"[{DELIMITERS}]", line)}


def get_width(cells: Sequence[str]) -> int:
    """Return the number of cells, excluding trailing empty ones."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def count_non_empty_cells(cells: Sequence[str]) -> int:
    """Return the number of non-empty cells."""
    return sum(bool(cell.strip()) for cell in cells)
