import pytest
import torch
from torch.testing import assert_close

from finetune.architecture.config import DecoderConfig
from finetune.backends.sdpa import lm_loss
from finetune.backends.sdpa.backend import SDPABackend
from finetune.backends.varlen.backend import CompiledVarlenBackend
from finetune.model import costs
from finetune.model.backend import Backend
from finetune.model.batch import NextTokenTargets
from finetune.model.embedding import TokenEmbedding


def build_inputs(logit_offset=0.0, scale=1.0):
    torch.manual_seed(0)
    hidden_states, weight, bias = scale * torch.randn(37, 16), 0.5 * torch.randn(103, 16), torch.randn(103)
    hidden_states[:, 0], weight[:, 0] = 32.0, weight[:, 0] / 32 + logit_offset / 32
    embedding = TokenEmbedding(DecoderConfig(vocab_size=100, context=1, width=16, layers=1, heads=1), bias=True)
    state = {"weight": weight[:100], "control": weight[100:], "bias": bias[:100], "control_bias": bias[100:]}
    embedding.load_state_dict(state)
    targets = NextTokenTargets(torch.arange(37), torch.randint(103, (37,)), torch.rand(37) / 18)
    return hidden_states.requires_grad_(), embedding, targets


@pytest.mark.parametrize("chunk_size", [1, 32, 1000])
@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("max_saved_bytes", [0, 6000, 2**29])
def test_loss_and_gradients_match_reference(monkeypatch, chunk_size, scale, max_saved_bytes):
    monkeypatch.setattr(costs, "MAX_SAVED_LOGIT_BYTES", max_saved_bytes)
    monkeypatch.setattr(lm_loss, "CPU_CHUNK_SIZE", chunk_size)
    hidden_states, embedding, targets = build_inputs(scale=scale)
    results = []
    for backend in (SDPABackend(), Backend()):
        loss = backend.compute_lm_loss(hidden_states, embedding, targets)
        results.append([loss, *torch.autograd.grad(0.3 * loss, [hidden_states, *embedding.parameters()])])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("chunk_size", [1, 32, 1000])
@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("include_control", [True, False])
def test_frozen_embedding_gradients_match_reference(monkeypatch, chunk_size, scale, include_control):
    monkeypatch.setattr(lm_loss, "CPU_CHUNK_SIZE", chunk_size)
    hidden_states, embedding, targets = build_inputs(scale=scale)
    targets.target_ids[0] = 101
    targets.target_ids.remainder_(103 if include_control else 100)
    embedding.requires_grad_(False).control.requires_grad_(include_control)
    inputs = [hidden_states, embedding.control] if include_control else [hidden_states]
    results = []
    for backend in (SDPABackend(), Backend()):
        loss = backend.compute_lm_loss(hidden_states, embedding, targets, include_control)
        results.append([loss, *torch.autograd.grad(0.3 * loss, inputs)])
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_frozen_embedding_saves_no_logits_and_is_accurate_in_bf16(monkeypatch):
    monkeypatch.setattr(lm_loss, "CPU_CHUNK_SIZE", 32)
    hidden_states, embedding, targets = build_inputs(logit_offset=3000)
    embedding.requires_grad_(False)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_tensors.append(x) or x, lambda x: x):
        loss = SDPABackend(torch.bfloat16).compute_lm_loss(hidden_states, embedding, targets)
    assert saved_tensors
    assert not [x for x in saved_tensors if x.dtype == torch.bfloat16]
    (actual,) = torch.autograd.grad(loss, hidden_states)
    (expected,) = torch.autograd.grad(Backend().compute_lm_loss(hidden_states, embedding, targets), hidden_states)
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_backward_saves_each_logit_once_in_the_matmul_dtype(monkeypatch):
    monkeypatch.setattr(lm_loss, "CPU_CHUNK_SIZE", 32)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        SDPABackend(torch.bfloat16).compute_lm_loss(*build_inputs())
    assert [tuple(x.shape) for x in saved_tensors if x.dtype == torch.bfloat16] == [(37, n) for n in (32, 32, 32, 4, 3)]


@pytest.mark.parametrize(
    "backend",
    [SDPABackend(torch.bfloat16), CompiledVarlenBackend(torch.bfloat16, lambda: True)],
    ids=["sdpa", "compiled"],
)
def test_backward_saves_no_logits_beyond_the_limit(monkeypatch, backend):
    monkeypatch.setattr(lm_loss, "CPU_CHUNK_SIZE", 32)
    monkeypatch.setattr(costs, "MAX_SAVED_LOGIT_BYTES", 37 * 70 * 2)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        backend.compute_lm_loss(*build_inputs())
    assert [tuple(x.shape) for x in saved_tensors if x.dtype == torch.bfloat16] == [(37, 32), (37, 32)]


def test_bf16_is_accurate_when_logits_share_a_large_offset():
    inputs = build_inputs(logit_offset=3000)
    expected = Backend().compute_lm_loss(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        assert abs(SDPABackend(torch.bfloat16).compute_lm_loss(*inputs) - expected) < 0.01
        assert abs(Backend().compute_lm_loss(*inputs) - expected) > 0.1
