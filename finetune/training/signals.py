"""Defers SIGINT, SIGTERM and SIGHUP until the trainer has saved a checkpoint."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from finetune.console import discard_output
from finetune.runs.termination import get_termination_signals

STDERR_DESCRIPTOR = 2
STOP_MESSAGE = b"\nStopping after this step, to save a checkpoint. Press Ctrl-C again to stop immediately.\n"


@contextmanager
def capture_stop_signals(quiet: bool) -> Iterator[list[int]]:
    """Record stop signals instead of exiting. A second SIGINT raises `KeyboardInterrupt`.

    Args:
        quiet: Whether to omit the message that acknowledges the first signal.

    Yields:
        The list that signal numbers are appended to. It stays empty outside the main thread.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        if not (received_signals or quiet):
            try:
                os.write(STDERR_DESCRIPTOR, STOP_MESSAGE)  # buffered streams are not reentrant
            except OSError:  # the terminal is closed
                discard_output(STDERR_DESCRIPTOR)
        received_signals.append(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [signal.SIGINT, *get_termination_signals()] if is_main_thread else []
    previous_handlers = {signal_number: signal.signal(signal_number, record_signal) for signal_number in signal_numbers}
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
