"""Fine-tuning and pre-training. The recipe and its data are validated before the slow import of torch."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.backends.process_environment import is_distributed, is_main_process
from finetune.console import silence_progress
from finetune.errors import UserError
from finetune.jobs.finetuning import FinetuningJob, prepare_finetuning_job
from finetune.jobs.pretraining import PretrainingJob, prepare_pretraining_job
from finetune.recipe import Overrides, Recipe, RecipeLike, list_overrides, load_recipe
from finetune.recipe.schema import LANGUAGE_MODELING
from finetune.runs.folder import MANIFEST_FILE, RECIPE_FILE, StoredRun, read_manifest
from finetune.runs.locking import lock_run_directory
from finetune.training.callbacks import Callback
from finetune.transforms import Transform

if TYPE_CHECKING:
    from finetune.inference.run import Run
    from finetune.inference.text_run import TextRun


def train(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    transform: type[Transform] | None = None,
    quiet: bool = False,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
) -> "Run":
    """Fine-tune a model on a recipe's labeled data.

    Args:
        recipe: A path, a built-in recipe's name or a dict.
        overrides: Recipe overrides: one `key=value` string, a list of them or a dict.
        out: The run directory; by default `runs/<recipe name>`.
        data_dir: The directory of the dataset's original files.
        transform: A transform class to use in place of the task's.
        quiet: Whether to hide progress.
        resume: Whether to resume from the latest checkpoint in `out`.
        callbacks: Hooks to call during training.

    Returns:
        The run, loaded with the weights that had the best validation metric.

    Raises:
        UserError: If the recipe or its data is invalid, `out` is not empty and cannot be resumed, or training diverges.
        KeyboardInterrupt: If a signal stops training. A checkpoint is saved first.
    """
    run_directory = resolve_run_directory(recipe, out)
    resolved_recipe = run_training(
        run_directory, recipe, overrides, data_dir, transform, quiet, resume, callbacks=callbacks
    )
    from finetune.inference.run import Run

    stored_run = _read_stored_run(run_directory, resolved_recipe)
    device = _get_inference_device(resolved_recipe)
    return Run.from_stored_run(stored_run, device, resolved_recipe.train.precision, transform)


def pretrain(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    quiet: bool = False,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
) -> "TextRun":
    """Train a language model on a recipe's text.

    Args:
        recipe: A path, a built-in recipe's name or a dict.
        overrides: Recipe overrides: one `key=value` string, a list of them or a dict.
        out: The run directory; by default `runs/<recipe name>-pretrained`.
        data_dir: The directory of the dataset's original files.
        quiet: Whether to hide progress.
        resume: Whether to resume from the latest checkpoint in `out`.
        callbacks: Hooks to call during training.

    Returns:
        The run, loaded with the weights that had the best validation metric.

    Raises:
        UserError: If the recipe or its data is invalid, `out` is not empty and cannot be resumed, or training diverges.
        KeyboardInterrupt: If a signal stops training. A checkpoint is saved first.
    """
    run_directory = resolve_run_directory(recipe, out, pretraining=True)
    resolved_recipe = run_training(
        run_directory, recipe, overrides, data_dir, quiet=quiet, resume=resume, pretraining=True, callbacks=callbacks
    )
    from finetune.inference.text_run import TextRun

    stored_run = _read_stored_run(run_directory, resolved_recipe)
    device = _get_inference_device(resolved_recipe)
    return TextRun.from_stored_run(stored_run, device, resolved_recipe.train.precision)


def _read_stored_run(run_directory: Path, resolved_recipe: Recipe) -> StoredRun:
    """Pair the stored manifest with `resolved_recipe`, which unlike the stored recipe retains in-memory rows."""
    return StoredRun(run_directory, resolved_recipe, read_manifest(run_directory))


def _get_inference_device(recipe: Recipe) -> str:
    """Return `train.device`, or `cpu` after sharded training, since the full model may not fit on one GPU."""
    is_sharded = recipe.train.parallel == "fsdp" and is_distributed()
    return "cpu" if is_sharded else recipe.train.device


def resolve_run_directory(recipe: RecipeLike, out: str | Path | None, pretraining: bool = False) -> Path:
    """Return `out`, or by default a directory in `runs/` that is named after the recipe."""
    if out:
        return Path(out)
    recipe_name = Path(recipe).stem if isinstance(recipe, str | Path) else "run"
    return Path("runs", f"{recipe_name}-pretrained" if pretraining else recipe_name)


def lock_on_main_process(run_directory: Path, resume: bool) -> AbstractContextManager[object]:
    """Return a context that locks `run_directory` in the main process, and does nothing in the others."""
    return lock_run_directory(run_directory, resume) if is_main_process() else nullcontext()


def run_training(
    run_directory: Path,
    recipe: RecipeLike,
    overrides: Overrides = (),
    data_dir: str | Path | None = None,
    transform: type[Transform] | None = None,
    quiet: bool = False,
    resume: bool = False,
    pretraining: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Recipe:
    """Train as `train` or `pretrain` does, and return the resolved recipe without loading the trained model."""
    if not (isinstance(callbacks, Sequence) and all(isinstance(callback, Callback) for callback in callbacks)):
        raise UserError(f"callbacks must be a list of instances of finetune.Callback, got {callbacks!r}.")
    with lock_on_main_process(run_directory, resume):
        resumed_directory = run_directory if resume else None
        job = prepare_job(recipe, overrides, data_dir, transform, pretraining, resumed_directory)
        run_job(job, run_directory, quiet, callbacks)
    return job.recipe


def prepare_job(
    recipe: RecipeLike,
    overrides: Overrides,
    data_dir: str | Path | None,
    transform: type[Transform] | None,
    pretraining: bool,
    resumed_directory: Path | None,
) -> FinetuningJob | PretrainingJob:
    """Resolve the recipe and tokenize its data. `resumed_directory` supplies the defaults of a resumed run."""
    if resumed_directory:
        task = LANGUAGE_MODELING if pretraining else None
        overrides = list_overrides(overrides)
        overrides = [*overrides, *_get_stored_defaults(resumed_directory, recipe, overrides, data_dir, task)]
    if pretraining:
        return prepare_pretraining_job(recipe, overrides, data_dir)
    return prepare_finetuning_job(recipe, overrides, data_dir, transform)


def run_job(
    job: FinetuningJob | PretrainingJob, run_directory: Path, quiet: bool, callbacks: Sequence[Callback] = ()
) -> None:
    """Train `job` in the locked `run_directory`, preserving the caller's random state, and free the model."""
    from finetune.training.builder import setup_devices
    from finetune.training.trainer import train_job

    device_config, distributed = setup_devices(job.recipe.train)
    with device_config.fork_rng(), silence_progress(quiet or not distributed.is_main_process):
        train_job(job, run_directory, callbacks)
    gc.collect()


def _get_stored_defaults(
    run_directory: Path, recipe: RecipeLike, overrides: Overrides, data_dir: str | Path | None, task: str | None
) -> list[str]:
    """Return overrides that keep the default dropout that the run in `run_directory` started with.

    Releases up to 0.3.0 took that default from the model family, which may differ from the model's config, and
    applied it to frozen layers too.
    """
    if not all((run_directory / name).is_file() for name in (MANIFEST_FILE, RECIPE_FILE)):
        return []
    train_config = load_recipe(recipe, overrides, data_dir, task).train
    if train_config.dropout is not None:
        return []
    stored_run = StoredRun.open(run_directory)
    dropout = stored_run.recipe.train.dropout
    was_default = dropout is not None and stored_run.manifest.dropout in (None, dropout)
    if not was_default:
        return []
    stored_defaults = [f"train.dropout={dropout}"]
    frozen_dropout = stored_run.recipe.train.frozen_dropout
    if train_config.frozen_dropout is None and frozen_dropout is not None:
        stored_defaults.append(f"train.frozen_dropout={str(frozen_dropout).lower()}")
    return stored_defaults
