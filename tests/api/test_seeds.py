import json
from unittest.mock import Mock

import numpy as np
import pytest

import finetune
from finetune import UserError
from finetune.api import seeds


@pytest.mark.parametrize("pretraining", [False, True])
def test_seeds_prepare_data_once_and_match_separate_runs(
    make_recipe, make_pretraining_recipe, tmp_path, monkeypatch, pretraining
):
    recipe_path = make_pretraining_recipe() if pretraining else make_recipe()
    overrides = ["train.max_steps=3", "data.validation=", "data.test=", "data.holdout=0.25"]
    prepare_job = Mock(wraps=seeds.prepare_job)
    monkeypatch.setattr(seeds, "prepare_job", prepare_job)
    finetune.train_seeds(
        recipe_path, n=2, overrides=overrides, out=tmp_path / "seeds", quiet=True, pretraining=pretraining
    )
    assert prepare_job.call_count == 1
    train = finetune.pretrain if pretraining else finetune.train
    for seed in (0, 1):
        expected_directory = tmp_path / str(seed)
        train(recipe_path, [*overrides, f"train.seed={seed}"], out=expected_directory, quiet=True)
        for name in ("model.safetensors", "metrics.json", "run.json", "recipe.yaml"):
            assert (tmp_path / "seeds" / f"seed-{seed}" / name).read_bytes() == (expected_directory / name).read_bytes()


def test_resume_rejects_seed_directories_of_another_program(make_recipe, tmp_path):
    (tmp_path / "out" / "seed-42").mkdir(parents=True)
    for name in ("seed-42/weights.pt", "metrics.json"):
        (tmp_path / "out" / name).write_text("existing content")
    with pytest.raises(UserError, match="never overwritten"):
        finetune.train_seeds(make_recipe(), 2, out=tmp_path / "out", resume=True)
    assert (tmp_path / "out" / "metrics.json").read_text() == "existing content"


def test_seed_above_maximum_is_rejected_before_training(make_recipe, tmp_path):
    with pytest.raises(UserError, match="largest seed"):
        finetune.train_seeds(make_recipe(), 2, [f"train.seed={2**32 - 1}"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_seeds_option_writes_mean_and_standard_deviation(run_cli, make_recipe, tmp_path):
    arguments = "train", make_recipe(), "train.max_steps=2", "train.seed=3", "--seeds", 3, "--out", tmp_path / "run"
    assert "deviation" in run_cli(*arguments).out
    scores = [
        finetune.load(tmp_path / "run" / f"seed-{seed}").metrics["test"]["calibration_error"] for seed in (3, 4, 5)
    ]
    statistics = json.loads((tmp_path / "run" / "spread.json").read_text())["test"]["calibration_error"]
    assert [statistics["mean"], statistics["deviation"]] == pytest.approx([np.mean(scores), np.std(scores, ddof=1)])
    assert len(set(scores)) == 3
    assert "mean ± deviation" in (tmp_path / "run" / "report.html").read_text()
    assert "--resume" in run_cli(*arguments, exit_code=2).err
    assert run_cli(*arguments, "--resume").err.count("already finished") == 3
    assert "seed-3" in run_cli("evaluate", tmp_path / "run", exit_code=2).err
