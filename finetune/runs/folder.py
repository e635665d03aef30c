"""The files of a run, and its metadata. docs/runs.md describes the format."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from finetune.architecture.config import DecoderConfig
from finetune.architecture.precisions import PredictionPrecision
from finetune.data.labeled.records import RecordReader
from finetune.data.labeled.splits import Split, split_train_validation
from finetune.data.labeled.targets import Target
from finetune.errors import UserError, format_names
from finetune.metrics.builtin import Metrics
from finetune.metrics.evaluation import EvaluationResult
from finetune.recipe import Recipe, load_recipe
from finetune.recipe.yaml_io import read_yaml
from finetune.runs.atomic_io import write_json
from finetune.transforms import Transform

type RunPath = str | os.PathLike[str]  # a run or checkpoint directory, or a `StoredRun`

FORMAT_VERSION = 2

MANIFEST_FILE = "run.json"
RECIPE_FILE = "recipe.yaml"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.json"
LOG_FILE = "log.jsonl"
METRICS_FILE = "metrics.json"
EVALUATION_FILE = "assessment.json"
DECISION_FILE = "decision.json"
REPORT_FILE = "report.html"
CHECKPOINT_DIRECTORY = "checkpoints"
PREDICTIONS_DIRECTORY = "evaluations"
TENSORBOARD_DIRECTORY = "tensorboard"
TRACKER_IDS_FILE = "trackers.json"
SEED_PREFIX = "seed-"  # of the run directories that --seeds writes


class EvaluationRecord(BaseModel):
    """One evaluation on the validation split during training."""

    step: int
    score: float  # the value of `train.metric`
    loss: float | None = None  # the task loss, or in pre-training the LM loss; releases up to 0.3.0 store none


class Manifest(BaseModel):
    """The content of run.json. Format version 1 has only the fields before `trained`."""

    format_version: int = FORMAT_VERSION
    model: str
    revision: str | None
    base_sha256: str | None = None  # the digest of the base model, if the run stores only its trainable weights
    family: str
    switches: DecoderConfig
    target: Annotated[Target, Field(discriminator="kind")] | None  # None for a language model
    fix_text: bool
    custom_transform: str | None  # a class name, which is compared and never imported
    validation_sha256: str
    best_step: int | None = None
    baselines: dict[str, dict[str, float]]
    trained: bool = True  # whether all optimizer steps are complete
    finished: bool = True  # whether the final evaluation is written too
    temperature: float = 1.0  # the stored head is already divided by it
    evaluations: list[EvaluationRecord] = []
    fingerprints: dict[str, str] = {}  # recipe key → the digest of its content, which must match on resuming
    boundaries: tuple[int, int] | None = None  # the BOS and EOS token ids
    dropout: float | None = None  # the dropout probability of pre-training
    prompted: bool = False  # whether the directory contains prompting results instead of weights


@dataclass(repr=False)
class StoredRun:
    """A run directory with its recipe and manifest. No weights are loaded."""

    folder: Path
    recipe: Recipe
    manifest: Manifest
    checkpoint: Path | None = field(default=None, kw_only=True)  # if set, its weights replace the best ones

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Read the manifest and the recipe of a run or checkpoint. Raise `UserError` if one is missing or corrupt."""
        run_directory, checkpoint = split_checkpoint_path(directory)
        manifest = read_manifest(run_directory)
        try:
            recipe = load_recipe(read_yaml(run_directory / RECIPE_FILE))
        except (UserError, OSError) as error:
            raise UserError(f"{run_directory / RECIPE_FILE} is missing or corrupt: {error}") from error
        return cls(run_directory, recipe, manifest, checkpoint=checkpoint)

    @property
    def weights_directory(self) -> Path:
        """The checkpoint, or else the run directory: the location of the weights and their metrics."""
        return self.checkpoint or self.folder

    @property
    def step(self) -> int | None:
        """The training step of the weights."""
        return int(self.checkpoint.name.removeprefix("step-")) if self.checkpoint else self.manifest.best_step

    def __fspath__(self) -> str:
        """Return the directory that the run was opened from, so that a run is accepted wherever a path is."""
        return str(self.weights_directory)

    @property
    def metrics(self) -> dict[str, Metrics]:
        """Split name → the metrics that training stored. Empty for a checkpoint of a step without evaluation."""
        path = self.weights_directory / METRICS_FILE
        return {} if self.checkpoint and not path.exists() else dict(read_json(path))

    def read_results(self) -> dict[str, EvaluationResult]:
        """Return split → final evaluation: empty for format version 1, an unfinished run or a checkpoint.

        Raises:
            UserError: If assessment.json is missing or corrupt.
        """
        if self.manifest.format_version == 1 or not self.manifest.finished or self.checkpoint:
            return {}
        path = self.folder / EVALUATION_FILE
        try:
            return TypeAdapter(dict[str, EvaluationResult]).validate_python(read_json(path))
        except ValidationError as error:
            raise UserError(f"{path} is corrupt: {error}") from error

    @property
    def target(self) -> Target:
        """The head's target. Raises `UserError` if the run is a language model."""
        if self.manifest.target is None:
            raise UserError(
                f"{self.folder} is a language model, and has no task head. Sample from it with finetune generate, "
                "or set it as the `model` of a recipe to fine-tune it."
            )
        return self.manifest.target

    def resolve_precision(self, precision: PredictionPrecision) -> PredictionPrecision:
        """Return `precision`, with "auto" replaced by "fp32" if the recipe set `train.precision` to fp32."""
        return "fp32" if precision == "auto" and self.recipe.train.precision == "fp32" else precision

    def create_reader(self, transform_class: type[Transform], **changes: Any) -> RecordReader:
        """Return a reader for the roles of `transform_class`, using the run's data config updated with `changes`."""
        return RecordReader(
            self.recipe.data.replace(**changes), transform_class, roles_resolved=True, allow_aliases=True
        )

    def read_validation_split(self, transform_class: type[Transform]) -> Split:
        """Read the validation split from its source. A run directory may be shared, so it stores no rows.

        Args:
            transform_class: The run's transform, which declares the roles.

        Returns:
            The rows that training validated on.

        Raises:
            UserError: If the source cannot be read, or has changed since training.
        """
        data_config = self.recipe.data
        source = data_config.validation or data_config.train
        if source is None:
            raise UserError(f"{self.folder / RECIPE_FILE} sets neither data.validation nor data.train. Pass --data.")
        try:
            split = Split.from_source(source, self.create_reader(transform_class))
        except UserError as error:
            raise UserError(f"Cannot read the run's validation split. {error}") from error
        if data_config.validation is None:
            _, split = split_train_validation(split, data_config, self.target)
        if split.compute_fingerprint() != self.manifest.validation_sha256:
            raise UserError(
                f"{source} has changed since training: its validation rows no longer match validation_sha256 in "
                f"{MANIFEST_FILE}. Restore the file, or pass --data."
            )
        return split


