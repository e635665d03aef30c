"""Reads single tensors from a `torch.save` file, which `torch.load` can only load or memory-map as a whole.

The file is a ZIP archive: `data.pkl` describes the tensors, and `data/KEY` contains each storage, uncompressed.
"""

import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.errors import UserError

_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the file name and of the extra field
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class TensorRecord(NamedTuple):
    """The location and layout of a stored tensor, which may be a strided view of a much larger storage."""

    dtype: torch.dtype
    zip_entry: zipfile.ZipInfo
    storage_offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _RecordUnpickler(pickle.Unpickler):
    """Unpickles each tensor as a `TensorRecord`. It imports nothing, so the file cannot execute code."""

    zip_entries: dict[str, zipfile.ZipInfo]  # by path below the archive's root directory

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, *layout: TensorRecord(*storage, *layout[:3])  # offset, shape and stride
            case "torch._utils", "_rebuild_parameter":
                return lambda record, *_: record
            case "torch", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"unsupported global {module}.{name}")

    def persistent_load(self, persistent_id: Any) -> tuple[torch.dtype, zipfile.ZipInfo]:
        _, dtype, storage_key, *_ = persistent_id
        return dtype, self.zip_entries[f"data/{storage_key}"]


def read_tensor_records(path: Path) -> dict[str, TensorRecord]:
    """List the tensors of a `torch.save` file without reading their data.

    Args:
        path: A file that contains a state dict.

    Returns:
        Tensor name → record.

    Raises:
        UserError: If the file has the legacy format or compressed storages.
        pickle.UnpicklingError: If it contains anything but a state dict of tensors.
    """
    if path.is_file() and not zipfile.is_zipfile(path):
        raise UserError(
            f"{path} is corrupt, or in torch's format from before 1.6, which cannot be read safely. If you trust it, "
            "convert it: torch.save(torch.load(PATH, weights_only=False), PATH)"
        )
    with zipfile.ZipFile(path) as archive:
        zip_entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        try:
            with archive.open(zip_entries["data.pkl"]) as file:
                unpickler = _RecordUnpickler(file)
                unpickler.zip_entries = zip_entries
                records = {name: value for name, value in unpickler.load().items() if isinstance(value, TensorRecord)}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise pickle.UnpicklingError(f"not a state dict: {error!r}") from error
    if any(record.zip_entry.compress_type != zipfile.ZIP_STORED for record in records.values()):
        raise UserError(f"{path} was compressed after torch saved it. Convert it: torch.save(torch.load(PATH), PATH)")
    return records


def read_pickled_tensor(path: Path, record: TensorRecord) -> Tensor:
    """Read only the bytes that one tensor spans.

    Args:
        path: The `torch.save` file.
        record: One of the values of `read_tensor_records(path)`.

    Returns:
        The tensor, on the CPU.

    Raises:
        EOFError: If the tensor extends past the end of its storage.
    """
    tensor = torch.empty_strided(record.shape, record.stride, dtype=record.dtype, device="cpu")
    buffer = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    byte_offset = record.storage_offset * tensor.element_size()
    with path.open("rb") as file:
        file.seek(record.zip_entry.header_offset)
        name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
        file.seek(name_length + extra_length + byte_offset, os.SEEK_CUR)
        is_within_storage = 0 <= byte_offset <= record.zip_entry.file_size - len(buffer)
        if not is_within_storage or file.readinto(buffer.numpy().data) != len(buffer):
            raise EOFError(f"a tensor extends past the end of {record.zip_entry.filename}")
    return tensor
