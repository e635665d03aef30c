"""Read access to the LoRA layers that peft injects."""

from typing import Any, NamedTuple

from torch import Tensor, nn

ADAPTER_NAME = "default"


class LoraAdapter(NamedTuple):
    """The low-rank update `scale * x @ lora_a.T @ lora_b.T`."""

    lora_a: Tensor  # [rank, in_features]
    lora_b: Tensor  # [out_features, rank]
    scale: float


def split_adapter(layer: Any) -> tuple[nn.Linear, LoraAdapter | None]:
    """Return the base layer and the adapter of a peft LoRA layer, or a plain linear `layer` and None."""
    if isinstance(layer, nn.Linear):
        return layer, None
    lora_a, lora_b = layer.lora_A[ADAPTER_NAME].weight, layer.lora_B[ADAPTER_NAME].weight
    return layer.base_layer, LoraAdapter(lora_a, lora_b, layer.scaling[ADAPTER_NAME])
