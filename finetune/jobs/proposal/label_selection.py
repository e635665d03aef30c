"""Select the label column from the columns' names and values."""

import re
from collections.abc import Sequence

from finetune.data.labeled.label_cells import FLAG_VALUES, find_one_hot_index
from finetune.data.readers.collection_literals import parse_collection
from finetune.errors import UserError, format_names
from finetune.jobs.proposal.choice_selection import count_answer_letters, group_numbered_columns
from finetune.jobs.proposal.columns import ColumnProfile, SourceProfile
from finetune.jobs.proposal.options import ProposalOptions, format_flags

# Names that mean the label, and that take precedence over all others.
PRIMARY_LABEL_NAMES = ("label", "labels", "gold label", "gold", "cats", "accept", "answer key", "answerkey")
# Words that suggest a label, alone or as part of a name such as `airline_sentiment`.
LABEL_WORDS = (
    *("label", "labels", "target", "class", "classes", "category", "categories", "intent", "topic", "topics", "tag"),
    *("tags", "sentiment", "polarity", "emotion", "stance", "judgment", "judgement", "verdict", "spam", "duplicate"),
    *("quality", "score", "rating", "stars", "similarity", "answer", "answers", "correct", "completion", "output"),
    *("annotation", "classification"),
)
LABEL_NAMES = (*PRIMARY_LABEL_NAMES, *LABEL_WORDS, "y", "cop")
MIN_FLAG_COLUMNS = 3
MAX_ALTERNATIVES = 12

# Words in the names of label metadata and of model outputs.
_DERIVED_WORDS = re.compile(
    r"confidence|conf|prob|probability|pred|predicted|prediction|suggestion|reason|count|agreement|lead|agent"
)


def select_label_columns(
    profile: SourceProfile, columns: Sequence[ColumnProfile], options: ProposalOptions, has_choices: bool
) -> list[ColumnProfile]:
    """Return the label column, or one flag column for each label.

    Args:
        profile: The source, for error messages.
        columns: The columns that have no other role yet.
        options: Used to ask the user when several columns are about equally likely.
        has_choices: Whether the rows have choices, in which case the label may be free text.

    Raises:
        UserError: If no column can be the label, or several can and `options.prompter` is None.
    """
    varying_columns = [column for column in columns if _has_varying_values(column) and not column.is_metadata]
    eligible_columns = [column for column in varying_columns if has_choices or not _is_unique_text(column)]
    if not has_choices:
        eligible_columns = [column for column in eligible_columns if not _has_tag_per_item(column, columns)]
    groups = [[column] for column in eligible_columns if column.normalized_name in PRIMARY_LABEL_NAMES]
    groups = groups or _find_unnamed_candidates(eligible_columns, columns)
    if has_choices:  # prefer letters and indices to topics and other categories
        groups = [group for group in groups if max(map(len, group[0].value_counts)) <= 2] or groups
    if not groups and len(profile.header) == 1 == len(profile.columns):
        raise UserError(
            f"The data has only the column {format_names(profile.header)}. Add a label column or, "
            "if each line starts with its label and a space, pass --layout prefixed_lines."
        )
    if not groups:
        raise UserError(
            f"Cannot infer which column contains the labels. Specify it with --label. {profile.describe_columns()}"
        )
    groups = _drop_equivalent_groups(groups)[:MAX_ALTERNATIVES]
    descriptions = "; ".join(
        f"'{group[0].name}' has {format_names(group[0].sample_values, 3)}" for group in groups if len(group) == 1
    )
    alternatives = {format_flags("--label", [column.name for column in group]): group for group in groups}
    return options.ask_user(f"Several columns could contain the labels: {descriptions}.", alternatives)


