"""Runs a decoder's blocks as CUDA graphs in training, since a small micro-batch takes longer to launch than to run.

Inputs are padded to a token-count bucket. Each shape is captured when it first occurs, and replayed from then on.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.backends.buckets import MAX_GRAPH_COUNT, get_token_bucket
from finetune.backends.varlen.metadata import VarlenMetadata, build_varlen_metadata
from finetune.model.batch import PackedBatch
from finetune.model.decoder import Decoder
from finetune.transforms import Example


@dataclass(frozen=True)
class CapturedBlocks:
    batch: PackedBatch  # the tensors that the graphs read
    replay_forward: Callable[[], None]
    replay_backward: Callable[[], None] | None = None  # None if nothing is trainable


class StageCapturer:
    """Captures CUDA graphs that share their memory."""

    def __init__(self) -> None:
        gc.collect()  # collecting an earlier graph during a capture would invalidate the capture
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture_stages(self, *stages: Callable[[], None]) -> list[Callable[[], None]]:
        """Run the stages once, since compilation and autotuning cannot be captured, and then capture each."""
        self.stream.wait_stream(torch.cuda.current_stream())
        graphs = [torch.cuda.CUDAGraph() for _ in stages]
        with torch.random.fork_rng([torch.cuda.current_device()]), torch.cuda.stream(self.stream):
            for stage in stages:
                stage()
            for graph, stage in zip(graphs, stages, strict=True):
                with torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                    stage()
        return [graph.replay for graph in graphs]


class _BlocksModule(nn.Module):
    """`Decoder.forward_blocks` as a module, for `functional_call`."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.blocks, self.final_norm, self.forward_blocks = decoder.blocks, decoder.final_norm, decoder.forward_blocks

    def forward(self, embeddings: Tensor, batch: PackedBatch) -> Tensor:
        return self.forward_blocks(embeddings, batch, None)


