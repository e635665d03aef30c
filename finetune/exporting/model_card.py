"""The model card of an export: metadata, metrics and example code."""

import pprint
from collections.abc import Sequence
from pathlib import Path

import yaml

from finetune.exporting.target_formats import get_target_format
from finetune.inference.run import Run
from finetune.metrics.score_summary import format_score_summary
from finetune.runs.folder import StoredRun

_PIPELINE_TEMPLATE = """\
from transformers import pipeline

classify = pipeline("text-classification", model=model_directory, top_k=None, truncation=True)
result = classify({inputs})"""

_LOGITS_TEMPLATE = """\
from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(model_directory)
model = AutoModelForSequenceClassification.from_pretrained(model_directory)
inputs = tokenizer({texts}, padding=True, truncation=True, return_tensors="pt")
logits = model(**inputs).logits
result = {result}"""

_GENERATION_CODE = """\
from transformers import pipeline

result = pipeline("text-generation", model=model_directory)(text, max_new_tokens=20)"""

_TOKENIZER_ARGUMENTS = {
    "classification": "[text]",
    "entailment": "[premise], [hypothesis]",
    "similarity": "[text_a, text_b], [text_b, text_a]",
    "multiple_choice": "[{prefix}] * len(choices), choices",
}
# The pair is given as lists because the tokenizer drops an empty string as `text_pair`, and the delimiter with it.
_PIPELINE_INPUTS = {"classification": "[text]", "entailment": '[{"text": [premise], "text_pair": [hypothesis]}]'}


def render_model_card(run: Run) -> str:
    """Return the Markdown model card of a fine-tuned `run`. Raise `UserError` if its stored results are corrupt."""
    pipeline_tag = "text-classification" if _supports_pipeline(run) else None
    title = f"A model for {run.recipe.task.replace('_', ' ')}"
    usage_code = _build_strip_statements(run) + _build_inference_code(run) + _build_decision_code(run)
    return "\n".join(
        [
            _render_header(run, pipeline_tag, title, "fine-tuned"),
            " ".join(format_score_summary(run.read_results(), str(run.recipe.train.metric))) + "\n",
            _render_metrics_table(run),
            _render_usage_section(_get_roles(run), usage_code),
            " ".join(_build_usage_notes(run)) + "\n",
        ]
    )


def render_language_model_card(run: StoredRun) -> str:
    """Return the Markdown model card of a pre-trained `run`. Raise `UserError` if its metrics.json is corrupt."""
    table_rows = [f"| {split_name} | {metrics['perplexity']:.2f} |" for split_name, metrics in run.metrics.items()]
    return "\n".join(
        [
            _render_header(run, "text-generation", "A language model", "pre-trained"),
            "| split | perplexity |\n|---|---|",
            *table_rows,
            _render_usage_section(["text"], _GENERATION_CODE),
        ]
    )


def _render_header(run: StoredRun, pipeline_tag: str | None, title: str, training_method: str) -> str:
    """Return the YAML front matter, the title and the summary sentence."""
    recipe = run.recipe
    is_on_hub = recipe.revision is not None
    base_model = recipe.model if is_on_hub else Path(recipe.model).name  # the card must not disclose a local path
    metadata: dict[str, object] = {"library_name": "transformers"}
    if is_on_hub:
        metadata["base_model"] = base_model
    if pipeline_tag:
        metadata["pipeline_tag"] = pipeline_tag
    else:
        metadata["inference"] = False
    lora_suffix = " (LoRA, merged)" if recipe.lora else ""
    layer_count = recipe.architecture.get_overrides().get("layers")
    depth_suffix = f" at a depth of {layer_count}" if layer_count else ""
    summary = f"`{base_model}`{depth_suffix}, {training_method} with gpt-finetune{lora_suffix}."
    if run.checkpoint:
        summary += f" These are the weights of step {run.step}."
    return f"---\n{yaml.safe_dump(metadata)}---\n\n# {title}\n\n{summary}\n"


