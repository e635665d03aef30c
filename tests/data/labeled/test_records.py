import pytest

from finetune import UserError
from finetune.transforms import MultipleChoice
from tests.support.tables import read_examples, read_records, write_file


def test_role_joins_columns_and_choice_count_varies(tmp_path):
    path = write_file(tmp_path / "a.csv", "s1,s2,a,b,c,label\nOne.,Two.,x,y,,0\nOne.,,x,y,z,2\n")
    examples = read_examples(path, MultipleChoice, columns={"context": ["s1", "s2"], "choices": ["a", "b", "c"]})
    assert examples == [("One. Two.", ["x", "y"], "0"), ("One.", ["x", "y", "z"], "2")]


@pytest.mark.parametrize(
    "choices, label",
    [
        ("['x' 'y']", "B"),
        ({"text": ["x", "y"], "label": ["1", "2"]}, "2"),
        ([{"label": "p", "text": "x"}, {"label": "q", "text": "y"}], "q"),
        ({"first": "x", "second": "y"}, ["second"]),
    ],
    ids=str,
)
def test_choice_cell_notations_give_same_example(choices, label):
    rows = [{"question": "?", "choices": choices, "label": label}]
    assert read_examples(rows, MultipleChoice) == [("?", ["x", "y"], "B")]


def test_answer_may_name_its_choice_column():
    rows = [{"question": "?", "choice1": "x", "choice2": "y", "label": "choice2"}]
    assert read_examples(rows, MultipleChoice, columns={"choices": ["choice1", "choice2"]}) == [("?", ["x", "y"], "B")]


@pytest.mark.parametrize(
    "row, message",
    [
        ({"prompt": "?", "choices": ["a", "b"]}, "'context', 'question'"),
        ({"question": "?", "choices": ["a"] * 257}, "too many"),
        ({"question": "?", "choices": "a, b, c"}, "JSON list"),
    ],
)
def test_invalid_multiple_choice_row_is_rejected(row, message):
    with pytest.raises(UserError, match=message):
        read_examples([row | {"label": 0}], MultipleChoice)


def test_path_that_no_row_has_is_rejected():
    with pytest.raises(UserError, match=r"no row has a value at 'data\.txet'"):
        read_examples([{"data": {"text": "a"}, "label": 1}], columns={"text": "data.txet"})


def test_filter_applies_with_and_without_labels(caplog):
    rows = [{"text": str(index), "label": "a", "meta": {"ok": index < 3}, "part": index} for index in range(5)]
    row_filter = {"meta.ok": "true", "PART": [1, 2, 3]}
    assert read_examples(rows, filter=row_filter) == [("1", "a"), ("2", "a")]
    assert "data.filter skips 3 of 5 rows" in caplog.text
    assert len(read_records(rows, with_labels=False, filter=row_filter)) == 2


@pytest.mark.parametrize(
    "row_filter, message", [({"prat": "a"}, "no column 'prat'.*'part'"), ({"part": "A"}, "no row matches.*'a'")]
)
def test_misspelled_filter_is_rejected(row_filter, message):
    with pytest.raises(UserError, match=message):
        read_examples([{"text": "x", "label": "y", "part": "a"}], filter=row_filter)
