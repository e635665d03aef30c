"""The activation of a gated MLP, which saves two tensors for the backward pass where autograd saves three."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class GatedActivation(torch.autograd.Function):
    """`activation(gate) * up`. The backward pass recomputes `activation(gate)`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return activation(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,), (gate, up) = grad_outputs, ctx.saved_tensors
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            activations = ctx.activation(gate)
        (grad_gate,) = torch.autograd.grad(activations, gate, grad_output * up)
        return grad_gate, activations.detach().mul_(grad_output), None
