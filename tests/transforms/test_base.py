"""`Example`, and the methods that all transforms inherit."""

import pytest

from finetune import UserError
from finetune.transforms import TASKS, Classification, Example
from finetune.transforms.serialization import SerializedExamples
from tests.support import tiny


@pytest.mark.parametrize("truncation", ["head", "tail", "windows"])
@pytest.mark.parametrize("task", TASKS)
def test_encode_all_and_serialization_preserve_each_example(model_directory, task, truncation):
    transform = TASKS[task].from_pretrained(model_directory("gpt1"), 14, truncation)
    rows = [{role: row[role] for role in transform.roles} for row in tiny.make_rows(task, 30)]
    rows.append(rows[0] | {transform.roles[0]: "<|endoftext|> donâ€™t " * 4})
    assert list(SerializedExamples.from_examples(transform.encode_all(rows))) == [transform(**row) for row in rows]


def test_encode_all_calls_the_override_in_a_subclass(model_directory):
    class ReversedClassification(Classification):
        def __call__(self, text):
            return super().__call__(text[::-1])

    transform = ReversedClassification.from_pretrained(model_directory("gpt2"))
    assert list(transform.encode_all([{"text": "tac"}])) == [Classification(transform.tokenizer)("cat")]


def test_fit_returns_the_first_window_and_reports_truncation(model_directory):
    transform = Classification.from_pretrained(model_directory("gpt2"), 6, "windows")
    text = "the cat sat on a mat"
    assert transform.fit(text, controls=2) == ([transform(text).branches[0][:-1]], True)


def test_size_counts_each_prefix_once_in_every_window():
    example = Example.over([Example([1, 2], [[3], [4, 5]]), Example([6], [[7], [8]])])
    assert example.size == 8


def test_windows_with_different_branch_counts_are_rejected():
    with pytest.raises(UserError, match="got 2 and 1"):
        Example.over([Example([1], [[2], [3]]), Example([1], [[2]])])
