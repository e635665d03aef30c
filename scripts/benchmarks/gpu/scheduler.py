"""Runs benchmarks in worker processes: all warm up in parallel, then each is measured while the others are idle."""

import multiprocessing
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Protocol

import psutil


class Benchmark(Protocol):
    """One implementation of one workload. It is pickled to its worker before `warm_up`."""

    def warm_up(self) -> None:
        """Prepare and compile, in parallel with other benchmarks. Keep little GPU memory afterwards."""

    def run_measurement(self) -> dict:
        """Return the measurements. No other benchmark runs during this call."""


def _run_worker(benchmark: Benchmark, connection: Connection) -> None:
    try:
        start_time = time.perf_counter()
        benchmark.warm_up()
        connection.send({"warmup_seconds": time.perf_counter() - start_time})
        connection.recv()
        connection.send(benchmark.run_measurement())
    except Exception:  # reported as the benchmark's result
        connection.send({"error": traceback.format_exc()})


class _Worker:
    """The process of one benchmark."""

    def __init__(self, benchmark: Benchmark) -> None:
        context = multiprocessing.get_context("forkserver")
        self.connection, worker_connection = context.Pipe()
        self.process = context.Process(target=_run_worker, args=(benchmark, worker_connection))
        self.process.start()
        worker_connection.close()

    def receive_result(self, phase: str, timeout: float) -> dict:
        """Return the worker's next message, or an `error` if it exits or sends none within `timeout` seconds."""
        if not self.connection.poll(max(0, timeout)):
            return {"error": f"The {phase} timed out."}
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return {"error": f"The worker exited with code {self.process.exitcode} during the {phase}."}

    def run_measurement(self, timeout: float) -> dict:
        """Start the measurement, and return its result."""
        with suppress(ConnectionError):  # receive_result reports the exit code
            self.connection.send(None)
        return self.receive_result("measurement", timeout)

    def kill(self) -> None:
        """Kill the process and its descendants, which releases their GPU memory."""
        if self.process.is_alive():
            with suppress(psutil.NoSuchProcess):
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        descendant.kill()
            self.process.kill()
        self.process.join()


def run_benchmarks[B: Benchmark](
    benchmarks: Sequence[B], warmup_timeout: float, measurement_timeout: float
) -> Iterator[tuple[B, dict]]:
    """Run each benchmark in its own process.

    Args:
        benchmarks: In the order of measurement.
        warmup_timeout: Seconds for all warm-ups together, after which unfinished workers are killed.
        measurement_timeout: Seconds for each measurement.

    Yields:
        Each benchmark with its result. After an exception, a crash or a timeout the result has the key `error`, and
        the other benchmarks continue.
    """
    workers = []
    try:
        workers.extend(map(_Worker, benchmarks))
        deadline = time.monotonic() + warmup_timeout
        ready_workers = []
        for benchmark, worker in zip(benchmarks, workers, strict=True):
            warmup_result = worker.receive_result("warm-up", deadline - time.monotonic())
            if "error" in warmup_result:
                worker.kill()
                yield benchmark, warmup_result
            else:
                ready_workers.append((benchmark, worker, warmup_result))
        for benchmark, worker, warmup_result in ready_workers:
            result = worker.run_measurement(measurement_timeout)
            worker.kill()
            yield benchmark, warmup_result | result
    finally:
        for worker in workers:
            worker.kill()
