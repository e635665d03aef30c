"""Splitting of long texts into windows."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from finetune.transforms.truncation import truncate_texts


@given(st.lists(st.integers(0, 200), min_size=1, max_size=3), st.integers(2, 60))
def test_windows_fit_overlap_and_cover_every_token(lengths, max_tokens):
    token_lists = [list(range(length)) for length in lengths]
    windows, truncated = truncate_texts(token_lists, max_tokens, "windows")
    assert not truncated
    assert (len(windows) == 1) == (max(lengths) <= max_tokens)
    for token_ids, slices in zip(token_lists, zip(*windows, strict=True), strict=True):
        assert all(len(slice_ids) == min(max_tokens, len(token_ids)) for slice_ids in slices)
        assert sorted({token_id for slice_ids in slices for token_id in slice_ids}) == token_ids
        assert all(set(previous) & set(current) for previous, current in pairwise(slices) if token_ids)
