"""Choose the recipe entries for a profiled source."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from finetune.console import log_warning
from finetune.data.labeled.label_cells import (
    POSSIBLE_MISSING_VALUES,
    LabelColumn,
    MultipleLabelsError,
    detect_separators,
)
from finetune.data.labeled.records import RecordReader
from finetune.data.labeled.splits import Split
from finetune.errors import UserError, format_names
from finetune.jobs.language_check import (
    MAX_TOKENS_PER_CHARACTER,
    MULTILINGUAL_MODEL,
    compute_tokens_per_character,
    sample_non_english_texts,
)
from finetune.jobs.proposal.columns import ColumnProfile, SourceProfile
from finetune.jobs.proposal.options import ProposalOptions
from finetune.jobs.proposal.rendering import RecipeEntry, build_mapping
from finetune.jobs.proposal.roles import RoleAssignment
from finetune.jobs.proposal.siblings import list_sibling_candidates
from finetune.recipe import DataConfig, load_recipe
from finetune.transforms import TASKS, Tokenizer

DEFAULT_MODEL = "openai-community/gpt2"
SMALL_MODEL = "distilbert/distilgpt2"
SMALL_MODEL_MIN_CHARACTERS = 50_000_000
LONG_TEXT_CHARACTERS = 4000  # about GPT-2's context length
TARGET_STEP_COUNT = 800
MAX_EPOCHS = 10
MULTI_LABEL_ENTRY = RecipeEntry("data.target", "multi_label", "a row may have several labels")


def build_entries(
    path: Path, profile: SourceProfile, roles: RoleAssignment, options: ProposalOptions
) -> list[RecipeEntry]:
    """Return all entries of the recipe for the source at `path`, in order."""
    model_entry = _select_model(profile, roles, options)
    first_entries = [
        model_entry,
        RecipeEntry("task", roles.task, f"one of {', '.join(TASKS)}"),
        RecipeEntry("data.train", path.absolute()),
    ]
    data_entries = [
        *_build_reader_entries(profile, roles, options),
        *_build_column_entries(profile, roles),
        *_build_target_entries(roles),
    ]
    if any(map(_has_long_texts, roles.input_columns)):
        comment = "long texts are split into windows; head truncates them, and is faster"
        data_entries.append(RecipeEntry("data.truncation", "windows", comment))
    split_entries = _build_split_entries(path, [*first_entries, *data_entries], roles)
    uses_lora = model_entry.value == MULTILINGUAL_MODEL
    training_entries = list(_build_training_entries(profile.row_count, roles.task, uses_lora))
    if MULTI_LABEL_ENTRY in data_entries:
        training_entries.append(RecipeEntry("train.tune_thresholds", True, "for each label's F1; false uses 0.5"))
    return [*first_entries, *split_entries, *data_entries, *training_entries]


def _select_model(profile: SourceProfile, roles: RoleAssignment, options: ProposalOptions) -> RecipeEntry:
    if options.model:
        model_path = Path(options.model).expanduser()
        return RecipeEntry("model", str(model_path.absolute()) if model_path.exists() else options.model)
    if _is_fragmented_by_default_model(roles):
        return RecipeEntry(
            "model", MULTILINGUAL_MODEL, f"multilingual; the tokenizer of {DEFAULT_MODEL} lacks this language"
        )
    character_count = profile.row_count * sum(column.mean_length for column in roles.input_columns)
    if character_count >= SMALL_MODEL_MIN_CHARACTERS:
        return RecipeEntry("model", SMALL_MODEL, "pre-trained on English")
    return RecipeEntry("model", DEFAULT_MODEL, f"pre-trained on English; {SMALL_MODEL} trains twice as fast")


def _is_fragmented_by_default_model(roles: RoleAssignment) -> bool:
    """The tokenizer is fetched only if the text may not be English."""
    texts = sample_non_english_texts(column.cells for column in roles.input_columns)
    if not texts:
        return False
    try:
        tokenizer = Tokenizer.from_pretrained(DEFAULT_MODEL)
    except UserError as error:
        log_warning(f"Could not check whether {DEFAULT_MODEL} covers the language of this text: {error}")
        return False
    return compute_tokens_per_character(texts, tokenizer) > MAX_TOKENS_PER_CHARACTER


def _is_headerless_table(profile: SourceProfile) -> bool:
    return profile.layout == "table" and not profile.has_header_row


def _get_recipe_names(profile: SourceProfile, roles: RoleAssignment) -> dict[str, str]:
    """Return column name → its name in the recipe. Without a header, a role's only column is named after the role."""
    names = {column.name: column.name.strip() for columns in roles.columns.values() for column in columns}
    if _is_headerless_table(profile):
        single_columns = {role: columns[0] for role, columns in roles.columns.items() if len(columns) == 1}
        names |= {column.name: role for role, column in single_columns.items() if not column.is_path}
    return names


