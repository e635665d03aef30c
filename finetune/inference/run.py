"""A loaded fine-tuning run, and the functions that load any run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from finetune.architecture.precisions import PredictionPrecision
from finetune.backends.cpu.inference import optimize_for_inference
from finetune.backends.device import DeviceConfig
from finetune.console import log_warning
from finetune.data.labeled.records import Record, RecordReader
from finetune.data.labeled.splits import Split
from finetune.data.labeled.targets import Target
from finetune.data.readers.sources import RowSource
from finetune.data.readers.table import Row, Table, normalize_column_name
from finetune.errors import UserError, format_names
from finetune.inference.embeddings import compute_embeddings
from finetune.inference.logits import LogitsRunner, compute_logits
from finetune.inference.model_loading import load_task_model
from finetune.inference.predictions import Predictions, validate_predictions_path
from finetune.inference.run_weights import read_best_metadata
from finetune.inference.streaming import stream_predictions
from finetune.inference.text_rows import PredictionSource, convert_texts_to_rows
from finetune.inference.text_run import TextRun
from finetune.jobs.finetuning import TokenizedSplit
from finetune.metrics.builtin import Logits, Metrics
from finetune.metrics.decision_rule import DecisionRule
from finetune.metrics.evaluation import EvaluationResult
from finetune.metrics.external import ExternalMetrics
from finetune.model.heads import TaskModel
from finetune.runs.decision_rule import read_decision_rule
from finetune.runs.folder import TOKENIZER_FILE, RunPath, StoredRun
from finetune.runs.output_paths import get_run_inputs
from finetune.transforms import TASKS, Tokenizer, Transform
from finetune.transforms.tokenizer import read_tokenizer_file

LABEL_CHECK_ROW_COUNT = 2048  # the number of rows of a headerless file whose labels are validated


@dataclass(repr=False)
class Run(StoredRun):
    """A fine-tuned model with its transform, which `finetune.load` and `finetune.train` return."""

    transform: Transform
    model: TaskModel
    device_config: DeviceConfig
    tuned_thresholds: dict[str, float]  # from `train.tune_thresholds`
    decision_rule: DecisionRule

    @classmethod
    def from_stored_run(
        cls,
        stored_run: StoredRun,
        device: str,
        precision: PredictionPrecision,
        transform: type[Transform] | None = None,
    ) -> Self:
        """Load the model and the tokenizer of `stored_run`. The other arguments and the errors are those of `load`."""
        run_directory, manifest, recipe = stored_run.folder, stored_run.manifest, stored_run.recipe
        if precision == "int8" and recipe.lora and recipe.lora.base_bits:
            raise UserError(
                f"precision=int8 cannot speed up {run_directory}, whose base model is quantized to "
                f"{recipe.lora.base_bits} bits (lora.base_bits). Use precision=auto."
            )
        device_config = DeviceConfig.from_options(device, stored_run.resolve_precision(precision))
        model = load_task_model(stored_run, device_config)

        transform_class = transform or TASKS[recipe.task]
        expected_name = manifest.custom_transform or TASKS[recipe.task].__name__
        if transform_class.__name__ != expected_name or (manifest.custom_transform and not transform):
            raise UserError(
                f"Load {run_directory} with the transform that trained it: finetune.load(…, transform={expected_name})."
            )
        backend = read_tokenizer_file(run_directory / TOKENIZER_FILE)
        config = manifest.switches
        tokenizer = Tokenizer(backend, config.vocab_size, config.context, manifest.fix_text)
        run_transform = transform_class(tokenizer, recipe.data.max_length, recipe.data.truncation)
        metadata = read_best_metadata(stored_run.weights_directory)
        return cls(
            run_directory,
            recipe,
            manifest,
            run_transform,
            model,
            device_config,
            tuned_thresholds=metadata.thresholds if metadata else {},
            decision_rule=read_decision_rule(stored_run.weights_directory),
            checkpoint=stored_run.checkpoint,
        )

    @property
    def thresholds(self) -> dict[str, float]:
        """Label name → the minimum probability at which it is predicted, for the labels that have a threshold."""
        return self.tuned_thresholds | self.decision_rule.thresholds

    @property
    def target(self) -> Target:
        """The target of the head, with the run's `thresholds`."""
        return super().target.with_thresholds(self.thresholds)

    def __repr__(self) -> str:
        return f"<Run {self.weights_directory}: {self.recipe.task} on {self.recipe.model}>"

    def predict(
        self,
        rows: PredictionSource | None = None,
        out: str | Path | None = None,
        encoding: str | None = None,
        *,
        overwrite: bool = False,
    ) -> list[dict[str, Any]]:
        """Predict each row.

        Args:
            rows: A file, a directory, a binary stream, or rows or texts in memory. By default, the validation split.
            out: A file to write the predictions to as well.
            encoding: The encoding of `rows`, if its detection fails.
            overwrite: Whether `out` may replace an existing file. An input is never replaced.

        Returns:
            Each row, in order, with `prediction` and any `probabilities` added.

        Raises:
            UserError: If a row is invalid, or `out` may not or cannot be written.
        """
        predictions = self.stream(rows, encoding)
        if out is None:
            return list(predictions)
        validate_predictions_path(Path(out), overwrite, predictions.inputs)
        rows_and_predictions = list(predictions.rows_and_predictions)
        replace(predictions, rows_and_predictions=iter(rows_and_predictions)).save(out, overwrite=overwrite)
        return list(replace(predictions, rows_and_predictions=iter(rows_and_predictions)))

    def stream(
        self, rows: PredictionSource | None = None, encoding: str | None = None, sheet: str | None = None
    ) -> Predictions:
        """Predict each row lazily, in constant memory.

        Args:
            rows: A file, a directory, a binary stream, or rows or texts in memory. By default, the validation split.
            encoding: The encoding of `rows`, if its detection fails.
            sheet: The worksheet to read, if `rows` is a workbook.

        Returns:
            The rows that `predict` returns, as an object to iterate over or to `save`.

        Raises:
            UserError: If `rows` cannot be read or lacks a column; and while iterating, if a row is invalid.
        """
        if rows is None:
            table, rows_and_records = self._open_validation_table()
        else:
            reader, table = self._open_unlabeled_table(rows, encoding, sheet)
            rows_and_records = reader.iter_rows_and_records(table)
        runner = LogitsRunner(self._inference_model, self.device_config)
        rows_and_predictions = stream_predictions(rows_and_records, self.transform, runner, self.target)
        rows_and_predictions = (
            (row, self.decision_rule.apply_abstention(prediction)) for row, prediction in rows_and_predictions
        )
        return Predictions(
            table.header, self.target, rows_and_predictions, [rows, *get_run_inputs(self)], table.original_names
        )

    def embed(
        self, rows: PredictionSource, encoding: str | None = None, sheet: str | None = None
    ) -> np.ndarray | list[np.ndarray]:
        """Compute the head's input hidden states. The logits are `embeddings @ model.head.weight.T`.

        Args:
            rows: A file, a directory, a binary stream, or rows or texts in memory.
            encoding: The encoding of `rows`, if its detection fails.
            sheet: The worksheet to read, if `rows` is a workbook.

        Returns:
            A float32 array of shape [row_count, width]; for multiple choice, one [choice_count, width] per row.

        Raises:
            UserError: If `rows` cannot be read, or a row is invalid.
        """
        reader, table = self._open_unlabeled_table(rows, encoding, sheet)
        examples = self.transform.encode_all(record.inputs for _, record in reader.iter_rows_and_records(table))
        return compute_embeddings(self._inference_model, examples, self.device_config)

    def _open_validation_table(self) -> tuple[Table, Iterator[tuple[Row, Record]]]:
        """Return the validation rows, each with its location in the source, its inputs by role and its label."""
        records = self.read_validation_split(type(self.transform)).records
        rows = [
            {"location": record.location, **record.inputs, "label": self.target.decode_label(label, record)}
            for record, label in zip(records, self.target.encode(records), strict=True)
        ]
        return Table.from_rows("the validation split", rows[0], rows), zip(rows, records, strict=True)

    def _open_unlabeled_table(
        self, rows: PredictionSource, encoding: str | None, sheet: str | None
    ) -> tuple[RecordReader, Table]:
        reader = self.create_reader(type(self.transform), encoding=encoding, sheet=sheet)
        table = reader.read_table(convert_texts_to_rows(rows, self.build_rows), labeled=False)
        if not table.has_header_row:
            table = self._validate_headerless_table(table, reader)
        if table.header:
            reader.resolve_columns(table, labeled=False)  # reports a missing column before any output
        return reader, table

    def _validate_headerless_table(self, table: Table, reader: RecordReader) -> Table:
        """Accept `data.header` for another file only if its first rows have known labels in the label column."""
        first_rows = list(islice(table.rows, LABEL_CHECK_ROW_COUNT))
        try:
            records = reader.iter_records(replace(table, rows=iter(first_rows)), labeled=True)
            self.target.encode([record for record in records if record.label])
        except UserError as error:
            raise UserError(
                f"{table.source_name} has no header that names {format_names(reader.roles)}, and its columns do not "
                f"match the training file's ({format_names(table.header)}). Add a header row."
            ) from error
        return replace(table, rows=chain(first_rows, table.rows))

    def build_rows(self, texts: Sequence[str]) -> list[Row]:
        """Convert the values of `--text` options to rows.

        Args:
            texts: For each row, one text per role, in order. For multiple choice, one row with its choices last.

        Returns:
            Rows for `predict`.

        Raises:
            UserError: If the number of texts is not a multiple of the number of roles.
        """
        roles = self.create_reader(type(self.transform)).roles
        values: list[Any] = list(texts)
        if roles[-1] == "choices":
            choices_start = len(roles) - 1
            values = [*texts[:choices_start], list(texts[choices_start:])]
        if len(values) % len(roles):
            raise UserError(f"This run needs {len(roles)} texts per row ({', '.join(roles)}), got {len(texts)}.")

        # If `data.columns` maps a role to its same-named column and others, the reader requires the others too.
        normalized_roles = set(map(normalize_column_name, roles))
        empty_cells: Row = {}
        for role, columns in self.recipe.data.columns.items():
            if role in roles and normalize_column_name(role) in map(normalize_column_name, columns):
                empty_cells |= {name: "" for name in columns if normalize_column_name(name) not in normalized_roles}
        values_by_row = batched(values, len(roles))
        return [empty_cells | dict(zip(roles, row_values, strict=True)) for row_values in values_by_row]

    def evaluate(
        self, data: RowSource | None = None, encoding: str | None = None, metrics: Sequence[str] = ()
    ) -> dict[str, Metrics]:
        """Compute the task's metrics.

        Args:
            data: Labeled rows. By default, the run's validation split.
            encoding: The encoding of `data`, if its detection fails.
            metrics: Additional metrics of the `evaluate` library.

        Returns:
            The metrics, under the key `validation` or `data`.

        Raises:
            UserError: If a row or a metric is invalid, or the validation split has changed since training.
        """
        return {split_name: result.metrics for split_name, result in self.assess(data, encoding, metrics).items()}

    def assess(
        self,
        data: RowSource | None = None,
        encoding: str | None = None,
        metrics: Sequence[str] = (),
        sheet: str | None = None,
    ) -> dict[str, EvaluationResult]:
        """Evaluate as `evaluate` does, with intervals, the majority baseline, per-label metrics and the top errors.

        Args:
            data: Labeled rows. By default, the run's validation split.
            encoding: The encoding of `data`, if its detection fails.
            metrics: Additional metrics of the `evaluate` library.
            sheet: The worksheet to read, if `data` is a workbook.

        Returns:
            The result, under the key `validation` or `data`.

        Raises:
            UserError: If a row or a metric is invalid, or the validation split has changed since training.
        """
        external_metrics = ExternalMetrics({name: self.recipe.train.metrics.get(name, {}) for name in metrics})
        split = self.read_split(data, encoding, sheet)
        tokenized_split, logits = self.compute_split_logits(split)
        result = EvaluationResult.from_logits(
            self.target, tokenized_split.targets, logits, split.locations, external_metrics
        )
        if data is None and (stored_result := self.read_results().get("validation")):
            result.linear_baseline = stored_result.linear_baseline
            result.linear_baseline_rows = stored_result.linear_baseline_rows
        return {"validation" if data is None else "data": result}

    def read_split(self, data: RowSource | None, encoding: str | None = None, sheet: str | None = None) -> Split:
        """Read the labeled rows `data`, or if it is None the validation split. Raise `UserError` if that fails."""
        if data is not None:
            return Split.from_source(data, self.create_reader(type(self.transform), encoding=encoding, sheet=sheet))
        try:
            return self.read_validation_split(type(self.transform))
        except UserError as error:
            raise UserError(f"{error}\nTo evaluate another file, pass it with --data.") from error

    def compute_split_logits(self, split: Split) -> tuple[TokenizedSplit, Logits]:
        """Return `split` tokenized, and its calibrated logits. Raise `UserError` if a label is unknown."""
        tokenized_split = TokenizedSplit.from_split(split, self.transform, self.target)
        log_warning(tokenized_split.omission_summary)
        return tokenized_split, compute_logits(self._inference_model, tokenized_split.examples, self.device_config)

    @cached_property
    def _inference_model(self) -> TaskModel:
        """A snapshot taken at the first prediction, after which `model` must not change."""
        return optimize_for_inference(self.model, self.device_config)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the inference model, since oneDNN's tensors cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_inference_model"}


