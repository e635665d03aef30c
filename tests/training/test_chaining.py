import pytest
import torch

import finetune
from finetune.inference.logits import compute_logits
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.training.builder import build_training_loop
from tests.support import tiny


@pytest.mark.parametrize(
    "first_run_overrides", [[], ["lora.rank=2"], ["train.freeze=1"]], ids=["full", "lora", "frozen"]
)
@pytest.mark.parametrize("task, family", [("classification", "gpt1"), ("multiple_choice", "pythia")])
def test_run_with_the_same_labels_initializes_both_decoder_and_head(
    make_recipe, tmp_path, task, family, first_run_overrides
):
    recipe_path = make_recipe(task, family)
    previous_run = finetune.train(
        recipe_path, ["train.max_steps=6", *first_run_overrides], out=tmp_path / "previous", quiet=True
    )
    job = prepare_finetuning_job(recipe_path, [f"model={previous_run.folder}"])
    examples, model = job.splits["test"].examples, build_training_loop(job).objective.model
    assert examples == prepare_finetuning_job(recipe_path).splits["test"].examples
    actual_logits = compute_logits(model, examples, previous_run.device_config)
    expected_logits = compute_logits(previous_run.model, examples, previous_run.device_config)
    for actual, expected in zip(actual_logits, expected_logits, strict=True):
        assert actual == pytest.approx(expected, abs=1e-3)


def test_different_task_or_fresh_head_initializes_only_the_decoder(make_recipe, trained_run):
    for previous_run, overrides in [(trained_run("entailment"), []), (trained_run(), ["train.fresh_head=true"])]:
        job = prepare_finetuning_job(make_recipe(), [f"model={previous_run.folder}", *overrides])
        model = build_training_loop(job).objective.model
        torch.testing.assert_close(model.decoder.state_dict(), previous_run.model.decoder.state_dict())
        assert not model.head.weight.any()


def test_lora_on_an_earlier_run_loads_and_exports(make_recipe, trained_run, tmp_path):
    overrides = [f"model={trained_run('entailment').folder}", "lora.rank=2"]
    run = finetune.train(make_recipe(), overrides, out=tmp_path / "run", quiet=True)
    assert run.evaluate(tiny.make_rows("classification", 20, seed=2))["data"] == pytest.approx(run.metrics["test"])
    assert (finetune.export(run.folder, tmp_path / "export") / "config.json").is_file()
