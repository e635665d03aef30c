import re

import pytest
import torch
import transformers

import finetune
from finetune import UserError
from finetune.architecture.presets import PRESETS
from finetune.backends.build import build_decoder
from finetune.backends.device import DeviceConfig
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.jobs.model_spec import ModelSpec
from finetune.model.batch import PackedBatch
from finetune.training.builder import build_training_loop
from tests.support import reference, tiny

SMALL_ARCHITECTURE = {"layers": 2, "width": 32, "heads": 4, "vocab_size": 300}


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_parameter_counts_equal_transformers(model_directory, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory(family))
    for overrides in ([], ["architecture.attention=[strided:4, fixed:8:2]"]):
        report = finetune.describe(str(model_directory(family)), overrides)
        assert report["parameters"]["total"] == model.num_parameters()


@pytest.mark.parametrize(
    "name, expected_count",
    [("gpt1", 116_534_784), ("gpt2", 124_439_808), ("gpt2-xl", 1_557_611_200), ("gptj-6b", 6_050_882_784)],
)
def test_presets_have_their_published_sizes(name, expected_count):
    assert finetune.describe(f"preset:{name}")["parameters"]["total"] == expected_count


@pytest.mark.parametrize("name", [name for name in PRESETS if name.startswith("gpt3")])
def test_gpt3_preset_parameter_count_matches_its_name(name):
    nominal_count = float(name[5:-1]) * {"m": 1e6, "b": 1e9}[name[-1]]
    report = finetune.describe(f"preset:{name}")
    assert report["parameters"]["total"] == pytest.approx(nominal_count, rel=0.03)
    if name == "gpt3-175b":
        assert [round(report["parameters"][component] / 1e9) for component in ("attention", "mlp")] == [58, 116]


def test_flops_and_lora_size_equal_their_formulas():
    report = finetune.describe("preset:gpt2")
    assert report["flops_per_token"]["forward"] == 24 * 12 * 768**2 + 2 * 12 * 768 * 1025 + 2 * 50257 * 768
    assert report["lora_parameters"] == 12 * 16 * 16 * 768 + 3 * 768
    assert report["memory_bytes"]["full"]["fp32"] > 16 * 124e6 > report["memory_bytes"]["lora"]["fp32"] > 4 * 124e6


def test_random_init_scales_residual_projections_by_depth():
    model_spec = ModelSpec("preset:gpt3-125m", overrides=SMALL_ARCHITECTURE | {"layers": 8, "width": 128})
    block = build_decoder(model_spec, DeviceConfig.from_options("cpu", "fp32")).blocks[0]
    standard_deviations = [layer.weight.std().item() for layer in (block.mlp.up, block.mlp.down, block.attention.out)]
    assert standard_deviations == pytest.approx([0.02, 0.005, 0.005], rel=0.05)


@pytest.mark.pretrained  # for the tokenizer
@pytest.mark.parametrize("preset, override", [("gpt3-125m", "positions=rotary"), ("gptj-6b", "rotary_width=4")])
def test_preset_trains_and_reloads(make_recipe, tmp_path, preset, override):
    overrides = [f"model=preset:{preset}", "architecture={layers: 2, width: 32, heads: 4}", f"architecture.{override}"]
    run = finetune.train(make_recipe(), [*overrides, "train.lm_weight=0"], out=tmp_path / "run", quiet=True)
    assert run.metrics["test"]["accuracy"] >= 0.9
    assert finetune.load(run.folder, device="cpu").evaluate()["validation"] == run.metrics["validation"]


@pytest.mark.parametrize("override", ["positions=rotary", "block=parallel", "attention=band:2", "heads=2"])
def test_architecture_override_logs_lm_loss_before_and_after(make_recipe, tmp_path, capsys, override):
    run = finetune.train(make_recipe(), [f"architecture.{override}", "train.max_steps=1"], out=tmp_path / "run")
    loss_before, loss_after = re.findall(r"LM loss (\S+) before, (\S+) after", capsys.readouterr().err)[0]
    assert loss_before != loss_after
    rows = tiny.make_rows("classification", 3)
    assert finetune.load(run.folder, device="cpu").predict(rows) == run.predict(rows)


@pytest.mark.parametrize("override", ["width=64", "layers=3", "context=96", "gated_mlp=true", "tied_output=false"])
def test_override_incompatible_with_checkpoint_is_rejected(make_recipe, override):
    with pytest.raises(UserError, match=f"incompatible with {override.split('=')[0]}"):
        build_training_loop(prepare_finetuning_job(make_recipe(), [f"architecture.{override}"]))


def test_context_override_extends_rotary_model(make_recipe):
    recipe_path = make_recipe(family="pythia")
    assert prepare_finetuning_job(recipe_path).transform("cat " * 80).truncated
    job = prepare_finetuning_job(recipe_path, ["architecture.context=200"])
    example, decoder = job.transform("cat " * 80), build_training_loop(job).objective.model.decoder
    assert example.size > 80
    expected_states, _ = reference.compute_states_and_lm_loss(
        reference.load_hf_model(job.recipe.model, decoder), [example]
    )
    torch.testing.assert_close(decoder(PackedBatch.from_examples([example], torch.device("cpu"))), expected_states[0])


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["model=gpt3-175b"], "Did you mean 'preset:gpt3-175b'"),
        (["architecture.layer=2"], "Did you mean 'layers'"),
        (["architecture.attention=[dense, local]"], "Invalid attention pattern"),
        (["architecture.heads=5"], "must be divisible by heads"),
    ],
)
def test_invalid_architecture_error_names_the_cause(make_recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        prepare_finetuning_job(make_recipe(), overrides)
