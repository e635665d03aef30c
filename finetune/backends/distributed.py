"""The process group of one training run, started by torchrun or --devices. The default is a single process."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from finetune.backends.process_environment import RENDEZVOUS_VARIABLE, is_distributed
from finetune.errors import UserError


@dataclass(frozen=True)
class DistributedContext:
    """Collective operations, which every rank must call in the same order.

    Attributes:
        rank: The index of this process.
        world_size: The number of processes.
        is_sharded: Whether FSDP shards the weights, which makes every forward and backward pass a collective.
    """

    rank: int = 0
    world_size: int = 1
    is_sharded: bool = False

    @classmethod
    def initialize(cls, device: torch.device, sharded: bool) -> Self:
        """Join the process group that the environment variables describe, if any.

        Args:
            device: The device type. On CUDA, LOCAL_RANK selects the GPU.
            sharded: Whether the weights will be sharded.

        Returns:
            The context of this process.

        Raises:
            UserError: If `device` is MPS, or there are more local processes than GPUs.
        """
        if not is_distributed():
            return cls()
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if device.type == "mps":
            raise UserError("Distributed training does not support mps. Set train.device=cpu, or use one process.")
        if device.type == "cuda":
            local_rank, gpu_count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
            if local_rank >= gpu_count:
                raise UserError(f"LOCAL_RANK is {local_rank}, but there are {gpu_count} GPUs. Start fewer processes.")
            torch.cuda.set_device(local_rank)
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            # Unlike a file:// URL, a FileStore accepts any path. Without one, torch uses torchrun's variables.
            store_path = os.environ.get(RENDEZVOUS_VARIABLE)
            store = dist.FileStore(store_path, world_size) if store_path else None
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
            atexit.register(_destroy_process_group)
        return cls(rank, world_size, sharded)

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which prints and writes the run directory."""
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """Return each rank's picklable `value`, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_all[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every rank, and return the results in rank order.

        Raises:
            UserError, OSError: On every rank, if `function` raised it on any.
        """
        local_result: Any
        try:
            local_result = function()
        except (UserError, OSError) as error:
            local_result = error
        results = self.all_gather(local_result)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result on every rank. Errors propagate as in `run_on_all`."""
        results: list[Any] = self.run_on_all(lambda: function() if self.is_main_process else None)
        return results[0]

    def get_local_indices(self, token_counts: Sequence[int]) -> list[int]:
        """Return this rank's indices into `token_counts`, sorted.

        Examples are assigned in descending order of size, each to the rank with the fewest tokens so far.
        """
        tokens_per_rank = [0] * self.world_size
        local_indices = []
        for index in sorted(range(len(token_counts)), key=lambda index: -token_counts[index]):
            rank = tokens_per_rank.index(min(tokens_per_rank))
            tokens_per_rank[rank] += token_counts[index]
            if rank == self.rank:
                local_indices.append(index)
        return sorted(local_indices)

    def count_padding_microbatches(self, microbatch_count: int) -> int:
        """Return how many dummy micro-batches to add to `microbatch_count`, since FSDP needs equal counts per rank."""
        if not self.is_sharded:
            return 0
        return max(self.all_gather(microbatch_count)) - microbatch_count


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
