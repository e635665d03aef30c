"""Validates a recipe's content against the schema, and reports every invalid key at once."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from finetune.errors import ErrorCollector, UserError, find_closest_match, format_names, format_suggestion
from finetune.recipe.schema import (
    SOURCE_TAGS,
    SPLITS,
    ArchitectureConfig,
    ConfigSection,
    DataConfig,
    HubSplit,
    LocalFilesConfig,
    LoraConfig,
    PromptConfig,
    Recipe,
    TrainConfig,
)
from finetune.transforms import TASKS

_SECTION_TYPES: dict[str, type[ConfigSection]] = {  # by key prefix
    "": Recipe,
    "train.": TrainConfig,
    "data.": DataConfig,
    "prompt.": PromptConfig,
    "lora.": LoraConfig,
    "architecture.": ArchitectureConfig,
    "data.makers.": LocalFilesConfig,
    **{f"data.{split}.": HubSplit for split in SPLITS},
}
_TRANSFORMERS_KEYS = {  # arguments of transformers and peft → the recipe key with the same meaning
    "learning_rate": "train.lr",
    "num_train_epochs": "train.epochs",
    "per_device_train_batch_size": "train.batch_size",
    "warmup_ratio": "train.warmup",
    "lr_scheduler_type": "train.schedule",
    "max_grad_norm": "train.clip",
    "eval_steps": "train.eval_every",
    "save_steps": "train.save_every",
    "metric_for_best_model": "train.metric",
    "early_stopping_patience": "train.patience",
    "gradient_checkpointing": "train.checkpoint_activations",
    "max_seq_length": "data.max_length",
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
}
_TYPE_MESSAGES = {"model_type": "should be a mapping of keys to values", "path_type": "should be a file path"}


def validate_recipe(content: dict[str, Any], errors: ErrorCollector) -> Recipe:
    """Build a recipe from the valid keys of `content`.

    Args:
        content: The merged recipe. Its invalid keys are deleted.
        errors: Receives a message for each invalid key.

    Returns:
        The recipe, with defaults in place of the invalid keys.

    Raises:
        UserError: With all messages in `errors`, if the valid keys do not form a recipe.
    """
    try:
        return Recipe.model_validate(content)
    except ValidationError as validation_error:
        for error in validation_error.errors():
            keys = [key for key in error["loc"] if key not in SOURCE_TAGS]
            errors.add(_format_error(error, [str(key) for key in keys]))
            _delete_key(content, keys)
            if keys[:2] == ["data", "train"]:  # stop here, or the caller would also report data.train as missing
                content.pop("data", None)
            is_misspelled_task = keys == ["task"] and isinstance(error["input"], str)
            if is_misspelled_task and (task := find_closest_match(error["input"], TASKS)):
                content["task"] = task
    try:
        return Recipe.model_validate(content)
    except ValidationError:
        raise UserError("\n".join(errors.messages)) from None


def _delete_key(content: Any, keys: list[Any]) -> None:
    while len(keys) > 1 and isinstance(content.get(keys[0]), dict):
        content, keys = content[keys[0]], keys[1:]
    if keys:
        content.pop(keys[0], None)


def _format_error(error: ErrorDetails, keys: list[str]) -> str:
    dotted_key, value = ".".join(keys), error["input"]
    if error["type"] == "extra_forbidden":
        return f"{dotted_key}: unknown key.{_format_key_suggestion(keys)}"
    if error["type"] == "missing":
        return f"{dotted_key}: this key is required."
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"]).rstrip(".")
        return f"{dotted_key}: {reason}." if dotted_key else f"{reason}."
    reason = _TYPE_MESSAGES.get(error["type"], error["msg"].replace("Input should", "should"))
    if not isinstance(value, str | int | float):
        return f"{dotted_key}: {reason}."
    choices = error["msg"].split("'")[1::2] if error["type"] == "literal_error" else []
    return f"{dotted_key}: {reason}, not {format_names([value])}.{format_suggestion(str(value), choices)}"


def _format_key_suggestion(keys: list[str]) -> str:
    """Suggest the same key in another section, or a similar key in this one. Otherwise list this section's keys."""
    *section_names, unknown_key = keys
    if unknown_key in _TRANSFORMERS_KEYS:
        return f" Did you mean '{_TRANSFORMERS_KEYS[unknown_key]}'?"
    for prefix, section_type in _SECTION_TYPES.items():
        if unknown_key in section_type.model_fields:
            return f" Did you mean '{prefix}{unknown_key}'?"
    section_prefix = "".join(f"{name}." for name in section_names)
    valid_keys = list(_SECTION_TYPES.get(section_prefix, ConfigSection).model_fields)
    return format_suggestion(unknown_key, valid_keys) or f" The valid keys are {format_names(valid_keys)}."
