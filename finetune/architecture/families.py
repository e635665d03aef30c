"""Model families: how each transformers `model_type` names its config keys and its weights.

Loading and export use the same tables.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from finetune.architecture import conversions
from finetune.architecture.config import DecoderConfig
from finetune.errors import UserError, format_names

_COMMON_KEY_MAP = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "tied_output": "tie_word_embeddings",
}
_ACTIVATIONS = {  # transformers' name → `Activation`
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

# Config key → the only supported value, in every family.
REQUIRED_CONFIG_VALUES = {
    "is_causal": True,
    "quantization_config": None,
    "auto_map": None,
    "transformers_weights": None,
}
LONG_CONTEXT_PRETRAINING_LENGTH = 2048  # the context of GPT-3 and GPT-J


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """The mapping between the decoder and one transformers architecture.

    Attributes:
        model_type: The `model_type` in config.json.
        dropout: The dropout probability of a preset, or of a config.json or a run that records none.
        dropout_keys: The config keys that the decoder's one dropout probability sets, residual dropout first.
        has_long_context: Whether the family's context is too long to be the default sequence length of pre-training.
        fixed_fields: The `DecoderConfig` fields that are constant in the family.
        config_key_map: `DecoderConfig` field → config key.
        activation_map: transformers' activation name → `Activation`.
        from_hf_config: Computes the `DecoderConfig` fields that have no config key of their own.
        to_hf_config: The inverse of `from_hf_config`.
        required_hf_values: Config key → its only supported value.
        weight_prefix: The prefix of the base model's tensor names in a checkpoint that has a head.
        layer_prefix: The name of the list of blocks.
        weight_name_map: Module or parameter name → transformers' name, outside the blocks.
        block_weight_name_map: The same within a block. A tuple names separate query, key and value projections.
        transposed: Whether the blocks' matrices are stored as [in_features, out_features].
        qkv_by_head: Whether the fused projection is ordered [head, qkv, head_dim] and not [qkv, head, head_dim].
        norm_weight_offset: What transformers' model adds to each stored norm weight before it multiplies by it.
    """

    model_type: str
    dropout: float = 0.0
    dropout_keys: tuple[str, ...] = ()
    has_long_context: bool = False

    fixed_fields: Mapping[str, Any] = field(default_factory=dict)
    config_key_map: Mapping[str, str]
    activation_map: Mapping[str, str] = field(default_factory=lambda: _ACTIVATIONS)
    from_hf_config: Callable[[Any], dict[str, Any]] = lambda hf_config: {}
    to_hf_config: Callable[[DecoderConfig], dict[str, Any]] = lambda config: {}
    required_hf_values: Mapping[str, object] = field(default_factory=dict)

    weight_prefix: str = "transformer."
    layer_prefix: str = "h"
    weight_name_map: Mapping[str, str]
    block_weight_name_map: Mapping[str, str | tuple[str, ...]]
    transposed: bool = False
    qkv_by_head: bool = False
    norm_weight_offset: float = 0.0

    @property
    def embedding_weight_name(self) -> str:
        return f"{self.weight_name_map['tokens']}.weight"

    @property
    def output_weight_name(self) -> str:
        return f"{self.weight_name_map['untied_output']}.weight"

    def get_dropout(self, config_json: Mapping[str, Any]) -> float:
        """Return the residual dropout probability in `config_json`, or the family's if it has none.

        Weights that were pre-trained without residual dropout fine-tune poorly with it.
        """
        dropout_p = config_json.get(self.dropout_keys[0]) if self.dropout_keys else None
        return float(dropout_p) if isinstance(dropout_p, int | float) else self.dropout

    def get_pretraining_length(self, config: DecoderConfig) -> int:
        """Return pre-training's default `data.max_length`: `config.context`, capped for a long-context model."""
        is_long_context = self.has_long_context or config.rotary_scaling != "none"
        return min(config.context, LONG_CONTEXT_PRETRAINING_LENGTH) if is_long_context else config.context

    def build_decoder_config(self, hf_config: Any) -> DecoderConfig:
        """Convert a transformers config to a `DecoderConfig`.

        Args:
            hf_config: The model's `PreTrainedConfig`.

        Returns:
            The config of a decoder that computes the same function.

        Raises:
            UserError: If `hf_config` sets a value that the decoder does not implement.
        """
        key_map = {**_COMMON_KEY_MAP, **self.config_key_map}
        values = {field_name: getattr(hf_config, key) for field_name, key in key_map.items()}
        hf_activation = values["activation"]
        if hf_activation not in self.activation_map:
            raise UserError(
                f"model: the activation '{hf_activation}' is not implemented. "
                f"The supported activations are {format_names(self.activation_map)}."
            )
        values["activation"] = self.activation_map[hf_activation]
        return DecoderConfig(**self.fixed_fields, **values, **self.from_hf_config(hf_config))

    def build_hf_config(self, config: DecoderConfig, dropout: float | None = None) -> Any:
        """Convert a `DecoderConfig` to a transformers config.

        Args:
            config: The decoder's config.
            dropout: The dropout probability. By default, the family's.

        Returns:
            The `PreTrainedConfig` of a model that computes the same function.

        Raises:
            UserError: If the family cannot represent a field of `config`.
        """
        from transformers import AutoConfig

        key_map = {**_COMMON_KEY_MAP, **self.config_key_map}
        values = {key: getattr(config, field_name) for field_name, key in key_map.items()}
        hf_activations = [hf_name for hf_name, name in self.activation_map.items() if name == config.activation]
        # An unsupported activation gets a placeholder, and is reported by the round trip below.
        values[key_map["activation"]] = (hf_activations or list(self.activation_map))[0]
        values |= self.to_hf_config(config) | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
        values |= dict.fromkeys(self.dropout_keys, self.dropout if dropout is None else dropout)
        aliases = AutoConfig.for_model(self.model_type).attribute_map
        values = {aliases.get(key, key): value for key, value in values.items()}
        hf_config = AutoConfig.for_model(self.model_type, **values)
        if unsupported_fields := config.get_changed_fields(self.build_decoder_config(hf_config)):
            formatted_fields = ", ".join(f"{name}={getattr(config, name)}" for name in unsupported_fields)
            raise UserError(f"transformers' {self.model_type} model cannot represent {formatted_fields}.")
        return hf_config


