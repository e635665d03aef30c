"""Evaluation during and after training: task metrics for fine-tuning, and perplexity for pre-training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune.backends.cpu.inference import optimize_for_inference
from finetune.data.labeled.targets import Target
from finetune.inference.logits import compute_logits
from finetune.inference.run_weights import BestWeightsMetadata
from finetune.jobs.base import JobKind, TrainingJob
from finetune.jobs.finetuning import FinetuningJob
from finetune.jobs.pretraining import PretrainingJob
from finetune.metrics.builtin import EvalPrediction, Metrics, format_metric, pad_logits
from finetune.metrics.calibration import fit_temperature
from finetune.metrics.cross_fitting import cross_fit_temperature, cross_fit_thresholds, estimate_metrics
from finetune.metrics.evaluation import EvaluationResult
from finetune.metrics.external import ExternalMetrics
from finetune.metrics.linear_baseline import LinearBaseline
from finetune.metrics.score_summary import ESTIMATE, TEST_UNSEEN
from finetune.metrics.thresholds import tune_thresholds
from finetune.model.heads import TaskModel
from finetune.runs.validation_predictions import PredictionArrays
from finetune.training.builder import should_reuse_head
from finetune.training.finetuning_objective import TASK_LOSSES
from finetune.training.loop import TrainingLoop
from finetune.training.pretraining_objective import PretrainingObjective

PredictionHistory = Mapping[int, PredictionArrays | None]  # step → its validation predictions, or None if missing


class ValidationResult(NamedTuple):
    """The result of one evaluation during training."""

    metrics: Metrics
    loss: float  # the training objective's task loss before calibration, or in pre-training the LM loss
    temperature: float = 1.0  # the calibration temperature
    predictions: PredictionArrays | None = None  # for cross-fitting; None in pre-training
    thresholds: dict[str, float] | None = None  # label name → its tuned threshold


class Evaluator(ABC):
    """Describes a job's data, and evaluates its model. Every process must call its methods together."""

    @abstractmethod
    def describe_task(self) -> str:
        """Return a short description of the task and its target."""

    @abstractmethod
    def iter_summary_lines(self, loop: TrainingLoop, is_resumed: bool) -> Iterator[str]:
        """Yield the lines to log about the data and the initial model before training starts."""

    @abstractmethod
    def validate(self, loop: TrainingLoop) -> ValidationResult:
        """Evaluate the current weights of the loop's model on the validation split."""

    @abstractmethod
    def evaluate_splits(
        self, loop: TrainingLoop, best_metadata: BestWeightsMetadata, history: PredictionHistory
    ) -> dict[str, EvaluationResult]:
        """Run the final evaluation.

        Args:
            loop: The training loop, whose model has the stored weights of `best_metadata`.
            best_metadata: The selected evaluation.
            history: The validation predictions of the other evaluations that could have been selected.

        Returns:
            The results by split name, with `estimate` and `test_unseen` where they can be computed.
        """


