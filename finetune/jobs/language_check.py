"""Detect a tokenizer that has no vocabulary for the language of the data."""

from collections.abc import Iterable, Sequence

from finetune.console import log_warning
from finetune.data.labeled.records import Record
from finetune.transforms import Tokenizer

MULTILINGUAL_MODEL = "Qwen/Qwen3-0.6B-Base"  # not gated, so it needs no Hub account
SAMPLE_SIZE = 200
MAX_SAMPLE_CHARACTERS = 1000  # of each text
MIN_NON_ASCII_FRACTION = 0.15
MAX_TOKENS_PER_CHARACTER = 0.9


def sample_non_english_texts(text_lists: Iterable[Sequence[str]]) -> list[str]:
    """Return a sample of each of `text_lists` if many of the letters are not ASCII, and otherwise an empty list."""
    sample = [text[:MAX_SAMPLE_CHARACTERS] for texts in text_lists for text in _sample_items(texts)]
    letters = [character for text in sample for character in text if character.isalpha()]
    non_ascii_count = sum(not letter.isascii() for letter in letters)
    return sample if non_ascii_count > MIN_NON_ASCII_FRACTION * len(letters) else []


def compute_tokens_per_character(texts: Sequence[str], tokenizer: Tokenizer) -> float:
    """Return the token count of `texts` per character that is not whitespace, or 0 if there is none."""
    character_count = sum(len("".join(text.split())) for text in texts)
    return sum(map(len, tokenizer.encode_batch(texts))) / character_count if character_count else 0.0


def warn_about_fragmentation(records: Sequence[Record], tokenizer: Tokenizer, model_name: str) -> None:
    """Warn if `tokenizer` splits the texts of `records` into single characters or bytes."""
    if model_name == MULTILINGUAL_MODEL:  # the warning's suggestion is already followed
        return
    values = [value for record in _sample_items(records) for value in record.inputs.values()]
    texts = sample_non_english_texts(value if isinstance(value, list) else [value] for value in values)
    tokens_per_character = compute_tokens_per_character(texts, tokenizer)
    if tokens_per_character > MAX_TOKENS_PER_CHARACTER:
        log_warning(
            f"The tokenizer of {model_name} splits this text into {tokens_per_character:.1f} tokens per "
            "character, so the model was probably not pre-trained on its language. Expect low accuracy and slow "
            f"training. Set model (or init's --model) to a multilingual model, such as {MULTILINGUAL_MODEL}."
        )


def _sample_items[T](items: Sequence[T]) -> Sequence[T]:
    """Sample at a fixed stride, since the rows may be sorted."""
    return items[:: len(items) // SAMPLE_SIZE + 1]
