"""The names of a run's checkpoint files, and their removal. Files with other names are never removed."""

import re
from contextlib import suppress
from pathlib import Path

from finetune.runs.folder import CHECKPOINT_DIRECTORY, WEIGHTS_FILE

STATE_FILE = "state.jsonl"
_DIRECTORY_PATTERN = re.compile(r"step-\d{9,}")
_SHARD_PATTERN = re.compile(r"part-\d+\.safetensors")


def get_checkpoint_path(run_directory: Path, step: int) -> Path:
    """Return the directory of the checkpoint that is saved after `step`."""
    return run_directory / CHECKPOINT_DIRECTORY / f"step-{step:09}"


def get_shard_path(checkpoint_path: Path, rank: int) -> Path:
    """Return the file of the tensors that the process `rank` saves."""
    return checkpoint_path / f"part-{rank}.safetensors"


def list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the directories that contain checkpoint files, newest first. They may be incomplete or corrupt."""
    return [path for path in _list_step_directories(run_directory) if _list_checkpoint_files(path)]


def list_loadable_checkpoints(run_directory: Path) -> list[Path]:
    """Return the directories that contain weights or a training state, oldest first."""
    paths = reversed(_list_step_directories(run_directory))
    return [path for path in paths if (path / WEIGHTS_FILE).is_file() or (path / STATE_FILE).is_file()]


def remove_checkpoints(run_directory: Path, excluded_path: Path | None = None) -> None:
    """Remove the resume state of every checkpoint except `excluded_path`, and any empty directories.

    Raises:
        OSError: If a file cannot be removed.
    """
    for checkpoint_path in _list_step_directories(run_directory):
        if checkpoint_path == excluded_path:
            continue
        if checkpoint_path.is_symlink():  # the target belongs to the user or to another run
            checkpoint_path.unlink()
            continue
        for file in _list_checkpoint_files(checkpoint_path):
            file.unlink()
        with suppress(OSError):  # rmdir fails on a directory that is not empty
            checkpoint_path.rmdir()
    with suppress(OSError):
        (run_directory / CHECKPOINT_DIRECTORY).rmdir()


def _list_step_directories(run_directory: Path) -> list[Path]:
    paths = (run_directory / CHECKPOINT_DIRECTORY).glob("step-*/")
    return sorted((path for path in paths if _DIRECTORY_PATTERN.fullmatch(path.name)), reverse=True)


def _list_checkpoint_files(checkpoint_path: Path) -> list[Path]:
    return [
        path for path in checkpoint_path.iterdir() if path.name == STATE_FILE or _SHARD_PATTERN.fullmatch(path.name)
    ]
