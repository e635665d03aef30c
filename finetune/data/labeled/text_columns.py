"""Distinguish free-text columns from identifiers and other metadata, by their names and values."""

import re
from collections.abc import Sequence

from finetune.data.readers.header_detection import is_column_name
from finetune.data.readers.table import Row

# In order of preference.
TEXT_NAMES = (
    *("text", "sentence", "message", "body", "review", "content", "comment", "tweet", "utterance", "narrative"),
    *("description", "document", "article", "abstract", "post", "feedback", "input", "query", "prompt", "phrase"),
)
_IDENTIFIER_WORDS = re.compile(
    r"id\d?|ids|[ugq]u?id\d?|pairid|idx|ind|index|hash|url|uri|link|path|file|filename|parse|date|time|timestamp|year|"
    r"created|updated|email|phone|zip|postcode"
)
_AUTHOR_OR_LOCATION_WORDS = re.compile(
    r"address\d?|addr\d?|street|city|state|country|region|location|coord|timezone|zone|language|lang|locale|"
    r"user|username|author|annotator|reviewer|sender|recipient|split|fold|source"
)
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(\b|T)[\d\s:.TZUC+APM-]*")
_TEXTUAL_TIMESTAMP = re.compile(r"([A-Z][a-z]{2},? ){1,2}\d\d? ([A-Z][a-z]{2} )?(\d{4},? )?\d\d?:\d\d[\d\s:A-Z+-]*")
_URL = re.compile(r"(https?://|www\.)\S+|\S+@\S+\.\w+")


def split_words(name: str) -> list[str]:
    """Split a column name in snake case, camel case or plain words into lower-case words."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_identifier_name(name: str) -> bool:
    """Return whether `name` is that of an id, a time or a similar value, which is neither a text nor a label."""
    words = [word for word in split_words(name) if word not in ("at", "on", "utc")]
    return bool(words and _IDENTIFIER_WORDS.fullmatch(words[-1])) or words[:1] == ["date"]


def is_author_or_location_name(name: str) -> bool:
    """Return whether `name` names author or location metadata, as `user_name` and `address_line_1` do."""
    words = split_words(name)
    if not set(words).isdisjoint((*TEXT_NAMES, "question", "title")):
        return False
    return words[-1:] == ["name"] or any(map(_AUTHOR_OR_LOCATION_WORDS.fullmatch, words))


def are_dates_or_urls(values: Sequence[str]) -> bool:
    """Return whether every value is a date, a URL or an email address."""
    return all(
        _DATE.fullmatch(value) or _TEXTUAL_TIMESTAMP.fullmatch(value) or _URL.fullmatch(value) for value in values
    )


def are_phrases(values: Sequence[str]) -> bool:
    """Return whether most values have several words, or are in a script that has no spaces."""
    return 2 * sum(" " in value or not value.isascii() for value in values) > len(values)


def find_only_text_column(header: Sequence[str], rows: Sequence[Row]) -> str | None:
    """Return the name of the only free-text column in a sample of `rows`, or None if there is not exactly one.

    A name that could itself be a text is not accepted, since the file may have no header.
    """
    text_columns = []
    for name in header:
        values = [value.strip() for row in rows if isinstance(value := row.get(name), str) and value.strip()]
        has_text_name = not set(split_words(str(name))).isdisjoint(TEXT_NAMES)
        is_metadata = (
            is_identifier_name(str(name)) or is_author_or_location_name(str(name)) or are_dates_or_urls(values)
        )
        is_categorical = len(values) > 4 * len(set(values)) and max(map(len, values)) < 20
        if not is_metadata and (has_text_name or (are_phrases(values) and not is_categorical)):
            is_header = is_column_name(str(name)) and (has_text_name or len(header) > 1 or " " not in str(name).strip())
            text_columns.append(name if is_header else None)
    return text_columns[0] if len(text_columns) == 1 else None
