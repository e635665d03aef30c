"""The loaded weights and config are exactly those of the named model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import finetune
from finetune import UserError
from finetune.backends.build import build_decoder
from finetune.backends.device import DeviceConfig
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.jobs.model_spec import ModelSpec
from finetune.model.digest import compute_weights_digest, matches_stored_digest
from tests.support import tiny

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "version_2"
SAMPLED_DIGEST = json.loads((STORED_DIRECTORY / "lora" / "run.json").read_text())["base_sha256"]
EMBEDDING_NAME = "transformer.wte.weight"


@pytest.fixture
def base_directory(model_directory, tmp_path):
    return shutil.copytree(model_directory("gpt2"), tmp_path / "base")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_weights(directory):
    return load_file(directory / "model.safetensors", backend="pread")


def write_pickle(directory, tensors):
    (directory / "model.safetensors").unlink()
    torch.save(tensors, directory / "pytorch_model.bin")


def compute_digest(directory):
    return compute_weights_digest(ModelSpec(str(directory)))


def load_decoder(directory):
    return build_decoder(ModelSpec(str(directory)), DeviceConfig.from_options("cpu", "fp32"))


def train_one_step(recipe_path, base_directory, *overrides, resume=False):
    overrides = [f"model={base_directory}", "train.max_steps=1", *overrides]
    return finetune.train(recipe_path, overrides, out=base_directory.parent / "run", quiet=True, resume=resume)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_digest_changes_with_one_value_of_any_tensor(model_directory, tmp_path, family):
    directory = shutil.copytree(model_directory(family), tmp_path / "model")
    model_spec, tensors = ModelSpec(str(directory)), read_weights(directory)
    digests, generator = {compute_weights_digest(model_spec)}, torch.Generator().manual_seed(0)
    for tensor in tensors.values():
        tensor.view(-1)[torch.randint(tensor.numel(), (), generator=generator)] += 1e-3
        save_file(tensors, directory / "model.safetensors")
        digests.add(compute_weights_digest(model_spec))
    assert len(digests) == len(tensors) + 1


def test_digest_is_independent_of_file_format(base_directory, tmp_path):
    assert compute_digest(tiny.save_model("gpt2", tmp_path / "shards", max_shard_size="40KB")) == compute_digest(
        base_directory
    )
    tensors = {name: tensor.half() for name, tensor in read_weights(base_directory).items()}
    save_file(tensors, base_directory / "model.safetensors")
    expected = compute_digest(base_directory)
    unprefixed_tensors = {name.removeprefix("transformer."): tensor.float() for name, tensor in tensors.items()}
    write_pickle(
        base_directory,
        unprefixed_tensors | {"lm_head.weight": unprefixed_tensors["wte.weight"], "h.0.attn.bias": torch.ones(4, 4)},
    )
    assert compute_digest(base_directory) == expected


def test_sampled_digest_accepts_other_format_only_at_pinned_revision(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "base", tmp_path / "base")
    model_spec, tensors = ModelSpec(str(directory)), read_weights(directory)
    assert matches_stored_digest(model_spec, SAMPLED_DIGEST, None)
    write_pickle(directory, tensors | {"lm_head.weight": tensors[EMBEDDING_NAME]})
    assert not matches_stored_digest(model_spec, SAMPLED_DIGEST, None)
    model_spec.revision = "a" * 40
    assert matches_stored_digest(model_spec, SAMPLED_DIGEST, "a" * 40)
    assert not matches_stored_digest(model_spec, SAMPLED_DIGEST, "b" * 40)


@pytest.mark.parametrize("override", ["lora.rank=2", "train.freeze=all"])
def test_frozen_run_rejects_changed_config_or_embedding_row(make_recipe, base_directory, override):
    run = train_one_step(make_recipe(), base_directory, override)
    update_json(base_directory / "config.json", activation_function="relu")
    with pytest.raises(UserError, match="activation was gelu_tanh and is relu"):
        finetune.load(run.folder)
    update_json(base_directory / "config.json", activation_function="gelu_new", use_cache=False, is_causal=False)
    assert finetune.load(run.folder).predict([{"text": "good"}]) == run.predict([{"text": "good"}])
    tensors = read_weights(base_directory)
    tensors[EMBEDDING_NAME][1] += 1  # the sampled digest skips this row
    save_file(tensors, base_directory / "model.safetensors")
    with pytest.raises(UserError, match="differ from those"):
        finetune.load(run.folder)


def test_tied_config_with_distinct_output_matrix_is_rejected_until_untied(base_directory):
    tensors = read_weights(base_directory)
    save_file(
        tensors | {"lm_head.weight": tensors[EMBEDDING_NAME] + 1},
        base_directory / "model.safetensors",
        {"format": "pt"},
    )
    expected = transformers.AutoModelForCausalLM.from_pretrained(base_directory).lm_head.weight
    with pytest.raises(UserError, match="tie_word_embeddings"):
        load_decoder(base_directory)
    update_json(base_directory / "config.json", tie_word_embeddings=False)
    assert torch.equal(load_decoder(base_directory).output_embedding.weight, expected)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", EMBEDDING_NAME]])
def test_tied_matrix_loads_under_either_name(base_directory, names):
    tensors = read_weights(base_directory)
    expected = tensors.pop(EMBEDDING_NAME)
    write_pickle(base_directory, tensors | dict.fromkeys(names, expected))
    assert torch.equal(load_decoder(base_directory).tokens.weight, expected)


@pytest.mark.parametrize(
    "family, key, dropout_p",
    [
        ("gpt1", "resid_pdrop", 0.2),
        ("gpt2", "resid_pdrop", 0.0),
        ("gpt_neo", "resid_dropout", 0.2),
        ("gptj", "resid_pdrop", 0.2),
        ("pythia", "hidden_dropout", 0.2),
    ],
)
def test_dropout_defaults_to_config_value(make_recipe, model_directory, tmp_path, family, key, dropout_p):
    directory = shutil.copytree(model_directory(family), tmp_path / "model")
    update_json(directory / "config.json", **{key: dropout_p})
    default_job = prepare_finetuning_job(make_recipe(), [f"model={directory}"])
    overridden_job = prepare_finetuning_job(make_recipe(), [f"model={directory}", "train.dropout=0.3"])
    assert default_job.recipe.train.dropout == dropout_p
    assert overridden_job.recipe.train.dropout == 0.3


def test_export_keeps_base_dropout(make_recipe, base_directory, tmp_path):
    update_json(base_directory / "config.json", resid_pdrop=0.0)
    finetune.export(train_one_step(make_recipe(), base_directory).folder, tmp_path / "exported")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "exported").resid_pdrop == 0.0


def test_resume_accepts_sampled_digest_and_keeps_stored_dropout(make_recipe, tmp_path):
    base_directory = shutil.copytree(STORED_DIRECTORY / "base", tmp_path / "base")
    run = train_one_step(make_recipe(), base_directory)
    update_json(run.folder / "run.json", fingerprints=run.manifest.fingerprints | {"model": SAMPLED_DIGEST})
    update_json(base_directory / "config.json", resid_pdrop=0.0)
    assert train_one_step(make_recipe(), base_directory, resume=True).recipe.train.dropout == 0.1
    with pytest.raises(UserError, match=r"train\.dropout was 0\.1 and is 0\.0"):
        train_one_step(make_recipe(), base_directory, "train.dropout=0", resume=True)
    save_file(
        {name: tensor + 1 for name, tensor in read_weights(base_directory).items()},
        base_directory / "model.safetensors",
    )
    with pytest.raises(UserError, match="different weights"):
        train_one_step(make_recipe(), base_directory, resume=True)
