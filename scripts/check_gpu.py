"""Checks and times finetune on a GPU, with random weights and synthetic text. It needs no network.

    python scripts/check_gpu.py check [NAME...]
    python scripts/check_gpu.py time [NAME...]

Without a GPU it runs at tiny sizes, which tests the script and measures nothing. It continues after a failure.
docs/gpu.md explains the output.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # read when the libraries are imported

import torch
import transformers
from benchmarks.gpu import checks, suite, workloads
from benchmarks.gpu.common import BenchmarkOptions
from benchmarks.measurement import run_in_subprocess

PRELOADED_MODULES = ["torch", "sklearn.metrics"]  # others initialize CUDA, which a forked process then cannot use
COMPILE_MODES = ("false", "auto", "true")


def run_check(name: str, work_directory: Path, device: str) -> bool:
    """Run one check, print its result, and return whether it passed. On a GPU it gets its own CUDA context."""
    arguments = (name, Path(tempfile.mkdtemp(dir=work_directory)), device)
    try:
        if device == "cuda":
            summary = run_in_subprocess(checks.run_check, *arguments, start_method="forkserver")
        else:
            summary = checks.run_check(*arguments)
    except Exception:  # reported, so that the other checks continue
        print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ok {name}: {summary}", flush=True)
    return True


def run_checks(arguments: argparse.Namespace, work_directory: Path, device: str) -> list[bool]:
    """Run the selected checks in parallel, and return whether each passed."""
    worker_count = os.cpu_count() if device == "cuda" else 1
    with ThreadPoolExecutor(worker_count) as pool:
        return list(pool.map(lambda name: run_check(name, work_directory, device), arguments.names or checks.CASES))


def run_timings(arguments: argparse.Namespace, work_directory: Path, device: str, environment: dict) -> list[bool]:
    """Run the selected benchmarks, and return whether each completed."""
    default_implementations = suite.IMPLEMENTATIONS if device == "cuda" else (workloads.FINETUNE, workloads.UNCOMPILED)
    implementations = arguments.implementations or default_implementations
    compile_modes = (device == "cuda" and arguments.compile) or ["auto"]
    options = BenchmarkOptions(device, work_directory, tuple(arguments.overrides), arguments.profile)
    benchmarks = [
        benchmark
        for name in arguments.names or suite.WORKLOAD_GROUPS
        for benchmark in suite.build_benchmarks(name, implementations, compile_modes, options)
    ]
    results = suite.run_suite(benchmarks, environment, arguments.output, arguments.warmup_timeout, arguments.timeout)
    return ["error" not in result for result in results]


def parse_arguments() -> argparse.Namespace:
    """Return the command line's arguments. Exit with status 2 if they are invalid."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    check_parser = actions.add_parser("check", help="compare losses and gradients with an fp32 reference")
    time_parser = actions.add_parser("time", help="time finetune and tuned transformers")
    for action_parser, names in ((check_parser, checks.CASES), (time_parser, suite.WORKLOAD_GROUPS)):
        action_parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(names)}")
        action_parser.add_argument("--work-directory", type=Path, help="keep the generated models here, and reuse them")
        action_parser.set_defaults(known_names=names)
    time_parser.add_argument("--compile", nargs="+", choices=COMPILE_MODES, help="train.compile (default: auto)")
    time_parser.add_argument("--implementations", nargs="+", choices=suite.IMPLEMENTATIONS, help="default: all")
    time_parser.add_argument(
        "--overrides", nargs="+", default=[], metavar="KEY=VALUE", help="recipe overrides for finetune's training"
    )
    time_parser.add_argument("--output", type=Path, metavar="FILE", help="write the results to this JSON file")
    time_parser.add_argument("--profile", type=Path, metavar="DIR", help="append kernel times to DIR/kernels.txt")
    time_parser.add_argument("--warmup-timeout", type=float, default=240, metavar="SECONDS", help="for each group")
    time_parser.add_argument("--timeout", type=float, default=150, metavar="SECONDS", help="for each measurement")
    arguments = parser.parse_args()
    if unknown_names := [name for name in arguments.names if name not in arguments.known_names]:
        parser.error(f"unknown NAME {', '.join(unknown_names)}; choose from {', '.join(arguments.known_names)}")
    if arguments.action == "time" and arguments.output and not arguments.output.parent.is_dir():
        parser.error(f"--output: the directory {arguments.output.parent} does not exist")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    environment = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in environment.items()), flush=True)
    # Without CUDA, the fork server can safely import everything once.
    cpu_modules = ["benchmarks.gpu.suite", "torch._dynamo"] if device == "cpu" else []
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES + cpu_modules)
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["FINETUNE_CACHE"] = temporary_directory
        work_directory = (arguments.work_directory or Path(temporary_directory)).absolute()
        work_directory.mkdir(parents=True, exist_ok=True)
        if arguments.action == "check":
            pass_flags = run_checks(arguments, work_directory, device)
        else:
            pass_flags = run_timings(arguments, work_directory, device, environment)
    print(f"{sum(pass_flags)} of {len(pass_flags)} passed")
    sys.exit(not all(pass_flags))


if __name__ == "__main__":
    main()