_GPT_KEY_MAP = {"mlp_width": "n_inner", "norm_eps": "layer_norm_epsilon", "activation": "activation_function"}
_GPT_DROPOUT_KEYS = ("resid_pdrop", "embd_pdrop", "attn_pdrop")
_GPT_WEIGHT_NAMES = {"tokens": "wte", "positions": "wpe.weight", "final_norm": "ln_f", "untied_output": "lm_head"}
_GPT_BLOCK_WEIGHT_NAMES = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_NEOX_NORM_NAMES = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_MLP_KEY_MAP = {"mlp_width": "intermediate_size", "activation": "hidden_act"}
_ATTENTION_BIAS_KEY_MAP = {"qkv_bias": "attention_bias", "attention_out_bias": "attention_bias"}
_LLAMA_KEY_MAP = {**_MLP_KEY_MAP, "norm_eps": "rms_norm_eps", "kv_heads": "num_key_value_heads"}


def _map_attention_projections(hf_module_name: str, output_name: str) -> dict[str, str | tuple[str, ...]]:
    return {
        "attention.qkv": tuple(f"{hf_module_name}.{projection}_proj" for projection in "qkv"),
        "attention.out": f"{hf_module_name}.{output_name}",
    }


GPT1 = ModelFamily(
    model_type="openai-gpt",
    dropout=0.1,
    dropout_keys=_GPT_DROPOUT_KEYS,
    fixed_fields={"norm_position": "after"},
    config_key_map={"norm_eps": "layer_norm_epsilon", "activation": "afn"},
    activation_map={"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"},
    weight_name_map={**_GPT_WEIGHT_NAMES, "tokens": "tokens_embed", "positions": "positions_embed.weight"},
    block_weight_name_map=_GPT_BLOCK_WEIGHT_NAMES,
    transposed=True,
)
GPT2 = ModelFamily(
    model_type="gpt2",
    dropout=0.1,
    dropout_keys=_GPT_DROPOUT_KEYS,
    config_key_map={**_GPT_KEY_MAP, "scale_attention": "scale_attn_weights"},
    required_hf_values={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    weight_name_map=_GPT_WEIGHT_NAMES,
    block_weight_name_map=_GPT_BLOCK_WEIGHT_NAMES,
    transposed=True,
)
GPT_NEO = ModelFamily(
    model_type="gpt_neo",
    dropout_keys=("resid_dropout", "embed_dropout", "attention_dropout"),
    fixed_fields={"scale_attention": False, "fp32_attention": True, "qkv_bias": False},
    config_key_map={**_GPT_KEY_MAP, "mlp_width": "intermediate_size"},
    from_hf_config=conversions.read_neo_config,
    to_hf_config=conversions.write_neo_config,
    weight_name_map=_GPT_WEIGHT_NAMES,
    block_weight_name_map={**_GPT_BLOCK_WEIGHT_NAMES, **_map_attention_projections("attn.attention", "out_proj")},
)
GPT_J = ModelFamily(
    model_type="gptj",
    dropout_keys=_GPT_DROPOUT_KEYS,
    fixed_fields={
        "positions": "rotary",
        "rotary_layout": "interleaved",
        "block": "parallel_one_norm",
        "qkv_bias": False,
        "attention_out_bias": False,
        "output_bias": True,
    },
    config_key_map={**_GPT_KEY_MAP, "rotary_width": "rotary_dim"},
    required_hf_values={"tie_word_embeddings": False},
    weight_name_map=_GPT_WEIGHT_NAMES,
    block_weight_name_map={
        **_GPT_BLOCK_WEIGHT_NAMES,
        **_map_attention_projections("attn", "out_proj"),
        "mlp.up": "mlp.fc_in",
        "mlp.down": "mlp.fc_out",
    },
)
GPT_NEOX = ModelFamily(
    model_type="gpt_neox",
    dropout_keys=("hidden_dropout", "attention_dropout"),
    fixed_fields={"positions": "rotary", "fp32_attention": True},
    config_key_map={**_MLP_KEY_MAP, **_ATTENTION_BIAS_KEY_MAP, "norm_eps": "layer_norm_eps"},
    from_hf_config=conversions.read_neox_config,
    to_hf_config=conversions.write_neox_config,
    weight_prefix="gpt_neox.",
    layer_prefix="layers",
    weight_name_map={"tokens": "embed_in", "final_norm": "final_layer_norm", "untied_output": "embed_out"},
    block_weight_name_map={
        **_NEOX_NORM_NAMES,
        "attention.qkv": "attention.query_key_value",
        "attention.out": "attention.dense",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
    qkv_by_head=True,
)
OPT = ModelFamily(
    model_type="opt",
    dropout=0.1,
    dropout_keys=("dropout", "attention_dropout"),
    fixed_fields={"position_offset": 2},
    config_key_map={
        "mlp_width": "ffn_dim",
        "activation": "activation_function",
        **dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias"], "enable_bias"),
    },
    from_hf_config=conversions.read_opt_config,
    to_hf_config=conversions.write_opt_config,
    required_hf_values={"layer_norm_elementwise_affine": True, "_remove_final_layer_norm": False},
    weight_prefix="model.",
    layer_prefix="decoder.layers",
    weight_name_map={
        "tokens": "decoder.embed_tokens",
        "positions": "decoder.embed_positions.weight",
        "final_norm": "decoder.final_layer_norm",
        "untied_output": "lm_head",
    },
    block_weight_name_map={
        **_map_attention_projections("self_attn", "out_proj"),
        "attention_norm": "self_attn_layer_norm",
        "mlp_norm": "final_layer_norm",
        "mlp.up": "fc1",
        "mlp.down": "fc2",
    },
)
PHI = ModelFamily(
    model_type="phi",
    dropout_keys=("resid_pdrop", "embd_pdrop", "attention_dropout"),
    fixed_fields={"positions": "rotary", "block": "parallel_one_norm", "output_bias": True},
    config_key_map={**_MLP_KEY_MAP, "norm_eps": "layer_norm_eps", "kv_heads": "num_key_value_heads"},
    from_hf_config=conversions.read_partial_rotary_config,
    to_hf_config=conversions.write_partial_rotary_config,
    required_hf_values={"tie_word_embeddings": False, "qk_layernorm": False},
    weight_prefix="model.",
    layer_prefix="layers",
    weight_name_map={"tokens": "embed_tokens", "final_norm": "final_layernorm", "untied_output": "lm_head"},
    block_weight_name_map={
        **_map_attention_projections("self_attn", "dense"),
        "attention_norm": "input_layernorm",
        "mlp.up": "mlp.fc1",
        "mlp.down": "mlp.fc2",
    },
)
LLAMA = ModelFamily(
    model_type="llama",
    fixed_fields={"positions": "rotary", "norm": "rms", "gated_mlp": True},
    config_key_map={**_LLAMA_KEY_MAP, **_ATTENTION_BIAS_KEY_MAP, "mlp_bias": "mlp_bias"},
    from_hf_config=conversions.read_llama_config,
    to_hf_config=conversions.write_llama_config,
    required_hf_values={"rope_interleaved": False, "partial_rotary_factor": 1},
    weight_prefix="model.",
    layer_prefix="layers",
    weight_name_map={"tokens": "embed_tokens", "final_norm": "norm", "untied_output": "lm_head"},
    block_weight_name_map={
        **_NEOX_NORM_NAMES,
        **_map_attention_projections("self_attn", "o_proj"),
        **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("up", "gate", "down")},
    },
)
MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    has_long_context=True,
    fixed_fields={**LLAMA.fixed_fields, "qkv_bias": False, "attention_out_bias": False, "mlp_bias": False},
    config_key_map=_LLAMA_KEY_MAP,
    from_hf_config=conversions.read_mistral_config,
    to_hf_config=conversions.write_mistral_config,
    required_hf_values={**LLAMA.required_hf_values, "layer_types": None},  # with those, transformers loads Ministral
)
QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    has_long_context=True,
    fixed_fields={**LLAMA.fixed_fields, "attention_out_bias": False, "mlp_bias": False},
    config_key_map=_LLAMA_KEY_MAP,
    from_hf_config=conversions.read_qwen_config,
    to_hf_config=conversions.write_qwen_config,
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    has_long_context=True,
    fixed_fields={**LLAMA.fixed_fields, "qk_norm": True, "mlp_bias": False},
    config_key_map={**_LLAMA_KEY_MAP, **_ATTENTION_BIAS_KEY_MAP},
    block_weight_name_map={
        **LLAMA.block_weight_name_map,
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
    },
)
SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    has_long_context=True,
    from_hf_config=conversions.read_smollm3_config,
    to_hf_config=conversions.write_smollm3_config,
)
GEMMA3 = replace(
    QWEN3,
    model_type="gemma3_text",
    has_long_context=True,
    fixed_fields={**QWEN3.fixed_fields, "sandwich_norm": True, "scale_embeddings": True},
    config_key_map={**QWEN3.config_key_map, "activation": "hidden_activation", "head_width": "head_dim"},
    activation_map={"gelu_pytorch_tanh": "gelu_tanh", **_ACTIVATIONS},  # the first name is the one exported
    from_hf_config=conversions.read_gemma3_config,
    to_hf_config=conversions.write_gemma3_config,
    required_hf_values={**LLAMA.required_hf_values, "attn_logit_softcapping": None, "final_logit_softcapping": None},
    block_weight_name_map={
        **QWEN3.block_weight_name_map,
        "attention.output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp.output_norm": "post_feedforward_layernorm",
    },
    norm_weight_offset=1.0,
)
FAMILIES = {
    family.model_type: family
    for family in (GPT1, GPT2, GPT_NEO, GPT_J, GPT_NEOX, OPT, PHI, LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3, GEMMA3)
}


def get_model_family(model_name: str, config_json: Mapping[str, Any]) -> ModelFamily:
    """Return the family of the model `model_name`. Raise `UserError` if its `model_type` is not supported."""
    model_type = config_json.get("model_type")
    if model_type not in FAMILIES:
        raise UserError(
            f"model: '{model_name}' is a '{model_type}' model. The supported families are {format_names(FAMILIES)}."
        )
    return FAMILIES[model_type]


def validate_config_values(model_name: str, config_json: Mapping[str, Any]) -> None:
    """Raise `UserError` if `config_json` sets a value that the decoder does not implement."""
    required_values = {**get_model_family(model_name, config_json).required_hf_values, **REQUIRED_CONFIG_VALUES}
    for key, required_value in required_values.items():
        if config_json.get(key, required_value) != required_value:
            raise UserError(f"model: '{model_name}' sets {key}={config_json[key]!r}, which is not implemented.")
