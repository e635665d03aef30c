"""The label cell parser, shared by every file format.

Some notations can be distinguished only across a column: `[0, 1]` is a multi-hot vector or two labels, and `a#b` is one
label or two. `LabelColumn` therefore collects the distinct cells first, and parses them together.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase, digits
from typing import Literal, NamedTuple

from finetune.data.labeled import cells
from finetune.data.readers.collection_literals import is_bracketed, parse_collection, parse_unquoted_list
from finetune.data.readers.json_reader import JsonNumber
from finetune.data.readers.table import Row, UnreadableCell
from finetune.errors import UserError, format_names
from finetune.recipe import DataConfig

MAX_CLASSES = 10_000
DEFAULT_SEPARATORS = ",;|"
OTHER_SEPARATORS = ("\n", "/", "+", "&", " ")  # more often part of a label than a separator
POSSIBLE_MISSING_VALUES = ("-", "-1")  # the missing-label values of SNLI and the Hub
FLAG_VALUES = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "y", "x"], True),
    **dict.fromkeys(["0", "0.0", "false", "f", "no", "n", ""], False),
}
SPREADSHEET_ERRORS = frozenset(
    ["#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#DIV/0!", "#SPILL!", "#CALC!"]
)

_BINARY_LITERALS = frozenset(["0", "1", "0.0", "1.0", "true", "false", "True", "False"])
_UNBRACKETED_VECTOR = re.compile(r"[01]([ ,;|]+[01])+")
_BIT_STRING = re.compile(r"[01]{3,}")
_INNER_HASH = re.compile(r"(?<=\S)#(?=[^\s#])")  # not the sign in "C#" or "#1"
_ANGLE_BRACKET_TAGS = re.compile(r"(<[^<>]+>)+")  # as Stack Exchange exports them
_R_VECTOR = re.compile(r'c\((".*")\)')
_PROBABILITY = re.compile(r"0\.\d+|1\.0|[01]|\d(\.\d+)?e-\d+")
_NUMBER_LIKE = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class LabelNotation:
    """The resolved values of `data.label_format` and `data.label_separators`."""

    format: Literal["names", "multi_hot", "verbatim"] = "names"
    separators: str | None = None


class ParsedLabels(NamedTuple):
    """The result of `LabelColumn.parse`."""

    labels_by_cell: dict[str, str]  # in the format of `Record.label`
    notation: LabelNotation


class MultipleLabelsError(UserError):
    """A cell does not contain exactly one label, and `data.target` is not `multi_label`."""


class LabelColumn:
    """Collects the label cells of one source, and then parses them.

    Args:
        data: The recipe's data section.
        is_multiple_choice: Whether the labels are answers, whose text is never split.
        is_resolved: Whether `data` was resolved on the training split.
    """

    def __init__(self, data: DataConfig, is_multiple_choice: bool = False, is_resolved: bool = False) -> None:
        self._data = data
        self._is_multi_label = data.target == "multi_label"
        self._is_multiple_choice = is_multiple_choice
        self._missing_values = set(data.no_label or ())
        # Runs of format versions 1 and 2 have no label_format. Their fingerprints depend on the legacy parsing.
        self._is_legacy = is_resolved and data.label_format == "auto"
        self._format = data.label_format
        self._separators = data.label_separators
        if self._is_legacy:
            self._format = "names" if self._is_multi_label else "verbatim"
            self._separators = self._separators or DEFAULT_SEPARATORS
        self._column_name = "label"
        self._locations: dict[str, str] = {}  # each distinct cell → its first location
        self._float_reprs: dict[str, str] = {}  # the literal of a JSON number → its float's repr
        self._class_count = 0

    def read_cell(self, row: Row, columns: Sequence[str], location: str) -> str:
        """Return the row's label cell as a string, with a collection serialized as JSON.

        Raises:
            UserError: If a value cannot be a label, or there are more than `MAX_CLASSES` classes.
        """
        if len(columns) > 1:
            return self.add_cell(self._merge_columns(row, columns, location), location)
        self._column_name = columns[0]
        value = row.get(columns[0])
        if type(value) is str and value in self._locations:
            return value
        return self.add_cell(self._serialize_value(value, columns[0], location), location)

    def add_cell(self, cell: str, location: str) -> str:
        """Register `cell` for `parse`, and return it."""
        if cell not in self._locations:
            self._locations[cell] = location
            may_be_class = self._data.target in ("auto", "class") and not self._is_multiple_choice
            if may_be_class and cell and not (is_bracketed(cell) or _NUMBER_LIKE.fullmatch(cell)):
                self._class_count += 1  # checked here so that a column of ids fails before the whole file is read
                validate_class_count(self._class_count, location)
        return cell

    def parse(self) -> ParsedLabels:
        """Parse the collected cells.

        Raises:
            UserError: If a cell is malformed or ambiguous. The message names the recipe key that resolves it.
        """
        labels_by_cell = dict.fromkeys(self._locations, "")
        non_missing_cells = [cell for cell in self._locations if cell and cell not in self._missing_values]
        notation = LabelNotation("names" if self._format == "auto" else self._format)
        parsed_lists: dict[str, list[str]] = {}
        if self._format != "verbatim" and not self._is_multiple_choice:
            notation, parsed_lists = self._parse_lists(non_missing_cells)
        replacements = {} if self._are_numbers_class_names(non_missing_cells) else self._float_reprs
        for cell in non_missing_cells:
            labels = parsed_lists[cell] if cell in parsed_lists else [replacements.get(cell, cell)]
            labels_by_cell[cell] = self._format_labels(labels, cell)
        return ParsedLabels(labels_by_cell, notation)

    def _serialize_value(self, value: object, column: str, location: str) -> str:
        if isinstance(value, JsonNumber) and not value.is_integer():
            self._float_reprs[value.literal] = repr(float(value))
            return value.literal
        if isinstance(value, UnreadableCell) and value in self._missing_values:
            return ""
        collection = None if isinstance(value, str | int | float) else parse_collection(value)
        if collection is None:
            return cells.parse_text(value, column, location)
        if self._is_multiple_choice or self._format == "verbatim":
            if isinstance(collection, list) and len(collection) < 2:
                return cells.parse_text(collection[0], column, location) if collection else ""
            if self._is_multiple_choice:
                index = find_one_hot_index(collection)
                if index is None or index >= len(ascii_uppercase):
                    raise UserError(f"{location}: '{column}' must contain one answer, not a {type(value).__name__}.")
                return ascii_uppercase[index]
        return json.dumps(collection, ensure_ascii=False, default=str)

    def _merge_columns(self, row: Row, columns: Sequence[str], location: str) -> str:
        """Return the names of the columns whose flag is set, or the labels in columns such as `tag1` and `tag2`.

        For a single label, return the values joined with spaces.
        """
        values = {name: cells.parse_text(row.get(name), name, location) for name in columns}
        self._format = "names" if self._is_multi_label else "verbatim"
        if not any(values.values()):
            return ""
        if not self._is_multi_label:
            return " ".join(values.values())
        labels = list(filter(None, values.values()))
        has_flags = any(label.casefold() in FLAG_VALUES for label in labels)
        if not has_flags and len({name.rstrip(digits) for name in columns}) == 1:
            return json.dumps(labels, ensure_ascii=False)
        for name, value in values.items():
            if value.casefold() not in FLAG_VALUES:
                raise UserError(f"{location}: '{name}' must contain 1 or 0, not {format_names([value])}.")
        return json.dumps([name for name, value in values.items() if FLAG_VALUES[value.casefold()]], ensure_ascii=False)

    def _are_numbers_class_names(self, non_missing_cells: Sequence[str]) -> bool:
        """Return whether JSON numbers are class names, so that 1.10 differs from 1.1."""
        if self._is_legacy or self._is_multiple_choice or self._data.target == "score":
            return False
        has_words = not all(map(_NUMBER_LIKE.fullmatch, set(non_missing_cells) - set(POSSIBLE_MISSING_VALUES)))
        return self._data.target != "auto" or bool(self._data.label_names) or has_words

    def _parse_lists(self, non_missing_cells: Sequence[str]) -> tuple[LabelNotation, dict[str, list[str]]]:
        """Return the column's notation, and the labels of each cell that is not a single plain label."""
        label_cells = [cell for cell in non_missing_cells if cell not in POSSIBLE_MISSING_VALUES]
        if self._is_unbracketed_vector_column(label_cells):
            parsed_lists = {cell: re.findall("[01]", cell) for cell in label_cells}
        else:
            are_all_bracketed = all(map(is_bracketed, label_cells))
            parsed_cells = ((cell, self._parse_cell(cell, are_all_bracketed)) for cell in label_cells)
            parsed_lists = {cell: items for cell, items in parsed_cells if items is not None}
        plain_cells = [cell for cell in non_missing_cells if cell not in parsed_lists]
        if self._is_multi_hot(parsed_lists, plain_cells):
            return LabelNotation("multi_hot"), self._decode_vectors(parsed_lists, plain_cells)
        if self._format == "auto":
            self._reject_probability_vectors(parsed_lists)
        if not self._is_multi_label:
            return LabelNotation(), parsed_lists
        separators = self._separators or self._infer_separators(plain_cells)
        parsed_lists |= {cell: split_labels(cell, separators) for cell in plain_cells}
        return LabelNotation("names", separators), parsed_lists

    def _parse_cell(self, cell: str, are_all_bracketed: bool) -> list[str] | None:
        r_vector = None if self._is_legacy else _R_VECTOR.fullmatch(cell)
        if cell[0] not in "[({" and not r_vector:
            return None
        location = self._locations[cell]
        collection = parse_collection(f"[{r_vector[1]}]" if r_vector else cell)
        if isinstance(collection, Mapping):
            collection = self._parse_object(collection, location)
        if collection is not None:
            if any(isinstance(item, list | tuple) for item in collection):
                raise UserError(
                    f"{location}: '{self._column_name}' contains nested lists, such as spans, but labels are per "
                    f"text. Set data.columns.label to a path to one value, such as '{self._column_name}[0][-1]'."
                )
            return [cells.parse_text(item, self._column_name, location) for item in collection]
        # Among plain classes, "[deleted]" is a name. "(none)" is one in any column.
        may_be_list = are_all_bracketed or self._is_multi_label
        is_name = cell[0] == "(" and "," not in cell
        items = parse_unquoted_list(cell) if may_be_list and not is_name else None
        if items is None and self._is_multi_label and cell[0] == "[":
            raise UserError(f'{location}: {format_names([cell])} is not a complete list, such as ["a", "b"].')
        return items

    def _parse_object(self, content: Mapping[object, object], location: str) -> list[object]:
        """Return the keys whose flag is set, or the list under a single key, as in Label Studio's `choices`."""
        values = list(content.values())
        if len(values) == 1 and isinstance(values[0], list):
            return values[0]
        flags = {}
        for name, value in content.items():
            flag = "" if value is None else str(value).casefold()
            if flag not in FLAG_VALUES:
                path = cells.suggest_path(self._column_name, {name: value})
                raise UserError(
                    f"{location}: '{self._column_name}' is an object, "
                    f"and its value {format_names([value])} is not 1 or 0. "
                    f"Set data.columns.label to a path into it, such as '{path}'."
                )
            flags[name] = FLAG_VALUES[flag]
        return [name for name, is_set in flags.items() if is_set]

    def _is_unbracketed_vector_column(self, non_missing_cells: Sequence[str]) -> bool:
        if self._is_bit_string_column(non_missing_cells):
            return True
        if self._is_legacy or not all(map(_UNBRACKETED_VECTOR.fullmatch, non_missing_cells)):
            return False
        min_length = 2 if self._is_multi_label or self._format == "multi_hot" else 3  # "0,1" may be a decimal number
        return all(len(re.findall("[01]", cell)) >= min_length for cell in non_missing_cells)

    def _is_bit_string_column(self, non_missing_cells: Sequence[str]) -> bool:
        """Return whether cells such as `0110` are multi-hot vectors. Raise `UserError` if they may be class codes."""
        if self._is_legacy or not all(map(_BIT_STRING.fullmatch, non_missing_cells)):
            return False
        if self._format != "auto":
            return self._format == "multi_hot"
        cells_with_several_bits = [cell for cell in non_missing_cells if cell.count("1") > 1]
        has_equal_lengths = len(set(map(len, non_missing_cells))) == 1
        if has_equal_lengths and cells_with_several_bits and self._data.target == "auto":
            cell = cells_with_several_bits[0]
            raise UserError(
                f"{self._locations[cell]}: {format_names([cell])} could be a class or a multi-hot vector. Set "
                "data.target=class to make each distinct cell a class, or data.target=multi_label."
            )
        return has_equal_lengths and self._is_multi_label

    def _is_multi_hot(self, parsed_lists: Mapping[str, list[str]], plain_cells: Sequence[str]) -> bool:
        if self._format == "multi_hot":
            return True
        vectors = [items for items in parsed_lists.values() if items]
        if self._is_legacy or not vectors or not all(_BINARY_LITERALS.issuperset(items) for items in vectors):
            return False
        lengths = set(map(len, vectors))
        if self._format == "auto":  # length-2 lists are vectors unless the column also has plain labels
            return max(lengths) > 2 or (lengths == {2} and not plain_cells)
        if min(lengths) > 2:
            raise UserError(
                f"{self._locations[next(iter(parsed_lists))]}: the labels are multi-hot vectors, but "
                "data.label_format is names. Write the labels' names, or train with data.label_format=multi_hot."
            )
        return False

    def _reject_probability_vectors(self, parsed_lists: Mapping[str, list[str]]) -> None:
        """Raise `UserError` if the lists contain soft labels, each of whose numbers would otherwise become a label."""
        vectors = {
            cell: items
            for cell, items in parsed_lists.items()
            if len(items) > 1 and not _BINARY_LITERALS.issuperset(items)
        }
        if vectors and all(_PROBABILITY.fullmatch(item) for items in vectors.values() for item in items):
            cell = next(iter(vectors))
            raise UserError(
                f"{self._locations[cell]}: {format_names([cell])} looks like a vector of probabilities. To predict "
                f"one of them as a score, set data.columns.label to a path such as '{self._column_name}[0]'. "
                "If the numbers are label names, set data.label_format=names and data.target=multi_label."
            )

    def _decode_vectors(
        self, parsed_lists: Mapping[str, list[str]], plain_cells: Sequence[str]
    ) -> dict[str, list[str]]:
        """Return the indices of each vector's set positions. A plain cell already names a label."""
        vectors = {cell: items for cell, items in parsed_lists.items() if items}
        first_length = len(next(iter(vectors.values()), ()))
        for cell, items in vectors.items():
            if len(items) != first_length or not _BINARY_LITERALS.issuperset(items):
                raise UserError(
                    f"{self._locations[cell]}: "
                    f"{format_names([cell])} is not a multi-hot vector of {first_length} zeros and "
                    "ones. Correct it or, if the lists contain label names, set data.label_format=names."
                )
        indices: dict[str, list[str]] = {cell: [] for cell in parsed_lists} | {cell: [cell] for cell in plain_cells}
        for cell, items in vectors.items():
            indices[cell] = [str(index) for index, item in enumerate(items) if FLAG_VALUES[item.casefold()]]
        return indices

    def _infer_separators(self, plain_cells: Sequence[str]) -> str:
        """Return the separators that join labels. `#` may instead be part of one, as in FOOD#PRICE."""
        has_default_separator = any(separator in cell for cell in plain_cells for separator in DEFAULT_SEPARATORS)
        hash_cells = [cell for cell in plain_cells if _INNER_HASH.search(cell)]
        if not hash_cells:
            other_separators = None if has_default_separator else _find_other_separators(plain_cells)
            return other_separators or DEFAULT_SEPARATORS
        if _has_joined_labels(plain_cells, "#"):
            has_default_joins = _has_joined_labels(plain_cells, DEFAULT_SEPARATORS)
            return f"{DEFAULT_SEPARATORS}#" if has_default_joins else "#"
        if has_default_separator:
            return DEFAULT_SEPARATORS
        raise UserError(
            f"{self._locations[hash_cells[0]]}: {format_names(hash_cells[:1])} could be one label or several. "
            "Set data.label_separators to '#' to split it, or to ',' to read it as one label."
        )

    def _format_labels(self, labels: Sequence[str], cell: str) -> str:
        """Return the labels of `cell` in the form of `Record.label`."""
        location = self._locations[cell]
        names = sorted(set(labels) - {""})
        if len(names) == 1 and names[0] in self._missing_values:
            return ""
        if not self._is_legacy and (errors := SPREADSHEET_ERRORS.intersection(names)):
            raise UserError(
                f"{location}: '{self._column_name}' contains the spreadsheet error '{min(errors)}'. "
                f"Correct it, or skip such rows with data.no_label=['{min(errors)}']."
            )
        if self._is_multi_label:
            return json.dumps(names, ensure_ascii=False)
        if len(names) == 1:
            return names[0]
        is_empty_collection = not cell[1:-1].strip()  # labeling tools write [] for a row that has no annotation
        if not names and (is_empty_collection or self._data.target == "class"):
            return ""
        raise MultipleLabelsError(
            f"{location}: {format_names([cell])} contains {len(names)} labels, not one value. "
            "Set data.target=multi_label, "
            "or data.label_format=verbatim to make each distinct cell a class."
        )


