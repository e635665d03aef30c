"""The registry of built-in recipes."""

import shutil
from pathlib import Path

from finetune.errors import UserError, format_suggestion
from finetune.recipe.yaml_io import read_yaml

_WHEEL_DIRECTORY = Path(__file__).parent / "shipped"
_SOURCE_DIRECTORY = Path(__file__).parents[2] / "recipes"
BUILTIN_RECIPE_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _SOURCE_DIRECTORY


def get_builtin_recipes() -> dict[str, Path]:
    """Return the name of each built-in recipe → its file."""
    return {
        path.relative_to(BUILTIN_RECIPE_DIRECTORY).with_suffix("").as_posix(): path
        for path in sorted(BUILTIN_RECIPE_DIRECTORY.rglob("*.yaml"))
    }


def find_recipe(name: str | Path) -> Path:
    """Resolve a recipe argument to a file.

    Args:
        name: A path, or a built-in recipe as in `rte` or `recipes/rte.yaml`. An existing file takes precedence.

    Returns:
        The recipe's file.

    Raises:
        UserError: If there is no such recipe, or `name` matches both a built-in recipe and a local `NAME.yaml`.
    """
    path = Path(name)
    if path.is_file():
        return path
    builtin_recipes = get_builtin_recipes()
    for builtin_name, builtin_path in builtin_recipes.items():
        local_path = Path(f"{builtin_name}.yaml")
        if path.as_posix() == builtin_name and local_path.is_file() and not local_path.samefile(builtin_path):
            raise UserError(
                f"The recipe name '{name}' is ambiguous. Pass {local_path} for the local file, "
                f"or recipes/{local_path} for the built-in recipe."
            )
        if path.as_posix() in (builtin_name, f"recipes/{builtin_name}.yaml"):
            return builtin_path
    suggestion = format_suggestion(str(name), [*builtin_recipes, *map(str, path.parent.glob("*.y*ml"))])
    raise UserError(f"There is no recipe '{name}'.{suggestion} `finetune recipes` lists the built-in ones.")


def recipes() -> dict[str, str]:
    """List the built-in recipes.

    Returns:
        Each recipe's name → its one-line description.
    """
    return {name: read_yaml(path)["description"] for name, path in get_builtin_recipes().items()}


def copy_recipe(name: str, folder: str | Path = ".") -> list[Path]:
    """Copy a built-in recipe and any data files that are bundled with it.

    Args:
        name: A key of `recipes()`.
        folder: The output directory, which is created if it is missing.

    Returns:
        The paths of the copies, sorted.

    Raises:
        UserError: If `name` is unknown, or one of the output files exists. Nothing is then written.
    """
    builtin_recipes, output_directory = get_builtin_recipes(), Path(folder)
    if name not in builtin_recipes:
        raise UserError(f"There is no built-in recipe '{name}'.{format_suggestion(name, builtin_recipes)}")
    recipe_path = builtin_recipes[name]
    source_paths = recipe_path.parent.glob(f"{recipe_path.stem}.*")
    sources_by_destination = {output_directory / source.name: source for source in source_paths}
    for destination in sources_by_destination:
        if destination.exists():
            raise UserError(f"{destination} already exists. Move it, or choose another output directory.")
    output_directory.mkdir(parents=True, exist_ok=True)
    for destination, source in sources_by_destination.items():
        shutil.copyfile(source, destination)
    return sorted(sources_by_destination)
