"""The validation predictions of each evaluation, stored until the run finishes so that a resumed run can cross-fit."""

import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from finetune.runs.atomic_io import TEMPORARY_PREFIX, atomic_write, wrap_write_errors
from finetune.runs.folder import PREDICTIONS_DIRECTORY

PredictionArrays = dict[str, np.ndarray]

_FILE_PATTERN = re.compile(r"step-\d{9,}\.npz")


def save_predictions(run_directory: Path, step: int, arrays: PredictionArrays) -> None:
    """Atomically write the `arrays` of the evaluation at `step`. Raise `UserError` if the write fails."""
    path = _get_predictions_path(run_directory, step)
    with wrap_write_errors(path):
        path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as temporary_path:
        np.savez_compressed(temporary_path, allow_pickle=False, **arrays)


def load_predictions(run_directory: Path, step: int) -> PredictionArrays | None:
    """Return the arrays of the evaluation at `step`, or None if its file is corrupt or missing (0.3.0 wrote none)."""
    try:
        with _get_predictions_path(run_directory, step).open("rb") as file:
            return dict(np.load(file))
    except (FileNotFoundError, BadZipFile, EOFError, ValueError, zlib.error):
        return None


def remove_predictions(run_directory: Path) -> None:
    """Remove the files that `save_predictions` wrote, and their directory unless it contains other files."""
    directory = run_directory / PREDICTIONS_DIRECTORY
    for path in list(directory.glob("*")):
        if _FILE_PATTERN.fullmatch(path.name):
            path.unlink()
        elif path.name.startswith(TEMPORARY_PREFIX):
            shutil.rmtree(path)
    with suppress(OSError):
        directory.rmdir()


def _get_predictions_path(run_directory: Path, step: int) -> Path:
    return run_directory / PREDICTIONS_DIRECTORY / f"step-{step:09}.npz"
