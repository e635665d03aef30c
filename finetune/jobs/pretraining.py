"""Prepares a pre-training job: validates the recipe, and tokenizes its text to disk without loading weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from finetune.data.corpus.documents import iter_document_chunks, materialize_rows
from finetune.data.corpus.examples import Corpus
from finetune.data.corpus.token_store import TokenStore
from finetune.data.labeled.records import Record, RecordReader
from finetune.data.labeled.splits import normalize_texts
from finetune.data.readers.sources import RowSource
from finetune.errors import ErrorCollector, UserError
from finetune.jobs.base import TrainingJob, resolve_max_length, resolve_model_spec
from finetune.jobs.labeled_splits import read_labeled_splits
from finetune.jobs.model_spec import ModelSpec
from finetune.recipe import (
    DataConfig,
    HubSplit,
    InMemorySource,
    Overrides,
    Recipe,
    RecipeLike,
    TrainConfig,
    read_recipe,
)
from finetune.recipe.schema import LANGUAGE_MODELING, SPLITS
from finetune.runs.folder import Manifest
from finetune.transforms import TASKS, Transform

PRESET_LR_TIMES_WIDTH = 0.2  # gives about GPT-1's learning rate at GPT-1's width and tokens per step
MAX_PRESET_LR = 3e-3
MAX_DEFAULT_EVAL_INTERVAL = 1000  # steps


@dataclass(frozen=True)
class PretrainingJob(TrainingJob):
    """A job that trains a language model on unlabeled text."""

    kind = "pretraining"

    splits: dict[str, Corpus]

    @property
    def train_examples(self) -> Corpus:
        return self.splits["train"]

    @property
    def max_tree_size(self) -> int:
        return int(self.train_examples.lengths.max())

    @property
    def has_lm_loss(self) -> bool:
        return True

    def build_manifest(self) -> Manifest:
        fingerprints = {name: corpus.compute_fingerprint() for name, corpus in self.splits.items()}
        manifest = self._build_unfinished_manifest(None, fingerprints)
        manifest.validation_sha256 = fingerprints["validation"]
        return manifest


def prepare_pretraining_job(
    recipe: RecipeLike, overrides: Overrides = (), data_dir: str | Path | None = None
) -> PretrainingJob:
    """Load a recipe, and tokenize its text. A recipe with a labeled task supplies the texts of its rows.

    Args:
        recipe: A path, a built-in recipe's name, a dict or a `Recipe`. It is not modified.
        overrides: `key=value` changes to the recipe.
        data_dir: The directory of the dataset's original files.

    Returns:
        The job. Its recipe is a copy with every default that depends on the model or the data resolved.

    Raises:
        UserError: If the recipe, the model or the data is invalid.
    """
    errors = ErrorCollector()
    recipe = read_recipe(recipe, overrides, data_dir, errors, LANGUAGE_MODELING)
    with errors.collect():
        model_spec = resolve_model_spec(recipe, errors)
        max_length = resolve_max_length(recipe.data.max_length or _get_default_max_length(model_spec), model_spec)
    if recipe.train.freeze == "all":
        errors.add("train.freeze=all leaves no trainable parameters for pre-training.")
    if recipe.data.train is None:
        errors.add("data.train: this key is required.")
    if recipe.task == LANGUAGE_MODELING and recipe.train.metric not in (None, "perplexity"):
        errors.add(f"train.metric: pre-training is scored by 'perplexity', not '{recipe.train.metric}'.")
    errors.raise_if_any()

    corpora, data = _read_corpora(recipe.task, recipe.data.replace(max_length=max_length), model_spec)
    train_config = _resolve_defaults(recipe.train, model_spec, len(corpora["train"]))
    resolved_recipe = recipe.replace(revision=model_spec.revision, data=data, train=train_config)
    return PretrainingJob(resolved_recipe, model_spec, corpora)


def _get_default_max_length(model_spec: ModelSpec) -> int:
    """Return the recipe's `architecture.context` if it sets one, or else the default of the model's family."""
    return model_spec.overrides.get("context") or model_spec.family.get_pretraining_length(model_spec.config)


def _resolve_defaults(train_config: TrainConfig, model_spec: ModelSpec, example_count: int) -> TrainConfig:
    """Return a copy of `train_config` with pre-training's defaults for the keys that the recipe does not set."""
    defaults: dict[str, object] = {"epochs": 1, "schedule": "cosine"}
    if model_spec.preset:
        defaults["lr"] = min(PRESET_LR_TIMES_WIDTH / model_spec.config.width, MAX_PRESET_LR)
    if math.ceil(example_count / train_config.batch_size) > MAX_DEFAULT_EVAL_INTERVAL:
        defaults["eval_every"] = MAX_DEFAULT_EVAL_INTERVAL
    changes = {key: value for key, value in defaults.items() if key not in train_config.model_fields_set}
    if train_config.dropout is None:
        changes["dropout"] = 0.0 if model_spec.preset else model_spec.dropout
    return train_config.replace(metric="perplexity", **changes)


