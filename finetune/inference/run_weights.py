"""Reads a run's weights: model.safetensors, in the form that prediction uses, or a checkpoint's training state."""

from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.errors import UserError
from finetune.model.checkpoint import CheckpointReader
from finetune.model.embedding import get_control_parameters
from finetune.model.heads import Model, TaskModel
from finetune.model.sharding import copy_local_shard
from finetune.runs.checkpoint_files import get_shard_path
from finetune.runs.checkpoint_state import CheckpointState, read_verified_state
from finetune.runs.folder import WEIGHTS_FILE


class BestWeightsMetadata(BaseModel):
    """The evaluation that selected the weights. It is stored in their file, so that both are replaced atomically."""

    step: int
    score: float
    temperature: float
    thresholds: dict[str, float] = {}  # from `train.tune_thresholds`


def get_saved_tensors(model: Model) -> dict[str, Tensor]:
    """Return the trainable parameters and the control embeddings by name. Frozen weights are not saved."""
    control_parameters = get_control_parameters(model)
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or parameter in control_parameters
    }


def restore_weights(run_directory: Path, model: Model) -> None:
    """Load the weights in `run_directory` into `model`. Raise `UserError` if one is missing or corrupt."""
    CheckpointReader([run_directory / WEIGHTS_FILE]).load_tensors(get_saved_tensors(model).items())
    if isinstance(model, TaskModel):
        model.standardiser.reset()  # it is folded into the stored head weight


def load_checkpoint_tensors(path: Path, state: CheckpointState, tensors: Mapping[str, Tensor]) -> None:
    """Overwrite `tensors` from the shards of the checkpoint at `path`. Raise `UserError` if one is incomplete."""
    for name, tensor in tensors.items():
        row_count = 0
        for rank in range(len(state.checksums)):
            with safe_open(get_shard_path(path, rank), "pt", backend="pread") as file:
                if name in file.keys() and row_count < len(tensor):  # noqa: SIM118 (`file` is not a mapping)
                    shard = file.get_tensor(name)
                    copy_local_shard(tensor, shard, row_count)
                    row_count += len(shard)
        if row_count != len(tensor):
            raise UserError(f"{path} is incomplete: it has {row_count} of the {len(tensor)} rows of '{name}'.")


@torch.no_grad()
def restore_checkpoint_weights(path: Path, model: Model) -> None:
    """Load model.safetensors of the checkpoint at `path`, or if it has none the uncalibrated weights in its shards.

    Raises:
        UserError: If the checkpoint is corrupt, or a training process removes it concurrently.
    """
    if (path / WEIGHTS_FILE).exists():
        restore_weights(path, model)
        return
    state = read_verified_state(path)
    if state is None:
        raise UserError(f"The checkpoint {path} is corrupt, or training has removed it. Choose another one.")
    tensors: dict[str, Tensor] = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    if isinstance(model, TaskModel):
        tensors |= dict(model.standardiser.named_buffers("standardiser"))
        # A task model never reads an untied output embedding, and a run with lm_weight=0 does not save one.
        unused_names = [name for name in tensors if name.startswith("decoder.untied_output.")]
        for name in unused_names:
            tensors.pop(name).zero_()
    try:
        load_checkpoint_tensors(path, state, tensors)
    except FileNotFoundError as error:
        raise UserError(f"Training has removed the checkpoint {path}. Choose a newer one.") from error
    if isinstance(model, TaskModel):
        model.head.weight.copy_(model.standardiser.fold_weight(model.head.weight))
        model.standardiser.reset()


def read_best_metadata(run_directory: Path) -> BestWeightsMetadata | None:
    """Return the metadata of the weights in `run_directory`, or None if their file is missing or corrupt."""
    try:
        with safe_open(run_directory / WEIGHTS_FILE, "pt", backend="pread") as file:
            return BestWeightsMetadata.model_validate_json(file.metadata()["best"])
    except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError):
        return None
