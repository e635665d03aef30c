"""Normalizes the forms in which recipe overrides are passed."""

from collections.abc import Iterable, Mapping
from typing import Any

from finetune.errors import UserError

type Override = str | tuple[str, Any]  # `key=value` in YAML syntax, or a dotted key with its Python value
type Overrides = str | Iterable[Override] | Mapping[str, Any]


def list_overrides(overrides: Overrides | None) -> list[Override]:
    """Convert one `key=value` string, a sequence of them or a dict to a list.

    In a dict, a section such as `{"train": {"lr": 1e-4}}` changes only the keys that it lists.

    Raises:
        UserError: If an override is neither a string nor a key with its value.
    """
    if isinstance(overrides, str):
        return [overrides] if overrides else []
    if not isinstance(overrides, Mapping):
        if isinstance(overrides, Iterable):
            items: list[Any] = list(overrides)
        else:
            items = [overrides] if overrides else []
        if all(isinstance(item, str) or (isinstance(item, tuple) and len(item) == 2) for item in items):
            return items
        raise UserError(f"overrides must be a 'key=value' string, a list of them or a dict, got {overrides!r}.")
    pairs: list[Override] = []
    for key, value in overrides.items():
        if "." not in str(key) and isinstance(value, Mapping) and value:
            pairs += [(f"{key}.{nested_key}", nested_value) for nested_key, nested_value in value.items()]
        else:
            pairs.append((str(key), value))
    return pairs
