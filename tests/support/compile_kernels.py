"""Compiles every Triton kernel for a GPU that need not be present, and prints each one's shared memory as JSON.

Usage: python -m tests.support.compile_kernels COMPUTE_CAPABILITY. The kernels are not run.
"""

import json
import sys

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from finetune.architecture.config import DecoderConfig
from finetune.architecture.patterns import parse_pattern
from finetune.backends.cuda.backend import TritonBackend
from finetune.backends.cuda.kernels.activation import run_activation_backward, run_activation_forward
from finetune.backends.cuda.kernels.adamw import run_adamw
from finetune.backends.cuda.kernels.cross_entropy import run_cross_entropy, subtract_row
from finetune.backends.step_runner import ParameterGroup
from finetune.model.attention import AttentionSpec
from finetune.model.batch import PackedBatch
from finetune.model.rotary import RotaryEmbedding
from finetune.transforms import Example

TOKEN_COUNT = 64
# Together these reach every launch configuration: head_dim, dtype, pattern, dropout_p.
ATTENTION_CASES = [
    (64, torch.bfloat16, "dense", 0.1),
    (128, torch.float16, "strided:4", 0.0),
    (256, torch.bfloat16, "dense", 0.0),
    (128, torch.float32, "dense", 0.0),
    (256, torch.float32, "dense", 0.0),
]


class FakeDriver:
    def __init__(self, compute_capability):
        self.target = GPUTarget("cuda", compute_capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def create_input(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def launch_all_kernels():
    backend = TritonBackend(torch.device("cpu"), torch.bfloat16)
    batch = PackedBatch.from_examples([Example([], [[0] * TOKEN_COUNT])])
    outputs = []
    for head_dim, dtype, pattern, dropout_p in ATTENTION_CASES:
        qkv = create_input(TOKEN_COUNT, 4, head_dim, dtype=dtype)
        spec = AttentionSpec(2, 1, 0.1, parse_pattern(pattern))
        outputs.append(backend.compute_attention(qkv, spec, batch, dropout_p))
    config = DecoderConfig(vocab_size=1, context=TOKEN_COUNT, width=768, layers=1, heads=12, rotary_width=16)
    rotary = RotaryEmbedding.from_positions(batch.position_ids, config)
    outputs.append(backend.apply_rotary(create_input(TOKEN_COUNT, 4, 64), rotary, AttentionSpec(2, 1, 0.1)))
    residual = create_input(TOKEN_COUNT, 768, dtype=torch.float32)
    update = create_input(TOKEN_COUNT, 768)
    outputs += backend.add_and_normalize(residual, update, 0.1, nn.LayerNorm(768))
    outputs.append(backend.embed_positions(residual, batch.position_ids))
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])

    run_activation_forward(update, update, "gelu")
    run_activation_backward(update, update, update, "gelu_tanh")
    vector = torch.zeros(50304)
    logits = create_input(4, 50304)
    run_cross_entropy(logits, vector, batch.input_ids, vector, 50260)
    subtract_row(residual, vector[:768], update)
    run_adamw(vector, logits, vector, [vector, vector], ParameterGroup([], 0.01), vector, vector, 1.0)


def main():
    triton.runtime.driver.set_active(FakeDriver(int(sys.argv[1])))
    shared_bytes = {}
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        metadata = run(kernel, *args, grid=grid, warmup=True, **kwargs).metadata
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        shared_bytes[name] = max(metadata.shared, shared_bytes.get(name, 0))

    triton.JITFunction.run = compile_only
    launch_all_kernels()
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    main()
