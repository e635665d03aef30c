"""Selects and stores a run's decision rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from finetune.console import log_warning
from finetune.data.labeled.splits import Split, normalize_texts
from finetune.data.labeled.targets import Target
from finetune.data.readers.sources import RowSource
from finetune.errors import UserError, format_names
from finetune.inference.run import Run, open_trained_run
from finetune.metrics.builtin import EvalPrediction, pad_logits
from finetune.metrics.decision_rule import DecisionRule, fit_label_threshold, score_abstention
from finetune.metrics.scorers import get_scorer
from finetune.metrics.thresholds import Requirement
from finetune.runs.decision_rule import write_decision_rule
from finetune.runs.folder import RunPath, StoredRun


def threshold(
    run: RunPath,
    data: RowSource | None = None,
    *,
    min_precision: float | None = None,
    min_recall: float | None = None,
    min_confidence: float | None = None,
    label: str | None = None,
    reset: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Select a decision rule and store it in a run, in place of any earlier one. `predict` then applies it.

    Args:
        run: A finished fine-tuning run, its directory or one of its checkpoints. A loaded run is updated too.
        data: Labeled rows to select and score the rule on. By default, the run's validation split.
        min_precision: The required precision, at which the recall is maximized.
        min_recall: The required recall, at which the precision is maximized.
        min_confidence: The top probability below which `predict` abstains.
        label: The label of the precision or recall. By default `data.positive`, or every label of a multi-label run.
        reset: Whether to remove the stored rule instead.
        device: `auto`, `cpu`, `cuda` or `mps`.

    Returns:
        The content of decision.json: `thresholds`, `min_confidence`, `rows` and `scores`.

    Raises:
        UserError: If an option is invalid for the run, a row is invalid, or no threshold meets the requirement.
    """
    options = {"min_precision": min_precision, "min_recall": min_recall, "min_confidence": min_confidence}
    _validate_options(options, label, reset)
    stored_run = run if isinstance(run, StoredRun) else open_trained_run(run)
    if not stored_run.manifest.finished:
        raise UserError(
            f"{stored_run.folder} is unfinished, so its weights may still change. Finish its training first."
        )

    rule = DecisionRule()
    if not reset:
        if min_confidence is None:
            label_indices = stored_run.target.resolve_threshold_labels(label)
        elif not get_scorer(stored_run.target).supports_abstention:
            raise UserError(
                f"min_confidence needs one class or choice per row, but the target is '{stored_run.target.kind}'."
            )
        loaded_run = run if isinstance(run, Run) else Run.from_stored_run(stored_run, device, "auto")
        split, logits = loaded_run.compute_split_logits(_read_selection_rows(loaded_run, data))
        target = loaded_run.target.with_thresholds({})
        padded_logits = pad_logits(logits)
        labels = get_scorer(target).to_label_array(split.targets)
        if min_confidence is not None:
            rule = _build_abstention_rule(EvalPrediction.from_logits(target, labels, padded_logits), min_confidence)
        else:
            requirement = (
                Requirement("precision", min_precision) if min_precision else Requirement("recall", min_recall or 0)
            )
            rule = _fit_threshold_rule(target, labels, padded_logits, split.get_group_ids(), label_indices, requirement)
    write_decision_rule(stored_run.weights_directory, rule)
    if isinstance(run, Run):
        run.decision_rule = rule
    return rule.model_dump(mode="json")


def format_decision_rule(content: dict[str, Any]) -> str:
    """Describe the result of `threshold`."""
    return "\n".join(DecisionRule.model_validate(content).format_lines()) or "The run has no decision rule."


def _validate_options(options: dict[str, float | None], label: str | None, reset: bool) -> None:
    values = {name: value for name, value in options.items() if value is not None}
    if len(values) + reset != 1:
        raise UserError("Pass exactly one of --min-precision, --min-recall, --min-confidence and --reset.")
    for name, value in values.items():
        if not 0 < value <= 1:
            raise UserError(f"{name} must be a fraction in (0, 1], such as 0.95, got {value:g}.")
    if label is not None and (reset or "min_confidence" in values):
        raise UserError("--label applies only to --min-precision and --min-recall.")


def _read_selection_rows(run: Run, data: RowSource | None) -> Split:
    """Read `data`, or the validation rows that do not occur in the training data, since duplicates inflate scores."""
    split = run.read_split(data)
    validation_result = StoredRun(run.folder, run.recipe, run.manifest).read_results().get("validation")
    if data is not None or validation_result is None or not validation_result.overlap_rows:
        return split
    assert run.recipe.data.train
    training_split = Split.from_source(run.recipe.data.train, run.create_reader(type(run.transform)))
    training_texts = set(map(normalize_texts, training_split.records))
    unseen_records = [record for record in split.records if normalize_texts(record) not in training_texts]
    if not unseen_records:
        raise UserError("Every validation row also occurs in the training data. Pass other labeled rows with --data.")
    return replace(split, records=unseen_records)


def _build_abstention_rule(prediction: EvalPrediction, min_confidence: float) -> DecisionRule:
    assert prediction.is_correct is not None and prediction.confidence is not None
    scores = score_abstention(prediction.is_correct, prediction.confidence, min_confidence)
    return DecisionRule(min_confidence=min_confidence, rows=len(prediction.labels), scores=scores)


def _fit_threshold_rule(
    target: Target,
    labels: np.ndarray,
    logits: np.ndarray,
    group_ids: np.ndarray,
    label_indices: Sequence[int],
    requirement: Requirement,
) -> DecisionRule:
    rule = DecisionRule(rows=len(labels))
    infeasible_labels = []
    indicators = get_scorer(target).to_indicators(labels, label_indices)
    probabilities = target.compute_probabilities(logits)
    for column_index, label_index in enumerate(label_indices):
        name = target.output_names[label_index]
        result = fit_label_threshold(
            name, indicators[:, column_index], probabilities[:, label_index], group_ids, requirement
        )
        if result is None:
            infeasible_labels.append(name)
        else:
            rule.thresholds[name], scores = result
            rule.scores += scores
    if infeasible_labels:
        message = (
            f"No threshold gives {format_names(infeasible_labels)} a {requirement.metric} of {requirement.minimum:g} "
            f"on these {len(labels):,} rows."
        )
        if not rule.thresholds:
            raise UserError(f"{message} Lower min_{requirement.metric}, or pass more rows with --data.")
        log_warning(f"{message} Each keeps its threshold from training.")
    return rule
