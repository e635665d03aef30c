"""CPU fakes of the CUDA-only parts of the variable-length backend: torch's FlashAttention operators, and graphs."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

from finetune.backends import selection
from finetune.backends.device import DeviceConfig
from finetune.backends.varlen import backend, block_graphs, setup


def iter_segments(q, k, cu_seqlens, max_seqlen, dropout_p, is_causal, seed, scale, window_size_left=None, **_):
    """Yield each segment's query and key slices, and its scores and dropout factors [head_count, queries, keys]."""
    generator = torch.Generator().manual_seed(int(seed))
    query_slices, key_slices = ([slice(*bounds) for bounds in pairwise(offsets.tolist())] for offsets in cu_seqlens)
    for query_slice, key_slice in zip(query_slices, key_slices, strict=True):
        query_count = len(q[query_slice])
        key_count = len(k[key_slice])
        assert max(query_count, key_count) <= max_seqlen
        distances = torch.arange(query_count)[:, None] + key_count - query_count - torch.arange(key_count)
        max_distance = max_seqlen if window_size_left is None else window_size_left
        is_masked = ((distances < 0) & is_causal) | (distances > max_distance)
        scores = scale * torch.einsum("qhd,khd->hqk", q[query_slice].float(), k[key_slice].float())
        dropout_factors = (torch.rand(scores.shape, generator=generator) >= dropout_p) / (1 - dropout_p)
        yield query_slice, key_slice, scores.masked_fill(is_masked, -torch.inf), dropout_factors


def create_nan_like(x):
    return torch.full(x.shape, torch.nan, dtype=x.dtype)


def fake_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen, _, dropout_p, is_causal, return_debug_mask, **kwargs):
    output = create_nan_like(q)
    logsumexp = create_nan_like(q[..., 0].T.float())
    seed = torch.randint(2**31, ())
    segments = iter_segments(q, k, (cu_seqlens_q, cu_seqlens_k), max_seqlen, dropout_p, is_causal, seed, **kwargs)
    for query_slice, key_slice, scores, dropout_factors in segments:
        logsumexp[:, query_slice] = scores.logsumexp(2).nan_to_num(neginf=torch.inf)
        probabilities = (scores - logsumexp[:, query_slice, None]).exp()
        output[query_slice] = torch.einsum("hqk,khd->qhd", probabilities * dropout_factors, v[key_slice].float())
    return output, logsumexp, seed, torch.empty(0), torch.empty(0)


def fake_backward(
    grad_output,
    q,
    k,
    v,
    output,
    logsumexp,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen,
    _,
    dropout_p,
    is_causal,
    seed,
    __,
    **kwargs,
):
    """FlashAttention's backward pass, from the output and the logsumexp that it is given."""
    grad_q, grad_k, grad_v = map(create_nan_like, (q, k, v))
    grad_output, q, k, v = (x.float() for x in (grad_output, q, k, v))
    segments = iter_segments(q, k, (cu_seqlens_q, cu_seqlens_k), max_seqlen, dropout_p, is_causal, seed, **kwargs)
    for query_slice, key_slice, scores, dropout_factors in segments:
        probabilities = (scores - logsumexp[:, query_slice, None]).exp()
        grad_probabilities = dropout_factors * torch.einsum("qhd,khd->hqk", grad_output[query_slice], v[key_slice])
        delta = (grad_output[query_slice] * output[query_slice]).sum(2).T[..., None]
        grad_scores = kwargs["scale"] * probabilities * (grad_probabilities - delta)
        grad_q[query_slice] = torch.einsum("hqk,khd->qhd", grad_scores, k[key_slice])
        grad_k[key_slice] = torch.einsum("hqk,qhd->khd", grad_scores, q[query_slice])
        grad_v[key_slice] = torch.einsum("hqk,qhd->khd", probabilities * dropout_factors, grad_output[query_slice])
    return grad_q, grad_k, grad_v


class FakeStageCapturer:
    """Replays a stage by calling it again, on the tensors that it had when it was captured."""

    def capture_stages(self, *stages):
        with torch.random.fork_rng([]):
            for stage in stages:
                stage()
        return list(stages)


@contextmanager
def use_fake_varlen_backend():
    with pytest.MonkeyPatch.context() as monkeypatch, torch.library._scoped_library("aten", "IMPL") as library:
        for module in (backend, setup):
            monkeypatch.setattr(module, "supports_flash_attention", lambda *args: True)
        monkeypatch.setattr(selection, "get_backend_class", lambda device_config: backend.VarlenBackend)
        monkeypatch.setattr(block_graphs, "StageCapturer", FakeStageCapturer)
        monkeypatch.setattr(DeviceConfig, "caches_weights", False)
        library.impl("_flash_attention_forward", fake_forward, "CPU")
        library.impl("_flash_attention_backward", fake_backward, "CPU")
        yield
