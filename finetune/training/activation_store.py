"""Temporary storage for cached activations: in memory within a budget, and on disk beyond it.

Activations encode users' text. The file is unlinked, so the operating system frees it on any process exit.
"""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property

from finetune.console import log_warning
from finetune.data.corpus.token_store import get_cache_directory

MAX_MEMORY_FRACTION = 0.1  # of the memory that the process may use
MAX_DISK_FRACTION = 0.5  # of the free space, so that checkpoints still fit

_shared_store: "ContextVar[ActivationStore | None]" = ContextVar("shared_activation_store", default=None)


class ActivationStore:
    """An append-only mapping from keys to bytes. After a failed write it is empty, and accepts no more entries."""

    def __init__(self) -> None:
        self.directory = get_cache_directory()  # not TMPDIR, which is often in memory
        self.max_memory_bytes = 0  # set by `get_activation_store`
        self.size_bytes = 0
        self._offsets: dict[bytes, int] = {}
        self._file = tempfile.SpooledTemporaryFile(dir=str(self.directory))  # noqa: SIM115 (closed below)
        self.close = weakref.finalize(self, _close_file, self._file)

    def __contains__(self, key: bytes) -> bool:
        return key in self._offsets and self.close.alive

    def has_capacity(self, byte_count: float) -> bool:
        """Return whether the store may grow to a total of `byte_count`."""
        return self.close.alive and (byte_count <= self.max_memory_bytes or byte_count <= self._max_disk_bytes)

    def write_entry(self, key: bytes, data: memoryview) -> None:
        """Store `data` under `key`, unless it would exceed the budgets."""
        new_size_bytes = self.size_bytes + data.nbytes
        if not self.has_capacity(new_size_bytes):
            return
        try:
            if new_size_bytes > self.max_memory_bytes:
                self._file.rollover()
            self._file.seek(self.size_bytes)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            self.close()
            log_warning(f"Cannot cache activations in {self.directory}, so the frozen layers are recomputed: {error}")
            return
        self._offsets[key] = self.size_bytes
        self.size_bytes = new_size_bytes

    def read_entry(self, key: bytes, byte_offset: int, destination: memoryview) -> None:
        """Fill `destination` from the entry `key`, starting at its `byte_offset`."""
        self._file.seek(self._offsets[key] + byte_offset)
        self._file.readinto(destination)

    @cached_property
    def _max_disk_bytes(self) -> float:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            return MAX_DISK_FRACTION * shutil.disk_usage(self.directory).free
        except OSError:
            return 0


def _close_file(file: "tempfile.SpooledTemporaryFile[bytes]") -> None:
    with suppress(OSError):  # closing repeats a failed flush
        file.close()


def get_activation_store(available_bytes: int) -> ActivationStore:
    """Return the store of the enclosing `share_activation_store`, or a new one, budgeted from `available_bytes`."""
    store = _shared_store.get() or ActivationStore()
    store.max_memory_bytes = int(MAX_MEMORY_FRACTION * available_bytes)
    return store


@contextmanager
def share_activation_store() -> Iterator[None]:
    """Make the runs inside this context reuse each other's cached activations, and free them on exit."""
    store = ActivationStore()
    token = _shared_store.set(store)
    try:
        yield
    finally:
        _shared_store.reset(token)
        store.close()
