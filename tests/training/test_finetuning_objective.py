import copy
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn import functional as F
from torch.testing import assert_close

from finetune.inference.logits import compute_logits
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.model.weights import get_hf_tensor_views
from finetune.training.builder import build_training_loop
from tests.support import reference, tiny
from tests.support.gradients import compute_gradients


def build_objective(recipe_path, *overrides):
    job = prepare_finetuning_job(recipe_path, ["train.dropout=0", "train.head=plain", *overrides])
    loop = build_training_loop(job)
    torch.nn.init.normal_(loop.objective.model.head.weight, std=0.3)
    return job, loop.objective, job.splits["train"].examples[:9], job.splits["train"].targets[:9]


def compute_batch_gradients(objective, examples, token_budget=100):
    """Return the losses and gradients of `examples`, which are the first rows of the training split."""
    return compute_gradients(objective, range(len(examples)), token_budget)


def assert_matches_transformers(job, objective, examples, targets):
    decoder, head = objective.model.decoder, copy.deepcopy(objective.model.head)
    hf_model = reference.load_hf_model(job.model_spec.files.directory, decoder)
    expected_states, lm_loss = reference.compute_states_and_lm_loss(hf_model, examples)
    task_loss = reference.compute_task_loss(job.recipe.task, head, expected_states, examples, targets)
    (task_loss + objective.lm_weight * lm_loss).backward()

    packed_states = decoder(PackedBatch.from_examples(examples))
    assert_close(reference.unpack_states(packed_states, examples), expected_states)
    losses, actual_gradients = compute_batch_gradients(objective, examples)
    assert_close(losses, torch.stack([task_loss, lm_loss * bool(objective.lm_weight)]))
    assert_close(actual_gradients["head.weight"], head.weight.grad)
    family, hf_parameters = job.model_spec.family, dict(hf_model.named_parameters())
    for name, parameter in decoder.named_parameters():
        if (gradient := parameter.grad) is None:
            continue
        if name.startswith(("tokens.", "untied_output.")):
            control_name = f"decoder.{name}".replace(".weight", ".control").replace(".bias", ".control_bias")
            gradient = torch.cat([gradient, actual_gradients[control_name]])
        for hf_tensor in get_hf_tensor_views(family, decoder.config, name, gradient):
            candidates = (hf_tensor.name, family.weight_prefix + hf_tensor.name, "lm_head.weight")
            key = next(candidate for candidate in candidates if candidate in hf_parameters)
            assert_close(hf_tensor.view.reshape(hf_tensor.shape), hf_parameters.pop(key).grad, atol=2e-5, rtol=1e-4)
    assert all(parameter.grad is None or not parameter.grad.any() for parameter in hf_parameters.values())


@pytest.mark.parametrize("lm_weight", [0.5, 0])
@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("task", tiny.TASKS)
def test_states_losses_and_gradients_equal_transformers(make_recipe, task, family, lm_weight):
    assert_matches_transformers(*build_objective(make_recipe(task, family), f"train.lm_weight={lm_weight}"))


def test_parity_check_fails_when_choices_attend_to_each_other(make_recipe, monkeypatch):
    def build_unbranched_mask(self, queries, keys):
        return (self.example_ids[queries, None] == self.example_ids[keys]).tril(queries.start - keys.start)

    monkeypatch.setattr(PackedBatch, "build_attention_mask", build_unbranched_mask)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_transformers(*build_objective(make_recipe("multiple_choice")))


def test_parity_check_fails_with_exact_gelu(make_recipe):
    job, objective, examples, targets = build_objective(make_recipe())
    for block in objective.model.decoder.blocks:
        block.mlp.activation = "gelu"
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_transformers(job, objective, examples, targets)


