"""Gradient clipping and AdamW on flat buffers, which also rewrites the 16-bit copy of the weights."""

import triton
import triton.language as tl
from torch import Tensor

from finetune.backends.cuda.kernels.launch import launch_kernel
from finetune.backends.step_runner import ADAM_BETAS, ADAM_EPS, CLIP_EPS, ParameterGroup, StepInputs

BLOCK_SIZE = 2048
BETA1, BETA2 = tl.constexpr(ADAM_BETAS[0]), tl.constexpr(ADAM_BETAS[1])
EPS, NORM_EPS = tl.constexpr(ADAM_EPS), tl.constexpr(CLIP_EPS)
LOSS_SCALE_INDEX = 3


def get_step_scalars(inputs: StepInputs) -> list[float]:
    """Return the values that the kernel reads from the device, so that a CUDA graph can serve every step."""
    bias_correction1, bias_correction2 = (1 - beta**inputs.step for beta in ADAM_BETAS)
    return [inputs.lr, 1 / bias_correction1, bias_correction2**-0.5, inputs.loss_scale]


@triton.jit
def _adamw_kernel(
    master_ptr, copy_ptr, grad_ptr, exp_avg_ptr, exp_avg_sq_ptr, scalars_ptr, grad_norm_ptr,
    size, lr_scale, weight_decay, max_grad_norm, BLOCK: tl.constexpr,
):  # fmt: skip
    grad_norm = tl.load(grad_norm_ptr)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    if grad_norm < float("inf"):  # false for NaN too
        lr, loss_scale = tl.load(scalars_ptr) * lr_scale, tl.load(scalars_ptr + 3)
        first_moment_scale, second_moment_scale = tl.load(scalars_ptr + 1), tl.load(scalars_ptr + 2)
        clip_factor = tl.where(max_grad_norm > 0, tl.minimum(max_grad_norm / (grad_norm + NORM_EPS), 1.0), 1.0)
        grad = tl.load(grad_ptr + offsets, mask, 0.0) * (clip_factor / loss_scale)
        exp_avg = tl.load(exp_avg_ptr + offsets, mask, 0.0) * BETA1 + grad * (1 - BETA1)
        exp_avg_sq = tl.load(exp_avg_sq_ptr + offsets, mask, 0.0) * BETA2 + grad * grad * (1 - BETA2)
        update = exp_avg * first_moment_scale / (tl.sqrt(exp_avg_sq) * second_moment_scale + EPS)
        weight = tl.load(master_ptr + offsets, mask, 0.0)
        weight -= lr * (weight_decay * weight + update)
        tl.store(exp_avg_ptr + offsets, exp_avg, mask)
        tl.store(exp_avg_sq_ptr + offsets, exp_avg_sq, mask)
        tl.store(master_ptr + offsets, weight, mask)
        if copy_ptr is not None:
            tl.store(copy_ptr + offsets, weight.to(copy_ptr.dtype.element_ty), mask)


def run_adamw(
    master_weights: Tensor,
    compute_weights: Tensor | None,
    grad: Tensor,
    moments: list[Tensor],
    group: ParameterGroup,
    scalars: Tensor,
    grad_norm: Tensor,
    max_grad_norm: float,
) -> None:
    """Update `master_weights`, `compute_weights` and `moments`, unless the unscaled `grad_norm` is not finite."""
    launch_kernel(
        _adamw_kernel, (triton.cdiv(len(master_weights), BLOCK_SIZE),),
        master_weights, compute_weights, grad, *moments, scalars, grad_norm, len(master_weights), float(group.lr_scale),
        float(group.weight_decay), float(max_grad_norm), BLOCK_SIZE, num_warps=8,
    )  # fmt: skip
