import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import UserError
from finetune.data.labeled.records import RecordReader
from finetune.data.labeled.splits import Split
from finetune.recipe import DataConfig
from finetune.transforms import Classification
from tests.support.tables import read_examples, write_file

NAMES = ["billing", "late delivery", "C#"]
NAME_NOTATIONS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "json": json.dumps,
    "list repr": repr,
    "tuple repr": lambda labels: repr(tuple(labels)),
    "set repr": lambda labels: repr(set(labels)),
    "array repr": lambda labels: str(np.array(labels)),
    "numpy scalars": lambda labels: repr(list(np.array(labels))),
    "unquoted": lambda labels: f"[{', '.join(labels)}]",
    "sql array": lambda labels: "{" + ",".join(labels) + "}",
    "choices object": lambda labels: json.dumps({"choices": labels}) if len(labels) > 1 else labels[0],
    "flags": lambda labels: {name: float(name in labels) for name in NAMES},
    "flags repr": lambda labels: repr({name: name in labels for name in NAMES}),
    **{separator: separator.join for separator in (",", "; ", "|", "#")},
}
VECTOR_NOTATIONS = {
    "list": list,
    "floats": lambda bits: list(map(float, bits)),
    "booleans": lambda bits: list(map(bool, bits)),
    "json": json.dumps,
    "tuple repr": lambda bits: repr(tuple(bits)),
    "array repr": lambda bits: str(np.array(bits, float)),
    "commas": lambda bits: ",".join(map(str, bits)),
    "spaces": lambda bits: " ".join(map(str, bits)),
}


def parse_labels(cells, **data_keys):
    return [label for _, label in read_examples([{"text": "x", "label": cell} for cell in cells], **data_keys)]


@pytest.mark.parametrize("notation", NAME_NOTATIONS)
@given(label_lists=st.lists(st.lists(st.sampled_from(NAMES), min_size=1, unique=True), max_size=4))
def test_name_notation_round_trips(notation, label_lists):
    label_lists = [[name] for name in NAMES] + label_lists
    cells = list(map(NAME_NOTATIONS[notation], label_lists))
    assert parse_labels(cells, target="multi_label") == [json.dumps(sorted(labels)) for labels in label_lists]
    assert parse_labels(cells[:3]) == parse_labels(cells[:3], target="class") == NAMES


@pytest.mark.parametrize("notation", VECTOR_NOTATIONS)
@given(matrix=st.integers(2, 5).flatmap(lambda width: st.lists(st.tuples(*[st.integers(0, 1)] * width), min_size=1)))
def test_multi_hot_notation_round_trips(notation, matrix):
    labels = parse_labels(map(VECTOR_NOTATIONS[notation], matrix), target="multi_label")
    assert labels == [json.dumps(list(map(str, np.flatnonzero(bits)))) for bits in matrix]


@pytest.mark.parametrize(
    "cells, data_keys, expected",
    [
        ([[1, 0, 0], [0, 0, 1]], {}, ["0", "2"]),
        ([["a"], [], ["b"]], {}, ["a", "b"]),
        (["spam", "[deleted]", "(none)"], {}, ["spam", "[deleted]", "(none)"]),
        (["[a]", "[b]", "-"], {}, ["a", "b", "-"]),
        (["1 0 0", "0 0 1", "-"], {}, ["0", "2", "-"]),
        (["[0, 10)", "[10, 20)"], {}, ["[0, 10)", "[10, 20)"]),
        (["[0, 10]", "[11, 20]"], {"label_format": "verbatim"}, ["[0, 10]", "[11, 20]"]),
        ([[0], [0, 1], [1]], {"target": "multi_label"}, ['["0"]', '["0", "1"]', '["1"]']),
        ([[0, 1]], {"target": "multi_label", "label_format": "names"}, ['["0", "1"]']),
        (
            ["FOOD#PRICE,BAR#SIZE", "FOOD#PRICE"],
            {"target": "multi_label"},
            ['["BAR#SIZE", "FOOD#PRICE"]', '["FOOD#PRICE"]'],
        ),
        (["a#b", "b#a"], {"target": "multi_label"}, ['["a", "b"]'] * 2),
        (["a/b"], {"target": "multi_label", "label_separators": "/"}, ['["a", "b"]']),
    ],
    ids=str,
)
def test_notation_is_inferred_from_whole_column(cells, data_keys, expected):
    assert parse_labels(cells, **data_keys) == expected


