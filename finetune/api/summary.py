"""Reads a finished run's results for display. Imports are deferred, since every command's output uses this module."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finetune.metrics.evaluation import EvaluationResult


@dataclass(frozen=True)
class TrainingSummary:
    """The results that `finetune train` and `finetune pretrain` print."""

    run_directory: Path
    is_language_model: bool
    best_step: int | None
    score_summary: list[str]  # lines about the selection metric; empty for a language model
    results: dict[str, "EvaluationResult"]  # by split name


def summarize_run(run_directory: Path) -> TrainingSummary:
    """Read the results in `run_directory` without loading weights. Raise `UserError` if it is not a run."""
    from finetune.metrics.score_summary import format_score_summary
    from finetune.reporting.run_summary import read_evaluation_results
    from finetune.runs.folder import StoredRun

    run = StoredRun.open(run_directory)
    results = read_evaluation_results(run)
    is_language_model = run.manifest.target is None
    score_summary = [] if is_language_model else list(format_score_summary(results, str(run.recipe.train.metric)))
    return TrainingSummary(run_directory, is_language_model, run.manifest.best_step, score_summary, results)


def get_report_path(run_directory: Path) -> Path:
    """Return the path of the HTML report that training writes."""
    from finetune.runs.folder import REPORT_FILE

    return run_directory / REPORT_FILE
