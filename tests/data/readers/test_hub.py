"""Hub sources, read by the real `datasets` library from local directories in the Hub's layout."""

import os
import socket
import subprocess
import sys

import datasets
import pytest
import yaml

import finetune
from finetune.jobs.finetuning import prepare_finetuning_job


@pytest.fixture(autouse=True)
def isolate_datasets_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def write_hub_repository(directory, config, dataset):
    """Write `dataset` as both splits of a local repository, and return the overrides that select it."""
    files = [{"split": split, "path": f"{config}/{split}-*"} for split in ("train", "validation")]
    for entry in files:
        dataset.to_parquet(directory / entry["path"].replace("*", "00000-of-00001.parquet"))
    dataset_card = yaml.safe_dump({"configs": [{"config_name": config, "data_files": files}]})
    (directory / "README.md").write_text(f"---\n{dataset_card}---\n")
    return [f"data.train.hub={directory}", f"data.validation.hub={directory}"]


@pytest.mark.parametrize(
    "name, classes, labels, counts",
    [
        ("rte", ["entailment", "not_entailment"], [0, 1, 1, -1], {"entailment": 1, "not_entailment": 2}),
        ("mrpc", ["not_equivalent", "equivalent"], [0, 1, 1, -1], {"not_equivalent": 1, "equivalent": 2}),
        ("sst2", ["negative", "positive"], [0, 1, 1, -1], {"negative": 1, "positive": 2}),
        ("stsb", None, [0.0, 2.5, 5.0, None], {}),
    ],
)
def test_builtin_recipes_read_hub_layout(model_directory, tmp_path, name, classes, labels, counts):
    texts = {column: list("abcd") for column in (["sentence"] if name == "sst2" else ["sentence1", "sentence2"])}
    dataset = datasets.Dataset.from_dict({**texts, "label": labels})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=classes)) if classes else dataset
    overrides = [*write_hub_repository(tmp_path / "glue", name, dataset), f"model={model_directory('gpt2')}"]
    train = finetune.inspect(name, overrides)["splits"]["train"]
    assert (train["examples"], train["unlabelled"], train["labels"]) == (3, 1, counts)


@pytest.mark.parametrize("name", ["rte", "mrpc", "sst2"])
def test_hub_and_original_files_give_same_examples(public_data, model_directory, tmp_path, name):
    dataset = datasets.load_from_disk(public_data / "hub_layout" / f"{name}_validation")
    model = f"model={model_directory('gpt2')}"
    hub_overrides = write_hub_repository(tmp_path / "glue", name, dataset)
    hub_split = prepare_finetuning_job(name, [model, *hub_overrides]).splits["validation"]
    original_split = prepare_finetuning_job(name, [model], public_data / name).splits["validation"]
    assert (hub_split.examples, hub_split.targets) == (original_split.examples, original_split.targets)


def test_unreachable_hub_error_suggests_data_dir(model_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_socket.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "finetune", "train", "rte", f"model={model_directory('gpt2')}"]
        result = subprocess.run(command, env=os.environ | endpoint, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "cannot be reached" in result.stderr
    assert "--data-dir" in result.stderr
