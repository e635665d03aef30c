from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from finetune import UserError
from finetune.architecture.families import FAMILIES, LLAMA
from finetune.model.rotary import RotaryEmbedding
from tests.support import tiny

LLAMA3_SCALING = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN_SCALING = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def build_scaled_config(rope_scaling):
    """Use the keys of published configs, which predate `rope_parameters`."""
    return transformers.LlamaConfig(max_position_embeddings=131072, rope_theta=5e5, rope_scaling=dict(rope_scaling))


@pytest.mark.parametrize(
    "rope_scaling",
    [LLAMA3_SCALING | {"original_max_position_embeddings": 8192}, YARN_SCALING, {"type": "linear", "factor": 8.0}],
    ids=["llama3", "yarn", "linear"],
)
def test_rotary_scaling_equals_transformers_at_full_size(rope_scaling):
    hf_config, position_ids = build_scaled_config(rope_scaling), torch.arange(0, 2048, 89)
    rotary = RotaryEmbedding.from_positions(position_ids, LLAMA.build_decoder_config(hf_config))
    expected_tables = LlamaRotaryEmbedding(hf_config)(torch.zeros(1), position_ids[None])
    for actual, expected in zip((rotary.cos, rotary.sin), expected_tables, strict=True):
        assert_close(actual[:, 0], expected[0, :, :64], rtol=0, atol=1e-5)


@pytest.mark.parametrize("key, value", [("truncate", False), ("mscale_all_dim", 0.7)])
def test_unimplemented_yarn_option_is_rejected(key, value):
    with pytest.raises(UserError, match=f"{key}={value}"):
        LLAMA.build_decoder_config(build_scaled_config(YARN_SCALING | {key: value}))


@pytest.mark.parametrize("layer_count", [1, 2, 5])
@pytest.mark.parametrize("name", ["opt", "mistral", "qwen2", "smollm3", "gemma3"])
def test_exported_config_round_trips_at_any_depth(tmp_path, name, layer_count):
    hf_config = tiny.CONFIGS[name]()
    family = FAMILIES[hf_config.model_type]
    config = replace(family.build_decoder_config(hf_config), layers=layer_count)
    family.build_hf_config(config).save_pretrained(tmp_path)
    assert (
        config.get_changed_fields(family.build_decoder_config(transformers.AutoConfig.from_pretrained(tmp_path))) == []
    )


@pytest.mark.parametrize(
    "name, field_name, value",
    [("mistral", "attention", ("dense", "band:5")), ("qwen3", "qk_norm", False), ("llama", "rotary_layers", ("none",))],
)
def test_export_names_the_field_that_the_family_lacks(name, field_name, value):
    hf_config = tiny.CONFIGS[name]()
    family = FAMILIES[hf_config.model_type]
    with pytest.raises(UserError, match=f"cannot represent {field_name}="):
        family.build_hf_config(replace(family.build_decoder_config(hf_config), **{field_name: value}))
