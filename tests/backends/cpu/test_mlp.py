import pytest
import torch
from torch import nn
from torch.testing import assert_close

from finetune.backends.cpu.backend import CPUBackend
from finetune.model.backend import ACTIVATIONS, Backend


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_activation_matches_autograd_and_saves_two_tensors(activation):
    torch.manual_seed(0)
    x, up, gate = torch.randn(5, 8, requires_grad=True), nn.Linear(8, 12), nn.Linear(8, 12)
    grad_output, inputs = torch.randn(5, 12), [x, *up.parameters(), *gate.parameters()]
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_tensors.append(x) or x, lambda x: x):
        actual = CPUBackend().compute_mlp_activations(x, up, gate, activation)
    assert sum(tensor.shape == actual.shape for tensor in saved_tensors) == 2
    expected = Backend().compute_mlp_activations(x, up, gate, activation)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected)))
