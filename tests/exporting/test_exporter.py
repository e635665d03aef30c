import os
import re
import resource
import stat
from pathlib import Path

import pytest
import transformers
import yaml

import finetune
from finetune import UserError
from tests.support import tiny


def train_and_export(recipe_path, tmp_path, *overrides):
    run = finetune.train(recipe_path, ["train.max_steps=4", *overrides], out=tmp_path / "run", quiet=True)
    return run, finetune.export(run.folder, tmp_path / "export")


def read_model_card_code(output_directory):
    (code,) = re.findall(r"```python\n(.*?)```", (output_directory / "README.md").read_text(), re.S)
    return code


def assert_model_card_code_matches_predict(run, output_directory, row):
    code = read_model_card_code(output_directory)
    namespace = {"model_directory": str(output_directory), **row}
    exec(code, namespace)
    result = namespace["result"]
    (expected,) = run.predict([row])
    if "pipeline" in code:
        result = {entry["label"]: entry["score"] for entry in result[0]}
    assert result == pytest.approx(expected.get("probabilities", expected["prediction"]), abs=1e-4)


@pytest.mark.parametrize("overrides", [[], ["lora.rank=2"]], ids=["full", "lora"])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_pipeline_matches_predict(make_recipe, tmp_path, family, overrides):
    run, output_directory = train_and_export(make_recipe("entailment", family), tmp_path, *overrides)
    _, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        output_directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    rows = [*tiny.make_rows("entailment", 5, seed=9), {"premise": "<|endoftext|> don’t", "hypothesis": "<extract>"}]
    pairs = [{"text": row["premise"], "text_pair": row["hypothesis"]} for row in rows]
    pipeline = transformers.pipeline("text-classification", str(output_directory), top_k=None, device="cpu")
    results = pipeline(pairs, batch_size=3)
    for result, expected in zip(results, run.predict(rows), strict=True):
        actual = {entry["label"]: entry["score"] for entry in result}
        assert actual == pytest.approx(expected["probabilities"], abs=1e-4)


@pytest.mark.parametrize(
    "task, overrides", [*((task, []) for task in tiny.TASKS), ("similarity", ["data.target=class"])], ids=str
)
def test_model_card_code_matches_predict(make_recipe, tmp_path, task, overrides):
    run, output_directory = train_and_export(make_recipe(task), tmp_path, *overrides)
    assert_model_card_code_matches_predict(run, output_directory, tiny.make_rows(task, 1, seed=9)[0])
    text_paths = [*output_directory.glob("*.json"), *output_directory.glob("*.md")]
    assert str(tmp_path.parent) not in "".join(path.read_text() for path in text_paths)


@pytest.mark.parametrize("family, override", [("pythia", "block=sequential"), ("gpt_neo", "attention=band:3")])
def test_supported_architecture_overrides_are_exported(make_recipe, tmp_path, family, override):
    run, output_directory = train_and_export(make_recipe(family=family), tmp_path, f"architecture.{override}")
    assert_model_card_code_matches_predict(run, output_directory, {"text": "the cat sat on a good mat"})


@pytest.mark.parametrize(
    "family, override", [("gpt2", "positions=rotary"), ("gpt2", "attention=band:4"), ("gpt_neo", "attention=strided:4")]
)
def test_unsupported_architecture_override_raises_with_field_name(make_recipe, tmp_path, family, override):
    with pytest.raises(UserError, match=f"cannot represent {override.split('=')[0]}"):
        train_and_export(make_recipe(family=family), tmp_path, f"architecture.{override}")
    assert not (tmp_path / "export").exists()


def test_export_rejects_non_empty_directory(trained_run):
    with pytest.raises(UserError, match="never overwritten"):
        finetune.export(trained_run().folder, trained_run().folder)


def test_multi_label_export_matches_predict(make_recipe, tmp_path):
    recipe_path = make_recipe()
    tiny.write_rows(tmp_path / "train.jsonl", tiny.make_multi_label_rows(60))
    run, output_directory = train_and_export(
        recipe_path, tmp_path, "data.target=multi_label", "data.validation=", "data.test="
    )
    assert run.manifest.temperature != 1
    assert_model_card_code_matches_predict(run, output_directory, {"text": "the cat good bad"})


@pytest.mark.parametrize("absent_role", ["context", "question"])
def test_multiple_choice_model_card_code_needs_only_trained_roles(make_recipe, tmp_path, absent_role):
    recipe_path = make_recipe("multiple_choice")
    rows = [{key: row[key] for key in row.keys() - {absent_role}} for row in tiny.make_rows("multiple_choice", 40)]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    run, output_directory = train_and_export(recipe_path, tmp_path, "data.validation=", "data.test=")
    assert_model_card_code_matches_predict(run, output_directory, rows[0])
    run = finetune.train(make_recipe("multiple_choice"), ["train.max_steps=4"], out=tmp_path / "both", quiet=True)
    output_directory = finetune.export(run.folder, tmp_path / "both-export")
    assert_model_card_code_matches_predict(run, output_directory, rows[0] | {absent_role: ""})


