"""Sparse attention against torch's dense causal kernel: forward and backward over one sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.gpu import common
from benchmarks.measurement import measure_mean_seconds
from finetune.architecture.config import DecoderConfig
from finetune.architecture.patterns import parse_pattern
from finetune.backends.device import DTYPES, DeviceConfig
from finetune.backends.selection import build_backend
from finetune.model.attention import AttentionSpec
from finetune.model.batch import PackedBatch
from finetune.transforms import Example

PATTERNS = ("band:256", "strided:128", "band+strided:128")
HEAD_DIM = 64


def compute_dense_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return causal SDPA over one sequence. All tensors are [token_count, head_count, head_dim]."""
    inputs = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*inputs, is_causal=True)[0].transpose(0, 1)


def build_sparse_attention(pattern: str, qkv: Tensor) -> Callable[[Tensor], Tensor]:
    """Return finetune's attention with `pattern`, for one sequence shaped like `qkv`."""
    token_count = len(qkv)
    head_count = qkv.shape[1] // 3
    config = DecoderConfig(vocab_size=1, context=token_count, width=head_count * HEAD_DIM, layers=1, heads=head_count)
    precision = next(name for name, dtype in DTYPES.items() if dtype == qkv.dtype)
    device_config = DeviceConfig(qkv.device, precision)
    spec = AttentionSpec(head_count, head_count, HEAD_DIM**-0.5, parse_pattern(pattern))
    batch = PackedBatch.from_examples([Example([], [[0] * token_count])], qkv.device)
    return partial(build_backend(device_config, config).compute_attention, spec=spec, batch=batch, dropout_p=0.0)


def _capture_cuda_graph(function: Callable[[], None]) -> Callable[[], None]:
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # compiles kernels and builds metadata, which a capture does not allow
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


@dataclass
class AttentionBenchmark(common.BaseBenchmark):
    """On a GPU both implementations are replayed as CUDA graphs, so that launch overhead is excluded."""

    def warm_up(self) -> None:
        """Do nothing: each measurement has its own warm-up call."""

    def run_measurement(self) -> dict:
        is_gpu = self.device == "cuda"
        token_count, head_count, dtype = (8192, 12, torch.bfloat16) if is_gpu else (512, 1, torch.float32)
        shape = (token_count, head_count, HEAD_DIM)
        inputs = [torch.randn(shape, device=self.device, dtype=dtype, requires_grad=True) for _ in range(3)]
        grad_output = torch.randn_like(inputs[0])

        qkv = torch.cat(inputs, 1).detach().requires_grad_()

        def measure_attention(compute_attention: Callable[..., Tensor], *inputs: Tensor) -> float:
            def run_forward_backward() -> None:
                torch.autograd.grad(compute_attention(*inputs), inputs, grad_output)

            function = _capture_cuda_graph(run_forward_backward) if is_gpu else run_forward_backward
            return measure_mean_seconds(function, self.device, repeat_count=50 if is_gpu else 1)

        dense_seconds = measure_attention(compute_dense_attention, *inputs)
        pattern_seconds = {
            pattern: measure_attention(build_sparse_attention(pattern, qkv), qkv) for pattern in PATTERNS
        }
        return {"dense_seconds": dense_seconds, "pattern_seconds": pattern_seconds}
