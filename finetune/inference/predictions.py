"""Joins predictions to their input rows, and writes them without losing any input column."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import Any, Literal, TextIO

from finetune.console import escape_control_characters
from finetune.data.labeled.targets import Target, parse_number
from finetune.data.readers.json_reader import serialize_json
from finetune.data.readers.table import Row
from finetune.errors import UserError
from finetune.runs.atomic_io import atomic_write
from finetune.runs.output_paths import validate_output_path
from finetune.runs.termination import exit_on_termination

OutputFormat = Literal["jsonl", "csv", "tsv", "glue"]

# Excel accepts the full-width forms in some locales.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".parquet", ".gz")


@dataclass(frozen=True)
class Predictions:
    """An iterable of input rows merged with their predictions, which are computed lazily and only once."""

    header: Sequence[str]
    target: Target | None  # None if the rows are written without predictions
    rows_and_predictions: Iterator[tuple[Row, Row]]  # each input row and its prediction
    inputs: Sequence[object] = ()  # the files and streams that `save` must not replace
    original_names: Mapping[str, str] = field(default_factory=dict)  # as in `Table`; JSON keys must stay distinct

    def __iter__(self) -> Iterator[Row]:
        return starmap(_merge_prediction, self.rows_and_predictions)

    def write(self, file: TextIO, format: OutputFormat = "jsonl") -> None:
        """Write the predictions to an open file.

        Args:
            file: The output stream.
            format: The output format.

        Raises:
            UserError: If an input row is invalid, or `format` cannot represent the predictions.
        """
        if format == "jsonl":
            for row in self:
                print(escape_control_characters(serialize_json(row)), file=file)
        elif format == "glue":
            self._write_glue(file)
        else:
            self._write_table(file, delimiter="," if format == "csv" else "\t")

    def save(self, path: str | Path, format: OutputFormat | None = None, *, overwrite: bool = False) -> None:
        """Write the predictions to a file, atomically. CSV and TSV get the byte-order mark that Excel needs.

        Args:
            path: The output file.
            format: The output format; by default, inferred from the suffix of `path`.
            overwrite: Whether to replace an existing file. An input is never replaced.

        Raises:
            UserError: If `path` may not or cannot be written, or an input row is invalid.
        """
        path = Path(path)
        format = format or infer_output_format(path)
        validate_predictions_path(path, overwrite, self.inputs)
        encoding = "utf-8-sig" if format in ("csv", "tsv") else "utf-8"
        with exit_on_termination(), _prepare_output_path(path) as write_path:
            with write_path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                self.write(file, format)
            validate_output_path(path, overwrite)  # another process may have created the file since the first check

    def _write_table(self, file: TextIO, delimiter: str) -> None:
        writer = csv.writer(file, delimiter=delimiter)
        escape_text = escape_control_characters if file.isatty() else str
        input_columns = set(self.header)
        prediction_columns = self.target.prediction_columns if self.target else []
        output_columns = _merge_prediction(dict.fromkeys(self.header), dict.fromkeys(prediction_columns))
        writer.writerow(escape_text(_format_cell(self.original_names.get(name, name))) for name in output_columns)
        for row, prediction in self.rows_and_predictions:
            if unknown_columns := row.keys() - input_columns:
                raise UserError(
                    f"The input column '{unknown_columns.pop()}' first appears after the output header was written. "
                    "Write JSON Lines instead."
                )
            ordered_row = {name: row.get(name) for name in self.header}
            output_row = _merge_prediction(ordered_row, _flatten_prediction(prediction, prediction_columns))
            writer.writerow(escape_text(_format_cell(value)) for value in output_row.values())

    def _write_glue(self, file: TextIO) -> None:
        """Write a GLUE submission: each row's index, and its label in GLUE's spelling or its score from 0 to 5."""
        assert self.target
        format_prediction = self.target.create_glue_formatter()
        print("index\tprediction", file=file)
        for index, (_, prediction) in enumerate(self.rows_and_predictions):
            value = format_prediction(prediction["prediction"])
            print(index, escape_control_characters(_format_cell(value)), sep="\t", file=file)


def infer_output_format(path: Path) -> OutputFormat:
    """Return the format for the suffix of `path`, or JSON Lines if the suffix is unknown."""
    formats: dict[str, OutputFormat] = {".csv": "csv", ".tsv": "tsv"}
    return formats.get(path.suffix.lower(), "jsonl")


def validate_predictions_path(path: Path, overwrite: bool, inputs: Sequence[object]) -> None:
    """Check that predictions may be written to `path`.

    Args:
        path: The output file.
        overwrite: Whether an existing file may be replaced.
        inputs: The files and streams that must not be replaced.

    Raises:
        UserError: If the suffix of `path` names an unsupported format, or `validate_output_path` rejects `path`.
    """
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"Cannot write {path}: the suffix {path.suffix} is not supported. Use .jsonl, .csv or .tsv.")
    validate_output_path(path, overwrite, inputs)


@contextmanager
def _prepare_output_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, or `path` itself if it is a pipe or a device."""
    if path.exists() and not path.is_file():
        yield path
    else:
        with atomic_write(path.resolve()) as temporary_path:
            yield temporary_path


def _merge_prediction(row: Row, prediction: Row) -> Row:
    """Append `prediction` to `row`. An input column with a conflicting name is renamed to `input_<name>`."""
    merged_row = row | prediction
    if len(merged_row) == len(row) + len(prediction):
        return merged_row
    renamed_row = dict(row)
    for name in prediction:
        if name in row:
            new_name = f"input_{name}"
            while new_name in renamed_row:
                new_name = f"input_{new_name}"
            renamed_row[new_name] = renamed_row.pop(name)
    return renamed_row | prediction


def _flatten_prediction(prediction: Row, columns: Sequence[str]) -> Row:
    """Flatten `probabilities` into one column per label."""
    probabilities = prediction.get("probabilities")
    if not isinstance(probabilities, dict):
        return prediction
    return dict(zip(columns, [prediction["prediction"], *probabilities.values()], strict=True))


def _format_cell(value: Any) -> str:
    """Convert `value` to text, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    if isinstance(value, list | dict | bool):
        return serialize_json(value)
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES) and parse_number(text) is None
    return f"'{text}" if is_formula else text