def read_corpora(recipe: Recipe, model_spec: ModelSpec) -> dict[str, Corpus]:
    """Tokenize the splits of `recipe` with the tokenizer of `model_spec`.

    Returns:
        Split name → corpus. There is always a validation corpus, and no evaluation document is in the training corpus.

    Raises:
        UserError: If a source is invalid, or no training text remains.
    """
    corpora, _ = _read_corpora(recipe.task, recipe.data, model_spec)
    return corpora


def _read_corpora(task_name: str, data: DataConfig, model_spec: ModelSpec) -> tuple[dict[str, Corpus], DataConfig]:
    """Return the corpora, and the resolved copy of `data`."""
    if task_name != LANGUAGE_MODELING:
        return _read_task_corpora(TASKS[task_name], data, model_spec)
    corpora = {name: read_corpus(source, data, model_spec) for name in SPLITS if (source := getattr(data, name))}
    for name in [name for name in corpora if name != "train"]:
        corpora["train"] = corpora["train"].exclude_documents(corpora[name])
        if not corpora["train"]:
            raise UserError(f"data.{name} is the training text. Remove it, or set it to another source.")
    if "validation" not in corpora:
        corpora["train"], corpora["validation"] = corpora["train"].split_train_validation(data.holdout, data.seed)
    return {name: corpora[name] for name in SPLITS if name in corpora}, data


def _read_task_corpora(
    task: type[Transform], data: DataConfig, model_spec: ModelSpec
) -> tuple[dict[str, Corpus], DataConfig]:
    """Validate on fine-tuning's validation rows, and train on all other training rows, including unlabeled ones."""
    source = materialize_rows(data.train)
    splits, _, data = read_labeled_splits(data, task, ("train", "validation"))
    validation_records = splits["validation"].records
    validation_texts = set(map(normalize_texts, validation_records))
    reader = RecordReader(data, task, roles_resolved=True)
    records = reader.iter_records(reader.read_table(source, labeled=False), labeled=False)
    train_records = (record for record in records if normalize_texts(record) not in validation_texts)
    corpora = {
        "train": build_corpus_from_records(train_records, data, model_spec),
        "validation": build_corpus_from_records(validation_records, data, model_spec),
    }
    return corpora, data


def read_corpus(source: RowSource, data: DataConfig, model_spec: ModelSpec) -> Corpus:
    """Tokenize one source, or load its tokens from the cache.

    Args:
        source: The documents.
        data: The read options and the maximum sequence length.
        model_spec: Supplies the tokenizer and the tokens around each document.

    Returns:
        The documents, split into sequences.

    Raises:
        UserError: If the source cannot be read.
    """
    source_name = str(source) if isinstance(source, str | Path | HubSplit | InMemorySource) else "the input"
    iter_chunks = partial(iter_document_chunks, materialize_rows(source), data)
    store = TokenStore.load_or_build(iter_chunks, source_name, model_spec.tokenizer, model_spec.bos_eos_ids)
    return Corpus.from_token_store(store, data.max_length or model_spec.tokenizer.context)


def build_corpus_from_records(records: Iterable[Record], data: DataConfig, model_spec: ModelSpec) -> Corpus:
    """Return a corpus with a document per record and a line per text. Choices are omitted, since most are wrong."""
    rows = []
    for record in records:
        texts = [text for text in record.inputs.values() if text and isinstance(text, str)]
        rows.append({"text": "\n".join(texts)})
    return read_corpus(rows, DataConfig(max_length=data.max_length), model_spec)
