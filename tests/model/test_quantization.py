import pytest
import torch
import transformers
from torch.nn import Linear
from torch.testing import assert_close

import finetune
from finetune import UserError
from finetune.jobs.model_spec import ModelSpec
from finetune.model.costs import estimate_state_bytes
from finetune.model.quantization import QuantizedLinear, quantize_linear_layers
from finetune.model.trainable import TrainableConfig
from finetune.model.weights import build_meta_decoder
from finetune.recipe.schema import LoraConfig
from tests.support import tiny


@pytest.mark.parametrize("bits, max_relative_error", [(4, 0.11), (8, 0.015)])
def test_quantized_layer_equals_linear_with_dequantized_weight(bits, max_relative_error):
    torch.manual_seed(0)
    layer, x = Linear(128, 96), torch.randn(5, 128, requires_grad=True)
    quantized_layer = QuantizedLinear(layer, bits, torch.float32)
    dequantized_layer, saved_tensors = quantized_layer.to_linear(), []
    assert 0 < (dequantized_layer.weight - layer.weight).norm() / layer.weight.norm() < max_relative_error
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        output = quantized_layer(x)
    assert not saved_tensors
    assert_close(output, dequantized_layer(x))
    actual_grad = torch.autograd.grad(quantized_layer(x).square().sum(), x)
    expected_grad = torch.autograd.grad(dequantized_layer(x).square().sum(), x)
    assert_close(actual_grad, expected_grad)


@pytest.mark.parametrize("family, bits", [("gptj", 4), ("pythia", 8)])
def test_run_with_quantized_base_trains_reloads_and_exports(make_recipe, tmp_path, family, bits):
    run = finetune.train(make_recipe(family=family), [f"lora.base_bits={bits}"], out=tmp_path / "run", quiet=True)
    assert run.metrics["validation"]["accuracy"] > 0.9
    with pytest.raises(UserError, match=f"int8 cannot speed up .* {bits} bits"):
        finetune.load(run.folder, precision="int8")
    run = finetune.load(run.folder, precision="fp32")
    assert run.evaluate()["validation"] == pytest.approx(run.metrics["validation"], abs=1e-4)
    finetune.export(run.folder, tmp_path / "exported")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "exported")
    row = tiny.make_rows("classification", 1)[0]
    input_ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")(
        row["text"], return_tensors="pt"
    ).input_ids
    expected = list(run.predict([row])[0]["probabilities"].values())
    assert model(input_ids).logits.softmax(1)[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("bits, expected_gigabytes", [(None, 12.1), (8, 6.8), (4, 4.0)])
def test_gptj_state_bytes_depend_on_base_bits(bits, expected_gigabytes):
    decoder = build_meta_decoder(ModelSpec("preset:gptj-6b").config)
    trainable_config = TrainableConfig(LoraConfig(base_bits=bits))
    trainable_config.freeze_parameters(decoder)
    quantize_linear_layers(decoder, bits, torch.bfloat16)
    assert estimate_state_bytes(decoder, is_half=True) / 1e9 == pytest.approx(expected_gigabytes, abs=0.05)


def test_missing_bitsandbytes_error_names_the_extra(make_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.model.quantization.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"gpt-finetune\[quantised\]"):
        finetune.train(make_recipe(), ["lora.base_bits=4"], out=tmp_path / "run")