def load(
    folder: RunPath,
    *,
    device: str = "auto",
    precision: PredictionPrecision = "auto",
    transform: type[Transform] | None = None,
) -> Run | TextRun:
    """Load a trained run.

    Args:
        folder: A run or checkpoint directory.
        device: `auto`, `cpu`, `cuda` or `mps`.
        precision: `auto`, `fp32`, `bf16`, `fp16`, or for a fine-tuning run `int8`.
        transform: The class of the custom transform, if the run was trained with one.

    Returns:
        A `Run`, or a `TextRun` for a pre-training run.

    Raises:
        UserError: If the run is missing or corrupt, or `device`, `precision` or `transform` is incompatible with it.
    """
    stored_run = open_trained_run(folder)
    if isinstance(folder, Run):
        transform = transform or type(folder.transform)
    return load_stored_run(stored_run, device, precision, transform)


def load_stored_run(
    stored_run: StoredRun, device: str, precision: PredictionPrecision, transform: type[Transform] | None
) -> Run | TextRun:
    """Load the weights of an opened run. The other arguments, the result and the errors are those of `load`."""
    if stored_run.manifest.target is None:
        if precision == "int8":
            raise UserError(f"precision=int8 needs a fine-tuning run, but {stored_run.folder} is a language model.")
        return TextRun.from_stored_run(stored_run, device, precision)
    return Run.from_stored_run(stored_run, device, precision, transform)


