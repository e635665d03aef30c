"""Match a recipe's roles to the columns of a table."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

from finetune.console import log_warning
from finetune.data.labeled.text_columns import find_only_text_column
from finetune.data.readers.column_paths import ColumnPath, resolve_column
from finetune.data.readers.table import Table, normalize_column_name
from finetune.errors import ErrorCollector, UserError, format_names, format_suggestion
from finetune.recipe import DataConfig
from finetune.transforms import Transform

TEXT_COLUMN_SAMPLE_ROWS = 100

_MISSING_HEADER_HINT = "If that is a row, name the columns in data.header."


class ColumnMapping:
    """The column names accepted for each role. The arguments and errors are those of `RecordReader`."""

    def __init__(self, data: DataConfig, task: type[Transform], roles_resolved: bool, allow_aliases: bool) -> None:
        self._data = data
        self._task = task
        self._allow_aliases = allow_aliases
        all_roles = [*task.roles, "label"]
        errors = ErrorCollector()
        for role in data.columns:
            if role not in all_roles:
                suggestion = format_suggestion(role, all_roles)
                errors.add(f"data.columns.{role}: unknown role.{suggestion} The roles are {format_names(all_roles)}.")
        errors.raise_if_any()
        omitted_roles = set(task.optional_roles) - data.columns.keys() if roles_resolved else set()
        self.input_roles = [role for role in task.roles if role not in omitted_roles]
        # Role → groups of column names, in order of preference.
        self._candidates = {role: [data.columns.get(role, [role])] for role in all_roles}
        if allow_aliases:
            self._add_aliases()

    def list_names(self, role: str) -> list[str]:
        """Return every name accepted for `role`, starting with those in `data.columns`."""
        return list(chain.from_iterable(self._candidates[role]))

    def get_expected_columns(self, labeled: bool) -> frozenset[str]:
        """Return the normalized names that identify a file's header, including the first column of each path."""
        names = [name for role in self._list_roles(labeled) for name in self.list_names(role)]
        names += [path.column for path in map(ColumnPath.parse, names) if path]
        return frozenset(map(normalize_column_name, names))

    def resolve_columns(self, table: Table, labeled: bool) -> dict[str, list[str]]:
        """Return role → its column names or paths in `table`.

        Raises:
            UserError: If a required column is missing, or the label is also an input.
        """
        errors = ErrorCollector()
        columns = {}
        optional_roles = self._task.optional_roles
        for role in self._list_roles(labeled):
            if names := self._match_role(role, table):
                columns[role] = names
            elif role in self._data.columns or role not in optional_roles:
                missing_name = next(name for name in self._candidates[role][0] if not has_column(table, name))
                suggestion = format_suggestion(missing_name, map(str, table.header))
                errors.add(f"{table.source_name} has no column '{missing_name}' (data.columns.{role}).{suggestion}")
        if optional_roles and not errors.messages and columns.keys().isdisjoint(optional_roles):
            errors.add(f"{table.source_name} needs a column for one of the roles {format_names(optional_roles)}.")
        if errors.messages:
            header = format_names(table.header)
            # A trained run's recipe is fixed, so only the file can change.
            hint = "Rename a column, or add a header." if self._allow_aliases else _MISSING_HEADER_HINT
            errors.add(f"Its columns are {header}. {hint}")
        errors.raise_if_any()
        _validate_label_is_not_input(columns)
        return columns

    def accept_only_text_column(self, table: Table) -> Table:
        """If `table` has none of the names for `text`, accept its only text column. Return the unconsumed table."""
        text_names = self.list_names("text")
        if any(has_column(table, name) for name in text_names):
            return table
        first_rows = list(islice(table.rows, TEXT_COLUMN_SAMPLE_ROWS))
        label_names = set(map(normalize_column_name, self.list_names("label")))
        header = [name for name in table.header if normalize_column_name(name) not in label_names]
        if name := find_only_text_column(header, [row for _, row in first_rows]):
            log_warning(f"{table.source_name} has no column '{text_names[0]}'. Reading its only text column, '{name}'.")
            self._candidates["text"].append([name])
        return replace(table, rows=chain(first_rows, table.rows))

    def _add_aliases(self) -> None:
        original_columns = self._data.makers.columns if self._data.makers else {}
        for role, groups in self._candidates.items():
            if role in original_columns:
                groups.append(original_columns[role])
            # If the role joins a column of its own name to others, that column alone would hide a misspelled one.
            recipe_names = set(map(normalize_column_name, groups[0]))
            if normalize_column_name(role) not in recipe_names:
                groups.append([role])

    def _list_roles(self, labeled: bool) -> list[str]:
        return [*self.input_roles, "label"] if labeled else self.input_roles

    def _match_role(self, role: str, table: Table) -> list[str] | None:
        for names in self._candidates[role]:
            matches = [resolve_column(name, table.header, table.source_name) for name in names]
            if None not in matches:
                return [match if isinstance(match, str) else name for name, match in zip(names, matches, strict=True)]
        return None


def has_column(table: Table, name: str) -> bool:
    """Return whether `name` is a column of `table`, or a path into one."""
    return resolve_column(name, table.header, table.source_name) is not None


def resolve_paths(names: Sequence[str], table: Table) -> dict[str, ColumnPath]:
    """Return the parsed path for each of `names` that is not itself a column of `table`."""
    columns = {name: resolve_column(name, table.header, table.source_name) for name in names}
    return {name: column for name, column in columns.items() if isinstance(column, ColumnPath)}


def _validate_label_is_not_input(columns: dict[str, list[str]]) -> None:
    label_names = columns.get("label", [])
    for role, names in columns.items():
        # The label may be one of several choice columns, as in SciQ, where it is the correct answer's text.
        may_include_label = role == "label" or (role == "choices" and len(names) > 1)
        if not may_include_label and not set(names).isdisjoint(label_names):
            raise UserError(f"data.columns: {format_names(label_names)} is both the label and an input.")
