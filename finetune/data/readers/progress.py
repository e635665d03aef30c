"""A progress bar for long reads, shown on standard error if that is a terminal."""

import sys
import time
from collections.abc import Iterable, Iterator
from itertools import islice

from finetune.console import create_console, escape_control_characters

DISPLAY_DELAY_SECONDS = 1.0
UPDATE_INTERVAL_ROWS = 200


def track_rows[T](rows: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Return `rows`, with a progress bar that appears after `DISPLAY_DELAY_SECONDS`.

    Args:
        rows: The items to iterate over.
        description: The text before the bar.
        total: The number of items, if it is known.
    """
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _iterate_with_progress(iter(rows), description, total) if is_terminal else rows


def _iterate_with_progress[T](rows: Iterator[T], description: str, total: int | None) -> Iterator[T]:
    display_time = time.monotonic() + DISPLAY_DELAY_SECONDS
    row_count = 0
    while time.monotonic() < display_time:
        batch = list(islice(rows, UPDATE_INTERVAL_ROWS))
        if not batch:
            return
        yield from batch
        row_count += len(batch)

    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.TextColumn("{task.completed:,.0f} rows"),
    )
    with progress.Progress(*columns, console=create_console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task_id = bar.add_task(escape_control_characters(description), total=total, completed=row_count)
        while batch := list(islice(rows, UPDATE_INTERVAL_ROWS)):
            yield from batch
            bar.advance(task_id, len(batch))
