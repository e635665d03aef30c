"""Saves and restores the training state. With FSDP, each process writes its own shard."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors.torch import save_file

from finetune.backends.distributed import DistributedContext
from finetune.console import log_info
from finetune.errors import UserError
from finetune.inference.run_weights import load_checkpoint_tensors
from finetune.model.sharding import get_local_shard
from finetune.runs.atomic_io import TEMPORARY_PREFIX, fsync_path, get_default_file_mode, wrap_write_errors
from finetune.runs.checkpoint_files import (
    STATE_FILE,
    get_checkpoint_path,
    get_shard_path,
    list_checkpoints,
    remove_checkpoints,
)
from finetune.runs.checkpoint_state import CheckpointState, compute_checksum, read_verified_state
from finetune.runs.folder import CHECKPOINT_DIRECTORY, EvaluationRecord
from finetune.training.loop import TrainingLoop


@dataclass
class CheckpointManager:
    """Keeps the last two checkpoints of `loop`, so that one remains if the newer is corrupt.

    Every process must call its methods together.
    """

    run_directory: Path
    loop: TrainingLoop
    distributed: DistributedContext
    latest_path: Path | None = None  # the newest checkpoint that is known to be valid

    def save(self, evaluations: list[EvaluationRecord]) -> Path:
        """Write the loop's state and `evaluations` to a temporary directory, and rename it once it is on disk.

        Returns:
            The checkpoint's directory.

        Raises:
            UserError: If a write fails. The previous checkpoint is kept.
        """
        path = get_checkpoint_path(self.run_directory, self.loop.global_step)
        self.distributed.run_on_main(self._remove_old_checkpoints)
        try:
            checksums = self.distributed.run_on_all(partial(self._write_shard, path))
            state = self._build_state(evaluations, [checksum for checksum in checksums if checksum is not None])
            self.distributed.run_on_main(partial(self._commit_checkpoint, path, state))
        except UserError:
            shutil.rmtree(self._temporary_directory, ignore_errors=True)
            raise
        self.latest_path = path
        return path

    def restore(self) -> list[EvaluationRecord]:
        """Load the newest valid checkpoint into the loop. The world size may differ from the one that saved it.

        Returns:
            The evaluations up to the checkpoint's step. Empty if no checkpoint is valid; the loop is then unchanged.

        Raises:
            UserError: If the checkpoint lacks a tensor of the loop's state.
        """
        checkpoint = self.distributed.run_on_main(self._find_latest_valid_checkpoint)
        if checkpoint is None:
            log_info("There is no valid checkpoint, so training starts from the first step.")
            return []
        self.latest_path, state = checkpoint
        loop = self.loop
        self.distributed.run_on_all(partial(load_checkpoint_tensors, self.latest_path, state, loop.state_dict()))
        loop.global_step = state.step
        loop.token_budget = min(loop.token_budget, state.lowered_budget or loop.token_budget)
        loop.loss_scale = min(loop.loss_scale, state.loss_scale or loop.loss_scale)
        log_info(f"Resuming after step {state.step}.")
        return state.evaluations

    @property
    def _temporary_directory(self) -> Path:
        return self.run_directory / f"{TEMPORARY_PREFIX}checkpoint"

    def _remove_old_checkpoints(self) -> None:
        with wrap_write_errors(self.run_directory / CHECKPOINT_DIRECTORY):
            remove_checkpoints(self.run_directory, excluded_path=self.latest_path)

    def _write_shard(self, path: Path) -> int | None:
        """Return the checksum of this process's shard, or None if its tensors only replicate the main process's."""
        if not (self.distributed.is_main_process or self.distributed.is_sharded):
            return None
        with wrap_write_errors(path):
            self._temporary_directory.mkdir(exist_ok=True)
            shard_path = get_shard_path(self._temporary_directory, self.distributed.rank)
            file_mode = get_default_file_mode(shard_path)
            local_tensors = {name: get_local_shard(tensor)[0] for name, tensor in self.loop.state_dict().items()}
            save_file(local_tensors, shard_path)
            fsync_path(shard_path)
            shard_path.chmod(file_mode)
            return compute_checksum(shard_path)

    def _build_state(self, evaluations: list[EvaluationRecord], checksums: list[int]) -> CheckpointState:
        loop = self.loop
        lowered_budget = loop.token_budget if loop.token_budget < loop.initial_token_budget else None
        state = CheckpointState(
            step=loop.global_step, lowered_budget=lowered_budget, evaluations=evaluations, checksums=checksums
        )
        if loop.loss_scale < loop.max_loss_scale:
            state.loss_scale = loop.loss_scale
        return state

    def _commit_checkpoint(self, path: Path, state: CheckpointState) -> None:
        temporary_directory = self._temporary_directory
        with wrap_write_errors(path):
            (temporary_directory / STATE_FILE).write_text(state.serialize_with_checksum(), encoding="utf-8")
            fsync_path(temporary_directory / STATE_FILE)
            fsync_path(temporary_directory)
            path.parent.mkdir(exist_ok=True)
            if path.exists():  # left by a corrupt checkpoint of this step, because it contains the user's files
                for file in list(temporary_directory.iterdir()):
                    file.replace(path / file.name)
                temporary_directory.rmdir()
                fsync_path(path)
            else:
                temporary_directory.rename(path)
            fsync_path(path.parent)
            fsync_path(self.run_directory)

    def _find_latest_valid_checkpoint(self) -> tuple[Path, CheckpointState] | None:
        for path in list_checkpoints(self.run_directory):
            if state := read_verified_state(path):
                return path, state
            log_info(f"Skipping the corrupt checkpoint {path}.")
        return None
