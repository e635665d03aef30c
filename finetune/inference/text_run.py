"""A loaded pre-training run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from finetune.architecture.precisions import Precision
from finetune.backends.device import DeviceConfig
from finetune.backends.distributed import DistributedContext
from finetune.data.corpus.documents import is_plain_text, materialize_rows
from finetune.data.corpus.examples import Corpus
from finetune.data.readers.sources import RowSource
from finetune.errors import UserError, format_names
from finetune.inference.model_loading import load_language_model
from finetune.inference.perplexity import evaluate_perplexity
from finetune.jobs.model_spec import ModelSpec
from finetune.jobs.pretraining import build_corpus_from_records, read_corpora, read_corpus
from finetune.metrics.builtin import Metrics
from finetune.metrics.evaluation import EvaluationResult
from finetune.model.heads import LanguageModel
from finetune.recipe.schema import LANGUAGE_MODELING
from finetune.runs.folder import StoredRun
from finetune.transforms import TASKS


@dataclass(repr=False)
class TextRun(StoredRun):
    """A pre-trained language model, which `finetune.load` returns for a pre-training run."""

    model: LanguageModel
    device_config: DeviceConfig

    @classmethod
    def from_stored_run(cls, stored_run: StoredRun, device: str, precision: Precision) -> Self:
        """Load the model of `stored_run`. The other arguments and the errors are those of `finetune.load`."""
        device_config = DeviceConfig.from_options(device, stored_run.resolve_precision(precision))
        model = load_language_model(stored_run, device_config)
        return cls(
            stored_run.folder,
            stored_run.recipe,
            stored_run.manifest,
            model,
            device_config,
            checkpoint=stored_run.checkpoint,
        )

    def __repr__(self) -> str:
        return f"<TextRun {self.weights_directory}: a language model from {self.recipe.model}>"

    def evaluate(self, data: RowSource | None = None, encoding: str | None = None) -> dict[str, Metrics]:
        """Compute the perplexity and the loss.

        Args:
            data: The text to evaluate. By default, the run's validation split.
            encoding: The encoding of `data`, if its detection fails.

        Returns:
            The metrics, under the key `validation` or `data`.

        Raises:
            UserError: If `data` cannot be read, or the validation split has changed since training.
        """
        return {split_name: result.metrics for split_name, result in self.assess(data, encoding).items()}

    def assess(
        self,
        data: RowSource | None = None,
        encoding: str | None = None,
        metrics: Sequence[str] = (),
        sheet: str | None = None,
    ) -> dict[str, EvaluationResult]:
        """Evaluate as `evaluate` does, and return the full result.

        Args:
            data: The text to evaluate. By default, the run's validation split.
            encoding: The encoding of `data`, if its detection fails.
            metrics: Must be empty. It is accepted for compatibility with `Run.assess`.
            sheet: The worksheet to read, if `data` is a workbook.

        Returns:
            The result, under the key `validation` or `data`.

        Raises:
            UserError: If `metrics` is not empty, `data` cannot be read, or the validation split has changed.
        """
        if metrics:
            raise UserError(
                f"metrics must be empty for a language model, got {format_names(metrics)}. "
                "It is evaluated by perplexity and loss only."
            )
        model_spec = ModelSpec(str(self.folder))
        if data is None:
            split_name, corpus = "validation", self._read_validation_corpus(model_spec)
        else:
            split_name, corpus = "data", self._read_corpus(data, model_spec, encoding, sheet)
        token_budget = self.device_config.compute_token_budget(self.model.decoder, lm_loss=True)
        result = evaluate_perplexity(self.model, corpus, self.device_config, DistributedContext(), token_budget)
        return {split_name: result}

    def _read_corpus(self, source: RowSource, model_spec: ModelSpec, encoding: str | None, sheet: str | None) -> Corpus:
        source = materialize_rows(source)
        data_config = self.recipe.data.model_copy(update={"encoding": encoding, "sheet": sheet})
        if self.recipe.task == LANGUAGE_MODELING or is_plain_text(source, data_config):
            return read_corpus(source, data_config, model_spec)
        reader = self.create_reader(TASKS[self.recipe.task], encoding=encoding, sheet=sheet)
        records = reader.iter_records(reader.read_table(source, labeled=False), labeled=False)
        return build_corpus_from_records(records, data_config, model_spec)

    def _read_validation_corpus(self, model_spec: ModelSpec) -> Corpus:
        data_config = self.recipe.data
        if data_config.validation and self.recipe.task == LANGUAGE_MODELING:
            corpus = read_corpus(data_config.validation, data_config, model_spec)
        else:
            corpus = read_corpora(self.recipe, model_spec)["validation"]
        if corpus.compute_fingerprint() != self.manifest.validation_sha256:
            raise UserError(
                f"{data_config.validation or data_config.train} has changed since training: the validation text no "
                "longer matches validation_sha256 in run.json. Restore the file, or pass --data."
            )
        return corpus
