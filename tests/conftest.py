import os
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import finetune
from finetune.cli import commands, main
from finetune.metrics import intervals
from tests.support import tiny, triton_device

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
intervals.RESAMPLE_COUNT = 50  # the tests of confidence intervals restore it
torch.set_num_threads(1)  # tiny models run faster on one thread


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not triton_device.HAS_GPU:
        pytest.skip("requires a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """Return a function from a family name to the directory of a tiny random transformers model."""
    return cache(lambda family: tiny.save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def make_recipe(model_directory, tmp_path):
    """Return a function that writes a tiny model's fine-tuning recipe and data to `tmp_path`."""
    return lambda task="classification", family="gpt2": tiny.write_recipe(task, model_directory(family), tmp_path)


@pytest.fixture
def make_pretraining_recipe(model_directory, tmp_path):
    """Return a function that writes a tiny model's pre-training recipe and corpus to `tmp_path`."""
    return lambda family="gpt2": tiny.write_pretraining_recipe(model_directory(family), tmp_path)


@pytest.fixture(scope="session")
def trained_run(model_directory, tmp_path_factory):
    """Return a function from a task to a finished run. Tests share it, so copy its directory before changing it."""

    @cache
    def train_run(task="classification", family="gpt2"):
        directory = tmp_path_factory.mktemp(task)
        recipe_path = tiny.write_recipe(task, model_directory(family), directory)
        return finetune.train(recipe_path, out=directory / "run", quiet=True)

    return train_run


@pytest.fixture(scope="session")
def public_data():
    directory = Path(os.environ.get("FINETUNE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("set FINETUNE_DATA to a directory of the public datasets")
    return directory


@pytest.fixture
def local_metric(tmp_path):
    """The path of a metric for the `evaluate` library, which needs no Hub."""
    path = tmp_path / "distance" / "distance.py"
    path.parent.mkdir()
    path.write_text(
        """import datasets
import evaluate

class Distance(evaluate.Metric):
    def _info(self):
        features = datasets.Features({name: datasets.Value("int32") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references, times=1):
        return {"distance": times * sum(abs(a - b) for a, b in zip(predictions, references)), "accuracy": 0.5}
"""
    )
    return str(path)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs the CLI in this process, asserts its `exit_code` and returns its output."""
    monkeypatch.setattr(commands, "keep_freed_memory", lambda: None)

    def run_command(*arguments, exit_code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["finetune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert exit_info.value.code == exit_code
        return capsys.readouterr()

    return run_command
