"""Training throughput of finetune and of the baseline."""

import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from filelock import FileLock

from benchmarks import synthetic
from benchmarks.baseline.training import MicroBatch, TrainingBaseline
from benchmarks.flops import count_epoch_flops
from benchmarks.gpu import common, workloads
from benchmarks.gpu.workloads import TrainingWorkload
from finetune.jobs.finetuning import FinetuningJob
from finetune.jobs.pretraining import PretrainingJob
from finetune.training.builder import build_training_loop

EPOCH_COUNT = common.WARMUP_EPOCH_COUNT + common.MAX_TIMED_EPOCH_COUNT + 2  # one profiled, and one never reached
UNCOMPILED_WARMUP_LOCK_COUNT = 2  # uncompiled baselines need the most memory, so only this many warm up at once
CUDA_GRAPH_WARMUP_COUNT = 3  # for each shape, Inductor runs eagerly, then captures, then replays
OOM_RETRY_COUNT, OOM_RETRY_SECONDS = 20, 3


@dataclass
class _TrainingBenchmark(common.BaseBenchmark):
    @property
    def workload(self) -> TrainingWorkload:
        workload = workloads.TRAINING_WORKLOADS[self.workload_name]
        return workload if self.device == "cuda" else workload.scale_down_for_cpu()

    def build_job(self, *overrides: str) -> FinetuningJob | PretrainingJob:
        """Return the workload's job. Every implementation gets the same rows."""
        workload = self.workload
        batch_size = self.workload.batch_size
        model_directory = workloads.save_model(workload.model, self.options.work_directory, self.device)
        common.release_memory(self.device)
        settings = [f"train.device={self.device}", f"train.batch_size={batch_size}", f"train.epochs={EPOCH_COUNT}"]
        settings += [*workload.overrides, *overrides]
        row_count = batch_size * workload.steps_per_epoch
        return synthetic.build_job(
            model_directory, workload.task, row_count, workload.length_quantiles, settings, group_size=batch_size
        )

    def measure_training(
        self, job: FinetuningJob | PretrainingJob, run_epoch: Callable[[], object], step_count: int
    ) -> dict:
        """Time `run_epoch`, and count the job's tokens, without padding and with each shared prefix once."""
        token_count = sum(example.size for example in job.train_examples)
        result = common.measure_epochs(run_epoch, self.device)
        return result | {"step_count": step_count, "tokens_per_second": token_count / result["seconds"]}


@dataclass
class FinetuneTraining(_TrainingBenchmark):
    """finetune's training loop, with `train.compile` set to `compile_mode`."""

    compile_mode: str

    def warm_up(self) -> None:
        """Fill the kernel caches. The timed loop is built later, since it sizes micro-batches by the free memory."""
        self.limit_compile_threads()
        self.job = self.build_job(f"train.compile={self.compile_mode}", *self.options.overrides)
        if not self.workload.has_large_model:
            list(islice(build_training_loop(self.job), 2))
            common.release_memory(self.device)

    def run_measurement(self) -> dict:
        matmul_rate = common.measure_matmul_rate(self.device)
        common.release_memory(self.device)
        if memory_limit_gb := self.workload.memory_limit_gb:
            torch.cuda.set_per_process_memory_fraction(memory_limit_gb * 1e9 / torch.cuda.mem_get_info()[1])
        start_time = time.perf_counter()
        loop = build_training_loop(self.job)
        load_seconds = time.perf_counter() - start_time
        steps = iter(loop)
        step_count = loop.steps_per_epoch

        def run_epoch() -> None:
            deque(islice(steps, step_count), maxlen=0)

        result = self.measure_training(self.job, run_epoch, step_count)
        if self.options.profile_directory:
            common.write_profile(run_epoch, step_count, f"{self.workload_name}, {self.implementation}", self.options)
        matmul_utilization = count_epoch_flops(self.job) / result["seconds"] / matmul_rate
        return result | {
            "load_seconds": load_seconds,
            "matmul_rate": matmul_rate,
            "matmul_utilization": matmul_utilization,
        }


@dataclass
class BaselineTraining(_TrainingBenchmark):
    """Tuned transformers, on length-sorted batches that are already on the device."""

    def warm_up(self) -> None:
        self.limit_compile_threads()
        self.job = self.build_job()
        if self.workload.has_large_model:
            return
        self._build_baseline()
        if self.implementation == workloads.UNCOMPILED:
            lock_index = zlib.crc32(self.workload_name.encode()) % UNCOMPILED_WARMUP_LOCK_COUNT
            with FileLock(self.options.work_directory / f"warmup-{lock_index}.lock"):
                self._warm_up_shapes()
        else:
            self._warm_up_shapes()

    def _build_baseline(self) -> None:
        self.baseline = TrainingBaseline(self.job, is_tuned=True, device=self.device)
        steps = self.baseline.collate_epoch(self.workload.baseline_microbatch_size)
        # Inductor tunes its kernels for the first shape, so the median comes first. Longest first then lets every
        # other shape reuse its memory.
        self.steps = [steps.pop(len(steps) // 2), *reversed(steps)]
        if self.implementation == workloads.COMPILED and self.workload.compile_by_block:
            self.baseline.compile_blocks()
        elif self.implementation != workloads.UNCOMPILED:
            self.baseline.compile_model(use_cuda_graphs=self.implementation == workloads.CUDA_GRAPHS)

    def _warm_up_shapes(self) -> None:
        """Run every shape forward and backward. The optimizer's state is not allocated until the measurement."""
        for microbatches in self.steps:
            for _ in range(CUDA_GRAPH_WARMUP_COUNT if self.baseline.uses_cuda_graphs else 1):
                self._accumulate_with_retry(microbatches)
        if not self.baseline.uses_cuda_graphs:
            self.baseline.optimizer.zero_grad()
        common.release_memory(self.device)

    def _accumulate_with_retry(self, microbatches: list[MicroBatch]) -> None:
        """Retry when out of memory, since other workers free memory as they finish warming up."""
        for _ in range(OOM_RETRY_COUNT):
            try:
                return self.baseline.accumulate_gradients(microbatches)
            except torch.OutOfMemoryError:
                self.baseline.optimizer.zero_grad()
            common.release_memory(self.device)
            time.sleep(OOM_RETRY_SECONDS)
        return self.baseline.accumulate_gradients(microbatches)

    def run_measurement(self) -> dict:
        if self.workload.has_large_model:
            self._build_baseline()
        result = self.measure_training(self.job, lambda: self.baseline.run_steps(self.steps), len(self.steps))
        counters = torch._dynamo.utils.counters
        if self.implementation != workloads.UNCOMPILED:  # graph breaks, recompilations and skips slow down the baseline
            result["compiled_graph_count"] = counters["stats"]["unique_graphs"]
            result["skipped_cuda_graph_count"] = counters["inductor"]["cudagraph_skips"]
        return result
