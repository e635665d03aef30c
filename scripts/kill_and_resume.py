"""Kills a training process with SIGKILL at random times, resumes it, and compares it with an uninterrupted run.

    python scripts/kill_and_resume.py quickstart train.max_steps=12 train.save_every=2 train.eval_every=4

Every second kill waits, after its random delay, until the next save begins.
"""

import argparse
import hashlib
import json
import multiprocessing
import random
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

from finetune.api.training import run_training
from finetune.runs import folder as layout
from finetune.runs.atomic_io import TEMPORARY_PREFIX
from finetune.runs.log import read_log

process_context = multiprocessing.get_context("forkserver")
process_context.set_forkserver_preload(  # so that a process starts in milliseconds
    ["finetune.training.trainer", "finetune.inference.run", "peft", "torch._dynamo", "transformers.models.gpt2"]
)


def start_training(recipe: str, overrides: Sequence[str], run_directory: Path) -> BaseProcess:
    """Start or resume training in a new process, and return once `run_directory` has a manifest."""
    process = process_context.Process(
        target=run_training, args=(run_directory, recipe, overrides, None, None, True, True)
    )
    process.start()
    while process.is_alive() and not (run_directory / layout.MANIFEST_FILE).exists():
        time.sleep(0.001)
    return process


def collect_outputs(process: BaseProcess, run_directory: Path) -> dict[str, object]:
    """Wait for `process`, and return the outputs that resuming must reproduce."""
    process.join()
    if process.exitcode:
        raise RuntimeError(f"Training in {run_directory} exited with code {process.exitcode}.")
    with (run_directory / layout.WEIGHTS_FILE).open("rb") as weights_file:
        return {
            "weights": hashlib.file_digest(weights_file, "sha256").hexdigest(),
            "log": [step | {"seconds": 0} for step in read_log(run_directory)],
            "files": sorted(path.name for path in run_directory.iterdir()),
            **{
                name: json.loads((run_directory / name).read_bytes())
                for name in (layout.METRICS_FILE, layout.MANIFEST_FILE)
            },
        }


def run_trials(
    recipe: str, overrides: Sequence[str], kill_count: int, work_directory: Path
) -> Iterator[tuple[int, bool, list[str]]]:
    """Yield for each kill the logged step count, whether it interrupted a save, and the outputs that then differ."""
    run_directory = work_directory / "run"
    generator = random.Random(0)
    process = start_training(recipe, overrides, run_directory)
    start_time = time.monotonic()
    process.join()
    uninterrupted_seconds = time.monotonic() - start_time
    expected_outputs = collect_outputs(process, run_directory)
    while kill_count:
        shutil.rmtree(run_directory)
        process = start_training(recipe, overrides, run_directory)
        time.sleep(generator.uniform(0, uninterrupted_seconds))
        while kill_count % 2 and process.is_alive() and not any(run_directory.glob(f"{TEMPORARY_PREFIX}*")):
            time.sleep(0.0002)
        process.kill()
        process.join()
        if layout.read_manifest(run_directory).finished:
            continue  # the run finished before the kill
        step_count = len(read_log(run_directory))
        was_saving = any(run_directory.glob(f"{TEMPORARY_PREFIX}*"))
        resumed_outputs = collect_outputs(start_training(recipe, overrides, run_directory), run_directory)
        yield (
            step_count,
            was_saving,
            [name for name in expected_outputs if resumed_outputs[name] != expected_outputs[name]],
        )
        kill_count -= 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", metavar="COUNT", type=int, default=30)
    arguments = parser.parse_args()
    identical_count = interrupted_save_count = 0
    with tempfile.TemporaryDirectory() as work_directory:
        for step_count, was_saving, differences in run_trials(
            arguments.recipe, arguments.overrides, arguments.kills, Path(work_directory)
        ):
            status = f"DIFFERS in {', '.join(differences)}" if differences else "identical"
            print(f"killed after step {step_count}{', during a save' * was_saving}: {status}", flush=True)
            identical_count += not differences
            interrupted_save_count += was_saving
    print(f"{identical_count} of {arguments.kills} identical; {interrupted_save_count} were killed during a save")
    raise SystemExit(identical_count != arguments.kills)


if __name__ == "__main__":
    main()
