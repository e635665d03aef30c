"""Models with random weights, and text with the length distributions of real datasets.

Each word of a synthetic text is a decimal token id, which the saved tokenizer maps to that one token.
"""

import copy
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from filelock import FileLock

from benchmarks.recipes import prepare_job, write_jsonl
from finetune.jobs.finetuning import FinetuningJob
from finetune.jobs.pretraining import PretrainingJob
from finetune.recipe.schema import LANGUAGE_MODELING

# Lengths in GPT-2 tokens, control tokens included, at each of QUANTILES.
QUANTILES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97, 1)
RTE_LENGTHS = (17, 33, 40, 45, 50, 56, 62, 73, 104, 134, 170, 291)  # RTE's training split
RACE_CONTEXT_LENGTHS = (92, 174, 198, 227, 261, 294, 317, 344, 373, 414, 460, 848)  # RACE's validation split
RACE_CHOICE_LENGTHS = (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 25)
SHORT_LENGTHS = (4, 8, 9, 10, 11, 12, 14, 16, 20, 25, 36, 80)  # single sentences
CHOICE_COUNT = 4
VALIDATION_ROW_COUNT = 4

SMALL_SIZES = {"vocab_size": 1001, "max_position_embeddings": 1024, "hidden_size": 128, "num_attention_heads": 2}
_GATED_SIZES = {"intermediate_size": 320, "num_key_value_heads": 1}
SMALL_FAMILIES = {  # family → transformers' model_type, and its config overrides
    "gpt1": ("openai-gpt", {}),
    "gpt2": ("gpt2", {}),
    "gpt_neo": ("gpt_neo", {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 24}),
    "gptj": ("gptj", {"hidden_size": 512, "rotary_dim": 64}),  # head_dim 256, as in GPT-J 6B
    "pythia": ("gpt_neox", {"intermediate_size": 512}),
    "llama": ("llama", _GATED_SIZES),
    "opt": ("opt", {"ffn_dim": 512}),
    "phi": ("phi", {"intermediate_size": 512}),
    "mistral": ("mistral", {**_GATED_SIZES, "sliding_window": 24}),
    "qwen2": ("qwen2", _GATED_SIZES),
    "qwen3": ("qwen3", _GATED_SIZES),
    "smollm3": ("smollm3", {**_GATED_SIZES, "no_rope_layer_interval": 2, "pad_token_id": None}),
    "gemma3": ("gemma3_text", {**_GATED_SIZES, "sliding_window": 24, "sliding_window_pattern": 2}),
}


def build_config(model_type: str, **options: object) -> transformers.PretrainedConfig:
    """Return the transformers config of `model_type` with `options`, and with BOS and EOS id 0."""
    return transformers.AutoConfig.for_model(model_type, bos_token_id=0, eos_token_id=0, **options)


def build_small_config(family: str) -> transformers.PretrainedConfig:
    """Return a two-layer config of `family`, a key of SMALL_FAMILIES."""
    model_type, overrides = SMALL_FAMILIES[family]
    return build_config(model_type, **SMALL_SIZES | {"num_hidden_layers": 2} | overrides)


def save_model(
    config: transformers.PretrainedConfig, model_directory: Path, device: str, repeat_block: bool = False
) -> Path:
    """Save random bf16 weights and a tokenizer, unless `model_directory` has them. Safe to call from several processes.

    Args:
        config: The architecture.
        model_directory: The output directory.
        device: The device on which the weights are initialized.
        repeat_block: Initialize one block and store it for every layer, which is faster for billions of parameters.

    Returns:
        `model_directory`.
    """
    tokenizer_path = model_directory / "tokenizer.json"  # written last
    with FileLock(f"{model_directory}.lock"):
        if tokenizer_path.exists():
            return model_directory
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        initialized_config = copy.deepcopy(config)
        if repeat_block:
            initialized_config.num_hidden_layers = 1
            if layer_types := getattr(config, "layer_types", None):
                initialized_config.layer_types = layer_types[:1]
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(initialized_config, dtype=torch.bfloat16)
        model.save_pretrained(model_directory)
        if repeat_block:
            _repeat_first_block(model_directory, config.num_hidden_layers)
            config.save_pretrained(model_directory)
        vocabulary = {str(token_id): token_id for token_id in range(config.vocab_size)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(tokenizer_path))
    return model_directory


