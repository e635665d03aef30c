import json
import pickle
from itertools import islice

import pytest
import torch
from torch.testing import assert_close

import finetune
from finetune.backends import matmul
from finetune.backends.cpu import inference
from finetune.backends.device import DeviceConfig, has_int8
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.model.batch import CPU, PackedBatch
from finetune.training.builder import build_training_loop
from tests.support import tiny

requires_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")


@pytest.fixture
def prefer_onednn(monkeypatch):
    """oneDNN computes the same results on CPUs where it is not the faster choice."""
    for module in (matmul, inference):
        monkeypatch.setattr(module, "is_onednn_faster", lambda: True)


def compute_hidden_states(make_recipe, family, device_config, *overrides):
    """Return the inference model's hidden states, and the original model's in fp32."""
    loop = build_training_loop(prepare_finetuning_job(make_recipe("entailment", family), overrides))
    list(islice(loop, 2))
    model, batch = loop.objective.model, PackedBatch.from_examples(loop.objective.examples[:9])
    inference_model = inference.optimize_for_inference(model, device_config)
    assert isinstance(inference_model.decoder.backend, inference.OneDNNBackend | inference.Int8Backend)
    with torch.no_grad():
        with device_config.autocast():
            actual = inference_model.decoder(batch)
        return actual, model.eval().decoder(batch)


@requires_onednn
@pytest.mark.parametrize(
    "family, overrides",
    [
        *((family, []) for family in tiny.CORE_CONFIGS),
        ("llama", ["lora={}"]),
        ("gpt2", ["architecture.activation=relu"]),
    ],
)
def test_packed_weights_match_unpacked_weights(make_recipe, prefer_onednn, family, overrides):
    assert_close(
        *compute_hidden_states(make_recipe, family, DeviceConfig(CPU, "fp32"), *overrides), atol=2e-5, rtol=1e-4
    )


@requires_onednn
def test_onednn_matmul_matches_torch(prefer_onednn):
    x, weight, bias = torch.randn(5, 16), torch.randn(16, 7).T, torch.randn(7)
    assert_close(matmul.matmul_transposed(x, weight, bias), x @ weight.T + bias)


@pytest.mark.parametrize("family", tiny.CORE_CONFIGS)
def test_int8_is_close_to_fp32(make_recipe, family):
    actual, expected = compute_hidden_states(make_recipe, family, DeviceConfig(CPU, "fp32", int8=True))
    assert 0 < (actual - expected).norm() < 0.05 * expected.norm()


def test_run_can_be_pickled_after_predicting(trained_run):
    run, rows = trained_run(), tiny.make_rows("classification", 3)
    expected = run.predict(rows)
    assert pickle.loads(pickle.dumps(run)).predict(rows) == expected


def test_predict_command_uses_int8_or_names_the_missing_instructions(trained_run, run_cli):
    arguments = "predict", trained_run().folder, "--text", "good", "--precision", "int8"
    if has_int8(CPU):
        expected = trained_run().predict([{"text": "good"}])[0]["probabilities"]
        assert json.loads(run_cli(*arguments).out)["probabilities"] == pytest.approx(expected, abs=0.02)
    else:
        assert "VNNI" in run_cli(*arguments, exit_code=2).err


@requires_onednn
def test_optimize_for_inference_returns_same_model_when_memory_is_insufficient(make_recipe, monkeypatch, prefer_onednn):
    model = build_training_loop(prepare_finetuning_job(make_recipe())).objective.model
    monkeypatch.setattr(
        DeviceConfig, "get_available_bytes", lambda self: 6 * sum(weight.nbytes for weight in model.parameters())
    )
    assert inference.optimize_for_inference(model, DeviceConfig(CPU, "fp32")) is model
    model.zero_grad()
    assert inference.optimize_for_inference(model, DeviceConfig(CPU, "fp32")) is not model


def test_generate_rejects_int8(model_directory):
    with pytest.raises(finetune.UserError, match="int8"):
        finetune.generate(model_directory("gpt2"), precision="int8")


def test_load_rejects_unknown_precision(trained_run):
    with pytest.raises(finetune.UserError, match="precision 'fp8'"):
        finetune.load(trained_run().folder, precision="fp8")
