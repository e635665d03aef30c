"""Every config key that transformers reads is implemented, rejected, or listed here as irrelevant."""

import inspect
import json
import re
import shutil

import pytest
import transformers

from finetune import UserError
from finetune.architecture.families import FAMILIES, REQUIRED_CONFIG_VALUES
from finetune.jobs.model_spec import ModelSpec

IRRELEVANT_KEYS = {
    # Metadata, initialization and output format.
    *("model_type", "architectures", "transformers_version", "dtype", "initializer_range", "get_text_config"),
    *("return_dict", "output_attentions", "output_hidden_states", "is_encoder_decoder", "is_decoder"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    # Task heads, which are never loaded.
    *("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout", "hidden_dropout"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    *("summary_first_dropout", "summary_last_dropout"),
    # Implementation options that do not change the output.
    *("use_cache", "chunk_size_feed_forward", "reorder_and_upcast_attn", "pretraining_tp"),
    # Expanded into attention_layers, which is read.
    "attention_types",
    # Expanded into layer_types, sliding_window and no_rope_layers, which are read.
    *("use_sliding_window", "max_window_layers", "no_rope_layer_interval"),
    # Copied into rope_parameters, which is read.
    "partial_rotary_factor",
    # Read only by the multimodal classes in Gemma 3's module.
    *("text_config", "vision_config", "image_token_id", "mm_tokens_per_image"),
    # OPT's initialization, and its stochastic depth in training.
    *("init_std", "layerdrop"),
    # Llama's only dropout, from which the decoder's dropout probability is not derived.
    "attention_dropout",
}


class ConfigSpy:
    """Records the keys that are read from a transformers config."""

    def __init__(self, config):
        self._config, self.read_keys = config, set()

    def __getattr__(self, key):
        self.read_keys.add(self._config.attribute_map.get(key, key))
        return getattr(self._config, key)


def find_unhandled_keys(family, extra_source=""):
    config = transformers.AutoConfig.for_model(family.model_type)
    module = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    mask_functions = [value for name, value in vars(module).items() if re.fullmatch(r"create_\w+_mask", name)]
    source = "\n".join(map(inspect.getsource, [module, *mask_functions])) + extra_source
    matches = re.findall(r'\bconfig\.(\w+)|attr\((?:self\.)?config, "(\w+)', source)
    keys = {attribute or quoted_key for attribute, quoted_key in matches} | set(config.to_dict())
    spy = ConfigSpy(config)
    family.build_decoder_config(spy)
    handled_keys = {
        *spy.read_keys,
        *family.dropout_keys,
        *family.required_hf_values,
        *REQUIRED_CONFIG_VALUES,
        *IRRELEVANT_KEYS,
    }
    return {config.attribute_map.get(key, key) for key in keys if not key.startswith("_")} - handled_keys


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_config_key_is_handled(family):
    assert find_unhandled_keys(family) == set()


def test_new_config_key_is_detected():
    source = 'scores * self.config.logit_scale + getattr(config, "logit_bias", 0)'
    assert find_unhandled_keys(FAMILIES["gpt2"], source) == {"logit_scale", "logit_bias"}


@pytest.mark.parametrize(
    "family, key, value",
    [
        ("gpt2", "is_causal", False),
        ("llama", "is_causal", False),
        ("llama", "transformers_weights", "other.safetensors"),
        ("pythia", "head_dim", 16),
        ("opt", "word_embed_proj_dim", 16),
        ("opt", "_remove_final_layer_norm", True),
        ("phi", "qk_layernorm", True),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "use_bidirectional_attention", True),
    ],
)
def test_unimplemented_value_is_rejected(model_directory, tmp_path, family, key, value):
    config_path = shutil.copytree(model_directory(family), tmp_path / "model") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {key: value}))
    with pytest.raises(UserError, match=f"{key}={value!r}"):
        _ = ModelSpec(str(config_path.parent)).config
