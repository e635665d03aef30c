"""The inputs and output formats of `predict`."""

import csv
import io
import json
import sys

import pytest

import finetune
from finetune import UserError
from finetune.inference import streaming
from tests.support import tiny
from tests.support.tables import write_csv


def test_file_stdin_and_text_option_produce_the_same_output(run_cli, trained_run, tmp_path, monkeypatch):
    run_directory = trained_run("entailment").folder
    input_path = tiny.write_rows(tmp_path / "a.jsonl", [{"premise": "a cat", "hypothesis": "a good"}])
    expected = run_cli("predict", run_directory, input_path).out
    assert json.loads(expected)["prediction"] == "yes"
    assert run_cli("predict", run_directory, "--text", "a cat", "--text", "a good").out == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"premise,hypothesis\na cat,a good\n")))
    assert run_cli("predict", run_directory, "-").out == expected
    assert "2 texts" in run_cli("predict", run_directory, "--text", "a cat", exit_code=2).err


def test_text_option_takes_choices_last(run_cli, trained_run):
    options = [f"--text={text}" for text in ("a", "b", "a bad", "a good")]
    output = run_cli("predict", trained_run("multiple_choice").folder, *options).out
    assert json.loads(output)["prediction"] == 1


def test_csv_keeps_every_column_and_escapes_formulas(trained_run, tmp_path):
    texts = ["=1+1", "+SUM(A1)", "-cmd", "@x", "\t=1", 'a,"b"\nc']
    rows = [{"text": text, "=column": -1.5, "prediction": "original"} for text in texts]
    rows.append({"text": "a good", "extra": [1]})
    predictions = trained_run().predict(rows, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *output_rows = csv.reader(file)
    assert header == ["text", "'=column", "extra", "input_prediction", "prediction", "p(no)", "p(yes)"]
    assert [row[0] for row in output_rows] == [f"'{text}" for text in texts[:5]] + [texts[5], "a good"]
    assert output_rows[0][1:4] == ["-1.5", "", "original"]
    assert output_rows[-1][1:5] == ["", "[1]", "", "yes"]
    assert [float(row[-1]) for row in output_rows] == [row["probabilities"]["yes"] for row in predictions]
    with pytest.raises(UserError, match="already exists"):
        trained_run().predict(rows, tmp_path / "out.csv")


def test_invalid_row_leaves_existing_output_unchanged(run_cli, trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "STREAM_BATCH_SIZE", 1)
    output_path = tmp_path / "out.jsonl"
    trained_run().predict([{"text": "good"}], output_path)
    expected = output_path.read_bytes()
    input_path = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "bad"}, {"other": 1}])
    result = run_cli("predict", trained_run().folder, input_path, "--out", output_path, "--overwrite", exit_code=2)
    assert "line 2" in result.err
    assert output_path.read_bytes() == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "out.jsonl"]


def test_data_header_is_not_applied_to_a_file_with_other_columns(make_recipe, tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"cat {index},{'ab'[index % 2]}\n" for index in range(20)))
    overrides = [f"data={{train: {tmp_path / 'a.csv'}, header: [text, label]}}", "train.max_steps=1"]
    run = finetune.train(make_recipe(), overrides, out=tmp_path / "run", quiet=True)
    assert len(run.predict(tmp_path / "a.csv")) == 20
    (tmp_path / "b.csv").write_text("id,message\n1,hello\n")
    with pytest.raises(UserError, match="no header that names 'text'"):
        run.predict(tmp_path / "b.csv")


def test_text_option_fills_a_role_with_several_columns(run_cli, make_recipe, tmp_path):
    recipe_path = make_recipe()
    tiny.write_rows(tmp_path / "train.jsonl", [row | {"subject": "a"} for row in tiny.make_rows("classification", 30)])
    overrides = ["data.columns.text=[subject, text]", "data.validation=", "data.test=", "train.max_steps=1"]
    run = finetune.train(recipe_path, overrides, out=tmp_path / "run", quiet=True)
    (expected,) = run.predict([{"subject": "a", "text": "cat"}])
    actual = json.loads(run_cli("predict", run.folder, "--text", "a cat").out)
    assert actual["probabilities"] == expected["probabilities"]


def test_glue_format_uses_raw_labels_and_clamps_scores(run_cli, make_recipe, trained_run, tmp_path):
    overrides = ["data.label_names={yes: agree, no: differ}"]
    run = finetune.train(make_recipe(), overrides, out=tmp_path / "run", quiet=True)
    output = run_cli("predict", run.folder, "--text", "a good", "--text", "a bad", "--format", "glue").out
    assert output == "index\tprediction\n0\tyes\n1\tno\n"
    options = ["--text", "a good", "--text", "a good", "--format", "glue"]
    assert run_cli("predict", trained_run("similarity").folder, *options).out.endswith("0\t5.000\n")


def test_csv_rows_end_with_one_crlf_on_a_windows_stdout(run_cli, trained_run, monkeypatch):
    run, output = trained_run(), io.BytesIO()
    stdout = io.TextIOWrapper(output, newline="\r\n", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        run_cli("predict", run.folder, "--text", "a\ngood", "--format", "csv")
    assert output.getvalue().startswith(b'text,prediction,p(no),p(yes)\r\n"a\ngood",')
    assert output.getvalue().count(b"\r") == 2


def test_csv_keeps_blank_and_duplicate_names_and_line_endings(trained_run, tmp_path):
    header = ["", "a\r\nnote", "text", "a\r\nnote"]
    rows = [header, ["0", "a\r\nb", "a\r\ngood", "c\rd"], ["1", "", "a\ngood", "e\nf"]]
    trained_run().predict(write_csv(tmp_path / "in.csv", rows), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        output_rows = list(csv.reader(file))
    assert [row[:4] for row in output_rows] == rows
    assert float(output_rows[1][-1]) == pytest.approx(float(output_rows[2][-1]), abs=1e-6)
