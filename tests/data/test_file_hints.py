"""Each data error that suggests a change to the files is resolved by making that change."""

import gzip
import json

import pytest

from finetune import UserError
from finetune.data.readers import compression
from tests.support.tables import read_examples, write_csv, write_file, write_workbook

EXAMPLES = [("late, again", "a"), ("too high", "b"), ("lost", "a")]
ROWS = [("text", "label"), *EXAMPLES]
OBJECTS = [{"text": text, "label": label} for text, label in EXAMPLES]
BODY = '"late, again",a\ntoo high,b\nlost,a\n'
CONTENT = f"text,label\n{BODY}"


@pytest.mark.parametrize(
    "content, hint, old_text, new_text",
    [
        (CONTENT.replace('"', ""), "must be in double quotes", "late, again", '"late, again"'),
        (CONTENT.replace("lost", '"lost'), "Check for an unmatched double quote", '"lost', "lost"),
        (CONTENT.replace("lost", "text,label\nlost"), "line 4: .* Remove this line", "b\ntext,label", "b"),
        (CONTENT.replace("\n", ",Text\n"), "Rename one", "label,Text", "label,note"),
        (
            '"late, again",a\ntext,label\ntoo high,b\nlost,a\n',
            "Move the header up",
            '"late, again",a\ntext,label',
            'text,label\n"late, again",a',
        ),
        (
            "text,label,\nlate, again,a\ntoo high,b,\nlost,a,\n,a,\n",
            "Join the text",
            "late, again,a\ntoo high,b,\nlost,a,\n,a,",
            '"late, again",a,\ntoo high,b,\nlost,a,',
        ),
        (CONTENT.replace(",b", ",#N/A"), "Correct it", "#N/A", "b"),
    ],
)
def test_applying_suggested_edit_resolves_error(tmp_path, content, hint, old_text, new_text):
    with pytest.raises(UserError, match=hint):
        read_examples(write_file(tmp_path / "a.csv", content))
    assert read_examples(write_file(tmp_path / "a.csv", content.replace(old_text, new_text))) == EXAMPLES


@pytest.mark.parametrize(
    "name, content, hint",
    [
        ("b.xls", "", "Move them"),
        ("b.csv", "body,topic\nx,y\n", "or move one out of"),
    ],
)
def test_moving_file_out_of_directory_resolves_error(tmp_path, name, content, hint):
    write_file(tmp_path / "data" / "a.csv", CONTENT)
    other_path = write_file(tmp_path / "data" / name, content)
    with pytest.raises(UserError, match=hint):
        read_examples(tmp_path / "data")
    other_path.rename(tmp_path / name)
    assert read_examples(tmp_path / "data") == EXAMPLES


def test_naming_split_directory_or_layout_resolves_error(tmp_path):
    for split in ("test", "train"):
        for index, (text, label) in enumerate(EXAMPLES):
            write_file(tmp_path / split / label / f"{index}.txt", text)
    with pytest.raises(UserError, match=r"such as .*train\. .* data\.layout=class_directories"):
        read_examples(tmp_path)
    assert sorted(read_examples(tmp_path / "train")) == sorted(EXAMPLES)
    assert {label for _, label in read_examples(tmp_path, layout="class_directories")} == {"test", "train"}


def test_saving_each_row_list_as_file_resolves_error(tmp_path):
    with pytest.raises(UserError, match="Save each as a file"):
        read_examples(write_file(tmp_path / "a.json", json.dumps({"train": OBJECTS, "test": OBJECTS[:1]})))
    assert read_examples(write_file(tmp_path / "a.json", json.dumps(OBJECTS))) == EXAMPLES


def test_naming_sheet_resolves_error(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", old=ROWS[:2], new=ROWS)
    with pytest.raises(UserError, match=r"Specify one sheet in data\.sheet"):
        read_examples(path)
    assert read_examples(path, sheet="new") == EXAMPLES


def test_saving_as_utf_8_or_naming_encoding_resolves_error(tmp_path):
    path = write_file(tmp_path / "a.csv", "text,label\ncafé,a\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"Save it as UTF-8, or name its encoding"):
        read_examples(path, encoding="utf-8")
    assert read_examples(path, encoding="cp1252") == [("café", "a")]
    assert read_examples(write_file(path, path.read_text("cp1252")), encoding="utf-8") == [("café", "a")]


def test_decompressing_resolves_expansion_error(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "MIN_CHECKED_SIZE", 1000)
    content = (CONTENT + BODY * 2999).encode()
    with pytest.raises(UserError, match="Decompress it first"):
        read_examples(write_file(tmp_path / "a.csv.gz", gzip.compress(content)))
    assert read_examples(write_file(tmp_path / "a.csv", content)) == EXAMPLES * 3000


def test_saving_as_csv_resolves_unsupported_format_error(tmp_path):
    with pytest.raises(UserError, match=r"Save it as one of '\.csv'"):
        read_examples(write_file(tmp_path / "a.ods", ""))
    assert read_examples(write_csv(tmp_path / "a.csv", ROWS)) == EXAMPLES


def test_renaming_column_resolves_prediction_error(tmp_path, trained_run):
    content = "first,second\na good one,a bad one\n"
    with pytest.raises(UserError, match="Rename a column"):
        trained_run().predict(write_file(tmp_path / "a.csv", content))
    (row,) = trained_run().predict(write_file(tmp_path / "a.csv", content.replace("first", "text")))
    assert row["text"] == "a good one"
