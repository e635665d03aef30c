"""Select the reader for a file or a directory."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from finetune.console import log_warning
from finetune.data.readers import prefixed_lines
from finetune.data.readers.class_directories import (
    add_class_column,
    are_plain_documents,
    is_document,
    read_class_directories,
)
from finetune.data.readers.columnar import read_dataset, read_parquet
from finetune.data.readers.delimited import Dialect, detect_dialect, read_delimited
from finetune.data.readers.header_detection import is_column_name
from finetune.data.readers.json_reader import read_json, read_json_lines
from finetune.data.readers.split_names import get_split_name
from finetune.data.readers.table import ReadOptions, Row, Table, find_column, normalize_column_name
from finetune.data.readers.text import TextFile
from finetune.errors import UserError, format_names, format_suggestion

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_LINES_SUFFIXES, ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")
# Formats that may contain rows and have no reader. A file with any other unknown suffix is tried as text.
UNSUPPORTED_TABLE_SUFFIXES = (
    *(".xls", ".xlsb", ".ods", ".numbers", ".xml", ".arff", ".arrow", ".feather", ".orc", ".avro"),
    *(".db", ".sqlite", ".h5", ".pkl", ".pickle", ".sav", ".dta", ".rds", ".spacy"),
)
UNSUPPORTED_SUFFIXES = (
    *UNSUPPORTED_TABLE_SUFFIXES,
    *(".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar", ".pdf", ".doc", ".docx", ".rtf", ".odt"),
)
MIN_TABLE_REGULARITY = 0.9
NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
IGNORED_PREFIXES = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")


def read_file(path: Path, options: ReadOptions, source_name: str | None = None) -> Table:
    """Open a file or a directory as a table.

    Args:
        path: The file or directory.
        options: The parsing options.
        source_name: Its name in messages, by default the path.

    Raises:
        UserError: If it is missing, malformed or in an unsupported format.
    """
    source_name = source_name or str(path)
    if path.is_dir():
        return _read_directory(path, options)
    if not path.is_file():
        suggestion = format_suggestion(
            path.name, (sibling.name for sibling in path.parent.glob("*") if sibling.is_file())
        )
        raise UserError(f"There is no file {path}.{suggestion}")
    suffix = get_format_suffix(path)
    is_gzipped_binary = suffix in (*WORKBOOK_SUFFIXES, ".parquet") and path.suffix.lower() == ".gz"
    if suffix in UNSUPPORTED_SUFFIXES or is_gzipped_binary:
        raise UserError(f"{path}: unsupported file format. Save it as one of {format_names(TABLE_SUFFIXES)}.")
    if suffix == ".parquet":
        return read_parquet(path, source_name)
    if suffix in WORKBOOK_SUFFIXES:
        from finetune.data.readers.excel import read_workbook  # openpyxl is slow to import

        return read_workbook(path, source_name, options)
    return _read_text_file(TextFile.open(path, source_name, options.encoding), suffix, options)


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring a final `.gz`."""
    return Path(path.stem if path.suffix.lower() == ".gz" else path.name).suffix.lower()