@pytest.mark.parametrize(
    "cells, data_keys, message",
    [
        ([["a"], ["a", "b"]], {}, r"row 2.*data\.target=multi_label"),
        (['["a"]', '["a", "b"]'], {"target": "class"}, r"row 2.*data\.target=multi_label"),
        ([{"a": 1, "b": 0}, {"a": 0, "b": 0}], {}, "row 2.*contains 0 labels"),
        ([[1, 0, 0], [0, 1, 0, 1]], {"target": "multi_label"}, r"row 2.*data\.label_format=names"),
        ([[1, 0, 0]], {"target": "multi_label", "label_format": "names"}, "multi-hot vectors"),
        (["a#b", "c#d"], {"target": "multi_label"}, r"data\.label_separators"),
        (['["a", "b"'], {"target": "multi_label"}, "not a complete list"),
        ([{"a": 0.7, "b": 0.3}], {}, r"data\.columns\.label.*'label\.a'"),
        (["a", "#N/A"], {}, "row 2.*spreadsheet error"),
    ],
    ids=str,
)
def test_ambiguous_or_malformed_cells_are_rejected(cells, data_keys, message):
    with pytest.raises(UserError, match=message):
        parse_labels(cells, **data_keys)


def test_flag_columns_are_merged_into_label_set():
    rows = [{"text": "x", "0": first, "1": second} for first, second in [(1, "TRUE"), ("0", ""), ("", None)]]
    examples = read_examples(rows, target="multi_label", columns={"label": ["0", "1"]})
    assert examples == [("x", '["0", "1"]'), ("x", "[]")]


def test_class_limit_error_names_first_row_over_limit():
    with pytest.raises(UserError, match="row 10001: too many"):
        parse_labels(f"id{index}" for index in range(20_000))


@pytest.mark.parametrize(
    "target, expected", [("class", ["1.1", "1.10"]), ("score", ["1.1"] * 2), ("auto", ["1.1"] * 2)]
)
def test_json_number_literals_are_distinct_only_as_classes(tmp_path, target, expected):
    path = write_file(tmp_path / "a.jsonl", '{"text": "a", "label": 1.1}\n{"text": "b", "label": 1.10}')
    assert [label for _, label in read_examples(path, target=target)] == expected


@pytest.mark.parametrize(
    "cell, target, expected",
    [
        ("1.50", "class", "1.5"),
        ("\"['a']\"", "class", "['a']"),
        ('"#N/A"', "class", "#N/A"),
        ('"FOOD#PRICE"', "multi_label", '["FOOD#PRICE"]'),
        ("[0, 1]", "multi_label", '["0", "1"]'),
    ],
)
def test_run_without_label_format_keeps_its_labels(tmp_path, cell, target, expected):
    path = write_file(tmp_path / "a.jsonl", f'{{"text": "a", "label": {cell}}}')
    reader = RecordReader(DataConfig(target=target), Classification, roles_resolved=True)
    assert [record.label for record in Split.from_source(path, reader).records] == [expected]


def test_bit_strings_need_a_target_type():
    cells = ["101", "010", "110"]
    with pytest.raises(UserError, match=r"data\.target=class .* data\.target=multi_label"):
        parse_labels(cells)
    assert parse_labels(cells, target="class") == cells
    assert parse_labels(cells, target="multi_label") == parse_labels(["1,0,1", "0,1,0", "1,1,0"], target="multi_label")