def open_trained_run(run_directory: RunPath) -> StoredRun:
    """Read a run's manifest and recipe. Raise `UserError` if they are invalid, or the run is a prompt evaluation."""
    stored_run = StoredRun.open(Path(run_directory))
    if stored_run.manifest.prompted:
        raise UserError(
            f"{run_directory} has the results of a prompt evaluation, and no weights. View them with finetune report."
        )
    return stored_run


def evaluate(folder: RunPath, data: RowSource | None = None) -> dict[str, Metrics]:
    """Load a run and compute its metrics.

    Args:
        folder: A run or checkpoint directory, or a loaded run.
        data: Labeled rows, or text for a pre-training run. By default, the run's validation split.

    Returns:
        The metrics, under the key `validation` or `data`.

    Raises:
        UserError: If the run cannot be loaded, or the data is invalid.
    """
    run = folder if isinstance(folder, Run | TextRun) else load(folder)
    return run.evaluate(data)


def predict(folder: RunPath, rows: PredictionSource) -> list[dict[str, Any]]:
    """Load a fine-tuning run and predict each row.

    Args:
        folder: A run or checkpoint directory, or a loaded run.
        rows: A file, a directory, a binary stream, or rows or texts in memory.

    Returns:
        Each row, in order, with `prediction` and any `probabilities` added.

    Raises:
        UserError: If the run cannot be loaded, or a row is invalid.
    """
    run = folder if isinstance(folder, Run) else Run.from_stored_run(open_trained_run(folder), "auto", "auto")
    return run.predict(rows)
