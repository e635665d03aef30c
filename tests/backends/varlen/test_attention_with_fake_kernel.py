import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from finetune.architecture.patterns import PATTERN_FORMS
from finetune.backends.varlen.backend import VarlenBackend
from finetune.backends.varlen.metadata import build_varlen_metadata
from finetune.model.attention import AttentionSpec, compute_reference_attention
from finetune.model.batch import CPU, PackedBatch
from finetune.transforms import Example
from tests.support.attention import assert_attention_matches_reference
from tests.support.patterns import build_pattern
from tests.support.strategies import example_lists


@pytest.mark.parametrize("form", PATTERN_FORMS)
@settings(max_examples=15)
@given(example_lists(max_length=40), st.integers(1, 24), st.integers(1, 4))
def test_attention_matches_reference(form, examples, size, summary_size):
    assert_attention_matches_reference(VarlenBackend(), examples, build_pattern(form, size, summary_size))


@pytest.mark.parametrize("form", ["dense", "band:N", "fixed:N:C"])
def test_attention_matches_reference_with_long_shared_prefix(form):
    examples = [Example([1] * 600, [[1] * 9, [1] * 3] * 5), Example([], [[1]])]
    assert_attention_matches_reference(VarlenBackend(), examples, build_pattern(form, 520, 8))


def test_long_prefix_is_not_copied_for_each_branch():
    metadata_list = build_varlen_metadata((), [Example([1] * 300, [[1] * 7] * 4)] * 3, CPU)
    assert [(metadata.key_indices, metadata.cu_seqlens[:, -1].tolist()) for metadata in metadata_list] == [
        (None, [984, 984])
    ] * 2


@pytest.mark.parametrize("form", ["dense", "band+strided:N"])
def test_dropout_uses_one_mask_in_both_passes(form):
    """With the identity matrix as values, the output is the attention probabilities, which reveals the mask."""
    torch.manual_seed(0)
    batch = PackedBatch.from_examples([Example([1] * 90, [[1] * 20, [1] * 10, [1] * 8])])
    spec, qk = AttentionSpec(4, 4, 0.1, build_pattern(form, 16)), torch.randn(128, 8, 128, requires_grad=True)
    qkv, grad_output = torch.cat([qk, torch.eye(128)[:, None].repeat(1, 4, 1)], 1), torch.randn(128, 4, 128)
    actual = VarlenBackend().compute_attention(qkv, spec, batch, 0.3)
    probabilities = compute_reference_attention(qkv, spec, batch, 0.0)
    assert float((actual == 0)[probabilities > 0].float().mean()) == pytest.approx(0.3, abs=0.02)
    expected = probabilities * (actual != 0) / 0.7
    assert_close(*([x, *torch.autograd.grad(x, qk, grad_output)] for x in (actual, expected)))
