"""The benchmarks' synthetic models and data have their specified sizes."""

import numpy as np
import pytest
import torch
import transformers
from benchmarks import synthetic
from benchmarks.gpu.workloads import MODELS


@pytest.mark.parametrize(
    "name, published_parameter_count",
    [
        ("gpt2", 124_439_808),
        ("smollm2-135m", 134_515_008),
        ("gpt-neo-125m", 125_198_592),
        ("pythia-160m", 162_322_944),
        ("gptj-6b", 6_050_882_784),
    ],
)
def test_model_has_published_parameter_count(name, published_parameter_count):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(synthetic.build_config(**MODELS[name]))
    assert model.num_parameters() == published_parameter_count


@pytest.mark.parametrize("family", ["gptj", "pythia"])
def test_repeated_block_checkpoint_loads_every_layer(tmp_path, family):
    directory = synthetic.save_model(synthetic.build_small_config(family), tmp_path / family, "cpu", repeat_block=True)
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert model.config.num_hidden_layers == 2
    assert not loading_info["missing_keys"] and not loading_info["unexpected_keys"]


def test_short_grouped_sample_has_mean_length_and_padding_of_full_dataset():
    full_lengths, sample_lengths = (
        synthetic.sample_lengths(synthetic.RTE_LENGTHS, 32 * steps, 32) for steps in (78, 24)
    )
    assert sample_lengths.mean() == pytest.approx(full_lengths.mean(), rel=0.01)
    full_padded, sample_padded = (lengths.reshape(-1, 32).max(1).mean() for lengths in (full_lengths, sample_lengths))
    assert sample_padded == pytest.approx(full_padded, rel=0.01)


@pytest.mark.parametrize("task", ["classification", "entailment", "similarity"])
def test_examples_tokenize_to_sampled_lengths(tmp_path, task):
    model_directory = synthetic.save_model(synthetic.build_small_config("gpt2"), tmp_path / "model", "cpu")
    job = synthetic.build_job(model_directory, task, 20, synthetic.RTE_LENGTHS, [])
    actual = sorted(example.max_sequence_length for example in job.train_examples)
    np.testing.assert_array_equal(actual, synthetic.sample_lengths(synthetic.RTE_LENGTHS, 20))
