"""Compares two fine-tuning runs on the same rows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.data.labeled.records import Record
from finetune.data.readers.sources import RowSource
from finetune.data.readers.table import Row
from finetune.errors import UserError
from finetune.inference.predictions import Predictions, validate_predictions_path
from finetune.inference.run import Run, open_trained_run
from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.paired_tests import MetricComparison, compare_predictions
from finetune.metrics.scorers import get_scorer
from finetune.runs.folder import RunPath, StoredRun
from finetune.runs.output_paths import get_run_inputs


@dataclass(frozen=True)
class RunComparison:
    """The result of `compare_runs`.

    Attributes:
        metrics: Metric name → its comparison.
        row_count: The number of rows that were compared.
        disagreements: The rows whose predictions differ, with the largest difference in loss first.
    """

    metrics: dict[str, MetricComparison]
    row_count: int
    disagreements: list[Row]


class _PredictedRows(NamedTuple):
    records: list[Record]
    prediction: EvalPrediction


def compare(
    first: RunPath,
    second: RunPath,
    data: RowSource | None = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> dict[str, MetricComparison]:
    """Test whether two runs score differently on the same rows.

    Args:
        first: A fine-tuning run, or a run or checkpoint directory.
        second: A second run, with the same labels.
        data: Labeled rows. By default, the validation split, which the runs must share.
        out: A JSON Lines, CSV or TSV file for the rows on which the predictions differ.
        overwrite: Whether `out` may replace an existing file. An input is never replaced.
        device: `auto`, `cpu`, `cuda` or `mps`.

    Returns:
        Metric name → `first`, `second`, their `difference` (second minus first), its 95% `interval` and `p_value`.

    Raises:
        UserError: If a run cannot be loaded, the runs' labels or rows differ, or `out` may not or cannot be written.
    """
    return compare_runs(first, second, data, out, overwrite, device).metrics


def compare_runs(
    first: RunPath,
    second: RunPath,
    data: RowSource | None,
    out: str | Path | None,
    overwrite: bool,
    device: str,
) -> RunComparison:
    """Compare two runs as `compare` does, and also return the rows on which they disagree."""
    runs = [run if isinstance(run, StoredRun) else open_trained_run(run) for run in (first, second)]
    _validate_runs(runs[0], runs[1], uses_validation=data is None)
    inputs = [data, *get_run_inputs(runs[0]), *get_run_inputs(runs[1])]
    if out is not None:
        validate_predictions_path(Path(out), overwrite, inputs)

    records, first_prediction = _predict_rows(runs[0], data, device)
    second_records, second_prediction = _predict_rows(runs[1], data, device)
    target = first_prediction.target
    scorer, second_target = get_scorer(target), second_prediction.target
    second_labels = scorer.convert_values(second_prediction.labels, second_target)
    has_same_rows = len(records) == len(second_records) and (
        data is None or [record.location for record in records] == [record.location for record in second_records]
    )
    if not (has_same_rows and np.allclose(first_prediction.labels, second_labels)):
        raise UserError("The two runs read different rows or labels from the data. Check data.filter and data.columns.")
    second_prediction = replace(
        second_prediction,
        target=target,
        labels=first_prediction.labels,
        predictions=scorer.convert_values(second_prediction.predictions, second_target),
    )

    disagreements = _find_disagreements(records, first_prediction, second_prediction)
    if out is not None:
        header = [*records[0].inputs, "label", "first", "second", "location"]
        Predictions(header, None, ((row, {}) for row in disagreements), inputs).save(out, overwrite=overwrite)
    return RunComparison(compare_predictions(first_prediction, second_prediction), len(records), disagreements)


def _validate_runs(first: StoredRun, second: StoredRun, uses_validation: bool) -> None:
    signatures = [
        (run.target.kind, get_scorer(run.target).label_names, get_scorer(run.target).ranked_indices)
        for run in (first, second)
    ]
    if signatures[0] != signatures[1]:
        raise UserError(
            f"{first.folder} ({first.target.description}) and {second.folder} ({second.target.description}) must have "
            "the same target, the same label names in the same order, and the same data.positive."
        )
    if uses_validation and first.manifest.validation_sha256 != second.manifest.validation_sha256:
        raise UserError(
            f"{first.folder} and {second.folder} have different validation rows. "
            "Pass rows that neither was trained on with --data."
        )


def _predict_rows(stored_run: StoredRun, data: RowSource | None, device: str) -> _PredictedRows:
    """Load a run only for this call, so that one model is in memory at a time."""
    run = stored_run if isinstance(stored_run, Run) else Run.from_stored_run(stored_run, device, "auto")
    split, logits = run.compute_split_logits(run.read_split(data))
    return _PredictedRows(split.split.records, EvalPrediction.from_logits(run.target, split.targets, logits))


def _find_disagreements(records: list[Record], first: EvalPrediction, second: EvalPrediction) -> list[Row]:
    assert first.losses is not None and second.losses is not None
    format_label = first.target.format_label
    rows = []
    for index in np.argsort(-np.abs(first.losses - second.losses), kind="stable"):
        labels = {"first": format_label(first.predictions[index]), "second": format_label(second.predictions[index])}
        if labels["first"] != labels["second"]:
            record = records[index]
            rows.append(
                {**record.inputs, "label": format_label(first.labels[index]), **labels, "location": record.location}
            )
    return rows
