"""Uniform access to plain tensors and to DTensors that FSDP has sharded along dimension 0."""

import math

from torch import Tensor


def get_local_shard(tensor: Tensor) -> tuple[Tensor, range]:
    """Return this rank's shard of `tensor`, detached, and its row indices in the full tensor."""
    if not hasattr(tensor, "to_local") or not hasattr(tensor, "device_mesh"):
        return tensor.detach(), range(len(tensor))
    shard, mesh = tensor.to_local().detach(), tensor.device_mesh
    rows_per_rank = math.ceil(len(tensor) / mesh.size())
    start = min(mesh.get_local_rank() * rows_per_rank, len(tensor))
    return shard, range(start, start + len(shard))


def copy_local_shard(destination: Tensor, source: Tensor, row_offset: int = 0) -> None:
    """Copy the rows of `source` that belong to this rank's shard of `destination`.

    Args:
        destination: A plain or sharded tensor.
        source: Consecutive rows of the full tensor.
        row_offset: The index of the first row of `source` in the full tensor.
    """
    shard, shard_rows = get_local_shard(destination)
    start = max(shard_rows.start, row_offset)
    end = min(shard_rows.stop, row_offset + len(source))
    if start < end:
        shard[start - shard_rows.start : end - shard_rows.start] = source[start - row_offset : end - row_offset]


def get_full_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` unsharded and detached. For a sharded tensor this is a collective: every rank must call it."""
    full_tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return full_tensor.detach()
