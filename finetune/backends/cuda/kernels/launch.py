"""Launches Triton kernels with the options that they all share."""

from typing import Any


def launch_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Fused multiply-add is requested explicitly, because Triton's default depends on its version."""
    kernel[grid](*args, **kwargs, enable_fp_fusion=True)
