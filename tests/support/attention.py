import torch
from torch.testing import assert_close

from finetune.model.attention import AttentionSpec, compute_reference_attention
from finetune.model.batch import PackedBatch


def run_attention(compute_attention, batch, pattern, dropout_p=0.0):
    """Return the output and the gradient of qkv, for fixed random inputs with two heads."""
    torch.manual_seed(0)
    qkv = torch.randn(len(batch.input_ids), 6, 8, requires_grad=True)
    grad_output = torch.randn(len(qkv), 2, 8)
    output = compute_attention(qkv, AttentionSpec(2, 2, 0.3, pattern), batch, dropout_p)
    return output, *torch.autograd.grad(output, qkv, grad_output)


def assert_attention_matches_reference(backend, examples, pattern, dropout_p=0.0):
    batch = PackedBatch.from_examples(examples)
    actual = run_attention(backend.compute_attention, batch, pattern, dropout_p)
    assert_close(actual, run_attention(compute_reference_attention, batch, pattern))
