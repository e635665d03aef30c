"""Matmuls outside autograd that use oneDNN where it is faster than torch's default."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F


@cache
def is_onednn_faster() -> bool:
    """With AVX-512, oneDNN's fp32 matmul is up to twice as fast as torch's default. Without, it is slower."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_f"))


def matmul_transposed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    # In bf16, oneDNN is faster only because it fuses the bias.
    is_onednn_dtype = x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and bias is not None)
    if is_onednn_dtype and x.is_cpu and is_onednn_faster() and x.numel():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def accumulate_matmul(output: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> None:
    """Add `left @ right` to `output`, or with `overwrite` replace it, if possible without a temporary matrix."""
    is_onednn = left.dtype == torch.float32 and left.is_cpu and is_onednn_faster()  # it has no in-place variant
    if output.dtype == left.dtype and not is_onednn:
        output.addmm_(left, right, beta=0 if overwrite else 1)
    elif overwrite:
        output.copy_(matmul_transposed(left, right.T))
    else:
        output.add_(matmul_transposed(left, right.T))
