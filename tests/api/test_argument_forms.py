"""Texts in place of rows, the forms of `overrides`, and a `Run` in place of its directory."""

import datasets
import numpy as np
import pandas
import pytest

import finetune
from finetune.recipe import load_recipe
from tests.support import tiny

TEXTS = ["the cat good", "a dog bad"]


@pytest.mark.parametrize(
    "convert_texts", [list, iter, np.array, pandas.Series, lambda texts: datasets.Dataset.from_dict({"x": texts})["x"]]
)
def test_predict_accepts_texts(trained_run, convert_texts):
    run = trained_run()
    assert run.predict(convert_texts(TEXTS)) == run.predict([{"text": text} for text in TEXTS])


@pytest.mark.parametrize("task", ["similarity", "multiple_choice"])
def test_predict_accepts_tuples_of_roles(trained_run, task):
    run = trained_run(task)
    rows = [{role: row[role] for role in run.transform.roles} for row in tiny.make_rows(task, 3)]
    assert run.predict([tuple(row.values()) for row in rows]) == run.predict(rows)


def test_predict_rejects_wrong_text_count(trained_run):
    with pytest.raises(finetune.UserError, match="row 1: This run needs 2 texts per row"):
        trained_run("similarity").predict(TEXTS)
    with pytest.raises(finetune.UserError, match="row 1: expected the texts of one row, got 2"):
        trained_run().predict([TEXTS])


@pytest.mark.parametrize("overrides", ["train.lr=1e-3", {"train.lr": 1e-3}, {"train": {"lr": 1e-3}}])
def test_string_and_dict_overrides_equal_list_overrides(make_recipe, overrides):
    recipe = make_recipe()
    assert load_recipe(recipe, overrides) == load_recipe(recipe, ["train.lr=1e-3"]) != load_recipe(recipe)


def test_dict_overrides_keep_python_values_and_resume(make_recipe, trained_run, tmp_path):
    rows = tiny.make_rows("classification", 8, seed=5)
    overrides = {"model": trained_run(), "data.test": rows, "description": "a: {b}", "train.max_steps": 1}
    run = finetune.train(make_recipe(), overrides, out=tmp_path / "run", quiet=True, resume=True)
    assert (run.recipe.model, run.recipe.description) == (str(trained_run().folder), "a: {b}")
    assert run.read_results()["test"].rows == 8


def test_invalid_override_errors_suggest_a_fix(make_recipe):
    with pytest.raises(finetune.UserError, match=r"train.learning_rate: unknown key. Did you mean 'train.lr'\?"):
        load_recipe(make_recipe(), {"train.learning_rate": 1e-3})
    with pytest.raises(finetune.UserError, match="overrides must be"):
        load_recipe(make_recipe(), [{"train.lr": 1e-3}])


def test_run_is_accepted_as_directory(trained_run, tmp_path):
    run = trained_run()
    assert finetune.predict(run, TEXTS) == finetune.load(run).predict(TEXTS) == finetune.predict(run.folder, TEXTS)
    assert finetune.evaluate(run) == finetune.evaluate(run.folder)
    assert finetune.generate(run, tokens=3) == finetune.generate(run.folder, tokens=3)
    assert finetune.describe(run) == finetune.describe(str(run.folder))
    assert (finetune.export(run, tmp_path / "exported") / "model.safetensors").is_file()
    expected_page = finetune.report(run.folder, tmp_path / "expected.html").read_text()
    assert finetune.report(run, tmp_path / "actual.html").read_text() == expected_page
