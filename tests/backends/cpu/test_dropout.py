import pytest
import torch

from finetune.backends.cpu.backend import CPUBackend

apply_dropout = CPUBackend().apply_dropout


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_dropout_drops_the_expected_fraction_and_preserves_the_mean(dropout_p):
    torch.manual_seed(0)
    x = torch.ones(401, 499, requires_grad=True)
    output = apply_dropout(x, dropout_p)
    output.sum().backward()
    assert (output == 0).float().mean().item() == pytest.approx(dropout_p, abs=0.005)
    assert output.max().item() == pytest.approx(1 / (1 - dropout_p), rel=1e-4)
    assert torch.equal(x.grad, output)


def test_masks_differ_between_calls_and_are_determined_by_seed():
    x = torch.ones(1000)
    torch.manual_seed(0)
    first_output, second_output = apply_dropout(x, 0.5), apply_dropout(x, 0.5)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(x, 0.5), first_output)
    assert not torch.equal(first_output, second_output)


def test_elements_are_uncorrelated_within_and_across_calls():
    torch.manual_seed(0)
    is_dropped = torch.stack([apply_dropout(torch.ones(64), 0.25) == 0 for _ in range(4000)]).float()
    assert (is_dropped.mean(0) - 0.25).abs().max() < 0.03
    consecutive_calls = torch.cat([is_dropped[1:], is_dropped[:-1]], 1)
    assert (torch.corrcoef(consecutive_calls.T) - torch.eye(128)).abs().max() < 0.08
