"""Decode a text file, which may be gzipped, as many times as a reader needs."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Self

import chardet

from finetune.console import log_warning
from finetune.data.readers.compression import validate_expansion
from finetune.data.readers.table import MAX_VALUE_CHARACTERS
from finetune.errors import UserError

MAX_LINE_CHARACTERS = 4 * MAX_VALUE_CHARACTERS
BLOCK_CHARACTERS = 2**18
ENCODING_SAMPLE_BYTES = 2**23
MIN_ENCODING_CONFIDENCE = 0.1  # below this, chardet confuses code pages

_UNICODE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS_ENCODINGS = [f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))] + ["gb18030"]
_ENCODING_HINT = "Save it as UTF-8, or name its encoding (cp1252, utf-16, …) in data.encoding, or with --encoding."
_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class TextFile:
    """A file with a known encoding. Its read methods raise `UserError` if it cannot be decoded or exceeds a limit."""

    path: Path
    source_name: str
    encoding: str

    @classmethod
    def open(cls, path: Path, source_name: str, encoding: str | None) -> Self:
        """Open `path` with `encoding`, or with the encoding that chardet detects if that is None.

        Raises:
            UserError: If the detection has low confidence. `source_name` names the file in messages.
        """
        if encoding:
            return cls(path, source_name, encoding)
        with _open_decompressed(path, source_name) as (file, _):
            sample = file.read(ENCODING_SAMPLE_BYTES)
        candidates = _UNICODE_ENCODINGS + _WINDOWS_ENCODINGS
        detection = chardet.detect(sample, max_bytes=ENCODING_SAMPLE_BYTES, include_encodings=candidates)
        detected_encoding = detection["encoding"]
        if detected_encoding is None or (sample.isascii() and b"\0" not in sample):
            return cls(path, source_name, "utf-8")
        if detected_encoding.lower() not in _UNICODE_ENCODINGS:
            if detection["confidence"] < MIN_ENCODING_CONFIDENCE:
                raise UserError(f"{source_name} is not UTF-8, and its code page is ambiguous. {_ENCODING_HINT}")
            _warn_about_encoding(source_name, detected_encoding)
        return cls(path, source_name, detected_encoding)

    def read_lines(self) -> Iterator[str]:
        """Yield the lines, with every line ending translated to a newline."""
        return chain.from_iterable(map(io.StringIO, self.read_blocks()))

    def read_original_lines(self) -> Iterator[str]:
        """Yield the lines with their own line endings. Call it after `read_lines`, which enforces the limits."""
        with (
            _open_decompressed(self.path, self.source_name) as (binary_file, _),
            io.TextIOWrapper(binary_file, self.encoding, newline="") as file,
        ):
            for line in file:
                yield line.removeprefix(_BYTE_ORDER_MARK)

    def read_blocks(self) -> Iterator[str]:
        """Yield the text in blocks of whole lines."""
        line_count = 0
        partial_line = ""
        for chunk in self._read_chunks():
            if "\0" in chunk:
                raise UserError(f"{self.source_name} is not {self.encoding} text: it has NUL bytes. {_ENCODING_HINT}")
            if len(partial_line) + len(chunk.partition("\n")[0]) >= MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{self.source_name}, line {line_count + 1}: "
                    f"the limit is {MAX_LINE_CHARACTERS:,} characters in a line."
                )
            complete_lines, newline, remainder = chunk.rpartition("\n")
            if newline:
                yield _remove_byte_order_marks(partial_line + complete_lines + newline)
                line_count += chunk.count("\n")
                partial_line = ""
            partial_line += remainder
        if partial_line:
            yield _remove_byte_order_marks(partial_line)

    def read_text(self) -> str:
        """Return the whole text, without a limit on line length."""
        return "".join(self._read_chunks()).removeprefix(_BYTE_ORDER_MARK)

    def _read_chunks(self) -> Iterator[str]:
        with (
            _open_decompressed(self.path, self.source_name) as (binary_file, raw_file),
            io.TextIOWrapper(binary_file, self.encoding) as file,
        ):
            while chunk := file.read(BLOCK_CHARACTERS):
                validate_expansion(binary_file.tell(), raw_file.tell(), self.source_name, "Decompress it first.")
                yield chunk


def _remove_byte_order_marks(block: str) -> str:
    """Remove the byte order mark from the start of every line, since concatenated files have one each."""
    return block.removeprefix(_BYTE_ORDER_MARK).replace(f"\n{_BYTE_ORDER_MARK}", "\n")


@cache  # warn once for a file that is opened several times
def _warn_about_encoding(source_name: str, encoding: str) -> None:
    log_warning(
        f"{source_name} is read as {encoding}. If that is wrong, name the encoding in data.encoding or --encoding."
    )


@contextmanager
def _open_decompressed(path: Path, source_name: str) -> Iterator[tuple[Any, BinaryIO]]:
    """Yield the decompressed stream and the raw file, which are one object unless the file is gzipped."""
    try:
        with path.open("rb") as raw_file:
            is_gzipped = path.suffix.lower() == ".gz"
            yield gzip.GzipFile(fileobj=raw_file) if is_gzipped else raw_file, raw_file
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{source_name}: {error}. {_ENCODING_HINT}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{source_name} is corrupt or is not a gzip file: {error}.") from error
