import json
import shutil

import datasets
import pandas as pd
import pytest
import torch
import yaml

import finetune
from finetune import UserError
from finetune.runs.log import read_log
from finetune.training import evaluators
from tests.support import tiny


@pytest.mark.parametrize("family", ["gpt1", "gpt2"])
@pytest.mark.parametrize("task", tiny.TASKS)
def test_each_task_converges_and_reloads(trained_run, task, family):
    run = trained_run(task, family)
    assert run.metrics["test"][run.recipe.train.metric] >= 0.9
    loaded_run = finetune.load(run.folder, device="cpu")
    rows = tiny.make_rows(task, 5, seed=9)
    assert loaded_run.predict(rows) == run.predict(rows)
    assert loaded_run.evaluate() == {"validation": run.metrics["validation"]}
    assert loaded_run.evaluate(run.recipe.data.test) == {"data": run.metrics["test"]}


def test_run_directory_contains_expected_files_and_step_log(trained_run):
    run_directory = trained_run().folder
    file_names = {"run.json", "recipe.yaml", "model.safetensors", "tokenizer.json", "log.jsonl", "metrics.json"}
    assert {path.name for path in run_directory.iterdir()} == file_names | {"assessment.json", "report.html"}
    steps = [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == list(range(1, 61))
    assert {"task_loss", "lm_loss", "examples", "tokens", "seconds"} <= steps[0].keys()
    assert steps[-1]["lm_loss"] < steps[0]["lm_loss"]


def patch_validation_scores(monkeypatch, scores):
    """Make validation report `scores` as accuracies, and return a list that receives the weights at each evaluation."""
    weight_snapshots = []
    remaining_scores = iter(scores)

    def validate_with_fixed_score(evaluator, loop, original_validate=evaluators.FinetuningEvaluator.validate):
        return original_validate(evaluator, loop)._replace(metrics={"accuracy": next(remaining_scores)})

    def record_weights(model, *arguments, original_compute_logits=evaluators.compute_logits):
        weight_snapshots.append(model.decoder.positions.clone())
        return original_compute_logits(model, *arguments)

    monkeypatch.setattr(evaluators.FinetuningEvaluator, "validate", validate_with_fixed_score)
    monkeypatch.setattr(evaluators, "compute_logits", record_weights)
    return weight_snapshots


def test_best_epoch_weights_are_saved(make_recipe, tmp_path, monkeypatch):
    weight_snapshots = patch_validation_scores(monkeypatch, [0.5, 0.9, 0.7])
    run = finetune.train(make_recipe(), ["train.epochs=3"], out=tmp_path / "run", quiet=True)
    assert run.manifest.best_step == 24
    for saved_weights in (*weight_snapshots[3:], run.model.decoder.positions):
        assert torch.equal(saved_weights, weight_snapshots[1])
    assert not torch.equal(weight_snapshots[1], weight_snapshots[2])


def test_early_stopping_triggers_after_evaluations_without_improvement(make_recipe, tmp_path, monkeypatch):
    patch_validation_scores(monkeypatch, [0.5, 0.4, 0.6, 0.6, 0.5, 0.9])
    run = finetune.train(make_recipe(), ["train.eval_every=2", "train.patience=2"], out=tmp_path / "run", quiet=True)
    assert [evaluation.step for evaluation in run.manifest.evaluations] == [2, 4, 6, 8, 10]
    assert (run.manifest.best_step, len(read_log(run.folder))) == (8, 10)


def test_saved_head_is_scaled_by_fitted_temperature(make_recipe, tmp_path, monkeypatch):
    validation_logits = []
    monkeypatch.setattr(
        evaluators, "fit_temperature", lambda target, labels, logits: validation_logits.append(logits) or 4.0
    )
    run = finetune.train(make_recipe(), ["train.max_steps=5"], out=tmp_path / "run", quiet=True)
    probabilities = [list(row["probabilities"].values()) for row in run.predict(tmp_path / "dev.jsonl")]
    torch.testing.assert_close(torch.tensor(probabilities), (torch.tensor(validation_logits[0]) / 4).softmax(1))


def test_tensorboard_logs_every_step(make_recipe, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = finetune.train(
        make_recipe(), ["train.max_steps=3", "train.tensorboard=true"], out=tmp_path / "run", quiet=True
    )
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    losses = [step["task_loss"] for step in read_log(run.folder)]
    assert [event.value for event in events.Scalars("train/task_loss")] == pytest.approx(losses)
    assert [event.step for event in events.Scalars("validation/accuracy")] == [3]


def test_multi_label_training_converges(make_recipe, tmp_path):
    recipe_path = make_recipe()
    for seed, name in enumerate(["train", "dev", "test"]):
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.make_multi_label_rows(160, seed))
    run = finetune.train(
        recipe_path, ["data.target=multi_label", "train.head_lr=0.01"], out=tmp_path / "run", quiet=True
    )
    assert run.metrics["test"]["f1_micro"] > 0.95
    predictions = run.predict([{"text": "cat good bad"}, {"text": "cat"}])
    assert [row["prediction"] for row in predictions] == [["bad", "good"], []]


def test_in_memory_rows_match_file_training_and_are_not_stored(make_recipe, tmp_path):
    recipe = yaml.safe_load(make_recipe().read_text())
    rows = tiny.make_rows("classification", 96)
    sources = [tmp_path / "train.jsonl", rows, pd.DataFrame(rows), datasets.Dataset.from_list(rows)]
    results = []
    for index, source in enumerate(sources):
        run = finetune.train(recipe | {"data": {"train": source}}, ["train.max_steps=2"], out=tmp_path / str(index))
        results.append((run.predict(rows[:3]), run.evaluate()))
    assert results == results[:1] * 4
    assert not any(rows[0]["text"].encode() in path.read_bytes() for path in run.folder.iterdir())
    with pytest.raises(UserError, match="Dataset in memory"):
        finetune.evaluate(run.folder)


def test_existing_run_is_not_overwritten(make_recipe, trained_run, tmp_path):
    copied_run_directory = shutil.copytree(trained_run().folder, tmp_path / "copy")
    original_contents = {path: path.read_bytes() for path in copied_run_directory.iterdir()}
    with pytest.raises(UserError, match="copy-2"):
        finetune.train(make_recipe(), out=copied_run_directory)
    assert {path: path.read_bytes() for path in copied_run_directory.iterdir()} == original_contents


def test_diverged_final_step_is_not_saved(make_recipe, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        finetune.train(make_recipe(), ["train.lr=1e30", "train.max_steps=1"], out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_dash_is_empty_label_set_in_training_and_evaluation(make_recipe, tmp_path):
    recipe_path = make_recipe()
    labels = ["a", "b", "a;b", "-"]
    tiny.write_rows(
        tmp_path / "train.jsonl", [{"text": f"cat {index}", "label": labels[index % 4]} for index in range(40)]
    )
    overrides = ["data.target=multi_label", "data.validation=", "data.test=", "train.max_steps=1"]
    run = finetune.train(recipe_path, overrides, out=tmp_path / "run", quiet=True)
    assert run.manifest.target.names == ["a", "b"]
    assert finetune.evaluate(run.folder) == {"validation": run.metrics["validation"]}


@pytest.mark.parametrize("quiet", [False, True])
def test_progress_is_written_to_stderr_unless_quiet(make_recipe, tmp_path, capsys, quiet):
    recipe_path = make_recipe()
    capsys.readouterr()
    finetune.train(recipe_path, ["train.max_steps=1"], out=tmp_path / "run", quiet=quiet)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr.count("step 1/1") == (0 if quiet else 1)
    assert (stderr == "") == quiet
