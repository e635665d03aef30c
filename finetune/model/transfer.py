"""Host-to-device copies that do not synchronize."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory on CUDA, since a copy from pageable memory waits for the queued kernels."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor in its nested dataclasses, dicts and lists."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        mapped_fields = {field.name: map_tensors(function, getattr(value, field.name)) for field in fields(value)}
        return replace(value, **mapped_fields)
    return value
