import os
import resource
import signal

import pytest
import torch
import yaml
from torch.testing import assert_close

import finetune
from finetune import UserError
from finetune.backends.device import DeviceConfig
from finetune.errors import Interrupted
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.model.decoder import Block
from finetune.training import activation_store, frozen_cache
from finetune.training.activation_store import share_activation_store
from finetune.training.builder import build_training_loop
from finetune.training.evaluators import build_evaluator
from tests.support import tiny
from tests.support.gradients import build_microbatches, compute_gradients
from tests.support.interruption import call_before_step, read_run_outputs

SHORT_RUN_OVERRIDES = ["train.freeze=1", "train.epochs=2", "train.batch_size=32"]
WINDOW_OVERRIDES = ["data.truncation=windows", "data.max_length=7"]


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(frozen_cache, "GROUP_TOKEN_COUNT", 300)


@pytest.fixture
def first_block_token_counts(monkeypatch):
    """The token count of each call to the first block."""
    token_counts = []
    original_forward = Block.forward

    def record_forward(block, residual, update, *arguments):
        if residual is None:
            token_counts.append(len(update))
        return original_forward(block, residual, update, *arguments)

    monkeypatch.setattr(Block, "forward", record_forward)
    return token_counts


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The directory of a store whose memory budget holds one group of trees."""
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    available_bytes = DeviceConfig.from_options("cpu", "fp32").get_available_bytes()
    monkeypatch.setattr(activation_store, "MAX_MEMORY_FRACTION", 40_000 / available_bytes)
    return tmp_path / "cache"


def build_loop_and_fill_cache(recipe_path, *overrides):
    job = prepare_finetuning_job(recipe_path, ["train.head=plain", *overrides])
    loop = build_training_loop(job)
    loop.fill_frozen_cache()
    return job, loop


def compute_training_gradients(loop):
    loop.objective.model.train()
    return compute_gradients(loop.objective, range(3, 90, 7))


@pytest.mark.parametrize(
    "task, family, overrides",
    [
        ("multiple_choice", "gpt1", ["train.freeze=1"]),
        ("similarity", "gpt2", ["train.freeze=1", "train.checkpoint_activations=true"]),
        ("classification", "gpt_neo", ["train.freeze=1", *WINDOW_OVERRIDES]),
        ("entailment", "gptj", ["train.freeze=1", "lora={rank: 2, base_bits: 8}"]),
        ("classification", "pythia", ["train.freeze=all", *WINDOW_OVERRIDES]),
        ("multiple_choice", "llama", ["train.freeze=all"]),
        ("entailment", "llama", ["train.freeze=1", "train.precision=bf16"]),
    ],
)
def test_cached_gradients_and_logits_equal_uncached(make_recipe, first_block_token_counts, task, family, overrides):
    recipe_path = make_recipe(task, family)
    overrides = [*overrides, "train.dropout=0.2", "train.frozen_dropout=false"]
    job, uncached_loop = build_loop_and_fill_cache(recipe_path, *overrides, "train.cache_frozen=false")
    _, cached_loop = build_loop_and_fill_cache(recipe_path, *overrides)
    evaluator = build_evaluator(job)
    expected_gradients = compute_training_gradients(uncached_loop)
    expected_predictions = evaluator.validate(uncached_loop).predictions
    evaluator.validate(cached_loop)

    first_block_token_counts.clear()
    tolerance = 2e-2 if "train.precision=bf16" in overrides else 2e-5
    assert_close(compute_training_gradients(cached_loop), expected_gradients, atol=tolerance, rtol=tolerance)
    assert_close(evaluator.validate(cached_loop).predictions, expected_predictions, atol=0, rtol=0)
    assert first_block_token_counts == []


@pytest.mark.parametrize(
    "overrides, has_dropout",
    [([], False), (["train.frozen_dropout=true"], True), (["train.dropout=0.1"], True), (["train.dropout=0"], False)],
)
def test_frozen_layers_apply_dropout_only_on_request(make_recipe, overrides, has_dropout):
    _, loop = build_loop_and_fill_cache(make_recipe(), "train.freeze=1", "train.max_steps=1", *overrides)
    decoder = loop.objective.model.decoder.train()
    outputs = []
    decoder.blocks[0].register_forward_hook(lambda module, inputs, output: outputs.append(output[1]))
    batch = build_microbatches(loop.objective, [0], 100)[0].batch
    are_final_states_equal = torch.equal(decoder(batch), decoder(batch))
    assert are_final_states_equal == (overrides == ["train.dropout=0"])
    assert torch.equal(*outputs) != has_dropout
    assert (loop.objective.frozen_cache is None) == has_dropout


def test_seeds_share_the_cache_and_equal_single_runs(make_recipe, tmp_path, first_block_token_counts):
    recipe_path = make_recipe()
    run = finetune.train(recipe_path, [*SHORT_RUN_OVERRIDES, "train.seed=1"], out=tmp_path / "single", quiet=True)
    single_run_calls = list(first_block_token_counts)
    first_block_token_counts.clear()
    finetune.train_seeds(recipe_path, 2, SHORT_RUN_OVERRIDES, out=tmp_path / "seeds", quiet=True)
    head_initialization_call = single_run_calls[0]
    assert first_block_token_counts == [*single_run_calls, head_initialization_call]
    assert read_run_outputs(tmp_path / "seeds" / "seed-1") == read_run_outputs(run.folder)


def test_shared_store_never_returns_another_models_states(make_recipe, tmp_path):
    recipe_path, other_model = make_recipe(), tiny.save_model("gpt2", tmp_path / "other", noise=0.2)
    changes = ["train.seed=0", f"model={other_model}", "architecture.activation=relu", "data.max_length=6"]
    changes += ["train.freeze=all", "train.precision=bf16"]

    def compute_all_gradients():
        return [
            compute_training_gradients(build_loop_and_fill_cache(recipe_path, "train.freeze=1", change)[1])
            for change in changes
        ]

    with share_activation_store():
        actual = compute_all_gradients()
    assert_close(actual, compute_all_gradients(), atol=0, rtol=0)


def test_disk_cache_equals_memory_cache_and_has_no_file_name(make_recipe, request, first_block_token_counts):
    expected = compute_training_gradients(build_loop_and_fill_cache(make_recipe(), "train.freeze=1")[1])
    cache_directory = request.getfixturevalue("cache_directory")
    _, loop = build_loop_and_fill_cache(make_recipe(), "train.freeze=1")
    store = loop.objective.frozen_cache.store
    assert store.size_bytes > store.max_memory_bytes
    assert list(cache_directory.iterdir()) == []
    first_block_token_counts.clear()
    assert_close(compute_training_gradients(loop), expected, atol=0, rtol=0)
    assert first_block_token_counts == []


@pytest.mark.parametrize("failure", ["no_space", "write_error"])
def test_layers_are_recomputed_if_the_disk_is_full(make_recipe, cache_directory, monkeypatch, caplog, failure):
    _, uncached_loop = build_loop_and_fill_cache(make_recipe(), "train.freeze=1", "train.cache_frozen=false")
    loop = build_training_loop(prepare_finetuning_job(make_recipe(), ["train.head=plain", "train.freeze=1"]))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if failure == "no_space":
        monkeypatch.setattr(activation_store, "MAX_DISK_FRACTION", 0)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        loop.fill_frozen_cache()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("Cannot cache activations" in caplog.text) == (failure == "write_error")
    assert_close(compute_training_gradients(loop), compute_training_gradients(uncached_loop), atol=0, rtol=0)


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_resume_is_bit_identical_and_keeps_the_stored_dropout_rule(make_recipe, tmp_path, is_earlier_release):
    def train_run(name, *overrides, resume=False):
        overrides = [*SHORT_RUN_OVERRIDES, "train.lm_fraction=0.3", *overrides]
        return finetune.train(make_recipe(), overrides, out=tmp_path / name, quiet=True, resume=resume).folder

    initial_overrides = ["train.frozen_dropout=true"] if is_earlier_release else []
    with call_before_step(4, lambda: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(Interrupted):
        train_run("run", *initial_overrides)
    if is_earlier_release:
        recipe_path = tmp_path / "run" / "recipe.yaml"
        stored_recipe = yaml.safe_load(recipe_path.read_text())
        del stored_recipe["train"]["frozen_dropout"], stored_recipe["train"]["cache_frozen"]
        recipe_path.write_text(yaml.safe_dump(stored_recipe))
    with pytest.raises(UserError, match="frozen_dropout was"):
        train_run("run", f"train.frozen_dropout={not is_earlier_release}", resume=True)
    assert read_run_outputs(train_run("run", resume=True)) == read_run_outputs(
        train_run("uninterrupted", *initial_overrides)
    )
