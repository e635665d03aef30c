"""Converts the `DecoderConfig` fields that have no single key in a transformers config.

A `read_` function returns `DecoderConfig` fields, and its `write_` counterpart returns config keys. The latter need not
reject what it cannot represent, since `ModelFamily.build_hf_config` verifies the round trip.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from finetune.architecture.config import DecoderConfig
from finetune.architecture.patterns import SlidingWindowPattern
from finetune.errors import UserError

ConfigFields = dict[str, Any]

FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"  # the values of `layer_types`
_THRESHOLD_KEYS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


def _validate_value(key: str, value: object, *supported_values: object) -> None:
    if value not in supported_values:
        raise UserError(f"model: its config sets {key}={value!r}, which is not implemented.")


def _find_shortest_cycle[T](values: Sequence[T]) -> tuple[T, ...]:
    """Return the shortest prefix whose repetition gives `values`."""
    periods = range(1, len(values) + 1)
    return next(tuple(values[:period]) for period in periods if values[period:] == values[:-period])


def _read_rope_parameters(parameters: Mapping[str, Any]) -> ConfigFields:
    rope_type = parameters["rope_type"]
    _validate_value("rope_type", rope_type, "default", "linear", "llama3", "yarn")
    fields: ConfigFields = {"rotary_base": float(parameters["rope_theta"])}
    if rope_type == "default":
        return fields
    factor = parameters["factor"]
    if factor is None:
        raise UserError(f"model: its config sets rope_type='{rope_type}' with factor=None, which is not implemented.")
    fields |= {"rotary_scaling": rope_type, "rotary_factor": float(factor)}
    if rope_type in _THRESHOLD_KEYS:
        keys_and_defaults = zip(_THRESHOLD_KEYS[rope_type], DecoderConfig.rotary_thresholds, strict=True)
        fields["rotary_thresholds"] = tuple(float(parameters.get(key) or default) for key, default in keys_and_defaults)
        fields["rotary_original_context"] = parameters["original_max_position_embeddings"]
    if rope_type == "yarn":
        _validate_value("mscale_all_dim", parameters.get("mscale_all_dim"), None, 0)
        _validate_value("truncate", parameters.get("truncate", True), True)
        fields["rotary_amplitude"] = float(parameters.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1)))
    return fields


def _write_rope_parameters(config: DecoderConfig) -> ConfigFields:
    scaling = config.rotary_scaling
    parameters: ConfigFields = {"rope_type": "default", "rope_theta": config.rotary_base}
    if scaling != "none":
        parameters |= {"rope_type": scaling, "factor": config.rotary_factor}
    if scaling in _THRESHOLD_KEYS:
        parameters |= zip(_THRESHOLD_KEYS[scaling], config.rotary_thresholds, strict=True)
        parameters["original_max_position_embeddings"] = config.rotary_original_context
    if scaling == "yarn":
        parameters["attention_factor"] = config.rotary_amplitude
    return parameters


def read_partial_rotary_config(hf_config: Any) -> ConfigFields:
    head_dim = hf_config.hidden_size // hf_config.num_attention_heads
    _validate_value("head_dim", getattr(hf_config, "head_dim", None), None, head_dim)
    rotary_width = int(head_dim * hf_config.rope_parameters["partial_rotary_factor"])
    return {**_read_rope_parameters(hf_config.rope_parameters), "rotary_width": rotary_width}


def write_partial_rotary_config(config: DecoderConfig) -> ConfigFields:
    rotary_fraction = config.rotary_width / config.head_width
    return {"rope_parameters": {**_write_rope_parameters(config), "partial_rotary_factor": rotary_fraction}}


def _get_window_size(config: DecoderConfig) -> int | None:
    """Return the size of the first sliding window in `config`, if it has one."""
    components = (component for index in range(config.layers) for component in config.get_attention_pattern(index))
    return next((component.size for component in components if isinstance(component, SlidingWindowPattern)), None)


def _read_layer_types(hf_config: Any) -> ConfigFields:
    pattern_names = {FULL_ATTENTION: "dense"}
    if hf_config.sliding_window:
        pattern_names[SLIDING_ATTENTION] = f"band:{hf_config.sliding_window}"
    for layer_type in hf_config.layer_types:
        _validate_value("layer_types", layer_type, *pattern_names)
    return {"attention": _find_shortest_cycle([pattern_names[layer_type] for layer_type in hf_config.layer_types])}


def _write_layer_types(config: DecoderConfig) -> ConfigFields:
    patterns = map(config.get_attention_pattern, range(config.layers))
    layer_types = [SLIDING_ATTENTION if pattern else FULL_ATTENTION for pattern in patterns]
    return {"layer_types": layer_types, "sliding_window": _get_window_size(config)}


def read_neo_config(hf_config: Any) -> ConfigFields:
    pattern_names = {"global": "dense", "local": f"band:{hf_config.window_size}"}
    return {"attention": tuple(pattern_names[layer_type] for layer_type in hf_config.attention_layers)}


def write_neo_config(config: DecoderConfig) -> ConfigFields:
    layer_types = ["local" if config.get_attention_pattern(index) else "global" for index in range(config.layers)]
    return {"attention_types": [[layer_types, 1]], "window_size": _get_window_size(config) or 256}


def read_neox_config(hf_config: Any) -> ConfigFields:
    return {
        **read_partial_rotary_config(hf_config),
        "block": "parallel" if hf_config.use_parallel_residual else "sequential",
    }


def write_neox_config(config: DecoderConfig) -> ConfigFields:
    return {**write_partial_rotary_config(config), "use_parallel_residual": config.block == "parallel"}


def read_opt_config(hf_config: Any) -> ConfigFields:
    _validate_value("word_embed_proj_dim", hf_config.word_embed_proj_dim, hf_config.hidden_size)
    return {"norm_position": "before" if hf_config.do_layer_norm_before else "after"}


def write_opt_config(config: DecoderConfig) -> ConfigFields:
    return {"do_layer_norm_before": config.norm_position == "before"}


def read_llama_config(hf_config: Any) -> ConfigFields:
    return {**_read_rope_parameters(hf_config.rope_parameters), "head_width": getattr(hf_config, "head_dim", None) or 0}


def write_llama_config(config: DecoderConfig) -> ConfigFields:
    return {"rope_parameters": _write_rope_parameters(config), "head_dim": config.head_width}


def read_mistral_config(hf_config: Any) -> ConfigFields:
    window_size = hf_config.sliding_window
    return {**read_llama_config(hf_config), "attention": (f"band:{window_size}" if window_size else "dense",)}


def write_mistral_config(config: DecoderConfig) -> ConfigFields:
    return {**write_llama_config(config), "sliding_window": _get_window_size(config)}


def read_qwen_config(hf_config: Any) -> ConfigFields:
    return read_llama_config(hf_config) | _read_layer_types(hf_config)


def write_qwen_config(config: DecoderConfig) -> ConfigFields:
    has_window = _get_window_size(config) is not None
    return {**write_llama_config(config), **_write_layer_types(config), "use_sliding_window": has_window}


def read_smollm3_config(hf_config: Any) -> ConfigFields:
    # Despite its name, `no_rope_layers` is 1 for a layer that has the rotary embedding.
    rotary_types = ["global" if has_rotary else "none" for has_rotary in hf_config.no_rope_layers]
    return {**read_qwen_config(hf_config), "rotary_layers": _find_shortest_cycle(rotary_types)}


def write_smollm3_config(config: DecoderConfig) -> ConfigFields:
    has_rotary = [int(config.get_rotary_type(index) != "none") for index in range(config.layers)]
    return {**write_qwen_config(config), "no_rope_layers": has_rotary}


def read_gemma3_config(hf_config: Any) -> ConfigFields:
    _validate_value("use_bidirectional_attention", getattr(hf_config, "use_bidirectional_attention", None), False, None)
    local_parameters = hf_config.rope_parameters[SLIDING_ATTENTION]
    _validate_value(f"rope_parameters.{SLIDING_ATTENTION}.rope_type", local_parameters["rope_type"], "default")
    rotary_types = ["local" if layer_type == SLIDING_ATTENTION else "global" for layer_type in hf_config.layer_types]
    scale_width = hf_config.query_pre_attn_scalar
    return {
        **_read_rope_parameters(hf_config.rope_parameters[FULL_ATTENTION]),
        **_read_layer_types(hf_config),
        "rotary_layers": _find_shortest_cycle(rotary_types),
        "rotary_local_base": float(local_parameters["rope_theta"]),
        "attention_scale_width": 0 if scale_width == hf_config.head_dim else scale_width,
    }


def write_gemma3_config(config: DecoderConfig) -> ConfigFields:
    local_parameters = {"rope_type": "default", "rope_theta": config.rotary_local_base}
    return {
        **_write_layer_types(config),
        "sliding_window": _get_window_size(config) or config.context,  # transformers builds that mask in any case
        "rope_parameters": {FULL_ATTENTION: _write_rope_parameters(config), SLIDING_ATTENTION: local_parameters},
        "query_pre_attn_scalar": config.attention_scale_width or config.head_width,
    }
