"""Chunked prediction. `is_asynchronous` selects the CUDA schedule, which these tests run on the CPU."""

import gc
import itertools

import pytest

from finetune import UserError
from finetune.inference import streaming
from finetune.inference.logits import LogitsRunner
from tests.support import tiny

CHUNK_SIZE = 8


@pytest.fixture(params=[False, True], ids=["synchronous", "asynchronous"])
def is_asynchronous(request, monkeypatch):
    monkeypatch.setattr(LogitsRunner, "is_asynchronous", request.param)
    monkeypatch.setattr(streaming, "CUDA_STREAM_BATCH_SIZE" if request.param else "STREAM_BATCH_SIZE", CHUNK_SIZE)
    return request.param


def test_rows_are_read_lazily(trained_run, is_asynchronous):
    counter = itertools.count()
    infinite_rows = ({"id": row_id, "text": "good"} for row_id in counter)
    predictions = itertools.islice(trained_run().stream(infinite_rows), 1020)
    assert [row["id"] for row in predictions] == list(range(1020))
    assert next(counter) == 1024 + CHUNK_SIZE * is_asynchronous


@pytest.mark.parametrize("task", tiny.TASKS)
def test_chunked_predictions_equal_single_row_predictions(trained_run, is_asynchronous, task):
    run, rows = trained_run(task), tiny.make_rows(task, 2 * CHUNK_SIZE + 3, seed=7)
    for row, actual in zip(rows, run.predict(rows), strict=True):
        (expected,) = run.predict([row])
        assert list(actual) == list(expected)
        assert {name: actual[name] for name in row} == row
        for name in expected.keys() - row.keys():
            assert actual[name] == pytest.approx(expected[name], abs=1e-4)


def test_earlier_chunks_are_yielded_before_an_error(trained_run, is_asynchronous):
    rows = [{"text": "good"}] * (2 * CHUNK_SIZE) + [{"other": 1}]
    predictions = iter(trained_run().stream(rows))
    assert len(list(itertools.islice(predictions, 2 * CHUNK_SIZE))) == 2 * CHUNK_SIZE
    with pytest.raises(UserError, match="row 17"):
        next(predictions)
    assert gc.isenabled()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_consumer_keeps_its_garbage_collector_setting(trained_run, is_asynchronous, is_enabled):
    run = trained_run()
    if not is_enabled:
        gc.disable()
    try:
        enabled_states = [gc.isenabled() for _ in run.stream([{"text": "good"}] * 20)]
    finally:
        gc.enable()
    assert enabled_states == [is_enabled] * 20