@pytest.mark.parametrize(
    "family, incorrect_override",
    [
        ("gptj", "rotary_layout=halves"),
        ("pythia", "rotary_layout=interleaved"),
        ("pythia", "block=sequential"),
        ("llama", "rotary_base=10000"),
        ("llama3", "rotary_scaling=linear"),
        ("llama3", "rotary_factor=4"),
        ("llama3", "rotary_original_context=24"),
        ("llama3", "rotary_thresholds=[1, 3]"),
        ("mistral", "attention=band:6"),
        ("qwen2", "attention=['band:4', dense]"),
        ("qwen3", "rotary_scaling=llama3"),
        ("qwen3", "rotary_amplitude=1"),
        ("qwen3", "qk_norm=false"),
        ("smollm3", "rotary_layers=[global]"),
        ("gemma3", "rotary_scaling=none"),
        ("gemma3", "rotary_local_base=500"),
        ("gemma3", "attention_scale_width=0"),
        ("gemma3", "sandwich_norm=false"),
        ("gemma3", "scale_embeddings=false"),
        ("gpt_neo", "attention=[dense, 'band:5']"),
    ],
)
def test_parity_check_fails_with_incorrect_config_field(make_recipe, family, incorrect_override):
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_transformers(*build_objective(make_recipe(family=family), f"architecture.{incorrect_override}"))


def test_parity_check_fails_without_position_offset(make_recipe):
    job, objective, examples, targets = build_objective(make_recipe(family="opt"))
    decoder = objective.model.decoder
    decoder.config = replace(decoder.config, position_offset=0)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_transformers(job, objective, examples, targets)


@pytest.mark.parametrize("task", tiny.TASKS)
def test_gradients_are_independent_of_token_budget(make_recipe, task):
    _, objective, examples, _ = build_objective(make_recipe(task))
    expected = compute_batch_gradients(objective, examples, 10_000)
    for token_budget in (1, 40, 90):
        actual = compute_batch_gradients(objective, examples, token_budget)
        assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_zero_lm_weight_does_not_use_output_embedding(make_recipe):
    loop = build_training_loop(
        prepare_finetuning_job(make_recipe(family="gpt2_untied"), ["train.lm_weight=0", "train.max_steps=2"])
    )
    output_embedding = loop.objective.model.decoder.output_embedding
    output_embedding.weight.data.fill_(torch.nan)
    initial_control = output_embedding.control.clone()
    assert [step.lm_loss for step in loop] == [None, None]
    assert output_embedding.weight.grad is None
    assert torch.equal(output_embedding.control, initial_control)


