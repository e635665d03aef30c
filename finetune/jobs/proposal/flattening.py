"""List the column paths that lead to the values nested in a table's rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from finetune.data.labeled.label_cells import FLAG_VALUES
from finetune.data.readers.column_paths import ColumnPath, append_key, parse_embedded_collection
from finetune.data.readers.table import Row, collect_keys, normalize_column_name

MAX_DEPTH = 8
MAX_KEY_COUNT = 50  # an object with more distinct keys is treated as a map, not a struct
MAX_SELECTOR_VALUES = 10
CHOICE_LIST_NAMES = ("choices", "options", "endings", "candidates", "alternatives", "answer choices")
ANNOTATION_LIST_NAMES = ("annotations", "completions", "responses")  # one item for each annotator
ASSISTANT_ROLES = ("assistant", "gpt", "model")
USER_ROLES = ("user", "human")

_SELECTOR_FIELDS = ("role", "from", "from_name")  # chat turns, ShareGPT turns and Label Studio controls


def list_leaf_paths(column: str, rows: Sequence[Row]) -> list[str]:
    """Return the paths to the scalars and lists of scalars in `column`, or the column itself if it is flat."""
    if "." in column or "[" in column or "]" in column:
        return [column]
    return list(_iter_leaf_paths(column, column, [row.get(column) for row in rows], rows, depth=0))


def get_values(name: str, rows: Sequence[Row], header: Sequence[str]) -> list[Any]:
    """Return each row's value for a column name or a path."""
    path = None if name in header else ColumnPath.parse(name)
    return [path.get_value(row) if path else row.get(name) for row in rows]


def _iter_leaf_paths(path: str, key: str, values: Sequence[Any], rows: Sequence[Row], depth: int) -> Iterator[str]:
    children = _list_children(path, key, values) if depth < MAX_DEPTH else []
    if not children:
        yield path
    for child_path, child_key in children:
        yield from _iter_leaf_paths(child_path, child_key, get_values(child_path, rows, ()), rows, depth + 1)


def _list_children(path: str, key: str, values: Sequence[Any]) -> list[tuple[str, str]]:
    """Return the (path, key) pairs one level below `path`, or an empty list if `path` is a leaf."""
    values = [parse_embedded_collection(value) for value in values if value is not None and value != ""]
    if normalize_column_name(key) in CHOICE_LIST_NAMES or not values:
        return []
    if all(isinstance(value, Mapping) for value in values):
        are_flags = all(str(item).casefold() in FLAG_VALUES for value in values for item in value.values())
        return [] if are_flags else _list_keys(path, values)
    if not all(isinstance(value, list) for value in values):
        return []
    items = [item for value in values for item in value]
    if not items or not all(isinstance(item, Mapping) for item in items):
        return []
    if key in ANNOTATION_LIST_NAMES and max(map(len, values)) > 1:
        return [(f"{path}[0]", ""), (f"{path}[-1]", "")]
    if key in ASSISTANT_ROLES and max(map(len, values)) > 1:  # only the last reply is the label
        return [(f"{path}[-1]", "")]
    for field in _SELECTOR_FIELDS:
        selectors = list(dict.fromkeys(str(item.get(field)) for item in items))
        if 1 < len(selectors) <= MAX_SELECTOR_VALUES:
            return [(f"{path}[{field}={value}]", value) for value in selectors if not re.search(r"[\[\]]", value)]
    return _list_keys(path, items)


def _list_keys(path: str, objects: Sequence[Mapping[Any, Any]]) -> list[tuple[str, str]]:
    keys = [key for key in collect_keys(objects) if isinstance(key, str)]
    return [(append_key(path, key), key) for key in keys] if len(keys) <= MAX_KEY_COUNT else []
