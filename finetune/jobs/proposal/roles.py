"""Infer the task, the role of each column and a row filter from a source's profile."""

from dataclasses import dataclass, replace

from finetune.data.labeled.records import REJECTED_VALUES, REVIEW_COLUMN
from finetune.data.readers.split_names import SPLIT_WORDS
from finetune.errors import UserError
from finetune.jobs.proposal.choice_selection import CORRECT_ANSWER_NAMES, find_named_choices, infer_choices_from_answers
from finetune.jobs.proposal.columns import ColumnProfile, SourceProfile
from finetune.jobs.proposal.label_selection import PRIMARY_LABEL_NAMES, select_label_columns
from finetune.jobs.proposal.options import ProposalOptions
from finetune.jobs.proposal.text_selection import assign_question_roles, assign_text_roles, list_text_candidates

# A column's normalized name → the values with which a labeling tool marks a row as not to be used.
_DISCARDED_VALUES = {"was cancelled": ("true",), "assignment status": ("rejected",), "status": ("discarded",)}


@dataclass(frozen=True)
class RoleAssignment:
    """A recipe's settings for reading one source."""

    task: str
    columns: dict[str, list[ColumnProfile]]  # role → its columns, including the label
    row_filter: dict[str, list[str]]

    @property
    def input_columns(self) -> list[ColumnProfile]:
        """The columns of every role but the label."""
        return [column for role, columns in self.columns.items() if role != "label" for column in columns]

    def list_unused_columns(self, profile: SourceProfile) -> list[ColumnProfile]:
        """Return the columns of `profile` that the recipe does not read."""
        used_names = {column.name for columns in self.columns.values() for column in columns} | self.row_filter.keys()
        return [column for column in profile.columns if used_names.isdisjoint([column.name, column.joined_text.name])]

    def list_unused_text_names(self, profile: SourceProfile) -> list[str]:
        """Return the names of the free-text columns of `profile` that the recipe does not read."""
        texts = (column.joined_text for column in self.list_unused_columns(profile))
        return [column.name for column in texts if column.is_free_text]


def infer_roles(profile: SourceProfile, options: ProposalOptions) -> RoleAssignment:
    """Assign the columns that `options` names, and infer the others.

    Raises:
        UserError: If a role has no column, or the data is ambiguous and `options.prompter` is None.
    """
    texts = [profile.get_column(name) for name in options.text_columns]
    labels = [profile.get_column(name) for name in options.label_columns]
    choices = [profile.get_column(name) for name in options.choice_columns]
    if choices:
        options = replace(options, task=options.task or "multiple_choice")
    may_have_choices = options.task in (None, "multiple_choice")
    columns = [column for column in profile.columns if column not in (*texts, *choices)]
    if may_have_choices and not choices:
        choices = find_named_choices(columns)
        has_question = texts or any(column not in choices for column in list_text_candidates(columns))
        choices = choices if has_question else []

    review_column = _find_review_column(profile)
    if not labels:
        has_labels = any(
            column.normalized_name in PRIMARY_LABEL_NAMES and len(column.value_counts) > 1 for column in columns
        )
        if review_column and not has_labels:
            labels = [review_column]  # one label, accepted or rejected in each row
        else:
            answer_columns = [column for column in choices if column.normalized_name in CORRECT_ANSWER_NAMES]
            candidates = [column for column in columns if column not in choices]
            labels = answer_columns or select_label_columns(profile, candidates, options, has_choices=bool(choices))
    row_filter = _build_row_filter([column for column in columns if column not in labels])
    if review_column:
        row_filter[review_column.name] = ["accept", "reject"] if review_column in labels else ["accept"]

    inputs = [column for column in columns if column not in labels and column is not review_column]
    if may_have_choices and not choices and len(labels) == 1:
        candidates = [column for column in profile.columns if column in inputs or column in texts[:1]]
        choices = infer_choices_from_answers(candidates, labels[0], options)
    texts = texts or list_text_candidates([column for column in inputs if column not in choices])
    if choices and may_have_choices:
        if question_roles := assign_question_roles(texts, are_explicit=bool(options.text_columns)):
            return RoleAssignment("multiple_choice", question_roles | {"choices": choices, "label": labels}, row_filter)
    elif options.task == "multiple_choice":
        raise UserError(
            f"Cannot infer which columns contain the choices. Specify each with --choice. {profile.describe_columns()}"
        )
    elif text_roles := assign_text_roles(texts, labels[0], options):
        return RoleAssignment(text_roles.task, text_roles.columns | {"label": labels}, row_filter)
    task = options.task or "the task"
    raise UserError(
        f"Cannot infer which columns contain the texts for {task}. Pass each as --text. {profile.describe_columns()}"
    )


def _find_review_column(profile: SourceProfile) -> ColumnProfile | None:
    """Return the column in which Prodigy records whether the annotator accepted each row."""
    for column in profile.columns:
        if column.name == REVIEW_COLUMN and column.value_counts.keys() <= {"accept", *REJECTED_VALUES}:
            return column
    return None


def _build_row_filter(columns: list[ColumnProfile]) -> dict[str, list[str]]:
    """Return a filter that skips the rows which a column marks as discarded, or as belonging to the test split."""
    row_filter = {}
    for column in columns:
        excluded_values = (
            SPLIT_WORDS["test"] if column.is_split_column else _DISCARDED_VALUES.get(column.normalized_name, ())
        )
        if any(value.casefold() in excluded_values for value in column.value_counts):
            row_filter[column.name] = sorted(
                value for value in set(column.cells) if value.casefold() not in excluded_values
            )
    return row_filter
