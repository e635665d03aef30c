"""Callbacks, and the trackers with their real clients. Every tracker writes to local files only."""

import json
import os
import signal
import sys

import numpy as np
import pytest
from sklearn.metrics import log_loss

import finetune
from finetune.runs.log import read_log
from tests.support import tiny

OVERRIDES = ["train.max_steps=4", "train.eval_every=2"]


class RecordingCallback(finetune.Callback):
    def __init__(self, stop_step=None):
        self.events, self.stop_step = [], stop_step

    def on_train_start(self, context):
        self.events.append(("start", context.completed_steps, context.total_steps))

    def on_step(self, step, metrics):
        self.events.append(("step", step))

    def on_evaluation(self, step, metrics):
        self.events.append(("evaluation", step))
        self.validation_metrics = metrics
        return step == self.stop_step

    def on_checkpoint(self, step, path):
        self.events.append(("checkpoint", step, (path / "state.jsonl").is_file()))

    def on_train_end(self, metrics):
        self.final_metrics = metrics

    def close(self):
        self.events.append(("close",))


class InterruptingCallback(finetune.Callback):
    def on_step(self, step, metrics):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)


def train_with_interruption(recipe, overrides, run_directory, callbacks=()):
    with pytest.raises(KeyboardInterrupt):
        finetune.train(recipe, overrides, out=run_directory, quiet=True, callbacks=[*callbacks, InterruptingCallback()])
    return finetune.train(recipe, overrides, out=run_directory, quiet=True, callbacks=callbacks, resume=True)


@pytest.fixture
def isolated_environment(monkeypatch, tmp_path):
    """Remove the developer's tracker settings, so that the tests exercise the defaults and reach no server."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.chdir(tmp_path)


def test_hooks_are_called_in_order_across_resume(make_recipe, tmp_path):
    callback = RecordingCallback()
    run = train_with_interruption(make_recipe(), OVERRIDES, tmp_path / "run", [callback])
    assert callback.events == [
        *[("start", 0, 4), ("step", 1), ("step", 2), ("evaluation", 2), ("step", 3), ("checkpoint", 3, True)],
        *[("close",), ("start", 3, 4), ("step", 4), ("evaluation", 4), ("close",)],
    ]
    assert callback.final_metrics == run.metrics


def test_callback_stops_training_and_receives_uncalibrated_validation_loss(make_recipe, tmp_path):
    callback = RecordingCallback(stop_step=2)
    run = finetune.train(make_recipe(), OVERRIDES, out=tmp_path / "run", quiet=True, callbacks=[callback])
    assert run.manifest.finished and len(read_log(run.folder)) == 2

    rows = tiny.make_rows("classification", 24, seed=1)
    logits = run.embed(rows) @ run.model.head.weight.detach().numpy().T * run.manifest.temperature
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    expected = log_loss([run.target.output_names.index(row["label"]) for row in rows], probabilities)
    assert callback.validation_metrics["loss"] == run.manifest.evaluations[0].loss == pytest.approx(expected, rel=1e-4)
    assert "Validation loss" in (run.folder / "report.html").read_text()


def test_invalid_callback_and_missing_client_fail_before_training(make_recipe, tmp_path, monkeypatch):
    with pytest.raises(finetune.UserError, match="instances of finetune"):
        finetune.train(make_recipe(), out=tmp_path / "run", callbacks=[print])
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(finetune.UserError, match=r"gpt-finetune\[wandb\]"):
        finetune.train(make_recipe(), ["train.wandb=true"], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("isolated_environment")
def test_mlflow_continues_one_local_run_without_telemetry(make_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())  # a database takes seconds to create
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    run = train_with_interruption(make_recipe(), [*OVERRIDES, "train.mlflow=true"], tmp_path / "run")
    import mlflow

    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    client = mlflow.MlflowClient()
    (tracked_run,) = client.search_runs([client.get_experiment_by_name("finetune").experiment_id])
    history = client.get_metric_history(tracked_run.info.run_id, "train/task_loss")
    assert sorted((metric.step, metric.value) for metric in history) == [
        (record["step"], record["task_loss"]) for record in read_log(run.folder)
    ]
    assert (tracked_run.info.status, tracked_run.data.params["train.lr"]) == ("FINISHED", "0.005")
    assert tracked_run.data.metrics["final/test/accuracy"] == run.metrics["test"]["accuracy"]


def read_wandb_history(path):
    """Parse a log of one block: a 7-byte header, then records that each have a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    offset = 7
    assert len(content) < 32768
    while offset < len(content):
        length = int.from_bytes(content[offset + 4 : offset + 6], "little")
        record = Record.FromString(content[offset + 7 : offset + 7 + length])
        offset += 7 + length
        yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.usefixtures("isolated_environment")
def test_wandb_logs_offline_by_default_without_error_reporting(make_recipe, tmp_path):
    run = finetune.train(make_recipe(), [*OVERRIDES, "train.wandb=true"], out=tmp_path / "run", quiet=True)
    import wandb

    wandb.teardown()
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"
    (log_path,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    history = list(read_wandb_history(log_path))
    assert [(row["step"], row["train/lm_loss"]) for row in history if "train/lm_loss" in row] == [
        (record["step"], record["lm_loss"]) for record in read_log(run.folder)
    ]
    assert [row["step"] for row in history if "validation/loss" in row] == [2, 4]
