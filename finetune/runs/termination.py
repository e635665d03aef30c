"""Converts termination signals into an exception, so that temporary files are removed before the process exits."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

CLEANUP_TIMEOUT_SECONDS = 5  # a repeated signal is ignored for this long: a closing terminal sends SIGHUP twice


def get_termination_signals() -> list[signal.Signals]:
    """Return SIGTERM, and SIGHUP unless the platform lacks it or the process ignores it, as under nohup."""
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        return [signal.SIGTERM, signal.SIGHUP]
    return [signal.SIGTERM]


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Raise `SystemExit(128 + signal number)` on a termination signal that has the default handler."""
    cleanup_deadline = 0.0

    def raise_system_exit(signal_number: int, _: object) -> None:
        nonlocal cleanup_deadline
        if time.monotonic() > cleanup_deadline:
            cleanup_deadline = time.monotonic() + CLEANUP_TIMEOUT_SECONDS
            raise SystemExit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        signal_number
        for signal_number in get_termination_signals()
        if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    for signal_number in signal_numbers:
        signal.signal(signal_number, raise_system_exit)
    try:
        yield
    finally:
        if not cleanup_deadline:  # after a signal, the handler stays to protect the finalizers that run at exit
            for signal_number in signal_numbers:
                signal.signal(signal_number, signal.SIG_DFL)
