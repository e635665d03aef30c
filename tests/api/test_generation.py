from collections import Counter
from itertools import islice

import pytest
import torch

import finetune
from finetune import UserError
from finetune.backends.device import DeviceConfig
from finetune.inference.model_loading import load_frozen_decoder
from finetune.inference.sampling import Sampler, generate_tokens
from finetune.jobs.model_spec import ModelSpec
from tests.support import reference, tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_tokens_match_transformers_without_kv_cache(model_directory, family):
    device_config = DeviceConfig.from_options("cpu", "fp32")
    input_ids = [40, 41, 42]
    decoder = load_frozen_decoder(ModelSpec(str(model_directory(family))), device_config)
    generated_ids = list(
        islice(generate_tokens(decoder, device_config, input_ids, tiny.VOCAB_SIZE, Sampler(0, 1, 0)), 60)
    )
    model, _ = reference.load_causal_model(model_directory(family))
    for token_id in generated_ids:
        assert token_id == model(torch.tensor([input_ids])).logits[0, -1].argmax()
        input_ids = [*input_ids, token_id]
        if len(input_ids) > tiny.CONTEXT_LENGTH:
            input_ids = input_ids[-tiny.CONTEXT_LENGTH // 2 :]


@pytest.mark.parametrize(
    "temperature, top_p, expected",
    [(1, 1, [0.1, 0.6, 0.3]), (0.5, 1, [1 / 46, 36 / 46, 9 / 46]), (1, 0.7, [0, 2 / 3, 1 / 3]), (1e-300, 1, [0, 1, 0])],
)
def test_sampled_frequencies_match_probabilities(temperature, top_p, expected):
    sampler = Sampler(temperature, top_p, 0)
    generator = torch.Generator().manual_seed(0)
    counts = Counter(sampler.sample_token(torch.tensor([0.1, 0.6, 0.3]).log(), generator) for _ in range(2000))
    assert [counts[token_id] / 2000 for token_id in range(3)] == pytest.approx(expected, abs=0.03)


def test_seed_is_reproducible_and_preserves_global_rng_state(trained_run):
    run_directory = trained_run().folder
    rng_state = torch.get_rng_state()
    first_text, same_seed_text, other_seed_text = (
        finetune.generate(run_directory, tokens=20, seed=seed) for seed in (1, 1, 2)
    )
    assert first_text == same_seed_text != other_seed_text
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_p": 0}, {"tokens": -1}, {"prompt": "\ud800"}], ids=ascii
)
def test_invalid_option_raises_user_error(model_directory, options):
    with pytest.raises(UserError):
        finetune.generate(model_directory("gpt2"), **options)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/openai-gpt"])
def test_pretrained_continuation_matches_transformers(name):
    import transformers

    prompt = "the old man opened the"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    expected_ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=5, do_sample=False)[0]
    continuation = finetune.generate(name, prompt, tokens=5, temperature=0, precision="fp32")
    assert prompt + continuation == tokenizer.decode(expected_ids, clean_up_tokenization_spaces=False)
