import json
import struct
import sys
import zipfile

import psutil
import pytest
import torch

from finetune import UserError
from finetune.model.checkpoint import CheckpointReader

EXPECTED_TENSOR = torch.tensor([1.5, -2.0])


def write_sparse_safetensors(path, byte_count):
    header = {
        "large": {"dtype": "U8", "shape": [byte_count], "data_offsets": [0, byte_count]},
        "small": {"dtype": "F32", "shape": [2], "data_offsets": [byte_count, byte_count + 8]},
    }
    header_bytes = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header_bytes)) + header_bytes)
        file.seek(byte_count, 1)
        file.write(EXPECTED_TENSOR.numpy().tobytes())


def write_sparse_pickle(path, byte_count):
    with torch._subclasses.FakeTensorMode():
        tensors = {"large": torch.empty(byte_count, dtype=torch.uint8), "small": torch.empty(2)}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(tensors, path)
    with zipfile.ZipFile(path) as archive:
        header_offset = archive.getinfo(f"{path.stem}/data/1").header_offset
    with path.open("r+b") as file:
        file.seek(header_offset + 26)  # the lengths of the name and the extra field, in a ZIP local header
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        file.write(EXPECTED_TENSOR.numpy().tobytes())


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
@pytest.mark.parametrize(
    "filename, write_file", [("model.safetensors", write_sparse_safetensors), ("model.bin", write_sparse_pickle)]
)
def test_read_only_file_larger_than_memory_opens(tmp_path, filename, write_file):
    path = tmp_path / filename
    write_file(path, max(24 * 10**9, 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)))
    path.chmod(0o444)
    try:
        assert torch.equal(CheckpointReader([path]).read_tensor("small"), EXPECTED_TENSOR)
    finally:
        path.unlink()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.bool])
def test_pickled_views_equal_saved_tensors(tmp_path, dtype):
    matrix = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).relu().to(dtype)
    tensors = {
        "matrix": matrix,
        "tied": matrix,
        "transposed": matrix.t(),
        "strided": matrix[2:, 1::3],
        "expanded": matrix[3].expand(4, 8),
        "scalar": matrix[5, 7],
        "empty": matrix[:0],
    }
    torch.save(tensors, tmp_path / "model.bin")
    checkpoint = CheckpointReader([tmp_path / "model.bin"])
    torch.testing.assert_close({name: checkpoint.read_tensor(name) for name in tensors}, tensors, atol=0, rtol=0)


def test_recompressed_pickle_is_rejected(tmp_path):
    torch.save({"weight": torch.ones(100)}, tmp_path / "model.bin")
    with (
        zipfile.ZipFile(tmp_path / "model.bin") as source,
        zipfile.ZipFile(tmp_path / "compressed.bin", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    with pytest.raises(UserError, match="compressed after"):
        CheckpointReader([tmp_path / "compressed.bin"])


@pytest.mark.parametrize("keep_vars", [False, True])
def test_pickled_state_dict_equals_torch_load(tmp_path, keep_vars):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    torch.save(model.state_dict(keep_vars=keep_vars), tmp_path / "model.bin")
    checkpoint = CheckpointReader([tmp_path / "model.bin"])
    actual = {name: checkpoint.read_tensor(name) for name in checkpoint.weight_map}
    torch.testing.assert_close(actual, dict(torch.load(tmp_path / "model.bin")), atol=0, rtol=0)


@pytest.mark.parametrize("content", [[torch.ones(2)], torch.nn.Linear(1, 1)], ids=["list", "module"])
def test_pickle_that_is_not_a_state_dict_is_rejected(tmp_path, content):
    torch.save(content, tmp_path / "model.bin")
    with pytest.raises(UserError, match="non-tensor objects"):
        CheckpointReader([tmp_path / "model.bin"])


def test_truncated_storage_is_rejected(tmp_path):
    torch.save({"weight": torch.ones(100)}, tmp_path / "model.bin")
    with zipfile.ZipFile(tmp_path / "model.bin") as source, zipfile.ZipFile(tmp_path / "truncated.bin", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name)[:-4] if name == "model/data/0" else source.read(name))
    with pytest.raises(UserError, match="past the end of model/data/0"):
        CheckpointReader([tmp_path / "truncated.bin"]).read_tensor("weight")
