import atexit

import pytest
import torch
import torch.distributed as dist

from finetune.backends.distributed import DistributedContext
from finetune.backends.process_environment import RENDEZVOUS_VARIABLE


@pytest.mark.parametrize("directory_name", ["my files", "café", "100%20;a&b", "a#b", "a?b"])
def test_ranks_share_a_file_store_at_any_path(tmp_path, monkeypatch, directory_name):
    store_path = tmp_path / directory_name / "store"
    store_path.parent.mkdir()
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", RENDEZVOUS_VARIABLE: str(store_path)}.items():
        monkeypatch.setenv(name, value)
    stores = []
    monkeypatch.setattr(dist, "init_process_group", lambda backend, store, rank, world_size: stores.append(store))
    monkeypatch.setattr(atexit, "register", lambda function: None)

    assert DistributedContext.initialize(torch.device("cpu"), sharded=False) == DistributedContext(1, 2)
    stores[0].set("key", "value")
    assert dist.FileStore(str(store_path), 2).get("key") == b"value"
