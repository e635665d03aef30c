import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

from finetune.backends.cpu import attention
from finetune.backends.cpu.backend import CPUBackend
from finetune.backends.cpu.dropout import sample_keep_mask
from finetune.backends.sdpa.chunks import get_query_chunks
from finetune.model.attention import AttentionSpec
from finetune.model.batch import PackedBatch
from finetune.transforms import Example
from tests.support.attention import assert_attention_matches_reference, run_attention
from tests.support.strategies import example_lists

NEGLIGIBLE_DROPOUT = 1e-9  # selects the custom attention, and drops nothing


@given(example_lists(max_length=60))
def test_chunked_attention_matches_reference(examples):
    assert_attention_matches_reference(CPUBackend(), examples, (), NEGLIGIBLE_DROPOUT)


def test_probabilities_over_many_keys_are_not_saved(monkeypatch):
    monkeypatch.setattr(attention, "MAX_SAVED_KEYS", 96)
    qkv, batch = torch.randn(700, 6, 8, requires_grad=True), PackedBatch.from_examples([Example([], [[1] * 700])])
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        CPUBackend().compute_attention(qkv, AttentionSpec(2, 2, 0.3), batch, NEGLIGIBLE_DROPOUT)
    assert [tuple(x.shape) for x in saved_tensors if x.shape[-1] > 8 and not x.all()] == [(2, 96, 96)]


@pytest.mark.parametrize("max_saved_keys", [0, 1024])
def test_dropout_matches_formula_with_the_same_masks(monkeypatch, max_saved_keys):
    batch = PackedBatch.from_examples([Example([1] * 140, [[1] * 30, [1] * 3]), Example([1], [[1] * 9])])
    chunk_masks = []

    def record_keep_mask(*args):
        chunk_masks.append(sample_keep_mask(*args))
        return chunk_masks[-1]

    def compute_expected_attention(qkv, spec, batch, dropout_p):
        (q, k, v), keep_mask = qkv.chunk(3, 1), torch.zeros(2, len(qkv), len(qkv))
        for chunk, chunk_mask in zip(get_query_chunks(batch), chunk_masks, strict=True):
            keep_mask[:, chunk.queries, chunk.keys] = chunk_mask
        scores = (torch.einsum("qhd,khd->hqk", q, k) * spec.scale).masked_fill(
            ~batch.build_attention_mask(), -torch.inf
        )
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1) * keep_mask / (1 - dropout_p), v)

    monkeypatch.setattr(attention, "MAX_SAVED_KEYS", max_saved_keys)
    monkeypatch.setattr(attention, "sample_keep_mask", record_keep_mask)
    actual = run_attention(CPUBackend().compute_attention, batch, (), 0.4)
    assert_close(actual, run_attention(compute_expected_attention, batch, (), 0.4))
