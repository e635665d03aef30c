import pytest
import torch

from finetune import UserError
from finetune.architecture.patterns import PATTERN_FORMS, compute_mean_key_count, parse_pattern
from finetune.model.attention import AttentionSpec, compute_reference_attention
from finetune.model.batch import PackedBatch
from finetune.transforms import Example
from tests.support.patterns import build_pattern

MASK_DEFINITIONS = {  # query position i, key position j, and the form's N and C
    "dense": lambda i, j, n, c: True,
    "band:N": lambda i, j, n, c: i - j < n,
    "block:N": lambda i, j, n, c: i // n == j // n,
    "strided:N": lambda i, j, n, c: (i - j) % n == 0,
    "band+strided:N": lambda i, j, n, c: i - j < n or (i - j) % n == 0,
    "block+strided:N": lambda i, j, n, c: i // n == j // n or (i - j) % n == 0,
    "fixed:N:C": lambda i, j, n, c: i // n == j // n or j % n >= n - c,
}


@pytest.mark.parametrize("form", PATTERN_FORMS)
@pytest.mark.parametrize("size, summary_size", [(1, 1), (4, 1), (5, 2)])
def test_pattern_mask_matches_its_definition(form, size, summary_size):
    pattern, qkv = build_pattern(form, size, summary_size), torch.zeros(17, 3, 17)
    qkv[:, 2] = torch.eye(17)
    batch = PackedBatch.from_examples([Example([], [[1] * 17])])
    probabilities = compute_reference_attention(qkv, AttentionSpec(1, 1, 1.0, pattern), batch, 0.0)
    expected = [[j <= i and MASK_DEFINITIONS[form](i, j, size, summary_size) for j in range(17)] for i in range(17)]
    assert (probabilities[:, 0] > 0).tolist() == expected
    assert compute_mean_key_count(pattern, 17) == pytest.approx(sum(map(sum, expected)) / 17)


@pytest.mark.parametrize("text", ["band", "band:0", "band:x", "fixed:4:5", "dense:3", "window:4"])
def test_invalid_pattern_error_lists_the_forms(text):
    with pytest.raises(UserError, match="band:N"):
        parse_pattern(text)
