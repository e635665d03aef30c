"""The settings and the measurement procedure that all GPU benchmarks share."""

import gc
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.measurement import measure_mean_seconds, measure_seconds

WARMUP_EPOCH_COUNT = 2
MIN_TIMED_EPOCH_COUNT, MAX_TIMED_EPOCH_COUNT = 3, 7
TIMED_SECONDS = 2.0  # after MIN_TIMED_EPOCH_COUNT epochs, timing stops once their sum reaches this


@dataclass(frozen=True)
class BenchmarkOptions:
    """The settings of one invocation."""

    device: str  # on `cpu`, every size is tiny
    work_directory: Path
    overrides: tuple[str, ...] = ()  # recipe overrides, for finetune only
    profile_directory: Path | None = None
    compile_thread_count: int = 1  # for each worker


@dataclass
class BaseBenchmark:
    """One implementation of one workload, for `scheduler.run_benchmarks`."""

    workload_name: str
    implementation: str
    options: BenchmarkOptions

    @property
    def device(self) -> str:
        return self.options.device

    def limit_compile_threads(self) -> None:
        """Bound Inductor's process pool, which by default would use every core in every worker."""
        from torch._inductor import config

        config.compile_threads = self.options.compile_thread_count


def measure_epochs(run_epoch: Callable[[], object], device: str) -> dict:
    """Time `run_epoch` in steady state.

    Returns:
        `seconds`, the median of the epochs after WARMUP_EPOCH_COUNT; `epoch_seconds`, the times of all epochs; and on
        a GPU `peak_gb`, the most memory that the allocator reserved.
    """
    warmup_seconds = [measure_seconds(run_epoch, device) for _ in range(WARMUP_EPOCH_COUNT)]
    timed_seconds = []
    while len(timed_seconds) < MAX_TIMED_EPOCH_COUNT:
        timed_seconds.append(measure_seconds(run_epoch, device))
        if len(timed_seconds) >= MIN_TIMED_EPOCH_COUNT and (device == "cpu" or sum(timed_seconds) >= TIMED_SECONDS):
            break
    result = {"seconds": statistics.median(timed_seconds), "epoch_seconds": warmup_seconds + timed_seconds}
    if device == "cuda":
        result["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return result


def measure_matmul_rate(device: str) -> float:
    """Return the FLOP/s of a square matmul: 8,192 × 8,192 in bf16 on a GPU."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (256, torch.float32)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / measure_mean_seconds(lambda: matrix @ matrix, device, repeat_count=20)


def release_memory(device: str) -> None:
    """Return unused memory to the GPU, and reset the peak."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def write_profile(function: Callable[[], object], step_count: int, title: str, options: BenchmarkOptions) -> None:
    """Append the time of each kernel in `function()`, per step, to kernels.txt in `options.profile_directory`."""
    is_gpu = options.device == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if is_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        measure_seconds(function, options.device)
    kernels = [
        (event.self_device_time_total if is_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profile.key_averages()
    ]
    total_microseconds = sum(microseconds for microseconds, _, _ in kernels)
    options.profile_directory.mkdir(parents=True, exist_ok=True)
    with (options.profile_directory / "kernels.txt").open("a", encoding="utf-8") as file:
        print(f"## {title}: {total_microseconds / step_count / 1000:.2f} ms of kernels per step", file=file)
        for microseconds, call_count, name in sorted(kernels, reverse=True):
            if microseconds:
                print(
                    f"{microseconds / step_count:10.1f} us {call_count / step_count:7.1f} calls  {name[:160]}",
                    file=file,
                )
