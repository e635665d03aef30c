"""The data that a report displays for one run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from finetune.data.labeled.records import Record
from finetune.data.labeled.splits import Split
from finetune.data.readers.sources import RowSource
from finetune.errors import UserError
from finetune.metrics.evaluation import EvaluationResult
from finetune.metrics.score_summary import sort_splits
from finetune.runs.decision_rule import read_decision_rule
from finetune.runs.folder import StoredRun
from finetune.runs.log import read_log
from finetune.transforms import TASKS

MAX_TEXT_LENGTH = 600  # characters


@dataclass
class RunSummary:
    """A run with its results and its training log.

    Attributes:
        run: The stored run.
        results: Split name → its evaluation.
        step_log: The records of log.jsonl.
        error_texts: Row index → role → text, for the mispredicted rows of `analyzed_split`.
        missing_texts_reason: The message to display while `error_texts` is empty.
    """

    run: StoredRun
    results: dict[str, EvaluationResult]
    step_log: list[dict[str, Any]]
    error_texts: dict[int, dict[str, str]] = field(default_factory=dict)
    missing_texts_reason: str = "A run directory stores no input texts. To see them, run: finetune report RUN"

    @classmethod
    def from_stored_run(cls, run: StoredRun) -> Self:
        """Read the results and the log of `run`. Raise `UserError` if they are corrupt."""
        return cls(run, read_evaluation_results(run), read_log(run.folder))

    @classmethod
    def from_data(
        cls,
        run: StoredRun,
        get_data: Callable[[], RowSource],
        encoding: str | None,
        sheet: str | None,
        include_texts: bool,
    ) -> Self:
        """Evaluate `run` on other rows, and add the result to its stored ones as the split `data`.

        Args:
            run: The run, whose weights are loaded.
            get_data: Returns the labeled rows.
            encoding: Their encoding, if its detection fails.
            sheet: The worksheet to read, if they are a workbook.
            include_texts: Whether to read `error_texts`.

        Raises:
            UserError: If the run cannot be loaded, or the rows are invalid.
        """
        from finetune.inference.run import Run, load  # imports torch

        loaded_run = load(run)
        results = loaded_run.assess(get_data(), encoding, sheet=sheet)
        summary = cls(run, results | sort_splits(run.read_results()), read_log(run.folder))
        if include_texts and isinstance(loaded_run, Run):
            reader = run.create_reader(type(loaded_run.transform), encoding=encoding, sheet=sheet)
            summary._set_error_texts(Split.from_source(get_data(), reader).records)
        return summary

    @property
    def analyzed_split(self) -> str:
        """The split whose calibration and errors are displayed."""
        return "data" if "data" in self.results else "validation"

    @property
    def decision_lines(self) -> list[str]:
        """The description of the run's decision rule, if it has one."""
        return read_decision_rule(self.run.weights_directory).format_lines()

    def load_error_texts(self) -> None:
        """Read `error_texts` from the run's data source, or set `missing_texts_reason` if that fails."""
        if self.run.manifest.target is None or "validation" not in self.results:
            return
        if self.run.manifest.custom_transform:
            self.missing_texts_reason = "The run uses a custom transform, so the report cannot read its rows."
            return
        try:
            records = self.run.read_validation_split(TASKS[self.run.recipe.task]).records
        except UserError as error:
            self.missing_texts_reason = str(error)
            return
        self._set_error_texts(records)

    def _set_error_texts(self, records: Sequence[Record]) -> None:
        for prediction_error in self.results[self.analyzed_split].mistakes:
            inputs = records[prediction_error.row].inputs
            self.error_texts[prediction_error.row] = {role: _format_input(value) for role, value in inputs.items()}


def read_evaluation_results(run: StoredRun) -> dict[str, EvaluationResult]:
    """Read the final evaluation of a run.

    Args:
        run: The stored run. If it is unfinished or has format version 1, its weights are loaded and evaluated.

    Returns:
        Split name → its evaluation, with the least biased split first.

    Raises:
        UserError: If the stored results are corrupt, or the run cannot be evaluated.
    """
    if results := run.read_results():
        return sort_splits(results)
    from finetune.inference.run import load  # imports torch

    return load(run).assess()


def _format_input(value: str | list[str]) -> str:
    """Return a text, or a numbered list of choices, truncated to `MAX_TEXT_LENGTH` characters."""
    if isinstance(value, list):
        value = "  ".join(f"({number}) {choice}" for number, choice in enumerate(value, 1))
    return value if len(value) <= MAX_TEXT_LENGTH else f"{value[:MAX_TEXT_LENGTH]}…"
