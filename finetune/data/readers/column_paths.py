"""Column names that are paths into nested values, such as `question.stem` or `messages[role=user].content`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from finetune.data.readers.collection_literals import parse_collection
from finetune.data.readers.table import find_column

_PLAIN_KEY = re.compile(r"[^.\[\]]+")
_STEP = re.compile(
    r"""\.(?P<key>[^.\[\]]+)
      | \[(?P<quoted_key>"(?:[^"\\]|\\["\\])*")\]
      | \[(?P<index>-?\d+)\]
      | \[(?P<field>[^=\[\]]+)=(?P<value>[^\[\]]*)\]
      | \[\*\]""",
    re.VERBOSE,
)


class PathMatches(list[Any]):
    """The values that a path selected from the items of a list."""


class _Selector(NamedTuple):
    """Selects the items whose `field` equals `value`, or all items if `field` is None."""

    field: str | None
    value: str | None


@dataclass(frozen=True)
class ColumnPath:
    """A top-level column, and the steps from its value to a nested one."""

    column: str
    steps: tuple[str | int | _Selector, ...]

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Return the path that `name` denotes, or None if it is not a path with at least one step."""
        column = _PLAIN_KEY.match(name)
        if not column:
            return None
        steps: list[str | int | _Selector] = []
        offset = column.end()
        while match := _STEP.match(name, offset):
            if match["index"]:
                steps.append(int(match["index"]))
            elif match["quoted_key"]:
                steps.append(json.loads(match["quoted_key"], strict=False))
            else:
                steps.append(match["key"] or _Selector(match["field"], match["value"]))
            offset = match.end()
        return cls(column[0], tuple(steps)) if steps and offset == len(name) else None

    def get_value(self, row: Mapping[str, Any]) -> Any:
        """Return the nested value, `PathMatches` if the path maps over a list, or None if the row has no such value."""
        value = row.get(self.column)
        for step in self.steps:
            value = _apply_step(parse_embedded_collection(value), step)
        return None if isinstance(value, PathMatches) and not value else value


def resolve_column(name: str, header: Sequence[str], source_name: str) -> str | ColumnPath | None:
    """Return the column of `header` that `name` matches, or else the path that it denotes into one, or else None."""
    if (column := find_column(name, header, source_name)) is not None:
        return column
    path = ColumnPath.parse(name)
    if path and (column := find_column(path.column, header, source_name)) is not None:
        return replace(path, column=column)
    return None


def append_key(path: str, key: str) -> str:
    """Return the path to `key` in the object at `path`."""
    if _PLAIN_KEY.fullmatch(key):
        return f"{path}.{key}"
    escaped_key = key.replace("\\", "\\\\").replace('"', '\\"')
    return f'{path}["{escaped_key}"]'


def parse_embedded_collection(value: Any) -> Any:
    """Return the object or array that a string contains as a JSON or Python literal, or else `value`."""
    if not (isinstance(value, str) and value.startswith(("{", "["))):
        return value
    collection = parse_collection(value)
    return value if collection is None else collection


def format_scalar(value: object) -> str:
    """Return `value` in the string form that selectors and `data.filter` compare with."""
    if value is None:
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()


def _apply_step(value: Any, step: str | int | _Selector) -> Any:
    if isinstance(value, Mapping):
        return value.get(step) if isinstance(step, str) else None
    if not isinstance(value, list | tuple):
        return None
    if isinstance(step, int):
        return value[step] if -len(value) <= step < len(value) else None
    if isinstance(step, _Selector):
        if step.field is None:
            return PathMatches(value)
        objects = (item for item in value if isinstance(item, Mapping))
        return PathMatches(item for item in objects if format_scalar(item.get(step.field)) == step.value)
    if step.isdecimal():
        return _apply_step(value, int(step))
    matches = PathMatches()
    for item in value:
        nested_value = _apply_step(item, step)
        if isinstance(nested_value, list):
            matches.extend(nested_value)
        elif nested_value is not None:
            matches.append(nested_value)
    return matches