@pytest.mark.parametrize("strip", [True, False])
def test_model_card_follows_data_strip(make_recipe, tmp_path, strip):
    run, output_directory = train_and_export(make_recipe("entailment"), tmp_path, f"data.strip={strip}")
    assert ("Training stripped" in (output_directory / "README.md").read_text()) == strip
    for hypothesis in (" a good\n", ""):
        assert_model_card_code_matches_predict(
            run, output_directory, {"premise": " the cat ", "hypothesis": hypothesis}
        )


@pytest.mark.parametrize(
    "task, target, expected",
    [
        ("classification", "class", "text-classification"),
        ("classification", "score", None),
        ("similarity", "class", None),
        ("multiple_choice", "auto", None),
    ],
)
def test_pipeline_tag_is_set_only_if_pipeline_matches_predict(make_recipe, tmp_path, task, target, expected):
    recipe_path = make_recipe(task)
    if target == "score":
        tiny.write_rows(tmp_path / "train.jsonl", [{"text": f"cat {index}", "label": index} for index in range(40)])
    _, output_directory = train_and_export(
        recipe_path, tmp_path, f"data.target={target}", "data.validation=", "data.test="
    )
    _, metadata, body = (output_directory / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata).get("pipeline_tag") == expected
    assert ("Do not use" in body) == (expected is None)


def test_run_and_export_files_follow_umask(make_recipe, tmp_path):
    previous_umask = os.umask(0o027)
    try:
        run, output_directory = train_and_export(make_recipe(), tmp_path)
    finally:
        os.umask(previous_umask)
    file_paths = [*run.folder.iterdir(), *output_directory.iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in file_paths} == {0o640}
    assert stat.S_IMODE(output_directory.stat().st_mode) == 0o750


def test_export_writes_into_empty_working_directory(run_cli, trained_run, tmp_path, monkeypatch):
    expected = sorted(path.name for path in finetune.export(trained_run().folder, tmp_path / "a" / "b").iterdir())
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    run_cli("export", trained_run().folder, ".")
    assert sorted(path.name for path in Path().iterdir()) == expected
    assert "never overwritten" in run_cli("export", trained_run().folder, ".", exit_code=2).err


@pytest.mark.parametrize("file_name", ["README.md", "tokenizer.json", "model.safetensors"])
def test_export_to_full_disk_raises_user_error_and_leaves_no_files(trained_run, tmp_path, file_name):
    file_size = (finetune.export(trained_run().folder, tmp_path / "complete") / file_name).stat().st_size
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size - 1, original_limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*too large"):
            finetune.export(trained_run().folder, tmp_path / "export")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert [path.name for path in tmp_path.iterdir()] == ["complete"]


@pytest.mark.parametrize(
    "task, options",
    [
        ("classification", {"min_recall": 1, "label": "no"}),
        ("classification", {"min_confidence": None}),
        ("multiple_choice", {"min_confidence": None}),
        ("multi_label", {"min_recall": 0.3, "label": "good"}),
    ],
    ids=str,
)
def test_model_card_code_applies_the_decision_rule(make_recipe, tmp_path, task, options):
    if task == "multi_label":
        recipe_path, rows = make_recipe(), tiny.make_multi_label_rows(8, seed=9)
        tiny.write_rows(tmp_path / "train.jsonl", tiny.make_multi_label_rows(120))
        overrides = ["data.target=multi_label", "data.validation=", "data.holdout=0.4", "train.tune_thresholds=true"]
    else:
        recipe_path, rows, overrides = make_recipe(task), tiny.make_rows(task, 8, seed=9), []
    run = finetune.train(recipe_path, ["train.max_steps=4", "data.test=", *overrides], out=tmp_path / "run", quiet=True)
    predictions_without_rule = run.predict(rows)
    if "min_confidence" in options:
        probabilities = [row["probabilities"] for row in predictions_without_rule]
        confidences = [max(values.values() if isinstance(values, dict) else values) for values in probabilities]
        options = {"min_confidence": sum(confidences) / len(rows)}
    finetune.threshold(run, **options)
    predictions = run.predict(rows)
    assert predictions != predictions_without_rule

    output_directory = finetune.export(run.folder, tmp_path / "export")
    code = read_model_card_code(output_directory)
    for row, expected in zip(rows, predictions, strict=True):
        namespace = {"model_directory": str(output_directory), **row}
        exec(code, namespace)
        actual = namespace["prediction"]
        assert (sorted(actual) if task == "multi_label" else actual) == expected["prediction"]
