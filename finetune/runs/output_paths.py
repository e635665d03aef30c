"""Decides whether a command may write the file that its `out` parameter names."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from finetune.data.readers.files import list_data_files
from finetune.errors import UserError
from finetune.recipe.schema import SPLITS
from finetune.runs.folder import (
    CHECKPOINT_DIRECTORY,
    DECISION_FILE,
    EVALUATION_FILE,
    LOG_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    RECIPE_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    StoredRun,
)

_RUN_FILE_NAMES = (
    MANIFEST_FILE,
    RECIPE_FILE,
    WEIGHTS_FILE,
    TOKENIZER_FILE,
    LOG_FILE,
    METRICS_FILE,
    EVALUATION_FILE,
    DECISION_FILE,
    CHECKPOINT_DIRECTORY,
)


def validate_output_path(path: Path, overwrite: bool, inputs: Iterable[object] = ()) -> None:
    """Check that writing to `path` loses no data.

    Args:
        path: The output file. A pipe or a device is always accepted.
        overwrite: Whether an existing file that is not an input may be replaced.
        inputs: The files, directories and open streams that the command depends on. Other objects are ignored.

    Raises:
        UserError: If `path` is a directory, has no parent directory, is an input, or exists and `overwrite` is false.
    """
    if not path.parent.is_dir():
        raise UserError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if path.is_dir():
        raise UserError(f"Cannot write {path}: it is a directory. Pass a file name to --out.")
    if not path.is_file():
        return
    if any(_contains_file(source, path) for source in inputs):
        raise UserError(f"{path} already exists and is an input, which is never overwritten. Choose another --out.")
    if not overwrite:
        raise UserError(f"{path} already exists. Choose another --out, or pass --overwrite to replace it.")


def get_run_inputs(run: StoredRun) -> list[Path]:
    """Return the local paths that `run` depends on: its stored files, its base model and its data."""
    data_config = run.recipe.data
    paths = [run.folder / name for name in _RUN_FILE_NAMES] + [Path(run.recipe.model)]
    paths += [path for path in (run.folder / CHECKPOINT_DIRECTORY).glob("step-*/*") if path.is_file()]
    for source in (getattr(data_config, split) for split in SPLITS):
        if isinstance(source, Path):
            paths.append(source)
            if data_config.label_file:
                paths.append(source.parent / data_config.label_file.replace("{stem}", source.stem))
    return paths


def _contains_file(source: object, path: Path) -> bool:
    """Compare inodes, so that links and redirected standard input are recognized."""
    with suppress(OSError, ValueError):  # the source no longer exists, is closed or has no file descriptor
        if isinstance(source, str | Path):
            if Path(source).is_dir():
                return any(file.is_file() and path.samefile(file) for file in list_data_files(Path(source)))
            return path.samefile(source)
        if callable(get_descriptor := getattr(type(source), "fileno", None)):
            return os.path.samestat(os.fstat(get_descriptor(source)), path.stat())
    return False
