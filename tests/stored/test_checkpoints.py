"""Checkpoints written by release 0.3.0, which every later release must resume. Never regenerate one.

`checkpoint_version_2` holds a full and a LoRA run, trained with dropout and the LM loss and interrupted by SIGTERM
after step 7 of 16. `NAME.yaml` is the recipe, and `NAME.json` holds the results of the uninterrupted run.
These tests use only the public API and the documented run files.
"""

import json
import shutil
from pathlib import Path

import pytest

import finetune

CHECKPOINT_STEP = 7


def read_log(run_directory):
    return [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["full", "lora"])
def test_stored_checkpoint_resumes_to_the_losses_of_the_uninterrupted_run(tmp_path, name):
    fixture_directory = shutil.copytree(Path(__file__).parent / "checkpoint_version_2", tmp_path / "stored")
    run_directory = fixture_directory / name
    stored_log = read_log(run_directory)
    expected = json.loads((fixture_directory / f"{name}.json").read_text())

    run = finetune.train(fixture_directory / f"{name}.yaml", out=run_directory, resume=True, quiet=True)

    log = read_log(run_directory)
    assert log[:CHECKPOINT_STEP] == stored_log  # a restart from step 1 would record other `seconds`
    for key in ("task_loss", "lm_loss", "grad_norm"):
        assert [step[key] for step in log] == pytest.approx(expected[key], rel=2e-4)
    assert json.loads((run_directory / "run.json").read_text())["best_step"] == expected["best_step"]
    predictions = run.predict([{"text": row["text"]} for row in expected["predictions"]])
    for actual_row, expected_row in zip(predictions, expected["predictions"], strict=True):
        assert actual_row["probabilities"] == pytest.approx(expected_row["probabilities"], abs=1e-3)
