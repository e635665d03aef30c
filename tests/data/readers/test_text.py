import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import UserError
from finetune.data.readers import compression, text
from finetune.data.readers.text import TextFile
from tests.support.tables import read_examples, write_file


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encoding_is_detected(tmp_path, encoding):
    rows = [("I was charged twice at the café", "billing"), ("It’s been a week, and the card costs £5", "cards")]
    content = "".join("\t".join(row) + "\r\n" for row in [("text", "label"), *rows])
    assert read_examples(write_file(tmp_path / "a.tsv", content.encode(encoding))) == rows


def test_ambiguous_code_page_needs_data_encoding(tmp_path):
    path = write_file(tmp_path / "a.csv", "text,label\ncafé,1\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"data\.encoding"):
        read_examples(path)
    assert read_examples(path, encoding="cp1252") == [("café", "1")]


@given(content=st.text("ab é\r\n\x0b\u2028", max_size=40), block_size=st.integers(1, 9))
def test_lines_equal_builtin_open_for_any_block_size(tmp_path_factory, content, block_size):
    path = write_file(tmp_path_factory.mktemp("text") / "a.txt", content)
    with pytest.MonkeyPatch.context() as patch, path.open(encoding="utf-8") as file:
        patch.setattr(text, "BLOCK_CHARACTERS", block_size)
        assert list(TextFile(path, "a.txt", "utf-8").read_lines()) == list(file)


def test_overlong_line_is_rejected_with_its_number(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 8)
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 30)
    with pytest.raises(UserError, match="line 3: the limit is 30"):
        list(TextFile(write_file(tmp_path / "a.txt", "a\nb\n" + "c" * 40), "a.txt", "utf-8").read_lines())


@pytest.mark.parametrize("name", ["a.json.gz", "a.jsonl.gz", "a.csv.gz"])
def test_gzip_bomb_is_rejected_before_it_is_expanded(tmp_path, name):
    member = gzip.compress(b" " * 2**20 + b"\n", mtime=0)
    path = write_file(tmp_path / name, member * 1500)  # 1.5 GB when expanded
    with pytest.raises(UserError, match=r"100 times its compressed size.*Decompress"):
        read_examples(path)


def test_gzip_file_with_typical_ratio_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "MIN_CHECKED_SIZE", 100)
    content = "text,label\n" + "".join(f"ticket {index},a\n" for index in range(5000))
    assert len(read_examples(write_file(tmp_path / "a.csv.gz", gzip.compress(content.encode())))) == 5000
