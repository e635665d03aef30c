"""Evaluates a task from likelihoods: by ranking answers, by a fluency threshold, or by last-word prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import numpy as np

from finetune.data.labeled.records import Record
from finetune.data.labeled.targets import ClassificationTarget, MultipleChoiceTarget, SingleLabelTarget
from finetune.errors import UserError
from finetune.jobs.prompt_templates import PromptTemplate, split_last_word
from finetune.metrics.builtin import EvalPrediction, compute_perplexity, get_signed_score
from finetune.metrics.calibration import fit_temperature
from finetune.metrics.evaluation import EvaluationResult
from finetune.metrics.external import ExternalMetrics
from finetune.metrics.intervals import compute_intervals
from finetune.transforms.requests import Candidate, Likelihood

MAX_THRESHOLD_ROWS = 1000
THRESHOLD_QUANTILE_COUNT = 101
NORMALIZED_ACCURACY = "accuracy_normalised"

RecordScorer = Callable[[Sequence[Record]], list[list[Likelihood]]]  # records → the likelihood of each candidate


class PromptMethod(Protocol):
    """Defines the candidates of a record, and the metrics on their likelihoods."""

    @property
    def template_prefix(self) -> str:
        """The text that the contexts of all candidates start with."""

    def build_candidates(self, record: Record) -> list[Candidate]:
        """Return the continuations to score for `record`. Raise `UserError` if it does not fit the template."""

    def format_demonstration(self, record: Record) -> str:
        """Return `record` with its correct answer, as a few-shot example. Raise `UserError` if that is unsupported."""

    def evaluate_records(
        self, records: Sequence[Record], score_records: RecordScorer, external_metrics: ExternalMetrics
    ) -> EvaluationResult:
        """Return the metrics of `records`, whose likelihoods `score_records` computes."""


@dataclass(frozen=True)
class AnswerRankingMethod:
    """Predicts the answer with the highest likelihood. Also reports the accuracy of length-normalized likelihoods."""

    template: PromptTemplate
    target: SingleLabelTarget
    normalize_by_tokens: bool  # otherwise by characters

    @property
    def template_prefix(self) -> str:
        return self.template.template_prefix

    def build_candidates(self, record: Record) -> list[Candidate]:
        return self.template.build_candidates(record)

    def format_demonstration(self, record: Record) -> str:
        (label,) = self.target.encode([record])
        return "".join(self.build_candidates(record)[label])

    def evaluate_records(
        self, records: Sequence[Record], score_records: RecordScorer, external_metrics: ExternalMetrics
    ) -> EvaluationResult:
        labels = self.target.encode(records)
        likelihoods = score_records(records)
        logits = [[likelihood.log_probability for likelihood in row] for row in likelihoods]
        locations = [record.location for record in records]
        result = EvaluationResult.from_logits(self.target, labels, logits, locations, external_metrics)

        normalized_logits = list(map(self._normalize_by_length, records, likelihoods))
        normalized_prediction = EvalPrediction.from_logits(self.target, labels, normalized_logits)
        normalized_accuracy = normalized_prediction.compute_metrics()["accuracy"]
        leading_metrics = {"accuracy": result.metrics["accuracy"], NORMALIZED_ACCURACY: normalized_accuracy}
        result.metrics = leading_metrics | result.metrics
        result.intervals[NORMALIZED_ACCURACY] = compute_intervals([normalized_prediction])["accuracy"]
        result.baseline[NORMALIZED_ACCURACY] = result.baseline["accuracy"]
        return result

    def _normalize_by_length(self, record: Record, likelihoods: Sequence[Likelihood]) -> list[float]:
        logits = []
        for likelihood, candidate in zip(likelihoods, self.build_candidates(record), strict=True):
            length = likelihood.token_count if self.normalize_by_tokens else len(candidate.continuation)
            logits.append(likelihood.log_probability / length)
        return logits


@dataclass(frozen=True)
class FluencyThresholdMethod:
    """GPT-1's heuristic for CoLA: a text is fluent if its mean token log-probability exceeds a fitted threshold."""

    target: ClassificationTarget
    fluent_index: int
    metric: str  # the metric that the threshold maximizes on `train_records`
    train_records: Sequence[Record]
    template_prefix = ""

    def build_candidates(self, record: Record) -> list[Candidate]:
        return [Candidate("", " ".join(record.inputs.values()))]

    def format_demonstration(self, record: Record) -> str:
        raise UserError("prompt.fluent scores each text alone, so prompt.shots must be 0.")

    def evaluate_records(
        self, records: Sequence[Record], score_records: RecordScorer, external_metrics: ExternalMetrics
    ) -> EvaluationResult:
        threshold, temperature = self._fit_threshold(score_records)
        scores = _compute_mean_log_probabilities(score_records(records))
        logits = self._build_logits((scores - threshold) / temperature)
        labels = self.target.encode(records)
        locations = [record.location for record in records]
        return EvaluationResult.from_logits(self.target, labels, logits, locations, external_metrics)

    def _fit_threshold(self, score_records: RecordScorer) -> tuple[float, float]:
        """Return the threshold, and the temperature that calibrates the margins from it."""
        records = self.train_records[:MAX_THRESHOLD_ROWS]
        labels = self.target.encode(records)
        scores = _compute_mean_log_probabilities(score_records(records))

        def compute_metric(threshold: float) -> float:
            prediction = EvalPrediction.from_logits(self.target, labels, self._build_logits(scores - threshold))
            return get_signed_score(prediction.compute_metrics()[self.metric], self.metric)

        thresholds = np.quantile(scores, np.linspace(0, 1, THRESHOLD_QUANTILE_COUNT)).tolist()
        best_threshold = max(thresholds, key=compute_metric)
        return best_threshold, fit_temperature(self.target, labels, self._build_logits(scores - best_threshold))

    def _build_logits(self, margins: np.ndarray) -> list[list[float]]:
        return [[0.0, margin] if self.fluent_index else [margin, 0.0] for margin in margins.tolist()]


def _compute_mean_log_probabilities(likelihoods: list[list[Likelihood]]) -> np.ndarray:
    return np.array([likelihood.log_probability / likelihood.token_count for (likelihood,) in likelihoods])


class LastWordMethod:
    """A last word is correct if greedy decoding produces all of its tokens. The perplexity is per word."""

    template_prefix = ""

    def build_candidates(self, record: Record) -> list[Candidate]:
        return [split_last_word(record.inputs["text"])]

    def format_demonstration(self, record: Record) -> str:
        return str(record.inputs["text"])

    def evaluate_records(
        self, records: Sequence[Record], score_records: RecordScorer, external_metrics: ExternalMetrics
    ) -> EvaluationResult:
        likelihoods = [likelihood for (likelihood,) in score_records(records)]
        is_greedy = np.array([int(likelihood.is_greedy) for likelihood in likelihoods])
        prediction = EvalPrediction(MultipleChoiceTarget("from_0", 0), np.ones_like(is_greedy), is_greedy)
        loss = -fmean(likelihood.log_probability for likelihood in likelihoods)
        metrics = prediction.compute_metrics() | {"perplexity": compute_perplexity(loss)}
        return EvaluationResult(rows=len(records), metrics=metrics, intervals=compute_intervals([prediction]))
