import pytest
import torch
import transformers

from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.model.batch import PackedBatch
from finetune.model.lora import split_adapter
from finetune.training.builder import build_training_loop
from tests.support import reference, tiny


@pytest.mark.large
def test_full_width_gptj_loads_from_shards_matches_transformers_and_trains_lora(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.CONFIGS, "wide", lambda: transformers.GPTJConfig(n_layer=2))
    model_directory = tiny.save_model("wide", tmp_path / "model", noise=0.01, max_shard_size="500MB")
    assert len(list(model_directory.glob("*.safetensors"))) > 3
    recipe_path = tiny.write_recipe("multiple_choice", model_directory, tmp_path)
    loop = build_training_loop(prepare_finetuning_job(recipe_path, ["lora.rank=16", "train.batch_size=2"]))
    decoder, examples = loop.objective.model.decoder, loop.objective.examples[:2]
    assert (decoder.config.width, decoder.config.heads, decoder.config.head_width) == (4096, 16, 256)

    with torch.no_grad():
        expected_states, _ = reference.compute_states_and_lm_loss(
            reference.load_hf_model(model_directory, decoder), examples
        )
        actual_states = reference.unpack_states(
            decoder(PackedBatch.from_examples(examples, torch.device("cpu"))), examples
        )
    torch.testing.assert_close(actual_states, expected_states, atol=1e-4, rtol=1e-4)

    lora_b_weights = [split_adapter(module)[1].lora_b for module in decoder.modules() if hasattr(module, "base_layer")]
    assert not any(weight.any() for weight in lora_b_weights)
    next(iter(loop))
    assert [bool(weight.any()) for weight in lora_b_weights] == [True] * 8
