"""Times finetune and transformers (default and tuned) on a CPU, with the same examples and settings.

    python scripts/benchmark.py DATA [WORKLOAD...]

DATA contains the datasets' original files, in the directories rte, cola, banking77, stsb, rocstories and race.
All workloads together take over an hour on two cores, and need Linux. docs/speed.md has the method and the results.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from benchmarks.cpu.comparisons import compare_implementations
from benchmarks.cpu.profiling import OPERATOR_GROUPS, measure_time_fractions
from benchmarks.cpu.results import format_results
from benchmarks.cpu.workloads import WORKLOADS
from benchmarks.measurement import run_in_subprocess
from benchmarks.tables import format_table


def print_profiles(names: list[str], data_directory: Path) -> None:
    """Print the time fractions of a step, for each training workload in `names`."""
    rows = []
    for workload in (WORKLOADS[name] for name in names if WORKLOADS[name].kind in ("train", "pretrain")):
        with tempfile.TemporaryDirectory() as work_directory:
            fractions = run_in_subprocess(measure_time_fractions, workload, data_directory, Path(work_directory))
        rows.append([workload.title, *(f"{fraction:.0%}" for fraction in fractions.values())])
    print(format_table(["workload", *OPERATOR_GROUPS, "other"], rows))


def print_comparisons(names: list[str], data_directory: Path, results_path: Path | None) -> None:
    """Run the workloads in `names` that `results_path` does not contain yet, and print the tables."""
    results = json.loads(results_path.read_bytes()) if results_path and results_path.exists() else {}
    for name in (name for name in names if name not in results):
        with tempfile.TemporaryDirectory() as work_directory:
            results[name] = asdict(compare_implementations(WORKLOADS[name], data_directory, Path(work_directory)))
        print(name, results[name], file=sys.stderr)
        if results_path:
            results_path.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}\n\n{format_results(results)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--record", type=Path, help="save each result to this JSON file, and skip those already in it")
    parser.add_argument("--profile", action="store_true", help="print each operator's fraction of a step instead")
    arguments = parser.parse_args()
    if unknown_names := [name for name in arguments.names if name not in WORKLOADS]:
        parser.error(f"unknown WORKLOAD {', '.join(unknown_names)}; choose from {', '.join(WORKLOADS)}")
    names = arguments.names or list(WORKLOADS)
    data_directory = arguments.data_directory.absolute()
    if arguments.profile:
        print_profiles(names, data_directory)
    else:
        print_comparisons(names, data_directory, arguments.record)


if __name__ == "__main__":
    main()
