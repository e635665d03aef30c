import csv
import json

import pytest

import finetune
from finetune import UserError
from finetune.metrics import paired_tests
from tests.support import tiny


@pytest.fixture(autouse=True)
def small_resample_count(monkeypatch):
    monkeypatch.setattr(paired_tests, "RESAMPLE_COUNT", 100)


def test_compare_finds_the_better_run_and_writes_the_disagreements(run_cli, trained_run, make_recipe, tmp_path):
    undertrained_run = finetune.train(
        make_recipe(), ["train.max_steps=1", "train.lr=1e-6"], out=tmp_path / "run", quiet=True
    )
    rows = [row | {"text": f"={row['text']}"} for row in tiny.make_rows("classification", 80, seed=7)]
    data_path, output_path = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "rows.csv"
    runs = [undertrained_run, trained_run()]
    arguments = ["compare", *(run.folder for run in runs), "--data", data_path]
    result = json.loads(run_cli(*arguments, "--json", "--out", output_path).out)

    first_metrics, second_metrics = (run.evaluate(rows)["data"] for run in runs)
    for name, comparison in result.items():
        assert comparison["difference"] == pytest.approx(second_metrics[name] - first_metrics[name])
    assert result["accuracy"]["p_value"] < 0.05
    assert result["accuracy"]["interval"][0] > 0

    expected = [
        (f"'{row['text']}", row["prediction"], other_row["prediction"])
        for row, other_row in zip(*(run.predict(rows) for run in runs), strict=True)
        if row["prediction"] != other_row["prediction"]
    ]
    written_rows = csv.DictReader(output_path.read_text(encoding="utf-8-sig").splitlines())
    assert sorted((row["text"], row["first"], row["second"]) for row in written_rows) == sorted(expected)
    assert f"disagree on {len(expected)} of 80 rows" in run_cli(*arguments).out
    assert "is an input" in run_cli(*arguments, "--out", data_path, "--overwrite", exit_code=2).err


@pytest.mark.parametrize("task", tiny.TASKS)
def test_run_does_not_differ_from_itself(trained_run, task):
    for comparison in finetune.compare(trained_run(task), trained_run(task).folder).values():
        assert (comparison["difference"], comparison["p_value"]) == (0, 1)


def test_scores_are_compared_in_the_unit_of_the_labels(trained_run, make_recipe, tmp_path):
    recipe_path = make_recipe("similarity")
    tiny.write_rows(
        tmp_path / "train.jsonl", [row | {"label": 3 * row["label"]} for row in tiny.make_rows("similarity", 20)]
    )
    run = finetune.train(recipe_path, ["train.max_steps=1"], out=tmp_path / "run", quiet=True)
    result = finetune.compare(trained_run("similarity"), run)
    assert {name: values["second"] for name, values in result.items()} == pytest.approx(
        run.metrics["validation"], rel=1e-4
    )


def test_runs_with_different_labels_or_validation_rows_are_rejected(trained_run):
    with pytest.raises(UserError, match="must have the same target"):
        finetune.compare(trained_run(), trained_run("similarity"))
    with pytest.raises(UserError, match="different validation rows"):
        finetune.compare(trained_run(), trained_run("entailment"))
