"""The words that name a split in file names and columns."""

# In order of preference.
SPLIT_WORDS = {
    "train": ("train", "training", "trn"),
    "validation": ("validation", "valid", "val", "dev", "devel", "development", "trial", "eval"),
    "test": ("test", "testing", "tst"),
}


def get_split_name(word: str) -> str | None:
    """Return the split that `word` names, or None."""
    return next((split for split, words in SPLIT_WORDS.items() if word.casefold() in words), None)
