import json
import threading

import pytest

import finetune
from finetune import UserError
from finetune.inference.run_weights import read_best_metadata
from finetune.runs.folder import read_manifest
from finetune.training import best_weights, evaluators, run_writer
from finetune.training.best_weights import WeightsSnapshot
from tests.support.interruption import call_before_step, read_run_outputs

TIMEOUT_SECONDS = 60


@pytest.fixture
def train_run(make_recipe, tmp_path):
    """A function that trains for 4 steps, and returns the run directory."""
    recipe_path = make_recipe()

    def train_run(*overrides, out="run"):
        return finetune.train(recipe_path, ["train.max_steps=4", *overrides], out=tmp_path / out, quiet=True).folder

    return train_run


def block_until_released(monkeypatch, module_or_class, function_name):
    """Make a function block until the returned event is set."""
    release_event, original_function = threading.Event(), getattr(module_or_class, function_name)

    def call_after_release(*arguments):
        assert release_event.wait(TIMEOUT_SECONDS)
        return original_function(*arguments)

    monkeypatch.setattr(module_or_class, function_name, call_after_release)
    return release_event


def train_synchronously(train_run, *overrides):
    """Train as on a host without the memory for a snapshot, where every weights write blocks."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(best_weights, "get_free_host_bytes", lambda: 0)
        return train_run(*overrides, out="synchronous")


def test_training_continues_during_a_write_and_no_file_refers_to_its_weights(train_run, tmp_path, monkeypatch):
    expected_outputs = read_run_outputs(train_synchronously(train_run, "train.eval_every=2"))
    release_event, run_directory = block_until_released(monkeypatch, WeightsSnapshot, "write"), tmp_path / "run"

    def check_files_and_release():
        manifest = read_manifest(run_directory)
        assert (manifest.best_step, manifest.evaluations) == (None, [])
        assert not (run_directory / "metrics.json").exists()
        release_event.set()

    with call_before_step(4, check_files_and_release):
        assert read_run_outputs(train_run("train.eval_every=2")) == expected_outputs


def test_snapshot_is_not_changed_by_later_steps(train_run, tmp_path, monkeypatch):
    def stop_training():
        release_event.set()
        raise ZeroDivisionError

    release_event = threading.Event()
    with call_before_step(3, stop_training), pytest.raises(ZeroDivisionError):
        train_synchronously(train_run, "train.eval_every=2")
    release_event = block_until_released(monkeypatch, WeightsSnapshot, "write")
    with call_before_step(4, stop_training), pytest.raises(ZeroDivisionError):
        train_run("train.eval_every=2")
    assert read_best_metadata(tmp_path / "run").step == 2
    assert read_run_outputs(tmp_path / "run")[1:] == read_run_outputs(tmp_path / "synchronous")[1:]


def test_final_evaluation_uses_the_snapshot_while_it_is_written(train_run, monkeypatch):
    expected_outputs = read_run_outputs(train_synchronously(train_run))
    release_event = block_until_released(monkeypatch, WeightsSnapshot, "write")
    original_evaluate_splits = evaluators.FinetuningEvaluator.evaluate_splits

    def evaluate_and_release(*arguments):
        results = original_evaluate_splits(*arguments)
        release_event.set()
        return results

    monkeypatch.setattr(evaluators.FinetuningEvaluator, "evaluate_splits", evaluate_and_release)
    assert read_run_outputs(train_run()) == expected_outputs


@pytest.mark.parametrize(
    "overrides", [[], ["train.eval_every=1"], ["train.eval_every=1", "train.save_every=1"]], ids=str
)
def test_failed_weights_write_is_raised_and_nothing_refers_to_the_weights(train_run, tmp_path, monkeypatch, overrides):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(best_weights, "save_file", raise_disk_full)
    with pytest.raises(UserError, match=r"Cannot write .*model\.safetensors: No space left"):
        train_run(*overrides)
    manifest = read_manifest(tmp_path / "run")
    assert (manifest.best_step, manifest.evaluations, manifest.trained) == (None, [], False)
    assert not (tmp_path / "run" / "metrics.json").exists()
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_first_step_does_not_wait_for_the_base_model_digest(train_run, monkeypatch):
    release_event = block_until_released(monkeypatch, run_writer, "compute_weights_digest")
    with call_before_step(2, release_event.set):
        manifest = json.loads((train_run("lora.rank=2") / "run.json").read_text())
    assert manifest["base_sha256"].startswith("full:")
    assert manifest["fingerprints"]["model"] == manifest["base_sha256"]