class FinetuningEvaluator(Evaluator):
    """Computes a labeled task's metrics. Raises `UserError` on construction if `train.metrics` is invalid."""

    def __init__(self, job: FinetuningJob) -> None:
        self.job = job
        self.group_ids = job.splits["validation"].get_group_ids()
        self.external_metrics = ExternalMetrics(job.recipe.train.metrics)
        self._find_unseen_rows = cache(job.find_unseen_rows)
        # Compute the external metrics now, so that an invalid metric fails before training.
        baseline_prediction = EvalPrediction.from_baseline(job.target, job.splits["validation"].targets)
        self.external_metrics.compute_metrics(baseline_prediction)

    def describe_task(self) -> str:
        return f"{self.job.recipe.task}, {self.job.target.description}"

    def iter_summary_lines(self, loop: TrainingLoop, is_resumed: bool) -> Iterator[str]:
        if should_reuse_head(self.job):
            yield "The earlier run's head is reused."
        elif self.job.model_spec.is_run:
            yield "The head is reinitialized."
        for name, split in self.job.splits.items():
            omissions = f" ({split.omission_summary})" if split.omission_summary else ""
            yield f"{name}: {len(split.examples):,} examples{omissions}"

    def validate(self, loop: TrainingLoop) -> ValidationResult:
        target, labels = self.job.target, self.job.splits["validation"].targets
        logits = self._compute_logits("validation", loop)
        temperature = fit_temperature(target, labels, logits)
        calibrated_logits = logits / temperature
        thresholds = tune_thresholds(target, labels, calibrated_logits) if self.job.recipe.train.tune_thresholds else {}
        prediction = EvalPrediction.from_logits(target.with_thresholds(thresholds), labels, calibrated_logits)
        metrics = prediction.compute_metrics()
        predictions = self._cross_fit_logits(logits).get_prediction_arrays()
        return ValidationResult(metrics, self._compute_task_loss(logits), temperature, predictions, thresholds)

    def evaluate_splits(
        self, loop: TrainingLoop, best_metadata: BestWeightsMetadata, history: PredictionHistory
    ) -> dict[str, EvaluationResult]:
        results = self._evaluate_validation(loop, best_metadata, history)
        if "test" in self.job.splits:
            results |= self._evaluate_test(loop, self.job.target.with_thresholds(best_metadata.thresholds))
        loop.distributed.run_on_main(partial(self._add_linear_baseline, results))  # only the main process's are stored
        return results

    def _add_linear_baseline(self, results: Mapping[str, EvaluationResult]) -> None:
        """Set the TF-IDF baseline's metrics in each of `results`, on the same rows."""
        splits = self.job.splits
        baseline = LinearBaseline.fit(self.job.target, splits["train"].split.records, splits["train"].targets)
        if baseline is None:
            return
        for split_name, unseen_name in [("validation", ESTIMATE), ("test", TEST_UNSEEN)]:
            if split_name not in splits:
                continue
            prediction = baseline.predict_rows(splits[split_name].split.records, splits[split_name].targets)
            results[split_name].linear_baseline = prediction.compute_metrics()
            if unseen_name in results:
                unseen_prediction = prediction.select_rows(self._find_unseen_rows(split_name))
                results[unseen_name].linear_baseline = unseen_prediction.compute_metrics()
        for result in results.values():
            result.linear_baseline_rows = baseline.row_count

    def _compute_task_loss(self, validation_logits: np.ndarray) -> float:
        labels = torch.tensor(self.job.splits["validation"].targets)
        class_weights = torch.tensor(self.job.class_weights) if self.job.class_weights else None
        loss_sum = TASK_LOSSES[self.job.target.kind](torch.from_numpy(validation_logits), labels, class_weights)
        return loss_sum.item() / len(labels)

    def _evaluate_validation(
        self, loop: TrainingLoop, best_metadata: BestWeightsMetadata, history: PredictionHistory
    ) -> dict[str, EvaluationResult]:
        target = self.job.target
        logits = self._compute_logits("validation", loop)
        is_unseen = self._find_unseen_rows("validation")
        results = {
            "validation": self._evaluate_rows(
                "validation", target.with_thresholds(best_metadata.thresholds), logits, is_unseen
            )
        }
        best_prediction = self._cross_fit_logits(logits * best_metadata.temperature)
        predictions_by_step = {best_metadata.step: best_prediction}
        for step, arrays in history.items():
            if arrays is None:  # cross-fitting the remaining steps would leave part of the selection bias
                return results
            predictions_by_step[step] = EvalPrediction(target, best_prediction.labels, **arrays)
        candidates = [predictions_by_step[step] for step in sorted(predictions_by_step)]
        estimate = estimate_metrics(
            candidates, str(self.job.recipe.train.metric), self.group_ids, is_unseen, self.external_metrics
        )
        return results | {ESTIMATE: estimate} if estimate else results

    def _cross_fit_logits(self, logits: np.ndarray) -> EvalPrediction:
        """Decode uncalibrated validation `logits`, each row with a temperature and thresholds fitted on other rows."""
        prediction = cross_fit_temperature(
            self.job.target, self.job.splits["validation"].targets, logits, self.group_ids
        )
        if self.job.recipe.train.tune_thresholds:
            return cross_fit_thresholds(prediction, logits, self.group_ids)
        return prediction

    def _evaluate_test(self, loop: TrainingLoop, target: Target) -> dict[str, EvaluationResult]:
        logits = self._compute_logits("test", loop)
        is_unseen = self._find_unseen_rows("test")
        results = {"test": self._evaluate_rows("test", target, logits, is_unseen)}
        if is_unseen.any() and not is_unseen.all():
            split = self.job.splits["test"]
            labels: list[Any] = list(compress(split.targets, is_unseen))
            locations = list(compress(split.split.locations, is_unseen))
            results[TEST_UNSEEN] = EvaluationResult.from_logits(
                target, labels, logits[is_unseen], locations, self.external_metrics
            )
        return results

    def _evaluate_rows(
        self, split_name: str, target: Target, logits: np.ndarray, is_unseen: np.ndarray
    ) -> EvaluationResult:
        split = self.job.splits[split_name]
        result = EvaluationResult.from_logits(
            target, split.targets, logits, split.split.locations, self.external_metrics
        )
        result.overlap_rows = int((~is_unseen).sum())
        return result

    def _compute_logits(self, split_name: str, loop: TrainingLoop) -> np.ndarray:
        model, device_config = loop.objective.model, loop.objective.device_config
        assert isinstance(model, TaskModel)
        inference_model = optimize_for_inference(model, device_config)
        examples = self.job.splits[split_name].examples
        frozen_cache = loop.objective.frozen_cache
        attach_states = frozen_cache.attach_evaluation_states if frozen_cache else None
        return pad_logits(
            compute_logits(inference_model, examples, device_config, loop.distributed, loop.token_budget, attach_states)
        )


