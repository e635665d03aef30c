"""Captures a function of a micro-batch as a CUDA graph, and replays it on other micro-batches of the same shapes."""

from collections.abc import Callable, Hashable
from itertools import accumulate

import torch
from torch import Tensor

from finetune.backends.step_runner import MicroBatch
from finetune.model.transfer import map_tensors

BYTE_ALIGNMENT = 256


class StagedMicroBatch:
    """A micro-batch's tensors in one pinned buffer, so that a single asynchronous copy moves them to the device."""

    def __init__(self, microbatch: MicroBatch, pin_memory: bool) -> None:
        self.microbatch = microbatch
        tensors: list[Tensor] = []
        map_tensors(lambda tensor: tensors.append(tensor) or tensor, microbatch)  # type: ignore[func-returns-value]
        sizes = [-(-tensor.nbytes // BYTE_ALIGNMENT) * BYTE_ALIGNMENT for tensor in tensors]
        *self.offsets, total_size = accumulate(sizes, initial=0)
        self.buffer = torch.empty(total_size, dtype=torch.uint8, pin_memory=pin_memory)
        for tensor, offset in zip(tensors, self.offsets, strict=True):
            _view_like(self.buffer, offset, tensor).copy_(tensor)
        shapes = tuple(tensor.shape for tensor in tensors)
        self.signature: Hashable = shapes, microbatch.batch.example_count, microbatch.batch.max_branch_count

    def view_microbatch(self, buffer: Tensor) -> MicroBatch:
        """Return the micro-batch with its tensors replaced by views of `buffer`, a copy of `self.buffer`."""
        offsets = iter(self.offsets)
        return map_tensors(lambda tensor: _view_like(buffer, next(offsets), tensor), self.microbatch)


def _view_like(buffer: Tensor, offset: int, tensor: Tensor) -> Tensor:
    return buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)


class GraphPool:
    """Captures CUDA graphs that share their memory, and therefore must not run concurrently."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.capture_stream = torch.cuda.Stream(priority=-1)  # the critical path, ahead of the side stream
        self.side_stream: torch.cuda.Stream | None = torch.cuda.Stream()

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels that `function` launches, without running them. Return the function that runs them.

        `torch.cuda.graph` is not used, because it synchronizes and empties the allocator's cache for each capture.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.capture_stream):
            graph.capture_begin(self.handle, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        return graph.replay
