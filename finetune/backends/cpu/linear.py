"""Linear layers for a CPU training step.

Autocast casts each weight in every forward pass, and autograd allocates each gradient before accumulating it. Here a
weight is cast once per step into a persistent buffer, and its gradient is written directly to `.grad`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from finetune.backends.matmul import accumulate_matmul, matmul_transposed
from finetune.model.decoder import MLP, Attention, Decoder, Norm
from finetune.model.lora import split_adapter
from finetune.model.quantization import QuantizedLinear


def get_unquantized_layers(decoder: Decoder) -> list[nn.Linear]:
    """Return the blocks' linear layers, without their LoRA adapters."""
    sublayers = [module for module in decoder.modules() if isinstance(module, Attention | MLP)]
    layers = [layer for sublayer in sublayers for layer in sublayer.children() if not isinstance(layer, Norm)]
    base_layers = [split_adapter(layer)[0] for layer in layers]
    return [layer for layer in base_layers if not isinstance(layer, QuantizedLinear)]


class CachedWeight:
    """A weight in the matmul dtype."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight = weight
        self.compute_weight = weight.detach() if dtype == weight.dtype else torch.empty_like(weight, dtype=dtype)
        self.has_grad = False  # until it is set, `weight.grad` contains the previous step's gradient

    @torch.no_grad()
    def refresh_compute_weight(self) -> None:
        self.has_grad = False
        if self.compute_weight.dtype != self.weight.dtype:
            self.compute_weight.copy_(self.weight)

    def accumulate_grad(self, grad_output: Tensor, x: Tensor) -> None:
        assert self.weight.grad is not None
        accumulate_matmul(self.weight.grad, grad_output.T, x, overwrite=not self.has_grad)
        self.has_grad = True


class CachedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, cached_weight: CachedWeight) -> Tensor:
        ctx.cached_weight = cached_weight
        ctx.save_for_backward(x if weight.requires_grad else None)
        return matmul_transposed(x, cached_weight.compute_weight, None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,), (x,) = grad_outputs, ctx.saved_tensors
        needs_grad_x, _, needs_grad_bias, _ = ctx.needs_input_grad
        if x is not None:
            ctx.cached_weight.accumulate_grad(grad_output, x)
        grad_x = matmul_transposed(grad_output, ctx.cached_weight.compute_weight.T) if needs_grad_x else None
        grad_bias = grad_output.sum(0) if needs_grad_bias else None
        return grad_x, None, grad_bias, None


class OneDNNLinear(torch.autograd.Function):
    """The matmuls of `CachedLinear` with ordinary gradients, for a training loop that has no step runner."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,), (x, weight) = grad_outputs, ctx.saved_tensors
        needs_grad_x, needs_grad_weight, needs_grad_bias = ctx.needs_input_grad
        grad_x = matmul_transposed(grad_output, weight.T) if needs_grad_x else None
        grad_weight = matmul_transposed(grad_output.T, x.T) if needs_grad_weight else None
        return grad_x, grad_weight, grad_output.sum(0) if needs_grad_bias else None
