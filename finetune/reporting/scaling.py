"""Power laws of the pre-training loss against parameter count and compute (Kaplan et al., 2020)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import linear_regression

from finetune.reporting.charts import Plot, Points, build_plot
from finetune.reporting.run_summary import RunSummary

TRAINING_TO_FORWARD_FLOPS_RATIO = 3  # the backward pass costs twice the forward pass

_EMBEDDING_COMPONENTS = ("embeddings", "positions", "output")


@dataclass(frozen=True)
class PowerLaw:
    """loss = coefficient · x^exponent.

    Attributes:
        quantity: The name of x.
        points: The (x, loss) of each run.
    """

    quantity: str
    points: Points
    coefficient: float
    exponent: float

    @property
    def fitted_line(self) -> Points:
        """The fitted loss at the smallest and at the largest x."""
        x_values = [x for x, _ in self.points]
        return [(x, self.coefficient * x**self.exponent) for x in (min(x_values), max(x_values))]

    @property
    def plot(self) -> Plot:
        """A log-log plot with one series per run."""
        return build_plot([[point] for point in self.points], self.fitted_line, is_logarithmic=True)


def fit_power_law(quantity: str, points: Points) -> PowerLaw:
    """Fit the (x, loss) `points` by least squares on their logarithms. `quantity` is the name of x."""
    log_x_values = [math.log(x) for x, _ in points]
    log_losses = [math.log(loss) for _, loss in points]
    slope, intercept = linear_regression(log_x_values, log_losses)
    return PowerLaw(quantity, points, math.exp(intercept), slope)


def fit_scaling_laws(summaries: Sequence[RunSummary]) -> list[PowerLaw] | None:
    """Fit the validation loss against the parameter count and against the training FLOPs.

    Args:
        summaries: The runs of a report.

    Returns:
        A power law for each quantity that varies. The list is empty unless all runs are pre-training runs, of at least
        two sizes. None if their validation tokens differ, so that the losses are not comparable.
    """
    manifests = [summary.run.manifest for summary in summaries]
    if any(manifest.target or manifest.prompted for manifest in manifests):
        return []
    if len({(manifest.switches.width, manifest.switches.layers) for manifest in manifests}) < 2:
        return []
    if len({manifest.validation_sha256 for manifest in manifests}) > 1:
        return None
    losses = [summary.results["validation"].metrics["loss"] for summary in summaries]
    parameter_counts, flop_counts = zip(*map(_count_parameters_and_flops, summaries), strict=True)
    return [
        fit_power_law(quantity, list(zip(values, losses, strict=True)))
        for quantity, values in [("parameters", parameter_counts), ("FLOPs", flop_counts)]
        if len(set(values)) > 1 and min(*values, *losses) > 0
    ]


def _count_parameters_and_flops(summary: RunSummary) -> tuple[int, int]:
    """Return the non-embedding parameter count, and the training FLOPs up to the best step."""
    from finetune.model import costs  # these import torch, which no other part of a report needs
    from finetune.model.weights import build_meta_decoder

    manifest = summary.run.manifest
    decoder = build_meta_decoder(manifest.switches)
    component_counts = costs.count_parameters_by_component(decoder)
    parameter_count = sum(count for name, count in component_counts.items() if name not in _EMBEDDING_COMPONENTS)

    records = [record for record in summary.step_log if record["step"] <= (manifest.best_step or 0)]
    token_count = sum(record["tokens"] for record in records)
    sequence_count = sum(record["examples"] for record in records)
    mean_sequence_length = token_count // sequence_count if sequence_count else 1
    forward_flops_per_token = sum(costs.compute_forward_flops(decoder, mean_sequence_length).values())
    return parameter_count, TRAINING_TO_FORWARD_FLOPS_RATIO * token_count * forward_flops_per_token
