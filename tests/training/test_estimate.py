import json
import shutil
from pathlib import Path

import pytest

import finetune
from finetune.inference.run_weights import BestWeightsMetadata
from finetune.runs.folder import EvaluationRecord
from finetune.training import evaluators
from finetune.training.trainer import get_rejected_steps
from tests.support import tiny


def train_until_final_evaluation(recipe_path, overrides, run_directory):
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(ZeroDivisionError):
        monkeypatch.setattr(evaluators.FinetuningEvaluator, "evaluate_splits", lambda *arguments: 1 / 0)
        finetune.train(recipe_path, overrides, out=run_directory, quiet=True)


@pytest.mark.parametrize("task", tiny.TASKS)
def test_estimate_has_every_validation_metric(trained_run, task):
    run = trained_run(task)
    assert run.metrics["estimate"].keys() == run.metrics["validation"].keys()
    assert run.metrics["estimate"][run.recipe.train.metric] > 0.8


def test_estimate_is_first_score_in_terminal_report_and_model_card(run_cli, make_recipe, tmp_path):
    run_directory = tmp_path / "run"
    output = run_cli(
        "train", make_recipe(), "data.test=", "train.max_steps=4", "train.eval_every=1", "--out", run_directory
    )
    accuracy = json.loads((run_directory / "metrics.json").read_text())["estimate"]["accuracy"]
    first_line = output.out.splitlines()[0]
    assert first_line.startswith(f"accuracy {accuracy:.1%} (95% interval ")
    assert "expected on new rows" in first_line
    model_card = finetune.export(run_directory, tmp_path / "export") / "README.md"
    for text in (output.out, (run_directory / "report.html").read_text(), model_card.read_text()):
        assert text.index(first_line) < text.index("majority baseline")


def test_test_rows_that_occur_in_training_are_counted_and_excluded(run_cli, make_recipe, tmp_path):
    path = make_recipe()
    seen_rows = [row | {"text": row["text"].upper()} for row in tiny.make_rows("classification", 5)]
    unseen_rows = [row | {"text": f"new {row['text']}"} for row in tiny.make_rows("classification", 12, seed=5)]
    tiny.write_rows(tmp_path / "test.jsonl", seen_rows + unseen_rows)
    output = run_cli("train", path, "train.max_steps=4", "--out", tmp_path / "run").out
    assert "on 12 test rows that are not in the training or validation data" in output.splitlines()[0]
    assert "5 of 17 test rows also occur in the training or validation data" in output
    run = finetune.load(tmp_path / "run", device="cpu")
    assert run.metrics["test_unseen"] == pytest.approx(run.evaluate(unseen_rows)["data"], abs=1e-5)


def test_copy_of_the_training_file_is_not_the_first_score(run_cli, make_recipe, tmp_path):
    """The validation rows are held out of that file, and must not count as unseen test rows."""
    path = make_recipe()
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "test.jsonl")
    output = run_cli("train", path, "data.validation=", "train.max_steps=1", "--out", tmp_path / "run").out
    assert "expected on new rows" in output.splitlines()[0]
    assert "96 of 96 test rows also occur in the training or validation data." in output


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_resume_computes_the_same_estimate_unless_predictions_are_corrupt(make_recipe, tmp_path, is_corrupt):
    path, overrides = make_recipe(), ["train.max_steps=3", "train.eval_every=1"]
    expected = finetune.train(path, overrides, out=tmp_path / "uninterrupted", quiet=True).metrics
    train_until_final_evaluation(path, overrides, tmp_path / "run")
    if is_corrupt:
        del expected["estimate"]
        for file in (tmp_path / "run" / "evaluations").iterdir():
            file.write_bytes(file.read_bytes()[:-30])
    assert finetune.train(path, overrides, out=tmp_path / "run", quiet=True, resume=True).metrics == expected
    assert not (tmp_path / "run" / "evaluations").exists()


def test_checkpoint_without_validation_predictions_reports_no_estimate(run_cli, tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "stored" / "checkpoint_version_2", tmp_path / "stored")
    output = run_cli("train", directory / "full.yaml", "--out", directory / "full", "--resume").out
    assert "this run has no corrected estimate" in output
    assert list(json.loads((directory / "full" / "metrics.json").read_text())) == ["validation"]


def test_steps_whose_weights_are_missing_are_not_candidates():
    """Step 2 scored best, but its weights were corrupt on resuming, so step 4 was selected among steps 3 to 5."""
    scores = [0.6, 0.9, 0.5, 0.8, 0.7]
    evaluations = [EvaluationRecord(step=step, score=score) for step, score in enumerate(scores, 1)]
    assert get_rejected_steps(evaluations, BestWeightsMetadata(step=4, score=0.8, temperature=1), "accuracy") == [3, 5]
    best_metadata = BestWeightsMetadata(step=2, score=0.9, temperature=1)
    assert get_rejected_steps(evaluations, best_metadata, "accuracy") == [1, 3, 4, 5]
