"""Frozen linear layers stored in 4 or 8 bits by bitsandbytes, and dequantized for each matmul."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.errors import UserError

BLOCK_SIZE = 64  # weights per fp32 scale


class QuantizedLinear(nn.Linear):
    """`weight` is a placeholder without storage, since peft reads its shape and device."""

    def __init__(self, layer: nn.Linear, bits: int, dtype: torch.dtype) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = nn.Parameter(layer.weight.new_full((), torch.nan).expand_as(layer.weight), requires_grad=False)
        self.bias, self.dtype = layer.bias, dtype
        self.bytes_per_weight = (bits + 32 / BLOCK_SIZE) / 8
        if not layer.weight.is_meta:
            self.dequantize = _quantize_weight(layer.weight.detach(), bits, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self.matmul(input, self.bias)

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        output = _DequantizingMatmul.apply(x.to(self.dtype), self.dequantize)
        return output if bias is None else output + bias.to(self.dtype)

    def to_linear(self) -> nn.Linear:
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight, layer.bias = nn.Parameter(self.dequantize(), requires_grad=False), self.bias
        return layer


def quantize_linear_layers(module: nn.Module, bits: int | None, dtype: torch.dtype) -> None:
    """Replace each linear layer of `module` by a `QuantizedLinear` that computes in `dtype`, unless `bits` is None."""
    for name, layer in list(module.named_modules()):
        if bits and type(layer) is nn.Linear:
            module.set_submodule(name, QuantizedLinear(layer, bits, dtype))


def _quantize_weight(weight: Tensor, bits: int, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Return a function that dequantizes `weight` to `dtype`."""
    if find_spec("bitsandbytes") is None:
        raise UserError("lora.base_bits requires bitsandbytes: pip install 'gpt-finetune[quantised]'")
    from bitsandbytes import functional as bnb

    if bits == 4:
        codes, quant_state = bnb.quantize_4bit(weight, blocksize=BLOCK_SIZE, quant_type="nf4")
    else:
        codes, quant_state = bnb.quantize_blockwise(weight, blocksize=BLOCK_SIZE)
    quant_state.dtype = dtype
    return partial(bnb.dequantize_4bit if bits == 4 else bnb.dequantize_blockwise, codes, quant_state)


class _DequantizingMatmul(torch.autograd.Function):
    """Dequantizes again in the backward pass, so that autograd saves no dequantized weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dequantize: Callable[[], Tensor]) -> Tensor:
        ctx.dequantize = dequantize
        return F.linear(x, dequantize())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return grad_outputs[0] @ ctx.dequantize(), None
