"""Generates the table of the paper's tasks in docs/results.md from run directories.

Runs take hours and are large, so docs/results.json stores a record of each. A record is used while its settings match
its recipe's. The script prints the commands of the runs that are still missing.
"""

import argparse
import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tables import format_table

from finetune.recipe import Recipe, TrainConfig, load_recipe
from finetune.runs.folder import StoredRun, list_seed_directories
from finetune.runs.log import read_log

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
HEADER = ["recipe", "backbone", "split", "metric", "mean ± deviation", "seeds", "minutes", "published", "its split"]
IGNORED_SETTINGS = {
    "seed",
    "device",
    "token_budget",
    "save_every",
    "save_minutes",
    "keep_checkpoints",
    "tensorboard",
    "wandb",
    "mlflow",
    "parallel",
    "precision",
    "compile",
}
DEFAULT_SETTINGS = {f"train.{key}": value for key, value in TrainConfig().model_dump(mode="json").items()}


@dataclass(frozen=True)
class PaperTask:
    name: str
    train_row_count: int  # distinguishes a full run from one on a sample or on another task
    metric: str
    published_score: float
    seed_count: int = 1
    split: str = "validation"
    override: str = ""  # reduces the training time where the paper's settings would take hours


TASKS = [
    PaperTask("story_cloze", 1497, "accuracy", 86.5, seed_count=3, split="test"),
    PaperTask("rte", 2490, "accuracy", 56.0, seed_count=3),
    PaperTask("mrpc", 3668, "f1", 82.3),
    PaperTask("stsb", 5749, "pearson", 82.0),
    PaperTask("cola", 8551, "matthews", 45.4),
    PaperTask("sst2", 67349, "accuracy", 91.3, override="train.epochs=1"),
]
PUBLISHED_WITHOUT_LM_LOSS = {"rte": 54.4, "cola": 47.9}  # the paper's ablation


@dataclass(frozen=True)
class ResultRow:
    task: PaperTask
    command: str  # a recipe and its overrides
    published_score: float | None = None

    @property
    def recipe(self) -> Recipe:
        name, *overrides = self.command.split()
        return load_recipe(name, overrides)

    def matches_record(self, record: dict) -> bool:
        """Return whether `record` is a run of this row. Keys that the recipe leaves unresolved match any value."""
        expected_settings = {key: value for key, value in get_settings(self.recipe).items() if value is not None}
        unset_keys = {key for key in ("train.max_steps", "train.patience", "lora.rank") if key not in expected_settings}
        actual_settings = DEFAULT_SETTINGS | record["settings"]  # an older record lacks the keys added since
        has_extra_settings = any(map(actual_settings.get, unset_keys))
        has_settings = expected_settings.items() <= actual_settings.items() and not has_extra_settings
        return has_settings and record["rows"] == self.task.train_row_count


def build_rows() -> list[ResultRow]:
    """Return the rows of the table, in order."""
    rows = []
    for task in TASKS:
        paper_command = f"gpt1/{task.name} {task.override}".strip()
        rows.append(ResultRow(task, paper_command, task.published_score))
        if task.name in PUBLISHED_WITHOUT_LM_LOSS:
            rows.append(ResultRow(task, f"{paper_command} train.lm_weight=0", PUBLISHED_WITHOUT_LM_LOSS[task.name]))
            rows.append(ResultRow(task, f"{paper_command} model=preset:gpt1"))
        rows.append(ResultRow(task, task.name))
        if task.name == "rte":
            rows.append(ResultRow(task, "rte train.lm_weight=0"))
    return rows


def get_settings(recipe: Recipe) -> dict:
    """Return the keys of `recipe` that determine a score, with their values."""
    prefixes = ("model", "train.", "lora.", "architecture.")
    return {
        key: value
        for key, value in recipe.iter_flat_items()
        if key.startswith(prefixes) and key.removeprefix("train.") not in IGNORED_SETTINGS
    }


def read_record(run_directory: Path) -> dict:
    """Return the record of a finished run."""
    run = StoredRun.open(run_directory)
    log = read_log(run_directory)
    if not run.manifest.finished:
        raise SystemExit(f"{run_directory} is unfinished.")
    seconds_per_token = statistics.median(step["seconds"] / step["tokens"] for step in log)  # robust to pauses
    return {
        "settings": get_settings(run.recipe),
        "seed": run.recipe.train.seed,
        "rows": sum(step["examples"] for step in log if step["epoch"] == 1),
        "minutes": round(seconds_per_token * sum(step["tokens"] for step in log) / 60, 1),
        "metrics": run.metrics,
    }


def format_results(records: list[dict]) -> str:
    """Return the Markdown table of `records`."""
    table_rows = []
    for row in build_rows():
        task = row.task
        matching_records = list(filter(row.matches_record, records))
        measured_cells = ["not measured", "", ""]
        if matching_records:
            scores = [100 * record["metrics"][task.split][task.metric] for record in matching_records]
            deviation = f" ± {statistics.stdev(scores):.1f}" if len(matching_records) > 1 else ""
            minutes = statistics.fmean(record["minutes"] for record in matching_records)
            measured_cells = [
                f"{statistics.fmean(scores):.1f}{deviation}",
                str(len(matching_records)),
                f"{minutes:.0f}",
            ]
        published_cells = [f"{row.published_score:.1f}", "test"] if row.published_score else ["", ""]
        model_name = row.recipe.model.rpartition("/")[2]
        table_rows.append([f"`{row.command}`", model_name, task.split, task.metric, *measured_cells, *published_cells])
    return format_table(HEADER, table_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, help="finished runs, or directories that --seeds wrote")
    run_directories = [
        run_directory for path in parser.parse_args().runs for run_directory in list_seed_directories(path) or [path]
    ]
    records_path = DOCS_DIRECTORY / "results.json"
    page_path = DOCS_DIRECTORY / "results.md"
    records = json.loads(records_path.read_bytes())
    for run_directory in run_directories:
        record = read_record(run_directory)
        if not any(row.matches_record(record) for row in build_rows()):
            raise SystemExit(f"{run_directory} matches no row of the table in its training row count and settings.")
        records = [
            stored_record
            for stored_record in records
            if any(stored_record[key] != record[key] for key in ("settings", "rows", "seed"))
        ]
        records.append(record)
    records_path.write_text(json.dumps(records, indent=1) + "\n", encoding="utf-8")
    table_pattern = re.compile(rf"^\| {re.escape(' | '.join(HEADER))} \|\n(\|.*\n)*", re.MULTILINE)
    page_path.write_text(
        table_pattern.sub(format_results(records), page_path.read_text(encoding="utf-8")), encoding="utf-8"
    )
    for row in build_rows():
        recorded_seeds = {record["seed"] for record in filter(row.matches_record, records)}
        for seed in sorted(set(range(row.task.seed_count)) - recorded_seeds):
            print(f"finetune train {row.command} train.seed={seed} --data-dir DIR --out RUN")


if __name__ == "__main__":
    main()
