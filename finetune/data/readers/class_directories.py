"""Read a directory with one subdirectory per class, each containing tables or one text file per example."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from finetune.data.readers.header_detection import DELIMITERS, split_column_names
from finetune.data.readers.table import MAX_VALUE_CHARACTERS, ReadOptions, Row, Table, normalize_column_name
from finetune.data.readers.text import TextFile
from finetune.errors import UserError, format_names

UNLABELED_DIRECTORY_NAMES = ("unsup", "unlabeled", "unlabelled")  # IMDb uses `unsup`
SAMPLE_FILE_COUNT = 10

_DOCUMENT_SUFFIX = re.compile(r"|\.(txt|text|md|rst|eml|html?|[0-9a-f]{5,}|\d+)")
_SPLIT_NAME = re.compile(r"(.*[-_ ])?(train(ing)?|test(ing)?|dev|val(id(ation)?)?)", re.IGNORECASE)


def is_document(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a plain text document. Mail archives use numbers or none."""
    return bool(_DOCUMENT_SUFFIX.fullmatch(path.suffix.lower()))


def is_split_name(name: str) -> bool:
    """Return whether a directory is named after a split, as `train` and `20news-bydate-test` are."""
    return bool(_SPLIT_NAME.fullmatch(name))


def are_plain_documents(paths: Sequence[Path], options: ReadOptions) -> bool:
    """Return whether the files contain plain text, and not JSON, labeled lines or the shards of a table."""
    sample_paths = paths[:: max(1, len(paths) // SAMPLE_FILE_COUNT)]
    samples = []
    for path in sample_paths:
        lines = TextFile.open(path, str(path), options.encoding).read_lines()
        if sample := list(islice(filter(None, map(str.strip, lines)), 3)):
            samples.append(sample)
    table_count = sum(_is_table_sample(sample, options) for sample in samples)
    first_lines = {sample[0] for sample in samples}
    has_shared_header = len(samples) > 1 and len(first_lines) == 1 and all(map(_has_constant_field_count, samples))
    return 2 * table_count < len(samples) and not has_shared_header


def read_class_directories(directory: Path, paths: Sequence[Path], options: ReadOptions) -> Table:
    """Read the columns `text`, `label` (the subdirectory's name) and `file` (the relative path).

    Args:
        directory: The parent of the class directories.
        paths: The documents below `directory`. A document directly in `directory` has no label.
        options: Supplies `encoding` and `layout`.

    Raises:
        UserError: If the subdirectories are splits, or a file cannot be decoded.
    """
    relative_paths = [path.relative_to(directory) for path in paths]
    class_names = sorted({path.parts[0] for path in relative_paths if len(path.parts) > 1})
    split_names = list(filter(is_split_name, class_names))
    if options.layout == "auto" and 2 * len(split_names) > len(class_names):
        raise UserError(
            f"{directory} has the subdirectories {format_names(split_names)}, which look like splits. "
            f"Specify one of them, such as {directory / split_names[-1]}. "
            "If they are classes, set data.layout=class_directories."
        )

    def read_rows() -> Iterator[tuple[str, Row]]:
        for path, relative_path in zip(paths, relative_paths, strict=True):
            if path.stat().st_size > 4 * MAX_VALUE_CHARACTERS:
                raise UserError(f"{path} is too long (the limit is {MAX_VALUE_CHARACTERS:,} characters).")
            text = "".join(TextFile.open(path, str(path), options.encoding).read_blocks())
            yield str(path), {"text": text, "label": _get_class_name(relative_path), "file": relative_path.as_posix()}

    header = ["text", "label", "file"]
    return Table(str(directory), header, read_rows(), row_count=len(paths), layout="class_directories")


def add_class_column(table: Table, relative_path: Path) -> Table:
    """Return `table` with the column `label`, the first directory of `relative_path`.

    Raises:
        UserError: If the table already has that column.
    """
    if "label" in map(normalize_column_name, table.header):
        raise UserError(f"{table.source_name} has its own column 'label'. To read that, set data.layout=table.")
    return table.add_constant_columns({"label": _get_class_name(relative_path)})


def _get_class_name(relative_path: Path) -> str | None:
    name, *other_parts = relative_path.parts
    return name if other_parts and name not in UNLABELED_DIRECTORY_NAMES else None


def _is_table_sample(lines: Sequence[str], options: ReadOptions) -> bool:
    if lines[0].startswith(('{"', "[{", "__label__")) or lines[0] in ("{", "["):
        return True
    expected_columns = options.expected_columns
    has_header = len(lines) > 1 and bool(expected_columns) and expected_columns <= split_column_names(lines[0])
    return has_header or (len(lines) > 1 and _has_constant_field_count(lines, "\t"))


def _has_constant_field_count(lines: Sequence[str], delimiters: str = DELIMITERS) -> bool:
    return any(
        delimiter in lines[0] and len({line.count(delimiter) for line in lines}) == 1 for delimiter in delimiters
    )
