"""Each operation of the Triton backend against the reference backend in fp32."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from finetune.architecture.config import DecoderConfig
from finetune.architecture.patterns import PATTERN_FORMS
from finetune.backends.cuda import lm_loss
from finetune.backends.cuda.backend import TritonBackend
from finetune.backends.cuda.functions import GatedActivation
from finetune.model.attention import AttentionSpec
from finetune.model.backend import ACTIVATIONS, Backend
from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.model.embedding import TokenEmbedding
from finetune.model.kv_cache import KVCache
from finetune.model.rotary import RotaryEmbedding
from finetune.transforms import Example
from tests.support.patterns import build_pattern
from tests.support.triton_device import DEVICE, DTYPE, HAS_GPU, assert_all_close

EXAMPLES = [Example([1] * 70, [[1] * 3, [1] * 9]), Example([], [[1] * 5]), Example([1], [[1] * 20, [1]])]


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return TritonBackend(DEVICE, DTYPE)


def sample_tensor(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def append_gradients(outputs, inputs):
    """Return `outputs`, and the gradients of `inputs` for fixed random output gradients."""
    generator = torch.Generator().manual_seed(1)
    grad_outputs = [torch.randn(output.shape, generator=generator).to(DTYPE).to(output) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grad_outputs)]


def build_config(**fields):
    return DecoderConfig(**{"vocab_size": 200, "context": 128, "width": 24, "layers": 1, "heads": 1} | fields)


def assert_attention_matches(backend, qkv, spec):
    batch = PackedBatch.from_examples(EXAMPLES, DEVICE, token_count=len(qkv))
    actual = append_gradients([backend.compute_attention(qkv, spec, batch, 0.0)], [qkv])
    assert_all_close(actual, append_gradients([Backend().compute_attention(qkv.double(), spec, batch, 0.0)], [qkv]))


@pytest.mark.parametrize("form", PATTERN_FORMS)
def test_attention_matches_reference_for_each_pattern(backend, form):
    assert_attention_matches(backend, sample_tensor(112, 3, 16), AttentionSpec(1, 1, 0.25, build_pattern(form, 6, 2)))


@pytest.mark.parametrize("head_count, kv_head_count, head_dim", [(4, 2, 8), (1, 1, 80), (1, 1, 256)])
def test_attention_matches_reference_for_grouped_and_wide_heads(backend, head_count, kv_head_count, head_dim):
    qkv = sample_tensor(112, head_count + 2 * kv_head_count, head_dim)
    assert_attention_matches(backend, qkv, AttentionSpec(head_count, kv_head_count, head_dim**-0.5))


@pytest.mark.parametrize("head_dim", [64, 128, 256] if HAS_GPU else [16])
def test_fp32_attention_is_accurate_with_large_key_bias(backend, head_dim):
    qkv = sample_tensor(112, 3, head_dim, dtype=torch.float32)
    qkv.data[:, 1] += (100 if HAS_GPU else 3) * torch.randn(head_dim, device=DEVICE)
    assert_attention_matches(backend, qkv, AttentionSpec(1, 1, head_dim**-0.5))


@pytest.mark.parametrize("form", ["dense", "band+strided:N", "fixed:N:C"])
def test_attention_after_kv_cache_matches_reference(backend, form):
    spec, kv_cache = AttentionSpec(2, 1, 0.25, build_pattern(form, 6, 2)), KVCache()
    kv_cache.update(0, sample_tensor(75, 1, 16).detach(), sample_tensor(75, 1, 16).detach())
    batch, qkv = PackedBatch.from_examples(EXAMPLES[1:], DEVICE, kv_cache), sample_tensor(27, 4, 16).detach()
    kv_cache.is_frozen = True
    actual = backend.compute_attention(qkv, spec, batch, 0.0)
    assert_all_close([actual], [Backend().compute_attention(qkv.float(), spec, batch, 0.0)])


@pytest.mark.parametrize("form", ["dense", "band+strided:N"])
def test_attention_dropout_uses_one_mask_in_both_passes(backend, form):
    """With the identity matrix as values, the output is the attention probabilities, which reveals the mask."""
    batch = PackedBatch.from_examples([Example([1] * 100, [[1] * 20, [1] * 8])], DEVICE)
    spec, qkv = AttentionSpec(2, 1, 0.1, build_pattern(form, 24)), sample_tensor(128, 4, 128)
    qkv.data[:, 3] = torch.eye(128)
    actual = backend.compute_attention(qkv, spec, batch, 0.3)
    identity = qkv.detach()[:, 3:].float()
    probabilities = Backend().compute_attention(torch.cat([qkv[:, :3].float(), identity], 1), spec, batch, 0.0)
    is_kept = actual != 0
    assert float(is_kept[probabilities > 0].float().mean()) == pytest.approx(0.7, abs=0.02)
    assert not torch.equal(is_kept[:, 0], is_kept[:, 1])
    expected = probabilities * is_kept / 0.7 @ qkv[:, 3].float()
    assert_all_close(append_gradients([actual], [qkv]), append_gradients([expected], [qkv]))


def test_dropout_masks_are_independent_and_determined_by_seed(backend):
    ones = torch.ones(200, 256, device=DEVICE)

    def sample_masks(seed):
        backend.seed_dropout(seed, DEVICE)
        return [backend.apply_dropout(ones, 0.25) == 0 for _ in range(2)]

    (first_mask, second_mask), (repeated_mask, _), (reseeded_mask, _) = (
        sample_masks(0),
        sample_masks(0),
        sample_masks(1),
    )
    assert torch.equal(first_mask, repeated_mask)
    assert float(first_mask.float().mean()) == pytest.approx(0.25, abs=0.01)
    masks = (
        torch.stack([first_mask, second_mask, reseeded_mask, first_mask.roll(1, 0), first_mask.roll(1, 1)])
        .flatten(1)
        .float()
    )
    assert (torch.corrcoef(masks).cpu() - torch.eye(5)).abs().max() < 0.02


@pytest.mark.parametrize("norm_class", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("has_residual, has_update", [(True, True), (True, False), (False, True)])
def test_add_and_normalize_matches_reference_with_the_same_mask(backend, norm_class, has_residual, has_update):
    norm = norm_class(200, 1e-3, device=DEVICE)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    residual = sample_tensor(37, 200, dtype=torch.float32) if has_residual else None
    update = sample_tensor(37, 200) if has_update else None
    inputs = [x for x in (residual, update, *norm.parameters()) if x is not None]
    actual = backend.add_and_normalize(residual, update, 0.2, norm)
    backend.seed_dropout(0, DEVICE)
    scaled_mask = backend.apply_dropout(torch.ones(37, 200, device=DEVICE), 0.2)
    expected = Backend().add_and_normalize(residual, update * scaled_mask if has_update else None, 0.0, norm)
    assert_all_close(append_gradients(actual, inputs), append_gradients(expected, inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("is_gated", [False, True])
def test_activation_matches_torch(backend, activation, is_gated):
    x, factor = sample_tensor(30, 90), sample_tensor(30, 90) if is_gated else None
    x.data[0, :2] = torch.tensor([-300, 300])
    expected = ACTIVATIONS[activation](x.float()) * (factor if is_gated else 1)
    actual, inputs = GatedActivation.apply(x, factor, activation), [x, factor][: 1 + is_gated]
    assert_all_close(append_gradients([actual[1:]], inputs), append_gradients([expected[1:]], inputs))
    assert_all_close([actual[0]], [expected[0]])


@pytest.mark.parametrize("layout", ["halves", "interleaved"])
@pytest.mark.parametrize("rotary_width", [6, 24])
def test_rotary_matches_reference(backend, layout, rotary_width):
    config = build_config(positions="rotary", rotary_layout=layout, rotary_width=rotary_width)
    rotary = RotaryEmbedding.from_positions(torch.arange(7, device=DEVICE) * 3, config)
    qkv, spec = sample_tensor(7, 6, 24), AttentionSpec(4, 1, 1.0)
    actual, expected = backend.apply_rotary(qkv, rotary, spec), Backend().apply_rotary(qkv.float(), rotary, spec)
    assert_all_close(append_gradients([actual], [qkv]), append_gradients([expected], [qkv]))


def build_embedding(bias=False):
    embedding = TokenEmbedding(build_config(), bias).to(DEVICE)
    for parameter in embedding.parameters():
        nn.init.normal_(parameter, std=0.3)
    return embedding


def test_embedding_gradient_sums_repeated_and_control_ids(backend):
    embedding, input_ids = build_embedding(), torch.tensor([5] * 33 + [0, 199, 200, 202, 202, 5], device=DEVICE)
    actual, expected = (implementation.embed_tokens(embedding, input_ids) for implementation in (backend, Backend()))
    parameters = list(embedding.parameters())
    assert_all_close(append_gradients([actual], parameters), append_gradients([expected], parameters), 1e-6)


@pytest.mark.parametrize("bias, include_control, is_frozen", [(True, True, False), (False, False, False), (True,) * 3])
def test_lm_loss_matches_reference_over_several_chunks(backend, monkeypatch, bias, include_control, is_frozen):
    monkeypatch.setattr(lm_loss, "MAX_CHUNK_LOGITS", 8 * 256)
    embedding, hidden_states = build_embedding(bias), sample_tensor(15, 24, dtype=torch.float32)
    if is_frozen:
        embedding.cast_centered(DTYPE)
        embedding.bias.requires_grad_(False)
    target_ids = torch.randint(200, (20,), device=DEVICE)
    target_ids[0] = 202 if include_control else 199
    targets = NextTokenTargets(torch.randint(15, (20,), device=DEVICE), target_ids, torch.rand(20, device=DEVICE))
    inputs = [hidden_states, *(parameter for parameter in embedding.parameters() if parameter.requires_grad)]
    losses = [
        implementation.compute_lm_loss(hidden_states, embedding, targets, include_control)
        for implementation in (backend, Backend())
    ]
    assert_all_close(*(append_gradients([loss], inputs) for loss in losses))


@pytest.mark.skipif(not HAS_GPU, reason="Triton's interpreter has no bf16")
def test_lm_loss_is_accurate_when_logits_share_a_large_offset(backend):
    embedding, hidden_states = build_embedding(), sample_tensor(40, 24, dtype=torch.float32)
    shifted_embedding = copy.deepcopy(embedding)
    hidden_states.data[:, 0] = 8
    shifted_embedding.weight.data[:, 0] += 100
    shifted_embedding.control.data[:, 0] += 100
    target_ids = torch.randint(203, (40,), device=DEVICE)
    targets = NextTokenTargets(torch.arange(40, device=DEVICE), target_ids, torch.full((40,), 1 / 40, device=DEVICE))
    expected = F.cross_entropy(hidden_states @ torch.cat([embedding.weight, embedding.control]).T, target_ids)
    assert backend.compute_lm_loss(hidden_states, shifted_embedding, targets).item() == pytest.approx(
        expected.item(), abs=0.02
    )
