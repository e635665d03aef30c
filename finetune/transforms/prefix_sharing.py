"""Groups sequences into trees, so that prediction computes a common prefix once, such as a shared passage."""

from collections.abc import Sequence
from itertools import pairwise

from finetune.transforms.base import Example, get_common_prefix_length

# The cost of attention within a tree is quadratic in its size, so the total length of its branches is limited.
MAX_BRANCHES = 64
MAX_BRANCH_TOKENS = 128
MAX_BRANCH_TOKENS_PER_PREFIX_TOKEN = 4  # raises the limit for a long prefix


def group_by_prefix(sequences: Sequence[list[int]], token_budget: int) -> tuple[list[Example], list[int]]:
    """Group the distinct `sequences` into the trees that save the most tokens, by dynamic programming.

    Args:
        sequences: Non-empty lists of token ids.
        token_budget: The maximum size of a tree that has more than one branch.

    Returns:
        The trees, and each sequence's index among the branches of all trees.
    """
    unique_sequences = sorted(set(map(tuple, sequences)))
    # The last token is never shared, since its hidden state is the head's input.
    common_lengths = [
        get_common_prefix_length(previous[:-1], current[:-1]) for previous, current in pairwise(unique_sequences)
    ]

    # solutions[n] is the optimum for the first n sequences: (tokens saved, last tree's start, its prefix length).
    solutions = [(0, 0, 0)]
    for index, sequence in enumerate(unique_sequences):
        candidates = [(solutions[index][0], index, 0)]
        prefix_length = total_length = len(sequence)
        for start in range(index - 1, max(index - MAX_BRANCHES, -1), -1):
            prefix_length = min(prefix_length, common_lengths[start])
            total_length += len(unique_sequences[start])
            branch_count = index - start + 1
            branch_token_count = total_length - branch_count * prefix_length
            attention_limit = max(MAX_BRANCH_TOKENS, MAX_BRANCH_TOKENS_PER_PREFIX_TOKEN * prefix_length)
            if branch_token_count > min(token_budget - prefix_length, attention_limit):
                break
            saved_token_count = solutions[start][0] + (branch_count - 1) * prefix_length
            candidates.append((saved_token_count, start, prefix_length))
        solutions.append(max(candidates))

    trees = []
    end = len(unique_sequences)
    while end:
        _, start, prefix_length = solutions[end]
        branches = [list(sequence[prefix_length:]) for sequence in unique_sequences[start:end]]
        trees.append(Example(list(unique_sequences[start][:prefix_length]), branches))
        end = start
    branch_indices = {sequence: index for index, sequence in enumerate(unique_sequences)}
    return trees[::-1], [branch_indices[tuple(sequence)] for sequence in sequences]
