"""Metrics of the `evaluate` library."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import yaml

from finetune.errors import UserError
from finetune.metrics.builtin import EvalPrediction, Metrics
from finetune.metrics.scorers import get_scorer


class _LoadedMetric(NamedTuple):
    name: str
    module: Any  # an `evaluate.EvaluationModule`
    compute_options: dict[str, Any]


class ExternalMetrics:
    """A set of loaded metrics.

    Loading a metric executes its code, so the names must come from the user's own recipe or command, and never from
    a stored run.

    Args:
        options: A metric's Hub name or local path → its `compute` arguments, and an optional `config_name` to load.

    Raises:
        UserError: If a metric cannot be loaded.
    """

    def __init__(self, options: Mapping[str, Mapping[str, Any]]) -> None:
        self.metrics = [_load_metric(name, metric_options) for name, metric_options in options.items()]

    def compute_metrics(self, prediction: EvalPrediction) -> Metrics:
        """Compute every metric.

        Args:
            prediction: The labels and the predictions of a split.

        Returns:
            Each scalar in each metric's result. A key that is already in use gets the prefix `evaluate_`.

        Raises:
            UserError: If a metric does not apply to the target, fails, or returns no scalar.
        """
        scorer = get_scorer(prediction.target)
        results: Metrics = {}
        for metric in self.metrics:
            if scorer.is_continuous and "int" in str(metric.module.features):  # `evaluate` would truncate the scores
                raise UserError(
                    f"The metric '{metric.name}' requires class labels, but this task has real-valued scores. "
                    "Use a regression metric."
                )
            labels = scorer.to_external_values(prediction.labels)
            scalars = _compute_scalars(metric, labels, scorer.to_external_values(prediction.predictions))
            used_keys = {*scorer.metric_names, "calibration_error", *results}
            results |= {f"evaluate_{key}" if key in used_keys else key: value for key, value in scalars.items()}
        return results


def _load_metric(name: str, options: Mapping[str, Any]) -> _LoadedMetric:
    import evaluate  # the import takes seconds

    try:
        module = evaluate.load(name, config_name=options.get("config_name"), keep_in_memory=True)
    except Exception as error:  # the HTTP client's errors share no base class with the library's
        raise UserError(f"Cannot load the metric '{name}' from the Hub or from a directory: {error}") from error
    # Recipe values are strings until a schema converts them, and a metric's options have no schema.
    compute_options = {
        key: yaml.safe_load(value) if isinstance(value, str) else value
        for key, value in options.items()
        if key != "config_name"
    }
    return _LoadedMetric(name, module, compute_options)


def _compute_scalars(metric: _LoadedMetric, labels: list[Any], predictions: list[Any]) -> Metrics:
    try:
        result = metric.module.compute(predictions=predictions, references=labels, **metric.compute_options)
    except Exception as error:  # third-party code may raise any exception
        raise UserError(f"The metric '{metric.name}' failed on this task: {error}") from error
    scalars = {key: float(value) for key, value in result.items() if isinstance(value, Real)}
    if not scalars:
        raise UserError(
            f"The metric '{metric.name}' returned no scalar. Set an option such as average in train.metrics."
        )
    return scalars
