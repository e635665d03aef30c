import os
import resource
import shlex
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

import finetune
from finetune import UserError
from finetune.errors import Interrupted
from finetune.runs.log import read_log
from scripts import kill_and_resume
from tests.support import tiny
from tests.support.interruption import call_before_step, read_run_outputs

SHORT_RUN_OVERRIDES = ["train.max_steps=16", "train.eval_every=4", "train.save_every=3"]


@pytest.fixture
def train_run(make_recipe, tmp_path):
    """A function that trains for 16 steps, and returns the run directory."""
    recipe_path = make_recipe()

    def train_run(*overrides, out="run", **options):
        return finetune.train(recipe_path, [*SHORT_RUN_OVERRIDES, *overrides], out=tmp_path / out, **options).folder

    return train_run


@pytest.fixture
def interrupted_run(train_run, tmp_path):
    """The directory of a run that was interrupted after step 8, with checkpoints of steps 6 and 8."""
    with call_before_step(8, lambda: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(Interrupted):
        train_run()
    assert sorted(path.name[-1] for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["6", "8"]
    return tmp_path / "run"


@pytest.mark.parametrize("overrides", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_resume_after_sigkill_is_bit_identical(make_recipe, tmp_path, overrides):
    results = list(kill_and_resume.run_trials(str(make_recipe()), [*SHORT_RUN_OVERRIDES, *overrides], 3, tmp_path))
    assert [differences for _, _, differences in results] == [[]] * 3


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_saves_a_checkpoint_and_prints_the_resume_command(
    run_cli, make_recipe, train_run, tmp_path, signal_number
):
    handler = signal.getsignal(signal_number)
    with call_before_step(13, lambda: os.kill(os.getpid(), signal_number)):
        message = run_cli(
            "train", make_recipe(), *SHORT_RUN_OVERRIDES, "--out", tmp_path / "my run", exit_code=128 + signal_number
        ).err
    assert signal.getsignal(signal_number) is handler
    assert "Resuming after step 13" in run_cli(*shlex.split(message.splitlines()[-1])[1:]).err
    assert read_run_outputs(tmp_path / "my run") == read_run_outputs(train_run())
    assert not (tmp_path / "my run" / "checkpoints").exists()


def test_save_minutes_triggers_a_checkpoint(train_run, tmp_path):
    with call_before_step(2, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        train_run("train.save_every=", "train.save_minutes=1e-9")
    assert (tmp_path / "run" / "checkpoints" / "step-000000001").is_dir()


@pytest.mark.parametrize("name", ["part-0.safetensors", "state.jsonl"])
@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: data[:-9], lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]],
    ids=["truncated", "bit_flip"],
)
def test_corrupt_checkpoint_is_skipped(interrupted_run, train_run, capsys, name, corrupt_bytes):
    file = interrupted_run / "checkpoints" / "step-000000008" / name
    file.write_bytes(corrupt_bytes(file.read_bytes()))
    with (interrupted_run / "log.jsonl").open("a") as log:
        log.write('{"step": 9, "epo')
    train_run(resume=True)
    assert "step-000000008.\nResuming after step 6" in capsys.readouterr().err
    assert read_run_outputs(interrupted_run) == read_run_outputs(train_run(out="uninterrupted"))


@pytest.mark.parametrize("step, failed_path", [(10, "checkpoints"), (12, "model.safetensors")])
def test_write_failure_keeps_the_run_resumable(interrupted_run, train_run, step, failed_path):
    """RLIMIT_FSIZE causes a partial write, as a full disk does."""
    size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with (
            call_before_step(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, size_limits[1]))),
            pytest.raises(UserError, match=f"Cannot write .*{failed_path}"),
        ):
            train_run(f"train.save_every={step}", resume=True, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, size_limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(interrupted_run.glob(".*"))
    assert finetune.load(interrupted_run).manifest.best_step <= 8
    assert read_run_outputs(train_run(resume=True)) == read_run_outputs(train_run(out="uninterrupted"))


def test_output_directory_and_disk_space_are_checked_before_training(train_run, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="Cannot write"):
        train_run(out="train.jsonl/run")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with call_before_step(1, lambda: 1 / 0), pytest.raises(UserError, match="Free disk space"):
        train_run()


def test_concurrent_writer_is_rejected_without_affecting_the_run(train_run):
    def start_second_writer():
        for resume in (False, True):
            with pytest.raises(UserError, match="Another training"):
                train_run(resume=resume)

    with call_before_step(5, start_second_writer):
        run_directory = train_run()
    assert read_run_outputs(run_directory) == read_run_outputs(train_run(out="uninterrupted"))


def test_resume_rejects_changed_settings_model_and_data_but_accepts_moved_files(
    interrupted_run, train_run, tmp_path, model_directory
):
    original_outputs = read_run_outputs(interrupted_run)
    with pytest.raises(UserError, match="Add --resume"):
        train_run()
    rows = tiny.make_rows("classification", 96)
    tiny.write_rows(tmp_path / "changed.jsonl", [rows[0] | {"text": "cat"}, *rows[1:]])
    changes = ["train.lr=0.1", f"data.train={tmp_path / 'changed.jsonl'}", f"model={model_directory('gpt1')}"]
    expected_message = r"(?s)train.lr was 0.005 and is 0.1.*model has different.*data.train has"
    with pytest.raises(UserError, match=expected_message):
        train_run(*changes, resume=True)
    assert read_run_outputs(interrupted_run) == original_outputs

    moved_path = shutil.copy(tmp_path / "train.jsonl", tmp_path / "moved.jsonl")
    train_run(f"data.train={moved_path}", "train.save_every=5", resume=True)
    assert read_run_outputs(interrupted_run) == read_run_outputs(train_run(out="uninterrupted"))


def test_loading_an_unfinished_run_reports_it_as_incomplete(interrupted_run, caplog):
    assert finetune.load(interrupted_run).predict([{"text": "good"}])
    assert "incomplete" in caplog.text
    (interrupted_run / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"incomplete.*--resume"):
        finetune.load(interrupted_run)


def test_run_without_saved_state_restarts_without_resume(train_run):
    with pytest.raises(UserError, match="not finite"):
        train_run("train.lr=1e30")
    assert len(read_log(train_run())) == 16


def test_resume_rejects_a_directory_that_is_not_a_run(train_run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "recipe.yaml").write_text("user content")
    with pytest.raises(UserError, match="never overwritten"):
        train_run(resume=True)
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["user content"]


def test_loading_rejects_weights_with_a_missing_tensor(train_run):
    path = train_run() / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "head.weight"}, path)
    with pytest.raises(UserError, match=r"no tensor 'head\.weight'"):
        finetune.load(path.parent)


