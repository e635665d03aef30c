import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from finetune.architecture.patterns import PATTERN_FORMS
from finetune.backends.cuda.attention_ranges import get_attention_ranges
from finetune.model.attention import build_pattern_mask
from finetune.model.batch import PackedBatch
from finetune.model.kv_cache import KVCache
from finetune.transforms import Example
from tests.support.patterns import build_pattern
from tests.support.strategies import example_lists


def count_pairs(batch, pattern):
    """Return how often the ranges cover each [query, cached or new key] pair."""
    token_count, past_length = len(batch.input_ids), batch.layout.past_length
    counts = torch.zeros(token_count, past_length + token_count, dtype=torch.int64)
    for ranges in get_attention_ranges(batch, pattern):
        (queries, key_starts, key_ends), (keys, query_starts, query_ends) = ranges.queries.long(), ranges.keys.long()
        query_slots, key_slots = torch.arange(len(queries))[:, None], torch.arange(len(keys))
        assert ranges.is_permuted or (torch.equal(keys, key_slots) and torch.equal(queries, query_slots[:, 0]))
        mask = (key_starts[:, None] <= key_slots) & (key_slots < key_ends[:, None])
        mask &= (query_starts <= query_slots) & (query_slots < query_ends)
        counts[queries[:, None], keys + (0 if ranges.reads_kv_cache else past_length)] += mask
    return counts


@pytest.mark.parametrize("form", PATTERN_FORMS)
@given(example_lists(), st.integers(1, 12), st.integers(1, 4), st.sampled_from([0, 0, 1, 13]), st.integers(0, 3))
def test_ranges_cover_each_unmasked_pair_once(form, examples, size, summary_size, past_length, pad_length):
    kv_cache, pattern = KVCache(), build_pattern(form, size, summary_size)
    kv_cache.update(0, torch.zeros(past_length), torch.zeros(past_length))
    token_count = sum(example.size for example in examples) + pad_length
    batch = PackedBatch.from_examples(examples, kv_cache=kv_cache, token_count=token_count)
    expected = F.pad(batch.build_attention_mask(), (past_length, 0), value=True)
    if pattern:
        key_positions = torch.cat([torch.arange(past_length), batch.position_ids])
        expected &= build_pattern_mask(pattern, batch.position_ids, key_positions)
    assert torch.equal(count_pairs(batch, pattern), expected.long())


@pytest.mark.parametrize("form", PATTERN_FORMS[1:-1])
def test_sparse_ranges_are_short_in_both_directions(form):
    batch = PackedBatch.from_examples([Example([], [[1] * 4096])])
    for ranges in get_attention_ranges(batch, build_pattern(form, 64)):
        assert all((ends - starts).max() <= 64 for _, starts, ends in (ranges.queries, ranges.keys))
