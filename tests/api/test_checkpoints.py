"""Loading, evaluating and exporting checkpoints; validation predictions; and reports on other rows."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import finetune
from tests.support import tiny

TEXTS = ["the cat good", "a dog bad", "home"]
CONSTANT_SCHEDULE = {"train.schedule": "constant", "train.warmup": 0}  # so that a shorter run has the same steps


def compute_log_odds(run):
    head_weight = run.model.head.weight.detach()
    return torch.from_numpy(run.embed(TEXTS)) @ (head_weight[1] - head_weight[0])


@pytest.fixture(scope="module")
def checkpointed_run(model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpointed")
    recipe = tiny.write_recipe("classification", model_directory("gpt2"), directory)
    overrides = {"train": {"max_steps": 6, "eval_every": 2, "save_every": 1, "keep_checkpoints": True}}
    return finetune.train(recipe, overrides | CONSTANT_SCHEDULE, out=directory / "run", quiet=True)


def test_checkpoint_equals_run_that_ends_at_its_step(checkpointed_run, tmp_path):
    files = sorted(
        str(path.relative_to(checkpointed_run.folder)) for path in checkpointed_run.folder.glob("checkpoints/*/*")
    )
    assert files == [
        f"checkpoints/step-{step:09}/{name}" for step in (2, 4, 6) for name in ("metrics.json", "model.safetensors")
    ]
    recipe, checkpoint_path = (
        checkpointed_run.folder.parent / "recipe.yaml",
        checkpointed_run.folder / "checkpoints" / "step-2",
    )
    expected = finetune.train(recipe, {"train.max_steps": 2} | CONSTANT_SCHEDULE, out=tmp_path / "short", quiet=True)
    assert finetune.predict(checkpoint_path, TEXTS) == expected.predict(TEXTS) != checkpointed_run.predict(TEXTS)
    assert finetune.evaluate(checkpoint_path) == expected.evaluate()

    checkpoint = finetune.load(checkpoint_path)
    assert checkpoint.step == 2 and checkpoint.metrics.keys() == {"validation"}
    exported_directory = finetune.export(checkpoint, tmp_path / "exported")
    expected_weights = load_file(finetune.export(expected, tmp_path / "expected") / "model.safetensors")
    torch.testing.assert_close(load_file(exported_directory / "model.safetensors"), expected_weights, rtol=0, atol=0)
    model_card = (exported_directory / "README.md").read_text()
    assert "weights of step 2" in model_card and "| test |" not in model_card


@pytest.mark.parametrize(
    ("family", "overrides"), [("gpt2_untied", {"train.lm_weight": 0}), ("gpt2", {"train.freeze": "all"})]
)
def test_resume_checkpoint_of_unfinished_run_has_uncalibrated_weights(make_recipe, tmp_path, family, overrides):
    class CheckpointLoadingCallback(finetune.Callback):
        def on_checkpoint(self, step, path):
            self.log_odds = compute_log_odds(finetune.load(path))
            self.export_directory = finetune.export(path, tmp_path / "exported")

    callback = CheckpointLoadingCallback()
    recipe = make_recipe(family=family)
    overrides = overrides | CONSTANT_SCHEDULE
    longer_overrides = overrides | {"train.max_steps": 3, "train.save_every": 2}
    finetune.train(recipe, longer_overrides, out=tmp_path / "run", quiet=True, callbacks=[callback])
    expected = finetune.train(recipe, overrides | {"train.max_steps": 2}, out=tmp_path / "short", quiet=True)
    expected_log_odds = compute_log_odds(expected) * expected.manifest.temperature
    torch.testing.assert_close(callback.log_odds, expected_log_odds, rtol=1e-3, atol=1e-5)
    assert (callback.export_directory / "model.safetensors").is_file()


def test_stored_checkpoint_loads_and_corrupt_one_is_rejected(tmp_path):
    stored_directory = Path(__file__).parents[1] / "stored" / "checkpoint_version_2"
    run_directory = shutil.copytree(stored_directory / "full", tmp_path / "full")
    (row,) = finetune.checkpoints(run_directory, stored_directory / "dev.jsonl")
    assert row["step"] == 7
    shard_path = Path(row["path"], "part-0.safetensors")
    shard_path.write_bytes(shard_path.read_bytes()[:-4] + b"abcd")
    with pytest.raises(finetune.UserError, match="is corrupt"):
        finetune.checkpoints(run_directory, stored_directory / "dev.jsonl")


def test_pretraining_checkpoints_reproduce_logged_loss(make_pretraining_recipe, tmp_path):
    overrides = {"train": {"max_steps": 2, "eval_every": 1, "keep_checkpoints": True}}
    run = finetune.pretrain(make_pretraining_recipe(), overrides, out=tmp_path / "run", quiet=True)
    losses = [row["metrics"]["loss"] for row in finetune.checkpoints(run)]
    assert losses == pytest.approx([evaluation.loss for evaluation in run.manifest.evaluations], rel=1e-5)


def test_checkpoints_command_tabulates_each_step(checkpointed_run, run_cli):
    rows = json.loads(run_cli("checkpoints", checkpointed_run.folder, "--json").out)["checkpoints"]
    assert [(row["step"], row["metrics"]["accuracy"]) for row in rows] == [
        (evaluation.step, evaluation.score) for evaluation in checkpointed_run.manifest.evaluations
    ]
    (selected_row,) = [
        row
        for row in finetune.checkpoints(checkpointed_run, iter(tiny.make_rows("classification", 20, 2)))
        if row["selected"]
    ]
    assert selected_row["metrics"] == pytest.approx(checkpointed_run.metrics["test"])
    table = run_cli("checkpoints", checkpointed_run.folder, "--data", checkpointed_run.folder.parent / "test.jsonl").out
    assert f"{checkpointed_run.step}*" in table


def test_missing_checkpoint_errors_suggest_a_fix(checkpointed_run, trained_run):
    with pytest.raises(finetune.UserError, match="The run has 'step-000000002'"):
        finetune.load(checkpointed_run.folder / "checkpoints" / "step-3")
    with pytest.raises(finetune.UserError, match="keep_checkpoints=true"):
        finetune.checkpoints(trained_run())


@pytest.mark.parametrize("task", ["classification", "similarity", "multiple_choice"])
def test_validation_predictions_equal_predictions_of_its_file(trained_run, run_cli, task):
    run = trained_run(task)
    rows = [json.loads(line) for line in run_cli("predict", run.folder, "--validation").out.splitlines()]
    assert all("dev.jsonl" in row.pop("location") for row in rows)
    assert rows == run.predict(run.folder.parent / "dev.jsonl")


def test_report_analyzes_other_rows_and_omits_texts_inside_run(checkpointed_run, run_cli, tmp_path):
    rows = [{"text": "far far home", "label": label} for label in ("yes", "no")]  # one of them is mispredicted
    data_path, checkpoint_path = (
        tiny.write_rows(tmp_path / "new.jsonl", rows),
        checkpointed_run.folder / "checkpoints/step-4",
    )
    run_cli("report", checkpointed_run.folder, checkpoint_path, "--data", data_path, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("on 2 rows of the given data") == page.count("far far home") == 2
    assert "accuracy 50.0%" in page and "checkpoint at step 4" in page
    assert (
        "is an input"
        in run_cli("report", checkpointed_run.folder, "--data", data_path, "--out", data_path, exit_code=2).err
    )

    run_directory = shutil.copytree(checkpointed_run.folder, tmp_path / "run")
    nested_report_path = finetune.report(
        run_directory, run_directory / "checkpoints/step-000000004/page.html", data=rows
    )
    assert "far far home" not in nested_report_path.read_text()