def _repeat_first_block(model_directory: Path, layer_count: int) -> None:
    """Convert a one-layer checkpoint to a sharded checkpoint of `layer_count` identical layers."""
    first_shard = (model_directory / "model.safetensors").rename(model_directory / "layer-0.safetensors")
    tensors = safetensors.torch.load_file(first_shard)
    weight_map = dict.fromkeys(tensors, first_shard.name)
    for layer_index in range(1, layer_count):
        shard = {name.replace(".0.", f".{layer_index}."): tensor for name, tensor in tensors.items() if ".0." in name}
        shard_name = f"layer-{layer_index}.safetensors"
        safetensors.torch.save_file(shard, model_directory / shard_name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, shard_name)
    index = {"metadata": {}, "weight_map": weight_map}
    (model_directory / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")


def sample_lengths(length_quantiles: Sequence[int], example_count: int, group_size: int = 1) -> np.ndarray:
    """Return `example_count` sorted lengths from the distribution that has `length_quantiles` at QUANTILES.

    Each group of `group_size` lengths is one length-sorted batch of a dataset with 2,500 rows or more. A baseline
    that sorts a short sample by length then pads no more than it would on the whole dataset.
    """
    group_index, index_in_group = np.divmod(np.arange(example_count), group_size)
    group_centers = (group_index + 0.5) * group_size / example_count
    offsets = (index_in_group - (group_size - 1) / 2) / max(example_count, 2500)
    return np.interp(group_centers + offsets, QUANTILES, length_quantiles).round().astype(int)


def generate_rows(task: str, lengths: Sequence[int], vocab_size: int, seed: int) -> list[dict]:
    """Return one labeled row of `task` for each of `lengths`, in random order.

    A length counts the tokens of a sequence with its control tokens; in multiple choice, of the shared context.
    """
    generator = np.random.default_rng(seed)

    def generate_text(token_count: float) -> str:
        return " ".join(map(str, generator.integers(vocab_size, size=max(1, round(token_count))).tolist()))

    def generate_row(index: int, length: int) -> dict:
        if task == LANGUAGE_MODELING:
            return {"text": generate_text(length - 2)}
        if task == "classification":
            return {"text": generate_text(length - 2), "label": index % 2}
        if task == "multiple_choice":
            choice_lengths = np.interp(generator.random(CHOICE_COUNT), QUANTILES, RACE_CHOICE_LENGTHS)
            choices = [generate_text(choice_length - 1) for choice_length in choice_lengths]
            return {"context": generate_text(length - 2), "choices": choices, "label": index % CHOICE_COUNT}
        text_a = generate_text((length - 3) // 2)
        text_b = generate_text((length - 2) // 2)
        if task == "entailment":
            return {"premise": text_a, "hypothesis": text_b, "label": index % 2}
        return {"text_a": text_a, "text_b": text_b, "label": generator.random()}

    return [generate_row(index, length) for index, length in enumerate(generator.permutation(lengths).tolist())]


def read_vocab_size(model_directory: Path) -> int:
    """Return `vocab_size` from the config.json in `model_directory`."""
    return json.loads((model_directory / "config.json").read_bytes())["vocab_size"]


def write_recipe(
    model_directory: Path,
    task: str,
    length_quantiles: Sequence[int],
    train_row_count: int,
    validation_row_count: int = VALIDATION_ROW_COUNT,
    group_size: int = 1,
) -> Path:
    """Write recipe.yaml, train.jsonl and validation.jsonl to a new sibling of `model_directory`.

    Returns:
        The path of recipe.yaml.
    """
    output_directory = Path(tempfile.mkdtemp(dir=model_directory.parent))
    vocab_size = read_vocab_size(model_directory)
    split_lengths = {
        "train": sample_lengths(length_quantiles, train_row_count, group_size),
        "validation": sample_lengths(length_quantiles, validation_row_count),
    }
    data = {
        split: str(write_jsonl(output_directory / f"{split}.jsonl", generate_rows(task, lengths, vocab_size, seed)))
        for seed, (split, lengths) in enumerate(split_lengths.items())
    }
    recipe_path = output_directory / "recipe.yaml"
    recipe_path.write_text(json.dumps({"model": str(model_directory), "task": task, "data": data}), encoding="utf-8")
    return recipe_path


def build_job(
    model_directory: Path,
    task: str,
    row_count: int,
    length_quantiles: Sequence[int],
    overrides: Sequence[str],
    group_size: int = 1,
) -> FinetuningJob | PretrainingJob:
    """Return a job with `row_count` synthetic training rows, read from files as a user's data would be."""
    recipe_path = write_recipe(model_directory, task, length_quantiles, row_count, group_size=group_size)
    return prepare_job(recipe_path, overrides, is_pretraining=task == LANGUAGE_MODELING)
