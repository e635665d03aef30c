"""Open any supported source as a table. Every command and API call reads through `read_table`."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from finetune.data.readers.columnar import read_dataframe, read_dataset
from finetune.data.readers.files import read_file
from finetune.data.readers.hub import read_hub
from finetune.data.readers.table import ReadOptions, Row, Table, collect_keys
from finetune.data.readers.text import TextFile
from finetune.errors import UserError, format_names
from finetune.recipe import HubSplit, InMemorySource

HEADER_SAMPLE_ROWS = 1000  # the rows of an iterator that determine its columns

RowSource = str | Path | HubSplit | InMemorySource | BinaryIO | Iterable[Mapping[str, Any]]


def read_table(source: RowSource, options: ReadOptions) -> Table:
    """Open a source as a table whose rows are read lazily.

    Args:
        source: A path, a Hub split, a binary stream, a DataFrame, a `datasets.Dataset` or an iterable of dicts.
        options: How to parse a file or stream.

    Raises:
        UserError: If the source is missing, malformed or of an unsupported type.
    """
    if isinstance(source, HubSplit):
        return read_hub(source)
    if isinstance(source, str | Path):
        return read_file(Path(source), options)
    if isinstance(source, InMemorySource):
        if source.rows is None:
            raise UserError(f"The rows came from a {source.in_memory} in memory, which a run does not store.")
        return _read_object(source.rows, str(source), options)
    return _read_object(source, "the input", options)


def make_rereadable(source: Any) -> Callable[[], Any]:
    """Buffer a stream or an iterator, and return a function that returns the unconsumed `source` on each call."""
    if hasattr(source, "readinto"):
        return partial(io.BytesIO, source.read())
    buffered_source = list(source) if isinstance(source, Iterator) else source
    return lambda: buffered_source


def _read_object(source: Any, source_name: str, options: ReadOptions) -> Table:
    if hasattr(source, "itertuples"):
        return read_dataframe(source, source_name)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise UserError(f"Expected a file, a DataFrame, a Dataset or a list of rows, not a {type(source).__name__}.")
    if getattr(source, "features", None):
        return read_dataset(source, source_name)
    if hasattr(source, "readinto"):
        return _read_stream(source, options)
    rows = iter(source)
    first_rows = list(rows if isinstance(source, Sequence) else islice(rows, HEADER_SAMPLE_ROWS))
    return Table.from_rows(source_name, collect_keys(first_rows), chain(first_rows, rows))


def _read_stream(stream: Any, options: ReadOptions) -> Table:
    """Copy the stream to a temporary file, because format detection takes more than one pass."""
    temporary_directory = tempfile.TemporaryDirectory()
    path = Path(temporary_directory.name, "rows.txt")
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
    table = read_file(path, options, "the input")

    def read_rows() -> Iterator[tuple[str, Row]]:
        with temporary_directory:
            yield from table.rows

    return replace(table, rows=read_rows())


def explode_columns(table: Table, columns: Sequence[str]) -> Table:
    """Return one row for each item of the parallel lists in `columns`, as RACE needs for an article's questions.

    Raises:
        UserError: While iterating, if a row's values are not lists of equal length.
    """

    def explode_rows() -> Iterator[tuple[str, Row]]:
        for location, row in table.rows:
            lists: list[Any] = [row.get(column) for column in columns]
            if not all(isinstance(items, list) and len(items) == len(lists[0]) for items in lists):
                raise UserError(f"{location}: {format_names(columns)} must be lists of equal length (data.explode).")
            for item_number, items in enumerate(zip(*lists, strict=True), 1):
                yield f"{location}, item {item_number}", row | dict(zip(columns, items, strict=True))

    return replace(table, rows=explode_rows())


def add_label_column(table: Table, name: str, path: Path, encoding: str | None) -> Table:
    """Return `table` with the column `name`, read from a file at `path` that has one line for each row.

    Raises:
        UserError: If the file is missing or, while iterating, if the line and row counts differ.
    """
    if not path.is_file():
        raise UserError(f"data.label_file: there is no file {path}.")
    labels = TextFile.open(path, str(path), encoding).read_text().rstrip().splitlines()

    def join_rows() -> Iterator[tuple[str, Row]]:
        for located_row, label in zip_longest(table.rows, labels):
            if located_row is None or label is None:
                raise UserError(
                    f"{path} has {len(labels):,} lines, which is not one for each row of {table.source_name}."
                )
            location, row = located_row
            yield location, row | {name: label}

    return Table(table.source_name, [*table.header, name], join_rows())
