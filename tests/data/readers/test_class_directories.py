import pytest

from finetune import UserError
from tests.support.tables import read_examples, write_file


@pytest.mark.parametrize("name", ["0.txt", "51060", "nested/a.eml"])
def test_directory_name_is_label(tmp_path, caplog, name):
    for label in ("neg", "pos", "unsup"):
        write_file(tmp_path / label / name, f"From: {label}, text\n\nbody\n")
    write_file(tmp_path / "urls.txt", "not an example")
    assert read_examples(tmp_path) == [(f"From: {label}, text\n\nbody", label) for label in ("neg", "pos")]
    assert "'urls.txt'" in caplog.text


@pytest.mark.parametrize("content", ["text\tlabel\n{0}\tx\n", "text,label\n{0},x\n", '{{"text": "{0}", "label": "x"}}'])
def test_subdirectories_of_tables_are_not_classes(tmp_path, content):
    for name in ("high", "middle"):
        write_file(tmp_path / name / "0.txt", content.format(name))
    assert read_examples(tmp_path) == [("high", "x"), ("middle", "x")]


def test_split_directories_are_classes_only_with_explicit_layout(tmp_path):
    for name in ("test", "train"):
        write_file(tmp_path / name / "0.txt", f"a {name} ticket")
    with pytest.raises(UserError, match=r"look like splits.*data\.layout=class_directories"):
        read_examples(tmp_path)
    assert read_examples(tmp_path, layout="class_directories") == [
        ("a test ticket", "test"),
        ("a train ticket", "train"),
    ]
