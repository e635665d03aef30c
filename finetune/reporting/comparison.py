"""Compares the directories and recipe values of the runs in a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from finetune.recipe.schema import SPLITS
from finetune.runs.folder import StoredRun

DIGEST_PREFIX_LENGTH = 8

_RUN_TYPE_PREFIXES = ("train.", "prompt.", "data.")  # keys that only training runs or only prompting runs may have


def get_display_names(run_directories: Sequence[Path]) -> list[str]:
    """Return the shortest path suffixes, of equal component count, that distinguish `run_directories`."""
    paths = [run_directory.resolve().parts for run_directory in run_directories]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in paths]


def find_recipe_differences(runs: Sequence[StoredRun]) -> dict[str, list[Any]]:
    """Compare the recipes of several runs. Data files are compared by digest, and their paths are not shown.

    Args:
        runs: Training or prompting runs.

    Returns:
        Each dotted key whose values differ → its value in each run, or None where the run does not use the key.
    """
    run_settings = [_collect_effective_settings(run) for run in runs]
    differences = {}
    for key in dict.fromkeys(key for settings in run_settings for key in settings):
        defined_values = {str(settings[key]) for settings in run_settings if key in settings}
        if key.startswith(_RUN_TYPE_PREFIXES) and len(defined_values) == 1:
            continue
        values = [settings.get(key) for settings in run_settings]
        if any(value != values[0] for value in values):
            differences[key] = values
    return differences


def _collect_effective_settings(run: StoredRun) -> dict[str, Any]:
    """Return the recipe values that apply to `run`, with a digest in place of each data source."""
    split_keys = [f"data.{split_name}" for split_name in SPLITS]
    excluded_prefixes = ("description", *split_keys, "train." if run.manifest.prompted else "prompt.")
    settings = {key: value for key, value in run.recipe.iter_flat_items() if not key.startswith(excluded_prefixes)}
    if not run.manifest.prompted:
        settings |= {key: run.manifest.fingerprints.get(key, "")[:DIGEST_PREFIX_LENGTH] for key in split_keys}
    return settings
