from contextlib import closing
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.runs.background_writer import MAX_PENDING_WRITES, BackgroundWriter

WRITE_COUNT = 3 * MAX_PENDING_WRITES


@given(st.integers(0, WRITE_COUNT - 1))
def test_completed_writes_are_exactly_those_before_the_first_failure(failing_index):
    completed_indices = []

    def write_index(index):
        if index == failing_index:
            raise OSError(f"write {index} failed")
        completed_indices.append(index)

    with closing(BackgroundWriter()) as writer:
        for index in range(WRITE_COUNT):
            writer.submit(partial(write_index, index))
        with pytest.raises(OSError, match=f"write {failing_index} failed"):
            writer.wait()
    assert completed_indices == list(range(failing_index))
