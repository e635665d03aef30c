import json
import os
import subprocess
import sys

import pytest

import finetune
from tests.support import tiny


def test_train_evaluate_and_predict_report_consistent_metrics(run_cli, make_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stdout, stderr = run_cli("train", make_recipe(), "train.max_steps=2", "data.max_length=8")
    assert "majority baseline" in stdout
    for expected_text in ("tokens/s", "left", "of 96 examples truncated"):
        assert expected_text in stderr
    assert not {"\x1b", "\r"} & set(stdout + stderr)

    metrics = json.loads((tmp_path / "runs/recipe/metrics.json").read_text())
    evaluation_json = run_cli("evaluate", "runs/recipe", "--data", "test.jsonl", "--json").out
    assert json.loads(evaluation_json) == {"data": pytest.approx(metrics["test"])}
    assert f"{metrics['validation']['accuracy']:.1%}" in run_cli("evaluate", "runs/recipe").out

    predictions_jsonl = run_cli("predict", "runs/recipe", "test.jsonl").out
    assert run_cli("predict", "runs/recipe", "test.jsonl", "--out", "out.jsonl").out == ""
    assert (tmp_path / "out.jsonl").read_text() == predictions_jsonl
    rows = [json.loads(line) for line in predictions_jsonl.splitlines()]
    assert [row["text"] for row in rows] == [row["text"] for row in tiny.make_rows("classification", 20, seed=2)]
    assert sum(row["prediction"] == row["label"] for row in rows) / 20 == metrics["test"]["accuracy"]


def test_inspect_json_reports_rows_and_label_counts(run_cli, make_recipe):
    report = json.loads(run_cli("inspect", make_recipe("entailment"), "--rows", 2, "--json").out)
    rows = tiny.make_rows("entailment", 96)
    assert report["rows"] == rows[:2]
    assert report["splits"]["train"]["examples"] == 96
    assert report["splits"]["train"]["labels"]["yes"] == sum(row["label"] == "yes" for row in rows)


def test_markup_and_control_characters_in_data_are_printed_literally(run_cli, make_recipe, tmp_path):
    recipe_path, control_text = make_recipe(), "[red]:smile:\x1b[2J\x9b"
    rows = [{"text": f"{control_text} {index}", "label": [control_text, "other"][index % 2]} for index in range(20)]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    stdout = run_cli("inspect", recipe_path, "data.validation=", "data.test=").out
    assert stdout.count("[red]:smile:\\u001b[2J\\u009b") >= 4
    assert "\x1b" not in run_cli("inspect", recipe_path, exit_code=2).err + stdout


def test_recipes_command_lists_and_copies_builtin_recipes(run_cli, tmp_path):
    assert "gpt1/story_cloze" in run_cli("recipes").out
    run_cli("recipes", "rte", "--out", tmp_path)
    assert (tmp_path / "rte.yaml").is_file()


def test_user_error_exits_2_without_creating_run_directory(run_cli, make_recipe, tmp_path):
    stdout, stderr = run_cli("train", make_recipe(), "train.epoch=1", "--out", tmp_path / "run", exit_code=2)
    assert (stdout, stderr) == ("", "error: train.epoch: unknown key. Did you mean 'epochs'?\n")
    assert not (tmp_path / "run").exists()
    assert "no run" in run_cli("evaluate", tmp_path / "run", exit_code=2).err


@pytest.mark.parametrize("arguments", ["--help", "inspect {recipe}", "train {recipe} data.columns.text=wrong"])
def test_help_inspect_and_invalid_recipe_do_not_import_torch(make_recipe, tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "finetune", *arguments.format(recipe=make_recipe()).split()]
    stderr = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "typer" in imported_modules
    assert "Traceback" not in stderr
    assert imported_modules.isdisjoint({"torch", "transformers", "datasets"})


def test_json_is_utf8_in_any_locale(make_recipe, tmp_path):
    path = make_recipe()
    tiny.write_rows(tmp_path / "train.jsonl", [{"text": "café", "label": label} for label in ("yes", "no")])
    command = [sys.executable, "-m", "finetune", "inspect", path, "--json"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert json.loads(output)["rows"][0]["text"] == "café"


@pytest.mark.parametrize("value, overrides", [("", []), ("''", []), ("train.jsonl", ["data={train: }"])])
def test_blank_data_train_is_reported_as_required(run_cli, model_directory, tmp_path, value, overrides):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"model: {model_directory('gpt2')}\ntask: classification\ntrain:\ndata:\n  train: {value}\n")
    assert run_cli("inspect", path, *overrides, exit_code=2).err == "error: data.train: this key is required.\n"


def test_version_option_prints_package_version(run_cli):
    assert run_cli("--version").out == f"finetune {finetune.__version__}\n"


@pytest.mark.parametrize(
    "command_line, expected",
    [("finetune pre", ["predict", "pretrain"]), ("finetune train quickstart --res", ["--resume"])],
)
def test_bash_completion_lists_matching_commands_and_options(command_line, expected):
    environment = {
        "_FINETUNE_COMPLETE": "complete_bash",
        "COMP_WORDS": command_line,
        "COMP_CWORD": str(len(command_line.split()) - 1),
    }
    stdout = subprocess.check_output([sys.executable, "-m", "finetune"], env=os.environ | environment, text=True)
    assert sorted(stdout.split()) == expected
