"""Times reading and tokenizing synthetic rows, as training does before it loads any weights.

python scripts/benchmark_reading.py --rows 100000 1000000 --words 30
"""

import argparse
import csv
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.recipe.registry import find_recipe


def write_csv(path: Path, row_count: int, mean_word_count: int) -> None:
    """Write random sequences of the quickstart's words, so that all texts differ."""
    with find_recipe("quickstart").with_suffix(".csv").open(encoding="utf-8") as file:
        vocabulary = [word for row in csv.DictReader(file) for word in row["text"].split()]
    generator = random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for row_id in range(row_count):
            text = " ".join(
                generator.choices(vocabulary, k=generator.randint(mean_word_count // 2, 3 * mean_word_count // 2))
            )
            writer.writerow([row_id, text, f"class {generator.randrange(50)}"])


def measure_reading(path: Path, model: str) -> tuple[int, float, float]:
    """Return the token count, the seconds and the peak memory in GB of preparing a job from `path`."""
    start_time = time.perf_counter()
    job = prepare_finetuning_job({"model": model, "task": "classification", "data": {"train": path}})
    seconds = time.perf_counter() - start_time
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return sum(split.examples.token_count for split in job.splits.values()), seconds, peak_bytes / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--words", type=int, default=30, help="the mean number of words in a row")
    parser.add_argument("--model", default="openai-community/gpt2")
    arguments = parser.parse_args()
    print("| rows | file MB | tokens | seconds | peak GB |\n|---|---|---|---|---|")
    for row_count in arguments.rows:
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            write_csv(path := Path(temporary_directory, "rows.csv"), row_count, arguments.words)
            token_count, seconds, peak_gb = pool.submit(measure_reading, path, arguments.model).result()
            file_mb = path.stat().st_size / 1e6
            print(f"| {row_count:,} | {file_mb:.0f} | {token_count:,} | {seconds:.1f} | {peak_gb:.2f} |", flush=True)


if __name__ == "__main__":
    main()
