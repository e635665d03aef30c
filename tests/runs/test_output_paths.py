import os
import shutil
import stat
import sys

import pytest

import finetune
from finetune import UserError
from tests.support import tiny

ROWS = [{"text": "a good"}]


@pytest.mark.parametrize("content", ['{"text": "a", "prediction": "user content"}\n', "text,label\n", ""])
def test_predict_replaces_a_file_only_with_overwrite(run_cli, trained_run, tmp_path, content):
    output_path = tmp_path / "notes.json"
    output_path.write_text(content)
    output_path.chmod(0o600)
    arguments = "predict", trained_run().folder, "--text", "a good"
    assert "--overwrite" in run_cli(*arguments, "--out", output_path, exit_code=2).err
    with pytest.raises(UserError, match="--overwrite"):
        trained_run().predict(ROWS, output_path)
    with pytest.raises(UserError, match="--overwrite"):
        trained_run().stream(ROWS).save(output_path)
    assert output_path.read_text() == content
    run_cli(*arguments, "--out", output_path, "--overwrite")
    assert output_path.read_text() == run_cli(*arguments).out
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


def test_overwrite_never_replaces_an_input(run_cli, make_recipe, model_directory, tmp_path, monkeypatch):
    base_model_directory = shutil.copytree(model_directory("gpt2"), tmp_path / "base")
    run = finetune.train(
        make_recipe(), ["train.max_steps=1", f"model={base_model_directory}"], out=tmp_path / "run", quiet=True
    )
    (tmp_path / "rows").mkdir()
    rows_path = tiny.write_rows(tmp_path / "rows" / "a.jsonl", ROWS)
    (tmp_path / "symlink.jsonl").symlink_to(rows_path)
    os.link(rows_path, tmp_path / "hardlink.jsonl")
    names = "symlink.jsonl hardlink.jsonl train.jsonl test.jsonl run/run.json run/log.jsonl base/config.json"
    for output_path in [rows_path, *(tmp_path / name for name in names.split())]:
        expected = output_path.read_bytes()
        for source in (rows_path, rows_path.parent, "-"):
            with rows_path.open() as file:
                monkeypatch.setattr(sys, "stdin", file)
                assert (
                    "is an input"
                    in run_cli("predict", run.folder, source, "--out", output_path, "--overwrite", exit_code=2).err
                )
        with pytest.raises(UserError, match="is an input"):
            run.predict(rows_path, output_path, overwrite=True)
        assert output_path.read_bytes() == expected
    for _ in range(2):
        run.predict(ROWS, run.folder / "predictions.jsonl", overwrite=True)


def test_a_file_created_during_prediction_is_kept(trained_run, tmp_path):
    output_path = tmp_path / "out.jsonl"

    def generate_rows():
        yield from ROWS * 1001  # more than the reader samples before `save` is called
        output_path.write_text("user content")

    predictions = trained_run().stream(generate_rows())
    assert not output_path.exists()
    with pytest.raises(UserError, match="already exists"):
        predictions.save(output_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


def test_report_replaces_only_an_unedited_report_without_overwrite(run_cli, trained_run, tmp_path):
    run, output_path = trained_run(), tmp_path / "page.html"
    for _ in range(2):
        run_cli("report", run.folder, "--out", output_path)
    edited_page = output_path.read_text().replace("</html>", "<p>My notes</p></html>")
    output_path.write_text(edited_page)
    assert "--overwrite" in run_cli("report", run.folder, "--out", output_path, exit_code=2).err
    assert output_path.read_text() == edited_page
    run_cli("report", run.folder, "--out", output_path, "--overwrite")
    assert "My notes" not in output_path.read_text()
    assert (
        "is an input" in run_cli("report", run.folder, "--out", run.recipe.data.train, "--overwrite", exit_code=2).err
    )