def _find_unnamed_candidates(
    columns: Sequence[ColumnProfile], all_columns: Sequence[ColumnProfile]
) -> list[list[ColumnProfile]]:
    """Return the candidates when no column has a primary name: those with a label word, or else label-like values."""
    high_cardinality_columns = [
        column for column in all_columns if not (column.has_repeated_values or column.is_numeric)
    ]
    longest_column = max(high_cardinality_columns or all_columns, key=lambda column: column.mean_length, default=None)
    numbered_groups = group_numbered_columns(all_columns)
    columns = [column for column in columns if not any(map(_DERIVED_WORDS.fullmatch, column.normalized_name.split()))]
    named_columns = [column for column in columns if has_label_word(column)]
    flag_columns = [column for column in columns if column.is_boolean]
    flag_groups = [flag_columns] if len(flag_columns) >= MIN_FLAG_COLUMNS else []
    if flag_groups:
        named_columns = [
            column for column in named_columns if not column.is_boolean or column.normalized_name in LABEL_NAMES
        ]
    for stem, group in numbered_groups.items():  # `tag1`, `tag2`: a row's labels, or one label from each annotator
        contains_names = all(column in columns and not (column.is_numeric or column.is_boolean) for column in group)
        if stem in LABEL_WORDS and contains_names and all(column.name[-1].isdigit() for column in group):
            return [group, *([column] for column in dict.fromkeys([*group, *named_columns]))]
    if non_empty_columns := [column for column in named_columns if column.is_mostly_non_empty]:
        return [[column] for column in non_empty_columns] + flag_groups

    other_columns = [column for column in columns if column is not longest_column]
    candidates = [column for column in other_columns if _has_label_values(column) or column in named_columns]
    candidates = [column for column in candidates if not column.is_author_or_location] or (
        [] if flag_groups else candidates
    )
    max_choice_count = min(max(map(len, numbered_groups.values()), default=0), len(all_columns) - 2)
    answer_columns = [column for column in candidates if 2 < count_answer_letters(column) <= max_choice_count]
    if len(answer_columns) == 1:  # the other columns are then a question and its choices
        return [answer_columns]
    if flag_groups:
        return flag_groups + [[column] for column in candidates if not column.is_boolean]
    if not candidates and len(other_columns) == 1:
        return [other_columns]
    flag_pair_groups = [flag_columns] if len(flag_columns) == 2 else []
    return [[column] for column in candidates] + flag_pair_groups


def _has_varying_values(column: ColumnProfile) -> bool:
    """Return whether the column has several values, or is a flag that is blank where it is not set."""
    is_sparse_flag = column.is_boolean and "" in column.cells and FLAG_VALUES[column.sample_values[0].casefold()]
    return len(column.value_counts) > 1 or is_sparse_flag


def _has_tag_per_item(column: ColumnProfile, columns: Sequence[ColumnProfile]) -> bool:
    """Return whether the column tags each token or sentence of another column, and so does not label the row."""
    if not column.is_collection or len(set(column.item_counts)) < 2:
        return False
    if all(find_one_hot_index(parse_collection(value)) is not None for value in column.sample_values):
        return False  # it marks the correct one of several choices
    texts = (other for other in columns if other is not column and other.joined_text is not other)
    return any(text.item_counts == column.item_counts for text in texts)


def has_label_word(column: ColumnProfile) -> bool:
    """Return whether the column's name suggests a label."""
    return column.normalized_name in LABEL_NAMES or not set(column.normalized_name.split()).isdisjoint(LABEL_WORDS)


def _has_label_values(column: ColumnProfile) -> bool:
    is_score = column.is_numeric and not all(value.removeprefix("-").isdigit() for value in column.sample_values)
    return len(column.value_counts) > 1 and column.is_mostly_non_empty and (column.has_repeated_values or is_score)


def _is_unique_text(column: ColumnProfile) -> bool:
    has_long_values = column.mean_length > 30 or column.value_counts.total() > 50
    return column.is_free_text and len(column.value_counts) > 0.8 * column.value_counts.total() and has_long_values


def _drop_equivalent_groups(groups: Sequence[list[ColumnProfile]]) -> list[list[ColumnProfile]]:
    """Deduplicate columns that map one-to-one, such as a class id and its name: keep the first that is not numeric."""
    distinct_groups: list[list[ColumnProfile]] = []
    for group in sorted(groups, key=lambda group: group[0].is_numeric):
        if len(group) > 1 or not any(
            len(other) == 1 and _are_equivalent(group[0], other[0]) for other in distinct_groups
        ):
            distinct_groups.append(group)
    return [group for group in groups if group in distinct_groups]


def _are_equivalent(column: ColumnProfile, other_column: ColumnProfile) -> bool:
    pair_count = len(set(zip(column.cells, other_column.cells, strict=True)))
    return column.has_repeated_values and pair_count == len(set(column.cells)) == len(set(other_column.cells))
