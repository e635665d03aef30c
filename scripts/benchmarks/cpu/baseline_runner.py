"""Times default and tuned transformers on a CPU."""

import ctypes
import random
from functools import partial
from itertools import batched
from pathlib import Path

from benchmarks.baseline.prediction import PredictionBaseline
from benchmarks.baseline.training import TrainingBaseline
from benchmarks.cpu.measurement import Timing, measure_throughput
from benchmarks.cpu.samples import remove_label
from benchmarks.measurement import measure_seconds
from benchmarks.recipes import prepare_job

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
DEFAULT_BATCH_STRIDE = 24  # default transformers is slow, so it predicts only every 24th batch


def disable_malloc_trimming() -> None:
    """Make glibc keep all freed memory in this process. It cannot be undone."""
    for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
        ctypes.CDLL(None).mallopt(option, value)


def measure_default_training(recipe_path: Path, is_pretraining: bool) -> Timing:
    """Time one fp32 step on a random batch."""
    job = prepare_job(recipe_path, is_pretraining=is_pretraining)
    baseline = TrainingBaseline(job, is_tuned=False)
    batch_size = job.recipe.train.batch_size
    indices = random.Random(0).sample(range(len(job.train_examples)), batch_size)
    baseline.run_steps([baseline.collate(indices[:1], 1)])  # allocates the optimizer's state
    return measure_throughput(lambda: baseline.run_steps([baseline.collate(indices, batch_size)]), batch_size)


class TunedTraining:
    """The tuned baseline at the fastest of `microbatch_sizes`, ready to run compiled or uncompiled."""

    def __init__(self, recipe_path: Path, is_pretraining: bool, microbatch_sizes: tuple[int, ...]) -> None:
        job = prepare_job(recipe_path, is_pretraining=is_pretraining)
        self.baseline = TrainingBaseline(job, is_tuned=True)
        self.example_count = len(job.train_examples)
        epochs = {size: self.baseline.collate_epoch(size) for size in microbatch_sizes}
        first_microbatch = epochs[microbatch_sizes[0]][0][0]
        self.baseline.run_steps([[first_microbatch]])  # allocates the optimizer's state
        epoch_seconds = {size: measure_seconds(partial(self.baseline.run_steps, epochs[size])) for size in epochs}
        self.microbatch_size = min(epoch_seconds, key=epoch_seconds.__getitem__)
        self.steps = epochs[self.microbatch_size]
        self.baseline.compile_model()
        self.compiled_loss_function = self.baseline.loss_function
        self.first_compiled_epoch_seconds = measure_seconds(lambda: self.baseline.run_steps(self.steps))

    def measure_epoch(self, is_compiled: bool) -> Timing:
        """Time one epoch."""
        self.baseline.loss_function = self.compiled_loss_function if is_compiled else self.baseline.compute_loss
        return measure_throughput(lambda: self.baseline.run_steps(self.steps), self.example_count)


class PredictionRunner:
    """The prediction baseline on `rows`, which are tokenized here and, if `is_tuned`, sorted by length."""

    def __init__(self, run_directory: Path, rows: list[dict], precision: str, is_tuned: bool) -> None:
        self.baseline = PredictionBaseline(run_directory, is_tuned, precision=precision)
        self.rows = rows
        self.examples = [self.baseline.transform(**remove_label(row)) for row in rows]
        if is_tuned:
            self.examples.sort(key=lambda example: example.max_sequence_length)

    def measure_batches(self, batch_size: int, stride: int, offset: int) -> Timing:
        """Time every `stride`-th batch from `offset`, and extrapolate to all rows by the token count."""
        batches = [
            [sequence for example in examples for sequence in example.sequences]
            for examples in batched(self.examples, batch_size)
        ]
        timed_batches = batches[offset::stride] or batches
        token_fraction = _count_tokens(timed_batches) / _count_tokens(batches)
        self.baseline.compute_probabilities(timed_batches[0][:1])
        return measure_throughput(
            lambda: [self.baseline.compute_probabilities(batch).tolist() for batch in timed_batches],
            len(self.examples) * token_fraction,
            setup=f"batch size {batch_size}",
        )

    def measure_single_texts(self) -> Timing:
        """Time tokenizing and predicting each row's text in a call of its own."""
        texts = [row["text"] for row in self.rows]
        self.baseline.predict_texts(texts[:1], batch_size=1)
        return measure_throughput(lambda: [self.baseline.predict_texts([text], 1) for text in texts], len(texts))


def _count_tokens(batches: list[list[list[int]]]) -> int:
    return sum(len(sequence) for batch in batches for sequence in batch)


def measure_default_prediction(run_directory: Path, rows: list[dict], batch_size: int | None) -> Timing:
    """Time fp32 prediction in unsorted batches, or with one call for each row if `batch_size` is None."""
    runner = PredictionRunner(run_directory, rows, "fp32", is_tuned=False)
    if batch_size is None:
        return runner.measure_single_texts()
    return runner.measure_batches(batch_size, DEFAULT_BATCH_STRIDE, offset=0)
