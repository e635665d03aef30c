"""Rounds sizes up to a few buckets, since each distinct shape needs its own CUDA graph."""

TOKEN_BUCKETS_PER_POWER_OF_TWO = 16  # about 2% of the tokens are padding
TOKEN_ALIGNMENT = 64
MAX_GRAPH_COUNT = 128  # each capture takes as long as a few eager steps


def round_up_to_bucket(size: int, buckets_per_power_of_two: int) -> int:
    bucket_width = max(1, (1 << size.bit_length()) // (2 * buckets_per_power_of_two))
    return -(-size // bucket_width) * bucket_width


def get_token_bucket(token_count: int) -> int:
    block_count = -(-token_count // TOKEN_ALIGNMENT)
    return round_up_to_bucket(block_count, TOKEN_BUCKETS_PER_POWER_OF_TWO) * TOKEN_ALIGNMENT
