"""Evaluates every checkpoint of a run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.architecture.precisions import PredictionPrecision
from finetune.console import log_warning
from finetune.data.readers.sources import RowSource, make_rereadable
from finetune.errors import UserError
from finetune.inference.run import Run, load_stored_run, open_trained_run
from finetune.runs.checkpoint_files import list_loadable_checkpoints
from finetune.runs.folder import RunPath, StoredRun
from finetune.transforms import Transform


def checkpoints(
    run: RunPath,
    data: RowSource | None = None,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    device: str = "auto",
    precision: PredictionPrecision = "auto",
    transform: type[Transform] | None = None,
) -> list[dict[str, Any]]:
    """Evaluate each checkpoint of a run. One that cannot be loaded is skipped with a warning.

    Args:
        run: A run or its directory. It may be unfinished or still training.
        data: Labeled rows, or text for a pre-training run. By default, the run's validation split.
        encoding: The encoding of `data`, if its detection fails.
        sheet: The worksheet to read, if `data` is a workbook.
        device: `auto`, `cpu`, `cuda` or `mps`.
        precision: `auto`, `fp32`, `bf16`, `fp16`, or for a fine-tuning run `int8`.
        transform: The class of the custom transform, if the run was trained with one.

    Returns:
        By step: `step`, `path`, `selected` (whether the run's best weights are from that step) and `metrics`.

    Raises:
        UserError: If the run has no checkpoint that loads, or the data is invalid.
    """
    stored_run = run if isinstance(run, StoredRun) else open_trained_run(run)
    if isinstance(run, Run):
        transform = transform or type(run.transform)
    paths = list_loadable_checkpoints(stored_run.folder)
    if not paths:
        raise UserError(f"{stored_run.folder} has no checkpoints. Train with train.keep_checkpoints=true to keep them.")
    get_data = make_rereadable(data)
    rows = []
    load_errors: dict[Path, UserError] = {}
    for path in paths:
        try:
            checkpoint = load_stored_run(
                replace(StoredRun.open(path), recipe=stored_run.recipe), device, precision, transform
            )
        except UserError as error:  # a run in progress removes its older checkpoints
            load_errors[path] = error
            continue
        (result,) = checkpoint.assess(get_data(), encoding, sheet=sheet).values()
        is_selected = checkpoint.step == stored_run.manifest.best_step
        rows.append({"step": checkpoint.step, "path": str(path), "selected": is_selected, "metrics": result.metrics})
        del checkpoint  # frees the model before the next one is loaded
    if not rows:
        raise load_errors[paths[-1]]
    for path, load_error in load_errors.items():
        log_warning(f"Skipped {path.name}: {load_error}")
    return rows
