"""`Model`, `Collator` and `encode_batch`, in a plain loop and under transformers' Trainer."""

import copy
import math
import pickle
import re
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.utils.data import DataLoader

import finetune
from finetune.runs.log import read_log
from finetune.transforms import TASKS, Classification, MultipleChoice
from tests.support import tiny


def make_dataset(transform, task="classification", row_count=64, seed=0):
    rows = tiny.make_rows(task, row_count, seed)
    rows = [row | {"label": {"no": 0, "yes": 1}.get(row["label"], row["label"])} for row in rows]
    return datasets.Dataset.from_list(rows).map(transform.encode_batch, batched=True)


@pytest.fixture
def load_model(model_directory):
    def load_transform_and_model(transform_class=Classification, num_labels=2, lm_weight=0.5, **transform_options):
        torch.manual_seed(0)
        directory = model_directory("gpt2")
        transform = transform_class.from_pretrained(directory, **transform_options)
        options = {"dropout": 0, "device": "cpu", "precision": "fp32"}
        return transform, finetune.Model.from_pretrained(directory, transform, num_labels, lm_weight, **options)

    return load_transform_and_model


@pytest.mark.parametrize(
    ("task", "transform_options"),
    [
        ("classification", {}),
        ("multiple_choice", {}),
        ("entailment", {"max_length": 9, "truncation": "windows"}),
    ],
)
def test_plain_loop_reproduces_losses_of_train(load_model, model_directory, tmp_path, task, transform_options):
    transform, model = load_model(TASKS[task], **transform_options)
    dataset = make_dataset(transform, task, 16)
    assert any(len(windows) > 1 for windows in dataset["token_trees"]) == bool(transform_options)
    rows = dataset.remove_columns(["token_trees", "truncated"]).to_list()
    train_config = {"epochs": 3, "batch_size": 16, "lr": 0.002, "head_lr": 0.002, "warmup": 0, "schedule": "constant"}
    train_config |= {"clip": 0, "weight_decay": 0, "dropout": 0, "precision": "fp32", "device": "cpu"}
    data = {"train": rows, "validation": rows[:8], **transform_options}
    recipe = {"model": model_directory("gpt2"), "task": task, "data": data, "train": train_config}
    expected_log = read_log(finetune.train(recipe, out=tmp_path / "run", quiet=True).folder)

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, weight_decay=0)
    batch = finetune.Collator(transform)(dataset.to_list())
    # `train` fits the standardization on each example's first window.
    model(**finetune.Collator(transform)([row | {"token_trees": row["token_trees"][:1]} for row in dataset]))
    for expected in expected_log:
        output = model(**batch)
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
        assert output.task_loss.item() == pytest.approx(expected["task_loss"], rel=1e-3)
        assert output.lm_loss.item() == pytest.approx(expected["lm_loss"], rel=1e-3)
        assert output.loss.item() == pytest.approx(expected["task_loss"] + 0.5 * expected["lm_loss"], rel=1e-3)


def test_batch_size_one_learns_with_gradients_reset_after_forward_pass(load_model):
    transform, model = load_model(lm_weight=0)
    dataset, collator = make_dataset(transform).with_format("torch"), finetune.Collator(transform)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    for batch in DataLoader(dataset, batch_size=1, collate_fn=collator):
        output = model(**{name: value.to("cpu") for name, value in batch.items()})
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
    assert output.lm_loss is None
    test_rows = tiny.make_rows("classification", 20, seed=1)
    output = model.eval()(**collator([{"text": row["text"]} for row in test_rows]))
    assert output.loss is None
    assert output.logits.argmax(1).tolist() == [row["label"] == "yes" for row in test_rows]


def test_embedding_gradient_is_dense_without_lm_loss_also_in_copy(load_model):
    transform, model = load_model()
    batch = finetune.Collator(transform)([{"text": "a cat", "label": 1}])
    model(**batch)
    for instance in (copy.deepcopy(model), model):
        instance(**batch).task_loss.backward()
        assert not instance.decoder.tokens.weight.grad.is_sparse


