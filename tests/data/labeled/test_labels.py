import pytest

from finetune import UserError
from finetune.data.labeled.labels import infer_missing_label_values, infer_target
from finetune.data.labeled.records import Record
from finetune.recipe import DataConfig


def make_records(*labels):
    return [
        Record({"choices": ["x", "y", "z"]}, label, f"row {row_number}") for row_number, label in enumerate(labels, 1)
    ]


def infer_from_labels(labels, scores_choices=False, **options):
    return infer_target(make_records(*labels), DataConfig(train="unread.csv", **options), scores_choices)


def test_classes_map_by_name():
    target = infer_from_labels(["10", "2", "02", "2"])
    assert (target.names, target.majority) == (["02", "2", "10"], 1)
    assert target.encode(make_records("10", "02")) == [2, 0]
    with pytest.raises(UserError, match=r"row 1.*'3'.*'02', '2', '10'"):
        target.encode(make_records("3"))


def test_renamed_labels_are_read_under_either_name():
    target = infer_from_labels(["0", "1"], label_names={"0": "sad", "1": "glad"})
    assert target.encode(make_records("0", "sad", "1", "glad")) == [1, 1, 0, 0]


@pytest.mark.parametrize("labels", [["1.5", "4.5"], ["1,5", "4,5"]])
def test_scores_are_standardized_and_restored(labels):
    target = infer_from_labels(labels)
    assert target.encode(make_records(*labels)) == [-1, 1]
    assert target.decode_batch([[1.0]], make_records("")) == [{"prediction": 4.5}]


def test_total_row_is_rejected():
    rows = [Record({"text": text}, label, text) for text, label in [("a", "1.5"), ("b", "2"), ("Total", "3.5")]]
    with pytest.raises(UserError, match="Total: this row is the total"):
        infer_target(rows, DataConfig(train="unread.csv"), False)


def test_integers_are_classes_unless_target_is_score():
    assert infer_from_labels(["1", "5"]).kind == "class"
    assert infer_from_labels(["1", "5"], target="score").kind == "score"


@pytest.mark.parametrize(
    "labels, prediction", [(["0", "2"], 2), (["1", "3"], 3), (["a", "C"], "C"), (["x", "z"], "z")], ids=str
)
def test_prediction_uses_answer_format_of_labels(labels, prediction):
    target = infer_from_labels(labels, scores_choices=True)
    assert target.encode(make_records(*labels)) == [0, 2]
    assert target.decode_batch([[0, 0, 1]], make_records(""))[0]["prediction"] == prediction


@pytest.mark.parametrize(
    "labels, scores_choices, message",
    [
        (["Spam", "ham", "spam"], False, "differ only in spelling"),
        (["1", "0", "1.0"], False, "differ only in spelling"),
        (["pos", "neg", "pos."], False, "differ only in spelling"),
        (["a", "a"], False, "at least two labels"),
        (["1.5", "2", "n/a"], False, "row 3.*not a number"),
        (["1.5", "2", "nan"], False, "row 3.*not a number"),
        (["1.5e308", "0.5"], False, "row 1.*Rescale"),
        (["1,250", "2,500"], False, "decimals or thousands"),
        (["0", "1", "3"] * 7 + ["1,3"], False, "row 22.*data.target"),
        (["1", "2"], True, "data.answers"),
        (["0", "3"], True, "No single"),
    ],
)
def test_ambiguous_labels_are_rejected(labels, scores_choices, message):
    with pytest.raises(UserError, match=message):
        infer_from_labels(labels, scores_choices)


@pytest.mark.parametrize(
    "labels, expected",
    [
        (["yes", "no", "-"], ["-", "-1"]),
        (["+", "-", "0"], ["-1"]),
        (["pos", "neg", "-1"], ["-", "-1"]),
        (["spam", "-"], ["-1"]),
        (["-1", "0", "1"], ["-"]),
        (["-2", "-1", "0", "1", "2"], ["-"]),
        (["0.5", "1"], ["-"]),
    ],
    ids=str,
)
def test_dash_and_minus_one_are_missing_only_when_unambiguous(labels, expected):
    rows = [Record({"text": "a"}, label, "") for label in labels]
    assert infer_missing_label_values(rows, DataConfig(train="unread.csv")) == expected


def test_minus_one_among_class_indices_is_ambiguous():
    with pytest.raises(UserError, match=r"data\.no_label"):
        infer_missing_label_values(
            [Record({"text": "a"}, label, "") for label in ("0", "1", "2", "-1")], DataConfig(train="unread.csv")
        )


@pytest.mark.parametrize(
    "labels", [["a", "b", "a;b"], ["2", "7", "27", "2,27", "2,7"], ["a", "b", "a#b"], ["1", "2", "5", "1,5"]], ids=str
)
def test_joined_labels_need_explicit_target(labels):
    with pytest.raises(UserError, match="multi_label"):
        infer_from_labels(labels)


def test_comma_in_class_name_or_decimal_is_not_separator():
    assert infer_from_labels(["Food, drink", "Travel"]).kind == "class"
    assert infer_from_labels(["1", "1,5", "4,5", "4", "3"]).kind == "score"


def test_unicode_normalization_forms_are_one_label():
    labels = ["caf\u00e9", "tea", "cafe\u0301"]
    assert infer_from_labels(labels).encode(make_records(*labels)) == [0, 1, 0]


def test_too_many_classes_are_rejected():
    with pytest.raises(UserError, match="row 10001: too many"):
        infer_from_labels(map(str, range(20_000)))
