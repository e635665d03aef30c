"""The MLP's activation function, optionally multiplied by a second projection (a gated MLP)."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.architecture.config import Activation
from finetune.backends.cuda.kernels.launch import launch_kernel

BLOCK_SIZE = 2048
SQRT_2_OVER_PI = tl.constexpr(math.sqrt(2 / math.pi))
GELU_CUBIC_COEFFICIENT = tl.constexpr(0.044715)
INVERSE_SQRT_2 = tl.constexpr(math.sqrt(0.5))


@triton.jit
def _compute_activation(x, ACTIVATION: tl.constexpr):
    """Each activation is x · g(x). Return its value and its derivative."""
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        cubic_term = x * x * GELU_CUBIC_COEFFICIENT
        g = tl.sigmoid(x * (1 + cubic_term) * (2 * SQRT_2_OVER_PI))
        g_derivative = g * (1 - g) * 2 * SQRT_2_OVER_PI * (1 + 3 * cubic_term)
    elif ACTIVATION == "gelu":
        g = 0.5 + 0.5 * tl.erf(x * INVERSE_SQRT_2)
        g_derivative = tl.exp(-0.5 * x * x) * (0.5 * SQRT_2_OVER_PI)
    elif ACTIVATION == "silu":
        g = tl.sigmoid(x)
        g_derivative = g * (1 - g)
    else:
        tl.static_assert(ACTIVATION == "relu")
        g = tl.where(x > 0, 1.0, 0.0)
        g_derivative = 0.0
    return x * g, g + x * g_derivative


@triton.jit
def _forward_kernel(x_ptr, factor_ptr, out_ptr, size, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    output, _ = _compute_activation(tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32), ACTIVATION)
    if factor_ptr is not None:
        output *= tl.load(factor_ptr + offsets, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + offsets, output.to(out_ptr.dtype.element_ty), mask)


@triton.jit
def _backward_kernel(
    x_ptr, factor_ptr, grad_out_ptr, grad_x_ptr, grad_factor_ptr, size, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    activation, derivative = _compute_activation(tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32), ACTIVATION)
    grad = tl.load(grad_out_ptr + offsets, mask, 0.0).to(tl.float32)
    if factor_ptr is not None:
        tl.store(grad_factor_ptr + offsets, (grad * activation).to(grad_factor_ptr.dtype.element_ty), mask)
        grad *= tl.load(factor_ptr + offsets, mask, 0.0).to(tl.float32)
    tl.store(grad_x_ptr + offsets, (grad * derivative).to(grad_x_ptr.dtype.element_ty), mask)


def run_activation_forward(x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
    """Return `activation(x) * factor`. Inputs are contiguous."""
    output = torch.empty_like(x)
    launch_kernel(
        _forward_kernel, (triton.cdiv(x.numel(), BLOCK_SIZE),), x, factor, output, x.numel(), activation, BLOCK_SIZE
    )
    return output


def run_activation_backward(
    grad_output: Tensor, x: Tensor, factor: Tensor | None, activation: Activation
) -> tuple[Tensor, Tensor | None]:
    grad_x, grad_factor = torch.empty_like(x), None if factor is None else torch.empty_like(factor)
    grid = (triton.cdiv(x.numel(), BLOCK_SIZE),)
    launch_kernel(
        _backward_kernel, grid, x, factor, grad_output, grad_x, grad_factor, x.numel(), activation, BLOCK_SIZE
    )
    return grad_x, grad_factor
