"""Reads stored tensors one at a time, so that loading needs no second copy of the weights.

No file is memory-mapped. Linux rejects a private mapping larger than RAM plus swap, and torch's shared mapping needs
write permission.
"""

import json
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.errors import UserError
from finetune.hub import ModelFiles
from finetune.model.pickle_reader import TensorRecord, read_pickled_tensor, read_tensor_records
from finetune.model.sharding import copy_local_shard

WEIGHTS_FILENAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
SHARD_INDEX_SUFFIX = ".index.json"


class CheckpointReader:
    """The tensors of one or more safetensors or `torch.save` files, by name.

    Args:
        paths: The files. Only their headers are read here.

    Raises:
        UserError: If a file is missing, unreadable or corrupt.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.weight_map: dict[str, Path] = {}
        self._pickled_records: dict[str, TensorRecord] = {}
        for path in paths:
            with _translate_read_errors(path):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt", backend="pread") as file:
                        tensor_names = file.keys()
                else:
                    records = read_tensor_records(path)
                    self._pickled_records |= records
                    tensor_names = list(records)
            self.weight_map |= dict.fromkeys(tensor_names, path)

    @classmethod
    def from_model_files(cls, files: ModelFiles, is_needed: Callable[[str], bool] = lambda name: True) -> Self:
        """Open the weights file or the shards of `files`, downloading them if necessary.

        Args:
            files: The model's files.
            is_needed: A predicate on tensor names. A shard without a needed tensor is skipped.

        Raises:
            UserError: If the model has no weights, or a file is corrupt.
        """
        filenames = [filename + suffix for filename in WEIGHTS_FILENAMES for suffix in ("", SHARD_INDEX_SUFFIX)]
        path = files.fetch_first_file(*filenames)
        if path is None:
            raise UserError(f"model: '{files.name}' has neither model.safetensors nor pytorch_model.bin.")
        if path.name in WEIGHTS_FILENAMES:
            return cls([path])
        try:
            weight_map = json.loads(path.read_bytes())["weight_map"]
            shard_names = sorted({shard_name for name, shard_name in weight_map.items() if is_needed(name)})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is corrupt: {error}") from error
        return cls(files.fetch_file(name) or files.directory / name for name in shard_names)

    def read_tensor(self, name: str) -> Tensor:
        """Return the tensor `name` on the CPU, in its stored dtype. Raise `UserError` if it is missing or corrupt."""
        if name not in self.weight_map:
            raise UserError(f"The checkpoint is incomplete: it has no tensor '{name}'.")
        path = self.weight_map[name]
        with _translate_read_errors(path):
            if name in self._pickled_records:
                return read_pickled_tensor(path, self._pickled_records[name])
            with safe_open(path, "pt", backend="pread") as file:
                return file.get_tensor(name)

    def copy_tensor(self, name: str, destination: Tensor, stored_shape: Sequence[int] | None = None) -> None:
        """Copy a stored tensor into `destination`.

        Args:
            name: The stored tensor's name.
            destination: The tensor to overwrite. If it is sharded, it receives this rank's rows.
            stored_shape: The expected shape, if `destination` is a view that splits a dimension.

        Raises:
            UserError: If the tensor is missing, corrupt or of another shape.
        """
        tensor = self.read_tensor(name)
        actual_shape, expected_shape = list(tensor.shape), list(stored_shape or destination.shape)
        if actual_shape != expected_shape:
            raise UserError(f"{self.weight_map[name]}: '{name}' has shape {actual_shape}, expected {expected_shape}.")
        copy_local_shard(destination, tensor.reshape(destination.shape))

    def load_tensors(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Call `copy_tensor` for each (name, destination) of `named_tensors`."""
        for name, destination in named_tensors:
            self.copy_tensor(name, destination)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is corrupt, or contains non-tensor objects that could run code: {error}") from error
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    except (OSError, EOFError, RuntimeError, SafetensorError, struct.error, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is missing or corrupt: {error}") from error
