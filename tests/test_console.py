import io
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from finetune.console import ProgressReporter, log_info, log_warning, silence_progress


def test_info_is_printed_once_when_root_logger_has_handler(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    log_info("100% [red]done\x1b[2J")
    assert capsys.readouterr() == ("", "100% [red]done\\u001b[2J\n")


def test_application_handler_replaces_console_output(capsys, monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(logging.getLogger("finetune.progress"), "handlers", [logging.StreamHandler(stream)])
    log_info("step 1")
    assert stream.getvalue() == "step 1\n"
    assert capsys.readouterr().err == ""


def test_silence_progress_suppresses_info_but_not_warnings(capsys, caplog):
    with silence_progress(), silence_progress(False), ProgressReporter(1) as progress:
        log_info("hidden")
        progress.update(1, "hidden")
        log_warning("warning")
    assert capsys.readouterr().err == ""
    assert caplog.messages == ["warning"]


def test_silence_progress_ends_after_exception(capsys):
    with pytest.raises(RuntimeError), silence_progress():
        raise RuntimeError
    log_info("visible")
    assert capsys.readouterr().err == "visible\n"


def test_silence_progress_does_not_affect_running_thread(capsys):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(log_info, "before").result()
        with silence_progress():
            executor.submit(log_info, "during").result()
    assert capsys.readouterr().err == "before\nduring\n"


def test_record_step_reports_throughput_and_remaining_time(capsys):
    with ProgressReporter(total_steps=61) as progress:
        progress.record_step(1, loss=0.5, token_count=3000, seconds=2.0)
    assert capsys.readouterr().err == "step 1/61  loss 0.500  1,500 tokens/s  0:02:00 left\n"


def test_info_erases_and_redraws_progress_bar_on_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    with ProgressReporter(total_steps=2) as progress:
        progress.update(1, "halfway")
        capsys.readouterr()
        log_info("message")
        before_message, _, after_message = capsys.readouterr().err.partition("message\n")
    assert before_message.endswith("\x1b[2K")  # the erase-line control sequence
    assert "halfway" in after_message
