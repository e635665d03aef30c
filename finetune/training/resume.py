"""Checks that resuming a run would continue the same training."""

import json
from pathlib import Path

from finetune.errors import UserError
from finetune.jobs.base import TrainingJob
from finetune.model.digest import describe_config_changes, matches_stored_digest
from finetune.recipe import Recipe
from finetune.runs.folder import MANIFEST_FILE, Manifest, StoredRun, read_manifest
from finetune.runs.locking import has_saved_state

# The model and the data are compared by content instead, so that their files may move.
_KEYS_IGNORED_ON_RESUME = {
    *("description", "model", "revision"),
    *("data.train", "data.validation", "data.test", "data.makers", "data.encoding", "data.sheet"),
    *("data.label_format", "data.label_separators", "data.layout", "data.quoting"),
    *("train.device", "train.precision", "train.token_budget", "train.checkpoint_activations", "train.parallel"),
    *("train.save_every", "train.save_minutes", "train.tensorboard", "train.metrics", "train.compile"),
    *("train.cache_frozen", "train.wandb", "train.mlflow", "train.keep_checkpoints"),
}


def read_resumable_manifest(run_directory: Path, job: TrainingJob, manifest: Manifest) -> Manifest | None:
    """Read the manifest of an earlier run of `job`.

    Args:
        run_directory: The output directory.
        job: The job to train.
        manifest: The result of `job.build_manifest()`.

    Returns:
        The stored manifest, or None if the directory has no finished run, weights or checkpoint.

    Raises:
        UserError: If the stored run is corrupt, cannot be resumed, or differs from `job`.
    """
    if not (run_directory / MANIFEST_FILE).exists():
        return None
    if not (read_manifest(run_directory).finished or has_saved_state(run_directory)):
        return None
    stored_run = StoredRun.open(run_directory)
    _validate_resume(stored_run, job, manifest)
    return stored_run.manifest


def _validate_resume(stored_run: StoredRun, job: TrainingJob, manifest: Manifest) -> None:
    run_directory, stored_manifest = stored_run.folder, stored_run.manifest
    if stored_manifest.prompted:
        raise UserError(f"{run_directory} contains the results of finetune prompt. Choose another --out.")
    if "model" not in stored_manifest.fingerprints:
        raise UserError(
            f"{run_directory} (format version {stored_manifest.format_version}) has no state to resume from. "
            "Choose another --out."
        )
    changes = _describe_recipe_changes(stored_run.recipe, job.recipe)
    if not matches_stored_digest(job.model_spec, stored_manifest.fingerprints["model"], stored_manifest.revision):
        revision_suffix = f" from revision {stored_manifest.revision}" if stored_manifest.revision else ""
        changes.append(f"model has different weights{revision_suffix}")
    for key in stored_manifest.fingerprints | manifest.fingerprints:
        if key != "model" and stored_manifest.fingerprints.get(key) != manifest.fingerprints.get(key):
            changes.append(f"{key} has different examples")
    if stored_manifest.target != manifest.target:
        changes.append("the labels differ")
    for change in describe_config_changes(stored_manifest.switches, manifest.switches):
        changes.append(f"the model's {change}")
    if changes:
        heading = f"Cannot resume {run_directory}, since it would no longer be the same run:"
        hint = "Revert these changes, or start a new run with another --out."
        raise UserError("\n  ".join([heading, *changes]) + f"\n{hint}")


def _describe_recipe_changes(stored_recipe: Recipe, recipe: Recipe) -> list[str]:
    stored_values, values = dict(stored_recipe.iter_flat_items()), dict(recipe.iter_flat_items())
    keys = [key for key in stored_values | values if not (key in _KEYS_IGNORED_ON_RESUME or key.startswith("prompt."))]
    return [
        f"{key} was {json.dumps(stored_values.get(key))} and is {json.dumps(values.get(key))}"
        for key in keys
        if stored_values.get(key) != values.get(key)
    ]
