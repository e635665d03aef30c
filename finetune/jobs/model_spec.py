"""Resolves the `model` and `architecture` keys of a recipe, without loading weights or importing torch."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from finetune.architecture.config import DecoderConfig
from finetune.architecture.families import FAMILIES, get_model_family, validate_config_values
from finetune.architecture.presets import PRESET_PREFIX, PRESETS
from finetune.errors import UserError, format_names, format_suggestion
from finetune.hub import ModelFiles
from finetune.recipe import Recipe
from finetune.runs.folder import MANIFEST_FILE, Manifest, read_manifest, split_checkpoint_path
from finetune.transforms import Tokenizer
from finetune.transforms.tokenizer import read_tokenizer_file


class ModelSpec:
    """A pretrained model, a preset or an earlier run, with architecture overrides.

    Args:
        name: A Hub id, a model directory, a run directory or "preset:NAME".
        revision: A branch, tag or commit of a Hub model.
        overrides: `DecoderConfig` field → value.
        strict: Whether to reject a model that transformers would compute differently. The base model of a stored run
            is opened with False, since the run's manifest defines the computation.

    Raises:
        UserError: If the model does not exist or is not supported.
    """

    def __init__(
        self, name: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None, strict: bool = True
    ) -> None:
        self.name = name
        self.overrides = dict(overrides or {})
        self.strict = strict
        preset_name = name.removeprefix(PRESET_PREFIX)
        self.preset = PRESETS.get(preset_name) if name.startswith(PRESET_PREFIX) else None
        self.is_run = Path(name, MANIFEST_FILE).is_file()
        self.manifest: Manifest | None = None  # set if the model is a run
        if self.preset:
            self.family = self.preset.family
            self.revision = None
        elif self.is_run:
            self._open_run(Path(name))
        elif Path(name).is_dir() and split_checkpoint_path(Path(name))[1]:
            raise UserError(
                f"model: {name} is a checkpoint. Set model to its run, or to the result of finetune export."
            )
        elif name.startswith((PRESET_PREFIX, "gpt3-")):
            suggestion = format_suggestion(PRESET_PREFIX + preset_name, (PRESET_PREFIX + key for key in PRESETS))
            raise UserError(f"model: unknown preset '{name}'.{suggestion} The presets are {format_names(PRESETS)}.")
        else:
            self.files = ModelFiles.resolve(name, revision)
            self.family = get_model_family(name, self.files.config)
            self.revision = self.files.revision
            if strict:
                validate_config_values(name, self.files.config)

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Resolve the `model`, `revision` and `architecture` of `recipe`. Raise `UserError` if they are invalid."""
        return cls(recipe.model, recipe.revision, recipe.architecture.get_overrides())

    def _open_run(self, run_directory: Path) -> None:
        self.files = ModelFiles(self.name, run_directory, None)
        self.revision = None
        manifest = self.manifest = read_manifest(run_directory)
        if manifest.prompted:
            raise UserError(f"model: {run_directory} is a prompt evaluation, which has no weights.")
        if manifest.family not in FAMILIES:
            raise UserError(
                f"model: {run_directory / MANIFEST_FILE} has the unknown family '{manifest.family}'. "
                "Upgrade gpt-finetune to open it."
            )
        self.family = FAMILIES[manifest.family]
        self.base_config = manifest.switches

    def reject_preset(self) -> None:
        """Raise `UserError` if the model is a preset, for uses that require trained weights."""
        if self.preset:
            raise UserError(f"model: '{self.name}' has random weights. Pre-train it, and set model to that run.")

    @cached_property
    def files(self) -> ModelFiles:
        """The model's files. For a preset, those of its tokenizer, resolved on first access."""
        assert self.preset
        return ModelFiles.resolve(self.preset.tokenizer)

    @cached_property
    def base_config(self) -> DecoderConfig:
        """The config without the overrides."""
        if self.preset:
            return DecoderConfig(**self.preset.config_fields)
        return self.family.build_decoder_config(self._hf_config)

    @cached_property
    def _hf_config(self) -> Any:
        from transformers import AutoConfig  # imported lazily, since it takes seconds and imports torch

        try:
            return AutoConfig.from_pretrained(self.files.directory, trust_remote_code=False)
        except Exception as error:  # its validators' errors share no narrower base class
            raise UserError(f"model: the config.json of '{self.name}' is not valid: {error}") from error

    @cached_property
    def config(self) -> DecoderConfig:
        """The config with the overrides applied."""
        if self.preset:
            return DecoderConfig(**(self.preset.config_fields | self.overrides))
        base_config = self.base_config
        # A size that equals its derived default is reset to 0, so that overriding `heads` alone recomputes it.
        derived_defaults = {
            "kv_heads": base_config.heads,
            "head_width": base_config.width / base_config.heads,
            "rotary_width": base_config.head_width,
        }
        reset_fields: dict[str, Any] = {
            name: 0 for name, value in derived_defaults.items() if getattr(base_config, name) == value
        }
        return replace(base_config, **(reset_fields | self.overrides))

    @property
    def loaded_layer_count(self) -> int:
        """The number of the checkpoint's lowest layers that the decoder loads."""
        return min(self.config.layers, self.base_config.layers)

    def is_tensor_needed(self, hf_name: str) -> bool:
        """Return false if the checkpoint's tensor `hf_name` belongs to a layer above `loaded_layer_count`."""
        match = re.search(rf"(?:^|\.){re.escape(self.family.layer_prefix)}\.(\d+)\.", hf_name)
        return match is None or int(match[1]) < self.loaded_layer_count

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.manifest:
            backend = read_tokenizer_file(self.files.directory / "tokenizer.json")
            return Tokenizer(backend, self.config.vocab_size, self.config.context, self.manifest.fix_text)
        tokenizer = Tokenizer.from_pretrained(self.files)
        if not (self.preset or self.overrides):
            return tokenizer
        return replace(tokenizer, vocab_size=self.config.vocab_size, context=self.config.context)

    @property
    def dropout(self) -> float:
        """The dropout probability that the weights were pre-trained with."""
        if not (self.preset or self.is_run):
            return self.family.get_dropout(self.files.config)  # `_hf_config` would import torch
        stored_dropout = self.manifest.dropout if self.manifest else None
        return self.family.dropout if stored_dropout is None else float(stored_dropout)

    @property
    def base_digest(self) -> str | None:
        """The digest of the base model's weights, if this model is a run with frozen weights."""
        return self.manifest.base_sha256 if self.manifest else None

    @cached_property
    def bos_eos_ids(self) -> tuple[int, int]:
        """The token ids before and after a document. A model without them, such as GPT-1, uses the newline id."""
        if self.manifest:
            configured_ids: list[Any] = list(self.manifest.boundaries or [None, None])
        else:
            configured_ids = [self.files.config.get(key) for key in ("bos_token_id", "eos_token_id")]
        token_ids = [value[0] if value and isinstance(value, list) else value for value in configured_ids]
        valid_ids = range(self.tokenizer.vocab_size)
        newline_id = self.tokenizer.get_last_token_id("\n")
        bos_id, eos_id = (token_id if token_id in valid_ids else newline_id for token_id in token_ids)
        return bos_id, eos_id

    @cached_property
    def prompt_prefix_ids(self) -> list[int]:
        """The ids to prepend to a prompt: BOS if the model was trained on sequences that start with it, or none."""
        bos_id = self.bos_eos_ids[0]
        is_pretraining_run = self.manifest is not None and self.manifest.target is None
        tokenizer_adds_bos = self.tokenizer.backend.encode("").ids[:1] == [bos_id]
        return [bos_id] if is_pretraining_run or tokenizer_adds_bos else []
