"""Rendering and writing of the HTML report of one or more runs. The page has no script and no external resource."""

import hashlib
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from finetune.console import escape_control_characters
from finetune.data.readers.sources import RowSource, make_rereadable
from finetune.errors import UserError
from finetune.metrics.builtin import format_metric
from finetune.metrics.evaluation import EvaluationResult
from finetune.metrics.score_summary import format_score_summary, sort_splits
from finetune.reporting import charts
from finetune.reporting.comparison import find_recipe_differences, get_display_names
from finetune.reporting.run_summary import RunSummary
from finetune.reporting.scaling import fit_scaling_laws
from finetune.runs.atomic_io import write_json, write_text
from finetune.runs.folder import (
    EVALUATION_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    REPORT_FILE,
    RunPath,
    StoredRun,
    list_seed_directories,
    split_checkpoint_path,
)
from finetune.runs.output_paths import get_run_inputs, validate_output_path

_CHECKSUM_PREFIX = "\n<!-- gpt-finetune sha256: "


def report(
    runs: RunPath | Sequence[RunPath],
    out: str | Path = "report.html",
    *,
    overwrite: bool = False,
    data: RowSource | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Path:
    """Write an HTML report.

    The texts of the top validation errors are read from the data, unless `out` is inside a run directory.

    Args:
        runs: One or more run or checkpoint directories. A directory of seed runs expands to all of them.
        out: The output file. An earlier report that was not edited is regenerated.
        overwrite: Whether `out` may replace any other existing file. An input is never replaced.
        data: Labeled rows to evaluate each run on, and to analyze instead of the validation split.
        encoding: The encoding of `data`, if its detection fails.
        sheet: The worksheet to read, if `data` is a workbook.

    Returns:
        The path of the report.

    Raises:
        UserError: If `runs` is empty, a run or `data` cannot be read, or `out` may not or cannot be written.
    """
    output_path = Path(out)
    stored_runs = _open_runs([runs] if isinstance(runs, str | os.PathLike) else runs)
    if not stored_runs:
        raise UserError("runs is empty. Specify at least one run directory.")
    if output_path.exists() and not output_path.is_file():
        raise UserError(f"{output_path} already exists, and is not a regular file. Choose another --out.")
    input_paths = [path for run in stored_runs for path in get_run_inputs(run)]
    validate_output_path(output_path, overwrite or _is_unedited_report(output_path), [data, *input_paths])

    include_texts = not _is_run_directory(output_path.parent)  # a run directory may be shared with others
    if data is not None:
        get_data = make_rereadable(data)
        summaries = [RunSummary.from_data(run, get_data, encoding, sheet, include_texts) for run in stored_runs]
    else:
        summaries = [RunSummary.from_stored_run(run) for run in stored_runs]
        if include_texts:
            for summary in summaries:
                summary.load_error_texts()
    write_text(output_path, _append_checksum(_render_page(summaries)))
    return output_path


def write_evaluation_results(run: StoredRun, results: Mapping[str, EvaluationResult]) -> None:
    """Write a run's metrics.json, assessment.json and report.html.

    Args:
        run: The run. Its manifest is marked as finished in memory, and the caller must write it afterwards.
        results: Split name → its final evaluation.

    Raises:
        UserError: If a file cannot be written.
    """
    results = sort_splits(results)
    write_json(run.folder / METRICS_FILE, {split_name: result.metrics for split_name, result in results.items()})
    serialized_results = {split_name: result.model_dump() for split_name, result in results.items()}
    write_json(run.folder / EVALUATION_FILE, serialized_results)
    run.manifest.baselines = {split_name: result.baseline for split_name, result in results.items()}
    run.manifest.finished = True
    write_run_report(run.folder, [run])


def write_run_report(output_directory: Path, runs: Sequence[StoredRun]) -> None:
    """Write the report of `runs`, without input texts, into `output_directory`. Raise `UserError` if that fails."""
    summaries = [RunSummary.from_stored_run(run) for run in runs]
    write_text(output_directory / REPORT_FILE, _append_checksum(_render_page(summaries)))


def _open_runs(directories: Sequence[RunPath]) -> list[StoredRun]:
    stored_runs = []
    for directory in map(Path, directories):
        run_directories = list_seed_directories(directory) or [directory]
        stored_runs += [StoredRun.open(run_directory) for run_directory in run_directories]
    return stored_runs


def _is_run_directory(directory: Path) -> bool:
    run_directory, _ = split_checkpoint_path(directory)
    return (run_directory / MANIFEST_FILE).exists() or bool(list_seed_directories(directory))


def _append_checksum(html: str) -> str:
    html = html.replace("\r\n", "\n").replace("\r", "\n")  # HTML parsers and `read_text` both normalize newlines
    return f"{html}{_CHECKSUM_PREFIX}{hashlib.sha256(html.encode()).hexdigest()} -->\n"


def _is_unedited_report(path: Path) -> bool:
    if not path.is_file():
        return False
    content = path.read_text(encoding="utf-8", errors="replace")
    html, _, _ = content.rpartition(_CHECKSUM_PREFIX)
    return content == _append_checksum(html)


def _render_page(summaries: Sequence[RunSummary]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("finetune.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    runs = [summary.run for summary in summaries]
    run_names = get_display_names([run.weights_directory for run in runs])
    metric_keys = dict.fromkeys(
        (split_name, metric_name)
        for summary in summaries
        for split_name, result in summary.results.items()
        for metric_name in result.metrics
    )
    recipe_differences = find_recipe_differences(runs)
    return environment.get_template("page.html").render(
        named_summaries=list(zip(run_names, summaries, strict=True)),
        metric_keys=list(metric_keys),
        has_linear_baseline=any(result.linear_baseline for summary in summaries for result in summary.results.values()),
        recipe_differences=recipe_differences,
        is_seed_comparison=set(recipe_differences) == {"train.seed"},
        scaling_laws=fit_scaling_laws(summaries),
        charts=charts,
        format_metric=format_metric,
        format_mean_and_deviation=_format_mean_and_deviation,
        format_score_summary=format_score_summary,
        get_basename=lambda location: location.rpartition("/")[2],
    )


def _format_mean_and_deviation(values: Sequence[float], metric_name: str) -> str:
    mean, deviation = statistics.fmean(values), statistics.stdev(values)
    return f"{format_metric(mean, metric_name)} ± {format_metric(deviation, metric_name)}"
