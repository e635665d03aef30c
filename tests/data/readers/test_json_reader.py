import json
import pickle

import pandas as pd
import pytest

from finetune import UserError
from finetune.data.readers.files import read_file
from finetune.data.readers.json_reader import serialize_json
from finetune.data.readers.table import ReadOptions
from tests.support.tables import read_examples, write_file

EXAMPLES = [("NA", "01"), ("007", "1"), ("2020-01-01", "null")]


@pytest.mark.parametrize("orient", ["records", "columns", "index", "table", "split"])
@pytest.mark.parametrize("index", [None, ["a", "b", "c"]])
def test_every_pandas_orient_gives_same_examples(tmp_path, orient, index):
    pd.DataFrame(EXAMPLES, index, columns=["text", "label"]).to_json(tmp_path / "a.json", orient=orient)
    assert read_examples(tmp_path / "a.json") == EXAMPLES


@pytest.mark.parametrize("indent", [None, 1])
def test_json_array_in_jsonl_file_is_read(tmp_path, indent):
    content = json.dumps([{"text": text, "label": label} for text, label in EXAMPLES], indent=indent)
    assert read_examples(write_file(tmp_path / "a.jsonl", content)) == EXAMPLES


@pytest.mark.parametrize("row", [{"text": "a", "label": "b"}, {"text": ["a"], "label": ["b"]}])
def test_objects_nested_in_row_are_not_rows(tmp_path, row):
    content = json.dumps(row | {"replies": [{"text": "c", "label": "d"}]})
    assert read_examples(write_file(tmp_path / "a.json", content)) == [("a", "b")]


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"text": "a", "label": 1}\n\n{"text": \n', "line 3"),
        ('{"text": "a", "label": 1}\n{"label": 1}\n', "line 2: this row has no 'text'"),
        ('{"text": "a", "label": [1, 2]}\n', "one value"),
        ('{"text": "\\ud800", "label": 1}\n', "Unicode"),
        ('{"text": "a", "label": 1, "label": 2}', "'label' appears twice"),
        ("[1]\n", "line 1"),
        pytest.param('{"text": ' + "[" * 100_000, "line 1", id="deep nesting"),
    ],
)
def test_malformed_line_error_has_line_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_examples(write_file(tmp_path / "a.jsonl", content))


def test_number_literals_round_trip(tmp_path):
    line = '{"code": 1.10, "nested": [{"large": 1e400}, 0.12345678901234567890], "text": "é", "none": null}'
    ((_, row),) = read_file(write_file(tmp_path / "a.jsonl", line), ReadOptions()).rows
    assert row == json.loads(line)
    assert serialize_json(row) == serialize_json(pickle.loads(pickle.dumps(row))) == line
