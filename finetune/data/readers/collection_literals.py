"""Parse lists, tuples, sets and objects, and the strings that JSON, Python, NumPy and SQL print for them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

_BRACKET_PAIRS = ("[]", "()", "{}")
_QUOTED_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_STRINGS = re.compile(rf"\s*(?:{_QUOTED_STRING})(?:\s+(?:{_QUOTED_STRING}))+\s*")
_NUMPY_NUMBERS = re.compile(r"\s*(?:-?\d+\.?\d*|True|False)(?:\s+(?:-?\d+\.?\d*|True|False))+\s*")
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED_STRING}|[^()]*)\)")


def parse_collection(value: object) -> list[Any] | Mapping[Any, Any] | None:
    """Return a collection or its string literal as a list or a mapping. Return None for any other value."""
    if not isinstance(value, str):
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        if isinstance(value, Mapping):
            return value
        return parse_collection(value.tolist()) if getattr(value, "ndim", 0) else None  # type: ignore[attr-defined]
    literal = value.strip()
    if not is_bracketed(literal):
        return None
    try:
        return parse_collection(json.loads(literal))
    except (ValueError, RecursionError):
        pass
    content = literal[1:-1]
    if _NUMPY_NUMBERS.fullmatch(content):
        return [number.removesuffix(".") for number in content.split()]
    if _NUMPY_STRINGS.fullmatch(content):  # Python would concatenate these strings, which have no commas between them
        content = ",".join(re.findall(_QUOTED_STRING, content))
    content = _NUMPY_SCALAR.sub(r"\1", content)
    try:
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
            parsed_value = ast.literal_eval(literal[0] + content + literal[-1])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return None if isinstance(parsed_value, str) else parse_collection(parsed_value)


def parse_unquoted_list(literal: str) -> list[str] | None:
    """Return the items of a list without quotes, such as `[a, b]` or `{a,b}`, or None if it is not one."""
    content = literal[1:-1]
    has_nested_brackets = any(bracket in content for bracket in literal[:1] + literal[-1:])
    if not is_bracketed(literal) or has_nested_brackets or (literal[0] == "{" and ": " in content):
        return None
    items = (item.strip().strip("'\"") for item in re.split("[,;|]", content))
    return [item for item in items if item]


def is_bracketed(text: str) -> bool:
    """Return whether `text` starts and ends with a matching pair of brackets."""
    return text[:1] + text[-1:] in _BRACKET_PAIRS
