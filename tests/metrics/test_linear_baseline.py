import numpy as np
import pytest

from finetune.data.labeled.records import Record
from finetune.metrics import linear_baseline
from finetune.metrics.linear_baseline import LinearBaseline
from tests.support.targets import CHOICE_TARGET, FOUR_CLASS_TARGET, FOUR_LABEL_TARGET, REGRESSION_TARGET


def make_records(*columns):
    return [Record(dict(zip("ab", texts, strict=False)), "", "") for texts in zip(*columns, strict=True)]


@pytest.mark.parametrize("words", [[" red ", " green ", " blue "], "红绿蓝"], ids=["spaced", "unspaced"])
@pytest.mark.parametrize("target", [FOUR_CLASS_TARGET, FOUR_LABEL_TARGET], ids=["class", "multi_label"])
def test_baseline_learns_keywords_although_one_label_has_no_rows(target, words):
    indices = np.arange(90) % 3
    records = make_records([f"第{row_index}{words[index]}色" for row_index, index in enumerate(indices)])
    labels = indices if target is FOUR_CLASS_TARGET else np.eye(4)[indices]
    baseline = LinearBaseline.fit(target, records[:60], labels[:60])
    assert baseline.predict_rows(records[60:], labels[60:]).compute_metrics()["accuracy"] == 1


def test_baseline_learns_whether_a_pair_overlaps():
    first_word_ids, second_word_ids = np.random.default_rng(0).integers(6, size=(2, 600))
    records = make_records(map("word{}".format, first_word_ids), map("word{}".format, second_word_ids))
    labels = (first_word_ids == second_word_ids).astype(int)
    baseline = LinearBaseline.fit(FOUR_CLASS_TARGET, records[:400], labels[:400])
    assert baseline.predict_rows(records[400:], labels[400:]).compute_metrics()["accuracy"] == 1


def test_large_sorted_split_is_sampled_across_its_labels(monkeypatch):
    monkeypatch.setattr(linear_baseline, "MAX_TRAINING_CHARACTERS", 200)
    records, labels = make_records(["left"] * 500 + ["down"] * 500), [0] * 500 + [1] * 500
    baseline = LinearBaseline.fit(FOUR_CLASS_TARGET, records, labels)
    assert baseline.row_count == 50
    assert baseline.predict_rows(records, labels).compute_metrics()["accuracy"] == 1


@pytest.mark.parametrize(
    "target, texts, labels",
    [
        (CHOICE_TARGET, ["a", "b"], [0, 1]),
        (REGRESSION_TARGET, ["a", "b"], [0.0, 1.0]),
        (FOUR_CLASS_TARGET, ["a", "b"], [1, 1]),
        (FOUR_CLASS_TARGET, ["", " "], [0, 1]),
    ],
    ids=["choice", "score", "one_class", "no_text"],
)
def test_fit_returns_none_without_classes_or_text(target, texts, labels):
    assert LinearBaseline.fit(target, make_records(texts), labels) is None


def test_run_stores_the_baseline_for_every_split(trained_run):
    results = trained_run().read_results()
    assert {"estimate", "validation", "test"} <= results.keys()
    for result in [*results.values(), trained_run().assess()["validation"]]:
        assert (result.linear_baseline["accuracy"], result.linear_baseline_rows) == (1, 96)
