import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.architecture.patterns import PATTERN_FORMS, compute_mean_key_count
from finetune.backends.sdpa import chunks
from finetune.backends.sdpa.backend import SDPABackend
from finetune.backends.sdpa.block_sparse import get_block_sparse_layout
from finetune.model.batch import PackedBatch
from finetune.transforms import Example
from tests.support.attention import assert_attention_matches_reference
from tests.support.patterns import build_pattern
from tests.support.strategies import example_lists

NEGLIGIBLE_DROPOUT = 1e-9  # selects the code path for dropout, and drops nothing


@pytest.mark.parametrize("form", PATTERN_FORMS)
@given(example_lists(max_length=40), st.integers(1, 24), st.integers(1, 4), st.sampled_from([0, NEGLIGIBLE_DROPOUT]))
def test_attention_matches_reference(form, examples, size, summary_size, dropout_p):
    assert_attention_matches_reference(SDPABackend(), examples, build_pattern(form, size, summary_size), dropout_p)


@pytest.mark.parametrize("form", PATTERN_FORMS)
@pytest.mark.parametrize("dropout_p", [0, NEGLIGIBLE_DROPOUT])
def test_attention_matches_reference_on_long_sequences(form, dropout_p):
    examples = [Example([1] * 1100, [[1] * 90, [1] * 3])]
    assert_attention_matches_reference(SDPABackend(), examples, build_pattern(form, 70, 8), dropout_p)


@given(example_lists(max_length=200))
def test_cuda_chunks_of_whole_examples_match_reference(examples):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(chunks, "iter_fixed_size_ranges", chunks.iter_example_ranges)
        assert_attention_matches_reference(SDPABackend(), examples, ())


@pytest.mark.parametrize("form", PATTERN_FORMS[1:])
def test_block_sparse_layout_skips_most_masked_pairs(form):
    batch, pattern = PackedBatch.from_examples([Example([], [[1] * 4096])]), build_pattern(form, 64, 4)
    masks = [mask for component in pattern for mask in get_block_sparse_layout(batch, component).masks]
    assert sum(mask.numel() for mask in masks) <= 2.2 * 4096 * compute_mean_key_count(pattern, 4096) < 4096**2 / 10
