"""Trains a prepared job: optimizer steps, periodic evaluation, checkpoints and the final evaluation."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from finetune.console import ProgressReporter, is_progress_silenced, log_info
from finetune.errors import Interrupted, UserError
from finetune.inference.run_weights import BestWeightsMetadata, get_saved_tensors, read_best_metadata, restore_weights
from finetune.jobs.base import TrainingJob
from finetune.metrics.builtin import format_metric, get_signed_score
from finetune.runs.folder import MANIFEST_FILE, WEIGHTS_FILE, EvaluationRecord, Manifest
from finetune.training.best_weights import WeightsSnapshot
from finetune.training.builder import build_training_loop, compare_architectures, setup_devices
from finetune.training.callbacks import Callback, TrainingContext
from finetune.training.checkpointing import CheckpointManager
from finetune.training.evaluators import Evaluator, build_evaluator
from finetune.training.loop import StepMetrics
from finetune.training.resume import read_resumable_manifest
from finetune.training.run_writer import RunWriter, remove_resume_state
from finetune.training.signals import capture_stop_signals
from finetune.training.trackers import build_trackers

MIN_SAVE_INTERVAL_RATIO = 100  # to the duration of the last save, so that checkpoints take at most 1% of a run
FLOAT32_BYTES = 4


class CheckpointRequest(NamedTuple):
    """The reasons to save a checkpoint that may differ between processes."""

    signal_number: int  # of a stop signal, or 0
    is_timer_expired: bool


def train_job(job: TrainingJob, run_directory: Path, callbacks: Sequence[Callback] = ()) -> None:
    """Train `job`, resuming from the weights and checkpoints in `run_directory` if there are any.

    Args:
        job: The prepared job. Every process must call this with the same one.
        run_directory: The output directory, which the caller has locked.
        callbacks: The caller's hooks, which follow the recipe's trackers.

    Raises:
        UserError: If the stored run differs from `job`, training diverges, or a file cannot be written.
        Interrupted: If a stop signal arrives. The run can then be resumed from the last completed step.
    """
    device_config, distributed = setup_devices(job.recipe.train)
    manifest = job.build_manifest()
    evaluator = build_evaluator(job)
    stored_manifest = distributed.run_on_main(partial(read_resumable_manifest, run_directory, job, manifest))
    if stored_manifest and stored_manifest.finished:
        log_info(f"{run_directory} has already finished.")
        distributed.run_on_main(partial(remove_resume_state, run_directory))
        return
    main_callbacks: list[Callback] = []
    distributed.run_on_main(lambda: main_callbacks.extend([*build_trackers(job.recipe.train), *callbacks]))
    architecture_summary = compare_architectures(job, device_config)  # before the trained model occupies the device
    trainer = Trainer(job, run_directory, stored_manifest or manifest, evaluator, is_resumed=bool(stored_manifest))
    trainer.callbacks = main_callbacks
    trainer.log_summary(architecture_summary)
    trainer.run()


class Trainer:
    """Runs a `TrainingLoop`, and keeps the weights with the best validation score.

    Args:
        job: The prepared job, whose model is built here.
        run_directory: The locked output directory.
        manifest: The run's stored manifest if `is_resumed`, and otherwise a new one.
        evaluator: The evaluator for `job`.
        is_resumed: Whether `run_directory` has weights or checkpoints of the same job.
    """

    def __init__(
        self, job: TrainingJob, run_directory: Path, manifest: Manifest, evaluator: Evaluator, is_resumed: bool
    ) -> None:
        self.job = job
        self.run_directory = run_directory
        self.manifest = manifest
        self.evaluator = evaluator
        self.is_resumed = is_resumed
        self.train_config = job.recipe.train
        self.metric_name = str(self.train_config.metric)
        self.loop = build_training_loop(job)
        self.model = self.loop.objective.model
        self.distributed = self.loop.distributed
        self.checkpoint_manager = CheckpointManager(run_directory, self.loop, self.distributed)
        self.writer = RunWriter(job, run_directory, manifest)  # writes only in the main process
        self.progress = ProgressReporter(self.loop.total_steps)
        self.callbacks: Sequence[Callback] = ()  # empty except in the main process
        self.evaluations: list[EvaluationRecord] = []
        self.best_metadata: BestWeightsMetadata | None = None
        self.next_save_time = float("inf")

    def log_summary(self, architecture_summary: str) -> None:
        """Log the model, the devices and the data, followed by `architecture_summary` unless it is empty."""
        job, device_config = self.job, self.loop.objective.device_config
        devices = str(device_config.device)
        if self.distributed.world_size > 1:
            devices += f" × {self.distributed.world_size} ({self.train_config.parallel})"
        log_info(f"{job.recipe.model} on {devices} in {device_config.precision}: {self.evaluator.describe_task()}")
        if job.model_spec.preset:
            log_info("A preset starts from random weights.")
        if job.recipe.has_frozen_weights:
            trainable_count = sum(parameter.numel() for parameter in self.loop.parameters.values())
            total_count = sum(parameter.numel() for parameter in self.model.parameters())
            log_info(f"training {trainable_count:,} of {total_count:,} parameters")
        for line in self.evaluator.iter_summary_lines(self.loop, self.is_resumed):
            log_info(line)
        if architecture_summary:
            log_info(architecture_summary)

    def run(self) -> None:
        """Run the remaining steps, then evaluate the best weights. No write is pending once this returns or raises."""
        if self.is_resumed:
            self._restore_state()
        else:
            self.distributed.run_on_main(self._check_disk_space)
        with ExitStack() as exit_stack, closing(self.writer):
            if not self.manifest.trained:
                self.distributed.run_on_main(partial(self.writer.start, self.loop.global_step))
                self._check_shared_directory()
            self.distributed.run_on_main(partial(self._start_callbacks, exit_stack))
            if not self.manifest.trained:
                self.loop.fill_frozen_cache()
                with self.progress, capture_stop_signals(is_progress_silenced()) as stop_signals:
                    self._run_steps(stop_signals)
            self._run_final_evaluation()

    def _start_callbacks(self, exit_stack: ExitStack) -> None:
        completed_steps = self.evaluations[-1].step if self.manifest.trained else self.loop.global_step
        context = TrainingContext(
            self.run_directory, self.job.recipe, self.model, self.loop.total_steps, completed_steps
        )
        for callback in self.callbacks:
            callback.on_train_start(context)
            exit_stack.callback(callback.close)

    def _notify_callbacks(self, call_hook: Callable[[Callback], object]) -> bool:
        """Call a hook of each callback, and return on every process whether one returned a true value."""
        results = self.distributed.run_on_main(lambda: [bool(call_hook(callback)) for callback in self.callbacks])
        return any(results)

    def _restore_state(self) -> None:
        """Load the state of an interrupted run, and update the manifest to match it."""
        manifest = self.manifest
        self.best_metadata = self.distributed.run_on_main(partial(read_best_metadata, self.run_directory))
        if not (manifest.trained and self.best_metadata):
            manifest.trained = False
            manifest.evaluations = self.checkpoint_manager.restore()
        self.evaluations = list(manifest.evaluations)
        if self.best_metadata:
            manifest.best_step, manifest.temperature = self.best_metadata.step, self.best_metadata.temperature
        elif self.evaluations:
            log_info(f"{self.run_directory / WEIGHTS_FILE} is corrupt, so model selection restarts from this step.")

    @property
    def _eval_interval(self) -> int:
        return self.train_config.eval_every or self.loop.steps_per_epoch

    def _check_disk_space(self) -> None:
        tensors = [*get_saved_tensors(self.model).values(), *self.loop.state_dict().values()]
        # The old and the new version of a file coexist while it is replaced.
        required_bytes = 2 * FLOAT32_BYTES * sum(tensor.numel() for tensor in tensors)
        if self.train_config.keep_checkpoints:
            evaluation_count = math.ceil(self.loop.total_steps / self._eval_interval)
            weight_count = sum(tensor.numel() for tensor in get_saved_tensors(self.model).values())
            required_bytes += evaluation_count * FLOAT32_BYTES * weight_count
        free_bytes = shutil.disk_usage(self.run_directory).free
        if required_bytes > free_bytes:
            raise UserError(
                f"The weights and checkpoints need {required_bytes / 1e6:,.0f} MB, and the disk of "
                f"{self.run_directory} has {free_bytes / 1e6:,.0f} MB free. Free disk space, or choose another --out."
            )

    def _check_shared_directory(self) -> None:
        if not all(self.distributed.all_gather((self.run_directory / MANIFEST_FILE).exists())):
            raise UserError(f"{self.run_directory} is not visible on every node. Set --out to a shared file system.")

    def _run_steps(self, stop_signals: list[int]) -> None:
        loop, save_interval = self.loop, self.train_config.save_every
        self.next_save_time = time.monotonic() + 60 * self.train_config.save_minutes
        for metrics in loop:
            request = self._synchronize_requests(stop_signals, partial(self._log_step, metrics))
            is_last_step = metrics.step == loop.total_steps
            if is_last_step or metrics.step % self._eval_interval == 0:
                is_stop_requested = self._run_validation(metrics)
                is_last_step = is_last_step or is_stop_requested or self._should_stop_early()
                request = self._synchronize_requests(
                    stop_signals, partial(self.writer.save_progress, self.evaluations, is_last_step)
                )
            is_save_due = any(request) or (save_interval and metrics.step % save_interval == 0)
            if is_save_due and not is_last_step:  # after the last step, the final evaluation needs no checkpoint
                self._save_checkpoint(request)
            if request.signal_number:
                self.distributed.run_on_main(self.writer.flush)
                message = f"Stopped after step {metrics.step} of {loop.total_steps}, saved in {self.run_directory}."
                raise Interrupted(message, request.signal_number)
            if is_last_step:
                return

    def _synchronize_requests(self, stop_signals: list[int], main_process_fn: Callable[[], None]) -> CheckpointRequest:
        """Run `main_process_fn`, raise any write error, and combine all processes' requests, in one collective."""

        def get_local_request() -> CheckpointRequest:
            if self.distributed.is_main_process:
                main_process_fn()
                self.writer.raise_if_failed()
            return CheckpointRequest(max(stop_signals, default=0), time.monotonic() > self.next_save_time)

        signal_numbers, timer_flags = zip(*self.distributed.run_on_all(get_local_request), strict=True)
        return CheckpointRequest(max(signal_numbers), any(timer_flags))

    def _log_step(self, metrics: StepMetrics) -> None:
        self.writer.step_logger.log_step(vars(metrics))
        for callback in self.callbacks:
            callback.on_step(metrics.step, dict(vars(metrics)))
        loss = metrics.lm_loss if metrics.task_loss is None else metrics.task_loss
        self.progress.record_step(metrics.step, loss or 0, metrics.tokens, metrics.seconds)

    def _save_checkpoint(self, request: CheckpointRequest) -> None:
        start_time = time.monotonic()
        self.distributed.run_on_main(self.writer.flush)  # the checkpoint lists evaluations whose weights may be queued
        path = self.checkpoint_manager.save(self.evaluations)
        end_time = time.monotonic()
        save_seconds = end_time - start_time
        interval_seconds = max(60 * self.train_config.save_minutes, MIN_SAVE_INTERVAL_RATIO * save_seconds)
        self.next_save_time = end_time + interval_seconds
        if request.is_timer_expired:
            log_info(f"step {self.loop.global_step}: saved a checkpoint in {save_seconds:.1f} s")
        self._notify_callbacks(lambda callback: callback.on_checkpoint(self.loop.global_step, path))

    def _run_validation(self, step_metrics: StepMetrics) -> bool:
        """Validate, and save the weights if they are the best. Return whether a callback requests a stop."""
        step = step_metrics.step
        result = self.evaluator.validate(self.loop)
        score = result.metrics[self.metric_name]
        self.evaluations.append(EvaluationRecord(step=step, score=score, loss=result.loss))
        label = f"step {step}" if self.train_config.eval_every else f"epoch {step_metrics.epoch}"
        log_info(
            f"{label}: validation {self.metric_name} {format_metric(score, self.metric_name)} (loss {result.loss:.4g})"
        )
        if self.distributed.is_main_process and result.predictions is not None:
            self.writer.save_predictions(step, result.predictions)
        # Ties select the later step. After resuming, the stored best may be from a later step than this one.
        sort_key = (get_signed_score(score, self.metric_name), step)
        is_best = True
        if self.best_metadata is not None:
            best_sort_key = (get_signed_score(self.best_metadata.score, self.metric_name), self.best_metadata.step)
            is_best = sort_key >= best_sort_key
        metadata = BestWeightsMetadata(
            step=step, score=score, temperature=result.temperature, thresholds=result.thresholds or {}
        )
        if is_best:
            self.best_metadata = metadata
        if is_best or self.train_config.keep_checkpoints:
            self.distributed.run_on_main(self.writer.wait_for_weights)
            snapshot = WeightsSnapshot.from_model(self.model, metadata, self.distributed)
            self.distributed.run_on_main(partial(self.writer.save_weights, snapshot, result.metrics, is_best))
        metrics = result.metrics | {"loss": result.loss}
        return self._notify_callbacks(lambda callback: callback.on_evaluation(step, metrics))

    def _should_stop_early(self) -> bool:
        patience = self.train_config.patience
        scores = [get_signed_score(evaluation.score, self.metric_name) for evaluation in self.evaluations]
        if patience is None or len(scores) <= patience or max(scores[-patience:]) > max(scores[:-patience]):
            return False
        log_info(f"Stopping early: no improvement in {patience} evaluations.")
        return True

    def _run_final_evaluation(self) -> None:
        """Evaluate the best weights in their stored form, so that loading the run reproduces the metrics."""
        assert self.best_metadata
        self._restore_best_weights()
        rejected_steps = get_rejected_steps(self.evaluations, self.best_metadata, self.metric_name)
        history = {step: self.writer.get_predictions(step) for step in rejected_steps}
        results = self.evaluator.evaluate_splits(self.loop, self.best_metadata, history)
        self.distributed.run_on_main(partial(self.writer.finish, results))
        metrics = {split_name: result.metrics for split_name, result in results.items()}
        self._notify_callbacks(lambda callback: callback.on_train_end(metrics))

    def _restore_best_weights(self) -> None:
        if self.distributed.world_size > 1:  # the other processes can read only what is on disk
            self.distributed.run_on_main(self.writer.flush)
        if snapshot := self.writer.pending_weights:
            snapshot.restore(self.model)
        else:
            self.distributed.run_on_all(partial(restore_weights, self.run_directory, self.model))


def get_rejected_steps(
    evaluations: Sequence[EvaluationRecord], best_metadata: BestWeightsMetadata, metric: str
) -> list[int]:
    """Return the steps of the `evaluations` that `best_metadata` was selected over by `metric`."""
    steps: list[int] = []
    for evaluation in evaluations:
        if evaluation.step == best_metadata.step:
            continue
        steps.append(evaluation.step)
        if get_signed_score(evaluation.score, metric) > get_signed_score(best_metadata.score, metric):
            steps.clear()  # its weights were corrupt on resuming, so the selection restarted after it
    return steps
