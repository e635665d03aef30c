"""Throughput and peak resident memory on Linux."""

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.measurement import measure_seconds
from finetune.backends.matmul import matmul_transposed
from finetune.cli.allocator import keep_freed_memory

MATMUL_REPEAT_COUNT = 150


@dataclass(frozen=True)
class Timing:
    """The speed and memory of one implementation."""

    examples_per_second: float
    peak_gb: float
    setup: str = ""  # the settings that a tuned baseline selected


def read_peak_gb(process_id: int | str = "self") -> float:
    """Return the peak resident memory of a process, or 0 if it has just exited."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process_id}/status").read_text())
    return int(match[1]) * 1024 / 1e9 if match else 0.0


def measure_throughput(function: Callable[[], object], example_count: float, setup: str = "") -> Timing:
    """Time `function()`, which processes `example_count` examples in this process."""
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    return Timing(example_count / measure_seconds(function), read_peak_gb(), setup)


def measure_interleaved(implementations: dict[str, Callable[[int], Timing]], round_count: int) -> dict[str, Timing]:
    """Alternate between `implementations`, so that drift in the machine's speed affects them equally.

    Each is called with the round's index. Its result is the throughput of its summed times, and its highest peak.
    """
    rounds = [{name: measure(index) for name, measure in implementations.items()} for index in range(round_count)]
    return {
        name: Timing(
            statistics.harmonic_mean([timings[name].examples_per_second for timings in rounds]),
            max(timings[name].peak_gb for timings in rounds),
            rounds[-1][name].setup,
        )
        for name in implementations
    }


def measure_matmul_rate(dtype: torch.dtype) -> float:
    """Return the best FLOP/s of a matmul with the shape of GPT-2's MLP."""
    keep_freed_memory()
    inputs = torch.randn(1024, 3072, dtype=dtype)
    weight = torch.randn(768, 3072, dtype=dtype)
    seconds = min(measure_seconds(lambda: matmul_transposed(inputs, weight)) for _ in range(MATMUL_REPEAT_COUNT))
    return 2 * len(inputs) * weight.numel() / seconds