def test_signal_in_the_last_step_stops_the_run_and_resume_repeats_no_step(train_run, tmp_path):
    with call_before_step(16, lambda: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(Interrupted):
        train_run()
    with call_before_step(16, lambda: 1 / 0):
        run_directory = train_run(resume=True)
    assert read_run_outputs(run_directory) == read_run_outputs(train_run(out="uninterrupted"))
    assert len({path.stat().st_mode for path in run_directory.iterdir()}) == 1


def test_checkpoint_files_have_the_mode_of_the_other_run_files(interrupted_run):
    modes = {path.stat().st_mode for path in interrupted_run.glob("checkpoints/*/*")}
    assert modes == {(interrupted_run / "run.json").stat().st_mode}


def test_checkpoint_removal_keeps_the_users_files(interrupted_run, train_run):
    """Step 8's checkpoint is corrupt, so resuming removes it and then saves that step again."""
    (interrupted_run / "checkpoints/step-000000008/state.jsonl").write_text("")
    user_paths = [
        interrupted_run / "checkpoints/notes.txt",
        interrupted_run / "checkpoints/step-000000008/notes.txt",
        interrupted_run / "checkpoints/step-000000006-backup/state.jsonl",
        interrupted_run / "evaluations/notes.txt",
    ]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user content")
    with call_before_step(9, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        train_run("train.save_every=4", resume=True)
    with call_before_step(8, lambda: 1 / 0):
        train_run(resume=True)
    assert {path for path in interrupted_run.glob("*/**/*") if path.is_file()} == set(user_paths)
