import pytest

from finetune import UserError
from tests.support.tables import read_examples, write_file

CONTENT = "text,label\ngood,a\n"


@pytest.mark.parametrize(
    "name, content, message",
    [("a.txt", "I was charged twice.", "no column 'text'"), ("a.pdf", "", "unsupported file format")],
)
def test_file_without_rows_is_rejected(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_examples(write_file(tmp_path / name, content))


def test_hidden_files_are_ignored_and_other_skipped_files_are_logged(tmp_path, caplog):
    for name in ("a.csv", ".ipynb_checkpoints/a.csv", "README.md"):
        write_file(tmp_path / name, CONTENT)
    assert read_examples(tmp_path) == [("good", "a")]
    assert "1 of 2 files are skipped: 'README.md'" in caplog.text


@pytest.mark.parametrize("name", ["b.xls", "b.ODS", "b.csv.zip"])
def test_unsupported_table_in_directory_is_rejected(tmp_path, name):
    write_file(tmp_path / "a.csv", CONTENT)
    write_file(tmp_path / name, "")
    with pytest.raises(UserError, match=f"cannot be read: '{name}'"):
        read_examples(tmp_path)


def test_headers_in_directory_may_differ_in_case_and_order_only(tmp_path):
    write_file(tmp_path / "a.csv", CONTENT)
    write_file(tmp_path / "b.csv", "Label,TEXT\nb,bad\n")
    assert read_examples(tmp_path) == [("good", "a"), ("bad", "b")]
    write_file(tmp_path / "c.csv", "body,label\nbad,b\n")
    with pytest.raises(UserError, match=r"c\.csv has the columns 'body', 'label'"):
        read_examples(tmp_path)


def test_files_in_directory_may_differ_only_in_unused_columns(tmp_path):
    write_file(tmp_path / "a.csv", "id,text,label\n1,late,a\n")
    write_file(tmp_path / "b.csv", "text,label,note\nlost,b,seen\n")
    assert read_examples(tmp_path) == [("late", "a"), ("lost", "b")]
    write_file(tmp_path / "c.csv", "id,text,topic\n2,high,a\n")
    with pytest.raises(UserError, match=r"c\.csv has the columns 'id', 'text', 'topic'"):
        read_examples(tmp_path)


@pytest.mark.parametrize("other_name, expects_warning", [("test.csv", True), ("train-2.csv", False)])
def test_directory_that_mixes_splits_is_reported(tmp_path, caplog, other_name, expects_warning):
    for name in ("train.csv", other_name):
        write_file(tmp_path / name, CONTENT)
    assert len(read_examples(tmp_path)) == 2
    assert ("is read as one split" in caplog.text) == expects_warning