def split_labels(cell: str, separators: str) -> list[str]:
    """Split `cell` at each character of `separators`."""
    patterns = (_INNER_HASH.pattern if separator == "#" else re.escape(separator) for separator in separators)
    return [label.strip() for label in re.split("|".join(patterns), cell)]


def find_one_hot_index(collection: object) -> int | None:
    """Return the index of the only set flag in a list of flags, or None if `collection` is not such a list."""
    if not isinstance(collection, list) or not _BINARY_LITERALS.issuperset(map(str, collection)):
        return None
    indices = [index for index, item in enumerate(collection) if FLAG_VALUES[str(item).casefold()]]
    return indices[0] if len(indices) == 1 else None


def detect_separators(labels: Collection[str]) -> str | None:
    """Return the characters that probably join several labels in some of `labels`, or None if each is one label."""
    common_separators = f"{DEFAULT_SEPARATORS}#"
    return common_separators if _has_joined_labels(labels, common_separators) else _find_other_separators(labels)


def _find_other_separators(labels: Collection[str]) -> str | None:
    """Return `<>` for `<a><b>`, or the first of `OTHER_SEPARATORS` that joins other labels in several cells."""
    if all(map(_ANGLE_BRACKET_TAGS.fullmatch, labels)) and any("><" in label for label in labels):
        return "<>"
    names = {label for label in labels if not _NUMBER_LIKE.fullmatch(label)}
    for separator in OTHER_SEPARATORS:
        joined_labels = [split_labels(label, separator) for label in names if separator in label]
        if 2 * sum(map(names.issuperset, joined_labels)) > max(len(joined_labels), 2):
            return separator
    return None


def _has_joined_labels(labels: Collection[str], separators: str) -> bool:
    """Return whether the labels that contain one of `separators` mostly join parts that are labels themselves.

    A part is a label if it also occurs alone or, unless it is a number, both first and later in a cell.
    """
    joined_labels = [parts for label in labels if len(parts := split_labels(label, separators)) > 1]
    first_parts = {parts[0] for parts in joined_labels}
    reordered_parts = {part for parts in joined_labels for part in parts[1:] if part in first_parts}
    known_parts = set(labels) | {part for part in reordered_parts if not part.isdigit()}
    if 2 * sum(known_parts.issuperset(parts) for parts in joined_labels) > len(joined_labels):
        return True
    # In sorted cells, the first and last names never change position.
    all_parts = [part for parts in joined_labels for part in parts]
    return len(reordered_parts) > 1 and 2 * sum(part in known_parts for part in all_parts) > len(all_parts)


def validate_class_count(class_count: int, location: str) -> None:
    """Raise `UserError` at `location` if `class_count` exceeds `MAX_CLASSES`."""
    if class_count > MAX_CLASSES:
        raise UserError(
            f"{location}: too many distinct labels (the limit is {MAX_CLASSES:,}). Check data.columns.label."
        )
