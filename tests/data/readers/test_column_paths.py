import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.readers.column_paths import ColumnPath, append_key, resolve_column

ROW = {
    "question": {"stem": "why", "a.b": 1, "choices": [{"text": "x", "ok": True}, {"text": "y", "ok": False}]},
    "groups": [{"items": ["a", "b"]}, {}, {"items": ["c"]}],
    "cell": '{"choices": ["p", "q"]}',
}


@pytest.mark.parametrize(
    "path, expected",
    [
        ("question.stem", "why"),
        ('question["a.b"]', 1),
        ("question.choices.text", ["x", "y"]),
        ("question.choices[-1].text", "y"),
        ("question.choices.0.text", "x"),
        ("question.choices[ok=true].text", ["x"]),
        ("question.choices[text=z].text", None),
        ("question.choices[2]", None),
        ("question.stem.text", None),
        ("groups.items", ["a", "b", "c"]),
        ("groups[*].items[0]", "a"),
        ("cell.choices[1]", "q"),
    ],
)
def test_get_value_returns_nested_value(path, expected):
    assert ColumnPath.parse(path).get_value(ROW) == expected


@pytest.mark.parametrize("name", ["text", "text.", "price [EUR]", "a..b", ".a"])
def test_plain_name_is_not_path(name):
    assert ColumnPath.parse(name) is None


def test_exact_column_name_takes_precedence():
    assert resolve_column("a.b", ["a", "a.b"], "file") == "a.b"
    assert resolve_column("a.b", ["A"], "file") == ColumnPath("A", ("b",))


@given(keys=st.lists(st.text('ab.[]="\\ 0\n', max_size=4), min_size=1, max_size=3))
def test_append_key_round_trips(keys):
    path, value = "root", "leaf"
    for key, reversed_key in zip(keys, reversed(keys), strict=True):
        path = append_key(path, key)
        value = {reversed_key: value}
    assert ColumnPath.parse(path).get_value({"root": value}) == "leaf"
