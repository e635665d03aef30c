"""Times finetune through its command line and its Python API, each in its own process."""

import math
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import finetune
from benchmarks.cpu.measurement import Timing, measure_throughput, read_peak_gb
from benchmarks.measurement import run_in_subprocess
from benchmarks.recipes import prepare_job, write_jsonl
from finetune.runs.log import read_log

FINETUNE_COMMAND = [sys.executable, "-m", "finetune"]
POLL_SECONDS = 0.03


class ProcessUsage(NamedTuple):
    seconds: float
    peak_gb: float


def _start_process(command: list[object]) -> subprocess.Popen:
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)


def _wait_until(process: subprocess.Popen, condition: Callable[[], bool] = lambda: False) -> ProcessUsage:
    """Wait until `process` exits or `condition()` is true. Raise CalledProcessError if it fails."""
    start_time = time.perf_counter()
    peak_gb = 0.0
    while process.poll() is None and not condition():
        peak_gb = max(peak_gb, read_peak_gb(process.pid))
        time.sleep(POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return ProcessUsage(time.perf_counter() - start_time, peak_gb)


def run_command(command: list[object], output_path: Path | None = None) -> ProcessUsage:
    """Run `command` until it exits, or until it has written to `output_path`, which is deleted first."""
    if output_path:
        output_path.unlink(missing_ok=True)

    def has_output() -> bool:
        return output_path is not None and output_path.exists() and output_path.stat().st_size > 0

    with _start_process(command) as process:
        try:
            return _wait_until(process, has_output)
        finally:
            process.kill()


class TrainingProcess:
    """A real training run, suspended between epochs while other implementations are timed.

    Args:
        interface: Whether the run is started by the command line or by the Python function.
        subcommand: `train` or `pretrain`.
        recipe_path: The recipe. The run directory is created in the same directory.
        timed_epoch_count: The number of later `measure_epoch` calls. One warm-up epoch runs here.
    """

    def __init__(
        self, interface: Literal["command", "python"], subcommand: str, recipe_path: Path, timed_epoch_count: int
    ) -> None:
        job = prepare_job(recipe_path, is_pretraining=subcommand == "pretrain")
        self.run_directory = recipe_path.parent / interface
        self.example_count = len(job.train_examples)
        self.steps_per_epoch = math.ceil(self.example_count / job.recipe.train.batch_size)
        self.global_step, self.peak_gb = 0, 0.0
        overrides = [f"train.epochs={1 + timed_epoch_count}", "train.eval_every=1000000"]
        program = f"import finetune, sys; finetune.{subcommand}(sys.argv[1], sys.argv[2:4], out=sys.argv[5])"
        launcher = [*FINETUNE_COMMAND, subcommand] if interface == "command" else [sys.executable, "-c", program]
        self.process = _start_process([*launcher, recipe_path, *overrides, "--out", self.run_directory])
        self.measure_epoch()

    def measure_epoch(self) -> Timing:
        """Resume the process for one epoch."""
        self.global_step += self.steps_per_epoch
        self.process.send_signal(signal.SIGCONT)
        seconds, self.peak_gb = _wait_until(self.process, lambda: len(read_log(self.run_directory)) >= self.global_step)
        self.process.send_signal(signal.SIGSTOP)
        return Timing(self.example_count / seconds, self.peak_gb)

    def finish_run(self) -> float:
        """Resume the process, and wait for it to evaluate, save and exit. Return its peak memory in GB."""
        self.process.send_signal(signal.SIGCONT)
        return max(self.peak_gb, _wait_until(self.process).peak_gb)


def measure_command_prediction(run_directory: Path, rows: list[dict], precision: str) -> Timing:
    """Time `finetune predict`, minus its time for one row, since other implementations exclude loading."""

    def predict_rows(selected_rows: list[dict]) -> ProcessUsage:
        input_path = write_jsonl(run_directory.with_name("rows.jsonl"), selected_rows)
        return run_command([*FINETUNE_COMMAND, "predict", run_directory, input_path, "--precision", precision])

    startup_usage = predict_rows(rows[:1])
    total_usage = predict_rows(rows)
    if total_usage.seconds <= startup_usage.seconds:
        raise RuntimeError(
            f"Predicting {len(rows)} rows took {total_usage.seconds:.2f} s, and one row {startup_usage.seconds:.2f} s: "
            "start-up noise exceeds the prediction time."
        )
    return Timing((len(rows) - 1) / (total_usage.seconds - startup_usage.seconds), total_usage.peak_gb)


def measure_python_prediction(run_directory: Path, row_batches: list[list[dict]], precision: str) -> Timing:
    """Time one `Run.predict` call for each of `row_batches`, with the model loaded."""
    return run_in_subprocess(_measure_prediction, run_directory, row_batches, precision)


def _measure_prediction(run_directory: Path, row_batches: list[list[dict]], precision: str) -> Timing:
    run = finetune.load(run_directory, precision=precision)
    run.predict(row_batches[0][:1])
    return measure_throughput(lambda: [run.predict(rows) for rows in row_batches], sum(map(len, row_batches)))
