"""Parses YAML scalars as strings and leaves typing to the schema, so that `no` is a label and `1e-4` a number."""

from pathlib import Path
from typing import Any

import yaml

from finetune.errors import UserError

MAX_RECIPE_BYTES = 100_000
MAX_DEPTH = 16
MAX_NODE_COUNT = 25_000  # with aliases expanded
_OPTIONAL_SECTIONS = ("train", "prompt", "lora", "architecture")  # a blank one takes its defaults


class _StringLoader(yaml.SafeLoader):
    """Resolves only nulls and merge keys, rejects duplicate keys, and limits the depth and the node count."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.depth = self.node_count = 0
        self.subtree_sizes: dict[int, int] = {}  # id of a composed node → its node count

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        initial_node_count, is_alias = self.node_count, self.check_event(yaml.AliasEvent)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested too deeply (the limit is {MAX_DEPTH} levels)")
        node = super().compose_node(parent, index)
        self.depth -= 1
        # An alias of a node that is not yet composed is recursive, so its expansion is unbounded.
        self.node_count += self.subtree_sizes.get(id(node), MAX_NODE_COUNT) if is_alias else 1
        self.subtree_sizes.setdefault(id(node), self.node_count - initial_node_count)
        if self.node_count > MAX_NODE_COUNT:
            raise yaml.YAMLError(f"it has too many values (the limit is {MAX_NODE_COUNT:,})")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        scalar_keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for key in scalar_keys:
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
            seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


class _RecipeLoader(_StringLoader):
    """Reads a blank top-level section as an empty mapping. A nested key of the same name (`data.train`) is a value."""

    def construct_document(self, node: yaml.Node) -> Any:
        content = super().construct_document(node)
        if not isinstance(content, dict):
            return content
        blank_keys = [key.value for key, value in node.value if value.value == ""]
        return content | {key: {} for key in blank_keys if key in _OPTIONAL_SECTIONS}


def parse_yaml(text: str | bytes, source_name: str | Path, loader: type[_StringLoader] = _StringLoader) -> Any:
    """Parse `text` with `loader`. Raise `UserError`, naming `source_name`, if it is not valid YAML."""
    try:
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise UserError(f"{source_name} is not valid YAML: {error}") from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the recipe file at `path`. Raise `UserError` if it is too large, invalid, or not a mapping."""
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is too large for a recipe (the limit is {MAX_RECIPE_BYTES:,} bytes).")
    content = parse_yaml(path.read_bytes(), path, _RecipeLoader)
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a recipe: it must have the keys model, task and data.")
    return content
