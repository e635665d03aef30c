"""Formats and prints the output of the commands."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from finetune.api.summary import TrainingSummary, get_report_path
from finetune.console import create_console, escape_control_characters, format_json

if TYPE_CHECKING:
    from finetune.api.comparison import RunComparison
    from finetune.api.seeds import SeedStatistics
    from finetune.metrics.evaluation import EvaluationResult

MAX_METRIC_COLUMNS = 5  # per table, so that their names fit in 80 characters
MAX_PRINTED_DISAGREEMENTS = 10
MAX_CELL_LENGTH = 120  # characters


def print_text(text: str) -> None:
    """Print `text` with terminal control characters escaped."""
    print(escape_control_characters(text))


def print_stream(text_chunks: Iterable[str]) -> None:
    """Print each chunk as soon as it is available, then a newline."""
    for chunk in text_chunks:
        print(escape_control_characters(chunk), end="", flush=True)
    print()


def print_json(content: Mapping[str, Any]) -> None:
    """Print `content` as one line of JSON."""
    print(format_json(content))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a borderless table."""
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(escape_control_characters(str(cell)) for cell in row))
    create_console().print(table)


def prompt_for_option(question: str, options: Sequence[str]) -> int:
    """Ask on standard error which of `options` applies, and return its index."""
    from rich.prompt import IntPrompt

    console = create_console(stderr=True)
    numbered_options = [f"  {number}. {option}" for number, option in enumerate(options, 1)]
    console.print(escape_control_characters("\n".join([question, *numbered_options])), soft_wrap=True)
    numbers = [str(number) for number in range(1, len(options) + 1)]
    return IntPrompt.ask("Option", choices=numbers, console=console) - 1


def print_proposal(recipe_path: Path, summary: str) -> None:
    """Print a proposed recipe, the summary of its data and the next commands."""
    quoted_path = shlex.quote(str(recipe_path))
    print_text(recipe_path.read_text(encoding="utf-8"))
    print_text(f"{summary}\n")
    print_text(f"wrote {recipe_path}. Next: finetune inspect {quoted_path}, then finetune train {quoted_path}")


def print_metrics(results: Mapping[str, "EvaluationResult"], as_json: bool = False) -> None:
    """Print each split's metrics as JSON, or as a table with confidence intervals and baselines."""
    from finetune.metrics.builtin import format_interval, format_metric

    if as_json:
        print_json({split: result.metrics for split, result in results.items()})
        return
    for split_index, (split, result) in enumerate(results.items()):
        rows = []
        for metric, value in result.metrics.items():
            baselines = [
                format_metric(baseline[metric], metric) if metric in baseline else ""
                for baseline in (result.baseline, result.linear_baseline)
            ]
            interval = format_interval(result.intervals.get(metric, ()), metric)
            rows.append([metric, format_metric(value, metric), interval, *baselines])
        header = [split, "model", "95% interval", "majority baseline", "TF-IDF"]
        nonempty_indices = [index for index in range(len(header)) if any(row[index] for row in rows)]
        if split_index:
            print_text("")
        print_table(
            [header[index] for index in nonempty_indices], [[row[index] for index in nonempty_indices] for row in rows]
        )


