"""Helpers that interrupt training, and compare a resumed run with an uninterrupted one."""

from contextlib import contextmanager

import pytest

from finetune.runs.log import read_log
from finetune.training.loop import TrainingLoop


@contextmanager
def call_before_step(step, callback):
    """Call `callback` inside the training loop, immediately before it computes `step`."""
    original_run_step = TrainingLoop.run_step

    def run_step(loop, batch, *arguments):
        if batch.step == step:
            callback()
        return original_run_step(loop, batch, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingLoop, "run_step", run_step)
        yield


def read_run_outputs(run_directory):
    """Return the log without its timings, and the bytes of the weights, the metrics and the manifest."""
    log = [record | {"seconds": 0} for record in read_log(run_directory)]
    return log, *((run_directory / name).read_bytes() for name in ("model.safetensors", "metrics.json", "run.json"))