def _render_metrics_table(run: Run) -> str:
    """Return the stored metrics beside the baselines. A cell is empty if its baseline lacks the metric."""
    linear_baselines = {split_name: result.linear_baseline for split_name, result in run.read_results().items()}
    columns = {"model": run.metrics, "majority baseline": run.manifest.baselines}
    if any(linear_baselines.values()):
        columns["TF-IDF baseline"] = linear_baselines
    rows = [["split", "metric", *columns], ["---"] * (len(columns) + 2)]
    for split_name, metrics in run.metrics.items():
        for metric_name in metrics:
            values = [column[split_name].get(metric_name) for column in columns.values()]
            rows.append([split_name, metric_name, *("" if value is None else f"{value:.3f}" for value in values)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _render_usage_section(input_names: Sequence[str], code: str) -> str:
    variables = ", ".join(f"`{name}`" for name in input_names)
    instruction = f"With `model_directory` set to this directory, and your own {variables}:"
    return f"\n## Use\n\n{instruction}\n\n```python\n{code}\n```\n"


def _build_usage_notes(run: Run) -> list[str]:
    """Return a sentence for each way in which transformers' results can differ from those of `predict`."""
    notes = []
    if _has_decision_code(run):
        notes.append("transformers does not apply this model's thresholds, so use `prediction` from the code above.")
    if run.decision_rule.scores:
        notes.append("The table's scores were measured before the decision rule in the code's comments was set.")
    if not _supports_pipeline(run):
        notes.append(
            "Do not use transformers' text-classification pipeline: it computes different results for this model."
        )
    notes.append(
        f"Inputs over {run.transform.max_length} tokens are truncated by transformers, which may keep other tokens."
    )
    if run.transform.truncation == "windows":
        notes.append("Training did not truncate such inputs, but averaged the logits of overlapping windows.")
    if run.recipe.data.strip:
        notes.append("Training stripped the whitespace around each text.")
    else:
        notes.append("Training kept the whitespace around each text.")
    if run.manifest.fix_text:
        notes.append(
            "Training cleaned its text with `ftfy.fix_text`; do the same if the input has mojibake or entities."
        )
    return notes


def _get_roles(run: Run) -> list[str]:
    """Return the roles that `predict` reads, without the optional ones that the training data lacked."""
    return run.create_reader(type(run.transform)).roles


def _supports_pipeline(run: Run) -> bool:
    """Return whether the pipeline matches `predict`. It cannot sum the two input orders of a similarity task."""
    return get_target_format(run.target).supports_pipeline and run.recipe.task in _PIPELINE_INPUTS


def _build_strip_statements(run: Run) -> str:
    if not run.recipe.data.strip:
        return ""
    statements = (
        "choices = [choice.strip() for choice in choices]" if role == "choices" else f"{role} = {role}.strip()"
        for role in _get_roles(run)
    )
    return "\n".join(statements) + "\n\n"


def _has_decision_code(run: Run) -> bool:
    return bool(run.thresholds) or run.decision_rule.min_confidence is not None


def _build_decision_code(run: Run) -> str:
    """Return the statements that set `prediction` from `result` as `predict` does, if the run has thresholds."""
    if not _has_decision_code(run):
        return ""
    lines = ["", "", *(f"# {line}" for line in run.decision_rule.format_lines())]
    if _supports_pipeline(run):
        lines.append('probabilities = {entry["label"]: entry["score"] for entry in result[0]}')
    else:
        lines.append("probabilities = result" if run.target.output_count else "probabilities = dict(enumerate(result))")
    if run.target.output_count:
        lines.append(f"thresholds = {pprint.pformat(run.thresholds, sort_dicts=False)}")
    lines.append(get_target_format(run.target).decision_code)
    if (min_confidence := run.decision_rule.min_confidence) is not None:
        lines.append(f"if max(probabilities.values()) < {min_confidence!r}:\n    prediction = None")
    return "\n".join(lines)


def _build_inference_code(run: Run) -> str:
    task = run.recipe.task
    if _supports_pipeline(run):
        return _PIPELINE_TEMPLATE.format(inputs=_PIPELINE_INPUTS[task])
    prefix_roles = [role for role in _get_roles(run) if role in run.transform.optional_roles]
    prefix_expression = prefix_roles[0] if len(prefix_roles) == 1 else '" ".join(filter(None, [context, question]))'
    return _LOGITS_TEMPLATE.format(
        texts=_TOKENIZER_ARGUMENTS[task].format(prefix=prefix_expression),
        result=get_target_format(run.target).result_template.format(target=run.target),
    )
