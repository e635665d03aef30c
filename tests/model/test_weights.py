import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune import UserError
from finetune.backends.build import build_decoder
from finetune.backends.device import DeviceConfig
from finetune.hub import ModelFiles
from finetune.jobs.model_spec import ModelSpec
from finetune.model.checkpoint import CheckpointReader
from tests.support import tiny


def load_decoder(checkpoint_directory):
    return build_decoder(ModelSpec(str(checkpoint_directory)), DeviceConfig.from_options("cpu", "fp32"))


@pytest.fixture
def checkpoint_directory(model_directory, tmp_path):
    return shutil.copytree(model_directory("gpt2"), tmp_path / "model")


def test_sharded_checkpoint_equals_single_file(checkpoint_directory, tmp_path):
    sharded_directory = tiny.save_model("gpt2", tmp_path / "sharded", max_shard_size="40KB")
    assert len(list(sharded_directory.glob("*.safetensors"))) > 2
    torch.testing.assert_close(
        load_decoder(sharded_directory).state_dict(), load_decoder(checkpoint_directory).state_dict(), atol=0, rtol=0
    )


def test_legacy_pickle_is_rejected_and_loads_after_conversion(checkpoint_directory):
    expected, path = load_decoder(checkpoint_directory).state_dict(), checkpoint_directory / "pytorch_model.bin"
    torch.save(load_file(checkpoint_directory / "model.safetensors"), path, _use_new_zipfile_serialization=False)
    (checkpoint_directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"before 1\.6"):
        load_decoder(checkpoint_directory)
    torch.save(torch.load(path, weights_only=False), path)
    torch.testing.assert_close(load_decoder(checkpoint_directory).state_dict(), expected, atol=0, rtol=0)


def test_cached_pickle_opens_without_download(checkpoint_directory):
    torch.save(load_file(checkpoint_directory / "model.safetensors"), checkpoint_directory / "pytorch_model.bin")
    (checkpoint_directory / "model.safetensors").unlink()
    checkpoint = CheckpointReader.from_model_files(ModelFiles("not a Hub id", checkpoint_directory, "0" * 40))
    assert "transformer.wte.weight" in checkpoint.weight_map


def test_pickle_cannot_execute_code(checkpoint_directory):
    class Payload:
        def __reduce__(self):
            return open, (str(checkpoint_directory / "marker"), "w")

    (checkpoint_directory / "model.safetensors").unlink()
    torch.save({"wte.weight": Payload()}, checkpoint_directory / "pytorch_model.bin")
    with pytest.raises(UserError, match="could run code"):
        load_decoder(checkpoint_directory)
    assert not (checkpoint_directory / "marker").exists()


def test_missing_tensor_error_names_the_tensor(checkpoint_directory):
    tensors = load_file(checkpoint_directory / "model.safetensors")
    del tensors["transformer.h.1.ln_2.bias"]
    save_file(tensors, checkpoint_directory / "model.safetensors")
    with pytest.raises(UserError, match=r"h\.1\.ln_2\.bias"):
        load_decoder(checkpoint_directory)


@pytest.mark.parametrize(
    "config_changes, message",
    [
        ({"model_type": "bert"}, "'bert' model"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"activation_function": "mish"}, "mish"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"n_layer": "two"}, "not valid"),
        ({"n_inner": 7}, "has shape"),
    ],
)
def test_unsupported_config_error_names_the_key(checkpoint_directory, config_changes, message):
    config_path = checkpoint_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_changes))
    with pytest.raises(UserError, match=message):
        load_decoder(checkpoint_directory)
