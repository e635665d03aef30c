import pytest
import torch
from torch.testing import assert_close

from finetune import UserError
from finetune.backends.device import DeviceConfig
from finetune.backends.varlen import block_graphs
from finetune.backends.varlen.backend import CompiledVarlenBackend
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.jobs.pretraining import prepare_pretraining_job
from finetune.model.batch import PackedBatch
from finetune.training.builder import build_training_loop


def assert_steps_match(loop, reference_loop):
    for actual, expected in zip(loop, reference_loop, strict=True):
        results = [(metrics.task_loss, metrics.lm_loss, metrics.grad_norm) for metrics in (actual, expected)]
        assert_close(*results, rtol=1e-3, atol=0)
        assert_close(
            *(
                [parameter.grad for parameter in training_loop.parameters.values()]
                for training_loop in (loop, reference_loop)
            ),
            atol=1e-3,
            rtol=1e-3,
        )


def run_decoder(loop, example_count, training=True):
    decoder = loop.objective.model.decoder.train(training)
    return decoder(PackedBatch.from_examples(loop.objective.examples[:example_count]))


def get_graph_runner(loop):
    return loop.objective.model.decoder.backend.graph_runner


@pytest.mark.parametrize(
    "task, family, overrides",
    [
        ("classification", "gpt2", ["train.lm_weight=0", "train.token_budget=40"]),
        ("multiple_choice", "gpt1", ["architecture.attention=[dense, 'band+strided:3']"]),
        ("similarity", "gptj", ["lora.rank=2"]),
        ("entailment", "llama", ["train.freeze=1"]),
        ("classification", "gemma3", []),
        ("classification", "gpt2", ["train.freeze=all"]),
    ],
)
def test_replayed_steps_match_eager_steps(make_recipe, task, family, overrides):
    recipe_path, settings = (
        make_recipe(task, family),
        ["train.dropout=0", "train.max_steps=4", "train.batch_size=6", *overrides],
    )
    loop, eager_loop = (
        build_training_loop(prepare_finetuning_job(recipe_path, [*settings, f"train.compile={mode}"]))
        for mode in ("auto", "false")
    )
    assert_steps_match(loop, eager_loop)
    assert get_graph_runner(loop).graphs


def test_graphs_are_reused_limited_and_released_when_gradients_move(make_recipe, monkeypatch):
    monkeypatch.setattr(block_graphs, "MAX_GRAPH_COUNT", 3)
    loop = build_training_loop(prepare_finetuning_job(make_recipe()))

    def run_and_count_graphs(example_count):
        run_decoder(loop, example_count)
        return len(get_graph_runner(loop).graphs)

    assert [run_and_count_graphs(count) for count in (1, 1, 2, 3, 4, 5)] == [1, 1, 2, 3, 3, 3]
    weight = loop.parameters["decoder.blocks.0.mlp.up.weight"]
    weight.grad = weight.grad.clone()
    assert run_and_count_graphs(5) == 1


def test_dropout_masks_are_the_same_beyond_the_graph_limit(make_recipe):
    loop, results = build_training_loop(prepare_finetuning_job(make_recipe(), ["train.dropout=0.2"])), []
    run_decoder(loop, 1)
    for graph_count in (block_graphs.MAX_GRAPH_COUNT, 0):
        get_graph_runner(loop).graphs = dict.fromkeys(range(graph_count))
        torch.manual_seed(0)
        results.append(run_decoder(loop, 5))
    assert get_graph_runner(loop).forward_count == 2
    assert_close(*results)


def test_evaluation_and_large_microbatches_are_not_captured(make_recipe):
    loop = build_training_loop(prepare_finetuning_job(make_recipe()))
    get_graph_runner(loop).max_tokens = 64
    run_decoder(loop, 2, training=False)
    run_decoder(loop, 60)
    assert not get_graph_runner(loop).graphs


def test_backward_raises_after_a_later_forward_pass(make_recipe):
    loop = build_training_loop(prepare_finetuning_job(make_recipe()))
    first_output, _ = run_decoder(loop, 2), run_decoder(loop, 2)
    with pytest.raises(RuntimeError, match="overwritten"):
        first_output.sum().backward()


@pytest.mark.parametrize(
    "family, overrides",
    [
        ("gptj", ["lora.rank=2", "architecture.attention=[dense, 'band+strided:3']"]),
        ("llama", ["train.checkpoint_activations=true"]),
        ("gemma3", []),
        ("text", []),
    ],
)
def test_compiled_steps_match_eager_steps_without_recompiling(make_recipe, make_pretraining_recipe, family, overrides):
    settings = ["train.dropout=0", "train.max_steps=3", "train.compile=false", *overrides]
    job = (
        prepare_pretraining_job(make_pretraining_recipe(), settings)
        if family == "text"
        else prepare_finetuning_job(make_recipe("entailment", family), settings)
    )
    loop, compilation_steps = build_training_loop(job), []
    decoder = loop.objective.model.decoder

    def compile_graph(graph, inputs):
        compilation_steps.append(loop.global_step)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    decoder.backend = CompiledVarlenBackend(torch.float32, lambda: decoder.training, compile_graph)
    run_decoder(loop, 2, training=False)
    assert not compilation_steps
    assert_steps_match(loop, build_training_loop(job))
    assert set(compilation_steps) == {0}


@pytest.mark.parametrize(
    "setting, step_count, expected",
    [("auto", 100, False), ("auto", 10**10, True), (True, 1, True), (False, 10**10, False)],
)
def test_training_is_compiled_if_long_or_requested(make_recipe, monkeypatch, setting, step_count, expected):
    monkeypatch.setattr(DeviceConfig, "can_compile", True)
    loop = build_training_loop(
        prepare_finetuning_job(make_recipe(), [f"train.max_steps={step_count}", f"train.compile={setting}"])
    )
    assert isinstance(loop.objective.model.decoder.backend, CompiledVarlenBackend) == expected


def test_compile_true_names_the_unmet_requirement(make_recipe):
    with pytest.raises(UserError, match="requires Triton"):
        build_training_loop(prepare_finetuning_job(make_recipe(), ["train.compile=true"]))