def is_saved_dataset(directory: Path) -> bool:
    """Return whether `datasets.Dataset.save_to_disk` wrote `directory`."""
    return (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()


def list_data_files(directory: Path) -> list[Path]:
    """List the files below `directory` in sorted order, following symlinks and omitting hidden and system files."""
    files = []
    visited_directories = set()
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        visited_directories.add(Path(parent).resolve())
        directory_names[:] = [
            name
            for name in sorted(directory_names)
            if not name.startswith(IGNORED_PREFIXES) and Path(parent, name).resolve() not in visited_directories
        ]
        files += [Path(parent, name) for name in file_names if not name.startswith(IGNORED_PREFIXES)]
    return sorted(files)


def _read_text_file(text_file: TextFile, suffix: str, options: ReadOptions) -> Table:
    if suffix == ".json":
        return read_json(text_file, options)
    if suffix not in (".csv", ".tsv"):
        first_line = next(filter(None, map(str.strip, text_file.read_lines())), "")
        is_json_array = first_line.startswith("[{") or first_line == "["
        if first_line.startswith('{"') or (suffix in JSON_LINES_SUFFIXES and not is_json_array):
            return read_json_lines(text_file)
        if is_json_array or first_line.startswith("{"):
            return read_json(text_file, options)
    dialect = detect_dialect(text_file, options, "," if suffix == ".csv" else "\t")
    return _try_read_prefixed_lines(text_file, dialect, options) or read_delimited(text_file, dialect, options)


def _try_read_prefixed_lines(text_file: TextFile, dialect: Dialect, options: ReadOptions) -> Table | None:
    """Return None if the file has a header or regular columns, or its lines do not start with labels."""
    header = dialect.header
    has_header = header.match_count > 1 or (header.match_count == 1 and header.record_index == 0)
    if options.layout == "table" or options.header or has_header:
        return None
    has_columns = header.regularity >= MIN_TABLE_REGULARITY and not header.match_count
    if has_columns and dialect.delimiter == ",":  # commas that are all followed by a space may be punctuation
        has_columns = bool(re.search(r",\S", next(text_file.read_blocks())))
    first_record = dialect.sample[header.record_index][1] if dialect.sample else []
    has_fasttext_start = "__label__" in "".join(first_record) or not has_columns
    if has_fasttext_start and prefixed_lines.has_fasttext_labels(text_file):
        return prefixed_lines.read_fasttext_lines(text_file)
    if options.layout == "prefixed_lines":
        has_other_header = has_columns and all(map(is_column_name, first_record))
        is_prefixed = " " in "".join(first_record[:1]).strip() and not has_other_header
    else:
        is_prefixed = not has_columns and prefixed_lines.has_label_prefixes(text_file)
    return prefixed_lines.read_prefixed_lines(text_file) if is_prefixed else None


def _read_directory(directory: Path, options: ReadOptions) -> Table:
    """Read a saved `datasets.Dataset`, a directory for each class, or the tables in the directory in sorted order."""
    if is_saved_dataset(directory):
        import datasets

        return read_dataset(datasets.load_from_disk(directory), str(directory))
    paths = list_data_files(directory)
    if documents := _find_documents(directory, paths, options):
        table = read_class_directories(directory, documents, options)
        _warn_about_skipped_files(directory, paths, documents)
        return table

    unsupported_names = [path.name for path in paths if _is_unsupported_table(path)]
    if unsupported_names:
        raise UserError(
            f"{directory} contains files that cannot be read: {format_names(unsupported_names)}. "
            f"Move them, or save them as one of {format_names(TABLE_SUFFIXES)}."
        )
    table_paths = [path for path in paths if get_format_suffix(path) in TABLE_SUFFIXES]
    if not table_paths:
        raise UserError(
            f"The directory {directory} has no file with one of the suffixes {format_names(TABLE_SUFFIXES)}."
        )
    _warn_about_skipped_files(directory, paths, table_paths)
    _warn_about_mixed_splits(directory, table_paths)
    return _concatenate_files(directory, table_paths, options)


def _find_documents(directory: Path, paths: Sequence[Path], options: ReadOptions) -> list[Path]:
    """Return the files that each contain one example, or an empty list if the directory contains tables."""
    if options.layout == "table" or options.header:
        return []
    nested_paths = [path for path in paths if path.parent != directory]
    if options.layout == "class_directories":
        candidates = nested_paths or paths  # documents to predict need no class directory
    else:
        candidates = nested_paths if 2 * len(nested_paths) > len(paths) else []
    documents = list(filter(is_document, candidates))
    if 2 * len(documents) <= len(candidates):
        return []
    return documents if options.layout == "class_directories" or are_plain_documents(documents, options) else []


def _is_unsupported_table(path: Path) -> bool:
    is_compressed_table = get_format_suffix(Path(path.stem)) in TABLE_SUFFIXES and path.suffix in UNSUPPORTED_SUFFIXES
    return is_compressed_table or get_format_suffix(path) in UNSUPPORTED_TABLE_SUFFIXES


def _warn_about_skipped_files(directory: Path, paths: Sequence[Path], used_paths: Sequence[Path]) -> None:
    if skipped_paths := sorted(set(paths) - set(used_paths)):
        names = format_names((path.relative_to(directory) for path in skipped_paths), 5)
        log_warning(f"{directory}: {len(skipped_paths):,} of {len(paths):,} files are skipped: {names}.")


def _warn_about_mixed_splits(directory: Path, paths: Sequence[Path]) -> None:
    path_by_split: dict[str, Path] = {}
    for path in paths:
        for word in re.findall(r"[a-zA-Z]+", str(path.relative_to(directory))):
            if split_name := get_split_name(word):
                path_by_split.setdefault(split_name, path.relative_to(directory))
    if len(set(path_by_split.values())) > 1:
        log_warning(
            f"{directory} is read as one split, but contains {format_names(path_by_split.values())}. "
            "To read them separately, set data.train, data.validation and data.test to separate paths."
        )


def _parse_partitions(relative_path: Path) -> Row:
    """Return the columns that a partitioned Parquet dataset stores in directory names, as in `label=spam`."""
    pairs = (name.split("=", 1) for name in relative_path.parent.parts if "=" in name)
    return {key: None if value == NULL_PARTITION_VALUE else unquote(value) for key, value in pairs}


def _are_columns_compatible(first_header: Sequence[str], header: Sequence[str], options: ReadOptions) -> bool:
    """Return whether two files of a directory share columns, and differ only in those that the recipe does not read."""
    shared_names = set(first_header) & set(header)
    other_names = map(normalize_column_name, set(first_header) ^ set(header))
    has_duplicates = len(set(header)) < len(header)
    has_shared_names = len(shared_names) >= min(2, len(first_header)) > 0
    return has_shared_names and not has_duplicates and options.expected_columns.isdisjoint(other_names)


def _concatenate_files(directory: Path, paths: Sequence[Path], options: ReadOptions) -> Table:
    def read_table(path: Path) -> Table:
        table = read_file(path, options)
        relative_path = path.relative_to(directory)
        if not table.header or path.parent == directory:
            return table
        if options.layout == "class_directories":
            return add_class_column(table, relative_path)
        partitions = _parse_partitions(relative_path) if path.suffix == ".parquet" else {}
        return table.add_constant_columns({key: value for key, value in partitions.items() if key not in table.header})

    first_table = read_table(paths[0])

    def read_rows() -> Iterator[tuple[str, Row]]:
        yield from first_table.rows
        for path in paths[1:]:
            table = read_table(path)
            new_names = {name: find_column(name, first_table.header, str(paths[0])) or name for name in table.header}
            if table.header and not _are_columns_compatible(first_table.header, list(new_names.values()), options):
                raise UserError(
                    f"{path} has the columns {format_names(table.header)}, but {paths[0]} has "
                    f"{format_names(first_table.header)}. Use the same columns in all files, "
                    f"or move one out of {directory}."
                )
            for location, row in table.rows:
                yield location, {new_names[name]: value for name, value in row.items()}

    return replace(first_table, source_name=str(directory), rows=read_rows(), row_count=None)
