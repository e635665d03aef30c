"""Export of a run to a directory that transformers loads as a sequence classifier or a causal language model."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from finetune.architecture.families import FAMILIES, ModelFamily
from finetune.data.labeled.targets import Target
from finetune.errors import UserError
from finetune.exporting.model_card import render_language_model_card, render_model_card
from finetune.exporting.target_formats import get_target_format
from finetune.exporting.tokenizer import build_classifier_tokenizer, build_language_model_tokenizer, save_tokenizer
from finetune.inference.run import Run, load
from finetune.jobs.model_spec import ModelSpec
from finetune.model.trainable import merge_adapters
from finetune.model.weights import build_hf_state_dict
from finetune.runs.atomic_io import atomic_write_directory
from finetune.runs.folder import WEIGHTS_FILE, RunPath, StoredRun
from finetune.runs.locking import LOCK_FILE, is_empty_directory
from finetune.transforms.tokenizer import CONTROL_TOKENS


def export(run_folder: RunPath, folder: str | Path) -> Path:
    """Write a run's config, fp32 weights with any LoRA merged, tokenizer and model card for transformers.

    Args:
        run_folder: A run or checkpoint directory.
        folder: The output directory, which must be missing or empty.

    Returns:
        The output directory.

    Raises:
        UserError: If `folder` is not empty or cannot be written, or transformers cannot represent the run.
    """
    output_directory = Path(folder)
    manifest = StoredRun.open(Path(run_folder)).manifest
    if not is_empty_directory(output_directory) or (output_directory / LOCK_FILE).exists():
        raise UserError(f"{output_directory} already exists, and is never overwritten. Choose another directory.")
    if manifest.custom_transform:
        raise UserError(f"transformers' tokenizers cannot represent the transform {manifest.custom_transform}.")
    family = FAMILIES[manifest.family]
    hf_config = family.build_hf_config(manifest.switches, manifest.dropout)
    hf_config.dtype = torch.float32

    run = load(run_folder, device="cpu", precision="fp32")
    merge_adapters(run.model.decoder)
    if isinstance(run, Run):
        hf_tokenizer = build_classifier_tokenizer(run.transform)
        state_dict = _build_classifier_state_dict(run, family)
        model_card = render_model_card(run)
        _configure_classifier(hf_config, run.target, hf_tokenizer.pad_token_id)
    else:
        hf_tokenizer = build_language_model_tokenizer(ModelSpec(str(run.folder)))
        state_dict = build_hf_state_dict(run.model.decoder, family, for_classifier=False)
        model_card = render_language_model_card(run)
        _configure_language_model(hf_config, hf_tokenizer)

    with atomic_write_directory(output_directory) as staging_directory:
        model_card_path, weights_path = staging_directory / "README.md", staging_directory / WEIGHTS_FILE
        model_card_path.write_text(model_card, encoding="utf-8")
        hf_config.save_pretrained(staging_directory)
        save_tokenizer(hf_tokenizer, staging_directory)
        save_file(state_dict, weights_path, {"format": "pt"})
        weights_path.chmod(model_card_path.stat().st_mode)  # safetensors ignores the umask and sets 0600
    return output_directory


def _configure_classifier(hf_config: Any, target: Target, pad_token_id: int) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    hf_config.id2label = dict(enumerate(target.output_names))
    hf_config.label2id = {name: index for index, name in enumerate(target.output_names)}
    hf_config.problem_type = get_target_format(target).problem_type
    hf_config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[hf_config.model_type]]
    hf_config.vocab_size += len(CONTROL_TOKENS)
    hf_config.pad_token_id = pad_token_id


def _configure_language_model(hf_config: Any, hf_tokenizer: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    hf_config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[hf_config.model_type]]
    hf_config.bos_token_id = hf_tokenizer.bos_token_id
    hf_config.eos_token_id = hf_tokenizer.eos_token_id


def _build_classifier_state_dict(run: Run, family: ModelFamily) -> dict[str, torch.Tensor]:
    head_weight = run.model.head.weight.detach() * run.target.output_scale
    return {"score.weight": head_weight, **build_hf_state_dict(run.model.decoder, family, for_classifier=True)}
