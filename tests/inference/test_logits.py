"""Batched logits equal those of each example computed alone, with and without the prefix search."""

import random

import numpy as np
import pytest
import torch

from finetune import UserError
from finetune.inference import logits as logits_module
from finetune.inference.logits import LogitsRunner, compute_logits, validate_logits
from finetune.model.batch import PackedBatch
from finetune.transforms import Example
from tests.support import tiny


def build_examples(transform, rows):
    return [transform(**{role: row[role] for role in transform.roles}) for row in rows]


def predict_logits(run, rows):
    return [list(row) for row in compute_logits(run.model, build_examples(run.transform, rows), run.device_config)]


@torch.no_grad()
def compute_reference_logits(run, example):
    """Run the training forward pass on each window alone, and average the results."""
    batches = [PackedBatch.from_examples([window], run.device_config.device) for window in example.windows]
    return torch.cat([run.model(batch) for batch in batches]).mean(0).tolist()


def assert_logits_close(actual, expected):
    assert [list(row) for row in actual] == [pytest.approx(row, abs=1e-4) for row in expected]


@pytest.mark.parametrize("task", tiny.TASKS)
def test_logits_are_independent_of_batch_size_and_order(trained_run, task):
    run, rows = trained_run(task), tiny.make_rows(task, 20, seed=7)
    expected = [predict_logits(run, [row])[0] for row in rows]
    for batch_size in (2, 7, 20):
        indices = random.Random(batch_size).sample(range(20), batch_size)
        actual = predict_logits(run, [rows[index] for index in indices])
        assert_logits_close(actual, [expected[index] for index in indices])


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.parametrize("max_length", [None, 10])
@pytest.mark.parametrize("task", tiny.TASKS)
def test_logits_match_reference_with_shared_prefixes_and_windows(
    trained_run, monkeypatch, task, max_length, is_asynchronous
):
    monkeypatch.setattr(LogitsRunner, "is_asynchronous", is_asynchronous)
    run, rows = trained_run(task), tiny.make_rows(task, 12, seed=7)
    first_role = run.transform.roles[0]
    rows += [row | {first_role: rows[0][first_role]} for row in rows]
    rows.insert(5, rows[0] | {first_role: "the cat sat on a mat " * 2})
    examples = build_examples(type(run.transform)(run.transform.tokenizer, max_length, "windows"), rows)
    assert any(example.extra_windows for example in examples) == (max_length is not None)
    actual = compute_logits(run.model, examples, run.device_config, token_budget=100)
    assert_logits_close(actual, [compute_reference_logits(run, example) for example in examples])


@pytest.mark.parametrize(
    "is_asynchronous, search_flops, token_budget, expected_token_counts",
    [
        (False, 1e10, 100, [10]),
        (True, 1e10, 100, [16]),
        (True, 1, 100, [10]),
        (True, 1e10, 7, [6, 6]),  # a tree exceeds the budget
    ],
)
def test_prefix_search_is_skipped_only_if_slower_than_the_device(
    trained_run, monkeypatch, is_asynchronous, search_flops, token_budget, expected_token_counts
):
    monkeypatch.setattr(LogitsRunner, "is_asynchronous", is_asynchronous)
    monkeypatch.setattr(logits_module, "PREFIX_SEARCH_FLOPS_PER_SEQUENCE", search_flops)
    run = trained_run("similarity")
    token_counts = []
    examples = [Example([1, 2], [[3, 4, 5, 6], [7, 8]]), Example([1, 2], [[3, 4, 5, 6], [9, 8]])]
    with run.model.decoder.register_forward_pre_hook(lambda _, args: token_counts.append(len(args[0].input_ids))):
        compute_logits(run.model, examples, run.device_config, token_budget=token_budget)
    assert token_counts == expected_token_counts


def test_process_without_examples_returns_no_logits(trained_run):
    run = trained_run()
    assert len(LogitsRunner(run.model, run.device_config).submit_examples([]).wait_for_logits()) == 0


@pytest.mark.parametrize("logits", [np.array([[0.0, np.nan]]), [np.zeros(2), np.array([0.0, 1.0, np.inf])]])
def test_non_finite_logits_are_rejected(logits):
    with pytest.raises(UserError, match="not finite"):
        validate_logits(logits)


def test_similarity_is_symmetric(trained_run):
    run, rows = trained_run("similarity"), tiny.make_rows("similarity", 10, seed=7)
    swapped_rows = [{"text_a": row["text_b"], "text_b": row["text_a"]} for row in rows]
    assert_logits_close(predict_logits(run, swapped_rows), predict_logits(run, rows))


def test_permuting_choices_permutes_logits(trained_run):
    run = trained_run("multiple_choice")
    for seed, row in enumerate(tiny.make_rows("multiple_choice", 10, seed=7)):
        permutation = random.Random(seed).sample(range(len(row["choices"])), len(row["choices"]))
        permuted_row = row | {"choices": [row["choices"][index] for index in permutation]}
        logits, permuted_logits = predict_logits(run, [row, permuted_row])
        assert_logits_close([permuted_logits], [[logits[index] for index in permutation]])
