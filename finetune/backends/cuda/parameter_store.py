"""Storage for the 16-bit weights and the parameter gradients of the CUDA operations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from finetune.backends.step_runner import MOMENT_NAMES, ParameterGroup, TrainingSetup

ALIGNMENT = 128  # elements; each parameter starts at an address that cuBLAS's fastest kernels accept

# Called with the input tensors, an fp32 output tensor, and whether to add to the output instead of overwriting it.
GradientKernel = Callable[..., object]


class ParameterStore:
    """Casts weights on each use, and returns gradients to autograd. For inference and FSDP."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def get_compute_weight(self, parameter: Tensor) -> Tensor:
        return parameter.to(self.dtype)

    def write_gradient(self, parameter: Tensor | None, kernel: GradientKernel, *inputs: Tensor) -> Tensor | None:
        """Compute the gradient of a trainable `parameter`, and return what `backward` must return for it."""
        if parameter is None or not parameter.requires_grad:
            return None
        grad = torch.empty_like(parameter)
        kernel(*inputs, grad, False)
        return grad


@dataclass(frozen=True)
class FlatBuffers:
    """Parameters that one optimizer kernel updates. All tensors have the same layout."""

    group: ParameterGroup
    master_weights: Tensor
    compute_weights: Tensor | None  # in the matmul dtype
    grad: Tensor
    moments: list[Tensor]


class FlatParameterStore(ParameterStore):
    """Keeps the trainable parameters in flat buffers, with a persistent 16-bit copy that the optimizer rewrites.

    Each parameter's `.data` and `.grad` become views of those buffers, and kernels write directly to `.grad`.
    """

    def __init__(self, setup: TrainingSetup, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        decoder = setup.decoder
        linear_layers = [module for module in decoder.modules() if isinstance(module, nn.Linear)]
        matmul_parameters = {parameter for layer in linear_layers for parameter in layer.parameters()}
        self.compute_weights: dict[Tensor, Tensor] = {
            layer.bias: layer.bias.detach().to(dtype)
            for layer in linear_layers
            if layer.bias is not None and not layer.bias.requires_grad
        }
        partitions = [
            (group, group_parameters, has_copy)
            for group in setup.parameter_groups
            for has_copy in (True, False)
            if (
                group_parameters := [
                    parameter for parameter in group.parameters if (parameter in matmul_parameters) == has_copy
                ]
            )
        ]
        sizes = [
            sum(_get_aligned_size(parameter) for parameter in group_parameters) for _, group_parameters, _ in partitions
        ]
        self.grad = torch.zeros(sum(sizes), device=decoder.tokens.weight.device)
        self.moments: dict[Tensor, dict[str, Tensor]] = {}
        self.buffers = [
            self._flatten_parameters(*partition, grad)
            for partition, grad in zip(partitions, self.grad.split(sizes), strict=True)
        ]
        # Autograd accumulates the gradients of parameters outside the decoder; kernels write all others.
        decoder_parameters = set(decoder.parameters())
        self.autograd_parameters = [parameter for parameter in self.moments if parameter not in decoder_parameters]
        self.stale_parameters: dict[Tensor, None] = {}  # whose `.grad` is still the previous step's, in order
        self.gradient_stream: torch.cuda.Stream | None = None
        self.pending_inputs: list[Tensor] = []

    def _flatten_parameters(
        self, group: ParameterGroup, group_parameters: list[nn.Parameter], has_copy: bool, grad: Tensor
    ) -> FlatBuffers:
        def split_views(buffer: Tensor) -> list[Tensor]:
            slices = buffer.split([_get_aligned_size(parameter) for parameter in group_parameters])
            return [
                flat_view[: parameter.numel()].view(parameter.shape)
                for flat_view, parameter in zip(slices, group_parameters, strict=True)
            ]

        master_weights = torch.zeros_like(grad)
        for parameter, master_view, grad_view in zip(
            group_parameters, split_views(master_weights), split_views(grad), strict=True
        ):
            parameter.data, parameter.grad = master_view.copy_(parameter.data), grad_view
        moments = [torch.zeros_like(grad) for _ in MOMENT_NAMES]
        for parameter, *moment_views in zip(group_parameters, *map(split_views, moments), strict=True):
            self.moments[parameter] = dict(zip(MOMENT_NAMES, moment_views, strict=True))
        compute_weights = master_weights.to(self.dtype, copy=True) if has_copy else None
        if compute_weights is not None:
            self.compute_weights |= zip(group_parameters, split_views(compute_weights), strict=True)
        return FlatBuffers(group, master_weights, compute_weights, grad, moments)

    def refresh_copies(self) -> None:
        for buffers in self.buffers:
            if buffers.compute_weights is not None:
                buffers.compute_weights.copy_(buffers.master_weights)

    def get_compute_weight(self, parameter: Tensor) -> Tensor:
        return self.compute_weights.get(parameter, parameter)  # frozen matrices are stored in the matmul dtype

    @contextmanager
    def collect_gradients(self, accumulate: bool, stream: torch.cuda.Stream | None = None) -> Iterator[None]:
        """Wrap one backward pass, which overwrites every gradient unless `accumulate` is set.

        With a `stream`, parameter gradients run on it, concurrently with the rest of the backward pass.
        """
        self.stale_parameters = {} if accumulate else dict.fromkeys(self.moments)
        self._zero_stale_gradients(self.autograd_parameters)
        self.gradient_stream = stream
        try:
            yield
        finally:
            if stream and self.pending_inputs:
                torch.cuda.current_stream().wait_stream(stream)
            self.gradient_stream, self.pending_inputs = None, []
        self._zero_stale_gradients(list(self.stale_parameters))

    def _zero_stale_gradients(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter in self.stale_parameters and parameter.grad is not None:
                parameter.grad.zero_()
                del self.stale_parameters[parameter]

    def write_gradient(self, parameter: Tensor | None, kernel: GradientKernel, *inputs: Tensor) -> None:
        if parameter is None or not parameter.requires_grad:
            return
        accumulate = parameter not in self.stale_parameters
        self.stale_parameters.pop(parameter, None)
        if self.gradient_stream is None:
            kernel(*inputs, parameter.grad, accumulate)
            return
        self.pending_inputs += inputs  # keeps the allocator from reusing their memory before the streams join
        self.gradient_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.gradient_stream):
            kernel(*inputs, parameter.grad, accumulate)


def _get_aligned_size(parameter: Tensor) -> int:
    return -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
