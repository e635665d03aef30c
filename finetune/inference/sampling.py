"""Samples a continuation from a decoder, one token at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from finetune.backends.device import DeviceConfig
from finetune.errors import UserError
from finetune.model.batch import PackedBatch
from finetune.model.decoder import Decoder
from finetune.model.kv_cache import KVCache
from finetune.transforms import Example

MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Sampler:
    """Nucleus sampling.

    Args:
        temperature: Divides the logits. 0 selects greedy decoding.
        top_p: Sampling is restricted to the smallest set of tokens that has this total probability.
        seed: The seed of the random number generator.

    Raises:
        UserError: If a value is out of range.
    """

    temperature: float
    top_p: float
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < torch.inf:
            raise UserError(f"temperature must be finite and at least 0, got {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be in (0, 1], got {self.top_p}.")
        if not 0 <= self.seed <= MAX_SEED:
            raise UserError(f"seed must be from 0 to {MAX_SEED}, got {self.seed}.")

    def sample_token(self, logits: Tensor, generator: torch.Generator) -> int:
        """Return a token id, sampled with `generator` from `logits` of shape [vocab_size]."""
        if self.temperature == 0:
            return int(logits.argmax())
        scaled_logits = (logits.double() - logits.max()) / self.temperature
        probabilities, token_ids = scaled_logits.softmax(0).sort(descending=True)
        cumulative_probabilities = probabilities.cumsum(0)
        nucleus_size = int((cumulative_probabilities - probabilities < self.top_p).sum())
        nucleus_cdf = cumulative_probabilities[:nucleus_size]
        threshold = nucleus_cdf[-1] * torch.rand((), generator=generator)
        return int(token_ids[torch.searchsorted(nucleus_cdf, threshold)])


def generate_tokens(
    decoder: Decoder, device_config: DeviceConfig, prompt_ids: list[int], vocab_size: int, sampler: Sampler
) -> Iterator[int]:
    """Generate tokens indefinitely. When the context is full, generation continues from its second half.

    Args:
        decoder: The language model.
        device_config: The decoder's device and precision.
        prompt_ids: At least one token id.
        vocab_size: The exclusive upper bound of the sampled ids. The embedding may have more rows than the tokenizer.
        sampler: The sampling settings.

    Yields:
        Each generated token id.
    """
    context_length = decoder.config.context
    generator = torch.Generator().manual_seed(sampler.seed)
    token_ids = prompt_ids[-context_length:]
    kv_cache = KVCache()
    while True:
        uncached_ids = token_ids[kv_cache.past_length :]
        batch = PackedBatch.from_examples([Example([], [uncached_ids])], device_config.device, kv_cache)
        with torch.no_grad(), device_config.autocast():
            hidden_states = decoder(batch, batch.last_token_indices)
            logits = decoder.output_embedding.compute_logits(hidden_states)[0, :vocab_size].cpu()
        token_ids.append(sampler.sample_token(logits, generator))
        yield token_ids[-1]
        if len(token_ids) > context_length:
            token_ids = token_ids[-max(context_length // 2, 1) :]
            kv_cache = KVCache()
