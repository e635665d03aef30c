"""A pretrained model that is truncated to its lower layers."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

import finetune
from finetune import UserError
from finetune.backends.build import build_decoder
from finetune.backends.device import DeviceConfig
from finetune.jobs.model_spec import ModelSpec
from finetune.model.batch import PackedBatch
from finetune.model.checkpoint import CheckpointReader
from finetune.transforms import Example
from tests.support import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_hidden_states_equal_those_of_the_lowest_layer_in_transformers(model_directory, family):
    directory, token_ids = model_directory(family), [5, 9, 200, 31, 7, 7]
    model_spec = ModelSpec(str(directory), overrides={"layers": 1})
    decoder = build_decoder(model_spec, DeviceConfig.from_options("cpu", "fp32")).eval()
    hf_model = transformers.AutoModel.from_pretrained(directory).eval()
    del hf_model.get_submodule(model_spec.family.layer_prefix)[1:]
    expected = hf_model(torch.tensor([token_ids])).last_hidden_state[0]
    assert_close(decoder(PackedBatch.from_examples([Example([], [token_ids])])), expected)


@pytest.mark.parametrize(
    "family, override",
    [("gpt2", "train.freeze=all"), ("gpt_neo", "train.freeze=0"), ("llama", "architecture.rotary_base=400")],
)
def test_train_predict_and_export_never_read_a_removed_layer(
    make_recipe, tmp_path, monkeypatch, capsys, family, override
):
    read_names, read_tensor = set(), CheckpointReader.read_tensor
    monkeypatch.setattr(
        CheckpointReader, "read_tensor", lambda reader, name: read_names.add(name) or read_tensor(reader, name)
    )
    overrides = ["architecture.layers=1", "train.max_steps=3", override]
    run = finetune.train(make_recipe(family=family), overrides, out=tmp_path / "run")
    assert "using the lowest 1 of 2 layers" in capsys.readouterr().err
    (expected,) = finetune.load(run.folder).predict([{"text": "the good cat"}])
    output_directory = finetune.export(run.folder, tmp_path / "export")
    assert any(".0." in name for name in read_names)
    assert not any(".1." in name for name in read_names)

    pipeline = transformers.pipeline("text-classification", str(output_directory), top_k=None, device="cpu")
    assert pipeline.model.config.num_hidden_layers == 1
    actual = {entry["label"]: entry["score"] for entry in pipeline("the good cat")[0]}
    assert actual == pytest.approx(expected["probabilities"], abs=1e-4)
    assert "at a depth of 1" in (output_directory / "README.md").read_text()


def test_shards_of_removed_layers_are_not_needed(make_recipe, tmp_path):
    directory = tiny.save_model("llama", tmp_path / "sharded", max_shard_size="10KB")
    weight_map = json.loads((directory / "model.safetensors.index.json").read_text())["weight_map"]
    needed_shards = {shard for name, shard in weight_map.items() if ".layers.1." not in name}
    for shard in set(weight_map.values()) - needed_shards:
        (directory / shard).unlink()
    overrides = [f"model={directory}", "train.max_steps=1"]
    run = finetune.train(make_recipe(), [*overrides, "architecture.layers=1"], out=tmp_path / "run", quiet=True)
    assert len(run.model.decoder.blocks) == 1
    with pytest.raises(UserError, match="missing"):
        finetune.train(make_recipe(), overrides, out=tmp_path / "full_depth", quiet=True)


def test_describe_counts_the_remaining_layers_and_rejects_excess_layers(model_directory):
    name = str(model_directory("gpt2"))
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(name, n_layer=1)
    assert finetune.describe(name, ["architecture.layers=1"])["parameters"]["total"] == hf_model.num_parameters()
    with pytest.raises(UserError, match=r"layers=3\. The checkpoint has only 2 layers"):
        finetune.describe(name, ["architecture.layers=3"])
