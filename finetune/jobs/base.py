"""The interface between the trainer and a prepared fine-tuning or pre-training job."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from finetune.data.corpus.examples import Corpus
from finetune.data.labeled.targets import Target
from finetune.errors import ErrorCollector, UserError
from finetune.jobs.model_spec import ModelSpec
from finetune.recipe import Recipe
from finetune.runs.folder import Manifest
from finetune.transforms.serialization import SerializedExamples

JobKind = Literal["finetuning", "pretraining"]
MIN_LM_SEQUENCE_LENGTH = 2  # one input token and one target


@dataclass(frozen=True)
class TrainingJob(ABC):
    """A resolved recipe with its tokenized splits. No weights are loaded."""

    kind: ClassVar[JobKind]  # selects the objective and the evaluator, which need torch

    recipe: Recipe
    model_spec: ModelSpec

    @property
    @abstractmethod
    def train_examples(self) -> SerializedExamples | Corpus:
        """The examples of the training split."""

    @property
    @abstractmethod
    def max_tree_size(self) -> int:
        """The token count of the largest unit of training data that cannot be split across micro-batches."""

    @property
    @abstractmethod
    def has_lm_loss(self) -> bool:
        """Whether training computes the next-token loss."""

    @abstractmethod
    def build_manifest(self) -> Manifest:
        """Return the manifest of a new run, without the digest of the model's weights."""

    def _build_unfinished_manifest(self, target: Target | None, split_fingerprints: dict[str, str]) -> Manifest:
        manifest = build_base_manifest(self.recipe, self.model_spec, target)
        manifest.trained = manifest.finished = False
        manifest.fingerprints = {f"data.{name}": fingerprint for name, fingerprint in split_fingerprints.items()}
        return manifest


def build_base_manifest(recipe: Recipe, model_spec: ModelSpec, target: Target | None) -> Manifest:
    """Return a manifest with the fields that training and prompting runs share. A language model has no `target`."""
    return Manifest(
        model=recipe.model,
        revision=model_spec.revision,
        family=model_spec.family.model_type,
        switches=model_spec.config,
        target=target,
        fix_text=model_spec.tokenizer.fix_text,
        custom_transform=None,
        validation_sha256="",
        baselines={},
        boundaries=model_spec.bos_eos_ids,
        dropout=recipe.train.dropout if model_spec.preset else model_spec.dropout,
    )


def resolve_model_spec(recipe: Recipe, errors: ErrorCollector) -> ModelSpec:
    """Return the model that `recipe` trains, and add a message to `errors` if it freezes random weights.

    Raises:
        UserError: If the model cannot be resolved.
    """
    model_spec = ModelSpec.from_recipe(recipe)
    if model_spec.preset and recipe.has_frozen_weights:
        errors.add(f"lora and train.freeze need pretrained weights, but those of {recipe.model} are random.")
    return model_spec


def resolve_max_length(max_length: int | None, model_spec: ModelSpec) -> int:
    """Return `max_length`, by default the model's context length. Raise `UserError` if it is out of range."""
    context_length = model_spec.tokenizer.context
    max_length = max_length or context_length
    if not MIN_LM_SEQUENCE_LENGTH <= max_length <= context_length:
        raise UserError(
            f"data.max_length must be in [{MIN_LM_SEQUENCE_LENGTH}, {context_length}] for this model, got {max_length}."
        )
    return max_length
