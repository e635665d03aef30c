import pytest

import finetune
from finetune import UserError
from tests.support import tiny


def test_regression_predictions_are_in_label_units(trained_run):
    predictions = trained_run("similarity").predict(tiny.make_rows("similarity", 10, seed=9))
    assert [row["prediction"] for row in predictions] == pytest.approx([row["label"] for row in predictions], abs=8)


def test_predict_preserves_input_columns_and_input_file(trained_run, tmp_path):
    run = trained_run()
    rows = [{"id": 7, "text": "a good", "prediction": "existing"}]
    (row,) = run.predict(rows, tmp_path / "out.jsonl")
    assert (row["id"], row["input_prediction"], row["prediction"]) == (7, "existing", "yes")
    assert sum(row["probabilities"].values()) == pytest.approx(1)
    assert run.predict([], tmp_path / "out.jsonl", overwrite=True) == []
    data_path = tiny.write_rows(tmp_path / "data.jsonl", tiny.make_rows("classification", 2))
    with pytest.raises(UserError, match="already exists"):
        run.predict(data_path, data_path)


def test_predict_logs_truncated_example_count(trained_run, caplog):
    trained_run().predict([{"text": "cat " * 100}, {"text": "cat"}])
    assert "1 of 2 examples truncated" in caplog.text


def test_predict_requires_every_training_role(trained_run):
    with pytest.raises(UserError, match="no column 'context'"):
        trained_run("multiple_choice").predict([{"question": "a", "choices": ["good", "bad"]}])


def test_predict_reads_only_training_roles_and_columns(make_recipe, tmp_path):
    recipe_path = make_recipe("multiple_choice")
    rows = [{"title": row.pop("question"), **row} for row in tiny.make_rows("multiple_choice", 40)]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    overrides = ["data={train: " + str(tmp_path / "train.jsonl") + ", columns: {context: [title, context]}}"]
    run = finetune.train(recipe_path, [*overrides, "train.max_steps=1"], out=tmp_path / "run", quiet=True)
    (without_question,) = run.predict(rows[:1])
    (with_question,) = run.predict([rows[0] | {"question": "Q17"}])
    assert without_question["probabilities"] == with_question["probabilities"]
    with pytest.raises(UserError, match="no column 'title'"):
        run.predict([{"titel": "a", "context": "b", "choices": ["good", "bad"]}])


def test_predict_ignores_encoding_of_training_data(make_recipe, tmp_path):
    run = finetune.train(make_recipe(), ["data.encoding=cp1252", "train.max_steps=1"], out=tmp_path / "run", quiet=True)
    for encoding, options in [("utf-8", {}), ("utf-16", {"encoding": "utf-16"})]:
        (tmp_path / "new.csv").write_text("text\ncafé\n", encoding=encoding)
        assert run.predict(tmp_path / "new.csv", **options)[0]["text"] == "café"
