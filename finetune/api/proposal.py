"""Proposes a recipe for a user's labeled data."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

from finetune.console import log_warning
from finetune.data.readers.files import list_data_files
from finetune.errors import UserError, format_names
from finetune.jobs.labeled_splits import read_labeled_splits
from finetune.jobs.language_check import warn_about_fragmentation
from finetune.jobs.model_spec import ModelSpec
from finetune.jobs.proposal.columns import SourceProfile
from finetune.jobs.proposal.entries import build_entries
from finetune.jobs.proposal.header import profile_with_header
from finetune.jobs.proposal.label_selection import has_label_word
from finetune.jobs.proposal.options import ProposalOptions
from finetune.jobs.proposal.rendering import format_yaml
from finetune.jobs.proposal.roles import RoleAssignment, infer_roles
from finetune.jobs.proposal.siblings import find_training_source
from finetune.recipe import DataConfig, load_recipe
from finetune.transforms import TASKS

LAYOUTS = get_args(DataConfig.model_fields["layout"].annotation)


class Proposal(NamedTuple):
    """A written recipe, and a description of the columns that it reads and omits, with a sample row."""

    path: Path
    summary: str


def init(
    file: str | Path,
    out: str | Path | None = None,
    *,
    task: str | None = None,
    label: str | Sequence[str] | None = None,
    text: Sequence[str] = (),
    choice: Sequence[str] = (),
    header: bool | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    layout: str | None = None,
    model: str | None = None,
) -> Path:
    """Write a recipe for a file or directory of labeled text, inferring the arguments that are unset.

    Args:
        file: The training data.
        out: The recipe to create. By default it has the data's name and is in the working directory.
        task: One of classification, entailment, similarity and multiple_choice.
        label: The label column, or one flag column for each label. Columns are names, paths or numbers from 1.
        text: The text columns, in the order of the task's roles.
        choice: The columns of the choices, for multiple choice.
        header: Whether the first line is a header.
        encoding: The file's encoding.
        sheet: The workbook's sheet.
        layout: The value of `data.layout`.
        model: The model to fine-tune.

    Returns:
        The path of the recipe.

    Raises:
        UserError: If `out` exists, or the data is unreadable or ambiguous. The message then lists the alternatives.
    """
    options = ProposalOptions(
        task=task,
        label_columns=_to_list(label),
        text_columns=_to_list(text),
        choice_columns=_to_list(choice),
        has_header=header,
        encoding=encoding,
        sheet=sheet,
        layout=layout,
        model=model,
    )
    return propose_recipe(Path(file), Path(out) if out else None, options).path


@contextmanager
def _deduplicate_warnings() -> Iterator[None]:
    """Log each message once, although a proposal reads its files several times."""
    messages = set()

    def is_new_message(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in messages
        messages.add(record.getMessage())
        return is_new

    logger = logging.getLogger("finetune")
    logger.addFilter(is_new_message)
    try:
        yield
    finally:
        logger.removeFilter(is_new_message)


@_deduplicate_warnings()
def propose_recipe(data_path: Path, recipe_path: Path | None, options: ProposalOptions) -> Proposal:
    """Write a recipe as `init` does, and return its path and summary. `options.prompter` resolves ambiguity."""
    default_name = Path(data_path.resolve().name.removesuffix(".gz")).stem
    recipe_path = recipe_path or Path(f"{default_name}.yaml")
    if recipe_path.exists():
        raise UserError(f"{recipe_path} already exists, and is never overwritten. Choose another name with --out.")
    if options.task is not None and options.task not in TASKS:
        raise UserError(f"There is no task '{options.task}'. Choose from {format_names(TASKS)}.")
    if options.layout is not None and options.layout not in LAYOUTS:
        raise UserError(f"There is no layout '{options.layout}'. Choose from {format_names(LAYOUTS)}.")
    if options.layout != "class_directories":
        data_path = find_training_source(data_path)
    data_path = data_path.absolute()
    profile = profile_with_header(data_path, options)
    if _may_be_labeled_by_directory(data_path, profile, options):
        question = f"The names of the subdirectories of {data_path} could be the labels of their tables."
        layout = options.ask_user(question, {f"--layout {name}": name for name in ("class_directories", "table")})
        options = replace(options, layout=layout)
        profile = profile_with_header(data_path, options)
    roles = infer_roles(profile, options)
    entries = build_entries(data_path, profile, roles, options)
    recipe_path.parent.mkdir(parents=True, exist_ok=True)
    with recipe_path.open("x", encoding="utf-8") as recipe_file:
        recipe_file.write(format_yaml(entries, recipe_path.parent))
    if unused_texts := roles.list_unused_text_names(profile):
        log_warning(
            f"The recipe does not read the text in {format_names(unused_texts)}. To use it, add it to data.columns."
        )
    _check_recipe(recipe_path, should_check_model=options.model is not None)
    return Proposal(recipe_path, _summarize_columns(profile, roles))


def _may_be_labeled_by_directory(data_path: Path, profile: SourceProfile, options: ProposalOptions) -> bool:
    """Return whether the data is tables in several subdirectories, and no column is named like a label."""
    if options.layout or options.label_columns or not data_path.is_dir() or any(map(has_label_word, profile.columns)):
        return False
    return len({path.parent for path in list_data_files(data_path)} - {data_path}) > 1


def _to_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _check_recipe(recipe_path: Path, should_check_model: bool) -> None:
    """Warn about errors that training would raise. The model's files are fetched only with `should_check_model`."""
    try:
        recipe = load_recipe(recipe_path)
        splits = read_labeled_splits(recipe.data, TASKS[recipe.task]).splits
        records = splits["train"].records
        if should_check_model:
            warn_about_fragmentation(records, ModelSpec.from_recipe(recipe).tokenizer, recipe.model)
    except UserError as error:
        for line in f"Before training, fix this in {recipe_path} or in the data:\n{error}".splitlines():
            log_warning(line)


def _summarize_columns(profile: SourceProfile, roles: RoleAssignment) -> str:
    row_index = next(index for index, cell in enumerate(roles.columns["label"][0].cells) if cell)
    lines = [f"{profile.row_count:,} rows. Columns, with a sample row:"]
    for role, columns in roles.columns.items():
        lines += [f"  {role}: {column.name!r} = {format_names([column.cells[row_index]])}" for column in columns]
    if unused_columns := roles.list_unused_columns(profile):
        lines.append(f"  not read: {format_names(column.name for column in unused_columns)}")
    return "\n".join(lines)
