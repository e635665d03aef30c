import pytest

from finetune import UserError
from tests.support.tables import make_sentence, read_examples, write_file


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.train", "a"])
@pytest.mark.parametrize(
    "line_format",
    [
        "__label__{label} {text}",
        "__label__{label}\t{text}",
        "__label__{label} , {text}",
        "{text} __label__{label}",
        "{label} {text}",
    ],
)
def test_prefixed_lines_are_read_with_any_suffix(tmp_path, name, line_format):
    examples = [(make_sentence(index), ["DESC:manner", "HUM:ind"][index % 2]) for index in range(12)]
    content = "\n".join(line_format.format(text=text, label=label) for text, label in examples)
    assert read_examples(write_file(tmp_path / name, content)) == examples


def test_fasttext_line_may_have_several_labels_or_none(tmp_path):
    path = write_file(tmp_path / "a.txt", "__label__b __label__a one\n\ntwo\n__label__a three\n")
    assert read_examples(path, target="multi_label") == [("one", '["a", "b"]'), ("three", '["a"]')]


@pytest.mark.parametrize("first_words", [["The", "My"], ["Orders", "Parcels"], ["the", "orders"]])
def test_sentence_starts_are_labels_only_with_explicit_layout(tmp_path, first_words):
    examples = [(f"came late {index} times", first_words[index % 2]) for index in range(20)]
    path = write_file(tmp_path / "a.txt", "\n".join(f"{label} {text}" for text, label in examples))
    with pytest.raises(UserError, match="no column 'text'"):
        read_examples(path)
    assert read_examples(path, layout="prefixed_lines") == examples


def test_header_takes_precedence_over_explicit_layout(tmp_path):
    path = write_file(tmp_path / "a.csv", "row id,text,label\n1,a b,c\n")
    assert read_examples(path, layout="prefixed_lines") == [("a b", "c")]
