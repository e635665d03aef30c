from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import UserError
from finetune.data.labeled.records import Record
from finetune.data.labeled.splits import Split, split_stratified


def split_texts(texts, classes, holdout_size, seed=0):
    records = [Record({"text": text}, str(label), "") for text, label in zip(texts, classes, strict=True)]
    return split_stratified(Split(records), holdout_size, seed, classes)


def test_holdout_is_stratified_and_seeded():
    texts = [str(index) for index in range(200)]
    classes = [0] * 150 + [1] * 49 + [2]
    train, validation = split_texts(texts, classes, 0.2)
    assert Counter(record.label for record in validation.records) == {"0": 30, "1": 10}
    assert len(train.records) == 160
    assert split_texts(texts, classes, 40)[1] == validation != split_texts(texts, classes, 40, seed=1)[1]


@given(st.integers(0, 1000))
def test_duplicate_texts_stay_in_one_split(seed):
    texts = [f"Text {index % 30}" if index % 4 else f"text  {index % 30}" for index in range(90)]
    train, validation = split_texts(texts, [index % 2 for index in range(90)], 0.3, seed)
    numbers = [{record.inputs["text"].split()[1] for record in split.records} for split in (train, validation)]
    assert numbers[0].isdisjoint(numbers[1])
    assert (len(train.records), len(validation.records)) == (63, 27)


def test_too_few_rows_are_rejected():
    with pytest.raises(UserError, match=r"data\.validation"):
        split_texts(["a", "b"], [0, 1], 0.1)


@given(seed=st.integers(0, 1000), nonzero_count=st.integers(2, 6))
def test_mostly_constant_scores_vary_in_both_splits(seed, nonzero_count):
    scores = [0.0] * 40 + [index + 0.5 for index in range(nonzero_count)]
    for split in split_texts(list(map(str, range(len(scores)))), scores, 0.1, seed):
        assert len({record.label for record in split.records}) > 1
