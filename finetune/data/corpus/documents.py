"""Stream unlabeled documents from text files or from a table column, in constant memory."""

from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from finetune.data.labeled import cells
from finetune.data.labeled.records import RecordReader
from finetune.data.readers.files import TABLE_SUFFIXES, get_format_suffix, is_saved_dataset, list_data_files
from finetune.data.readers.header_detection import MAX_HEADER_SEARCH_RECORDS, split_column_names
from finetune.data.readers.sources import RowSource
from finetune.data.readers.table import normalize_column_name
from finetune.data.readers.text import TextFile
from finetune.errors import UserError, format_names
from finetune.recipe import DataConfig, HubSplit, InMemorySource
from finetune.transforms import Classification

DOCUMENT_SEPARATOR = "<|endoftext|>"  # many published corpora put it on its own line between documents
PLAIN_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
CHUNK_CHARACTERS = 2**16


class DocumentChunk(NamedTuple):
    """A document, or one chunk of a document longer than `CHUNK_CHARACTERS`."""

    text: str
    is_last: bool = True  # whether this is the last chunk of its document


def iter_document_chunks(source: RowSource, data: DataConfig) -> Iterator[DocumentChunk]:
    """Yield the non-empty documents of a source, with long text files split into chunks.

    Args:
        source: A text file, a table, a directory of either, or a sequence of strings.
        data: The recipe's data section, for `documents`, `columns`, `encoding` and `strip`.

    Raises:
        UserError: If the source cannot be read, or a table has no text column.
    """
    source = materialize_rows(source)
    if strings := _get_strings(source):
        for text_number, value in enumerate(strings, 1):
            text = cells.parse_text(value, "text", f"The input, text {text_number}", data.strip)
            if text.strip():
                yield DocumentChunk(text)
    elif not isinstance(source, str | Path) or is_saved_dataset(Path(source)) or not Path(source).exists():
        yield from _read_table_documents(source, data)
    else:
        for path in _list_corpus_files(Path(source)):
            text_file = _open_plain_text(path, data)
            yield from _read_text_documents(text_file, data) if text_file else _read_table_documents(path, data)


def materialize_rows(source: Any) -> Any:
    """Return `source` with any one-shot iterator replaced by a list, so that it can be read more than once."""
    if isinstance(source, InMemorySource):
        source.rows = materialize_rows(source.rows)
    return list(source) if isinstance(source, Iterator) else source


def is_plain_text(source: RowSource, data: DataConfig) -> bool:
    """Return whether `source` contains text without columns. It must not be a one-shot iterator."""
    if isinstance(source, str | Path) and Path(source).exists() and not is_saved_dataset(Path(source)):
        return all(_open_plain_text(path, data) for path in _list_corpus_files(Path(source)))
    return bool(_get_strings(source))


def _get_strings(source: Any) -> list[Any]:
    """Return the items of a list, array or Series of strings, and an empty list for any other source."""
    rows = source.rows if isinstance(source, InMemorySource) else source
    if rows is None or isinstance(rows, str | Path | HubSplit | Mapping) or hasattr(rows, "itertuples"):
        return []
    first_item = next(iter(rows), None)
    return list(rows) if isinstance(first_item, str) else []


def _open_plain_text(path: Path, data: DataConfig) -> TextFile | None:
    """Return None for a table. A .txt file is a table if it contains JSON or a header that `data.columns` names."""
    suffix = get_format_suffix(path)
    if suffix in TABLE_SUFFIXES and suffix not in PLAIN_TEXT_SUFFIXES:
        return None
    text_file = TextFile.open(path, str(path), data.encoding)
    if suffix != ".txt":
        return text_file
    first_lines = list(islice(filter(str.strip, text_file.read_lines()), MAX_HEADER_SEARCH_RECORDS))
    expected_columns = {normalize_column_name(name) for names in data.columns.values() for name in names}
    has_header = any(expected_columns & split_column_names(line) for line in first_lines)
    is_json = bool(first_lines) and first_lines[0].lstrip().startswith(('{"', '[{"'))
    return None if data.header or has_header or is_json else text_file


def _list_corpus_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"{path} is a pipe or a device, but a corpus is read more than once. Save it as a file.")
    files = list_data_files(path)
    supported_suffixes = (*PLAIN_TEXT_SUFFIXES, *TABLE_SUFFIXES)
    if unsupported_names := [file.name for file in files if get_format_suffix(file) not in supported_suffixes]:
        raise UserError(
            f"{path} contains files that may not be text: {format_names(unsupported_names, 5)}. Move them, "
            "or rename them to .txt."
        )
    return files


def _read_table_documents(source: RowSource, data: DataConfig) -> Iterator[DocumentChunk]:
    reader = RecordReader(data, Classification)
    records = reader.iter_records(reader.read_table(source, labeled=False), labeled=False)
    return (DocumentChunk(record.inputs["text"]) for record in records if record.inputs["text"].strip())


def _read_text_documents(text_file: TextFile, data: DataConfig) -> Iterator[DocumentChunk]:
    separators = (DOCUMENT_SEPARATOR,) if data.documents == "file" else (DOCUMENT_SEPARATOR, "")
    for is_separator, lines in groupby(text_file.read_lines(), lambda line: line.strip() in separators):
        if is_separator:
            continue
        if data.documents == "line":
            yield from (DocumentChunk(line.strip()) for line in lines)
        else:
            yield from _split_document(lines)


def _split_document(lines: Iterator[str]) -> Iterator[DocumentChunk]:
    """Split before a newline, which is also a token boundary, so that chunking does not change the tokens."""
    buffer: list[str] = []
    character_count = 0
    for line in lines:
        if character_count >= CHUNK_CHARACTERS and not line.isspace():
            yield DocumentChunk("".join(buffer).removesuffix("\n"), is_last=False)
            buffer, character_count = ["\n"], 0
        if buffer or line.strip():
            buffer.append(line)
            character_count += len(line)
    if buffer:
        yield DocumentChunk("".join(buffer).rstrip())
