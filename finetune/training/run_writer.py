"""Writes a training run's files in the background, in an order that is safe to interrupt at any point."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from finetune.jobs.base import TrainingJob
from finetune.metrics.builtin import Metrics
from finetune.metrics.evaluation import EvaluationResult
from finetune.model.digest import compute_weights_digest
from finetune.reporting.page import write_evaluation_results
from finetune.runs.atomic_io import wrap_write_errors, write_json, write_text
from finetune.runs.background_writer import BackgroundWriter
from finetune.runs.checkpoint_files import get_checkpoint_path, remove_checkpoints
from finetune.runs.folder import (
    METRICS_FILE,
    RECIPE_FILE,
    TOKENIZER_FILE,
    EvaluationRecord,
    Manifest,
    StoredRun,
    write_manifest,
)
from finetune.runs.validation_predictions import (
    PredictionArrays,
    load_predictions,
    remove_predictions,
    save_predictions,
)
from finetune.training.best_weights import WeightsSnapshot
from finetune.training.step_logger import StepLogger


class RunWriter:
    """The main process's writer of every run file except the checkpoints' training state.

    The `save_` methods queue a write and return. Writes complete in order, and none follows a failed one, so the
    manifest and metrics.json never refer to weights that are not on disk.

    Args:
        job: The job that is trained.
        run_directory: The locked output directory.
        manifest: The initial manifest. While writes are queued, only the background thread accesses it.
    """

    def __init__(self, job: TrainingJob, run_directory: Path, manifest: Manifest) -> None:
        self.job = job
        self.run_directory = run_directory
        self.pending_weights: WeightsSnapshot | None = None  # retained until they are on disk
        self._manifest = manifest
        self._queue = BackgroundWriter()
        self._weights_future: Future[None] | None = None
        self._pending_predictions: dict[int, PredictionArrays] = {}
        self._step_logger: StepLogger | None = None

    @property
    def step_logger(self) -> StepLogger:
        """The step log, which `start` opens."""
        assert self._step_logger
        return self._step_logger

    def start(self, global_step: int) -> None:
        """Write the files that describe the run, and open the log after `global_step`.

        Raises:
            UserError: If a write fails.
        """
        write_manifest(self.run_directory, self._manifest)  # first, since it marks the directory as a run
        write_text(self.run_directory / RECIPE_FILE, self.job.recipe.to_yaml())
        write_text(self.run_directory / TOKENIZER_FILE, self.job.model_spec.tokenizer.backend.to_str())
        self._step_logger = StepLogger(self.run_directory, global_step)
        if "model" not in self._manifest.fingerprints:
            self._queue.submit(self._write_model_digest)

    def save_predictions(self, step: int, arrays: PredictionArrays) -> None:
        """Queue the validation predictions of the evaluation at `step`."""
        self._pending_predictions[step] = arrays
        self._queue.submit(partial(self._write_predictions, step))

    def get_predictions(self, step: int) -> PredictionArrays | None:
        """Return the validation predictions at `step`, queued or written, or None if their file is missing."""
        return self._pending_predictions.get(step) or load_predictions(self.run_directory, step)

    def wait_for_weights(self) -> None:
        """Block until no snapshot is held, so that at most one is ever in memory. Raise any write's error."""
        if self._weights_future:
            self._weights_future.result()
        self._queue.raise_if_failed()

    def save_weights(self, snapshot: WeightsSnapshot, validation_metrics: Metrics, is_best: bool) -> None:
        """Queue an evaluation's weights with their metrics. Call `wait_for_weights` before taking `snapshot`."""
        if is_best:
            self.pending_weights = snapshot
            self._weights_future = self._queue.submit(partial(self._write_weights, validation_metrics))
        if self.job.recipe.train.keep_checkpoints:
            self._weights_future = self._queue.submit(
                partial(self._write_checkpoint_weights, snapshot, validation_metrics)
            )
        if not snapshot.is_copy:
            self.wait_for_weights()

    def save_progress(self, evaluations: Sequence[EvaluationRecord], is_trained: bool) -> None:
        """Queue a manifest update. `is_trained` marks that a resumed run needs only the final evaluation."""
        self._queue.submit(partial(self._write_progress, list(evaluations), is_trained))

    def raise_if_failed(self) -> None:
        """Raise the error of a queued write that has failed. Does not block."""
        self._queue.raise_if_failed()

    def flush(self) -> None:
        """Block until the queued writes and the log are on disk. Raise the error of a write that failed."""
        self._queue.wait()
        if self._step_logger:
            self._step_logger.flush()

    def finish(self, results: dict[str, EvaluationResult]) -> None:
        """Write the final `results` and the report, and mark the run as finished. Raise `UserError` on failure."""
        self._queue.wait()
        write_evaluation_results(StoredRun(self.run_directory, self.job.recipe, self._manifest), results)
        write_manifest(self.run_directory, self._manifest)
        remove_resume_state(self.run_directory)

    def close(self) -> None:
        """Complete the queued writes without raising their errors, and close the log."""
        self._queue.close()
        if self._step_logger:
            self._step_logger.close()

    def _write_model_digest(self) -> None:
        """Add the base model's digest to the manifest. Weights and checkpoints need it, so it is queued first."""
        digest = compute_weights_digest(self.job.model_spec)
        manifest = self._manifest
        manifest.fingerprints = {"model": digest, **manifest.fingerprints}
        manifest.base_sha256 = digest if self.job.recipe.has_frozen_weights else None
        write_manifest(self.run_directory, manifest)

    def _write_predictions(self, step: int) -> None:
        save_predictions(self.run_directory, step, self._pending_predictions[step])
        del self._pending_predictions[step]

    def _write_weights(self, validation_metrics: Metrics) -> None:
        assert self.pending_weights
        self.pending_weights.write(self.run_directory)
        metadata = self.pending_weights.metadata
        self.pending_weights = None
        self._manifest.best_step, self._manifest.temperature = metadata.step, metadata.temperature
        write_json(self.run_directory / METRICS_FILE, {"validation": validation_metrics})

    def _write_checkpoint_weights(self, snapshot: WeightsSnapshot, validation_metrics: Metrics) -> None:
        path = get_checkpoint_path(self.run_directory, snapshot.metadata.step)
        with wrap_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
        snapshot.write(path)
        write_json(path / METRICS_FILE, {"validation": validation_metrics})

    def _write_progress(self, evaluations: list[EvaluationRecord], is_trained: bool) -> None:
        if is_trained:
            self.step_logger.flush()
        self._manifest.evaluations, self._manifest.trained = evaluations, is_trained
        write_manifest(self.run_directory, self._manifest)


def remove_resume_state(run_directory: Path) -> None:
    """Remove a finished run's training state and validation predictions. Errors are ignored: the run is complete."""
    with suppress(OSError):
        remove_checkpoints(run_directory)
        remove_predictions(run_directory)
