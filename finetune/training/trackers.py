"""The callbacks that a recipe enables: TensorBoard, Weights & Biases and MLflow."""

import importlib
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune.console import log_info, log_warning
from finetune.errors import UserError
from finetune.recipe import TrainConfig
from finetune.runs.atomic_io import write_json
from finetune.runs.folder import TENSORBOARD_DIRECTORY, TRACKER_IDS_FILE, read_json
from finetune.training.callbacks import Callback, TrainingContext

TRACKED_STEP_KEYS = ("task_loss", "lm_loss", "lr", "grad_norm")
DEFAULT_PROJECT_NAME = "finetune"
MLFLOW_FLUSH_SECONDS = 10


class Tracker(Callback, ABC):
    """Logs scalars as `train/NAME`, `validation/NAME` and `final/SPLIT/NAME`."""

    _last_step = 0

    def on_train_start(self, context: TrainingContext) -> None:
        self._last_step = context.completed_steps
        self.open_run(context)

    def on_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._last_step = step
        self.log_scalars({f"train/{key}": metrics[key] for key in TRACKED_STEP_KEYS if metrics[key] is not None}, step)

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.log_scalars({f"validation/{name}": value for name, value in metrics.items()}, step)

    def on_train_end(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        for split_name, split_metrics in metrics.items():
            scalars = {f"final/{split_name}/{name}": value for name, value in split_metrics.items()}
            self.log_scalars(scalars, self._last_step)

    @abstractmethod
    def open_run(self, context: TrainingContext) -> None:
        """Create the tracker's run, or continue it if `context` is resumed."""

    @abstractmethod
    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Record each of `scalars` at `step`."""


class TensorBoardTracker(Tracker):
    """Writes event files to the run directory."""

    def __init__(self) -> None:
        self._writer_class = _import_client("torch.utils.tensorboard", "tensorboard").SummaryWriter

    def open_run(self, context: TrainingContext) -> None:
        log_directory = str(context.run_directory / TENSORBOARD_DIRECTORY)
        self._writer = self._writer_class(log_directory, purge_step=context.completed_steps + 1)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def on_checkpoint(self, step: int, path: Path) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandbTracker(Tracker):
    """Writes an offline run to the run directory, unless `WANDB_MODE` selects another mode."""

    def __init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = _import_client("wandb", "wandb")
        self._exit_code = 1

    def open_run(self, context: TrainingContext) -> None:
        mode = os.environ.get("WANDB_MODE", "offline")
        run_directory = context.run_directory
        run_id = _read_tracker_id(run_directory, "wandb") or uuid.uuid4().hex
        # Upload no console output, source code, Git state, command line or package list.
        settings = self._wandb.Settings(
            console="off", save_code=False, disable_git=True, x_disable_meta=True, x_save_requirements=False, quiet=True
        )
        try:
            self._run = self._wandb.init(
                project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT_NAME),
                name=os.environ.get("WANDB_NAME", run_directory.resolve().name),
                id=run_id,
                dir=run_directory,
                config=dict(context.recipe.iter_flat_items()),
                mode=mode,
                resume=None if mode == "offline" else "allow",
                reinit="create_new",  # leaves any run of the caller active
                settings=settings,
            )
        except self._wandb.Error as error:
            raise UserError(f"train.wandb: {error}") from error
        self._run.define_metric("*", step_metric="step")  # W&B's own counter cannot repeat steps after resuming
        _write_tracker_id(run_directory, "wandb", run_id)
        if mode == "offline":
            log_info("W&B is logging offline. To upload, run wandb sync, or train with WANDB_MODE=online.")

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._run.log({**scalars, "step": step})

    def on_train_end(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        super().on_train_end(metrics)
        self._exit_code = 0

    def close(self) -> None:
        self._run.finish(self._exit_code)


class MLflowTracker(Tracker):
    """Logs to MLflow's tracking URI, which is a local database unless the user has set one."""

    def __init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read on import
        self._mlflow = _import_client("mlflow", "mlflow")
        self._pending_metrics: list[Any] = []
        self._next_flush_time = 0.0
        self._status = "KILLED"

    def open_run(self, context: TrainingContext) -> None:
        try:
            self._client = self._mlflow.MlflowClient()
            self._run_id = _read_tracker_id(context.run_directory, "mlflow") or self._create_run(context)
            self._client.update_run(self._run_id, "RUNNING")
        except self._mlflow.MlflowException as error:
            raise UserError(f"train.mlflow: {error}") from error

    def _create_run(self, context: TrainingContext) -> str:
        client = self._client
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT_NAME)
        experiment = client.get_experiment_by_name(experiment_name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(experiment_name)
        run_id = str(client.create_run(experiment_id, run_name=context.run_directory.resolve().name).info.run_id)
        parameters = [self._mlflow.entities.Param(key, str(value)) for key, value in context.recipe.iter_flat_items()]
        client.log_batch(run_id, params=parameters)
        _write_tracker_id(context.run_directory, "mlflow", run_id)
        return run_id

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Buffer the values, since a request takes longer than a step on a GPU."""
        timestamp = int(1000 * time.time())
        metric_class = self._mlflow.entities.Metric
        self._pending_metrics += [metric_class(name, value, timestamp, step) for name, value in scalars.items()]
        if time.monotonic() > self._next_flush_time:
            self._flush_metrics()

    def on_checkpoint(self, step: int, path: Path) -> None:
        self._flush_metrics()

    def on_train_end(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        super().on_train_end(metrics)
        self._status = "FINISHED"

    def close(self) -> None:
        self._flush_metrics()
        with self._warn_on_error():
            self._client.set_terminated(self._run_id, self._status)

    def _flush_metrics(self) -> None:
        metrics, self._pending_metrics = self._pending_metrics, []
        with self._warn_on_error():
            self._client.log_batch(self._run_id, metrics)
        self._next_flush_time = time.monotonic() + MLFLOW_FLUSH_SECONDS

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except self._mlflow.MlflowException as error:
            log_warning(f"MLflow did not record an update; log.jsonl and metrics.json have the values. {error}")


def build_trackers(train_config: TrainConfig) -> list[Callback]:
    """Return the trackers that `train_config` enables. Raise `UserError` if the client of one is not installed."""
    tracker_flags = [
        (train_config.tensorboard, TensorBoardTracker),
        (train_config.wandb, WandbTracker),
        (train_config.mlflow, MLflowTracker),
    ]
    return [tracker_class() for is_enabled, tracker_class in tracker_flags if is_enabled]


def _import_client(module_name: str, recipe_key: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"train.{recipe_key} needs an optional package: pip install 'gpt-finetune[{recipe_key}]'"
        ) from error


def _read_tracker_ids(run_directory: Path) -> dict[str, str]:
    path = run_directory / TRACKER_IDS_FILE
    return read_json(path) if path.exists() else {}


def _read_tracker_id(run_directory: Path, tracker_name: str) -> str | None:
    return _read_tracker_ids(run_directory).get(tracker_name)


def _write_tracker_id(run_directory: Path, tracker_name: str, run_id: str) -> None:
    write_json(run_directory / TRACKER_IDS_FILE, _read_tracker_ids(run_directory) | {tracker_name: run_id})
