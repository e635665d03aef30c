"""Column matching for the inputs of prediction and evaluation."""

import csv
import json

import pytest

import finetune
from finetune import UserError
from tests.support.tables import CLASS_NAMES, make_sentence, write_csv, write_file, write_json_lines

TEXTS = ["the cat sat good", "a dog ran bad"]
OVERRIDES = ["train.epochs=1", "train.device=cpu", "train.precision=fp32"]


def get_probabilities(rows):
    return [row["probabilities"] for row in rows]


@pytest.fixture
def train_from_file(model_directory, tmp_path):
    def train_run(path):
        recipe = finetune.init(path, tmp_path / "recipe.yaml", model=str(model_directory("gpt2")))
        return finetune.train(recipe, OVERRIDES, out=tmp_path / "run", quiet=True)

    return train_run


@pytest.mark.parametrize(
    "content",
    [
        'id,"Agent\nname",text\n1,Ann,{0}\n2,Bob,{1}\n',
        "Customer message\n{0}\n{1}\n",
        "id,created,details,user name\n1,2024-01-01 10:00,{0},Ann Lee\n2,2024-01-02 11:00,{1},Bob Ray\n",
    ],
)
def test_text_column_is_detected(trained_run, tmp_path, content):
    actual = trained_run().predict(write_file(tmp_path / "a.csv", content.format(*TEXTS)))
    assert get_probabilities(actual) == get_probabilities(trained_run().predict([{"text": text} for text in TEXTS]))


@pytest.mark.parametrize("content", ["{0}\n{1}\n", "Bad service\n{0}\n", "subject,details\n{0},{1}\n"])
def test_headerless_or_ambiguous_file_is_rejected(trained_run, tmp_path, content):
    with pytest.raises(UserError, match="no column 'text'"):
        trained_run().predict(write_file(tmp_path / "a.csv", content.format(*TEXTS)))


def test_pass_through_csv_values_are_unchanged(trained_run, tmp_path):
    rows = [["code", " note", "text"], ["  007", ' said "hi", ', " the cat "], ["1.10", "two\nlines", "a dog"]]
    trained_run().predict(write_csv(tmp_path / "a.csv", rows), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[:3] for row in csv.reader(file)] == rows


def test_pass_through_json_values_are_unchanged(trained_run, tmp_path):
    json_members = '"code": 1.10, "meta": {"size": [1e3, 12345678901234567890.5]}, "text": "the cat"'
    trained_run().predict(write_file(tmp_path / "a.jsonl", f"{{{json_members}}}"), tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().startswith(f"{{{json_members}, ")


def test_run_trained_with_nested_column_and_row_filter_predicts_every_row(train_from_file, tmp_path):
    labels = [*CLASS_NAMES, "billing#repair"]
    rows = [
        {"text": {"body": make_sentence(index)}, "label": labels[index % 4], "answer": "accept" if index else "reject"}
        for index in range(24)
    ]
    run = train_from_file(write_json_lines(tmp_path / "a.jsonl", rows))
    predictions = run.predict(tmp_path / "a.jsonl")
    assert [{key: row[key] for key in list(row)[:-2]} for row in predictions] == rows
    (flat_prediction,) = run.predict([{"text": make_sentence(0)}])
    assert flat_prediction["probabilities"] == pytest.approx(predictions[0]["probabilities"], abs=1e-5)
    loaded_run = finetune.load(tmp_path / "run")
    assert loaded_run.evaluate()["validation"] == pytest.approx(run.metrics["validation"], abs=1e-5)
    assert loaded_run.evaluate([{"text": "only joined labels", "label": "repair#billing"}]).keys() == {"data"}


def test_run_trained_on_prefixed_lines_never_drops_first_word(train_from_file, tmp_path):
    lines = [f"{CLASS_NAMES[index % 3]} {make_sentence(index)}" for index in range(24)]
    run = train_from_file(write_file(tmp_path / "a.train", "\n".join(lines)))
    assert run.predict(write_file(tmp_path / "b.txt", lines[0]))[0]["text"] == make_sentence(0)
    with pytest.raises(UserError, match="header"):
        run.predict(write_file(tmp_path / "c.txt", "\n".join(TEXTS)))
    path = write_csv(tmp_path / "d.csv", [("Ticket ID", "message"), *enumerate(TEXTS)])
    assert [row["message"] for row in run.predict(path)] == TEXTS


def test_run_trained_without_header_accepts_named_text_column(train_from_file, tmp_path):
    run = train_from_file(write_csv(tmp_path / "a.csv", [(index % 2, make_sentence(index)) for index in range(24)]))
    actual = run.predict(write_file(tmp_path / "b.csv", "\n".join(["message", *TEXTS])))
    assert [row["message"] for row in actual] == TEXTS


def test_training_on_mostly_zero_scores_yields_finite_metrics(train_from_file, tmp_path):
    scores = [0] * 35 + [35.5, 36.5, 37.5, 38.5, 39.5]
    rows = [{"text": make_sentence(index), "score": score} for index, score in enumerate(scores)]
    metrics = train_from_file(write_json_lines(tmp_path / "a.jsonl", rows)).metrics["validation"]
    assert json.loads(json.dumps(metrics, allow_nan=False))["pearson"] != 0
