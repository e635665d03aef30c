"""Memory allocator settings for the CLI process. Importing the library does not apply them."""

import ctypes
import os
import platform
from pathlib import Path

from finetune.backends.process_environment import limit_kernel_cache

# Parameter numbers of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MMAP_THRESHOLD_BYTES = 32 * 2**20


def keep_freed_memory() -> None:
    """Configure glibc and torch to reuse freed memory in this process. Call it before importing torch.

    By default glibc returns each large allocation to the operating system, which must zero the pages for the next
    one. Vocabulary-sized tensors would fragment the heap, so they still use mmap, with transparent huge pages; torch
    reads that setting at its first allocation. oneDNN's kernel cache is limited too.
    """
    limit_kernel_cache()
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, -1)  # -1 disables trimming
        if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
