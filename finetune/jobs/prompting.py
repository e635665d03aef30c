"""Prepares a prompting job: validates the recipe, reads its rows and samples its shots without loading weights."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from finetune.console import log_warning
from finetune.data.corpus.documents import iter_document_chunks
from finetune.data.labeled.records import Record
from finetune.data.labeled.splits import Split
from finetune.data.labeled.targets import SingleLabelTarget, parse_number
from finetune.errors import ErrorCollector, UserError
from finetune.jobs.base import resolve_max_length
from finetune.jobs.fewshot import exclude_evaluation_rows, sample_balanced_rows
from finetune.jobs.labeled_splits import read_labeled_splits
from finetune.jobs.model_spec import ModelSpec
from finetune.jobs.prompt_methods import AnswerRankingMethod, FluencyThresholdMethod, LastWordMethod, PromptMethod
from finetune.jobs.prompt_templates import PromptTemplate, resolve_prompt_config
from finetune.metrics.builtin import resolve_metric
from finetune.recipe import (
    DataConfig,
    DataSource,
    InMemorySource,
    Overrides,
    PromptConfig,
    Recipe,
    RecipeLike,
    read_recipe,
)
from finetune.recipe.schema import LANGUAGE_MODELING, SPLITS
from finetune.transforms import TASKS
from finetune.transforms.requests import RequestEncoder

FEWSHOT_SEPARATOR = "\n\n"  # after the instruction, and after each shot
EVALUATION_SPLITS = ("validation", "test")


@dataclass(frozen=True)
class PromptingJob:
    """A resolved recipe with its prompt and its evaluation splits."""

    recipe: Recipe
    model_spec: ModelSpec
    target: SingleLabelTarget | None  # None for last-word prediction
    method: PromptMethod
    shots: list[Record]
    encoder: RequestEncoder
    splits: dict[str, Split]


def prepare_prompting_job(
    recipe: RecipeLike, overrides: Overrides = (), data_dir: str | Path | None = None
) -> PromptingJob:
    """Load a recipe, read its evaluation rows, and build its prompt.

    Args:
        recipe: A path, a built-in recipe's name, a dict or a `Recipe`. It is not modified.
        overrides: `key=value` changes to the recipe.
        data_dir: The directory of the dataset's original files.

    Returns:
        The job. Its recipe is a copy with every default that depends on the model or the data resolved.

    Raises:
        UserError: If the recipe, the model or the data is invalid, or the prompt exceeds the maximum length.
    """
    errors = ErrorCollector()
    recipe = read_recipe(recipe, overrides, data_dir, errors)
    with errors.collect():
        model_spec = ModelSpec.from_recipe(recipe)
        model_spec.reject_preset()
        max_length = resolve_max_length(recipe.data.max_length, model_spec)
    with errors.collect():
        splits, target, data = _read_splits(recipe)
        train_records = splits.pop("train", Split([])).records
        fewshot_pool = []
        if recipe.prompt.shots or recipe.prompt.fluent is not None:
            evaluation_records = chain.from_iterable(split.records for split in splits.values())
            fewshot_pool = exclude_evaluation_rows(train_records, evaluation_records, recipe.prompt.seed)
        roles = list(next(iter(splits.values())).records[0].inputs)
        method, prompt_config = _build_method(recipe, target, fewshot_pool, roles)
    errors.raise_if_any()

    shots = _sample_shots(prompt_config, target, fewshot_pool)
    prefix_texts = [prompt_config.instruction, *map(method.format_demonstration, shots)]
    fewshot_prefix = "".join(text + FEWSHOT_SEPARATOR for text in prefix_texts if text)
    encoder = RequestEncoder(
        model_spec.tokenizer, fewshot_prefix, model_spec.prompt_prefix_ids, model_spec.bos_eos_ids[0], max_length
    )
    prefix_length = len(encoder.get_shared_prefix_ids(method.template_prefix))
    if prefix_length >= max_length:
        raise UserError(
            f"The prompt and its {len(shots)} shots take {prefix_length:,} tokens, and data.max_length is "
            f"{max_length:,}. Use fewer shots."
        )
    resolved_recipe = recipe.replace(
        revision=model_spec.revision, data=data.replace(max_length=max_length), prompt=prompt_config
    )
    return PromptingJob(resolved_recipe, model_spec, target, method, shots, encoder, splits)


def _read_splits(recipe: Recipe) -> tuple[dict[str, Split], SingleLabelTarget | None, DataConfig]:
    """Return the splits, their target and the resolved data section."""
    data = recipe.data
    split_names = [name for name in EVALUATION_SPLITS if getattr(data, name)]
    needs_train_rows = bool(recipe.prompt.shots or recipe.prompt.fluent)
    if recipe.task == LANGUAGE_MODELING:
        if not split_names:
            raise UserError("Set data.validation or data.test to the texts to score.")
        if needs_train_rows and data.train is not None:
            split_names.insert(0, "train")
        return {name: _read_documents(getattr(data, name), data) for name in split_names}, None, data

    # Zero-shot multiple choice skips a training split that is missing or would have to be downloaded.
    task = TASKS[recipe.task]
    is_train_local = isinstance(data.train, InMemorySource) or (isinstance(data.train, Path) and data.train.exists())
    needs_train_labels = data.train is not None and not (task.scores_choices and data.validation)
    reads_train = needs_train_rows or needs_train_labels or is_train_local or not split_names
    splits, target, data = read_labeled_splits(data, task, SPLITS if reads_train else split_names)
    return {name: splits[name] for name in SPLITS if name in splits}, target.require_single_label(), data


def _read_documents(source: DataSource, data: DataConfig) -> Split:
    records: list[Record] = []
    chunk_texts = []
    for chunk in iter_document_chunks(source, data):
        chunk_texts.append(chunk.text)
        if chunk.is_last:
            records.append(Record({"text": "".join(chunk_texts)}, "", f"{source}, text {len(records) + 1}"))
            chunk_texts.clear()
    if not records:
        raise UserError(f"{source} contains no text.")
    return Split(records)


def _build_method(
    recipe: Recipe, target: SingleLabelTarget | None, train_records: list[Record], roles: list[str]
) -> tuple[PromptMethod, PromptConfig]:
    """Return the scoring method, and the resolved prompt section."""
    prompt_config = recipe.prompt
    if target is None:
        if prompt_config.template or prompt_config.words or prompt_config.blank or prompt_config.fluent:
            raise UserError(f"{LANGUAGE_MODELING} scores a text's last word, with no template, words, blank or fluent.")
        return LastWordMethod(), prompt_config
    if prompt_config.fluent is not None:
        binary_target = target.as_binary_classification()
        if binary_target is None or not train_records:
            raise UserError("prompt.fluent needs a task with two classes, and training rows to fit its threshold on.")
        fluent_index = binary_target.get_label_index(prompt_config.fluent, "prompt.fluent")
        metric = resolve_metric(recipe.train.metric, target)
        return FluencyThresholdMethod(binary_target, fluent_index, metric, train_records), prompt_config
    prompt_config = resolve_prompt_config(prompt_config, target, roles)
    template = PromptTemplate.from_config(prompt_config, roles)
    if template.words and not prompt_config.shots and all(parse_number(word) is not None for word in template.words):
        log_warning("The labels are numbers, which are not meaningful in a prompt. Map each to a word in prompt.words.")
    return AnswerRankingMethod(template, target, prompt_config.length == "tokens"), prompt_config


def _sample_shots(
    prompt_config: PromptConfig, target: SingleLabelTarget | None, fewshot_pool: list[Record]
) -> list[Record]:
    if prompt_config.shots > len(fewshot_pool):
        raise UserError(
            f"prompt.shots: cannot sample {prompt_config.shots} shots from {len(fewshot_pool)} training rows "
            "(excluding duplicates and evaluation texts)."
        )
    labels = target.get_fewshot_strata(fewshot_pool) if target else range(len(fewshot_pool))
    return sample_balanced_rows(fewshot_pool, labels, prompt_config.shots, prompt_config.seed)
