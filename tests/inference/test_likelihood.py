"""Log-likelihoods match transformers, with and without the cached prefix."""

import pytest
import torch

from finetune.backends.device import DeviceConfig
from finetune.inference import likelihood
from finetune.inference.likelihood import LikelihoodScorer
from finetune.inference.model_loading import load_frozen_decoder
from finetune.jobs.model_spec import ModelSpec
from finetune.transforms.requests import TokenizedRequest
from tests.support import reference, tiny


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("bf16", 0.15)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_likelihoods_match_transformers(model_directory, monkeypatch, family, precision, tolerance):
    monkeypatch.setattr(likelihood, "MAX_CHUNK_LOGITS", 7 * tiny.VOCAB_SIZE)
    hf_model, _ = reference.load_causal_model(model_directory(family))
    prefix_ids = [9, 8, 7, 6]
    greedy_id = hf_model(torch.tensor([[*prefix_ids, 5]])).logits[0, -1].argmax().item()
    requests = [
        TokenizedRequest([[*prefix_ids, 5]] * 3, [[greedy_id], [greedy_id, 2, 3], [4]]),
        TokenizedRequest([[7, 6, 5]] * 2, [[1, 2], [1, 3]]),  # without the prefix
    ]
    for length in range(1, 8):
        contexts = [[*prefix_ids, length, 1], [*prefix_ids, length, 2, 2]]
        requests.append(TokenizedRequest(contexts, [[3] * length] * 2))
    device_config = DeviceConfig.from_options("cpu", precision)
    decoder = load_frozen_decoder(ModelSpec(str(model_directory(family))), device_config)
    scorer = LikelihoodScorer(decoder, device_config, prefix_ids)
    scorer.token_budget = 40

    for request, likelihoods in zip(requests, scorer.score_requests(requests), strict=True):
        for context, continuation, actual in zip(request.contexts, request.continuations, likelihoods, strict=True):
            log_probabilities, is_greedy = reference.compute_token_log_probabilities(hf_model, context + continuation)
            expected = log_probabilities[-len(continuation) :].sum().item()
            assert actual.log_probability == pytest.approx(expected, abs=tolerance)
            if precision == "fp32":
                assert actual.is_greedy == is_greedy[-len(continuation) :].all()
