"""The CLI commands. Imports are deferred to each command's body, so that --help does not load them."""

import io
import signal
import sys
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import typer

import finetune
from finetune.architecture import precisions
from finetune.cli.allocator import keep_freed_memory

USER_ERROR_STATUS = 2
SIGNAL_STATUS_OFFSET = 128  # a process stopped by signal N exits with 128 + N

app = typer.Typer(
    help="Fine-tune a pretrained decoder on labeled text. Try: finetune train quickstart",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe file, or a built-in recipe's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Recipe overrides, such as train.epochs=1.")
]
RunDirectory = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, or one of its checkpoints.")]
DataDirectory = Annotated[Path | None, typer.Option(help="The directory of the dataset's original files.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Encoding = Annotated[str | None, typer.Option(help="The file's encoding, such as cp1252, if detection fails.")]
Sheet = Annotated[str | None, typer.Option(help="The sheet to read, if the workbook has several.")]
Precision = Annotated[precisions.Precision, typer.Option(help="The matmul precision.")]
PredictionPrecision = Annotated[
    precisions.PredictionPrecision, typer.Option(help="The matmul precision. int8 is faster and less accurate.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Let --out replace an existing file, but never an input.")]
Device = Annotated[str, typer.Option(help="auto, cuda, mps or cpu.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"finetune {finetune.__version__}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede the command name."""


@app.command()
def init(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file or directory of labeled text.")],
    out: Annotated[Path | None, typer.Option(help="The recipe to write; by default named after FILE.")] = None,
    task: Annotated[str | None, typer.Option(help="The task, if the inferred one is wrong.")] = None,
    label: Annotated[list[str] | None, typer.Option(help="The label column; repeat it for Boolean columns.")] = None,
    text: Annotated[list[str] | None, typer.Option(help="A text column; repeat it for several.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="A column of choices; repeat it for several.")] = None,
    header: Annotated[bool | None, typer.Option(help="Whether the first line is a header.")] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    layout: Annotated[str | None, typer.Option(help="table, prefixed_lines or class_directories.")] = None,
    model: Annotated[str | None, typer.Option(help="The model to fine-tune; GPT-2 by default.")] = None,
) -> None:
    """Propose a recipe for a file or directory of labeled text."""
    from finetune.api.proposal import ProposalOptions, propose_recipe
    from finetune.cli import display

    is_interactive = sys.stdin.isatty() and sys.stderr.isatty()
    options = ProposalOptions(
        task=task,
        label_columns=label or (),
        text_columns=text or (),
        choice_columns=choice or (),
        has_header=header,
        encoding=encoding,
        sheet=sheet,
        layout=layout,
        model=model,
        prompter=display.prompt_for_option if is_interactive else None,
    )
    display.print_proposal(*propose_recipe(file, out, options))


@app.command()
def train(
    context: typer.Context,
    recipe: RecipeName,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run directory; by default in runs/.")] = None,
    data_dir: DataDirectory = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume from the latest checkpoint.")] = False,
    seeds: Annotated[int, typer.Option(min=1, help="The number of seeds to train and aggregate.")] = 1,
    devices: Annotated[int, typer.Option(min=1, help="The number of processes, one per GPU.")] = 1,
) -> None:
    """Fine-tune a model, and save the weights with the best validation metric."""
    from finetune.backends.process_environment import is_distributed, is_main_process
    from finetune.cli import display
    from finetune.cli.launch import launch_processes

    if devices > 1 and not is_distributed():
        exit_status = launch_processes(sys.argv[1:], devices)
        has_reported_cause = exit_status == USER_ERROR_STATUS or exit_status >= SIGNAL_STATUS_OFFSET
        if exit_status and not has_reported_cause:
            display.print_resume_hint("A process failed, so the others were stopped.")
        raise typer.Exit(exit_status if exit_status >= 0 else 1)

    keep_freed_memory()
    from finetune.api.summary import summarize_run
    from finetune.api.training import resolve_run_directory, run_training

    pretraining = context.info_name == "pretrain"
    run_directory = resolve_run_directory(recipe, out, pretraining)
    overrides = overrides or []
    try:
        if seeds > 1:
            seed_statistics = finetune.train_seeds(
                recipe, seeds, overrides, out=run_directory, data_dir=data_dir, resume=resume, pretraining=pretraining
            )
        else:
            run_training(run_directory, recipe, overrides, data_dir, resume=resume, pretraining=pretraining)
    except KeyboardInterrupt as interruption:
        if is_main_process():
            display.print_resume_hint(str(interruption) or "Stopped immediately, without saving a checkpoint.")
        raise typer.Exit(SIGNAL_STATUS_OFFSET + getattr(interruption, "signal_number", signal.SIGINT)) from None
    if not is_main_process():
        return
    if seeds > 1:
        display.print_seed_statistics(seed_statistics, run_directory)
    else:
        display.print_run_summary(summarize_run(run_directory))


app.command("pretrain", help="Train a language model on unlabeled text, or on the texts of a labeled recipe.")(train)


@app.command()
def prompt(
    recipe: RecipeName,
    overrides: Overrides = None,
    shots: Annotated[int | None, typer.Option(min=0, help="The number of few-shot examples.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new directory for the results.")] = None,
    data_dir: DataDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a task zero-shot or few-shot, by the likelihood of each answer."""
    from finetune.cli import display

    keep_freed_memory()
    from finetune.api.prompting import evaluate_prompt

    display.print_metrics(evaluate_prompt(recipe, overrides or (), shots, data_dir, out), as_json)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, a model directory or a run.")],
    prompt: Annotated[str, typer.Argument(metavar="[PROMPT]", help="The text to continue.")] = "",
    tokens: Annotated[int, typer.Option(min=0, help="The maximum number of new tokens.")] = 100,
    temperature: Annotated[float, typer.Option(help="The softmax temperature; 0 is greedy decoding.")] = 1.0,
    top_p: Annotated[float, typer.Option(help="The probability mass kept by nucleus sampling.")] = 0.95,
    seed: Annotated[int, typer.Option(help="The sampling seed.")] = 0,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Sample text from a model."""
    from finetune.cli import display

    keep_freed_memory()
    from finetune.api.generation import stream_generation

    text_chunks = stream_generation(
        model,
        prompt,
        max_new_tokens=tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        device=device,
        precision=precision,
    )
    display.print_stream(chain([prompt], text_chunks))


@app.command()
def evaluate(
    run: RunDirectory,
    data: Annotated[Path | None, typer.Option(help="A labeled file to evaluate on.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="An extra metric from the evaluate library.")] = None,
    as_json: AsJson = False,
    encoding: Encoding = None,
    sheet: Sheet = None,
    device: Device = "auto",
    precision: PredictionPrecision = "auto",
) -> None:
    """Evaluate a run on its validation split, or on a labeled file."""
    from finetune.cli import display

    keep_freed_memory()
    results = finetune.load(run, device=device, precision=precision).assess(data, encoding, metric or (), sheet)
    display.print_metrics(results, as_json)


@app.command()
def checkpoints(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, finished or not.")],
    data: Annotated[Path | None, typer.Option(help="A labeled file; by default the validation split.")] = None,
    as_json: AsJson = False,
    encoding: Encoding = None,
    sheet: Sheet = None,
    device: Device = "auto",
    precision: PredictionPrecision = "auto",
) -> None:
    """Evaluate each checkpoint of a run, and print one row per step."""
    from finetune.cli import display

    keep_freed_memory()
    rows = finetune.checkpoints(run, data, encoding=encoding, sheet=sheet, device=device, precision=precision)
    if as_json:
        display.print_json({"checkpoints": rows})
    else:
        display.print_checkpoints(rows)


@app.command()
def predict(
    run: RunDirectory,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The rows; - for standard input.")] = None,
    text: Annotated[list[str] | None, typer.Option(help="A text instead of FILE; repeat it for a pair.")] = None,
    validation: Annotated[bool, typer.Option("--validation", help="Predict the run's validation split.")] = False,
    out: Annotated[Path | None, typer.Option(help="The output file; by default standard output.")] = None,
    overwrite: Overwrite = False,
    output_format: Annotated[
        Literal["jsonl", "csv", "tsv", "glue"] | None,
        typer.Option("--format", help="The output format; by default inferred from the suffix of --out."),
    ] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    device: Device = "auto",
    precision: PredictionPrecision = "auto",
) -> None:
    """Write each row with its prediction, as JSON Lines or CSV."""
    reads_stdin = not (text or validation) and (file is None or str(file) == "-")
    source_count = bool(file) + bool(text) + validation
    if source_count > 1 or (source_count == 0 and sys.stdin.isatty()):
        raise finetune.UserError("Pass exactly one of FILE, --text, --validation, or rows on standard input.")
    source = sys.stdin.buffer if reads_stdin else file

    keep_freed_memory()
    from finetune.api.prediction import stream_predictions, validate_prediction_output

    if out:
        validate_prediction_output(out, overwrite, run, source)
    predictions = stream_predictions(
        run, source, text or (), encoding=encoding, sheet=sheet, device=device, precision=precision
    )
    if out:
        predictions.save(out, output_format, overwrite=overwrite)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(newline="")  # csv writes CRLF itself, which Windows would translate to CRCRLF
    predictions.write(sys.stdout, output_format or "jsonl")


@app.command()
def threshold(
    run: RunDirectory,
    min_precision: Annotated[float | None, typer.Option(help="The required precision, such as 0.95.")] = None,
    min_recall: Annotated[float | None, typer.Option(help="The required recall.")] = None,
    min_confidence: Annotated[float | None, typer.Option(help="Abstain below this top probability.")] = None,
    label: Annotated[
        str | None, typer.Option(help="The label; by default data.positive, or every label of a multi-label run.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="A labeled file to use instead of the validation split.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Remove the stored rule.")] = False,
    as_json: AsJson = False,
    device: Device = "auto",
) -> None:
    """Select a threshold for a required precision, recall or confidence, and store it for predict."""
    from finetune.cli import display

    keep_freed_memory()
    from finetune.api.thresholds import format_decision_rule

    rule = finetune.threshold(
        run,
        data,
        min_precision=min_precision,
        min_recall=min_recall,
        min_confidence=min_confidence,
        label=label,
        reset=reset,
        device=device,
    )
    if as_json:
        display.print_json(rule)
    else:
        display.print_text(format_decision_rule(rule))


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(metavar="FIRST", help="A run directory.")],
    second: Annotated[Path, typer.Argument(metavar="SECOND", help="Another run with the same labels.")],
    data: Annotated[Path | None, typer.Option(help="A labeled file to use instead of the validation split.")] = None,
    out: Annotated[Path | None, typer.Option(help="A file for the rows on which the runs disagree.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    device: Device = "auto",
) -> None:
    """Test whether two runs score differently on the same rows, and list the rows on which they disagree."""
    from finetune.cli import display

    keep_freed_memory()
    from finetune.api.comparison import compare_runs

    comparison = compare_runs(first, second, data, out, overwrite, device)
    if as_json:
        display.print_json(comparison.metrics)
    else:
        display.print_comparison(comparison)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The run directories to compare.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
    overwrite: Overwrite = False,
    data: Annotated[Path | None, typer.Option(help="A labeled file to evaluate and analyze.")] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
) -> None:
    """Write an HTML report with loss curves, metrics, calibration and prediction errors."""
    from finetune.cli import display

    path = finetune.report(runs, out, overwrite=overwrite, data=data, encoding=encoding, sheet=sheet)
    display.print_text(f"wrote {path}")


@app.command()
def inspect(
    recipe: RecipeName,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="The number of training rows to show.")] = 3,
    data_dir: DataDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Show a recipe's data and exact tokens, without loading weights."""
    from finetune.cli import display

    inspection = finetune.inspect(recipe, overrides or (), rows=rows, data_dir=data_dir)
    if as_json:
        display.print_json(inspection)
    else:
        display.print_inspection(inspection)


@app.command()
def describe(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a directory, or a preset such as preset:gpt3-175b.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as architecture.layers=2.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's parameters, FLOPs and memory, without loading weights."""
    from finetune.cli import display

    description = finetune.describe(model, overrides or ())
    if as_json:
        display.print_json(description)
    else:
        display.print_description(description)


@app.command()
def export(
    run: RunDirectory,
    output_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The new directory to write.")],
) -> None:
    """Export a run as a model directory that transformers can load."""
    from finetune.cli import display

    display.print_text(f"wrote {finetune.export(run, output_directory)}; its README.md shows how to use it")


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A built-in recipe to copy.")] = None,
    out: Annotated[Path, typer.Option(help="The directory to copy it to.")] = Path(),
) -> None:
    """List the built-in recipes, or copy one."""
    from finetune.cli import display

    if name is None:
        display.print_table(["recipe", "description"], finetune.recipes().items())
    else:
        display.print_text("\n".join(f"wrote {path}" for path in finetune.copy_recipe(name, out)))