def split_checkpoint_path(directory: Path) -> tuple[Path, Path | None]:
    """Return the run directory of `directory`, and the checkpoint that it names, if any. Zero padding is optional.

    Raises:
        UserError: If `directory` names a checkpoint that does not exist.
    """
    if (directory / MANIFEST_FILE).exists():
        return directory, None
    for path in (directory, directory.resolve()):
        match = re.fullmatch(r"step-(\d+)", path.name)
        if match and path.parent.name == CHECKPOINT_DIRECTORY:
            checkpoint = path if path.is_dir() else path.with_name(f"step-{int(match[1]):09}")
            if not checkpoint.is_dir():
                names = sorted(sibling.name for sibling in path.parent.glob("step-*/"))
                raise UserError(
                    f"There is no checkpoint {directory}. The run has {format_names(names) or 'none'}. "
                    "train.keep_checkpoints=true keeps the weights of every evaluation."
                )
            return path.parent.parent, checkpoint
    return directory, None


def list_seed_directories(output_directory: Path) -> list[Path]:
    """Return the `seed-N` directories in `output_directory`, in numeric order."""
    return sorted(output_directory.glob(f"{SEED_PREFIX}[0-9]*"), key=lambda path: (len(path.name), path.name))


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`. Raise `UserError` if it is missing or corrupt."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is missing or corrupt: {error}") from error


def read_manifest(run_directory: Path) -> Manifest:
    """Read the run.json of `run_directory`.

    Raises:
        UserError: If the file is missing or corrupt, or has a newer format version.
    """
    path = run_directory / MANIFEST_FILE
    if not run_directory.exists():
        raise UserError(f"There is no run {run_directory}.")
    if not path.is_file():
        if seed_directories := list_seed_directories(run_directory):
            raise UserError(f"{run_directory} contains a run for each seed. Pass one, such as {seed_directories[0]}.")
        raise UserError(f"{run_directory} is not a run directory: it has no {MANIFEST_FILE}.")
    content = read_json(path)
    try:
        if content["format_version"] <= FORMAT_VERSION:
            return Manifest.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is corrupt: {error}") from error
    raise UserError(
        f"{run_directory} has format version {content['format_version']}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade gpt-finetune to open it."
    )


def write_manifest(run_directory: Path, manifest: Manifest) -> None:
    """Atomically write the run.json of `run_directory`. Raise `UserError` if the write fails."""
    write_json(run_directory / MANIFEST_FILE, manifest.model_dump(mode="json"))
