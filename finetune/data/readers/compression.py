"""The limit that protects the gzip and xlsx readers from decompression bombs."""

from finetune.errors import UserError

MAX_EXPANSION_RATIO = 100  # natural text compresses by a factor of 3 to 10
MIN_CHECKED_SIZE = 2**25


def validate_expansion(expanded_size: int, compressed_size: int, source_name: str, hint: str) -> None:
    """Raise `UserError` with `hint` if the data exceeds both `MIN_CHECKED_SIZE` and `MAX_EXPANSION_RATIO`."""
    if expanded_size > max(MIN_CHECKED_SIZE, MAX_EXPANSION_RATIO * compressed_size):
        raise UserError(
            f"{source_name} expands to more than {MAX_EXPANSION_RATIO} times its compressed size, "
            f"which is the limit. {hint}"
        )
