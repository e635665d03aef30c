"""Predicts a stream of rows in chunks. On a GPU, the host prepares the next chunk while the device computes."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

from finetune.console import format_omissions, log_warning
from finetune.data.labeled.records import Record
from finetune.data.labeled.targets import Target
from finetune.data.readers.table import Row
from finetune.inference.logits import LogitsRunner, PendingLogits, validate_logits
from finetune.transforms import Transform

STREAM_BATCH_SIZE = 2048  # rows; in a larger chunk, more of them share a prefix
CUDA_STREAM_BATCH_SIZE = 8192  # rows; enough short texts for the kernels to take longer than their launches


class _SubmittedChunk(NamedTuple):
    rows: Sequence[Row]
    records: Sequence[Record]
    truncated_count: int
    pending_logits: PendingLogits


def stream_predictions(
    rows_and_records: Iterator[tuple[Row, Record]], transform: Transform, runner: LogitsRunner, target: Target
) -> Iterator[tuple[Row, Row]]:
    """Predict rows lazily, and at the end log how many were truncated or empty. At most two chunks are in memory.

    Args:
        rows_and_records: Each input row, with the texts that were parsed from it.
        transform: Tokenizes the records.
        runner: Runs the model.
        target: Decodes the logits.

    Yields:
        Each input row and its prediction, in order.

    Raises:
        UserError: If a row is invalid or a logit is not finite. All earlier chunks are yielded first.
    """
    chunks: Iterator[_SubmittedChunk] = iter(partial(_submit_next_chunk, rows_and_records, transform, runner), None)
    if runner.is_asynchronous:
        chunks = _prefetch_items(chunks)
    row_count = truncated_count = empty_count = 0
    for chunk in chunks:
        logits = chunk.pending_logits.wait_for_logits()
        validate_logits(logits)
        row_count += len(chunk.rows)
        truncated_count += chunk.truncated_count
        empty_count += sum([record.is_empty for record in chunk.records])
        with _pause_garbage_collection():
            predictions = target.decode_batch(logits, chunk.records)
        yield from zip(chunk.rows, predictions, strict=True)
    log_warning(format_omissions(row_count, truncated_count, empty_count=empty_count))


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector while one chunk's objects are allocated.

    They contain no cycles, but their number triggers full collections, which would double the host time per row.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _submit_next_chunk(
    rows_and_records: Iterator[tuple[Row, Record]], transform: Transform, runner: LogitsRunner
) -> _SubmittedChunk | None:
    """Read, tokenize and submit one chunk. Return None if no rows are left."""
    chunk_size = CUDA_STREAM_BATCH_SIZE if runner.is_asynchronous else STREAM_BATCH_SIZE
    pairs = list(islice(rows_and_records, chunk_size))  # may block, so garbage collection stays enabled
    if not pairs:
        return None
    with _pause_garbage_collection():
        return _submit_chunk(pairs, transform, runner)


def _submit_chunk(pairs: list[tuple[Row, Record]], transform: Transform, runner: LogitsRunner) -> _SubmittedChunk:
    rows, records = zip(*pairs, strict=True)
    examples = list(transform.encode_all([record.inputs for record in records]))
    truncated_count = sum([example.truncated for example in examples])
    return _SubmittedChunk(rows, records, truncated_count, runner.submit_examples(examples))


def _prefetch_items[T](items: Iterable[T]) -> Iterator[T]:
    """Yield each item after the next one has been produced. An exception is raised after all earlier items."""
    queue: deque[T] = deque()
    try:
        for item in items:
            queue.append(item)
            if len(queue) > 1:
                yield queue.popleft()
    except Exception:
        yield from queue
        raise
    yield from queue
