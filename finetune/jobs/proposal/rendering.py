"""Write recipe entries as YAML with comments."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from finetune.console import escape_control_characters


class RecipeEntry(NamedTuple):
    """One line of a recipe."""

    key: str  # with its sections, as in `data.columns.text`
    value: Any
    comment: str = ""


def build_mapping(entries: Sequence[RecipeEntry]) -> dict[str, Any]:
    """Return the entries as the nested mapping that `load_recipe` takes."""
    content: dict[str, Any] = {}
    for entry in entries:
        *section_names, key = entry.key.split(".")
        section = content
        for name in section_names:
            section = section.setdefault(name, {})
        section[key] = entry.value
    return content


def format_yaml(entries: Sequence[RecipeEntry], recipe_directory: Path) -> str:
    """Return the recipe's text, with paths relative to `recipe_directory`. A section's entries must be adjacent."""
    lines = ["# A proposal from `finetune init`. `finetune inspect` shows how it reads the data."]
    written_sections: set[str] = set()
    for full_key, value, comment in entries:
        *section_names, key = full_key.split(".")
        lines += [f"{'  ' * depth}{name}:" for depth, name in enumerate(section_names) if name not in written_sections]
        written_sections.update(section_names)
        if isinstance(value, Path):
            value = os.path.relpath(value, recipe_directory.resolve())
        line = f"{'  ' * len(section_names)}{key}: {_format_value(value)}"
        lines.append(f"{line}  # {' '.join(escape_control_characters(comment).splitlines())}" if comment else line)
    return "\n".join(lines) + "\n"


def _format_value(value: Any) -> str:
    items = value if isinstance(value, list) else [value]
    style = '"' if any(isinstance(item, str) and not item.isprintable() for item in items) else None
    flow_sequence = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=math.inf
    )
    return flow_sequence.removeprefix("[").removesuffix("]\n")
