"""Published architectures, for pre-training from random weights. GPT-3's weights are not public."""

from dataclasses import dataclass
from typing import Any

from finetune.architecture.families import GPT1, GPT2, GPT_J, ModelFamily

PRESET_PREFIX = "preset:"


@dataclass(frozen=True)
class Preset:
    """An architecture without weights.

    Attributes:
        family: The family that it is exported as.
        config_fields: The arguments of `DecoderConfig`.
        tokenizer: The Hub id of the model whose tokenizer it uses.
    """

    family: ModelFamily
    config_fields: dict[str, Any]
    tokenizer: str = "openai-community/gpt2"


def _build_config_fields(family: ModelFamily, layers: int, width: int, heads: int, **fields: Any) -> dict[str, Any]:
    return {"vocab_size": 50257, "layers": layers, "width": width, "heads": heads, **family.fixed_fields, **fields}


# (layers, width, heads)
_GPT2_SIZES = {"": (12, 768, 12), "-medium": (24, 1024, 16), "-large": (36, 1280, 20), "-xl": (48, 1600, 25)}
# The GPT-3 paper lists 24 heads for 1.3B and a width of 5140 for 13B, which contradict its head dimensions.
_GPT3_SIZES = {
    "125m": (12, 768, 12),
    "350m": (24, 1024, 16),
    "760m": (24, 1536, 16),
    "1.3b": (24, 2048, 16),
    "2.7b": (32, 2560, 32),
    "6.7b": (32, 4096, 32),
    "13b": (40, 5120, 40),
    "175b": (96, 12288, 96),
}
_GPT3_ATTENTION = ("dense", "band:256")  # the paper states no band width; this is GPT-Neo's

PRESETS = {
    "gpt1": Preset(
        GPT1, _build_config_fields(GPT1, 12, 768, 12, vocab_size=40478, context=512), "openai-community/openai-gpt"
    ),
    **{
        f"gpt2{suffix}": Preset(GPT2, _build_config_fields(GPT2, *dimensions, context=1024))
        for suffix, dimensions in _GPT2_SIZES.items()
    },
    **{
        f"gpt3-{name}": Preset(GPT2, _build_config_fields(GPT2, *dimensions, context=2048, attention=_GPT3_ATTENTION))
        for name, dimensions in _GPT3_SIZES.items()
    },
    "gptj-6b": Preset(
        GPT_J,
        _build_config_fields(GPT_J, 28, 4096, 16, vocab_size=50400, context=2048, rotary_width=64, tied_output=False),
    ),
}
