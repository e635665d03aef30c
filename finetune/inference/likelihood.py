"""Computes the log-likelihood of continuations. A prefix that all requests share is computed once."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice

import torch

from finetune.backends.device import DeviceConfig
from finetune.backends.memory import retry_on_oom
from finetune.errors import UserError
from finetune.model.batch import PackedBatch, split_by_token_budget
from finetune.model.decoder import Decoder
from finetune.model.kv_cache import KVCache
from finetune.transforms import Example
from finetune.transforms.requests import Likelihood, TokenizedRequest

MAX_CHUNK_LOGITS = 2**24  # the maximum number of vocabulary logits in memory

TokenScore = list[float]  # the log-probability of the target token, and that of the most probable token


class LikelihoodScorer:
    """Scores requests with a KV cache of their shared prefix.

    Args:
        decoder: The language model.
        device_config: The decoder's device and precision.
        prefix_ids: The token ids that most requests start with, such as the few-shot examples.
    """

    def __init__(self, decoder: Decoder, device_config: DeviceConfig, prefix_ids: list[int]) -> None:
        self.decoder = decoder
        self.device_config = device_config
        self.prefix_ids = prefix_ids
        self.token_budget = device_config.compute_token_budget(decoder)

    @cached_property
    def kv_cache(self) -> KVCache:
        """The frozen keys and values of `prefix_ids`."""
        kv_cache = KVCache()
        if self.prefix_ids:
            batch = PackedBatch.from_examples([Example([], [self.prefix_ids])], self.device_config.device, kv_cache)
            with torch.no_grad(), self.device_config.autocast():
                self.decoder(batch, batch.last_token_indices)
        kv_cache.is_frozen = True
        return kv_cache

    def score_requests(self, requests: Sequence[TokenizedRequest]) -> list[list[Likelihood]]:
        """Score each continuation given its context.

        Args:
            requests: The requests. One whose `prefix_ids` were truncated is computed without the cache.

        Returns:
            For each request, the likelihood of each candidate.

        Raises:
            UserError: If a log-probability is not finite, or one request does not fit in memory.
        """
        cached_requests: list[TokenizedRequest] = []
        uncached_requests: list[TokenizedRequest] = []
        cache_flags = [request.has_prefix(self.prefix_ids) for request in requests]
        for request, is_cached in zip(requests, cache_flags, strict=True):
            (cached_requests if is_cached else uncached_requests).append(request)
        cached_scores = self._score_tokens(cached_requests, self.kv_cache)
        uncached_scores = self._score_tokens(uncached_requests, None)

        likelihoods = []
        for request, is_cached in zip(requests, cache_flags, strict=True):
            scores = cached_scores if is_cached else uncached_scores
            scores_by_candidate = [list(islice(scores, len(continuation))) for continuation in request.continuations]
            likelihoods.append([_sum_token_scores(token_scores) for token_scores in scores_by_candidate])
        return likelihoods

    def _score_tokens(self, requests: list[TokenizedRequest], kv_cache: KVCache | None) -> Iterator[TokenScore]:
        """Return the score of every continuation token of `requests`, in order."""
        past_length = 0 if kv_cache is None else len(self.prefix_ids)
        trees, source_indices = [], []
        for request in requests:
            tree, indices_by_candidate = request.build_tree(past_length)
            trees.append(tree)
            source_indices.append(list(chain.from_iterable(indices_by_candidate)))
        score_trees = partial(self._score_trees, requests, trees, source_indices, kv_cache)
        scores, self.token_budget = retry_on_oom(score_trees, self.token_budget, trees, self.device_config)
        return iter(scores)

    @torch.no_grad()
    def _score_trees(
        self,
        requests: list[TokenizedRequest],
        trees: list[Example],
        source_indices: list[list[int]],
        kv_cache: KVCache | None,
        token_budget: int,
    ) -> list[TokenScore]:
        scores: list[TokenScore] = []
        for group in split_by_token_budget(trees, token_budget):
            batch_source_indices: list[int] = []
            target_ids: list[int] = []
            tree_start = 0
            for index in group:
                batch_source_indices += [tree_start + source_index for source_index in source_indices[index]]
                target_ids += chain.from_iterable(requests[index].continuations)
                tree_start += trees[index].size
            batch = PackedBatch.from_examples([trees[index] for index in group], self.device_config.device, kv_cache)
            scores += self._score_batch(batch, batch_source_indices, target_ids)
        return scores

    def _score_batch(self, batch: PackedBatch, source_indices: list[int], target_ids: list[int]) -> list[TokenScore]:
        """Score each of `target_ids` with the hidden state at the corresponding item of `source_indices`."""
        device = batch.device
        output_indices, state_indices = torch.tensor(source_indices, device=device).unique(return_inverse=True)
        targets = torch.tensor(target_ids, device=device)
        with self.device_config.autocast():
            hidden_states = self.decoder(batch, output_indices)

        scores = torch.empty(len(target_ids), 2, device=device)
        chunk_count = math.ceil(len(output_indices) * self.decoder.config.vocab_size / MAX_CHUNK_LOGITS)
        chunk_start = 0
        for chunk in hidden_states.tensor_split(chunk_count):
            log_probabilities = self.decoder.output_embedding.compute_logits(chunk).log_softmax(1)
            is_in_chunk = (state_indices >= chunk_start) & (state_indices < chunk_start + len(chunk))
            row_indices = state_indices[is_in_chunk] - chunk_start
            target_scores = log_probabilities[row_indices, targets[is_in_chunk]]
            max_scores = log_probabilities.amax(1)[row_indices]
            scores[is_in_chunk] = torch.stack([target_scores, max_scores], 1)
            chunk_start += len(chunk)
        return scores.tolist()


def _sum_token_scores(scores: list[TokenScore]) -> Likelihood:
    log_probability = sum(target_score for target_score, _ in scores)
    if not math.isfinite(log_probability):
        raise UserError(f"The model's log-probability is not finite ({log_probability}). Try train.precision=fp32.")
    is_greedy = all(target_score >= max_score for target_score, max_score in scores)
    return Likelihood(log_probability, len(scores), is_greedy)
