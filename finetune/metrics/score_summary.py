"""The summary of a run's results: its least biased score, and the known biases of its other scores."""

from collections.abc import Mapping

from finetune.metrics.builtin import format_interval, format_metric
from finetune.metrics.evaluation import EvaluationResult

ESTIMATE = "estimate"
TEST_UNSEEN = "test_unseen"  # the test rows that occur in neither the training nor the validation split

_SPLIT_DESCRIPTIONS = {
    "data": "on {row_count:,} rows of the given data",
    TEST_UNSEEN: "on {row_count:,} test rows that are not in the training or validation data",
    "test": "on {row_count:,} test rows",
    ESTIMATE: "expected on new rows, cross-fitted on {row_count:,} validation rows",
    "validation": "on {row_count:,} validation rows",
}


def sort_splits(results: Mapping[str, EvaluationResult]) -> dict[str, EvaluationResult]:
    """Return `results` with any split `data` first, and then the least biased one."""
    order = [TEST_UNSEEN, "test", ESTIMATE]
    if "test" in results and results["test"].overlap_rows:
        order = [TEST_UNSEEN, ESTIMATE, "test"]
    return {name: results[name] for name in ["data", *order, *results] if name in results}


def format_score_summary(results: Mapping[str, EvaluationResult], metric_name: str) -> list[str]:
    """Describe the result of a fine-tuning run.

    Args:
        results: Split name → its evaluation.
        metric_name: The metric that selected the step.

    Returns:
        A sentence with the least biased score, then the TF-IDF baseline's, then one for each known bias. Empty if
        `results` is empty.
    """
    if not results:
        return []
    split_name, result = next(iter(sort_splits(results).items()))
    score_text = f"{metric_name} {format_metric(result.metrics[metric_name], metric_name)}"
    if metric_name in result.intervals:
        score_text += f" (95% interval {format_interval(result.intervals[metric_name], metric_name)})"
    sentences = [f"{score_text} {_SPLIT_DESCRIPTIONS[split_name].format(row_count=result.rows)}."]
    if metric_name in result.linear_baseline:
        baseline_text = format_metric(result.linear_baseline[metric_name], metric_name)
        sentences.append(
            f"TF-IDF with a linear model, trained on {result.linear_baseline_rows:,} rows, scores {baseline_text}."
        )
    overlaps = [("test", "training or validation", TEST_UNSEEN), ("validation", "training", ESTIMATE)]
    for name, earlier_splits, corrected_name in overlaps:
        if name in results and results[name].overlap_rows:
            overlap_text = f"{results[name].overlap_rows:,} of {results[name].rows:,} {name} rows"
            correction = f"; {corrected_name} excludes them" if corrected_name in results else ""
            sentences.append(f"{overlap_text} also occur in the {earlier_splits} data{correction}.")
    if "validation" not in results:
        return sentences
    correction = "estimate corrects for that" if ESTIMATE in results else "this run has no corrected estimate"
    sentences.append(f"The validation scores are optimistic, because those rows selected the model; {correction}.")
    return sentences
