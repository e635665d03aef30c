"""The training step on CUDA: embedding, blocks, losses, backward pass, clipping and AdamW in one CUDA graph.

A graph is captured for each input shape, and micro-batches are padded to a few token-count buckets. Eager and replayed
steps launch the same kernels, so a result does not depend on which of the two ran.
"""

import gc
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from finetune.backends.buckets import MAX_GRAPH_COUNT, get_token_bucket
from finetune.backends.cuda.attention_ranges import get_attention_ranges
from finetune.backends.cuda.backend import TritonBackend
from finetune.backends.cuda.graphs import GraphPool, StagedMicroBatch
from finetune.backends.cuda.kernels.adamw import LOSS_SCALE_INDEX, get_step_scalars, run_adamw
from finetune.backends.cuda.parameter_store import FlatParameterStore
from finetune.backends.step_runner import MicroBatch, StepInputs, StepResult, StepRunner, TrainingSetup
from finetune.model.transfer import copy_to_device


class CapturedGraph(NamedTuple):
    input_buffer: Tensor
    replay: Callable[[], None]


class CUDAGraphStepRunner(StepRunner):
    """Micro-batches of up to `max_graph_tokens` are replayed; larger ones run eagerly, as kernel time dominates."""

    def __init__(self, setup: TrainingSetup, backend: TritonBackend, max_graph_tokens: int) -> None:
        super().__init__(setup)
        self.backend, self.max_graph_tokens = backend, max_graph_tokens
        self.store = FlatParameterStore(setup, backend.dtype)
        config = setup.decoder.config
        self.patterns = list(
            dict.fromkeys(config.get_attention_pattern(layer_index) for layer_index in range(config.layers))
        )
        self.is_cuda = self.device.type == "cuda"  # Triton's interpreter runs on the CPU
        self.step_scalars = torch.zeros(LOSS_SCALE_INDEX + 1, device=self.device)
        self.device_results = torch.zeros(len(StepResult._fields), device=self.device)
        self.host_results = torch.zeros(len(StepResult._fields), pin_memory=self.is_cuda)
        self.results_ready = torch.cuda.Event(external=True) if self.is_cuda else None  # recorded inside the graph
        self.graphs: dict[Hashable, CapturedGraph] = {}
        self.graph_pool: GraphPool | None = None  # None until an eager step has initialized cuBLAS
        self.is_update_queued = False

    def get_padded_token_count(self, token_count: int) -> int:
        return get_token_bucket(token_count)

    def prepare_microbatch(self, microbatch: MicroBatch) -> None:
        for pattern in self.patterns:
            get_attention_ranges(microbatch.batch, pattern)

    def get_moments(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        return self.store.moments[parameter]

    def reset(self, global_step: int) -> None:
        self.store.refresh_copies()

    def start_step(self, microbatches: Sequence[MicroBatch], inputs: StepInputs) -> None:
        self.step_scalars.copy_(copy_to_device(torch.tensor(get_step_scalars(inputs)), self.device))
        self.is_update_queued = False
        if not microbatches:
            self.store.grad.zero_()
            self.device_results.zero_()
        for index, microbatch in enumerate(microbatches):
            includes_update = index == len(microbatches) - 1 and self.setup.distributed.world_size == 1
            self._run_microbatch(microbatch, index > 0, includes_update)
            self.is_update_queued = includes_update

    def finish_step(self, inputs: StepInputs) -> StepResult:
        if not self.is_update_queued:
            dist.all_reduce(self.store.grad)  # a sum: each process has divided its loss by the global batch size
            self._update_parameters()
        if self.results_ready:
            self.results_ready.synchronize()
        return StepResult(*self.host_results.tolist())

    def _run_microbatch(self, microbatch: MicroBatch, accumulate: bool, includes_update: bool) -> None:
        staged_microbatch = StagedMicroBatch(microbatch, pin_memory=self.is_cuda)
        self.backend.seed_dropout(microbatch.seed, self.device)
        graph_key = staged_microbatch.signature, accumulate, includes_update
        is_within_token_limit = microbatch.batch.layout.token_count <= self.max_graph_tokens
        has_graph_capacity = len(self.graphs) < MAX_GRAPH_COUNT
        if self.graph_pool and is_within_token_limit and graph_key not in self.graphs and has_graph_capacity:
            input_buffer = torch.empty_like(staged_microbatch.buffer, device=self.device)
            arguments = (
                staged_microbatch.view_microbatch(input_buffer),
                accumulate,
                includes_update,
                self.graph_pool.side_stream,
            )
            try:
                replay = self.graph_pool.capture_graph(partial(self._launch_kernels, *arguments))
                self.graphs[graph_key] = CapturedGraph(input_buffer, replay)
            except torch.OutOfMemoryError:  # nothing has run; without the graphs' memory, eager steps may still fit
                self._release_graphs()

        if graph := self.graphs.get(graph_key):
            graph.input_buffer.copy_(staged_microbatch.buffer, non_blocking=True)
            graph.replay()
            return
        try:
            self.backend.dropout_offset = 0  # a failed capture has advanced it
            input_buffer = staged_microbatch.buffer.to(self.device, non_blocking=True)
            self._launch_kernels(staged_microbatch.view_microbatch(input_buffer), accumulate, includes_update, None)
        except torch.OutOfMemoryError:
            self._release_graphs()
            raise
        if self.graph_pool is None and self.max_graph_tokens:
            gc.collect()  # collecting an earlier run's graph during a capture would invalidate the capture
            self.graph_pool = GraphPool()

    def _release_graphs(self) -> None:
        self.graphs, self.graph_pool, self.max_graph_tokens = {}, None, 0

    def _launch_kernels(
        self, microbatch: MicroBatch, accumulate: bool, includes_update: bool, side_stream: torch.cuda.Stream | None
    ) -> None:
        inference_store, self.backend.store = self.backend.store, self.store
        try:
            with self.store.collect_gradients(accumulate, side_stream):
                loss, loss_terms = self.setup.compute_loss(microbatch)
                loss.backward(self.step_scalars[LOSS_SCALE_INDEX])
        finally:
            self.backend.store = inference_store
        self.device_results[:2] = self.device_results[:2] + loss_terms if accumulate else loss_terms
        if includes_update:
            self._update_parameters()

    def _update_parameters(self) -> None:
        """The results are copied to the host first, so that it can queue the next step while AdamW runs."""
        grad_norm = self.device_results[2]
        torch.div(torch.linalg.vector_norm(self.store.grad), self.step_scalars[LOSS_SCALE_INDEX], out=grad_norm)
        self.host_results.copy_(self.device_results, non_blocking=True)
        if self.results_ready:
            self.results_ready.record()
        for buffers in self.store.buffers:
            tensors = buffers.master_weights, buffers.compute_weights, buffers.grad, buffers.moments
            run_adamw(*tensors, buffers.group, self.step_scalars, grad_norm, self.setup.max_grad_norm)
