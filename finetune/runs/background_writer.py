"""Runs file writes in order on a background thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

MAX_PENDING_WRITES = 16


class BackgroundWriter:
    """A bounded FIFO queue of writes, used from one thread.

    After a write fails, all later ones are skipped. The writes that completed are therefore always a prefix of those
    submitted, so a file may refer to any file that was submitted before it.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="finetune-writer")
        self._futures: deque[Future[None]] = deque()
        self._error: BaseException | None = None

    def submit(self, write: Callable[[], object]) -> Future[None]:
        """Queue `write`, blocking while the queue is full. The future completes even if `write` fails or is skipped."""
        if len(self._futures) >= MAX_PENDING_WRITES:
            self._futures.popleft().result()
        self._futures.append(self._executor.submit(self._run_write, write))
        return self._futures[-1]

    def raise_if_failed(self) -> None:
        """Raise the exception of the write that failed, if there is one. Does not block."""
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Block until the queue is empty, then raise the exception of any write that failed."""
        while self._futures:
            self._futures.popleft().result()
        self.raise_if_failed()

    def close(self) -> None:
        """Complete the queued writes without raising their errors, and stop the thread."""
        self._executor.shutdown()

    def _run_write(self, write: Callable[[], object]) -> None:
        if self._error is None:
            try:
                write()
            except BaseException as error:  # raised again on the submitting thread
                self._error = error
