"""Selects the tokens to keep when an example is longer than `max_length`."""

import math
from collections.abc import Sequence
from typing import Literal

Truncation = Literal["head", "tail", "head+tail", "windows"]

# As a fraction of the window length. With this overlap, a phrase on one window's boundary is inside the next window.
MAX_WINDOW_STRIDE = 0.75


def truncate_texts(
    token_lists: list[list[int]], max_tokens: int, truncation: Truncation
) -> tuple[list[list[list[int]]], bool]:
    """Truncate the texts of one sequence, or split them into evenly spaced windows.

    Args:
        token_lists: The token ids of each text.
        max_tokens: The maximum number of tokens of each text in one window.
        truncation: Which tokens are kept. Only "windows" produces more than one window.

    Returns:
        For each window the token ids of each text, and whether any token is in no window.
    """
    excess_length = max(map(len, token_lists)) - max_tokens
    if excess_length <= 0:
        return [token_lists], False
    if truncation != "windows" or max_tokens == 0:
        return [[truncate_tokens(token_ids, max_tokens, truncation) for token_ids in token_lists]], True
    max_stride = max(1, int(MAX_WINDOW_STRIDE * max_tokens))
    stride_count = math.ceil(excess_length / max_stride)
    windows = []
    for window_index in range(stride_count + 1):
        window = []
        for token_ids in token_lists:
            start = max(0, len(token_ids) - max_tokens) * window_index // stride_count
            window.append(token_ids[start : start + max_tokens])
        windows.append(window)
    return windows, False


def truncate_tokens(token_ids: list[int], max_tokens: int, truncation: Truncation) -> list[int]:
    """Truncate one text.

    Args:
        token_ids: The text's token ids.
        max_tokens: The maximum length of the result.
        truncation: "tail" keeps the last tokens, "head+tail" half from each end, and any other value the first.

    Returns:
        The token ids that are kept.
    """
    if len(token_ids) <= max_tokens:
        return token_ids
    head_lengths = {"tail": 0, "head+tail": (max_tokens + 1) // 2}
    head_length = head_lengths.get(truncation, max_tokens)
    tail_length = max_tokens - head_length
    return token_ids[:head_length] + token_ids[len(token_ids) - tail_length :]


def compute_max_tokens(lengths: Sequence[int], token_budget: int) -> int:
    """Compute one length limit for all texts. It truncates the longest first, and does not depend on their order.

    Args:
        lengths: The token count of each text.
        token_budget: The maximum total token count.

    Returns:
        The largest limit, up to the longest length, under which the total is at most `token_budget`.
    """
    remaining_budget = token_budget
    for index, length in enumerate(sorted(lengths)):
        max_tokens = remaining_budget // (len(lengths) - index)
        if length > max_tokens:
            return max_tokens
        remaining_budget -= length
    return max(lengths)