def print_checkpoints(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print the result of `finetune.checkpoints`, with one row per step."""
    from finetune.metrics.builtin import format_metric

    for table_index, metric_names in enumerate(batched(rows[0]["metrics"], MAX_METRIC_COLUMNS)):
        if table_index:
            print_text("")
        table_rows = [
            [
                f"{row['step']}{'*' if row['selected'] else ''}",
                *(format_metric(row["metrics"][name], name) if name in row["metrics"] else "" for name in metric_names),
            ]
            for row in rows
        ]
        print_table(["step", *(name.replace("_", " ") for name in metric_names)], table_rows)
    if any(row["selected"] for row in rows):
        print_text("* selected on the validation split")


def print_comparison(comparison: "RunComparison") -> None:
    """Print each metric of two runs with its paired test, then the first rows on which they disagree."""
    from finetune.metrics.builtin import format_interval, format_metric

    rows = [
        [
            metric,
            *(format_metric(value, metric) for value in (result["first"], result["second"], result["difference"])),
            format_interval(result["interval"], metric),
            f"{result['p_value']:.2g}",
        ]
        for metric, result in comparison.metrics.items()
    ]
    print_table(["metric", "first", "second", "difference", "95% interval", "p"], rows)
    disagreements = comparison.disagreements
    print_text(f"\nThe runs disagree on {len(disagreements):,} of {comparison.row_count:,} rows.")
    if printed_rows := disagreements[:MAX_PRINTED_DISAGREEMENTS]:
        columns = [name for name in printed_rows[0] if name != "location"]
        print_table(columns, ([str(row[name])[:MAX_CELL_LENGTH] for name in columns] for row in printed_rows))
    if len(disagreements) > len(printed_rows):
        print_text("To write all of them, pass --out FILE.")


def print_run_summary(summary: TrainingSummary) -> None:
    """Print a finished run's metrics, the path of its report and the next commands."""
    if summary.score_summary:
        print_text("\n".join(summary.score_summary) + "\n")
    print_metrics(summary.results)
    print_text(f"\nSaved the weights of step {summary.best_step}; see {get_report_path(summary.run_directory)}.")
    quoted_path = shlex.quote(str(summary.run_directory))
    if summary.is_language_model:
        print_text(f"Next: finetune generate {quoted_path}, or finetune train RECIPE model={quoted_path}")
    else:
        print_text(f"Next: finetune predict {quoted_path} FILE, or finetune report {quoted_path} for error analysis")


def print_seed_statistics(seed_statistics: "SeedStatistics", output_directory: Path) -> None:
    """Print each metric's statistics across seeds."""
    from finetune.metrics.builtin import format_metric

    rows = [
        (split, metric, *(format_metric(value, metric) for value in summary.values()))
        for split, summaries in seed_statistics.items()
        for metric, summary in summaries.items()
    ]
    print_table(["split", "metric", "mean", "deviation", "min", "max"], rows)
    print_text(f"\nEach seed's run is in {output_directory}; see {get_report_path(output_directory)}.")


def print_resume_hint(reason: str) -> None:
    """Print on standard error why training stopped, and the current command with `--resume`."""
    arguments = [argument for argument in sys.argv[1:] if argument != "--resume"]
    command = shlex.join(["finetune", *arguments, "--resume"])
    print(escape_control_characters(f"{reason} To resume:\n  {command}"), file=sys.stderr)


def print_inspection(report: Mapping[str, Any]) -> None:
    """Print the result of `finetune.inspect`."""
    target = report["target"]
    print_text(f"{report['model']}: {report['task']}, {target} target, at most {report['max_length']} tokens")
    if report["task"] == "language_modelling":
        print_text("The text is read without labels, for pre-training. To read labels, set the recipe's task.")
    if report.get("whole_number_labels"):
        other_target = "score" if target == "class" else "class"
        print_text(f"The labels are integers, each read as a {target}; data.target={other_target} changes that.")
    print_text("")
    _print_split_counts(report["splits"])
    _print_duplicates(report)
    _print_label_counts(report["splits"])
    for row, sequences in zip(report["rows"], report["tokens"], strict=True):
        print_text("\n" + "\n".join(f"{role}: {value}" for role, value in row.items()))
        for tokens in sequences:
            print_text("  " + " ".join(tokens))


def _print_split_counts(splits: Mapping[str, Any]) -> None:
    count_keys = [key for key, value in splits["train"].items() if isinstance(value, int)]
    rows = [(key.replace("_", " "), *(f"{split[key]:,}" for split in splits.values())) for key in count_keys]
    print_table(["", *splits], rows)


def _print_duplicates(report: Mapping[str, Any]) -> None:
    lines = []
    for split_pair, row_count in report.get("overlap", {}).items():
        if row_count:
            lines.append(f"{split_pair} share the texts of {row_count:,} rows")
    for split in report["splits"].values():
        for first_location, second_location in split.get("first_conflicts", ()):
            lines.append(f"conflicting labels for the same text: {first_location} and {second_location}")
    if lines:
        print_text("\n".join(["", *lines]))


def _print_label_counts(splits: Mapping[str, Any]) -> None:
    rows = []
    for label, train_count in splits["train"]["labels"].items():
        counts = [split["labels"].get(label, 0) for split in splits.values()]
        rows.append((label, *counts, f"{train_count / splits['train']['examples']:.1%}"))
    if rows:
        print_text("")
        print_table(["label", *splits, "% of train"], rows)


def print_description(report: Mapping[str, Any]) -> None:
    """Print the result of `finetune.describe`."""
    config = report["switches"]
    weights_description = "pretrained" if report["pretrained"] else "random weights"
    if "preset:gpt3" in report["model"]:
        weights_description += ": GPT-3's weights are not public"
    print_text(f"{report['model']} ({weights_description})")
    print_text(
        "{layers} layers, width {width}, {heads} heads, context {context}, {positions} positions".format(**config)
    )
    attention_patterns = ", ".join(dict.fromkeys(config["attention"]))
    print_text(f"{config['block']} blocks; attention: {attention_patterns}\n")

    parameter_counts = {**report["parameters"], "trained by LoRA": report["lora_parameters"]}
    parameter_rows = [(component, _format_count(count)) for component, count in parameter_counts.items()]
    print_table(["component", "parameters"], parameter_rows)
    print_text("")
    flops_rows = [(component, _format_count(count)) for component, count in report["flops_per_token"].items()]
    print_table(["at full context", "FLOPs per token"], flops_rows)
    print_text("")
    memory_rows = [
        (method, *(f"{byte_count / 1e9:,.1f} GB" for byte_count in bytes_by_precision.values()))
        for method, bytes_by_precision in report["memory_bytes"].items()
    ]
    print_table([f"training, {report['memory_tokens']}-token micro-batch", "bf16", "fp32"], memory_rows)


def _format_count(count: int) -> str:
    """Format `count` with a magnitude suffix, as in 124.4M."""
    suffixes = " KMBT"
    exponent = min((len(str(count)) - 1) // 3, len(suffixes) - 1)
    return f"{count / 1000**exponent:6.1f}{suffixes[exponent]}"