def test_transformers_trainer_trains_evaluates_and_saves(load_model, tmp_path):
    from safetensors.torch import load_file

    transform, model = load_model()
    arguments = transformers.TrainingArguments(
        tmp_path, learning_rate=0.005, num_train_epochs=8, report_to=[], use_cpu=True, disable_tqdm=True
    )
    collator = finetune.Collator(transform)
    trainer = transformers.Trainer(model, arguments, collator, train_dataset=make_dataset(transform))
    trainer.train()
    test_dataset = make_dataset(transform, row_count=20, seed=1)
    result = trainer.predict(test_dataset)
    assert result.predictions.argmax(1).tolist() == result.label_ids.tolist() == list(test_dataset["label"])

    _, restored_model = load_model()
    restored_model.load_state_dict(load_file(tmp_path / "checkpoint-64" / "model.safetensors"))
    restored_logits = restored_model(**collator(test_dataset.to_list())).logits
    torch.testing.assert_close(restored_logits, torch.from_numpy(result.predictions), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("num_labels", "labels", "compute_expected_loss"),
    [
        (1, [0.5, 2], lambda logits, labels: F.mse_loss(logits[:, 0], labels)),
        (2, [[0, 1], [1, 1]], lambda logits, labels: F.binary_cross_entropy_with_logits(logits, labels) * 2),
    ],
)
def test_task_loss_follows_label_type(load_model, num_labels, labels, compute_expected_loss):
    transform, model = load_model(num_labels=num_labels)
    torch.nn.init.normal_(model.head.weight, std=0.1)
    rows = [{"text": text, "labels": label} for text, label in zip(["a cat", "the dog ran"], labels, strict=True)]
    output = model(**finetune.Collator(transform)(rows))
    torch.testing.assert_close(output.task_loss, compute_expected_loss(output.logits, torch.tensor(labels).float()))


def test_encode_batch_maps_columns_and_omits_optional_roles(model_directory):
    transform = MultipleChoice.from_pretrained(model_directory("gpt2"))
    encoded_batch = transform.encode_batch({"stem": ["the cat"], "choices": [["sat", "ran"]]}, {"question": "stem"})
    expected = transform(question="the cat", choices=["sat", "ran"])
    assert encoded_batch == {"token_trees": [[[expected.prefix, *expected.branches]]], "truncated": [False]}


def test_pickled_transform_keeps_special_tokens_as_text(model_directory):
    transform = Classification.from_pretrained(model_directory("gpt2"))
    assert pickle.loads(pickle.dumps(transform))("<|endoftext|>") == transform("<|endoftext|>")


def test_invalid_input_errors_suggest_a_fix(load_model):
    transform, model = load_model()
    collator, dataset = finetune.Collator(transform), datasets.Dataset.from_list([{"text": "a cat"}])
    for invalid_call, message in [
        (lambda: dataset.map(transform), "transform.encode_batch, batched=True"),
        (lambda: dataset.map(transform.encode_batch), "Pass batched=True"),
        (lambda: transform.encode_batch({"sentence": ["a"]}), "no column 'text', only 'sentence'"),
        (lambda: transform.encode_batch({"text": ["a"]}, {"txt": "text"}), "unknown roles 'txt'"),
        (lambda: collator([{"text": "a", "label": "yes"}]), "class_encode_column"),
        (lambda: model(**collator([{"text": "a", "label": 0.5}])), "num_labels=1 a score"),
        (lambda: load_model(num_labels=None), "num_labels must be"),
        (lambda: load_model(lm_weight=-1), "lm_weight must be"),
    ]:
        with pytest.raises(finetune.UserError, match=message):
            invalid_call()


def test_manual_examples_run(model_directory, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "own-loop.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in re.findall(r"^```python\n(.*?)^```", manual, re.DOTALL | re.MULTILINE):
        exec(code.replace("distilbert/distilgpt2", str(model_directory("gpt2"))), namespace)
    assert namespace["output"].task_loss < math.log(2)
    assert namespace["logits"].shape == (2, 2)
