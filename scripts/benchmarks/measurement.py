"""Timers and process isolation."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch


def measure_seconds(function: Callable[[], object], device: str = "cpu") -> float:
    """Return the wall time of `function()`, including the work that it queues on `device`."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def measure_mean_seconds(function: Callable[[], object], device: str, repeat_count: int) -> float:
    """Return the mean wall time of `repeat_count` calls of `function`, after one warm-up call."""

    def call_repeatedly() -> None:
        for _ in range(repeat_count):
            function()

    function()
    return measure_seconds(call_repeatedly, device) / repeat_count


def run_in_subprocess[T](function: Callable[..., T], *arguments: object, start_method: str = "spawn") -> T:
    """Return `function(*arguments)`, called in a process with its own allocator, peak memory and CUDA context."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        return pool.submit(function, *arguments).result()
