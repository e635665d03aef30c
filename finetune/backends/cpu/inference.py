"""CPU inference on weights that are converted once: to oneDNN's packed layout, or to int8."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn

from finetune.architecture.config import Activation
from finetune.backends.cpu.backend import CPUBackend
from finetune.backends.cpu.linear import get_unquantized_layers
from finetune.backends.device import DeviceConfig
from finetune.backends.matmul import is_onednn_faster
from finetune.model.decoder import Decoder

MAX_MEMORY_FRACTION = 0.5  # for the model together with the packed copy of its weights
TOKEN_COUNT_HINT = 1024  # oneDNN chooses a layout for this size; it works for any
ONEDNN_POST_OPS: dict[Activation | None, tuple[str, str]] = {
    None: ("none", ""),
    "gelu_tanh": ("gelu", "tanh"),
    "gelu": ("gelu", "none"),
    "relu": ("relu", ""),
    "silu": ("swish", ""),
}


class OneDNNBackend(CPUBackend):
    """Multiplies by packed weights, and fuses the MLP's activation into the matmul."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.packed_weights: dict[nn.Module, Tensor] = {
            layer: torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), TOKEN_COUNT_HINT)
            for layer in get_unquantized_layers(decoder)
        }

    def matmul(self, layer: nn.Linear, x: Tensor, bias: Tensor | None, activation: Activation | None = None) -> Tensor:
        if layer not in self.packed_weights:
            return super().matmul(layer, x, bias)
        post_op, algorithm = ONEDNN_POST_OPS[activation]
        x, bias = x.to(self.dtype), None if bias is None else bias.detach().to(self.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self.packed_weights[layer], bias, post_op, [], algorithm)

    def compute_mlp_activations(
        self, x: Tensor, up: nn.Module, gate: nn.Module | None, activation: Activation
    ) -> Tensor:
        layer = gate or up
        if not isinstance(layer, nn.Linear) or layer not in self.packed_weights:  # LoRA precedes the activation
            return super().compute_mlp_activations(x, up, gate, activation)
        activations = self.matmul(layer, x, layer.bias, activation)
        return activations if gate is None else activations * self.apply_linear(up, x)


class Int8Backend(CPUBackend):
    """Multiplies in int8, with one scale per output feature and one per token."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.int8_weights = {layer: _quantize_rows(layer.weight.detach()) for layer in get_unquantized_layers(decoder)}

    def matmul(self, layer: nn.Linear, x: Tensor, bias: Tensor | None) -> Tensor:
        if layer not in self.int8_weights:
            return super().matmul(layer, x, bias)
        (int8_x, x_scales), (int8_weight, weight_scales) = _quantize_rows(x), self.int8_weights[layer]
        output = torch._int_mm(int8_x, int8_weight.T).float().mul_(x_scales)
        bias = torch.zeros(()) if bias is None else bias.detach()
        return torch.addcmul(bias, output, weight_scales.T, out=output).to(self.dtype)


def _quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in int8, and each row's scale."""
    x = x.detach().float()
    scales = torch.maximum(x.amax(1, True), -x.amin(1, True)).clamp_(min=1e-12) / 127
    return (x * scales.reciprocal()).round_().to(torch.int8), scales


def optimize_for_inference[M: nn.Module](model: M, device_config: DeviceConfig) -> M:
    """Return a copy of `model` that shares its parameters and runs on a snapshot of its linear weights.

    Return `model` itself, in evaluation mode, if no snapshot would be faster or fit in memory.
    """
    if not device_config.caches_weights or not (device_config.int8 or _should_pack(model, device_config)):
        return model.eval()
    shared_tensors = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    inference_model = copy.deepcopy(model, shared_tensors)
    decoder = next(module for module in inference_model.modules() if isinstance(module, Decoder))
    backend_class = Int8Backend if device_config.int8 else OneDNNBackend
    decoder.backend = backend_class(decoder, device_config.dtype)
    return inference_model.eval()


def _should_pack(model: nn.Module, device_config: DeviceConfig) -> bool:
    # Each parameter has a packed copy, and during training also a gradient and two Adam moments.
    required_bytes = sum(parameter.nbytes * (2 if parameter.grad is None else 5) for parameter in model.parameters())
    return is_onednn_faster() and required_bytes < MAX_MEMORY_FRACTION * device_config.get_available_bytes()
