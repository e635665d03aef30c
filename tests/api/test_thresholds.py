import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score, precision_score, recall_score

import finetune
from finetune import UserError
from tests.support import tiny


@pytest.fixture
def run_directory(trained_run, tmp_path):
    return shutil.copytree(trained_run().folder, tmp_path / "run")


def test_stored_threshold_applies_to_predict_evaluate_and_report_until_reset(run_cli, run_directory, tmp_path):
    rows = tiny.make_rows("classification", 60, seed=7)
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    original_predictions = finetune.predict(run_directory, rows)
    arguments = ["threshold", run_directory, "--data", path, "--label", "yes"]
    rule = json.loads(run_cli(*arguments, "--min-recall", 0.5, "--json").out)
    assert rule == json.loads((run_directory / "decision.json").read_text())

    predictions = finetune.predict(run_directory, rows)
    labels, predicted_labels = ([row[key] == "yes" for row in predictions] for key in ("label", "prediction"))
    assert predicted_labels == [
        row["probabilities"]["yes"] >= rule["thresholds"]["yes"] for row in original_predictions
    ]
    expected = [precision_score(labels, predicted_labels), recall_score(labels, predicted_labels)]
    assert [score["value"] for score in rule["scores"]] == pytest.approx(expected)

    (run_directory / "decision.json").write_text(json.dumps(rule | {"thresholds": {"yes": 0}}))
    assert finetune.evaluate(run_directory, rows)["data"]["accuracy"] == np.mean(labels)
    assert "expected on new rows; " in finetune.report(run_directory, tmp_path / "page.html").read_text()
    assert "95% interval" in run_cli(*arguments, "--min-precision", 0.95).out
    run_cli("threshold", run_directory, "--reset")
    assert finetune.predict(run_directory, rows) == original_predictions


def test_predict_abstains_below_min_confidence(run_directory, tmp_path):
    run, rows = finetune.load(run_directory), tiny.make_rows("classification", 20, seed=7)
    confidences = np.array([max(row["probabilities"].values()) for row in run.predict(rows)])
    coverage, _ = finetune.threshold(run, rows, min_confidence=confidences.mean())["scores"]
    predictions = run.predict(rows, tmp_path / "out.csv")
    assert [row["prediction"] is None for row in predictions] == list(confidences < confidences.mean())
    assert 0 < coverage["value"] == np.mean(confidences >= confidences.mean()) < 1


def test_validation_rows_that_occur_in_training_do_not_select_the_rule(make_recipe, tmp_path):
    recipe_path, seen_rows = make_recipe(), tiny.make_rows("classification", 5)
    tiny.write_rows(tmp_path / "dev.jsonl", seen_rows + [row | {"text": f"new {row['text']}"} for row in seen_rows[:3]])
    run = finetune.train(recipe_path, ["train.max_steps=1", "data.test="], out=tmp_path / "run", quiet=True)
    assert finetune.threshold(run, min_confidence=0.6)["rows"] == 3


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "exactly one of"),
        ({"min_precision": 0.9, "min_recall": 0.9}, "exactly one of"),
        ({"min_precision": 95}, "such as 0.95, got 95"),
        ({"min_precision": 0.9}, "name a class with --label"),
        ({"min_precision": 0.9, "label": "yse"}, "not in the training data"),
        ({"min_precision": 0.9, "label": "yes", "data": [{"text": "bad", "label": "no"}]}, "No threshold gives"),
    ],
)
def test_invalid_request_raises_and_stores_nothing(run_directory, options, message):
    with pytest.raises(UserError, match=message):
        finetune.threshold(run_directory, **options)
    assert not (run_directory / "decision.json").exists()


def test_tuned_thresholds_are_stored_and_reproduce_the_stored_metrics(make_recipe, tmp_path):
    recipe_path, overrides = make_recipe(), ["train.max_steps=2", "train.eval_every=1", "train.tune_thresholds=true"]
    with pytest.raises(UserError, match="needs a multi-label target"):
        finetune.inspect(recipe_path, overrides)
    for seed, name in enumerate(["train", "dev", "test"]):
        rows = tiny.make_multi_label_rows(60, seed)
        tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
    finetune.train(
        recipe_path,
        [*overrides, "data.target=multi_label", "train.keep_checkpoints=true"],
        out=tmp_path / "run",
        quiet=True,
    )

    run = finetune.load(tmp_path / "run")
    predictions = run.predict(rows)
    labels, predicted_labels = (
        [[name in row[key] for name in ("bad", "good")] for row in predictions] for key in ("label", "prediction")
    )
    probabilities = np.array([list(row["probabilities"].values()) for row in predictions])
    assert predicted_labels == (probabilities >= [run.thresholds["bad"], run.thresholds["good"]]).tolist()
    assert predicted_labels != (probabilities > 0.5).tolist()
    assert run.metrics["test"]["f1_macro"] == pytest.approx(f1_score(labels, predicted_labels, average="macro"))
    assert run.metrics["validation"]["f1_micro"] == max(record.score for record in run.manifest.evaluations)
    for record in run.manifest.evaluations:
        metrics = finetune.evaluate(run.folder / "checkpoints" / f"step-{record.step}")["validation"]
        assert metrics["f1_micro"] == record.score
