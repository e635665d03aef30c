"""Read lines that start with their label: fastText's `__label__name text`, or `name text`."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from finetune.data.readers.table import Row, Table
from finetune.data.readers.text import TextFile

SAMPLE_LINE_COUNT = 5000
MIN_LINES_PER_LABEL = 3

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_FASTTEXT_LINE = re.compile(r"(?<!\S)__label__[^\s,;|]+,?(\s|$)")
_LABEL_AND_TEXT = re.compile(r"([\w:+./-]+) +(\S[^\t]*)")
# Plain sentences also start with recurring words.
_FUNCTION_WORD = re.compile(
    "a|an|the|i|you|he|she|it|we|they|my|your|our|this|that|there|what|when|where|which|who|why|how|is|are|was|do|does|"
    "can|could|would|will|please|hi|hello|in|on|to|for|if|and|but",
    re.IGNORECASE,
)


def has_fasttext_labels(text_file: TextFile) -> bool:
    """Return whether most of the first lines have a `__label__` token."""
    lines = _read_sample(text_file)
    return 2 * sum(bool(_FASTTEXT_LINE.search(line)) for line in lines) > len(lines)


def has_label_prefixes(text_file: TextFile) -> bool:
    """Return whether the first lines each start with one of a few tokens that are not ordinary words."""
    lines = _read_sample(text_file)
    matches = [match for line in lines if (match := _LABEL_AND_TEXT.fullmatch(line))]
    if len(matches) <= 0.99 * len(lines):
        return False
    label_counts = Counter(match[1] for match in matches)
    min_label_count = 1 if len(lines) == SAMPLE_LINE_COUNT else 2  # a sorted file's sample may have one class
    if not min_label_count <= len(label_counts) <= len(matches) / MIN_LINES_PER_LABEL:
        return False
    if len(label_counts) > 1 and all(len(label) == 1 for label in label_counts):
        return True
    if sum(not match[1].isalpha() for match in matches) > len(matches) / 2:
        return True
    sentence_count = sum(match[1].istitle() and not match[2][0].isupper() for match in matches)
    return sentence_count <= len(matches) / 2 and not any(map(_FUNCTION_WORD.fullmatch, label_counts))


def read_fasttext_lines(text_file: TextFile) -> Table:
    """Read the columns `text` and `label`, a list of the line's `__label__` tokens or None if it has none."""

    def read_rows() -> Iterator[tuple[str, Row]]:
        for location, line in _read_lines(text_file):
            labels = [label.removesuffix(",") for label in _FASTTEXT_LABEL.findall(line)]
            text = _FASTTEXT_LABEL.sub("", line).removeprefix(", ")  # fastText's examples put a comma after the label
            yield location, {"text": text.strip(), "label": labels or None}

    return Table(text_file.source_name, ["text", "label"], read_rows())


def read_prefixed_lines(text_file: TextFile) -> Table:
    """Read the columns `label`, the first token of each line, and `text`, the remainder."""

    def read_rows() -> Iterator[tuple[str, Row]]:
        for location, line in _read_lines(text_file):
            label, *remainder = line.split(maxsplit=1)
            yield location, {"text": "".join(remainder), "label": label}

    header = ["text", "label"]
    return Table(text_file.source_name, header, read_rows(), has_header_row=False, layout="prefixed_lines")


def _read_sample(text_file: TextFile) -> list[str]:
    return [line[:1000] for _, line in islice(_read_lines(text_file), SAMPLE_LINE_COUNT)]


def _read_lines(text_file: TextFile) -> Iterator[tuple[str, str]]:
    for line_number, line in enumerate(text_file.read_lines(), 1):
        if stripped_line := line.strip():
            yield f"{text_file.source_name}, line {line_number}", stripped_line
