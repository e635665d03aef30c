"""Streams a stored run's predictions. The output path can be validated before the slow import of torch."""

from collections.abc import Sequence
from pathlib import Path

from finetune.architecture.precisions import PredictionPrecision
from finetune.data.readers.sources import RowSource
from finetune.inference.predictions import Predictions, validate_predictions_path
from finetune.runs.folder import StoredRun
from finetune.runs.output_paths import get_run_inputs


def validate_prediction_output(
    output_path: Path, overwrite: bool, run_directory: Path, source: RowSource | None
) -> None:
    """Raise `UserError` if `output_path` is an input, has an unsupported suffix, or exists without `overwrite`."""
    run_inputs = get_run_inputs(StoredRun.open(run_directory))
    validate_predictions_path(output_path, overwrite, [source, *run_inputs])


def stream_predictions(
    run_directory: Path,
    source: RowSource | None,
    texts: Sequence[str],
    *,
    encoding: str | None,
    sheet: str | None,
    device: str,
    precision: PredictionPrecision,
) -> Predictions:
    """Load a run and predict lazily.

    Args:
        run_directory: A fine-tuning run.
        source: The rows to predict, or None to build them from `texts`. Without either, the validation split.
        texts: One text per role of the run's transform, for each row.
        encoding: The encoding of `source`, or None to detect it.
        sheet: The sheet to read, if `source` is a workbook.
        device: `auto`, `cuda`, `mps` or `cpu`.
        precision: The precision of matrix multiplications.

    Returns:
        The predictions, which are computed as they are iterated over or written.

    Raises:
        UserError: If the run cannot be loaded, or the rows lack one of its columns.
    """
    from finetune.inference.run import Run, open_trained_run

    run = Run.from_stored_run(open_trained_run(run_directory), device, precision)
    rows = run.build_rows(texts) if texts else source
    return run.stream(rows, encoding, sheet)
