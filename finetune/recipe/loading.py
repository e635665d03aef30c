"""Merges a recipe with the recipes that it extends, --data-dir and key=value overrides."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from finetune.errors import ErrorCollector, UserError, format_names
from finetune.recipe.overrides import Override, Overrides, list_overrides
from finetune.recipe.registry import find_recipe, get_builtin_recipes
from finetune.recipe.schema import SPLITS, ArchitectureConfig, ConfigSection, InMemorySource, Recipe
from finetune.recipe.validation import validate_recipe
from finetune.recipe.yaml_io import parse_yaml, read_yaml

RecipeLike = str | Path | Mapping[str, Any] | Recipe

_FREE_TEXT_KEYS = ("prompt.template", "prompt.instruction", "description")
_SOURCE_KEY_PREFIXES = tuple(f"data.{split}." for split in SPLITS)


def load_recipe(
    recipe: RecipeLike, overrides: Overrides = (), data_dir: str | Path | None = None, task: str | None = None
) -> Recipe:
    """Load and validate a recipe, without reading its model or its data.

    Args:
        recipe: A path, a built-in recipe's name, a dict or a `Recipe`. It is not modified.
        overrides: `key=value` changes to the recipe.
        data_dir: The directory of the dataset's original files, and the base of relative data paths.
        task: The task of a recipe that does not set one.

    Returns:
        The recipe, with absolute paths.

    Raises:
        UserError: With a line for each invalid key or override.
    """
    errors = ErrorCollector()
    loaded_recipe = read_recipe(recipe, overrides, data_dir, errors, task)
    errors.raise_if_any()
    return loaded_recipe


def read_recipe(
    recipe: RecipeLike,
    overrides: Overrides,
    data_dir: str | Path | None,
    errors: ErrorCollector,
    task: str | None = None,
) -> Recipe:
    """Like `load_recipe`, but omit invalid keys and add them to `errors`, so that the caller can continue validating.

    Raises:
        UserError: If the recipe cannot be read, or its valid keys do not form a recipe.
    """
    content = _load_with_bases(recipe, keep_relative_data_paths=data_dir is not None)
    if task:
        content.setdefault("task", task)
    if data_dir is not None:
        data_directory = _resolve_path(data_dir, Path.cwd())
        if not data_directory.is_dir():
            raise UserError(f"--data-dir: there is no directory {data_directory}.")
        _select_original_files(content, data_directory)
        _resolve_data_paths(content, data_directory)
    for override in list_overrides(overrides):
        with errors.collect():
            _apply_override(override, content)
    _resolve_model_path(content, Path.cwd())
    _resolve_data_paths(content, Path.cwd())
    return validate_recipe(content, errors)


def _load_with_bases(
    recipe: RecipeLike, keep_relative_data_paths: bool, visited_paths: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Merge `recipe` into the recipe that it `extends`. Each file's paths are relative to its directory."""
    if isinstance(recipe, str | Path):
        path = _resolve_path(find_recipe(recipe), Path.cwd())
        if path in visited_paths:
            raise UserError(f"extends: {path} extends itself.")
        content, base_directory = read_yaml(path), path.parent
        visited_paths = (*visited_paths, path)
    else:
        content, base_directory = _copy_content(recipe), Path.cwd()
    _resolve_model_path(content, base_directory)
    if not keep_relative_data_paths:
        _resolve_data_paths(content, base_directory)
    base_name = content.pop("extends", None)
    if base_name is None:
        return content
    sibling_path = base_directory / str(base_name)
    base_recipe = sibling_path if sibling_path.is_file() else get_builtin_recipes().get(str(base_name), str(base_name))
    return _deep_merge(_load_with_bases(base_recipe, keep_relative_data_paths, visited_paths), content)


def _copy_content(content: Any, key_prefix: str = "") -> Any:
    """Copy sections into mutable dicts, and wrap rows that are passed instead of a file in `InMemorySource`."""
    if isinstance(content, InMemorySource):
        return content
    if isinstance(content, ArchitectureConfig):
        return content.get_overrides()
    if isinstance(content, Mapping | ConfigSection):
        return {key: _copy_content(value, f"{key_prefix}{key}.") for key, value in dict(content).items()}
    if key_prefix in _SOURCE_KEY_PREFIXES and isinstance(content, Iterable) and not isinstance(content, str):
        return InMemorySource(in_memory=type(content).__name__, rows=content)
    return content


def _deep_merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _deep_merge(base.get(key), value) for key, value in changes.items()}


def _select_original_files(content: dict[str, Any], data_directory: Path) -> None:
    """Replace Hub splits and absent splits with the files that `data.makers` lists."""
    data_section = content.get("data")
    if not isinstance(data_section, dict):
        return
    original_files = data_section.get("makers")
    if isinstance(original_files, dict):
        for split in SPLITS:
            if isinstance(data_section.get(split, {}), dict):
                data_section[split] = _expand_glob(original_files.get(split), data_directory)
        data_section["columns"] = _deep_merge(data_section.get("columns", {}), original_files.get("columns", {}))
    elif isinstance(data_section.get("train"), dict):
        raise UserError("--data-dir: the recipe has no data.makers. Set it to the original files.")


def _expand_glob(pattern: Any, directory: Path) -> Any:
    """Return the only path in `directory` that matches `pattern`, or `pattern` itself if none does."""
    is_relative_glob = isinstance(pattern, str) and "*" in pattern and not pattern.startswith("/")
    matches = sorted(directory.glob(pattern)) if is_relative_glob else []
    if len(matches) > 1:
        raise UserError(f"--data-dir: '{pattern}' could be any of {format_names(match.name for match in matches)}.")
    return matches[0] if matches else pattern


def _resolve_path(path: str | Path, base_directory: Path) -> Path:
    """Return an absolute path. A final symbolic link is not resolved, since its suffix determines the file format."""
    absolute_path = base_directory / os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises on a name such as ~data)
    return absolute_path.parent.resolve() / absolute_path.name


def _resolve_model_path(content: dict[str, Any], base_directory: Path) -> None:
    model = content.get("model")
    if model and isinstance(model, str | os.PathLike):
        model_directory = _resolve_path(os.fspath(model), base_directory)
        content["model"] = os.fspath(model_directory if model_directory.is_dir() else model)


def _resolve_data_paths(content: dict[str, Any], base_directory: Path) -> None:
    data_section = content.get("data")
    if not isinstance(data_section, dict):
        return
    for split in SPLITS:
        source = data_section.get(split)
        if isinstance(source, str | Path):
            # An empty string unsets the split, instead of resolving to `base_directory`.
            data_section[split] = _resolve_path(source, base_directory) if source else None


def _parse_override(override: str) -> tuple[str, Any]:
    dotted_key, separator, value = override.partition("=")
    if not separator:
        raise UserError(f"'{override}' must have the form key=value, as in train.epochs=1.")
    # Braces and colons in unquoted free text are not YAML syntax.
    is_unquoted_text = dotted_key in _FREE_TEXT_KEYS and value[:1] not in ("", '"', "'")
    return dotted_key, value if is_unquoted_text else parse_yaml(value, f"The value of {dotted_key}")


def _apply_override(override: Override, content: dict[str, Any]) -> None:
    dotted_key, value = _parse_override(override) if isinstance(override, str) else override
    *section_names, key = dotted_key.split(".")
    section = content
    for name in section_names:
        if section.get(name) is None:
            section[name] = {}
        section = section[name]
        if not isinstance(section, dict):
            raise UserError(f"{dotted_key}: '{name}' is not a mapping.")
    section[key] = value if isinstance(override, str) else _copy_content(value, f"{dotted_key}.")