class PretrainingEvaluator(Evaluator):
    """Computes a language model's perplexity."""

    def __init__(self, job: PretrainingJob) -> None:
        self.job = job

    def describe_task(self) -> str:
        return "pre-training"

    def iter_summary_lines(self, loop: TrainingLoop, is_resumed: bool) -> Iterator[str]:
        for name, corpus in self.job.splits.items():
            sequences = f"{len(corpus):,} sequences"
            yield f"{name}: {corpus.token_count:,} tokens in {sequences}, of {corpus.document_count:,} documents"
            if corpus.excluded_document_count:
                yield f"{name}: excluded {corpus.excluded_document_count:,} documents that are in an evaluation split"
        if not (is_resumed or self.job.model_spec.preset):
            perplexity = self.validate(loop).metrics["perplexity"]
            yield f"before training: validation perplexity {format_metric(perplexity, 'perplexity')}"

    def validate(self, loop: TrainingLoop) -> ValidationResult:
        metrics = self._evaluate_split("validation", loop).metrics
        return ValidationResult(metrics, metrics["loss"])

    def evaluate_splits(
        self, loop: TrainingLoop, best_metadata: BestWeightsMetadata, history: PredictionHistory
    ) -> dict[str, EvaluationResult]:
        return {name: self._evaluate_split(name, loop) for name in self.job.splits if name != "train"}

    def _evaluate_split(self, split_name: str, loop: TrainingLoop) -> EvaluationResult:
        assert isinstance(loop.objective, PretrainingObjective)
        return loop.objective.evaluate(self.job.splits[split_name], loop.token_budget)


_EVALUATOR_CLASSES: dict[JobKind, Callable[..., Evaluator]] = {
    "finetuning": FinetuningEvaluator,
    "pretraining": PretrainingEvaluator,
}


def build_evaluator(job: TrainingJob) -> Evaluator:
    """Return the evaluator for the kind of `job`."""
    return _EVALUATOR_CLASSES[job.kind](job)
