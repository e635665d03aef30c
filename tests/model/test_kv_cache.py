import pytest
import torch

from finetune.backends.device import DeviceConfig
from finetune.backends.sdpa.chunks import get_query_chunks
from finetune.inference.model_loading import load_frozen_decoder
from finetune.jobs.model_spec import ModelSpec
from finetune.model.batch import PackedBatch
from finetune.model.kv_cache import KVCache
from finetune.transforms import Example
from tests.support import tiny

CPU_CONFIG = DeviceConfig.from_options("cpu", "fp32")
PATTERNS = ["band:3", "block:4", "strided:3", "band+strided:3", "fixed:4:1"]


@pytest.mark.parametrize(
    "family, pattern", [*((family, None) for family in tiny.FAMILIES), *(("gpt2", pattern) for pattern in PATTERNS)]
)
def test_hidden_states_with_kv_cache_equal_uncached_states(model_directory, family, pattern):
    model_spec = ModelSpec(str(model_directory(family)), overrides={"attention": (pattern,)} if pattern else {})
    decoder, cache, prefix_ids = load_frozen_decoder(model_spec, CPU_CONFIG), KVCache(), list(range(20, 31))
    for chunk in (prefix_ids[:6], prefix_ids[6:7], prefix_ids[7:]):
        decoder(PackedBatch.from_examples([Example([], [chunk])], CPU_CONFIG.device, cache))
    cache.is_frozen = True
    examples = [Example(list(range(length, 2 * length)), [[5, 6, length], [7] * length]) for length in range(1, 15)]
    batch = PackedBatch.from_examples(examples, CPU_CONFIG.device, cache)
    uncached_batch = PackedBatch.from_examples(
        [Example(prefix_ids + example.prefix, example.branches) for example in examples], CPU_CONFIG.device
    )
    assert len(get_query_chunks(batch)) > 1
    torch.testing.assert_close(
        decoder(batch, batch.last_token_indices),
        decoder(uncached_batch, uncached_batch.last_token_indices),
        atol=1e-4,
        rtol=1e-4,
    )
    assert cache.past_length == len(prefix_ids)