class BlockGraphRunner:
    """The backward graph adds the parameters' gradients to `.grad` itself.

    All graphs share their memory, so a forward pass must be followed by its own backward pass, or by none.
    """

    def __init__(self, decoder: Decoder, dtype: torch.dtype, max_tokens: int) -> None:
        self.decoder, self.dtype, self.max_tokens, self.module = decoder, dtype, max_tokens, _BlocksModule(decoder)
        config = decoder.config
        self.patterns = list(
            dict.fromkeys(config.get_attention_pattern(layer_index) for layer_index in range(config.layers))
        )
        self.parameters = {
            name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad
        }
        self.input_requires_grad = decoder.tokens.control.requires_grad
        shape, device = (get_token_bucket(max_tokens), config.width), decoder.tokens.weight.device
        self.static_input, self.static_output, self.static_grad_output, self.static_grad_input = (
            torch.zeros(shape, device=device) for _ in range(4)
        )
        self.graphs: dict[tuple, CapturedBlocks] = {}
        self.grad_addresses: list[int] = []
        self.forward_count = 0

    def run_blocks(self, embeddings: Tensor, batch: PackedBatch) -> Tensor:
        token_count = len(embeddings)
        pad_length = get_token_bucket(token_count) - token_count
        examples = [*batch.layout.examples, *([Example([], [[0] * pad_length])] if pad_length else [])]
        metadata: dict[Hashable, Any] = {
            (VarlenMetadata, pattern): build_varlen_metadata(pattern, examples, batch.device)
            for pattern in self.patterns
        }
        batch = replace(batch, position_ids=F.pad(batch.position_ids, (0, pad_length)), attention_metadata=metadata)
        graph = self._load_graph(batch)
        if graph is None:  # still padded, so that dropout masks do not depend on which shapes came before
            return self.module(F.pad(embeddings, (0, 0, 0, pad_length)), batch)[:token_count]
        # This input makes autograd call the backward graph even if the embeddings are frozen.
        dummy_input = torch.empty(0, requires_grad=graph.replay_backward is not None)
        return _GraphReplay.apply(embeddings, dummy_input, self, graph)

    def _get_gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def _load_graph(self, batch: PackedBatch) -> CapturedBlocks | None:
        """Return the graph for the shapes of `batch`, with the values of `batch` copied into its inputs."""
        grad_addresses = [grad.data_ptr() for grad in self._get_gradients()]  # DDP moves them in its first steps
        if grad_addresses != self.grad_addresses or not self.graphs:
            self.graphs.clear()
            self.grad_addresses, self.capturer = grad_addresses, StageCapturer()
        graph_key = tuple(value.shape if isinstance(value, Tensor) else value for value in _iter_graph_inputs(batch))
        if graph_key not in self.graphs:
            if len(self.graphs) == MAX_GRAPH_COUNT:
                return None
            self.graphs[graph_key] = self._capture_graph(batch)
        graph = self.graphs[graph_key]
        for static_value, value in zip(_iter_graph_inputs(graph.batch), _iter_graph_inputs(batch), strict=True):
            if isinstance(static_value, Tensor):
                static_value.copy_(value)
        return graph

    def _capture_graph(self, batch: PackedBatch) -> CapturedBlocks:
        token_count, device_type = len(batch.position_ids), batch.device.type
        embeddings = self.static_input[:token_count].detach().requires_grad_(self.input_requires_grad)
        # Autograd may have bound the parameters themselves to the training stream, which a capture must not use.
        parameter_aliases: dict[str, Tensor] = {
            name: nn.Parameter(parameter.detach()) for name, parameter in self.parameters.items()
        }
        differentiable_inputs = [*parameter_aliases.values(), *([embeddings] if self.input_requires_grad else [])]
        pending_outputs = []

        def run_forward() -> None:
            autocast = torch.autocast(device_type, self.dtype, self.dtype != torch.float32, cache_enabled=False)
            with torch.enable_grad(), autocast:
                output = torch.func.functional_call(self.module, parameter_aliases, (embeddings, batch))
            self.static_output[:token_count] = output.detach()
            if differentiable_inputs:
                pending_outputs.append(output)

        def run_backward() -> None:
            grads = torch.autograd.grad(
                pending_outputs.pop(), differentiable_inputs, self.static_grad_output[:token_count]
            )
            if parameter_aliases:
                torch._foreach_add_(self._get_gradients(), grads[: len(parameter_aliases)])
            if self.input_requires_grad:
                self.static_grad_input[:token_count] = grads[-1]

        self.static_grad_output.zero_()  # so that the warm-up run adds nothing to the gradients
        stages = (run_forward, run_backward) if differentiable_inputs else (run_forward,)
        with torch.autocast(device_type, enabled=False):
            return CapturedBlocks(batch, *self.capturer.capture_stages(*stages))


def _iter_graph_inputs(batch: PackedBatch) -> Iterator[Any]:
    yield batch.position_ids
    for metadata_list in batch.attention_metadata.values():
        for metadata in metadata_list:
            yield from vars(metadata).values()


def _copy_padded(buffer: Tensor, x: Tensor) -> None:
    buffer[: len(x)] = x
    buffer[len(x) : get_token_bucket(len(x))] = 0


class _GraphReplay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dummy_input: Tensor, runner: BlockGraphRunner, graph: CapturedBlocks) -> Tensor:
        runner.forward_count += 1
        ctx.runner, ctx.graph, ctx.forward_count = runner, graph, runner.forward_count
        _copy_padded(runner.static_input, x)
        graph.replay_forward()
        return runner.static_output[: len(x)].clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        runner, (grad_output,) = ctx.runner, grad_outputs
        if ctx.forward_count != runner.forward_count:
            raise RuntimeError("A later forward pass has overwritten the activations of this backward pass.")
        _copy_padded(runner.static_grad_output, grad_output)
        ctx.graph.replay_backward()
        grad_input = runner.static_grad_input[: len(grad_output)].clone() if runner.input_requires_grad else None
        return grad_input, None, None, None