def _build_reader_entries(
    profile: SourceProfile, roles: RoleAssignment, options: ProposalOptions
) -> Iterator[RecipeEntry]:
    layout = options.layout or (profile.layout if profile.layout != "table" else None)
    values = {"encoding": options.encoding, "sheet": options.sheet, "layout": layout, **profile.data_keys}
    yield from (RecipeEntry(f"data.{key}", value) for key, value in values.items() if value)
    if _is_headerless_table(profile):
        names = _get_recipe_names(profile, roles)
        header = [names.get(name, name) for name in profile.header]
        yield RecipeEntry("data.header", header, "the file has none, so its columns are named here")
    if roles.row_filter:
        yield RecipeEntry("data.filter", roles.row_filter, "other rows are skipped")


def _build_column_entries(profile: SourceProfile, roles: RoleAssignment) -> Iterator[RecipeEntry]:
    recipe_names = _get_recipe_names(profile, roles)
    unused_texts = roles.list_unused_text_names(profile)
    for index, (role, columns) in enumerate(roles.columns.items()):
        comment = ""
        if role == "label" and len(columns) == 1 and columns[0].has_repeated_values:
            comment = f"such as {format_names(columns[0].sample_values[:3])}"
        elif index == 0 and unused_texts:
            comment = f"not read: {format_names(unused_texts, 5)} (a list here joins columns)"
        names = [recipe_names[column.name] for column in columns]
        yield RecipeEntry(f"data.columns.{role}", names if len(names) > 1 else names[0], comment)


def _build_target_entries(roles: RoleAssignment) -> Iterator[RecipeEntry]:
    if roles.task == "multiple_choice":
        return
    label, *other_flags = roles.columns["label"]
    label_column = LabelColumn(DataConfig())
    try:
        for value in label.value_counts:
            label_column.add_cell(value, label.name)
        labels = set(label_column.parse().labels_by_cell.values()) - {""}
    except MultipleLabelsError:
        yield MULTI_LABEL_ENTRY
        return
    except UserError:
        return  # reported with its location when the finished recipe is checked
    # Numbers with one comma may be decimals, so training requires an explicit data.target.
    if other_flags or (detect_separators(labels) and not label.is_numeric):
        yield MULTI_LABEL_ENTRY
    elif label.is_numeric and all(re.fullmatch(r"-?\d+", value) for value in labels):
        if roles.task == "similarity" and len(labels) > 3:
            yield RecipeEntry("data.target", "score", "the labels are integers; or class, if they are categorical")
        else:
            yield RecipeEntry("data.target", "class", "the labels are integers; or score, if they are quantities")


def _has_long_texts(column: ColumnProfile) -> bool:
    return sum(len(value) > LONG_TEXT_CHARACTERS for value in column.sample_values) > len(column.sample_values) / 20


def _build_split_entries(train_path: Path, entries: Sequence[RecipeEntry], roles: RoleAssignment) -> list[RecipeEntry]:
    training_labels = roles.columns["label"][0].value_counts
    missing_label_values = [value for value in POSSIBLE_MISSING_VALUES if value not in training_labels]
    data = load_recipe(build_mapping([*entries, RecipeEntry("data.no_label", missing_label_values)])).data
    reader = RecordReader(data, TASKS[roles.task])
    split_entries = [RecipeEntry("data.holdout", 0.1, "the fraction of rows held out to select the best epoch")]
    if validation_path := _find_labeled_sibling(train_path, "validation", reader):
        split_entries = [RecipeEntry("data.validation", validation_path, "selects the best epoch")]
    if test_path := _find_labeled_sibling(train_path, "test", reader):
        split_entries.append(RecipeEntry("data.test", test_path, "scored once, at the end"))
    return split_entries


def _find_labeled_sibling(train_path: Path, split: str, reader: RecordReader) -> Path | None:
    for path in list_sibling_candidates(train_path, split):
        try:
            Split.from_source(path, reader)
        except UserError as error:
            log_warning(f"{path.name} is omitted from the recipe: {str(error).splitlines()[0]}")
        else:
            return path
    return None


def _build_training_entries(row_count: int, task: str, uses_lora: bool) -> Iterator[RecipeEntry]:
    if uses_lora:
        yield RecipeEntry("lora", {}, "trains adapters; without this line, all weights train, in much more memory")
    batch_size = 32 if row_count > 2000 else 16
    min_epochs = 2 if row_count < 100_000 else 1
    epochs = min(MAX_EPOCHS, max(math.ceil(TARGET_STEP_COUNT * batch_size / row_count), min_epochs))
    yield RecipeEntry("train.epochs", epochs, "the best checkpoint is saved")
    if epochs > 3:
        yield RecipeEntry("train.patience", 3, "stop after this many epochs without improvement")
    yield RecipeEntry("train.batch_size", batch_size)
    if task == "classification" and not uses_lora:  # LoRA has its own default
        yield RecipeEntry("train.lr", 1e-4)
    yield RecipeEntry("train.lm_weight", 0, "the paper's 0.5 trains about 50% longer, and helped mainly on large sets")
