import json
import shutil
import subprocess
import sys

import pytest

import finetune
from finetune import UserError
from finetune.transforms import Entailment, Example, Transform
from tests.support import tiny


@pytest.fixture
def copied_run_directory(trained_run, tmp_path):
    return shutil.copytree(trained_run().folder, tmp_path / "copy")


def test_moved_run_predicts_identically_in_new_process(tmp_path):
    source_directory = tmp_path / "source"
    base_model_directory = tiny.save_model("gpt1", source_directory / "model")
    recipe_path = tiny.write_recipe("multiple_choice", base_model_directory, source_directory)
    rows = tiny.make_rows("multiple_choice", 6, seed=9)
    run = finetune.train(recipe_path, ["train.max_steps=3"], out=source_directory / "run", quiet=True)
    expected = run.predict(rows)
    moved_directory = shutil.move(source_directory / "run", tmp_path / "moved")
    shutil.rmtree(source_directory)
    rows_path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    output = subprocess.check_output(
        [sys.executable, "-m", "finetune", "predict", moved_directory, rows_path, "--device", "cpu"]
    )
    for line, row in zip(output.splitlines(), expected, strict=True):
        assert json.loads(line) == row | {"probabilities": pytest.approx(row["probabilities"], abs=1e-6)}


def test_loaded_run_executes_external_metric_only_on_request(make_recipe, tmp_path, local_metric):
    overrides = ["train.max_steps=1", f"train.metrics=[{local_metric}]"]
    run = finetune.train(make_recipe(), overrides, out=tmp_path / "run", quiet=True)
    assert run.metrics["test"]["distance"] == round(20 * (1 - run.metrics["test"]["accuracy"]))
    assert "distance" not in run.evaluate()["validation"]
    assert run.evaluate(metrics=[local_metric]) == {"validation": run.metrics["validation"]}


def test_holdout_split_is_reconstructed_unless_data_changed(make_recipe, tmp_path):
    run = finetune.train(make_recipe(), ["data.validation=", "train.max_steps=4"], out=tmp_path / "run", quiet=True)
    assert finetune.load(run.folder, device="cpu").evaluate()["validation"] == run.metrics["validation"]
    tiny.write_rows(tmp_path / "train.jsonl", tiny.make_rows("classification", 120))
    with pytest.raises(UserError, match="has changed"):
        finetune.evaluate(run.folder)


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "tokenizer.json", "recipe.yaml"])
def test_load_error_names_corrupt_file(copied_run_directory, name):
    (copied_run_directory / name).write_bytes((copied_run_directory / name).read_bytes()[:5])
    with pytest.raises(UserError, match=name):
        finetune.load(copied_run_directory)


def test_load_rejects_newer_format_version(copied_run_directory):
    (copied_run_directory / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        finetune.load(copied_run_directory)


class HypothesisFirstTransform(Transform):
    roles = ("claim", "evidence")

    def __call__(self, claim, evidence):
        (claim_ids, evidence_ids), truncated = self.fit(claim, evidence, controls=3)
        return Example([self.start], [[*claim_ids, self.delimiter, *evidence_ids, self.extract]], truncated)


def test_custom_transform_is_required_to_load_its_run(make_recipe, tmp_path):
    overrides = ["data.columns={claim: hypothesis, evidence: premise}", "train.max_steps=3"]
    run = finetune.train(
        make_recipe("entailment"), overrides, out=tmp_path / "run", transform=HypothesisFirstTransform, quiet=True
    )
    rows = [{"claim": "good", "evidence": "cat"}]
    loaded_run = finetune.load(run.folder, transform=HypothesisFirstTransform, device="cpu")
    assert loaded_run.predict(rows) == run.predict(rows)
    for other_transform in (None, Entailment):
        with pytest.raises(UserError, match="transform=HypothesisFirstTransform"):
            finetune.load(run.folder, transform=other_transform)
