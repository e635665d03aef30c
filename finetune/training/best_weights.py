"""Copies a model's weights to the host in their stored form, so that they can be written while training continues."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor

from finetune.backends.device import DeviceConfig
from finetune.backends.distributed import DistributedContext
from finetune.inference.run_weights import BestWeightsMetadata, get_saved_tensors
from finetune.model.heads import Model, TaskModel
from finetune.model.sharding import get_full_tensor
from finetune.runs.atomic_io import atomic_write
from finetune.runs.folder import WEIGHTS_FILE

MAX_SNAPSHOT_MEMORY_FRACTION = 0.25  # of the host's free memory


@dataclass(frozen=True)
class WeightsSnapshot:
    """The content of a run's weights file."""

    tensors: dict[str, Tensor]  # empty except in the main process
    metadata: BestWeightsMetadata
    is_copy: bool  # if false, the tensors may share memory with the model, and must be written before the next step

    @classmethod
    def from_model(cls, model: Model, metadata: BestWeightsMetadata, distributed: DistributedContext) -> Self:
        """Gather the weights on the host of the main process. Every process must call this.

        The standardizer and the temperature are folded into the head, which is then one linear map.
        """
        parameters = get_saved_tensors(model)
        byte_count = sum(parameter.numel() * parameter.element_size() for parameter in parameters.values())
        is_copy = byte_count <= MAX_SNAPSHOT_MEMORY_FRACTION * get_free_host_bytes()
        tensors = {}
        for name, parameter in parameters.items():
            tensor = get_full_tensor(parameter)
            if isinstance(model, TaskModel) and parameter is model.head.weight:
                tensor = model.standardiser.fold_weight(tensor) / metadata.temperature
            if distributed.is_main_process:
                tensors[name] = tensor.to("cpu", copy=is_copy)
        return cls(tensors, metadata, is_copy)

    def write(self, run_directory: Path) -> None:
        """Atomically replace the weights file of `run_directory`. Raise `UserError` if the write fails."""
        with atomic_write(run_directory / WEIGHTS_FILE) as temporary_path:
            save_file(self.tensors, temporary_path, {"best": self.metadata.model_dump_json()})

    @torch.no_grad()
    def restore(self, model: Model) -> None:
        """Set an unsharded `model` to the weights that `restore_weights` would read from the written file."""
        for name, parameter in get_saved_tensors(model).items():
            parameter.copy_(self.tensors[name])
        if isinstance(model, TaskModel):
            model.standardiser.reset()


def get_free_host_bytes() -> int:
    """Return the host memory that this process can still allocate, within any container limit."""
    limit_bytes = DeviceConfig.from_options("cpu", "fp32").get_available_bytes()
    return int(min(psutil.virtual_memory().available, limit_bytes - psutil.Process().memory_info().rss))
