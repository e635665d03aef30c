"""Environment variables, without torch: this process's role in distributed training, and oneDNN's cache size."""

import os

RENDEZVOUS_VARIABLE = "FINETUNE_RENDEZVOUS"  # the path of the `FileStore`, set by `finetune train --devices`
KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
KERNEL_CACHE_CAPACITY = 64


def is_distributed() -> bool:
    """Return whether torchrun or `--devices` started this process as one of several."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_main_process() -> bool:
    """Return whether this process has rank 0 or is the only process."""
    return not is_distributed() or os.environ["RANK"] == "0"


def limit_kernel_cache() -> None:
    """Limit oneDNN's kernel caches, unless the user has set their capacity. oneDNN reads it at its first operation.

    It caches one kernel per shape, and almost every packed batch has a new shape. At the default capacity, those
    long-lived allocations fragment the heap, and memory grows with each step.
    """
    for variable_name in KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(variable_name, str(KERNEL_CACHE_CAPACITY))
