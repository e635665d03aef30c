"""Runs as each format version stored them, which every later release must open. Never regenerate one.

Each folder holds a full and a LoRA run, their base model, their validation rows and what they predicted.
Their recipes name those under `/stored`.
"""

import json
import shutil
from pathlib import Path

import pytest

import finetune
from finetune.runs.folder import FORMAT_VERSION


@pytest.mark.parametrize("name", ["full", "lora"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_predicts_scores_reports_and_exports(tmp_path, version, name):
    home = shutil.copytree(Path(__file__).parent / f"version_{version}", tmp_path / "stored")
    recipe = home / name / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("/stored", str(home)))
    run, expected = finetune.load(home / name, device="cpu"), json.loads((home / f"{name}.json").read_text())
    assert run.manifest.format_version == version
    for ours, row in zip(run.predict([{"text": row["text"]} for row in expected]), expected, strict=True):
        assert ours["probabilities"] == pytest.approx(row["probabilities"], abs=1e-5)
    stored, scored = run.metrics["validation"], run.evaluate()["validation"]
    assert {metric: scored[metric] for metric in stored} == pytest.approx(stored, abs=1e-5)
    assert f"{stored['accuracy']:.1%}" in finetune.report(run.folder, tmp_path / "page.html").read_text()
    assert (finetune.export(run.folder, tmp_path / "export") / "model.safetensors").is_file()
