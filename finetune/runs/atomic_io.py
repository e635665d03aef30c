"""Atomic file writes: a crash or a full disk leaves either the previous content or the new."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from finetune.errors import UserError

TEMPORARY_PREFIX = ".partial-"  # of the directories that contain incomplete writes


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an I/O error into a `UserError` that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {path}: {cause}. Previously saved files are intact.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once its content is complete and on disk.

    Args:
        path: The output file. An existing one keeps its mode, and a new one gets the umask's.

    Raises:
        UserError: If a write fails. `path` then keeps its previous content.
    """
    with (
        wrap_write_errors(path),
        tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as temporary_directory,
    ):
        temporary_path = Path(temporary_directory, path.name)
        file_mode = path.stat().st_mode if path.exists() else get_default_file_mode(temporary_path)
        temporary_path.touch()
        yield temporary_path
        fsync_path(temporary_path)
        temporary_path.chmod(file_mode)
        temporary_path.replace(path)
        fsync_path(path.parent)


def get_default_file_mode(path: Path) -> int:
    """Create the new file `path` and return its mode, to restore after safetensors replaces it with one of mode 0600.

    Reading the umask directly would require changing it, which is not thread-safe.
    """
    path.touch()
    return path.stat().st_mode


@contextmanager
def atomic_write_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files appear in `directory` only after all of them are written.

    Args:
        directory: A missing or empty directory. An existing one keeps its inode and mode, since it may be a mount
            point or a shell's working directory.

    Raises:
        UserError: If a write fails, or another process has written to `directory` concurrently.
    """
    is_new = not directory.exists()
    parent = directory.parent if is_new else directory
    with wrap_write_errors(directory):
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=parent) as temporary_directory:
            staging_directory = Path(temporary_directory, "files")
            staging_directory.mkdir()
            yield staging_directory
            files = list(staging_directory.iterdir())
            for file in files:
                fsync_path(file)
                if (directory / file.name).exists():
                    raise UserError(f"{directory / file.name} already exists, and is never overwritten.")
            if is_new:
                staging_directory.rename(directory)
            else:
                for file in files:
                    file.rename(directory / file.name)
            fsync_path(parent)


def fsync_path(path: Path) -> None:
    """Block until the content of the file or the entries of the directory at `path` are on disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a directory
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8. Raise `UserError` if the write fails."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """Atomically write `content` to `path` as indented JSON. Raise `UserError` if the write fails."""
    write_text(path, json.dumps(content, indent=2) + "\n")
