"""Times sparse attention against torch's fused dense causal attention, forward and backward.

    python scripts/benchmark_attention.py

One sequence of n tokens, 12 heads of 64, N = √n. The sparse timings include building the block-sparse layout.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from benchmarks.baseline.model import get_compute_dtype
from benchmarks.gpu.attention import HEAD_DIM, build_sparse_attention, compute_dense_attention
from benchmarks.measurement import measure_seconds
from benchmarks.tables import format_table
from torch import Tensor

from finetune.cli.allocator import keep_freed_memory

TOKEN_COUNTS = (1024, 8192)
PATTERN_TEMPLATES = ("band:{}", "strided:{}", "block:{}", "band+strided:{}", "block+strided:{}", "fixed:{}:4")
HEAD_COUNT, REPEAT_COUNT = 12, 2


def compute_sparse_attention(template: str, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return attention with the pattern `template`, whose size is the square root of the token count."""
    pattern = template.format(math.isqrt(len(query)))
    qkv = torch.cat([query, key, value], 1)
    return build_sparse_attention(pattern, qkv)(qkv)


def measure_attention(attention: Callable[..., Tensor], token_count: int, device: str, dtype: torch.dtype) -> float:
    """Return the seconds of the fastest of REPEAT_COUNT forward and backward passes."""
    shape = (token_count, HEAD_COUNT, HEAD_DIM)
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]

    def run_forward_backward() -> None:
        output = attention(*inputs)
        torch.autograd.grad(output, inputs, output.detach())

    return min(measure_seconds(run_forward_backward, device) for _ in range(REPEAT_COUNT))


def main() -> None:
    keep_freed_memory()  # as the command line does
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator.type if accelerator else "cpu"
    dtype = torch.float32 if device == "mps" else get_compute_dtype(device, "auto")
    print(f"{device}, {torch.get_num_threads()} threads, {dtype}, torch {torch.__version__}\n")
    implementations = {"dense": compute_dense_attention}
    for template in PATTERN_TEMPLATES:
        implementations[template.format("N")] = partial(compute_sparse_attention, template)
    seconds = {
        name: [measure_attention(attention, token_count, device, dtype) for token_count in TOKEN_COUNTS]
        for name, attention in implementations.items()
    }
    rows = []
    for name, (short_seconds, long_seconds) in seconds.items():
        exponent = math.log(long_seconds / short_seconds, TOKEN_COUNTS[1] / TOKEN_COUNTS[0])
        milliseconds = [f"{1000 * value:,.0f}" for value in (short_seconds, long_seconds)]
        rows.append([f"`{name}`", *milliseconds, f"{seconds['dense'][1] / long_seconds:.1f}", f"n^{exponent:.2f}"])
    columns = [f"ms at {token_count:,}" for token_count in TOKEN_COUNTS]
    print(format_table(["pattern", *columns, f"× dense at {TOKEN_COUNTS[1]:,}", "growth"], rows))


if __name__ == "__main__":
    main()
