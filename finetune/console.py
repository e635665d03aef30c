"""Log messages and progress bars on standard error, and escaping of users' text for terminals.

Warnings go to the `finetune` logger, which propagates to the root logger. Progress messages go to the
`finetune.progress` logger, which has its own handler so that they are visible without any logging configuration.
"""

import json
import logging
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import IO, TYPE_CHECKING, Any, Self, cast

if TYPE_CHECKING:  # importing rich advances the global `random` state, so it is deferred until there is output
    from rich.console import Console

PROGRESS_LOG_INTERVAL_SECONDS = 15
THROUGHPUT_WINDOW_STEPS = 20
PROGRESS_BAR_WIDTH = 20
PROGRESS_BAR_REFRESH_SECONDS = 0.1  # rendering takes a large fraction of a GPU step
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_is_silenced = ContextVar("is_silenced", default=False)
_progress_bar_console: "ContextVar[Console | None]" = ContextVar("progress_bar_console", default=None)


def escape_control_characters(text: str) -> str:
    """Replace terminal control characters in `text` with Unicode escapes. JSON text keeps its parsed value."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_json(content: object) -> str:
    """Serialize `content` as one line of JSON that is safe to print to a terminal."""
    return escape_control_characters(json.dumps(content, ensure_ascii=False, default=str))


def format_omissions(example_count: int, truncated_count: int, unlabeled_count: int = 0, empty_count: int = 0) -> str:
    """Summarize the truncated, unlabeled and empty rows of a split. Return an empty string if there are none."""
    omissions = []
    if truncated_count:
        omissions.append(f"{truncated_count:,} of {example_count:,} examples truncated")
    if unlabeled_count:
        omissions.append(f"{unlabeled_count:,} rows skipped for having no label")
    if empty_count:
        omissions.append(f"{empty_count:,} rows have no text")
    return "; ".join(omissions)


def discard_output(descriptor: int) -> None:
    """Redirect a file descriptor to the null device, so that later writes and the flush at exit succeed."""
    with open(os.devnull, "wb") as null_device:  # noqa: PTH123 (os.devnull is not a path on Windows)
        os.dup2(null_device.fileno(), descriptor)


def create_console(stderr: bool = False) -> "Console":
    """Create a rich console that does not interpret markup or emoji codes in users' text."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class _ProgressStream:
    """Discards output after a write error: a closed terminal or pipe must not abort training before it saves."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            discard_output(self.stream.fileno())
        return len(text)


def _create_progress_console() -> "Console":
    console = create_console(stderr=True)
    console.file = cast(IO[str], _ProgressStream(console.file))
    return console


class _ProgressHandler(logging.Handler):
    """Writes records to standard error, above the progress bar if one is displayed."""

    def emit(self, record: logging.LogRecord) -> None:
        console = _progress_bar_console.get() or _create_progress_console()
        console.print(self.format(record), soft_wrap=True)


_package_logger = logging.getLogger("finetune")
_progress_logger = logging.getLogger("finetune.progress")
_progress_logger.setLevel(_progress_logger.level or logging.INFO)  # keeps a level that was set before this import
_progress_logger.addHandler(_ProgressHandler())
_progress_logger.propagate = False  # a handler on the root logger would print each message again


def log_info(message: str) -> None:
    """Log a progress message, unless `silence_progress` is in effect."""
    if not is_progress_silenced():
        _progress_logger.info(escape_control_characters(message))


def log_warning(message: str) -> None:
    """Log a warning, unless `message` is empty. `silence_progress` does not affect warnings."""
    if message:
        _package_logger.warning(escape_control_characters(message))


@contextmanager
def silence_progress(enabled: bool = True) -> Iterator[None]:
    """If `enabled`, suppress `log_info` and `ProgressReporter` in this thread for the duration of the context."""
    token = _is_silenced.set(enabled or is_progress_silenced())
    try:
        yield
    finally:
        _is_silenced.reset(token)


def is_progress_silenced() -> bool:
    """Return whether `silence_progress` is in effect."""
    return _is_silenced.get()


class ProgressReporter:
    """A context manager that shows a progress bar on a terminal, and logs periodic messages elsewhere.

    Args:
        total_steps: The step at which the task is complete.
    """

    def __init__(self, total_steps: int) -> None:
        from rich import progress

        self.total_steps = total_steps
        self.recent_token_counts: deque[int] = deque(maxlen=THROUGHPUT_WINDOW_STEPS)
        self.recent_durations: deque[float] = deque(maxlen=THROUGHPUT_WINDOW_STEPS)
        self.last_update_time = -float("inf")
        console = _create_progress_console()
        self.bar = progress.Progress(
            progress.BarColumn(PROGRESS_BAR_WIDTH),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=is_progress_silenced() or not console.is_interactive,
        )
        self.task_id = self.bar.add_task("starting", total=total_steps)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        if not self.bar.disable:
            self._exit_stack.enter_context(self.bar)
            token = _progress_bar_console.set(self.bar.console)
            self._exit_stack.callback(_progress_bar_console.reset, token)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def record_step(self, step: int, loss: float, token_count: int, seconds: float) -> None:
        """Report a training step's loss, with the recent throughput and the estimated remaining time."""
        self.recent_token_counts.append(token_count)
        self.recent_durations.append(seconds)
        window_seconds = sum(self.recent_durations)
        tokens_per_second = sum(self.recent_token_counts) / window_seconds
        seconds_per_step = window_seconds / len(self.recent_durations)
        remaining_time = timedelta(seconds=round((self.total_steps - step) * seconds_per_step))
        throughput = f"{tokens_per_second:,.0f} tokens/s"
        self.update(step, f"step {step}/{self.total_steps}  loss {loss:.3f}  {throughput}  {remaining_time} left")

    def update(self, step: int, description: str) -> None:
        """Periodically, and at the last step, set the bar to `step`. Without a bar, log `description`."""
        interval = PROGRESS_LOG_INTERVAL_SECONDS if self.bar.disable else PROGRESS_BAR_REFRESH_SECONDS
        if step != self.total_steps and time.monotonic() - self.last_update_time < interval:
            return
        self.last_update_time = time.monotonic()
        if self.bar.disable:
            log_info(description)
        else:
            self.bar.update(self.task_id, completed=step, description=description, refresh=True)
