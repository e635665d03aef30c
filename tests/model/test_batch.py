import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.model.batch import NextTokenTargets, PackedBatch, split_by_token_budget
from tests.support.strategies import example_lists


def pack_examples(examples, pad_length):
    token_count = None if pad_length is None else sum(example.size for example in examples) + pad_length
    return PackedBatch.from_examples(examples, token_count=token_count)


@given(example_lists(), st.sampled_from([None, 0, 3]))
def test_last_token_of_each_branch_attends_to_exactly_its_sequence(examples, pad_length):
    batch = pack_examples(examples, pad_length)
    sequences = [token_ids for example in examples for token_ids in example.sequences]
    for mask, token_ids in zip(batch.build_attention_mask()[batch.last_token_indices], sequences, strict=True):
        assert batch.input_ids[mask].tolist() == token_ids
        assert batch.position_ids[mask].tolist() == list(range(len(token_ids)))
    assert len(batch.input_ids) == sum(example.size for example in examples) + (pad_length or 0)


@given(example_lists(), st.sampled_from([None, 0, 3]), st.booleans())
def test_weighted_predictions_sum_to_the_per_sequence_losses(examples, pad_length, average_per_sequence):
    batch = pack_examples(examples, pad_length)
    targets = NextTokenTargets.from_batch(batch, average_per_sequence)
    sequences = [
        torch.tensor(token_ids) for example in examples for token_ids in example.sequences if len(token_ids) > 1
    ]
    reduce = torch.mean if average_per_sequence else torch.sum
    expected = sum(reduce((token_ids[:-1] - 2 * token_ids[1:]).abs().float()).item() for token_ids in sequences)
    actual = ((batch.input_ids[targets.source_indices] - 2 * targets.target_ids).abs() * targets.weights).sum()
    assert actual.item() == pytest.approx(expected, rel=1e-5)
    assert pad_length is None or len(targets.weights) == len(batch.input_ids)


@given(example_lists(), st.integers(1, 200))
def test_split_by_token_budget_covers_all_examples_within_token_budget(examples, token_budget):
    groups = split_by_token_budget(examples, token_budget)
    assert [index for group in groups for index in group] == list(range(len(examples)))
    assert all(len(group) == 1 or sum(examples[index].size for index in group) <= token_budget for group in groups)
