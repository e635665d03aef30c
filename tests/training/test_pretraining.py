import json
import math
import re

import pytest
import torch
import transformers

import finetune
from finetune import UserError
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.jobs.model_spec import ModelSpec
from finetune.jobs.pretraining import prepare_pretraining_job
from finetune.runs.log import read_log
from finetune.training.builder import build_training_loop
from tests.support import reference, tiny
from tests.support.gradients import compute_gradients
from tests.support.interruption import call_before_step, read_run_outputs


def compute_mean_loss(model, examples):
    return -torch.cat(
        [reference.compute_token_log_probabilities(model, example.sequences[0])[0] for example in examples]
    ).mean()


@pytest.fixture
def pretrain(make_pretraining_recipe, tmp_path):
    return lambda *overrides, family="gpt2", out="run", **options: finetune.pretrain(
        make_pretraining_recipe(family), overrides, out=tmp_path / out, quiet=True, **options
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_loss_and_gradient_match_transformers_on_unpacked_sequences(make_pretraining_recipe, model_directory, family):
    job = prepare_pretraining_job(make_pretraining_recipe(family), ["train.dropout=0"])
    loop, examples = build_training_loop(job), job.train_examples[:9]
    (_, loss), _ = compute_gradients(loop.objective, range(9))
    model, _ = reference.load_causal_model(model_directory(family))
    expected = compute_mean_loss(model, examples)
    expected.backward()
    decoder = loop.objective.model.decoder
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for actual_embedding, expected_embedding in [
        (decoder.tokens, model.get_input_embeddings()),
        (decoder.output_embedding, model.get_output_embeddings()),
    ]:
        torch.testing.assert_close(actual_embedding.weight.grad, expected_embedding.weight.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "family, overrides",
    [
        *((family, []) for family in tiny.FAMILIES if family in (*tiny.CORE_CONFIGS, "opt", "phi")),
        ("pythia", ["lora.rank=4"]),
    ],
    ids=str,
)
def test_pretraining_lowers_the_loss_and_the_export_has_the_same_perplexity(
    pretrain, make_pretraining_recipe, model_directory, tmp_path, family, overrides
):
    run = pretrain(*overrides, family=family)
    validation_examples = prepare_pretraining_job(make_pretraining_recipe(family)).splits["validation"]
    scores = run.metrics["validation"]
    base_model, _ = reference.load_causal_model(model_directory(family))
    assert scores["loss"] < compute_mean_loss(base_model, validation_examples) - 0.5
    assert finetune.evaluate(run.folder)["validation"] == pytest.approx(scores)
    assert run.evaluate(tmp_path / "holdout.jsonl")["data"] == pytest.approx(scores)

    export_directory = finetune.export(run.folder, tmp_path / "export")
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(export_directory, output_loading_info=True)
    assert not any(loading_info.values())
    assert compute_mean_loss(model, validation_examples).exp().item() == pytest.approx(scores["perplexity"], rel=1e-4)
    model_spec = ModelSpec(str(run.folder))
    input_ids = transformers.AutoTokenizer.from_pretrained(export_directory)("the cat")["input_ids"]
    assert input_ids == model_spec.prompt_prefix_ids + model_spec.tokenizer.encode("the cat")
    assert model_spec.prompt_prefix_ids


def test_model_card_code_and_generation_work_on_the_export(pretrain, tmp_path):
    run = pretrain("train.epochs=6")
    export_directory = finetune.export(run.folder, tmp_path / "export")
    (code,) = re.findall(r"```python\n(.*?)```", (export_directory / "README.md").read_text(), re.S)
    namespace = {"model_directory": str(export_directory), "text": "the cat"}
    exec(code, namespace)
    assert namespace["result"][0]["generated_text"].startswith("the cat")
    for model in (run.folder, export_directory):
        assert finetune.generate(model, "the cat", tokens=4, temperature=0) == " sat on a mat"


def test_lowest_perplexity_is_selected_and_triggers_early_stopping(pretrain, tmp_path):
    (tmp_path / "other.txt").write_text(" ".join(reversed(tiny.NEUTRAL_WORDS)))
    validation_override = f"data.validation={tmp_path / 'other.txt'}"
    run = pretrain(validation_override, "train.epochs=30", "train.eval_every=2", "train.patience=2")
    scores = [evaluation.score for evaluation in run.manifest.evaluations]
    assert run.metrics["validation"]["perplexity"] == pytest.approx(min(scores))
    assert scores.index(min(scores)) == len(scores) - 3


def test_learning_rate_has_warmup_and_cosine_decay(pretrain):
    log = read_log(pretrain("train.max_steps=10", "train.warmup=0.2").folder)
    expected = [0.005, 0.01, *(0.005 * (1 + math.cos(math.pi * index / 8)) for index in range(8))]
    assert [step["lr"] for step in log] == pytest.approx(expected)
    assert {step["task_loss"] for step in log} == {None}


@pytest.mark.parametrize("extra_overrides", [[], ["lora.rank=2"]], ids=str)
def test_resumed_run_matches_the_uninterrupted_run(pretrain, tmp_path, extra_overrides):
    overrides = ["data.validation=", "train.max_steps=9", "train.eval_every=4", "train.save_every=3", *extra_overrides]
    with call_before_step(8, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        pretrain(*overrides)
    with pytest.raises(UserError, match="no longer be the same run"):
        pretrain(*overrides, "data.seed=1", resume=True)
    with call_before_step(6, lambda: 1 / 0):
        resumed_run = pretrain(*overrides, resume=True)
    assert read_run_outputs(resumed_run.folder) == read_run_outputs(pretrain(*overrides, out="uninterrupted").folder)


def test_finetuning_starts_from_the_pretrained_weights_with_new_control_embeddings(pretrain, make_recipe, tmp_path):
    run = pretrain()
    job = prepare_finetuning_job(make_recipe(), [f"model={run.folder}"])
    tokens, pretrained_weight = build_training_loop(job).objective.model.decoder.tokens, run.model.decoder.tokens.weight
    assert torch.equal(tokens.weight, pretrained_weight)
    assert torch.equal(tokens.control, pretrained_weight[[0, *job.model_spec.tokenizer.encode("\n.")]])
    finetuned_run = finetune.train(
        make_recipe(), [f"model={run.folder}", "lora.rank=4"], out=tmp_path / "finetuned", quiet=True
    )
    assert finetune.evaluate(finetuned_run.folder)["validation"] == pytest.approx(finetuned_run.metrics["validation"])


def test_labeled_recipe_supplies_all_training_texts_except_the_holdout(make_recipe, tmp_path):
    recipe_path, overrides = make_recipe("entailment"), ["data.validation=", "train.epochs=1"]
    rows = [row | {"label": ""} if index % 2 else row for index, row in enumerate(tiny.make_rows("entailment", 80))]
    tiny.write_rows(tmp_path / "train.jsonl", rows + [row | {"label": ""} for row in rows[::2]])
    job = prepare_pretraining_job(recipe_path, overrides)
    format_text = "{premise}\n{hypothesis}".format_map
    decode = job.model_spec.tokenizer.backend.decode
    texts = {name: {decode(example.sequences[0]) for example in corpus} for name, corpus in job.splits.items()}
    validation_examples = {
        format_text(record.inputs)
        for record in prepare_finetuning_job(recipe_path, overrides).splits["validation"].split.records
    }
    assert texts == {"train": set(map(format_text, rows)) - validation_examples, "validation": validation_examples}

    run = finetune.pretrain(recipe_path, overrides, out=tmp_path / "run", quiet=True)
    assert finetune.evaluate(run.folder)["validation"] == pytest.approx(run.metrics["validation"])
    (tmp_path / "one.txt").write_text(format_text(rows[0]))
    assert run.evaluate(rows[:1]) == run.evaluate([format_text(rows[0])]) == run.evaluate(tmp_path / "one.txt")


def test_evaluation_documents_are_excluded_from_the_training_directory(model_directory, tmp_path):
    for index, text in enumerate(tiny.make_documents(12)):
        (tmp_path / f"{index}.txt").write_text(f"{index} {text}")
    recipe = {"model": str(model_directory("gpt2")), "data": {"train": tmp_path, "test": tmp_path / "4.txt"}}
    for overrides, excluded_count in [([], 1), ([f"data.validation={tmp_path / '3.txt'}"], 2)]:
        train, validation, test = prepare_pretraining_job(recipe, overrides).splits.values()
        assert train.excluded_document_count == excluded_count
        assert {*test.document_digests}.isdisjoint([*train.document_digests, *validation.document_digests])
    assert train.document_count == 10


@pytest.mark.pretrained
def test_preset_gets_pretraining_defaults_and_finetuning_inherits_its_dropout(make_recipe, tmp_path):
    texts = (text for text in tiny.make_documents(12))
    architecture = {"layers": 1, "width": 8, "heads": 1, "context": 64}
    run = finetune.pretrain(
        {"model": "preset:gpt2", "architecture": architecture, "data": {"train": texts}},
        out=tmp_path / "run",
        quiet=True,
    )
    train_config = run.recipe.train
    assert (train_config.epochs, train_config.lr, train_config.dropout, train_config.schedule) == (1, 3e-3, 0, "cosine")
    assert prepare_finetuning_job(make_recipe(), [f"model={run.folder}"]).recipe.train.dropout == 0
    assert not any(b"cat sat on" in file.read_bytes() for file in run.folder.iterdir())


def test_commands_accept_pretraining_recipes_and_runs(run_cli, make_pretraining_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe_path, run = make_pretraining_recipe(), "runs/text-pretrained"
    train_summary = json.loads(run_cli("inspect", recipe_path, "--json").out)["splits"]["train"]
    assert train_summary["documents"] + train_summary["withheld"] == 60
    assert "documents" in run_cli("inspect", recipe_path).out
    output = run_cli("pretrain", recipe_path, "train.max_steps=2")
    assert "finetune generate" in output.out and "before training: validation perplexity" in output.err
    assert list(json.loads(run_cli("evaluate", run, "--json").out)["validation"]) == ["perplexity", "loss"]
    assert run_cli("generate", run, "the\x1b[2J", "--tokens", 3).out.startswith("the\\u001b[2J")
    assert "perplexity" in run_cli("pretrain", recipe_path, "train.max_steps=1", "--seeds", 2, "--out", "seeds").out
    assert "is a language model" in run_cli("predict", run, "--text", "a", exit_code=2).err
    assert "finetune pretrain" in run_cli("train", f"{run}/recipe.yaml", exit_code=2).err
    tiny.write_rows(tmp_path / "holdout.jsonl", [{"text": "other text"}])
    assert "has changed since training" in run_cli("evaluate", run, exit_code=2).err


@pytest.mark.parametrize(
    "override, message",
    [
        ("train.freeze=all", "no trainable parameters"),
        ("train.metric=accuracy", "scored by 'perplexity'"),
        ("data.max_length=999", r"must be in \[2, 48\]"),
        ("data.train=", "data.train: this key is required"),
        ("data.train=corpus.jsonl", "There is no file"),
        ("data.columns.text=body", "has no column 'body'"),
        ("data.validation={}/corpus.jsonl", "is the training text"),
    ],
)
def test_invalid_override_is_reported_and_leaves_no_directory(pretrain, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        pretrain(override.format(tmp_path))
    assert not (tmp_path / "run").exists()
