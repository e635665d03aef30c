"""Gradient averaging across processes, with torch's DDP or FSDP2."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from finetune.backends.device import DeviceConfig


class _ZeroLoss(nn.Module):
    """A loss of zero that depends on every parameter."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.parameter_list = nn.ParameterList(parameters)

    def forward(self) -> Tensor:
        return 0 * torch.stack([parameter.sum() for parameter in self.parameter_list]).sum()


def build_gradient_reducer(parameters: Iterable[nn.Parameter]) -> Callable[[], None]:
    """Return a function that averages the gradients of `parameters`, by a DDP backward pass that adds zero.

    Processes do not synchronize until it is called, so each may run any number of micro-batches, and may retry after
    running out of memory.
    """
    zero_loss = nn.parallel.DistributedDataParallel(_ZeroLoss(parameters), gradient_as_bucket_view=True)
    return lambda: zero_loss().backward()


def shard_module(module: nn.Module, device_config: DeviceConfig, forward_methods: Iterable[str] = ()) -> None:
    """Shard the parameters that are not yet sharded. They are gathered during `forward` and `forward_methods`."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(device_config.device.type, (device_config.shard_count,))
    fully_shard(module, mesh=mesh, reshard_after_forward=True)
    for method_name in forward_methods:
        register_fsdp_forward_method(module, method_name)
