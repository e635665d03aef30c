"""Locks a run directory for one training process, and prevents overwriting its contents."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from finetune.errors import UserError
from finetune.runs.atomic_io import TEMPORARY_PREFIX, wrap_write_errors
from finetune.runs.checkpoint_files import list_checkpoints
from finetune.runs.folder import CHECKPOINT_DIRECTORY, MANIFEST_FILE, WEIGHTS_FILE, read_manifest

LOCK_FILE = ".lock"


def is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` is missing, or contains only a lock file and temporary files."""
    if not directory.is_dir():
        return not directory.exists()
    return all(path.name == LOCK_FILE or path.name.startswith(TEMPORARY_PREFIX) for path in directory.iterdir())


def has_saved_state(run_directory: Path) -> bool:
    """Return whether `run_directory` contains weights or a checkpoint."""
    return (run_directory / WEIGHTS_FILE).exists() or bool(list_checkpoints(run_directory))


def make_exists_error(directory: Path, hint_prefix: str = "Choose") -> UserError:
    """Return the error for a non-empty output `directory`. `hint_prefix` starts the suggestion of an unused path."""
    candidates = (Path(f"{directory.absolute()}-{number}") for number in count(2))
    unused_path = os.path.relpath(next(path for path in candidates if not path.exists()))
    return UserError(
        f"{directory} already exists, and is never overwritten. {hint_prefix} another directory: --out {unused_path}"
    )


@contextmanager
def lock_run_directory(run_directory: Path, resume: bool) -> Iterator[None]:
    """Create and lock `run_directory`. The operating system releases the lock if the process is killed.

    Args:
        run_directory: The output directory. If this call creates it and it stays empty, it is removed on exit.
        resume: Whether the directory may contain a finished run, weights or checkpoints.

    Raises:
        UserError: If the directory is locked, cannot be created, or has contents that would be overwritten.
    """
    if not (is_empty_directory(run_directory) or (run_directory / MANIFEST_FILE).is_file()):
        raise make_exists_error(run_directory)
    created_directories = [path for path in (run_directory, *run_directory.parents) if not path.exists()]
    lock = FileLock(run_directory / LOCK_FILE, blocking=False)
    with wrap_write_errors(run_directory):
        run_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another training process is writing to {run_directory}. Wait for it, or choose another --out."
            ) from None
    try:
        if not (resume or is_empty_directory(run_directory)):
            _validate_restart(run_directory)
        for temporary_directory in run_directory.glob(f"{TEMPORARY_PREFIX}*"):
            shutil.rmtree(temporary_directory)
        for temporary_directory in run_directory.glob(f"{CHECKPOINT_DIRECTORY}/step-*/{TEMPORARY_PREFIX}*"):
            shutil.rmtree(temporary_directory)
        yield
    finally:
        with suppress(OSError):
            (run_directory / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):  # rmdir fails on a directory that is not empty
            for path in created_directories:
                path.rmdir()


def _validate_restart(run_directory: Path) -> None:
    """Raise `UserError` unless the run ended before it saved any weights or checkpoint."""
    try:
        is_finished = read_manifest(run_directory).finished
    except UserError:
        raise make_exists_error(run_directory) from None
    if is_finished:
        raise make_exists_error(run_directory)
    if has_saved_state(run_directory):
        raise make_exists_error(run_directory, "Add --resume to finish its training, or choose")
