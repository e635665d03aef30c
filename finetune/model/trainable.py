"""Freezes a decoder's parameters, adds and merges LoRA adapters, and casts frozen weights."""

import re
from dataclasses import dataclass
from typing import Literal, Protocol, cast

import torch
from torch import nn

from finetune.errors import UserError
from finetune.model.decoder import Block, Decoder
from finetune.model.embedding import TokenEmbedding, get_control_parameters
from finetune.model.quantization import QuantizedLinear


class LoraSettings(Protocol):
    """A recipe's `lora` section."""

    rank: int
    alpha: float | None
    targets: Literal["attention", "all"]
    base_bits: Literal[4, 8] | None


@dataclass(frozen=True)
class TrainableConfig:
    """Selects the trainable parameters. By default, all are trainable.

    Attributes:
        lora: If set, only adapters and control tokens are trainable.
        freeze: The number of lowest layers to freeze together with the input embeddings, or "all".
    """

    lora: LoraSettings | None = None
    freeze: int | Literal["all"] = 0

    @property
    def bits(self) -> int | None:
        """The bit width of the quantized base weights, or None if they are not quantized."""
        return self.lora.base_bits if self.lora else None

    def freeze_parameters(self, decoder: Decoder) -> None:
        """Set `requires_grad` on the parameters of `decoder`. Raise `UserError` if `freeze` leaves no layer."""
        if self.freeze == "all" or self.lora:
            decoder.requires_grad_(False)
        if self.freeze == "all":
            return
        if self.freeze >= len(decoder.blocks):
            raise UserError(
                f"train.freeze is {self.freeze}, but the model has {len(decoder.blocks)} layers. "
                "Lower train.freeze, or set train.freeze=all."
            )
        for parameter in get_control_parameters(decoder):
            parameter.requires_grad_(True)
        if self.freeze:
            decoder.tokens.requires_grad_(False)
            decoder.blocks[: self.freeze].requires_grad_(False)
            if decoder.positions is not None:
                decoder.positions.requires_grad_(False)

    def add_adapters(self, decoder: Decoder) -> None:
        """Inject fp32 LoRA adapters into the unfrozen blocks of `decoder`, if `lora` is set."""
        if self.lora is None:
            return
        from peft import LoraConfig, inject_adapter_in_model

        trainable_parameters = [parameter for parameter in decoder.parameters() if parameter.requires_grad]
        blocks = cast(list[Block], list(decoder.blocks))[int(self.freeze) :]
        parent_modules = blocks if self.lora.targets == "all" else [block.attention for block in blocks]
        target_layers = {
            module
            for parent_module in parent_modules
            for module in parent_module.modules()
            if isinstance(module, nn.Linear)
        }
        # peft matches a pattern against whole module names, and a list against their suffixes.
        target_pattern = "|".join(
            re.escape(name) for name, module in decoder.named_modules() if module in target_layers
        )
        lora_config = LoraConfig(r=self.lora.rank, lora_alpha=self.lora.alpha, target_modules=target_pattern)
        inject_adapter_in_model(lora_config, decoder)
        for parameter in trainable_parameters:  # peft freezes everything except the adapters
            parameter.requires_grad_(True)
        for parameter in decoder.parameters():  # peft creates adapters in the dtype of their base layer
            if parameter.requires_grad:
                parameter.data = parameter.data.float()


def cast_frozen_weights(decoder: Decoder, dtype: torch.dtype) -> None:
    """Store the frozen linear weights of `decoder` in the matmul `dtype`. Call it on the meta device."""
    for module in decoder.modules():
        if isinstance(module, nn.Linear) and not module.weight.requires_grad:
            module.weight = nn.Parameter(module.weight.to(dtype), requires_grad=False)


def cast_frozen_embeddings(decoder: Decoder, dtype: torch.dtype) -> None:
    """Store the frozen token embeddings of `decoder` in `dtype`. Call it after their values are loaded."""
    for module in decoder.modules():
        if isinstance(module, TokenEmbedding) and not module.weight.requires_grad:
            module.cast_centered(dtype)


def merge_adapters(decoder: Decoder) -> None:
    """Dequantize `decoder` in place and merge its LoRA adapters, so that all its linear layers are `nn.Linear`."""
    for name, module in list(decoder.named_modules()):
        if isinstance(module, QuantizedLinear):
            decoder.set_submodule(name, module.to_linear())
    for name, module in list(decoder.named_modules()):
        if hasattr(module, "base_layer"):
            module.merge()
            decoder.set_submodule(name, module.base_layer)
