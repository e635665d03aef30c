import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import finetune
from finetune import UserError
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.model.batch import PackedBatch
from finetune.training.builder import build_training_loop
from finetune.training.finetuning_objective import compute_mean_lm_loss
from tests.support import tiny
from tests.support.gradients import compute_gradients


def train_and_find_changed_parameters(recipe_path, *overrides):
    loop = build_training_loop(prepare_finetuning_job(recipe_path, ["train.max_steps=3", *overrides]))
    model = loop.objective.model
    initial_parameters = {name: parameter.clone() for name, parameter in model.named_parameters()}
    list(loop)
    changed_names = {
        name for name, parameter in model.named_parameters() if not torch.equal(parameter, initial_parameters[name])
    }
    return changed_names, model


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_lora_trains_only_adapters_head_and_control_embeddings(make_recipe, family):
    changed_names, model = train_and_find_changed_parameters(make_recipe(family=family), "lora.rank=2")
    names = [name for name, _ in model.named_parameters()]
    assert changed_names == {name for name in names if "lora_" in name or ".control" in name or name == "head.weight"}
    assert sum("lora_B" in name for name in changed_names) == 2 * (5 if model.decoder.config.gated_mlp else 4)


def test_freeze_all_trains_only_the_head(make_recipe):
    assert train_and_find_changed_parameters(make_recipe(), "train.freeze=all")[0] == {"head.weight"}


def test_freeze_count_excludes_embeddings_and_lower_layers(make_recipe):
    changed_names, model = train_and_find_changed_parameters(make_recipe(), "train.freeze=1")
    unfrozen_prefixes = ("decoder.blocks.1.", "decoder.final_norm.", "head.")
    assert changed_names == {name for name, _ in model.named_parameters() if name.startswith(unfrozen_prefixes)}
    changed_names, _ = train_and_find_changed_parameters(
        make_recipe(), "train.freeze=1", "lora={rank: 2, targets: attention}"
    )
    assert {name.split(".lora")[0] for name in changed_names} == {
        "head.weight",
        "decoder.blocks.1.attention.qkv",
        "decoder.blocks.1.attention.out",
    }


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_frozen_weights_are_bf16_and_trainable_weights_are_fp32(make_recipe, family):
    losses = []
    for precision in ("fp32", "bf16"):
        loop = build_training_loop(
            prepare_finetuning_job(make_recipe(family=family), ["lora.rank=2", f"train.precision={precision}"])
        )
        decoder, device_config = loop.objective.model.decoder, loop.objective.device_config
        batch = PackedBatch.from_examples(loop.objective.examples[:8], device_config.device)
        losses.append(compute_mean_lm_loss(decoder, batch, device_config))
    assert losses[1] == pytest.approx(losses[0], abs=0.02)
    assert {decoder.output_embedding.weight.dtype, decoder.blocks[0].mlp.up.weight.dtype} == {torch.bfloat16}
    next(iter(loop))
    assert all(
        parameter.dtype == torch.float32 if parameter.requires_grad else parameter.grad is None
        for parameter in decoder.parameters()
    )


@pytest.mark.parametrize("overrides", [[], ["lora.rank=2"]])
def test_activation_checkpointing_saves_fewer_tensors_with_equal_gradients(make_recipe, overrides):
    def compute_gradients_and_saved_numel(checkpoint_activations):
        all_overrides = [*overrides, "train.lm_weight=0", f"train.checkpoint_activations={checkpoint_activations}"]
        loop = build_training_loop(prepare_finetuning_job(make_recipe(family="gpt_neo"), all_overrides))
        model, saved_numels = loop.objective.model.train(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_numels.append(x.numel()) or x, lambda x: x):
            compute_gradients(loop.objective, range(8), 1000)
        return [parameter.grad for parameter in model.parameters()], sum(saved_numels)

    expected_gradients, baseline_numel = compute_gradients_and_saved_numel(False)
    actual_gradients, checkpointed_numel = compute_gradients_and_saved_numel(True)
    assert_close(actual_gradients, expected_gradients)
    assert checkpointed_numel < baseline_numel / 4


@pytest.mark.parametrize("override", ["lora.rank=2", "train.freeze=all", "train.freeze=1"])
@pytest.mark.parametrize("family", ["gpt1", "gptj"])
def test_run_stores_only_trainable_weights_and_reloads(make_recipe, tmp_path, model_directory, family, override):
    run = finetune.train(make_recipe(family=family), [override, "train.max_steps=4"], out=tmp_path / "run", quiet=True)
    run_bytes = (run.folder / "model.safetensors").stat().st_size
    base_bytes = (model_directory(family) / "model.safetensors").stat().st_size
    assert run_bytes < base_bytes * (0.6 if override == "train.freeze=1" else 0.1)
    rows = tiny.make_rows("classification", 5)
    assert finetune.load(run.folder, device="cpu").predict(rows) == run.predict(rows)


def test_changed_or_missing_base_model_is_rejected(make_recipe, model_directory, tmp_path):
    base_directory = shutil.copytree(model_directory("gpt2"), tmp_path / "base")
    finetune.train(
        make_recipe(), [f"model={base_directory}", "lora={}", "train.max_steps=1"], out=tmp_path / "run", quiet=True
    )
    tensors = load_file(base_directory / "model.safetensors")
    save_file(tensors | {"transformer.ln_f.bias": torch.zeros(32)}, base_directory / "other.safetensors")
    (base_directory / "other.safetensors").replace(base_directory / "model.safetensors")
    with pytest.raises(UserError, match="differ from those"):
        finetune.load(tmp_path / "run")
    shutil.rmtree(base_directory)
    with pytest.raises(UserError, match="If its base model has moved"):
        finetune.load(tmp_path / "run")


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["train.freeze=2"], "has 2 layers"),
        (["train.freeze=some"], "number of layers"),
        (["train.freeze=all", "lora.rank=2"], "choose one"),
        (["model=preset:gpt2", "lora.rank=2"], "random"),
        (["lora.rnak=2"], "Did you mean 'rank'"),
    ],
)
def test_invalid_freeze_and_lora_settings_are_rejected(make_recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        build_training_loop(prepare_finetuning_job(make_recipe(), overrides))
