"""Grouping of sequences into trees by their common prefixes."""

from hypothesis import given
from hypothesis import strategies as st

from finetune.transforms.prefix_sharing import group_by_prefix


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), max_size=90), st.integers(1, 200))
def test_each_unique_sequence_is_one_branch_of_a_tree_within_token_budget(sequences, token_budget):
    trees, branch_indices = group_by_prefix(sequences, token_budget)
    tree_sequences = [sequence for tree in trees for sequence in tree.sequences]
    assert [tree_sequences[index] for index in branch_indices] == sequences
    assert len(tree_sequences) == len(set(map(tuple, sequences)))
    assert all(tree.size <= token_budget or len(tree.branches) == 1 for tree in trees)


def test_interleaved_questions_share_their_article_as_prefix():
    articles = [[0, *range(start, start + 300)] for start in (1000, 2000)]
    sequences = [[*article, question, choice] for choice in range(4) for question in range(3) for article in articles]
    trees, _ = group_by_prefix(sequences, 2000)
    assert [tree.prefix for tree in trees] == articles
