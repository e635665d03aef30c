import os
import signal
import subprocess
import sys

import pytest

from finetune.runs.termination import exit_on_termination
from finetune.training.signals import capture_stop_signals

# Signals itself while the copy of standard input and the partial output both exist.
PREDICT_SCRIPT = """
import os, pathlib, sys
from finetune.cli import main
from finetune.inference import streaming

def send_signal(*_):
    assert len([path for path in pathlib.Path().rglob("*") if path.name in ("rows.txt", "out.csv")]) == 2
    os.kill(os.getpid(), signal_number)

signal_number = int(sys.argv.pop())
streaming.STREAM_BATCH_SIZE, streaming.LogitsRunner.submit_examples = 1, send_signal
main()
"""


@pytest.fixture(autouse=True)
def default_sighup():
    """The suite itself may run under nohup."""
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, handler)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_terminated_predict_leaves_no_temporary_files(trained_run, tmp_path, signal_number):
    arguments = "predict", trained_run().folder, "-", "--out", "out.csv", str(signal_number.value)
    result = subprocess.run(
        [sys.executable, "-c", PREDICT_SCRIPT, *arguments],
        input=b"id,text\n1,a good\n2,a bad\n",
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
    )
    assert result.returncode == 128 + signal_number, result.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_sighup_stays_ignored_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with exit_on_termination(), capture_stop_signals(quiet=True) as received_signals:
        signal.raise_signal(signal.SIGHUP)
    assert received_signals == []
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def test_sighup_saves_a_checkpoint_after_the_terminal_has_closed(make_recipe, tmp_path):
    controller_descriptor, terminal_descriptor = os.openpty()
    arguments = "train", make_recipe(), "train.epochs=10000", "--out", tmp_path / "run"
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-m", "finetune", *arguments],
        stdout=terminal_descriptor,
        stderr=terminal_descriptor,
        env=environment,
    ) as process:
        os.close(terminal_descriptor)
        output = b""
        while b"validation accuracy" not in output or b"tokens/s" not in output:
            output += os.read(controller_descriptor, 4096)
        os.close(controller_descriptor)
        process.send_signal(signal.SIGHUP)
        try:
            assert process.wait(timeout=120) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert len(list((tmp_path / "run" / "checkpoints").glob("step-*"))) == 1