@pytest.mark.parametrize("task, family", list(zip(tiny.TASKS * 4, tiny.FAMILIES, strict=False)))
def test_bf16_losses_and_gradients_are_close_to_fp32(make_recipe, task, family):
    _, fp32_objective, examples, _ = build_objective(make_recipe(task, family))
    _, bf16_objective, _, _ = build_objective(make_recipe(task, family), "train.precision=bf16")
    if task == "similarity":  # residuals of both signs would cancel in the gradient, and leave its rounding errors
        fp32_objective.labels = bf16_objective.labels = fp32_objective.labels + 10
    fp32_losses, fp32_gradients = compute_batch_gradients(fp32_objective, examples)
    bf16_losses, bf16_gradients = compute_batch_gradients(bf16_objective, examples)
    assert_close(bf16_losses, fp32_losses, atol=0.02, rtol=0.02)
    expected = torch.cat([gradient.flatten() for gradient in fp32_gradients.values()])
    actual = torch.cat([gradient.flatten() for gradient in bf16_gradients.values()])
    assert actual.dtype == torch.float32
    assert 0 < (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("token_budget", [1, 30, 1000])
@pytest.mark.parametrize("task", tiny.TASKS)
def test_training_and_prediction_average_logits_over_windows(make_recipe, task, token_budget):
    max_length = {"multiple_choice": 22, "classification": 7}.get(task, 12)
    overrides = ["data.truncation=windows", f"data.max_length={max_length}"]
    job, objective, examples, targets = build_objective(make_recipe(task), *overrides)
    assert {bool(example.extra_windows) for example in job.splits["train"].examples} == {True, False}
    assert any(example.extra_windows for example in examples)
    losses, actual_gradients = compute_batch_gradients(objective, examples, token_budget)

    model, cpu = objective.model, torch.device("cpu")
    model.zero_grad()
    logits = [model(PackedBatch.from_examples(example.windows, cpu)).mean(0) for example in examples]

    def compute_example_loss(example_logits, target):
        return (example_logits[0] - target) ** 2 if task == "similarity" else -example_logits.log_softmax(0)[target]

    task_loss = torch.stack(list(map(compute_example_loss, logits, targets))).mean()
    batch = PackedBatch.from_examples([window for example in examples for window in example.windows], cpu)
    source_indices, target_ids, weights = vars(NextTokenTargets.from_batch(batch)).values()
    output_weight = torch.cat([model.decoder.output_embedding.weight, model.decoder.output_embedding.control])
    lm_loss = (
        F.cross_entropy(model.decoder(batch)[source_indices] @ output_weight.T, target_ids, reduction="none") @ weights
    )
    lm_loss = lm_loss / len(batch.last_token_indices)
    (task_loss + 0.5 * lm_loss).backward()
    assert_close(losses, torch.stack([task_loss, lm_loss]))
    assert_close(
        actual_gradients, {name: parameter.grad for name, parameter in model.named_parameters()}, atol=2e-5, rtol=1e-4
    )
    predicted_logits = compute_logits(model, examples, objective.device_config, token_budget=token_budget)
    assert_close([torch.tensor(row) for row in predicted_logits], logits, atol=1e-4, rtol=0)


def test_both_forward_passes_of_a_window_use_the_same_dropout_mask(make_recipe):
    _, objective, examples, _ = build_objective(
        make_recipe(), "data.truncation=windows", "data.max_length=5", "train.dropout=0.5"
    )
    outputs = []
    example = max(examples, key=lambda example: example.size)
    objective.model.train().head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    compute_gradients(objective, [examples.index(example)], token_budget=1)
    assert len(outputs) == 2 * len(example.windows) > 2
    assert_close(outputs[: len(example.windows)], outputs[len(example.windows) :])


@pytest.mark.parametrize("class_weights", ["balanced", "{yes: 5}"])
def test_class_weighted_loss_equals_scikit_learn(make_recipe, class_weights):
    job, objective, _, _ = build_objective(make_recipe(), f"train.class_weights={class_weights}")
    examples, targets = list(job.splits["train"].examples), job.splits["train"].targets
    weights = compute_sample_weight("balanced" if class_weights == "balanced" else {0: 1, 1: 5}, targets)
    probabilities = (
        objective.model(PackedBatch.from_examples(examples, torch.device("cpu"))).double().softmax(1).detach()
    )
    expected = log_loss(targets, probabilities, sample_weight=weights)
    assert compute_batch_gradients(objective, examples)[0][0].item() == pytest.approx(expected, rel=1e-5)


def test_multi_label_loss_equals_weighted_binary_cross_entropy(make_recipe, tmp_path):
    recipe_path = make_recipe()
    tiny.write_rows(tmp_path / "train.jsonl", tiny.make_multi_label_rows(60))
    overrides = ["data.target=multi_label", "data.validation=", "data.test=", "train.class_weights={good: 3}"]
    _, objective, examples, targets = build_objective(recipe_path, *overrides)
    probabilities = objective.model(PackedBatch.from_examples(examples)).sigmoid()
    labels = torch.tensor(targets)
    positive_terms = torch.tensor([1, 3]) * labels * probabilities.log()
    negative_terms = (1 - labels) * (1 - probabilities).log()
    expected = -(positive_terms + negative_terms).sum(1).mean()
    assert_close(compute_batch_gradients(objective, examples)[0][0], expected)
