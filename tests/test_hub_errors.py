"""Failed model and dataset downloads, against a mock Hub."""

import errno

import datasets
import pytest

from finetune import UserError
from finetune.data.readers import hub as hub_reader
from finetune.hub import ModelFiles
from finetune.recipe import HubSplit
from tests.support.mock_hub import DROP_CONNECTION, STALL, Response, serve_mock_hub

SOURCE = HubSplit(hub="Owner/MyData", config="default", split="train")
CONFIG_RESPONSE = Response(200, {"X-Repo-Commit": "a" * 40, "ETag": '"abc"'}, b'{"model_type": "gpt2"}')
PERMANENT_FAILURES = {
    "is gated": Response(403, {"X-Error-Code": "GatedRepo"}),
    "rejected the access token": Response(401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "no such revision": Response(404, {"X-Error-Code": "RevisionNotFound"}),
    "no such repository": Response(401, {"X-Error-Code": "RepoNotFound"}),
    "denied access": Response(403, {"X-Error-Message": "Missing scope"}),
}
TRANSIENT_FAILURES = {"rate limit": Response(429), "HTTP 503": Response(503), "cannot be reached": DROP_CONNECTION}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_mock_hub(monkeypatch, tmp_path / "hub") as server:
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.endpoint)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield server


@pytest.fixture
def load_calls(monkeypatch):
    """Replace `datasets.load_dataset` with one that succeeds, and return the list of names that it was called with."""
    names = []

    def load_dataset(name, *arguments, **options):
        names.append(name)
        return datasets.Dataset.from_dict({"text": ["a"]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return names


def test_model_download_pins_commit(hub):
    hub.response = CONFIG_RESPONSE
    files = ModelFiles.resolve("owner/model")
    assert (files.revision, files.config) == ("a" * 40, {"model_type": "gpt2"})


@pytest.mark.parametrize("message, response", (PERMANENT_FAILURES | TRANSIENT_FAILURES).items())
def test_model_download_error_names_cause(hub, message, response):
    hub.response = response
    with pytest.raises(UserError, match=message) as exception_info:
        ModelFiles.resolve("owner/model", "v2")
    assert ("your connection" in str(exception_info.value)) == (response == DROP_CONNECTION)


@pytest.mark.parametrize("error_number, message", [(errno.ENOSPC, "disk .* is full"), (errno.EACCES, "writable")])
def test_model_download_reports_cache_write_error(hub, monkeypatch, error_number, message):
    def fail_write(*arguments, **options):
        raise OSError(error_number, "write failed")

    hub.response = CONFIG_RESPONSE
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail_write)
    with pytest.raises(UserError, match=message):
        ModelFiles.resolve("owner/model")


def test_model_download_reports_offline_mode(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        ModelFiles.resolve("owner/model")


@pytest.mark.parametrize("message, response", PERMANENT_FAILURES.items())
def test_dataset_precheck_names_permanent_failure(hub, load_calls, message, response):
    hub.response = response
    with pytest.raises(UserError, match=message):
        hub_reader.read_hub(SOURCE)
    assert not load_calls


@pytest.mark.parametrize("response", [*TRANSIENT_FAILURES.values(), STALL])
def test_dataset_precheck_defers_transient_failure_to_datasets(hub, load_calls, monkeypatch, response):
    monkeypatch.setattr(hub_reader, "HUB_TIMEOUT_SECONDS", 0.3)
    hub.response = response
    hub_reader.read_hub(SOURCE)
    assert load_calls == [SOURCE.hub]


def test_dataset_connection_drop_raises_user_error(hub):
    hub.response = DROP_CONNECTION
    with pytest.raises(UserError, match="cannot be reached"):
        hub_reader.read_hub(SOURCE)


def test_cached_dataset_with_uppercase_id_skips_precheck(hub, load_calls, tmp_path):
    (tmp_path / "datasets" / "Owner___my_data" / "default" / "0.0.0" / "abc").mkdir(parents=True)
    datasets.load.CachedDatasetModuleFactory(SOURCE.hub).get_module()  # raises unless datasets uses this path
    hub.response = PERMANENT_FAILURES["no such repository"]
    hub_reader.read_hub(SOURCE)
    assert (load_calls, hub.paths) == ([SOURCE.hub], [])
