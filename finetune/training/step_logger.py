"""Writes each step's metrics to log.jsonl."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.runs.atomic_io import fsync_path, wrap_write_errors, write_text
from finetune.runs.folder import LOG_FILE
from finetune.runs.log import read_log


class StepLogger:
    """Appends to a run's log. Each record is visible to readers as soon as it is logged.

    Args:
        run_directory: The directory of the log.
        global_step: The number of completed steps. Existing records of later steps are removed.

    Raises:
        UserError: If the log cannot be written.
    """

    def __init__(self, run_directory: Path, global_step: int) -> None:
        self.path = run_directory / LOG_FILE
        records = [record for record in read_log(run_directory) if record["step"] <= global_step]
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in records))
        with wrap_write_errors(self.path):
            self._file = self.path.open("a", buffering=1, encoding="utf-8")

    def log_step(self, record: Mapping[str, Any]) -> None:
        """Append the fields of a `StepMetrics`. Raise `UserError` if the write fails."""
        with wrap_write_errors(self.path):
            self._file.write(json.dumps(record) + "\n")

    def flush(self) -> None:
        """Block until all records are on disk. Raise `UserError` if that fails."""
        with wrap_write_errors(self.path):
            fsync_path(self.path)

    def close(self) -> None:
        """Close the log file."""
        with suppress(OSError):  # only a record whose write has already raised can still be buffered
            self._file.close()
